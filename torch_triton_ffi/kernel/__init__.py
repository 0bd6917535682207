"""Intercepts the launches of Triton kernels, and reads their arguments and their writes."""

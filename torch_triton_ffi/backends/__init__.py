"""Compiles and launches kernels for each type of device."""

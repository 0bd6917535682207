"""Kernels of the built-in ops, imported on first use because Triton is slow to import."""

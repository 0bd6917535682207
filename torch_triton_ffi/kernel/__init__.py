"""Triton kernels: intercepting their launches, and turning them into native variants."""

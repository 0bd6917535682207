"""Connects ops to torch's dispatcher.

This serves both the ops that users define and the hidden ops behind them, such as `name__backward`.
`native_kernels` attaches the C++ kernels that run plans, and `op_misses` takes the calls that those
cannot serve.
"""

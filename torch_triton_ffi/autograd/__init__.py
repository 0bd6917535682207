"""Gradients.

An op with a formula has two hidden ops, each with plans of its own. The hidden forward also
returns what the formula put on `ctx`, and the hidden backward takes that in. C++ joins them with a
node for plain tensors, and kernels.py does so in Python for every other call.
"""

"""`tff.op`, which registers a host function as a torch.library op.

`define` has the decorator, and `op` the object that it returns.
"""

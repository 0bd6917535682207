"""The gradients of `tff.op`, on top of what it shares with launchers. See autograd/__init__.py."""

"""The gradients of `tff.op`, on top of what the `autograd` package shares with launchers."""

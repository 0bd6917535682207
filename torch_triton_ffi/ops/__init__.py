"""The built-in ops. Of this package they use only `tff.op`, and `_compat` for torch's state."""

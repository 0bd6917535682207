"""Single launches with no plan: `tff.jit`, explicit signatures and TVM-FFI functions."""

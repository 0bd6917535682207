"""Plans and kernels ahead of time: `tff.precompile`, `tff.save` and `tff.load`."""

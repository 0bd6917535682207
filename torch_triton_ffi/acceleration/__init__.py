"""`tff.accelerate`: launchers for a whole package's Functions and kernels, where they stand."""

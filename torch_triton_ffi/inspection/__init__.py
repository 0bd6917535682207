"""`tff.explain`, `tff.stats` and `tff.reset`."""

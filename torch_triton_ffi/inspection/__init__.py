"""The functions that show users what ran: `tff.explain`, `tff.stats` and `tff.reset`."""

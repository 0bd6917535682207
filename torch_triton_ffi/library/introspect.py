"""Pickles of what `tff.stats` returns name `Stats` by this path, so it must keep resolving."""

from ..inspection.stats import Stats

__all__ = ["Stats"]

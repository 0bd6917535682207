"""Pickles of launchers name `launcher` by this path, so the path must keep resolving."""

from ...launchers.define import launcher

__all__ = ["launcher"]

"""Turns one call of a host function into a plan."""

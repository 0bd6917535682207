"""Reads users' Python functions without running them."""

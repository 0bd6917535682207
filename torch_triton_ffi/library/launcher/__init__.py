"""Keeps the module path that stored pickles name. The code is in `launchers`."""

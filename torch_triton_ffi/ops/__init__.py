"""The built-in ops. They use only the public API."""

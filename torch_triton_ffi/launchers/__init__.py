"""`tff.launcher`: plans for a function or an autograd.Function, with no schema and no op."""

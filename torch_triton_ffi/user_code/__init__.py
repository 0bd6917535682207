"""Reads users' Python functions without running them.

Two files are the basis:

- bytecode.py reads one function: its instructions, and the names and variables that it mentions.
- walk.py has the traversal that follows such references from one object to the next.

The others each answer one question, and so does bundle/sources.py:

- reach.py: which of the user's functions may a function call?
- reachable.py: which objects may it use, and may it store a value in one?
- fingerprint.py: has any of that code changed since torch.compile cached a graph?
- comparisons.py: does it test the identity or the type of a value?
- error_handlers.py: would it catch an error from a launch?
- stack.py: where does a running frame keep the operands of an instruction?
"""

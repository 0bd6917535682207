"""Reads users' Python functions without running them.

- bytecode.py reads one function: its instructions, and the names and variables that it mentions.
- walk.py has the traversal that follows such references from one object to the next.
- reach.py, reachable.py and fingerprint.py each answer one question with that traversal, and so
  does bundle/sources.py.
"""

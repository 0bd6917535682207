"""A plan as data: its expressions and steps, its text, and the form that the runtime reads."""

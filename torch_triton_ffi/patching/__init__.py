"""`tff.patch`: puts the built-in ops into a model that was written without them.

patch.py goes through a model's modules and changes their classes. recipes.py says which classes it
knows and what each one gets, with the help of functions.py. causal_lm.py and deferred_logits.py
replace a language model's loss. report.py has the result that the user prints.
"""

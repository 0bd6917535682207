"""`tff.patch`: puts the built-in ops and whole-layer plans into a model written without them.

patch.py goes through a model's modules and changes their classes. recognition.py finds each class's
recipe (recipe.py), which says what its patched subclass defines. report.py has the result that the
user prints. The recipes are:

- norms.py and gates.py, which recognize a method by its expression (expressions.py);
- attention.py, with rotations.py, which replaces two calls in an attention's own forward;
- causal_lm.py, with deferred_logits.py, which replaces a language model's loss;
- layers/, which runs a whole layer as one plan.

functions.py has their tools for reading and copying a library's functions. bundles.py tells them
when an op cannot run, because a deployment's bundle lacks it. usual_calls.py tells
`tff.precompile` in which ways a model may be called.
"""

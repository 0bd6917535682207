"""`torch.compile(model, backend="tff")`: runs each of Dynamo's graphs as a launcher.

Dynamo captures the graph and guards it. Everything else is the launcher's work: the plan, the
derived backward and the CUDA graphs. backend.py is the back end, and eager_calls.py turns the
graph's compiler-only nodes back into the calls that eager code makes. contexts.py keeps
a failed trace from leaving the graph's `with` blocks open.
"""

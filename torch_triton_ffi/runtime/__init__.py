"""What happens when a call has no plan.

`miss_handler` is the place to start: it receives every such call. It asks `trace_policy` whether
to trace the call, and the new entry goes into the function's `plan_cache`.
"""

"""Turns one real call of a host function into a verified plan.

The stages, in order:

1. Read the arguments. inputs.py notes their sizes, strides and values before anything runs.
   arguments.py says how a launcher reads dataclasses, modules and other objects.
2. Run the function for real. real_run.py does so, and fills a `Recording` (recording.py) with the
   launches and torch calls. torch_writes.py and addresses.py help to stop undeclared writes.
3. Choose an attempt. planner.py starts with every size symbolic. After a failure in the stages
   below, it holds more numbers constant and tries again, or leaves such calls to Python.
4. Run the function again on fake tensors (tensors.py) and symbolic numbers (numbers.py,
   polynomials.py). tracer.py does so, with warnings silenced (quiet.py). symbolic_inputs.py
   chooses the first symbols, and symbols.py turns the function's arithmetic into plan expressions,
   and its branches into guards. stand_ins.py does that for functions such as `math.sqrt`, and
   data_pointers.py for addresses. outside_tensors.py covers the tensors that are no arguments.
5. Meanwhile, collect the steps in builder.py. They come from Triton launches (launches.py), torch
   ops (torch_calls.py, op_recorder.py), TVM-FFI calls (foreign_calls.py), the plans of our other
   ops (inline.py) and the bodies of torch's custom ops (custom_ops.py). results.py converts what
   the function returns. If autograd records the call, gradients.py reports that to `tapes`.
6. Meanwhile too, watch for what no plan can reproduce. code_watch.py does so, with randomness.py
   for random numbers and type_tests.py for `type` and `isinstance`.
7. And find the Python state that the function reads, such as globals. state_watch.py follows its
   instructions (instruction_events.py), state_places.py and state_calls.py say what each one reads,
   and state_record.py decides what needs a guard. identities.py adds guards that no argument is
   itself part of that state.
8. Verify. verify.py checks that the plan, evaluated for this call, matches the recording.

Other code reaches the running trace through current.py. pattern.py describes the calls that a
precompiled plan serves.
"""

"""Gradients, for ops and launchers alike.

A formula is the user's derivative (formula.py). Its forward half fills in a `ctx` (context.py), and
its backward reads that. Both halves are traced into plans, so `ctx` has to travel between them as
plain data: see Note [Packed context] in layout.py. policy.py lists how ops and launchers differ.

An op with a formula has two hidden ops, `name__forward` and `name__backward`. A call that needs a
gradient goes through these files:

1. csrc/torch/autograd/autograd.cc takes a call on plain tensors at the Autograd key. Calls with
   subclasses, modes, transforms or tangents go to library/gradients/kernels.py instead.
2. The hidden forward runs its plan. On a miss, library/gradients/hidden_forward.py runs the user's
   code, and forward.py and values.py pack the `ctx` that it leaves.
3. The outputs get a node that holds the packed context. That is the C++ node in
   csrc/torch/autograd/backward_node.h, or a Python one from graph.py.
4. In the backward, the C++ node runs the hidden backward's plan. If it cannot, it calls native.py.
   From there, as from a Python node, backward.py chooses between showing the formula's own calls
   and calling the hidden backward (hidden_backward.py).
5. run_formula.py rebuilds `ctx`, calls the user's backward and checks what that returns.

A launcher of an autograd.Function has no ops, so its way is shorter:

1. csrc/torch/python/launcher_entry.cc takes a call on plain tensors. It passes any other call to
   the class's own `apply`, and then nothing here is involved.
2. The forward runs its plan. On a miss, launchers/function.py runs the user's code, and forward.py
   and values.py pack the `ctx`.
3. The outputs get the same C++ node.
4. The node runs the backward's plan, or else calls native.py, which calls launchers/backward.py.
5. run_formula.py calls the user's backward.

A launcher of a plain function has no formula. The package `tapes` derives its backward, and uses
this one for each Function and custom op that the function calls. function_classes.py runs a
Function's forward and backward for both kinds of launcher.

An op with no formula gets a node that raises: see opaque.py.
"""

"""The built-in ops, such as `tff.add` and `tff.rms_norm`.

They are written as a user would write them. Of this package they import only `tff.op`,
`tff.launcher`, `_compat` for torch's private state, and `library.lowering`.

Each op has a module of its own, with these parts. layer_norm.py is a short example.

1. `reference` is the same function in plain PyTorch. Tests compare the op with it.
2. `_empty_result` checks the arguments and allocates the result. It is also registered as the
   fake implementation, so the real op and the fake one cannot disagree.
3. The host function, decorated with `@op`, calls `_empty_result` and launches the kernels. It
   imports them from kernels/ inside its body, because Triton is slow to import.
4. Rules for autograd, vmap and DTensor follow. A backward that launches kernels calls a private
   op, such as `tff::_norm_backward`, so that torch.compile can trace it.
5. `lower_to` gives Inductor a formula in plain PyTorch to compile in the op's place, if that is
   faster in benchmarks/compiled_ops.py.

Every op can draw on checks.py (argument checks), rows.py (tile sizes) and rules.py (autograd, vmap,
DTensor and autocast). norms.py, gates.py and losses.py hold what one family of ops shares.

attention.py departs from this plan: it is a `tff.launcher`, for a reason that it gives.

CONTRIBUTING.md lists the steps for adding an op.

Throughout this folder, `by_x` names the gradient of the loss with respect to `x`. A tensor is often
treated as a matrix of `count` rows, each `width` elements long.
"""

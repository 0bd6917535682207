"""Makes plans and kernels ahead of time, and moves them between processes in a bundle file.

`tff.precompile` starts in `precompile`. `examples` turns the user's arguments into fake tensors,
and `passes` lists the calls that they stand for, forward and backward. `dry_run` traces each call
and compiles its kernels for one of the `targets`.

A model goes on to `model`. `dynamic_shapes` reads the ranges, and `probes` shows which ops the
model calls at a few sizes, after which `preservation` restores the model. `families` turns those
calls into polynomials of the sizes. `coverage` precompiles examples of each until the plans' guards
and kernel variants, which `array_values` computes for all sizes at once, leave none out.

`tff.save` starts in `save`. `manifest` collects each function's plans through `stored_plan`, their
kernel variants through `kernels`, and digests of the source through `sources`. `file` writes them.

`tff.load` starts in `load`, once the C++ runtime has checked the file. A function that is already
defined from the same source gains the bundle's plans. `sourceless` defines the missing functions,
and `fakes` gives those ops their fake implementations.

`listing` and `sdk` serve the `inspect` and `sdk` commands. docs/reference/bundle-format.md
describes the file.
"""

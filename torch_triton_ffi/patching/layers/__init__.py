"""Runs each layer of a transformers model as one plan, forward and backward.

A launcher of a module is traced for that module alone, and a model has dozens of layers. So the
launcher here takes a layer's weights as arguments, and one trace serves every layer that is built
alike. Its function builds a temporary *twin* of the layer around those weights, and calls the
layer's own forward on the twin. A warm call runs the plan, and builds nothing.

- description.py describes a layer without its tensors, and builds twins from that description.
- snapshot.py checks on each call that the layer is still as it was described, and gathers its
  tensors.
- stateful_arguments.py turns the update of a key-value cache into arguments and results.
- residuals.py rewrites the forward so that a residual add is fused into the norm after it.
- own_kernels.py replaces small matmuls, and the copies that grow a cache, with Triton launches.
- plans.py has the launchers, and the function that they trace.
- foreign_code.py and budget.py end a run that must not, or should not, be traced.
- planned_layer.py has the recipe, which chooses between the plan and the layer's modules.
"""

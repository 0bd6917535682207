"""The CPU back end, which runs Triton kernels on CPU tensors by translating them to C++.

The CUDA path never imports this package. A kernel goes through these stages, in order:

1. backend.py runs Triton's front end, which lowers the kernel to Triton's IR, and drives the rest.
2. ir.py parses the printed IR into Python objects.
3. contraction.py fuses multiplications and additions into `fma`, as a GPU's compiler does.
4. fusion.py decides which values are materialized in arrays. The others stay formulas, which are
   computed inside the loops that use them.
5. translate.py writes one C++ function that runs one program of the grid. It hands operations to
   formulas.py (with elementwise.py and libdevice.py), collectives.py, reductions.py and
   atomics.py. The loops come from loops.py and rows.py, and code.py and scalars.py are the
   vocabulary of them all.
6. toolchain.py compiles the function after its helper library, which is prelude.h and
   elementary.h, and caches the result.
7. The C++ runtime calls the function once for each program, on torch's threads if that pays.

tuning.py makes `@triton.autotune` time its configs on the CPU.

To support another elementwise operation, add it to a table in elementwise.py. Any other operation
goes in `collectives.BY_NAME`, or in `_Translator._operation` in translate.py.
"""

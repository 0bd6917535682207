"""Finds what a workload changes in other libraries, and prints it as JSON. Run it as a program.

A change is a function or class that has been replaced or removed, or any new or replaced attribute
that leads to code of ours. Other attributes are the libraries' own state, such as counters.
"""

import functools
import json
import logging
import os
import pathlib
import signal
import sys
import tempfile
import types
import warnings

import torch
import torch._inductor.codecache
import triton
import triton.language as tl
import triton.runtime.interpreter
from transformers import LlamaConfig, LlamaForCausalLM

LIBRARIES = ("torch", "triton", "tvm_ffi", "transformers", "builtins", "warnings", "logging")
USERS_MODULES = ("__main__", "sample_kernels")
PATCHED_BY_STAND_IN = {"triton.compiler.compiler.CompiledKernel._init_handles"}
CODE = (types.FunctionType, types.BuiltinFunctionType, type, property, staticmethod, classmethod)


def snapshot():
    """The attributes of the libraries' modules and classes, and Python's lists of hooks."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES + USERS_MODULES and module is not None:
            for attribute, value in list(vars(module).items()):
                found[f"{name}.{attribute}"] = value
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    found |= {f"{name}.{attribute}.{key}": v for key, v in vars(value).items()}
    for name, namespace in vars(torch.ops).items():
        if isinstance(namespace, types.ModuleType):
            found[f"torch.ops.{name}.__getattr__"] = vars(namespace).get("__getattr__")
    for name, logger in logging.root.manager.loggerDict.items():
        found[f"logger {name}"] = list(getattr(logger, "filters", ()))
    return found | {
        "sys.meta_path": list(sys.meta_path),
        "warnings.filters": list(warnings.filters),
        "profile": sys.getprofile(),
        "SIGINT": signal.getsignal(signal.SIGINT),
    }


def is_ours(value, depth=3):
    kind = type(value)
    if kind is types.FunctionType:  # `functools.wraps` hides its module, but not its globals.
        if value.__globals__.get("__name__", "").startswith("torch_triton_ffi"):
            return True
        parts = [vars(value).get("__wrapped__")]
    elif kind in (list, tuple):
        parts = value
    elif kind is types.SimpleNamespace:
        parts = vars(value).values()
    elif kind in (property, staticmethod, classmethod, types.MethodType, functools.partial):
        parts = [getattr(value, name, None) for name in ("fget", "__func__", "func")]
    else:
        cls = value if issubclass(kind, type) else kind
        return str(vars(cls).get("__module__")).startswith("torch_triton_ffi")
    return depth > 0 and any(is_ours(part, depth - 1) for part in parts)


def changes_since(before):
    after = snapshot()
    replaced = {
        name
        for name, value in before.items()
        if issubclass(type(value), CODE) and after.get(name) is not value
    }
    ours = {name for name, value in after.items() if is_ours(value)}
    return sorted((replaced - PATCHED_BY_STAND_IN) | ours)


@triton.jit
def needs_scratch(x, out):
    tl.store(out + tl.arange(0, 32), tl.make_tensor_descriptor(x, [32], [1], [32]).load([0]))


def workload(model):
    # These import our package, which must come after the first snapshot.
    import torch_triton_ffi as tff

    from helpers import DEVICE, HAS_GPU
    from sample_kernels import affine, affine_kernel
    from stand_in import StandIn

    def scale(x: torch.Tensor) -> torch.Tensor:
        assert isinstance(x.shape[0], int) and type(x.shape[0]) is int
        return affine(x)

    x = torch.ones(32, device=DEVICE)
    for _ in range(2):
        op = tff.op("patches::scale", mutates_args=())(scale)
        op(x), op(x)
    torch.compile(op, backend="aot_eager", dynamic=True)(x)
    with tff.frozen():
        op(x)
    tff.precompile(op, x, target="sm_80")
    tff.patch(model)
    tff.jit(affine_kernel)[(1,)](x, None, x.clone(), 2.0, 32, 32)
    launcher = tff.launcher(lambda x: needs_scratch[(1,)](x, x.clone()) and None)
    if HAS_GPU:
        launcher(x)
    else:
        with tempfile.TemporaryDirectory() as folder, StandIn(pathlib.Path(folder)).serving():
            launcher(x)


def main():
    config = LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=8)
    config.num_attention_heads = config.num_key_value_heads = 2
    model = LlamaForCausalLM(config)
    # Torch patches itself on the first compile.
    torch.compile(lambda x: x + 1, backend="aot_eager", dynamic=True)(torch.ones(3))
    before, environment = snapshot(), set(os.environ)

    from torch_triton_ffi import _patches

    found = {"imported": changes_since(before)}
    workload(model)
    # Everything that the package waits for is imported already, so it has needed no finder.
    _patches.when_imported("never_imported", print)
    found["used"] = changes_since(before)
    found["installed"] = [patch.target for patch in _patches.installed()]
    _patches.undo_all()
    found["undone"] = changes_since(before)
    found["environment"] = [name for name in set(os.environ) - environment if "TVM_FFI" in name]
    print(json.dumps(found))


if __name__ == "__main__":
    main()

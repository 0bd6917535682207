"""Runs one launch in Triton's interpreter, and leaves Triton able to compile afterwards."""

import contextlib
import functools
import itertools
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from torch_triton_ffi.ops.kernels.interpreter import INTERPRETED, _interpreted_loop, loop

_PATCHED = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)


@functools.cache
def _rewritten(fn):
    return interpreter.InterpretedFunction(fn).rewrite()


def _call_nested(kernel, *args, **kwargs):
    return _rewritten(kernel.fn)(*args, **kwargs)


def _iterate(bounds):
    """The interpreter replaces `tl.range`, but the built-in kernels hold the original."""
    return _interpreted_loop(bounds.start, bounds.end, bounds.step)


@contextlib.contextmanager
def _interpreting():
    saved = [(target, dict(vars(target))) for target in _PATCHED]
    # The interpreter patches the modules that it finds among a function's globals.
    interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    try:
        with (
            mock.patch.object(triton.JITFunction, "__call__", _call_nested),
            mock.patch.object(loop, "__iter__", _iterate),
            mock.patch.object(INTERPRETED, "value", True),
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        for target, members in saved:
            for name, value in list(vars(target).items()):
                if name not in members:
                    delattr(target, name)
                elif value is not members[name]:
                    setattr(target, name, members[name])


def _value(type_name, value):
    if type_name == "constexpr":
        return value
    if type_name == "tuple":
        return tuple(_value(*item) for item in value)
    dtype = tl.str_to_ty(type_name, None)
    data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def interpret(kernel, grid, arguments):
    builder = interpreter.interpreter_builder
    with _interpreting():
        values = {name: _value(*argument) for name, argument in arguments.items()}
        for parameter in kernel.params:  # an integer 1, which Triton compiles in
            if not parameter.is_constexpr and type(values[parameter.name]) is int:
                values[parameter.name] = _value("i32", values[parameter.name])
        builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            _call_nested(kernel, **values)

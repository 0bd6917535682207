"""Every public name of release 0.1.0 still resolves and accepts the same arguments.

Add to these lists with each release, and remove nothing. A function may gain optional parameters.
"""

import inspect
import operator
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi import __main__

import training_ops

_WRAP = (
    "fns, code, extra_cflags=None, extra_cuda_cflags=None, extra_ldflags=None, "
    "extra_include_paths=None"
)
_LOSS = 'target, ignore_index=-100, reduction="mean", label_smoothing=0.0, out_dtype=None'
_ATTENTION = "q, k, v, mask=None, is_causal=False, scale=None"

FUNCTIONS = {
    "op": (
        "name, fn=None, /, *, mutates_args, device_types=None, schema=None, tags=None, strict=False"
    ),
    "launcher": "fn=None, /, *, strict=False",
    "jit": "kernel",
    "explain": "fn, /, *args, **kwargs",
    "stats": "fn",
    "reset": "",
    "patch": "model, *, defer_logits=True",
    "unpatch": "model",
    "nn.GatedMLP": (
        'hidden_size, intermediate_size, activation="silu", bias=False, device=None, dtype=None'
    ),
    "wrap": _WRAP,
    "torch_wrap": _WRAP,
    "include_paths": "",
    "build_kernel": (
        "kernel, signature, constants=None, num_warps=4, num_stages=3, device=None, target=None"
    ),
    "launch_kernel": "fn, binary, grid, **arguments",
    "precompile": "fn, /, *args, target=None, config=None, **kwargs",
    "save": "path, fns=None",
    "load": "path",
    "frozen": "*, warn=False",
    "attention": _ATTENTION,
}
BUILT_IN_OPS = {
    "attention": _ATTENTION,
    "add": "x, y, out_dtype=None",
    "softmax": "x, dim=-1",
    "rms_norm": "x, weight=None, eps=1e-6",
    "add_rms_norm": "x, residual, weight=None, eps=1e-6",
    "layer_norm": "x, weight=None, bias=None, eps=1e-5",
    "swiglu": "gate, up",
    "geglu": "gate, up",
    "rope": "q, k, cos, sin",
    "cross_entropy": f"logits, {_LOSS}",
    "linear_cross_entropy": f"hidden, weight, {_LOSS}",
}
OP_METHODS = {
    "register_autograd": "backward, /, *, setup_context=None",
    "register_fake": "fn, /",
    "register_kernel": "device_types, fn=None, /",
    "register_vmap": "func=None",
    "register_autocast": "device_type, cast_inputs",
    "register_torch_dispatch": "torch_dispatch_class, fn=None, /",
    "register_sharding": "rule, /",
    "set_kernel_enabled": "device_type, enabled=True",
    "apply": "*args, **kwargs",
}
MODULES = ("RMSNorm", "LayerNorm", "Softmax", "CrossEntropyLoss")
COMMANDS = ("build", "info", "inspect FILE [--plans]", "sdk FOLDER [--with-torch]")
CPP_NAMES = {
    "launch.h": (
        "TFF_HOST TFF_KERNEL Tensor TensorView Launch On Meta GridSize Named Empty EmptyLike "
        "CeilDiv NextPowerOf2"
    ),
    "bundle.h": "LoadBundle LoadIntoTorch",
}


def parameters_of(text):
    return list(inspect.signature(eval(f"lambda {text}: None")).parameters.values())


def assert_accepts(function, text):
    """Each released parameter has its place, name and default, and any new one is optional."""
    today = dict(inspect.signature(function).parameters)
    in_order = list(today.values())
    for position, old in enumerate(parameters_of(text)):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            (new,) = (p for p in in_order if p.kind is old.kind)
        else:
            new = today[old.name] if old.kind is old.KEYWORD_ONLY else in_order[position]
            assert new.kind in (old.kind, old.POSITIONAL_OR_KEYWORD), old
            assert new.name == old.name or old.kind is old.POSITIONAL_ONLY, old
            assert new.default == old.default or old.default is old.empty, old
        del today[new.name]
    assert all(p.default is not p.empty for p in today.values() if "VAR" not in p.kind.name)


def test_the_names_are_exported():
    names = {name.partition(".")[0] for name in FUNCTIONS | BUILT_IN_OPS}
    assert names <= set(tff.__all__) and {*MODULES, "GatedMLP"} <= set(tff.nn.__all__)
    assert isinstance(tff.__version__, str)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    assert_accepts(operator.attrgetter(name)(tff), FUNCTIONS[name])


@pytest.mark.parametrize("name", BUILT_IN_OPS)
def test_a_built_in_op(name):
    """An op binds its arguments by its schema."""
    released = parameters_of(BUILT_IN_OPS[name])
    formals = getattr(torch.ops.tff, name).default._schema.arguments
    assert name in FUNCTIONS or isinstance(getattr(tff, name), type(training_ops.scale))
    for old, new in zip(released, formals[: len(released)], strict=True):
        default = new.default_value if new.has_default_value() else old.empty
        assert (new.name, default, new.kwarg_only) == (old.name, old.default, False)
    assert all(new.has_default_value() for new in formals[len(released) :])


@pytest.mark.parametrize("name", OP_METHODS)
def test_a_method_of_an_op(name):
    assert_accepts(getattr(training_ops.scale, name), OP_METHODS[name])


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_the_constructor_of_torchs(name):
    ours, theirs = getattr(tff.nn, name), getattr(torch.nn, name)
    assert issubclass(ours, theirs) and inspect.signature(ours) == inspect.signature(theirs)
    assert list(inspect.signature(ours.forward).parameters) == list(
        inspect.signature(theirs.forward).parameters
    )


def test_the_attributes_of_returned_objects():
    binary = tff.build_kernel(training_ops.scale_kernel, "*fp32,*fp32,fp32,i32", {"BLOCK": 16})
    stats, module = tff.stats(training_ops.scale), torch.nn.RMSNorm(4)
    counters = "native_calls python_calls traces compiles"
    for value, names in (
        (binary, "name target shared_bytes ptx cubin"),
        (stats, counters),
        (tff.patch(module), "changed skipped"),
        (tff.unpatch(module), "changed skipped"),
        (tff.nn.GatedMLP(4, 4), "gate_proj up_proj down_proj act_fn"),
        (training_ops.Gate, "apply forward backward"),
        (training_ops.Product, "apply forward backward __name__"),
        (training_ops.containers, "__name__ __doc__ __wrapped__"),
    ):
        assert [name for name in names.split() if not hasattr(value, name)] == []
    assert isinstance(stats, Mapping) and set(counters.split()) <= set(stats)


@pytest.mark.parametrize("usage", COMMANDS)
def test_a_command(usage, monkeypatch, capsys):
    command, *arguments = usage.split()
    monkeypatch.setattr(sys, "argv", ["torch_triton_ffi", command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        __main__.main()
    shown = capsys.readouterr().out.partition("\n\n")[0].lower().split()
    assert {argument.lower() for argument in arguments} <= set(shown)
    required = [word for word in shown[shown.index(command) + 1 :] if not word.startswith("[")]
    assert len(required) == sum(not argument.startswith("[") for argument in arguments)


@pytest.mark.parametrize("header", CPP_NAMES)
def test_a_cpp_header(header):
    """The tests of C++ host functions and of bundles compile programs that use these names."""
    paths = (Path(folder, "tff", header) for folder in tff.include_paths())
    code = re.sub(r"//.*", "", next(filter(Path.is_file, paths)).read_text())
    assert set(CPP_NAMES[header].split()) <= set(re.findall(r"\w+", code))

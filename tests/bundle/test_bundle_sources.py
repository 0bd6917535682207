"""Which edits make tff.load refuse a bundle, and which changes of state do not."""

import gc
import importlib
import itertools

import pytest

import torch_triton_ffi as tff
from torch_triton_ffi.bundle.sources import first_change, sources_of

from bundles import meta
from helpers import assert_identical, randn

HEADER = """
import dataclasses, functools, types
import numpy, torch, triton, triton.language as tl
from sample_kernels import affine
"""
numbers = itertools.count()


@pytest.fixture
def host_from(tmp_path, monkeypatch):
    def load(definitions, result):
        path = tmp_path / f"edited_{next(numbers)}.py"
        host = f"def host(x: torch.Tensor) -> torch.Tensor:\n    return {result}\n"
        path.write_text(f"{HEADER}\n{definitions}\n{host}")
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(path.stem).host

    return load


def holder(*members):
    return "\n    ".join(["class Holder:", *members]) + "\nV = Holder()"


GETTER = "def get(self): return self.inner()"
# Definitions with a ? in them, what the host function returns, and two texts for the ?.
EDITS = {
    "a dtype of Triton's": ("V = tl.?", "V", "float16", "float32"),
    "a constexpr": ("V = tl.constexpr(tl.?)", "V", "float16", "bfloat16"),
    "a kernel's global": ("T = tl.?\n@triton.jit\ndef V(x): x.to(T)", "V", "int8", "int32"),
    "a function of torch's": ("V = torch.?", "V(x)", "relu", "tanh"),
    "an aten op": ("V = torch.ops.aten.?.default", "V(x)", "relu", "tanh"),
    "a function of Triton's": ("V = tl.?", "V", "exp", "log"),
    "a module of torch's": ("V = torch.nn.?()", "V(x)", "ReLU", "Tanh"),
    "an option of such a module": ("V = torch.nn.LeakyReLU(?)", "V(x)", "0.1", "0.2"),
    "None": ("V = ?", "V", "None", "2.0"),
    "a list's length": ("V = [1, 2?]", "sum(V)", "", ", 3"),
    "a long list": ("V = [0] * 2000 + [?]", "sum(V)", "1", "2"),
    "a set": ("V = {1, ?}", "1 in V", "2", "3"),
    "a dict's keys": ("V = {?: 1}", "V.get(x.dtype)", "torch.half", "torch.float"),
    "a tuple as key": ("V = {(1, 2): ?}", "V[1, 2]", "1", "2"),
    "a NumPy scalar": ("V = numpy.float32(?)", "V", "1", "2"),
    "a NumPy array": ("V = numpy.array([?])", "V[0]", "1", "2"),
    "a namespace": ("V = types.SimpleNamespace(a=?)", "getattr(V, 'a')", "1", "2"),
    "the order of a dataclass's fields": (
        "@dataclasses.dataclass\nclass C:\n    ?",
        "C(1, 2).a",
        "a: int; b: int",
        "b: int; a: int",
    ),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass C:\n    a: int\nV = C(?)",
        "V.a",
        "1",
        "2",
    ),
    "an attribute of self": (
        holder("def get(self): return self.g") + "\nV.g = ?",
        "V.get()",
        "1",
        "2",
    ),
    "a method of self": (holder(GETTER, "def inner(self): return ?"), "V.get()", "1", "2"),
    "a bound method": (holder(GETTER, "def inner(self): return ?") + ".get", "V()", "1", "2"),
    "a property": (holder("@property", "def a(self): return ?"), "V.a", "1", "2"),
    "a callable object": (holder("def __call__(self): return ?"), "V()", "1", "2"),
    "a base's method": (
        "class A:\n    def f(self): return ?\nclass B(A):\n    def f(self): return super().f()",
        *("B().f()", "1", "2"),
    ),
    "two names swapped": (
        "def f(): return 1\ndef g(): return 2\nA, B = ?",
        "f, g, A, B",
        "f, g",
        "g, f",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_and_its_absence_is_not(edit, host_from):
    template, result, before, after = EDITS[edit]
    old, same, new = (
        sources_of(tff.launcher(host_from(template.replace("?", value), result)))
        for value in (before, before, after)
    )
    assert old == same
    assert first_change(old, new) and first_change(new, old)


STATES = {
    "a counter": "calls = 0\ndef f():\n    global calls\n    calls += 1",
    "a lazy value": "made = None\ndef f():\n    global made\n    made = made or 4",
    "a dict": "cache = {}\ndef f():\n    cache[1] = 2",
    "a log": "log = []\ndef f():\n    log.append(1)",
    "an attribute": holder("n = 0", "def f(self): self.n += 1") + "\nf = V.f",
    "a cached property": holder("@functools.cached_property", "def a(self): return 1")
    + "\nf = lambda: V.a",
    "a cached function": "@functools.cache\ndef f(): return 1",
}


@pytest.mark.parametrize("state", STATES)
def test_what_changes_by_running_is_no_edit(state, host_from):
    host = host_from(STATES[state], "f()")
    fresh = sources_of(launcher := tff.launcher(host))
    host(None)
    assert first_change(sources_of(launcher), fresh) is None


@pytest.mark.parametrize("kind", ["op", "launcher"])
def test_an_edited_function_refuses_the_bundle_and_keeps_its_own_answer(kind, host_from, tmp_path):
    def define(activation):
        host = host_from(f"ACTIVATION = torch.{activation}", "ACTIVATION(affine(x))")
        return (
            tff.op("test::activated", host, mutates_args=()) if kind == "op" else tff.launcher(host)
        )

    tff.precompile(old := define("relu"), meta(8))
    tff.save(path := tmp_path / "ops.tff", old)
    del old
    gc.collect()
    edited = define("tanh")
    with pytest.raises(ValueError, match="other source.* its host function.* differs"):
        tff.load(path)
    assert_identical(edited(x := randn(8)), (x * 2).tanh())

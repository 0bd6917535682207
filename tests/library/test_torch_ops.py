"""`torch.ops` enters by the op's native entry, and is otherwise as torch made it."""

import copy
import inspect
import weakref
from unittest import mock

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi import _native

from helpers import assert_identical, define, natively, needs_torchscript, packet, randn
from sample_kernels import affine


def test_plain_calls_skip_torchs_parser_and_others_reach_it():
    parsed = []
    entry = _native.bridge().Entry

    def watched_entry(kind, fields):
        def parser(*args, **kwargs):
            parsed.append(type(args[0]))
            return fields["torchs_entry"](*args, **kwargs)

        return entry(kind, fields | {"torchs_entry": parser})

    class Subclass(Tensor):
        pass

    with mock.patch.object(_native.bridge(), "Entry", watched_entry):
        op, x = define(affine), randn(9)
    op(x, 3.0)
    for call in (packet(op), packet(op).default):
        parsed.clear()
        with natively(op):
            assert_identical([call(x, 3.0), call(x, factor=3), call(factor=3.0, x=x)], [x * 3] * 3)
        assert parsed == []
        assert type(call(x.as_subclass(Subclass), 3.0)) is Subclass
        assert parsed[0] is Subclass


def test_bad_calls_get_the_errors_of_any_torch_op():
    ours = packet(tff.op("ours::refuses", affine, mutates_args=()))
    torch.library.custom_op("torchs::refuses", affine, mutates_args=())
    x = randn(3)
    for args, kwargs in [((), {}), ((x, "2"), {}), ((x, 1.0, x, x), {}), ((x,), {"scale": 1})]:
        messages = []
        for call in (ours, torch.ops.torchs.refuses):
            with pytest.raises(RuntimeError) as raised:
                call(*args, **kwargs)
            messages.append(str(raised.value).replace("torchs::", "ours::"))
        assert messages[0] == messages[1]


@pytest.mark.parametrize(
    "kind, value",
    [
        ("str", "a"),
        ("str[]", ["a"]),
        ("Device", torch.device("cpu")),
        ("ScalarType", torch.half),
        ("complex", 1j),
        ("Scalar", 1j),
        ("Scalar", 2),
        ("Dict(str, int)", {"a": 1}),
        ("(int, (int, float))", (1, (2, 3.0))),
        ("(int?, float[], bool)", (None, [1.0], True)),
    ],
    ids=str,
)
def test_results_are_those_of_any_torch_op(kind, value):
    options = {"mutates_args": (), "schema": f"(Tensor x) -> {kind}"}
    ours, x = tff.op("ours::gives", lambda x: value, **options), randn(3)
    ours.register_kernel(None, lambda x: value)
    torchs = torch.library.custom_op("torchs::gives", lambda x: value, **options)
    assert repr([ours(x), packet(ours)(x), packet(ours).default(x)]) == repr([torchs(x)] * 3)


def test_the_function_behind_an_entry_is_copied_and_referred_to_as_a_function():
    function = torch.ops.tff.add.op
    assert copy.copy(function) is copy.deepcopy(function) is weakref.ref(function)() is function


def test_going_native_leaves_an_entry_the_same_key(monkeypatch):
    with monkeypatch.context() as before_the_build:
        before_the_build.setattr(_native, "is_built", lambda: False)
        op, x = define(affine), randn(5)
    entries = packet(op), packet(op).default
    table, signatures = dict.fromkeys(entries), list(map(inspect.signature, entries))
    op(x)
    with natively(op):
        assert_identical([entry(x) for entry in entries], [x * 2] * 2)
    assert all(entry in table for entry in entries)
    assert list(map(inspect.signature, entries)) == signatures


def test_a_packet_finds_an_overload_that_it_gains_later():
    op, x = tff.op("test::overloaded", affine, mutates_args=()), randn(5)
    op(x)
    # A library that is only collected leaves its overload listed, which breaks later compiles.
    with torch.library._scoped_library("test", "FRAGMENT") as library:
        library.define("overloaded.named(Tensor x, str name) -> Tensor")
        library.impl("overloaded.named", lambda x, name: x + len(name), "CompositeExplicitAutograd")
        assert_identical(torch.ops.test.overloaded(x, "abc"), x + 3)
        with natively(op):
            assert_identical(torch.ops.test.overloaded(x), x * 2)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_and_fx_know_the_op():
    def twice(x: Tensor) -> Tensor:
        return torch.ops.tff.add(x, x)

    x = randn(5)
    twice(x)
    for graph in (
        torch.jit.script(twice),
        torch.jit.trace(twice, x),
        torch.fx.symbolic_trace(twice),
    ):
        assert "tff.add" in graph.code
        with natively(tff.add):
            assert_identical(graph(x), x * 2)

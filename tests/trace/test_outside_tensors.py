"""Plans that use tensors which are no arguments: globals, weights, caches and literals."""

import functools
import gc
import weakref

import numpy
import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from helpers import (
    DEVICE,
    assert_identical,
    check,
    define,
    falls_back,
    natively,
    randn,
    undecorated,
)
from sample_kernels import affine, launch_affine

TABLE = None


def with_table(x: Tensor) -> Tensor:
    return affine(x, 2.0, TABLE[: len(x)]) + TABLE.sum()


@pytest.fixture(params=[tff.launcher, define], ids=["launcher", "op"])
def wrap(request):
    return functools.partial(request.param, strict=True)


@pytest.fixture(autouse=True)
def _table(monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", randn(16))


def test_a_global_is_read_on_every_call(wrap):
    fn = wrap(with_table)
    check(fn, randn(8))
    for change in (lambda: TABLE.mul_(2), lambda: setattr(TABLE, "data", randn(16))):
        change()
        x = randn(5)
        with natively(fn):
            assert_identical(fn(x), undecorated(fn, x))


@pytest.mark.filterwarnings("ignore:.*traced again and again")
def test_a_global_may_be_replaced_or_change_its_layout(wrap, monkeypatch):
    fn = wrap(with_table)
    check(fn, randn(8))
    for change in (
        lambda: monkeypatch.setitem(globals(), "TABLE", randn(16)),
        lambda: TABLE.resize_(32).normal_(),
        lambda: setattr(TABLE, "data", randn(64)[::2]),
        lambda: setattr(TABLE, "data", randn(16, dtype=torch.float16)),
        lambda: torch.utils.swap_tensors(TABLE, randn(16, dtype=torch.float16)),
    ):
        change()
        check(fn, randn(8))


def test_an_op_with_a_global_is_inlined():
    inner = define(with_table)
    outer = tff.launcher(lambda x: inner(x) * 2, strict=True)
    check(outer, randn(8))
    TABLE.add_(1)
    calls = tff.stats(inner).native_calls
    with natively(outer):
        result = outer(x := randn(8))
    assert tff.stats(inner).native_calls == calls
    assert_identical(result, undecorated(inner, x) * 2)


def _positions(count):
    return torch.arange(count, device=DEVICE).float()


@pytest.mark.parametrize("kind", ["dict", "cache", "bounded cache"])
def test_a_cached_table_needs_no_warning_on_the_call_that_makes_it(kind):
    tables = {}

    def from_dict(count):
        if count not in tables:
            tables[count] = _positions(count)
        return tables[count]

    cached = functools.lru_cache(None if kind == "cache" else 4)(_positions)
    table_of = from_dict if kind == "dict" else cached
    fn = tff.launcher(lambda x: affine(x, 1.0, table_of(len(x))), strict=True)
    for count in (8, 5):
        fn(randn(count))
        check(fn, randn(count))
    table_of(8).add_(100)
    with natively(fn):
        assert fn(torch.zeros(8, device=DEVICE))[0] == 100
    tables.clear(), cached.cache_clear()
    assert fn(torch.zeros(8, device=DEVICE))[0] == 0


def test_a_workspace_is_written_and_its_version_advances():
    workspace, total = randn(8), torch.zeros((), device=DEVICE)

    def fn(x):
        total.add_(launch_affine(x, workspace, 2.0).sum())
        return workspace

    launcher, x = tff.launcher(fn, strict=True), torch.ones(8, device=DEVICE)
    launcher(x)
    versions = workspace._version, total._version
    with natively(launcher):
        assert launcher(x) is workspace
    assert total == 32
    assert (workspace._version, total._version) == (versions[0], versions[1] + 1)


def test_a_tensor_that_is_stored_again_stays_the_real_one():
    class Holder:
        table = randn(8)

    def fn(x):
        Holder.table = Holder.table.to(x.device).contiguous()
        return x + Holder.table

    table = Holder.table
    check(tff.launcher(fn, strict=True), randn(8))
    assert Holder.table is table


def test_a_literal_is_new_on_every_call(wrap):
    def fn(x: Tensor) -> Tensor:
        weights = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=x.device)
        return weights.mul_(x[[2, 0]]) + x.new_tensor([5, 6])

    fn = wrap(fn)
    for _ in range(2):
        check(fn, randn(4))


def test_a_tensor_from_a_large_array_runs_as_python():
    array = numpy.zeros(5000, numpy.float32)
    fn = tff.launcher(lambda x: x + torch.tensor(array, device=x.device)[0])
    with falls_back(fn, "makes a tensor from an array"):
        for value in (0, 1):
            array[0] = value
            assert fn(torch.zeros(1, device=DEVICE)) == value


def test_a_tensor_from_a_place_with_no_guard_runs_as_python():
    tensors = [randn(8), randn(8)]
    found = weakref.ref(tensors[0])
    fn, x = tff.launcher(lambda x: x + found()), randn(8)
    with falls_back(fn, "nor in a place that can be guarded"):
        assert_identical(fn(x), x + tensors[0])


def test_a_replaced_tensor_is_freed(monkeypatch):
    fn = tff.launcher(with_table, strict=True)
    check(fn, randn(8))
    old = weakref.ref(TABLE)
    globals()["TABLE"] = randn(16)
    check(fn, randn(8))
    gc.collect()
    assert old() is None


def test_a_bundle_cannot_hold_such_a_plan(tmp_path):
    fn = tff.launcher(with_table)
    check(fn, randn(8))
    with pytest.raises(ValueError, match="not one of its arguments"):
        tff.save(tmp_path / "bundle", [fn])

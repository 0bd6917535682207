"""Finding out whether autocast changes an op leaves no trace in the user's program."""

import functools
import random
import types

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_triton_ffi as tff
from torch_triton_ffi.library import autocast_probe

from helpers import DEVICE, assert_identical, define, randn
from sample_kernels import affine

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as Python")
TABLE = None


class OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16)


def new_table():
    return torch.ones(4, 4, device=DEVICE)


def in_functools_cache():
    return functools.cache(lambda: new_table())


def in_cached_property():
    class Tables:
        @functools.cached_property
        def ones(self):
            return new_table()

    tables = Tables()
    return lambda: tables.ones


def in_dict():
    tables = {}

    def table():
        if "ones" not in tables:
            tables["ones"] = new_table()
        return tables["ones"]

    return table


def in_attribute():
    holder = types.SimpleNamespace(ones=None)

    def table():
        holder.ones = new_table() if holder.ones is None else holder.ones
        return holder.ones

    return table


def in_closure():
    ones = None

    def table():
        nonlocal ones
        return (ones := new_table() if ones is None else ones)

    return table


def in_global():
    def table():
        global TABLE
        return (TABLE := new_table() if TABLE is None else TABLE)

    globals()["TABLE"] = None
    return table


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "cache", [in_functools_cache, in_cached_property, in_dict, in_attribute, in_closure, in_global]
)
def test_no_fake_tensor_stays_in_a_cache(cache, compiled):
    table, x = cache(), randn(3, 4)

    @define
    def project(x: Tensor) -> Tensor:
        return (x @ table()).float()

    project.register_fake(lambda x: torch.empty_like(x))
    with autocast():
        if compiled:
            actual = torch.compile(lambda x: project(x), fullgraph=True, backend="aot_eager")(x)
        else:
            with OpLog():
                actual = project(x)
        assert_identical(actual, (x @ new_table()).float())
    assert type(table()) is Tensor


def test_a_mode_still_sees_an_op_that_caches_only_numbers():
    factor = functools.cache(lambda: 3.0)

    @define
    def scale(x: Tensor) -> Tensor:
        return affine(x, factor())

    x = randn(4)
    with autocast(), OpLog() as log:
        scale(x)
    assert log.names == [scale._qualname]


def test_no_random_number_is_drawn():
    @define
    def noisy(x: Tensor) -> Tensor:
        return x * random.random()

    x = torch.ones(1, device=DEVICE)
    noisy(x)
    random.seed(0)
    with autocast(), OpLog():
        assert_identical(noisy(x), x * random.Random(0).random())


def test_a_call_like_an_earlier_one_is_not_probed_again(monkeypatch):
    runs, run = [], autocast_probe.call_without_launching

    def counted(fn, *args, **kwargs):
        runs.append(fn)
        return run(fn, *args, **kwargs)

    monkeypatch.setattr(autocast_probe, "call_without_launching", counted)
    x = randn(3, 8)
    with autocast(), OpLog() as log:
        for _ in range(5):
            tff.swiglu(x, x)
    assert log.names == ["tff::swiglu"] * 5 and len(runs) == 2


def test_the_answer_is_for_one_shape():
    @define
    def square(x: Tensor) -> Tensor:
        return x @ x if x.shape[0] == x.shape[1] else affine(x)

    wide, even = randn(2, 4), randn(4, 4)
    with autocast(), OpLog():
        assert [square(x).dtype for x in (wide, even, wide)] == [
            x.dtype for x in (wide, even @ even, wide)
        ]

"""A derived backward keeps tensors, modules and its own node for as long as eager mode would."""

import gc
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torch_triton_ffi as tff

from eager import eager, in_plans, warmed
from functions import block
from helpers import DEVICE, assert_identical, leaf, natively, randn


def test_nothing_is_kept_that_eager_mode_would_free():
    launcher = warmed(lambda x, w: [x.exp(), (x + w).tanh()][1], leaf(64), leaf(64))
    x = leaf(64) * 1
    memory = StorageWeakRef(x.untyped_storage())
    with natively(launcher):
        out = launcher(x, leaf(64))
    del x
    assert memory.expired()
    memory, loss = StorageWeakRef(out.untyped_storage()), out.sum()
    del out
    assert not memory.expired()
    loss.backward()
    assert memory.expired()


_probed = []


@torch.library.custom_op("test_tapes::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    _probed.append(_probed[0].expired())
    return x.clone()


probe.register_fake(torch.empty_like)
probe.register_autograd(lambda ctx, grad: probe(grad))


def test_the_backward_frees_a_saved_tensor_after_its_last_use():
    def fn(x, factor):
        return probe(x) * factor

    def run(function):
        factor = randn(64)
        _probed[:] = [StorageWeakRef(factor.untyped_storage())]
        loss = function(leaf(64), factor).sum()
        del factor
        loss.backward()
        return _probed[1:]

    launcher = tff.launcher(fn, strict=True)
    assert run(launcher) == run(launcher) == [False, True]
    with in_plans(launcher):
        assert run(launcher) == run(fn) == [False, True]


def test_a_node_outlives_its_launcher():
    launcher, x, w = warmed(block, leaf(4, 8), leaf(8)), leaf(4, 8), leaf(8)
    out, gone = launcher(x, w), weakref.ref(launcher)
    del launcher
    gc.collect()
    assert gone() is None
    assert_identical(*(torch.autograd.grad(y.sum(), (x, w)) for y in (out, eager(block)(x, w))))


def test_a_module_that_has_trained_is_freed():
    run, module = tff.launcher(lambda module, x: module(x)), torch.nn.Linear(4, 4).to(DEVICE)
    for _ in range(3):
        run(module, leaf(3, 4)).sum().backward()
    assert tff.stats(run).native_calls == 3
    weight = weakref.ref(module.weight)
    del module
    gc.collect()
    assert weight() is None

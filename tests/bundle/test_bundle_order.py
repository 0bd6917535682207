"""Functions that are defined or changed after tff.load."""

import gc
import warnings

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from bundles import meta, without_source
from helpers import assert_identical, check, define, randn
from sample_kernels import affine


def test_defining_a_loaded_op_warns_once_and_gives_a_working_op(tmp_path):
    tff.precompile(op := define(affine), meta(8))
    name = without_source(tmp_path / "ops.tff", op)._qualname
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        define(affine)  # it has another name
        with pytest.raises(RuntimeWarning, match=f"drops the bundle's plans for {name}.*before"):
            tff.op(name, affine, mutates_args=())
        check(tff.op(name, affine, mutates_args=()), randn(8))


@pytest.mark.parametrize("change", ["its fake", "its backward", "its callee"])
def test_a_change_that_drops_a_bundles_plans_warns(change, tmp_path):
    inner = define(affine)

    @define
    def outer(x: Tensor) -> Tensor:
        return inner(x)

    outer.register_autograd(lambda ctx, grad: grad * 2)
    tff.precompile(outer, meta(8, requires_grad=True))
    tff.save(tmp_path / "ops.tff", outer)
    tff.reset()
    tff.load(tmp_path / "ops.tff")
    with pytest.warns(RuntimeWarning, match=f"drops the bundle's plans for .*{outer._qualname}"):
        if change == "its fake":
            outer.register_fake(torch.empty_like)
        elif change == "its backward":
            outer.register_autograd(lambda ctx, grad: grad + grad)
        else:
            tff.op(inner._qualname, affine, mutates_args=())


def test_defining_a_loaded_launcher_warns(tmp_path):
    def defined_late(x):
        return affine(x)

    tff.precompile(launcher := tff.launcher(defined_late), meta(8))
    tff.save(tmp_path / "ops.tff", launcher)
    del launcher
    gc.collect()
    tff.load(tmp_path / "ops.tff")
    with pytest.warns(RuntimeWarning, match="defined_late was defined after tff.load"):
        launcher = tff.launcher(defined_late)
    assert_identical(launcher(x := randn(8)), x * 2)

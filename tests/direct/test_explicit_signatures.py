"""tff.build_kernel and tff.launch_kernel."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, define, natively, randn, warm_call
from sample_kernels import affine_kernel, store_kernel

SIGNATURE = "*fp32, *fp32, fp32, i32"
CONSTANTS = {"bias": None, "BLOCK": 64}


def build(signature=SIGNATURE, constants=CONSTANTS, **options):
    options = options if "target" in options else {"device": DEVICE} | options
    return tff.build_kernel(affine_kernel, signature, constants, **options)


def launch(binary, x, /, **changes):
    arguments = {"x": x, "out": torch.empty_like(x), "factor": 2, "count": x.numel()} | changes
    grid = lambda meta: ((x.numel() + meta["BLOCK"] - 1) // meta["BLOCK"],)  # noqa: E731
    tff.launch_kernel(fn=affine_kernel, binary=binary, grid=grid, **arguments)
    return arguments["out"]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_target_needs_no_gpu(target):
    @triton.jit
    def total(x, out):
        tl.store(out, tl.sum(tl.load(x + tl.arange(0, 1024))))

    binary = tff.build_kernel(total, "*fp16:16,*fp16", num_warps=8, target=target)
    assert (binary.name, binary.target, binary.cubin[:4]) == ("total", target, b"\x7fELF")
    assert f".target {target}" in binary.ptx and ".reqntid 256" in binary.ptx
    assert "ld.global.v2" in binary.ptx  # only an aligned pointer is loaded in vectors
    assert binary.shared_bytes >= 8 * 2


def test_one_binary_serves_every_length_and_alignment(each_back_end):
    binary, values = build(), randn(200)
    for x in (values[:128], values[1:], values[:1], values[:0]):
        assert_identical(launch(binary, x), x * 2)
    same = {"BLOCK": tl.constexpr(64), "bias": None, "num_warps": 4, "num_stages": 3}
    assert_identical(launch(binary, values, factor=0.5, **same), values / 2)


@pytest.mark.parametrize(
    "type_, value",
    [("i64", 2**40), ("i8", -128), ("u32", 2**32 - 1), ("i1", True), ("fp64", 0.1), ("fp16", -1.5)],
)
def test_scalars_arrive_in_their_stated_types(each_back_end, type_, value):
    out = torch.zeros(1, dtype=torch.float64, device=DEVICE)
    binary = tff.build_kernel(store_kernel, f"*fp64,{type_}", device=DEVICE)
    tff.launch_kernel(store_kernel, binary, (1,), out=out, value=value)
    assert out.item() == value


@pytest.mark.parametrize(
    "changes, error, text",
    [
        ({"x": torch.float16}, TypeError, "'x' to be a torch.float32 tensor.*float16"),
        ({"x": 4096}, TypeError, "'x' to be a torch.float32 tensor"),
        ({"count": 1.5}, TypeError, "'count' to be a number of type i32"),
        ({"count": torch.int32}, TypeError, "'count' to be a number of type i32"),
        ({"count": 2**31}, OverflowError, "'count' to be within the range of i32"),
        ({"factor": "2"}, TypeError, "'factor'"),
        ({"BLOCK": 128}, ValueError, "'BLOCK' to be 64"),
        ({"bias": torch.float32}, ValueError, "'bias' to be None"),
        ({"num_warps": 8}, ValueError, "'num_warps' to be 4"),
        ({"size": 8}, TypeError, "got 'size'"),
    ],
)
def test_an_argument_that_does_not_fit_is_refused(changes, error, text):
    """A dtype stands for a tensor of it."""
    changes = {
        k: randn(8, dtype=v) if isinstance(v, torch.dtype) else v for k, v in changes.items()
    }
    binary, out = build(), torch.zeros(8, device=DEVICE)
    with pytest.raises(error, match=f"kernel affine_kernel: expected .*{text}"):
        launch(binary, randn(8), out=out, **changes)
    assert not out.any()


def test_a_promise_of_alignment_is_checked():
    binary, x = build("*fp32:16,*fp32,fp32,i32:16"), randn(33)
    assert_identical(launch(binary, x[:32]), x[:32] * 2)
    for view, name in [(x[1:], "x"), (x, "count")]:
        with pytest.raises(ValueError, match=f"'{name}' of kernel affine_kernel to be a multiple"):
            launch(binary, view)


def test_another_kernel_device_or_grid_and_a_missing_argument_are_refused():
    binary, x = build(), randn(8)
    with pytest.raises(ValueError, match="got another, store_kernel"):
        tff.launch_kernel(store_kernel, binary, (1,))
    with pytest.raises(TypeError, match="the argument 'out'"):
        tff.launch_kernel(affine_kernel, binary, (1,), x=x)
    with pytest.raises(ValueError, match="grid axis z"):
        tff.launch_kernel(affine_kernel, binary, (1, 1, 2**16), x=x, out=x, factor=1, count=8)
    with pytest.raises(ValueError, match="its target, sm_75"):
        launch(build(target="sm_75"), x)


@pytest.mark.parametrize(
    "options, text",
    [
        ({"signature": "*fp32,i32"}, "4 types"),
        ({"signature": "*fp33,*fp32,fp32,i32"}, "parameter 'x'.*'\\*fp33'"),
        ({"signature": "*fp32,*fp32,fp32:16,i32"}, "parameter 'factor'"),
        ({"constants": {"bias": None}}, "constexpr 'BLOCK'"),
        ({"constants": CONSTANTS | {"WIDTH": 1}}, "'WIDTH'"),
        ({"target": "hopper"}, "'target'"),
        ({"device": 99}, "'device'"),
        ({"device": "cpu", "target": "sm_90"}, "'device' or 'target'"),
        ({"num_warps": 3}, "'num_warps'"),
    ],
)
def test_a_bad_build_is_refused(options, text):
    with pytest.raises(ValueError, match=f"tff.build_kernel.*{text}"):
        build(**options)


def test_numpy_arrays():
    binary, x, out = build(device="cpu"), np.ones(8, np.float32), np.zeros(8, np.float32)
    x.flags.writeable = False
    tff.launch_kernel(affine_kernel, binary, (1,), x=x, out=out, factor=3, count=8)
    assert out.tolist() == [3] * 8
    with pytest.raises(ValueError, match="'out' to a read-only"):
        tff.launch_kernel(affine_kernel, binary, (1,), x=out, out=x, factor=3, count=8)


def test_a_host_function_that_launches_a_binary_is_native():
    binary = build()

    @define(strict=True)
    def doubled(x: Tensor) -> Tensor:
        return launch(binary, x)

    assert doubled(torch.empty(3, device="meta")).shape == (3,)
    warm_call(doubled, randn(100))
    with natively(doubled):
        assert_identical(doubled(x := randn(301)), x * 2)

    @define
    def in_place(x: Tensor) -> None:
        launch(binary, x, out=x)

    with pytest.raises(RuntimeError, match="writes to argument 'x'.*mutates_args"):
        in_place(x)

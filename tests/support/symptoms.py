"""One mistake for each message that docs/guide/troubleshooting.md quotes."""

from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from bundles import without_source
from helpers import CHECKOUT_PATH, leaf, randn, run_python


@triton.jit
def scale_kernel(x, out, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


def launch(x, out, factor):
    scale_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, factor, x.numel(), BLOCK=1024)
    return out


def scale(x: Tensor) -> Tensor:
    return launch(x, torch.empty_like(x), 2.0)


def by_first(x: Tensor) -> Tensor:
    return launch(x, torch.empty_like(x), x[0].item())


def as_op(fn, **options):
    return tff.op("mylib::scale", fn, mutates_args=(), **options)


def reading_data():
    as_op(by_first)(randn(16))


def reading_data_strictly():
    as_op(by_first, strict=True)(randn(16))


def reading_data_when_compiled():
    def positive(x: Tensor) -> Tensor:
        return scale(x) if x[0] > 0 else x.clone()

    torch.compile(as_op(positive), fullgraph=True, backend="eager")(randn(16))


def no_annotations():
    as_op(lambda x: scale(x))


def an_undeclared_write():
    def in_place(x: Tensor) -> None:
        launch(x, x, 2.0)

    as_op(in_place)(randn(16))


def returning_an_argument():
    def unchanged(x: Tensor) -> Tensor:
        return x.contiguous()

    as_op(unchanged)(randn(16))


def no_backward():
    as_op(scale)(leaf(16)).sum().backward()


def a_second_derivative_of_a_launch():
    op, x = as_op(scale), leaf(16)
    op.register_autograd(lambda ctx, grad: scale(grad.contiguous()))
    torch.autograd.grad(op(x).square().sum(), x, create_graph=True)[0].sum().backward()


def printing_on_the_cpu():
    @triton.jit
    def noisy_kernel(x):
        tl.device_print("x", tl.load(x))

    def noisy(x: Tensor) -> None:
        noisy_kernel[(1,)](x)

    as_op(noisy)(torch.ones(16))


def a_new_dtype_while_frozen():
    op = as_op(scale)
    op(x := randn(16))
    with tff.frozen():
        op(x.half())


def loading_after_an_edit():
    tff.precompile(op := as_op(scale), randn(16))
    tff.save("ops.tff", [op])
    as_op(by_first)
    tff.load("ops.tff")


def a_dtype_that_the_bundle_lacks():
    tff.precompile(op := as_op(scale), x := randn(16))
    without_source("ops.tff", op)(x.half())


def a_kernel_typed_at_the_prompt():
    exec(compile("@triton.jit\ndef kernel(x): pass", "<stdin>", "exec"), {"triton": triton})


def no_gpu_and_no_compiler():
    """Both take a process of their own, so they share one."""
    script = """
import traceback, torch, symptoms
from torch_triton_ffi.__main__ import main

try:
    symptoms.scale(torch.ones(16))
except RuntimeError:
    traceback.print_exc()
main()
"""
    setting = {"CUDA_VISIBLE_DEVICES": "", "CXX": "no-such-c++", "TFF_CACHE_DIR": Path.cwd()}
    done = run_python("-c", script, "build", succeeds=False, PYTHONPATH=CHECKOUT_PATH, **setting)
    raise RuntimeError(done.stderr)


MISTAKES = (
    reading_data,
    reading_data_strictly,
    reading_data_when_compiled,
    no_annotations,
    an_undeclared_write,
    returning_an_argument,
    no_backward,
    a_second_derivative_of_a_launch,
    printing_on_the_cpu,
    a_new_dtype_while_frozen,
    loading_after_an_edit,
    a_dtype_that_the_bundle_lacks,
    a_kernel_typed_at_the_prompt,
    no_gpu_and_no_compiler,
)

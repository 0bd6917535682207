"""Conjugated and negated views as the arguments of an op that writes."""

import pytest
import torch
from torch import Tensor

from helpers import DEVICE, assert_identical, define, natively, packet, undecorated
from sample_kernels import launch_affine


def numbers():
    real, imaginary = torch.arange(8.0, device=DEVICE).view(2, 4)
    return torch.complex(real, imaginary)


def accumulate(source: Tensor, out: Tensor) -> None:
    out.add_(source)


def accumulate_and_sum(source: Tensor, out: Tensor) -> Tensor:
    return out.add_(source).sum()


def accumulate_all(source: Tensor, out: list[Tensor | None]) -> None:
    for tensor in out:
        if tensor is not None:
            tensor.add_(source)


VIEWS = {
    "conjugated": lambda z: z.conj(),
    "negated": lambda z: z._neg_view(),
    "both": lambda z: z.conj()._neg_view(),
    "plain": lambda z: z,
}


@pytest.mark.parametrize("fn", [accumulate, accumulate_and_sum, accumulate_all])
@pytest.mark.parametrize(
    "source_view, out_view",
    [("conjugated", "negated"), ("negated", "plain"), ("both", "conjugated"), ("plain", "both")],
)
def test_cold_and_warm_calls_write_through_the_view(fn, source_view, out_view):
    def outcome(call):
        source, z = VIEWS[source_view](numbers()[:2] * 1j), numbers()
        out = VIEWS[out_view](z)
        result = call(source, [out[:2], None, out[2:]] if fn is accumulate_all else out[1:3])
        assert source._use_count() == 1 and z._version > 0
        return result, z

    op, expected = define(fn, mutates_args=["out"]), outcome(fn)
    assert_identical(outcome(op), expected)
    with natively(op):
        for entry in (op, packet(op)) * 3:
            assert_identical(outcome(entry), expected)


def test_a_kernel_gets_plain_memory_also_under_autocast():
    @define(mutates_args=["x"])
    def add_ten(x: Tensor) -> None:
        launch_affine(x, x, bias=torch.full_like(x, 10))

    def model(z):
        add_ten(z.conj().imag)

    for call in (model, model, torch.autocast(DEVICE, torch.bfloat16)(model)):
        call(z := numbers())
        assert_identical(z, numbers() - 10j)


def test_written_arguments_that_share_memory():
    def add_to_both(first: Tensor, second: Tensor) -> None:
        first.add_(1)
        second.mul_(2)

    op = define(add_to_both, mutates_args=["first", "second"])
    for views in (lambda z: (z.conj(), z.conj()), lambda z: (z.real, z.conj().imag)) * 2:
        ours, theirs = numbers(), numbers()
        op(*views(ours))
        undecorated(op, *views(theirs))
        assert_identical(ours, theirs)
    z = numbers()
    with pytest.raises(RuntimeError, match="add_to_both.*overlap.*resolve_conj"):
        op(z.conj()[1:], z[:2])
    assert_identical(z, numbers())

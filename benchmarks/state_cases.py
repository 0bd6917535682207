"""The cost of guarding the Python state that a host function reads."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import torch_triton_ffi as tff
from torch_triton_ffi.trace.state_record import StateRecord

import plain
from plain import ADD_LENGTH, plain_add
from timing import Benchmark, Figures, batch_of, host_microseconds

SIZES = [1]


def reads_a_list(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    assert SIZES[0] == 1
    return plain_add(x, y)


def warm_op(name: str, fn: Callable[..., Any], x: torch.Tensor, is_guarded: bool = True) -> Any:
    """Users cannot switch the guards off, so this hides the function's reads from its trace."""
    op = tff.op(f"bench::{name}", fn, mutates_args=(), strict=True)
    finish = StateRecord.finish if is_guarded else lambda *args: ((), None)
    with mock.patch.object(StateRecord, "finish", finish):
        torch.testing.assert_close(op(x, x.clone()), x + x)
    return op


def measure(device: str, changes_globals: bool) -> Figures:
    x, y = (torch.randn(ADD_LENGTH if device == "cuda" else 16, device=device) for _ in range(2))
    ops = {
        "no guards": warm_op("unguarded", plain_add, x, is_guarded=False),
        "guards": warm_op("guarded", plain_add, x),
        "guards, on a list too": warm_op("reads_a_list", reads_a_list, x),
    }
    # A script's loop assigns to the globals of the module that defines its host functions.
    statement = "script_globals['result'] = add(x, y)" if changes_globals else "result = add(x, y)"
    names = {"x": x, "y": y, "script_globals": vars(plain)}
    return host_microseconds(
        {name: batch_of(statement, add=op, **names) for name, op in ops.items()}
    )


def benchmarks(device: str) -> tuple[Benchmark, ...]:
    run = functools.partial(measure, device)
    return (
        ("Host time of state guards, us", functools.partial(run, False), True),
        ("Host time of state guards while globals change, us", functools.partial(run, True), True),
    )

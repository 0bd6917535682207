"""The CPU back end's own float32 `exp`, `log`, `tanh` and `erf`."""

import ctypes
import math
import platform

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from torch_triton_ffi.backends.cpu import toolchain

from on_cpu import run

BLOCK = 4096
# The largest error of each function, in units in the last place, as docs/guide/cpu.md gives it.
BOUNDS = {"exp": 1.0, "exp2": 1.1, "log": 1.0, "log2": 1.6, "tanh": 1.4, "erf": 1.3}
# Where a result overflows, turns subnormal or vanishes, and where a function changes its formula.
EDGES = [0, 2**-149, 2**-126, 2**-0.5, 0.625, 1, 2**0.5, 4, 9, 10, 87.33655, 88.72284, 89]
EDGES += [103.97208, 104, 126, 128, 129, 149, 150, 151, torch.finfo().max, math.inf]


def each_function(x, out, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x + i)
    results = tl.exp(a), tl.exp2(a), tl.log(a), tl.log2(a), libdevice.tanh(a), tl.erf(a)
    for row in tl.static_range(6):
        tl.store(out + row * count + i, results[row])


def results_for(x):
    """A new kernel each time, so that it is compiled for the target that is in force."""
    x = torch.cat([x, x.new_zeros(-len(x) % BLOCK)])
    launch = x, torch.zeros(len(BOUNDS), len(x)), len(x), BLOCK
    grid = (len(x) // BLOCK,)
    out = run(triton.jit(each_function), *launch, grid=grid, compare_with_gpu=False)[1]
    return x, dict(zip(BOUNDS, out, strict=True))


@pytest.fixture(scope="module")
def samples():
    """Floats of every exponent, NaNs among them, and those around each edge, with the results."""
    spread = torch.arange(-(2**31), 2**31, 4099).int()
    edges = torch.tensor([*EDGES, *(-float(edge) for edge in EDGES)]).view(torch.int32)
    near_edges = edges[:, None] + torch.arange(-64, 65, dtype=torch.int32)
    return results_for(torch.cat([spread, near_edges.flatten()]).view(torch.float32))


@pytest.mark.parametrize("name", BOUNDS)
def test_errors_and_special_values(name, samples):
    x, actual = samples[0], samples[1][name]
    exact = getattr(torch, name)(x.double())
    rounded = exact.float()
    is_special = ~rounded.isfinite() | (exact == 0)
    torch.testing.assert_close(
        actual[is_special], rounded[is_special], rtol=0, atol=0, equal_nan=True
    )
    assert torch.equal(actual.signbit()[~exact.isnan()], exact.signbit()[~exact.isnan()])
    last_place = 2.0 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
    assert ((actual - exact).abs() / last_place)[~is_special].max() <= BOUNDS[name]


def test_results_that_a_float_holds_are_exact():
    exponents = torch.arange(-149.0, 128)
    powers, count = (2 ** exponents.double()).float(), len(exponents)
    results = results_for(torch.cat([exponents, powers, torch.tensor([0, math.inf])]))[1]
    assert torch.equal(results["exp2"][:count], powers)
    assert torch.equal(results["log2"][count : 2 * count], exponents)
    assert results["exp"][2 * count] == 1
    assert results["tanh"][2 * count + 1] == results["erf"][2 * count + 1] == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for x86-64")
def test_the_oldest_target_gives_the_same_bits(samples, monkeypatch, tmp_path):
    def load_portable(source):
        (tmp_path / "kernel.so").write_bytes(toolchain.portable_library(source, "x86-64"))
        return ctypes.CDLL(str(tmp_path / "kernel.so"))

    monkeypatch.setattr(toolchain, "load", load_portable)
    portable = results_for(samples[0])[1]
    assert (tmp_path / "kernel.so").exists()
    torch.testing.assert_close(portable, samples[1], rtol=0, atol=0, equal_nan=True)

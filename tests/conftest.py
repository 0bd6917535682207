"""Fixtures that all tests share."""

import contextlib
import os

import pytest
import torch
import torch._inductor.config

import torch_triton_ffi as tff
from torch_triton_ffi.backends.cpu import toolchain
from torch_triton_ffi.ops import products, small_linear
from torch_triton_ffi.patching.layers import planned_layer

from helpers import HAS_GPU, graph_limits
from stand_in import StandIn

# Inductor's own CPU loops are not under test, and compile three times as fast unvectorised.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
torch._inductor.config.cpp.vec_isa_ok = True
torch._inductor.config.cpp.simdlen = 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("stand_in") and HAS_GPU:
        pytest.skip("the real driver is in use")


@pytest.fixture(scope="session")
def _stand_in(tmp_path_factory):
    return None if HAS_GPU else StandIn(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture(scope="session", autouse=True)
def _graphs_at_once_if_asked():
    """Most tests make too few calls for a launch to become hot."""
    is_asked = os.environ.get("TFF_TEST_GRAPHS_AT_ONCE") == "1"
    with graph_limits(uses_to_build=1) if is_asked else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    tff.reset()
    # All ops that are compiled directly share one frame, and so its limit of 8 recompiles.
    torch.compiler.reset()


@pytest.fixture
def quick_compiles(monkeypatch):
    """For tests of many large kernels that are not about the CPU back end."""
    monkeypatch.setattr(toolchain, "_FLAGS", (*toolchain._FLAGS, "-O1"))


@pytest.fixture
def op_by_op(monkeypatch):
    """Patched layers call their modules one by one, as they do wherever they have no plan."""
    monkeypatch.setattr(planned_layer, "_may_plan_now", lambda: False)


@pytest.fixture
def small_products(monkeypatch):
    """Even the CPU uses our kernels for the products that a large GPU finds small."""
    monkeypatch.setattr(products, "small_product_limit", lambda device: 2**32)


@pytest.fixture
def small_linears_in_float32(monkeypatch):
    """The kernel is slow in float32, but its results can then be compared with tight tolerances."""
    monkeypatch.setattr(small_linear, "_DTYPES", (*small_linear._DTYPES, torch.float32))


@pytest.fixture
def driver(_stand_in):
    """The stand-in driver, which sends CPU tensors down the CUDA path. None on a GPU."""
    if _stand_in is None:
        yield None
        return
    with _stand_in.serving():
        yield _stand_in
    errors, _stand_in.errors = _stand_in.errors, []
    _stand_in.launches.clear()
    _stand_in.executes = True
    if errors:
        raise errors[0]
    assert _stand_in.count("misuse") == 0


@pytest.fixture(params=["cuda"] if HAS_GPU else ["cuda", "cpu"])
def each_back_end(request):
    """The stand-in driver, when that is in use."""
    return request.getfixturevalue("driver") if request.param == "cuda" else None


@pytest.fixture(params=["plan", "jit"])
def route(request):
    """Gives a host function of `kernel`, and what counts its native launches."""

    def make(kernel, host):
        if request.param == "jit":
            jitted = tff.jit(kernel)
            return lambda *args: host(jitted, *args), jitted
        launcher = tff.launcher(lambda *args: host(kernel, *args))
        return launcher, launcher

    return make

"""A tvm_ffi.Function that a host function calls is a step of its plan."""

import pytest
import torch
import tvm_ffi
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi.cpp import flags

from cpp_hosts import host
from helpers import (
    assert_identical,
    check,
    check_gradients,
    define,
    falls_back,
    leaf,
    natively,
    python_frames,
    randn,
    warm_call,
)
from sample_kernels import affine


@pytest.fixture(params=["tvm_ffi.Function", "tff.wrap", "forwarded"])
def function(request):
    if request.param == "forwarded":  # as TileLang calls its kernels
        bare = host.loaded()
        return lambda *args, **kwargs: bare(*args, **kwargs)
    return host if request.param == "tff.wrap" else host.loaded()


def doubling(function):
    def doubled(x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        function("scale into", x.contiguous(), out)
        return out

    return doubled


def test_one_plan_serves_every_size(function):
    op = define(doubling(function), strict=True)
    warm_call(op, randn(4, 6))
    for x in (randn(3, 5), randn(71)[1:].view(7, 10)):
        with natively(op):
            assert_identical(op(x), x * 2)
    assert "('scale into', x, t0)" in tff.explain(op, x)
    assert python_frames(lambda: op(x)) == []


def test_fakes_gradients_and_compilation_need_nothing_more(function):
    doubled = doubling(function)
    op = define(doubled)
    op.register_autograd(lambda ctx, grad: doubled(grad))
    check_gradients(op, lambda x: x * 2, x := leaf(4, 6))
    torch.library.opcheck(op, (x,))
    assert op(torch.empty(3, device="meta")).shape == (3,)


def test_it_is_inlined_and_takes_views_sizes_and_lists(function):
    @define
    def inner(x: Tensor, factor: float) -> Tensor:
        out = torch.zeros_like(x)
        count = x.numel() - 2
        arguments = [x[2:], None, out[1:], factor * 2, count]
        function("by macro", 0, ((count + 15) // 16, 1, 1), arguments, ("BLOCK", 16))
        return out

    @define
    def outer(x: Tensor, factor: float) -> Tensor:
        return affine(inner(x[1:], factor))

    for count, factor in [(50, 1.0), (70, 2.0), (90, 0.5)]:
        x = randn(count)
        assert_identical(check(outer, x, factor)[1:-1], x[3:] * factor * 4)
    assert "by macro" in tff.explain(outer, x, 1.0) and tff.stats(outer).traces == 2


def test_a_launcher_takes_it_too(function):
    x = randn(5)
    assert_identical(warm_call(tff.launcher(doubling(function)), x), x * 2)


@pytest.mark.parametrize("use", [lambda y: y + 1, torch.neg, lambda y: y.clone()])
def test_a_function_that_uses_the_result_runs_as_python(function, use):
    @define
    def allocating(x: Tensor) -> Tensor:
        return use(function("scaled", x, 2.0, None))

    x = randn(5)
    with falls_back(allocating, "it uses what .* returns"):
        for _ in range(2):
            assert_identical(allocating(x), use(x * 2))
    with pytest.raises(RuntimeError, match="register_fake"):
        allocating(x.to("meta"))


def test_a_result_that_is_only_returned_stays_native(function):
    @define(strict=True)
    def allocating(x: Tensor) -> Tensor:
        return function("scaled", x.contiguous(), 2.0, None)

    with pytest.raises(RuntimeError, match="register_fake"):
        allocating(torch.empty(3, device="meta"))
    allocating.register_fake(lambda x: x.new_empty(x.shape))

    @define(strict=True)
    def outer(x: Tensor) -> Tensor:
        return allocating(x) + 1

    warm_call(outer, randn(5))
    with natively(allocating, outer):
        assert_identical(outer(x := randn(9)), x * 2 + 1)


def test_a_status_that_is_tested_is_never_frozen():
    statuses = iter([0, 0, 7])
    report = tvm_ffi.convert(lambda x: next(statuses))

    @define
    def checked(x: Tensor) -> Tensor:
        return x + (1 if report(x) == 0 else 100)

    x = randn(3)
    with falls_back(checked, "it uses what"):
        assert_identical([checked(x) for _ in range(3)], [x + 1, x + 1, x + 100])


def test_a_result_that_stops_being_none_is_an_error():
    results = iter([None, None, "failed"])
    report = tvm_ffi.convert(lambda x: next(results))

    @define
    def checked(x: Tensor) -> Tensor:
        return x + (1 if report(x) is None else 100)

    warm_call(checked, x := randn(3))
    with pytest.raises(TypeError, match="kind of result"):
        checked(x)


def test_a_call_for_its_effect_is_never_dropped():
    factors = []
    set_factor = tvm_ffi.convert(factors.append)

    @define
    def setting(x: Tensor) -> Tensor:
        set_factor(2)
        return x + 1

    with falls_back(setting, "takes no tensor and returns nothing"):
        setting(x := randn(3))
        factors.clear()
        setting(x)
    assert factors == [2]


def test_an_array_that_is_no_argument_keeps_it_in_python():
    held = randn(5)
    shared = tvm_ffi.from_dlpack(held)

    @define
    def leaking(x: Tensor) -> Tensor:
        host.loaded()("scale into", x, shared)
        return x + 1

    with falls_back(leaking, "it passes a Tensor"):
        leaking(x := randn(5))
    assert_identical(held, x * 2)


def test_an_error_is_the_same_from_a_plan():
    def fail_if_long(x):
        if x.shape[0] > 4:
            raise KeyError("too long")

    function = tvm_ffi.convert(fail_if_long)

    @define
    def picky(x: Tensor) -> Tensor:
        function(x)
        return x + 1

    warm_call(picky, randn(3))
    with natively(picky), pytest.raises(KeyError, match="too long"):
        picky(randn(5))


def test_a_registered_error_keeps_its_class_on_a_warm_call():
    @tvm_ffi.register_error
    class TooLongError(Exception):
        pass

    @tvm_ffi.convert
    def check_length(x):
        if x.shape[0] > 5:
            raise TooLongError("over five")

    @define
    def checked(x: Tensor) -> Tensor:
        check_length(x)
        return affine(x)

    check(checked, randn(4))
    with natively(checked), pytest.raises(TooLongError, match="over five"):
        checked(randn(6))


def test_calls_outside_host_functions_are_unchanged():
    warm_call(define(doubling(host.loaded())), x := randn(5))
    with torch.device("cpu"):  # a function mode
        assert_identical(host.loaded()("scaled", x, 3.0, None), x * 3)


CUDA_SOURCE = """
#include <tvm/ffi/extra/c_env_api.h>
__global__ void Negate(const float* x, float* out, int count) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i < count) out[i] = -x[i];
}
void negate(tvm::ffi::TensorView x, tvm::ffi::TensorView out) {
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  Negate<<<(x.numel() + 255) / 256, 256, 0, stream>>>(
      static_cast<float*>(x.data_ptr()), static_cast<float*>(out.data_ptr()), x.numel());
}
"""


@pytest.mark.gpu
def test_a_hand_written_cuda_kernel_runs_on_the_current_stream(tmp_path, monkeypatch):
    from tvm_ffi import cpp

    if flags._toolkit() is None:
        pytest.skip("needs nvcc")
    monkeypatch.setenv("CUDA_HOME", str(flags._toolkit()))
    module = cpp.load_inline(
        "negate", cuda_sources=CUDA_SOURCE, functions="negate", build_directory=str(tmp_path)
    )

    @define
    def negated(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        module.negate(x, out)
        return out

    x, graph = randn(1000), torch.cuda.CUDAGraph()
    negated(x)
    with natively(negated), torch.cuda.graph(graph):
        out = negated(x)
    x.normal_()
    graph.replay()
    assert_identical(out, -x)

"""Calls of host functions in C++, and their launches."""

import copy
import threading
import weakref

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff

from cpp_hosts import _tuned_kernel, affine, guessed_kernel, host, wrapped
from helpers import DEVICE, assert_identical, natively, python_frames, randn

MINUS = "minus, which is a long string"


def twice(kernel, *args):
    """The result of a second call, whose launch must be native."""
    host(*args)
    with natively(kernel):
        return host(*args)


def test_each_call_gets_the_variant_for_its_own_arguments(each_back_end):
    buffer = randn(2049, dtype=torch.float16)
    views = [randn(2048), buffer[:2048], buffer, buffer[1:], buffer[:1], buffer[:0]]
    for x in views:
        for bias in (None, x):
            expected = (x.float() * 2 + (0 if bias is None else x)).to(x.dtype)
            assert_identical(host("scaled", x, 2.0, bias), expected)
            assert_identical(twice(affine, "scaled", x, 2.0, bias), expected)
    assert tff.stats(host).compiles <= 1


def test_a_warm_call_runs_no_python():
    x = randn(8)
    host("scaled", x, 2.0, None)
    assert python_frames(lambda: host("scaled", x, 2.0, None)) == []


def test_the_macro_takes_constexprs_and_options_in_either_container(driver):
    x, out = randn(300), randn(300)
    for args, kwargs in [
        ((x, None, out, 3.0, 300, 128), ("num_warps", 2)),
        ((x, None, out), ("count", 300, "BLOCK", 128, "factor", 3.0, "num_warps", 8)),
    ]:
        out.zero_()
        twice(affine, "by macro", 0, (3, 1, 1), args, kwargs)
        assert_identical(out, x * 3)
        assert driver is None or driver.launches[-1].block[0] == 32 * kwargs[-1]


def test_a_grid_function_sees_every_argument_and_the_tuned_config():
    x, total = randn(300), torch.zeros(300, device=DEVICE)
    first = dict(host("by macro", 1, None, (x, total, 300), ()))
    assert_identical(total, x)  # tuning restored it
    with natively(_tuned_kernel):
        assert dict(host("by macro", 1, None, (x, total, 300), ())) == first
    assert_identical(total, x * 2)
    config = _tuned_kernel.best_config.all_kwargs()
    assert first == {"x": "tensor", "total": "tensor", "count": 300, "MODE": "plus"} | config


def test_the_typed_api_tunes_for_each_key_and_tells_strings_apart():
    for count in (300, 64):
        x, total = randn(count), torch.zeros(count, device=DEVICE)
        twice(_tuned_kernel, "accumulate", x, total, "plus", None)
        assert_identical(total, x * 2)
        twice(_tuned_kernel, "accumulate", x, total, MINUS, None)
        assert_identical(total, x * 0)


def test_heuristics_tuples_and_dtypes():
    for count, dtype in [(5, torch.int32), (5, torch.float16), (40, torch.int32)] * 2:
        out = torch.empty(count, device=DEVICE)
        seen = host("by macro", 2, None, (out, (0.5, 2), count, dtype), ("num_warps", 1))
        assert_identical(out, (torch.arange(count, device=DEVICE) * 0.5 + 2).to(dtype).float())
        assert (seen["BLOCK"], seen["num_warps"]) == (triton.next_power_of_2(count), 1)
    assert tff.stats(guessed_kernel).native_calls == 3


def test_results_are_torch_tensors_tuples_and_nothing():
    x, out = randn(5, requires_grad=True), randn(5)
    assert_identical(host("two", x), (x * 2, x * 3))
    assert host("scale into", x, out) is None
    assert_identical(out, x * 2)
    assert host("echo", x) is x
    for value in (None, True, 2**40, 0.5, "ß", "ß" * 20, torch.bfloat16, (1, ("a", 2.0))):
        echoed = host("echo", value)
        assert echoed == value and type(echoed) is type(value)


def test_tensors_in_a_dict_do_not_displace_those_after_it():
    first, second = np.arange(3.0), np.arange(4.0)
    # Arrays take the call through Python, which rebuilds the arguments.
    named, last = host("echo", ({"first": torch.tensor(first)}, second))
    assert last.tolist() == second.tolist()
    assert np.from_dlpack(named["first"]).tolist() == first.tolist()


def test_a_result_keeps_the_memory_that_it_shares():
    view = host("view", torch.arange(4.0, device=DEVICE))
    torch.full((4,), 9.0, device=DEVICE)
    assert view.tolist() == [1, 2]


def test_a_stub_gives_defaults_and_keywords():
    @wrapped
    def _host(which, x, factor=4.0, *, bias=None):
        """Its own words."""

    x = randn(5)
    for _ in range(2):
        assert_identical(_host("scaled", x), x * 4)
        assert_identical(_host("scaled", bias=x, x=x, factor=1), x * 2)
    assert _host.__doc__ == "Its own words." and copy.deepcopy(_host) is _host
    with pytest.raises(TypeError, match="_host: .*'size'"):
        _host("scaled", x, size=1)


def test_numpy_arrays_are_arguments_unless_they_are_read_only():
    x, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    twice(affine, "scale into", x, out)
    assert out.tolist() == [0, 2, 4, 6]
    out.flags.writeable = False
    with pytest.raises(TypeError, match="read-only"):
        host("scale into", x + 1, out)


def test_one_source_serves_other_kernels_of_the_same_names():
    @triton.jit
    def affine_kernel(x, bias, out, factor, count, BLOCK: tl.constexpr):
        tl.store(out, -factor)

    x = randn(1)
    host("scaled", x, 2.0, None)
    other = wrapped(kernels=[affine_kernel, _tuned_kernel, guessed_kernel])
    for _ in range(2):
        assert other("scaled", x, 2.0, None).item() == -2
        assert_identical(host("scaled", x, 2.0, None), x * 2)
    assert tff.stats(other).compiles == 0


@pytest.mark.parametrize(
    "kind, error, text",
    [
        (0, ValueError, "größe"),
        (1, IndexError, "größe"),
        (2, RuntimeError, "größe"),
        (3, RuntimeError, "no std::exception"),
    ],
)
def test_a_cpp_exception_becomes_a_python_one(kind, error, text):
    with pytest.raises(error, match=f"_host: .*{text}"):
        host("throw", kind)


def test_a_bad_launch_raises_and_leaves_the_host_usable():
    x, out = randn(4), randn(4)
    args = x, None, out, 2.0, 4
    for _ in range(2):  # from Python, and then natively
        for grid, text in [((1, 65536, 1), "grid axis y"), ((-1, 1, 1), "grid axis x")]:
            with pytest.raises(ValueError, match=text):
                host("by macro", 0, grid, (*args, 4), ())
        with pytest.raises(TypeError, match="three integers"):
            host("by macro", 0, (1, 1), (*args, 4), ())
        with pytest.raises(TypeError, match="affine_kernel: .*BLOCK"):
            host("by macro", 0, (1, 1, 1), args, ())
        with pytest.raises(KeyError, match="num_wraps"):
            host("by macro", 0, (1, 1, 1), (*args, 4), ("num_wraps", 4))
        with pytest.raises(triton.CompilationError, match="power of 2"):
            host("by macro", 0, (1, 1, 1), (*args, 5), ())
        host("by macro", 0, (1, 1, 1), (*args, 4), ())
        assert_identical(out, x * 2)


@pytest.mark.parametrize("as_view", [False, True])
def test_a_traceback_may_outlive_the_tensors_of_its_launch(as_view):
    x = randn(2**16)
    with pytest.raises(triton.CompilationError) as caught:
        host("failing", x, as_view)
    host("scaled", x, 9.0, None)  # it would take the freed memory
    launch = next(entry for entry in caught.traceback if entry.name == "launch_in_python")
    assert_identical(launch.locals["args"][0], x * 2)


def test_a_variadic_stub_keeps_its_defaults():
    @wrapped
    def _host(which, *rest, bias=None): ...

    x = randn(5)
    assert_identical([_host("scaled", x, 2.0) for _ in range(2)], [x * 2] * 2)


def test_a_result_keeps_another_librarys_array_alive():
    class Exporter:
        array = np.arange(2.0**16)
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    alive = weakref.ref(exporter := Exporter())
    result = host("echo", exporter)
    assert type(result) is torch.Tensor
    view = result[1:]
    del exporter, result
    assert alive() is not None and view[0] == 1
    del view
    assert alive() is None


def test_tensors_that_are_not_their_memory_are_refused():
    for x in (torch.empty(4, device="meta"), randn(4, dtype=torch.complex64).conj()):
        with pytest.raises(TypeError, match="_host: expected .*memory of (its|their) own"):
            host("echo", x)


def test_threads_launch_cold_and_warm():
    failures = []

    def work(count):
        x, out = randn(count), randn(count)
        for how in ("scale into", "on a thread") * 10:
            host(how, x, out.zero_())
            failures.extend([] if torch.equal(out, x * 2) else [count])

    threads = [threading.Thread(target=work, args=(count,)) for count in (16, 17, 32, 33)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures and tff.stats(affine).native_calls >= 70


def test_a_hook_that_is_added_later_fires(driver):
    x, names = randn(4), []
    twice(affine, "scaled", x, 2.0, None)
    hook = lambda metadata: names.append(metadata.get()["name"])  # noqa: E731
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        host("scaled", x, 2.0, None)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert names == ["affine_kernel"]


def test_a_compiled_function_calls_it_between_graphs():
    x = randn(4)
    compiled = torch.compile(lambda x: host("scaled", x + 1, 2.0, None) - 1, backend="eager")
    assert_identical(compiled(x), (x + 1) * 2 - 1)


@pytest.mark.stand_in
def test_a_given_stream_reaches_the_driver(driver):
    x = randn(4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tuned_kernel, "configs", _tuned_kernel.configs[:1])
        twice(_tuned_kernel, "accumulate", x, randn(4), "plus", 4096)
    assert driver.launches[-1].stream == 4096


@pytest.mark.gpu
@pytest.mark.parametrize("is_current", [True, False])
def test_launches_go_to_the_current_stream_or_the_given_one(is_current):
    side, x, total = torch.cuda.Stream(), randn(1000), randn(1000)
    host("accumulate", x, total, "plus", None)
    tff.reset()
    for value in (1.0, 2.0):  # from Python, and then natively
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            x.fill_(value), total.zero_()
        with torch.cuda.stream(side if is_current else None):
            host("accumulate", x, total, "plus", None if is_current else side.cuda_stream)
        torch.cuda.synchronize()
        assert total.tolist() == [value] * 1000
    assert tff.stats(_tuned_kernel).native_calls == 1


@pytest.mark.gpu
def test_a_host_that_takes_no_tensor_gets_the_current_stream():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert host("stream") == side.cuda_stream


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    x, graph = randn(1000), torch.cuda.CUDAGraph()
    host("scaled", x, 2.0, None)
    with torch.cuda.graph(graph):
        out = host("scaled", x, 2.0, None)
    x.normal_()
    graph.replay()
    assert_identical(out, x * 2)

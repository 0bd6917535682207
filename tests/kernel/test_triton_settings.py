"""Warm calls follow Triton's settings when they change, and leave those settings working."""

import contextlib
import contextvars
import os
import types
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs, set_allocator
from triton.backends.compiler import GPUTarget

import torch_triton_ffi as tff
from torch_triton_ffi import _compat

from helpers import define, falls_back, natively, randn, run_script, warm_call
from sample_kernels import affine, affine_kernel

pytestmark = pytest.mark.stand_in
needs_triton_3_8 = pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8), reason="needs Triton 3.8"
)


@pytest.fixture(autouse=True)
def _compile_only(driver):
    driver.executes = False


@pytest.fixture
def kernel():
    """A new one, so that it has no variant from another test."""
    return triton.jit(affine_kernel.fn)


def host(kernel, x):
    out = torch.empty_like(x)
    kernel[(1,)](x, None, out, 2.0, x.numel(), BLOCK=64)
    return out


@pytest.fixture
def check_choice(route, driver, kernel):
    """A check that the next calls, the last of them native, launch what Triton would now."""
    (run, counted), x = route(kernel, host), randn(32)

    def check():
        driver.launches.clear()
        run(x), run(x)
        with natively(counted):
            run(x)
        host(kernel, x)
        assert [sent.compiled for sent in driver.launches] == [driver.launches[-1].compiled] * 4
        return driver.launches[-1].compiled

    return check


@contextlib.contextmanager
def in_scope(group, name, value):
    with group.scope():
        setattr(group, name, value)
        yield


@pytest.mark.parametrize("how", ["scope", "assignment", "kernel"])
def test_debug_takes_effect_and_ends(check_choice, kernel, how):
    assert not check_choice().metadata.debug
    with {
        "scope": in_scope(knobs.runtime, "debug", True),
        "assignment": mock.patch.object(knobs.runtime, "debug", True),
        "kernel": mock.patch.object(kernel, "debug", True),
    }[how]:
        assert check_choice().metadata.debug
    assert not check_choice().metadata.debug


def test_a_precompiled_plan_follows_debug_too(tmp_path):
    run_script(
        tmp_path,
        """
        import pytest, torch, triton, triton.language as tl
        import torch_triton_ffi as tff

        @triton.jit
        def positive(x):
            tl.device_assert(tl.load(x) > 0, "not positive")

        @tff.op("test::positive", mutates_args=())
        def op(x: torch.Tensor) -> None:
            positive[(1,)](x)

        tff.precompile(op, torch.zeros(1, device="meta"))
        op(x := torch.zeros(1))
        assert tff.stats(op).python_calls == 0
        positive.debug = True
        with pytest.raises(RuntimeError, match="not positive"):
            op(x)
        """,
    )


def test_a_reset_asks_triton_for_each_variant_again(check_choice, kernel):
    fused = check_choice()
    with in_scope(knobs.language, "default_fp_fusion", not fused.metadata.enable_fp_fusion):
        kernel.device_caches.clear()
        tff.reset()
        assert check_choice().metadata.enable_fp_fusion != fused.metadata.enable_fp_fusion


@needs_triton_3_8
def test_the_stages_hook_is_asked_at_every_launch(driver, kernel):
    x, answer = randn(32), ["first"]
    planned, jitted = tff.launcher(lambda x: host(kernel, x)), tff.jit(kernel)

    def launched():
        driver.launches.clear()
        planned(x), host(jitted, x), host(jitted, x), host(kernel, x)
        with natively(planned):
            planned(x)
        (compiled,) = {sent.compiled for sent in driver.launches}
        return compiled

    def hook(*stages):
        return None if stages else (answer[0], answer[0])

    plain = launched()
    with in_scope(knobs.runtime, "add_stages_inspection_hook", hook):
        first = launched()
        answer[0] = "second"
        assert len({plain, first, launched()}) == 3
    assert launched() is plain


@needs_triton_3_8
@pytest.mark.filterwarnings("ignore:.*launch hook is set")
@pytest.mark.parametrize("mode", ["fpsan", "consan"])
def test_an_instrumented_kernel_is_launched_by_triton(
    check_choice, route, driver, kernel, mode, monkeypatch
):
    allocate = lambda size, *_: torch.empty(size, dtype=torch.int8)  # noqa: E731
    monkeypatch.setattr(triton.runtime._allocation._profile_allocator, "_allocator", allocate)
    run, counted = route(kernel, host)
    x, misaligned = randn(32), randn(33)[1:]
    run(x), run(x), check_choice()
    native_calls = tff.stats(counted).native_calls
    with in_scope(knobs.compilation, "instrumentation_mode", mode):
        driver.launches.clear()
        run(x), run(misaligned), run(misaligned)
    assert [sent.compiled.metadata.instrumentation_mode for sent in driver.launches] == [mode] * 3
    assert tff.stats(counted).native_calls == native_calls
    run(misaligned)
    with natively(counted):
        run(misaligned)
    assert driver.launches[-1].compiled.metadata.instrumentation_mode == ""
    check_choice()


def test_a_function_that_sets_a_knob_runs_as_python(driver, kernel):
    @tff.launcher
    def unfused(x):
        with knobs.language.scope():
            knobs.language.default_fp_fusion = False
            return host(kernel, x)

    with falls_back(unfused, "sets Triton's knob 'default_fp_fusion'"):
        unfused(randn(32)), unfused(randn(32)), unfused(randn(33)[1:])
    assert [sent.compiled.metadata.enable_fp_fusion for sent in driver.launches] == [False] * 3


def test_a_launch_hook_that_a_scope_brings_back_is_called(route, kernel):
    (run, counted), x, seen = route(kernel, host), randn(32), []
    with in_scope(knobs.runtime, "launch_enter_hook", seen.append):
        with in_scope(knobs.runtime, "launch_enter_hook", None):
            run(x)
            with natively(counted):
                run(x)
        with pytest.warns(RuntimeWarning) if run is counted else contextlib.nullcontext():
            run(x)
    assert len(seen) == 1


@pytest.mark.parametrize(
    "group, name", [(knobs.runtime, "interpret"), (knobs.compilation, "always_compile")]
)
def test_tritons_knobs_work_as_without_us(group, name, monkeypatch):
    warm_call(define(affine), randn(4))
    assert type(group).__module__ == knobs.__name__ and name in group.knobs
    environment = dict(os.environ)
    with in_scope(group, name, True):
        assert getattr(group, name) and getattr(group.copy(), name)
    assert not getattr(group, name) and os.environ == environment
    # Triton also writes an assignment to the environment, where it outlives a reset.
    monkeypatch.setattr(knobs, "propagate_env", False)
    setattr(group, name, True)
    assert not getattr(group.reset(), name)


@triton.jit
def needs_scratch(x, out):
    tl.store(out + tl.arange(0, 32), tl.make_tensor_descriptor(x, [32], [1], [32]).load([0]))


@pytest.mark.parametrize("when", ["after the warm-up", "before it, in another context"])
def test_an_allocator_is_used_whenever_it_was_set(route, when):
    run, counted = route(needs_scratch, lambda kernel, x: kernel[(1,)](x, x.clone()) and None)
    x, sizes, context = randn(32), [], contextvars.Context()

    def allocate(size, alignment, stream):
        sizes.append(size)
        return torch.empty(size, dtype=torch.int8)

    if when != "after the warm-up":
        context.run(set_allocator, allocate)
        tff.reset()
    run(x), run(x)
    if when == "after the warm-up":
        context.run(set_allocator, allocate)
    with natively(counted):
        context.run(run, x)
        run(x)
    assert len(sizes) == 1


@pytest.fixture
def rocm():
    """Triton compiles for an MI300, and the launches that it would make are counted."""
    launches = []
    utilities = types.SimpleNamespace(
        get_device_properties=lambda index: {"max_shared_mem": 2**16},
        load_binary=lambda *args: (None, 1, 0, 0, 1024),
    )
    driver = types.SimpleNamespace(
        utils=utilities,
        get_current_target=lambda: GPUTarget("hip", "gfx942", 64),
        get_current_device=lambda: 5,  # Triton keeps the stand-in's kernels under device 0
        get_current_stream=lambda index: 0,
        launcher_cls=lambda *args: lambda *args: launches.append(args),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield launches


def test_on_rocm_triton_makes_every_launch(route, kernel, rocm):
    (run, counted), x = route(kernel, host), randn(32)
    with falls_back(counted, "ROCm"):
        run(x), run(x), run(x)
    assert len(rocm) == 3


def test_a_rocm_build_of_torch_is_known_before_triton_has_a_driver(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    assert _compat.why_triton_is_unchecked() is None
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in _compat.why_triton_is_unchecked()

"""TFF_CHECK=1, which runs the Python beside every native call."""

import copy
import functools

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi import _switches

import tiny_models
from eager import step
from helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    define,
    gradients,
    leaf,
    natively,
    packet,
    randn,
    run_script,
    warm_call,
)
from sample_kernels import affine, launch_affine


@pytest.fixture(autouse=True)
def _checking():
    _switches.is_checking = True
    with tff.disabled():  # Each change of this switch tells C++ of both.
        pass
    yield
    _switches.is_checking = False
    with tff.disabled():
        pass


@pytest.fixture
def setting(tmp_path):
    """A number in a file, which no guard covers."""

    class Setting:
        def write(self, value):
            (tmp_path / "scale").write_text(str(value))

        def read(self):
            return float((tmp_path / "scale").read_text())

    Setting().write(2.0)
    return Setting()


@pytest.mark.parametrize("entry", ["op", "torch.ops", "launcher"])
def test_a_stale_result_raises(entry, setting, each_back_end):
    def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
        return x + 1, affine(x, setting.read())

    fast, x = tff.launcher(scaled) if entry == "launcher" else define(scaled), randn(4)
    call = packet(fast) if entry == "torch.ops" else fast
    call(x)
    with natively(fast):
        assert_identical(tuple(call(x)), (x + 1, x * 2))
    setting.write(2.001)
    message = r"scaled\w*: expected its plan and its Python to agree.*result 1 differs in 4 of 4"
    with pytest.raises(tff.Error, match=message):
        call(x)
    tff.reset()
    assert_identical(warm_call(fast, x)[1], x * 2.001)


@pytest.mark.parametrize("wrap", [functools.partial(define, mutates_args=["x"]), tff.launcher])
def test_an_argument_is_written_once_and_compared(wrap, setting):
    def scale_(x: Tensor, alias: Tensor) -> None:
        launch_affine(x, x, setting.read())
        x.add_(alias)

    fast, x = wrap(scale_), torch.ones(8, device=DEVICE)[2:]
    warm_call(fast, x, x[:])
    assert x.tolist() == [16.0] * 6
    setting.write(3.0)
    with pytest.raises(tff.Error, match="argument 'x' differs in 6 of 6 elements"):
        fast(x, x[:])


@pytest.mark.parametrize("wrap", [define, tff.launcher])
@pytest.mark.parametrize("reader", ["setup", "backward"])
def test_a_stale_context_or_gradient_raises(wrap, reader, setting):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.scale = setting.read() if reader == "setup" else None
            return affine(x, 2.0)

        @staticmethod
        def backward(ctx, grad):
            return affine(grad, ctx.scale or setting.read())

    fast = wrap(Scaled)
    check_gradients(fast, lambda x: x * 2, leaf(4))
    setting.write(3.0)
    message = "a value on ctx" if reader == "setup" else "the backward of .*result 0 differs"
    with pytest.raises(tff.Error, match=message):
        gradients(fast, leaf(4))


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (lambda x, n: x.repeat(int(n)), r"result 0 is torch.float32 of shape \[8\].*shape \[12\]"),
        (lambda x, n: x.repeat(int(n))[:: int(n)], r"strides \[2\].*strides \[3\]"),
        (lambda x, n: x.new_full([2], 55 * int(n), dtype=torch.uint8), "is 110, where .* 165"),
        (lambda x, n: (x + 1, n), "result 1 is 2.0, where Python gives 3.0"),
        (lambda x, n: [x + 1] * int(n), "only one of the two has result 2"),
        (lambda x, n: x + 1 / (3 - n), "its Python raises ZeroDivisionError"),
    ],
)
def test_other_differences(host, message, setting):
    fast = tff.launcher(lambda x: host(x, setting.read()))
    warm_call(fast, randn(4))
    setting.write(3.0)
    with pytest.raises(tff.Error, match=message):
        fast(randn(4))


@triton.jit
def write_first(out):
    tl.store(out, 1)


def test_memory_that_nothing_writes_is_not_compared():
    @define
    def inner(x: Tensor) -> Tensor:
        write_first[(1,)](out := torch.empty_like(x))
        return out

    outer = tff.launcher(lambda x: inner(x) * 1)
    for dtype in (torch.float32, torch.int8, torch.bfloat16):
        for fast in (inner, outer):
            assert warm_call(fast, randn(4096, dtype=dtype))[0] == 1


def test_a_value_that_differs_on_every_run_is_not_taken_for_unwritten():
    scales = iter([2, 2, 3, 4, 5])
    fast = tff.launcher(lambda x: x * next(scales))
    fast(randn(4))
    with pytest.raises(tff.Error, match="result 0 differs in 4 of 4"):
        fast(randn(4))


def test_rounding_is_allowed(setting):
    fast, x = tff.launcher(lambda x: x * setting.read()), randn(64)
    fast(x)
    setting.write(2.000001)
    with natively(fast):
        fast(x)


def test_python_gets_the_random_state_that_the_plan_had():
    @torch.library.custom_op("test::untagged_noise", mutates_args=())
    def noise(x: Tensor) -> Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    fast, x = tff.launcher(lambda x: noise(x) + 1), randn(4)
    fast(x)
    torch.manual_seed(1)
    expected = torch.rand_like(x) + 1, torch.rand_like(x)
    torch.manual_seed(1)
    with natively(fast):
        assert_identical((fast(x), torch.rand_like(x)), expected)


def test_the_layers_of_a_patched_model_raise_no_false_alarm():
    stock, patched = tiny_models.stock_and_patched()
    inputs = tiny_models.batch()
    for _ in range(2):
        tiny_models.step(patched, inputs)
    with tiny_models.as_plans(2):
        tiny_models.assert_close(tiny_models.step(patched, inputs), tiny_models.step(stock, inputs))


@pytest.mark.usefixtures("op_by_op")
def test_a_patched_model_trains_with_no_false_alarm():
    stock, patched = tiny_models.stock_and_patched()
    inputs = tiny_models.batch()
    tiny_models.step(patched, inputs)
    with natively(tff.rms_norm, tff.rope, tff.swiglu, tff.cross_entropy):
        tiny_models.assert_close(tiny_models.step(patched, inputs), tiny_models.step(stock, inputs))


def test_the_variable_switches_it_on(tmp_path):
    source = f"""
        import pathlib, torch, torch_triton_ffi as tff
        path = pathlib.Path({str(tmp_path / "scale")!r})
        fast = tff.launcher(lambda x: x * int(path.read_text()))
        for text in "223":
            path.write_text(text)
            fast(torch.ones(2))
    """
    done = run_script(tmp_path, source, TFF_CHECK=1, succeeds=False)
    assert "at [0] it is 2.0, where Python gives 3.0" in done.stderr


def test_a_derived_backward_and_a_module_with_state_pass():
    norm = torch.nn.BatchNorm1d(4).to(DEVICE)
    reference = copy.deepcopy(norm)
    run = tff.launcher(lambda x: torch.nn.functional.dropout(norm(x), 0.5), strict=True)
    for _ in range(4):
        x = leaf(6, 4)
        expected = step(lambda x: torch.nn.functional.dropout(reference(x), 0.5), (x,))
        assert_identical(step(run, (x,)), expected)
    assert_identical(norm.running_mean, reference.running_mean)
    assert tff.stats(run).native_calls >= 4


def test_a_stale_derived_backward_raises(setting):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * setting.read())

    run, x = tff.launcher(lambda x: Scaled.apply(x.sin())), leaf(4)
    for _ in range(3):
        step(run, (x,))
    setting.write(3.0)
    with pytest.raises(RuntimeError, match="TFF_CHECK"):
        step(run, (x,))

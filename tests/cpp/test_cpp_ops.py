"""Ops that are a host function in C++, or any other TVM-FFI function."""

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from cpp_hosts import affine, host, wrapped
from helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    define,
    leaf,
    natively,
    packet,
    python_frames,
    randn,
    warm_call,
)


@pytest.fixture
def scaled():
    @define
    @wrapped
    def _host(which: str, x: Tensor, factor: float = 2.0, bias: Tensor | None = None) -> Tensor: ...

    return _host


def with_fake_and_backward(op):
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[2]

    op.register_fake(lambda which, x, factor=2.0, bias=None: x.new_empty(x.shape))
    op.register_autograd(
        lambda ctx, grad: (None, op("scaled", grad.contiguous(), ctx.factor), None, None),
        setup_context=setup_context,
    )
    return op


def test_both_entries_run_no_python(scaled, each_back_end):
    x = randn(100)
    assert_identical(warm_call(scaled, "scaled", x), x * 2)
    with natively(scaled, affine):
        assert_identical(packet(scaled)("scaled", x, factor=4), x * 4)
    assert each_back_end or python_frames(lambda: scaled("scaled", x)) == []
    assert "runs natively" in tff.explain(scaled, "scaled", x)


def test_it_takes_a_fake_and_a_backward(scaled):
    op, x = with_fake_and_backward(scaled), leaf(100)
    ours, reference = (lambda x: op("scaled", x, 3.0)), (lambda x: x * 3)
    torch.autograd.grad(ours(x).sum(), x)
    with natively(op):
        assert_identical(torch.autograd.grad(ours(x).sum(), x)[0], torch.full_like(x, 3))
    torch.library.opcheck(op, ("scaled", x, 3.0))
    compiled = torch.compile(lambda x: ours(x + 1), backend="aot_eager", fullgraph=True)
    assert_identical(compiled(x), reference(x + 1))


def test_a_python_host_calls_it_from_its_plan(scaled):
    inner = with_fake_and_backward(scaled)

    @define
    def outer(x: Tensor) -> Tensor:
        return inner("scaled", x + 1)

    outer.register_autograd(lambda ctx, grad: inner("scaled", grad.contiguous()))
    check_gradients(outer, lambda x: (x + 1) * 2, leaf(100))


def test_with_no_fake_the_error_asks_for_one(scaled):
    with pytest.raises(RuntimeError, match="_host returns.*register_fake"):
        scaled("scaled", torch.empty(4, device="meta"))


@pytest.mark.parametrize(
    "type_, value",
    [("int", 3), ("float", 0.5), ("bool", True), ("int[]", [1, 2]), ("int?", None)],
)
def test_other_arguments_and_results(type_, value):
    op = define(host, schema=f"(str which, {type_} value) -> {type_}")
    assert warm_call(op, "echo", value) == value


def test_a_call_with_none_for_every_tensor():
    op = define(host, schema="(str which, Tensor? value=None) -> Tensor?")
    assert op("echo") is op("echo", None) is None


def test_several_results_and_a_bare_function():
    op = tff.op(
        "test::bare_function",
        host.loaded(),
        mutates_args=(),
        schema="(str which, Tensor x) -> (Tensor, Tensor)",
    )
    x = randn(4)
    assert_identical(warm_call(op, "two", x), (x * 2, x * 3))


def test_a_declared_write_is_seen_by_autograd():
    op = define(host, mutates_args=["out"], schema="(str which, Tensor x, Tensor(a!) out) -> ()")
    x, out = randn(4), randn(4)
    warm_call(op, "scale into", x, out)
    assert_identical(out, x * 2)
    assert (x._version, out._version > 1) == (0, True)


def test_an_undeclared_write_is_stopped_cold_and_warm():
    op = define(host, schema="(str which, Tensor x, Tensor out) -> ()")
    x, out = randn(4), torch.zeros(4, device=DEVICE)
    for _ in range(2):
        with pytest.raises(
            ValueError, match="affine_kernel writes .* 'out' of test::.*mutates_args"
        ):
            op("scale into", x, out)
        assert not out.any()
        host("scale into", x, randn(4))


@pytest.mark.parametrize(
    "which, results, text",
    [
        ("echo", "Tensor", "result 0 shares memory"),
        ("view", "Tensor", "result 0 shares memory"),
        ("two", "Tensor", "expected the results of"),
        ("two", "(Tensor, Tensor, Tensor)", "expected the results of"),
        ("echo", "int", "expected the results of"),
    ],
)
def test_results_must_be_what_the_schema_says(which, results, text):
    op = define(host, schema=f"(str which, Tensor x) -> {results}")
    with pytest.raises(RuntimeError, match=f"test::_host.*{text}"):
        op(which, randn(4))


def test_an_exception_names_the_op():
    op = define(host, schema="(str which, int kind) -> ()")
    for entry in (op, packet(op)):
        with pytest.raises(IndexError, match=r"test::_host_\d+: größe"):
            entry("throw", 1)


def test_a_name_needs_a_schema():
    with pytest.raises(TypeError, match="expected a schema"):
        define(host)


@pytest.mark.parametrize("last", ["tff::TensorView", "tff::Tensor"])
def test_a_typed_host_gets_views_or_owners_as_it_asks(last, each_back_end):
    views = "".join(f"tff::TensorView x{i}, " for i in range(18))
    code = f"""
        #include <tff/launch.h>
        tff::Tensor Last(tvm::ffi::Optional<tff::TensorView> bias, {views}{last} x) {{
          tff::Tensor out = tff::EmptyLike(x);
          TFF_KERNEL(affine_kernel).Launch({{1}}, x, bias, out, 1.0 * x0.stride(0), x.numel(), 64);
          return out;
        }}
        TFF_HOST(Last);
    """
    tensors = ", ".join(f"Tensor x{i}" for i in range(19))
    function = tff.wrap([affine], code, extra_cflags=["-O0"])("last")
    op = define(function, schema=f"(Tensor? bias, {tensors}) -> Tensor")
    first, x = randn(30)[::3], randn(11)[1:]
    for bias in (None, randn(12)[2:]):
        expected = x * 3 + (0 if bias is None else bias)
        torch.testing.assert_close(warm_call(op, bias, *[first] * 18, x), expected)
    with pytest.raises(TypeError, match="argument 'x0'.*common dtype"):
        op(None, *[first.to(torch.float8_e8m0fnu)] * 18, x)

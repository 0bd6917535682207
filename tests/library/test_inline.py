"""`tff.op(inline=True)`.

With no GPU, the tests of kernels run AOTAutograd's graphs on the stand-in driver.
"""

import random

import pytest
import torch
import triton
import triton.language as tl
import tvm_ffi
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.testing._internal.two_tensor import TwoTensor

import torch_triton_ffi as tff
from torch_triton_ffi.library import inlining

from functions import Exp, Norm, Scale, norm_reference
from helpers import (
    DEVICE,
    HAS_GPU,
    assert_identical,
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

KERNEL = "triton_kernel_wrapper"


class Compiler:
    """Compiles with Inductor on a GPU, and keeps the text of AOTAutograd's graphs."""

    def __init__(self):
        self.graphs = []

    def __call__(self, fn, **options):
        return torch.compile(fn, backend=self._back_end, fullgraph=True, **options)

    def _back_end(self, graph, inputs):
        if HAS_GPU:
            with torch._functorch.config.patch(enable_autograd_cache=False):
                return compile_fx(graph, inputs, inner_compile=self._keep)
        return aot_autograd(fw_compiler=self._keep)(graph, inputs)

    def _keep(self, graph, inputs, **options):
        self.graphs.append(graph.code)
        return compile_fx_inner(graph, inputs, **options) if HAS_GPU else make_boxed_func(graph)

    def calls(self, op):
        return any(f"torch.ops.test.{op._name}" in graph for graph in self.graphs)

    @property
    def kernel_counts(self):
        return [graph.count(f"higher_order.{KERNEL}") for graph in self.graphs]


@pytest.fixture
def compiler():
    return Compiler()


@pytest.fixture
def as_on_a_gpu(driver, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(inlining, "_needs_cpu_kernel", lambda *args: False)


@triton.jit
def scale_kernel(x, out, count, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, mask=index < count) * FACTOR, mask=index < count)


def shifted(x: Tensor, factor: float) -> Tensor:
    return affine(x + 1, factor).relu()


@pytest.mark.usefixtures("as_on_a_gpu")
class TestKernels:
    def test_the_graph_holds_the_body_and_eager_calls_stay_native(self, compiler):
        op = define(shifted, inline=True)
        compiled = compiler(lambda x: op(x.sin(), 3.0).cos(), dynamic=True)
        for count in (40, 3000):
            x = randn(count)
            torch.testing.assert_close(compiled(x), ((x.sin() + 1) * 3).relu().cos())
        assert compiler.kernel_counts == [1]
        assert not compiler.calls(op)
        torch.testing.assert_close(warm_call(op, x, 3.0), ((x + 1) * 3).relu())

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_a_class_is_inlined_forward_and_backward(self, compiler, dynamic):
        op = define(Norm, inline=True)
        compiled = compiler(lambda x, weight: op(x * 2, weight), dynamic=dynamic)
        args = leaf(2, 3, 8), leaf(8)
        expected = gradients(lambda x, weight: norm_reference(x * 2, weight), *args)
        torch.testing.assert_close(gradients(compiled, *args), expected)
        assert compiler.kernel_counts == [1, 1]
        assert not compiler.calls(op)

    def test_numbers_on_ctx_reach_the_backward(self, compiler):
        op, x = define(Scale, inline=True), leaf(9)
        compiled = compiler(lambda x: op(x, -0.5))
        torch.testing.assert_close(gradients(compiled, x), gradients(lambda x: x * -0.5, x))
        assert compiler.kernel_counts == [1, 1]

    def test_a_backward_that_writes_its_arguments_writes_copies(self, compiler):
        op = define(affine, inline=True)

        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return launch_affine(grad, grad, 2.0) + launch_affine(x, x, 0.0), None, None

        op.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0])
        )
        x, grad = leaf(9), randn(9)
        before = x.detach().clone(), grad.clone()
        found = gradients(compiler(lambda x: op(x) + x), x, grad=grad)
        torch.testing.assert_close(found, (x * 3, (before[1] * 3,)))
        assert_identical((x, grad), before)
        assert sorted(compiler.kernel_counts) == [1, 2]

    def test_an_op_that_writes_its_argument(self, compiler):
        @define(mutates_args=["x"], inline=True)
        def double_(x: Tensor) -> None:
            launch_affine(x, x, 2.0)

        def twice(x):
            before = x + 1
            double_(x[1])
            return before + x

        x = randn(2, 8)
        expected = x * torch.tensor([[1], [2]], device=DEVICE)
        total = x + 1 + expected
        torch.testing.assert_close((compiler(twice)(x), x), (total, expected))
        assert not compiler.calls(double_)

    @pytest.mark.parametrize("kind", ["autotune", "heuristics", "both", "jit", "wrap_triton"])
    def test_each_way_to_launch(self, compiler, kind):
        tuned = triton.autotune([triton.Config({"BLOCK": 64})], key=["count"])
        chosen = triton.heuristics({"BLOCK": lambda named: 64})
        twice = triton.heuristics({"FACTOR": lambda named: 2.0})
        kernel, named = {
            "autotune": lambda: (tuned(scale_kernel), {"FACTOR": 2.0}),
            "heuristics": lambda: (chosen(scale_kernel), {"FACTOR": 2.0}),
            "both": lambda: (tuned(twice(scale_kernel)), {}),
            "jit": lambda: (tff.jit(scale_kernel), {"FACTOR": 2.0, "BLOCK": 64}),
            "wrap_triton": lambda: (scale_kernel, {"FACTOR": 2.0, "BLOCK": 64}),
        }[kind]()

        @define(inline=True)
        def double(x: Tensor) -> Tensor:
            out, count = torch.empty_like(x), x.numel()
            launched = torch.library.wrap_triton(kernel) if kind == "wrap_triton" else kernel
            launched[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count, **named)
            return out

        x = randn(200)
        double(x), double(x)
        torch.testing.assert_close(compiler(lambda x: double(x) + 1)(x), x * 2 + 1)
        assert compiler.kernel_counts == [1]

    def test_a_compiled_kernel_is_an_error_that_names_the_op(self, compiler):
        @define(inline=True)
        def warms_up(x: Tensor) -> Tensor:
            scale_kernel.warmup(x, x, 4, FACTOR=2.0, BLOCK=64, grid=(1,))
            return x + 1

        with pytest.raises(RuntimeError, match=r"warms_up_\d+: .* uses a compiled kernel. Drop"):
            compiler(lambda x: warms_up(x))(randn(4))

    def test_code_that_a_graph_cannot_hold_is_an_error_that_names_the_op(self, compiler):
        @define(inline=True)
        def by_data(x: Tensor) -> Tensor:
            return affine(x, 2.0 if x.sum() > 0 else 3.0)

        by_data.register_fake(torch.empty_like)
        x = torch.ones(4, device=DEVICE)
        with pytest.raises(RuntimeError, match=r"test::by_data_\d+: expected .* drop inline=True"):
            compiler(lambda x: by_data(x))(x)
        with pytest.warns(tff.FallbackWarning):
            assert_identical(by_data(x), x * 2)


def test_on_the_cpu_an_op_with_kernels_stays_whole(compiler):
    op = define(shifted, inline=True)
    compiled, x = compiler(lambda x: op(x, 3.0)), torch.randn(8)
    compiled(x)
    with natively(op):
        torch.testing.assert_close(compiled(x), ((x + 1) * 3).relu())


def test_torch_calls_alone_are_inlined_on_any_device(compiler):
    op, x = define(Exp, inline=True), torch.randn(8, requires_grad=True)
    torch.testing.assert_close(gradients(compiler(lambda x: op(x)), x), gradients(torch.exp, x))
    assert len(compiler.graphs) == 2
    assert not compiler.calls(op)


def test_autocast_applies_inside_the_body(compiler):
    @define(inline=True)
    def project(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    args = randn(4, 8), randn(8, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(compiler(lambda *args: project(*args))(*args), project(*args))
    assert not compiler.calls(project)


def test_a_registered_kernel_is_not_replaced_by_the_body(compiler):
    @define(inline=True)
    def double(x: Tensor) -> Tensor:
        return x * 2

    double.register_kernel(DEVICE, lambda x: x * 5)
    x = randn(4)
    assert_identical(compiler(lambda x: double(x))(x), x * 5)


def test_a_subclass_sees_the_op_before_it_is_inlined(compiler):
    @define(inline=True)
    def double(x: Tensor) -> Tensor:
        return x * 2

    x = TwoTensor(randn(4), randn(4))
    out = compiler(lambda x: double(x))(x)
    assert_identical((out.a, out.b), (x.a * 2, x.b * 2))
    assert not compiler.calls(double)


def test_torchs_draws_are_inlined_and_made_on_every_call(compiler):
    @define(inline=True)
    def noisy(x: Tensor) -> Tensor:
        return x + torch.rand_like(x)

    compiled, x = compiler(lambda x: (noisy(x), noisy(x))), randn(1)
    assert len({draw.item() for draw in (*compiled(x), *compiled(x))}) == 4
    assert not compiler.calls(noisy)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_draw_from_pythons_generator_is_not_frozen(compiler):
    @define(inline=True)
    def noisy(x: Tensor) -> Tensor:
        return x + torch.rand_like(x) * 0 + random.random()

    compiled, x = compiler(lambda x: (noisy(x), noisy(x))), randn(1)
    assert len({draw.item() for draw in (*compiled(x), *compiled(x))}) == 4


def test_defining_the_op_again_without_inline_makes_it_opaque(compiler):
    name, x = "test::inlined_at_first", leaf(4)
    for inline in (True, False, True):
        op = tff.op(name, Exp, mutates_args=(), inline=inline)
        compiler.graphs.clear()
        compiled = compiler(lambda x, op=op: op(x))
        torch.testing.assert_close(gradients(compiled, x), gradients(torch.exp, x))
        assert compiler.calls(op) is not inline


class Calls(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x.sin(), 3.0)


def test_an_exported_program_keeps_the_op():
    @define(inline=True)
    def scale(x: Tensor, factor: float) -> Tensor:
        return x * factor

    program = torch.export.export(Calls(scale), (randn(4),)).run_decompositions()
    assert packet(scale).default in [node.target for node in program.graph.nodes]


LOADS_PACKAGE = """
import sys
import torch

sys.modules["torch_triton_ffi"] = None
model = torch._inductor.aoti_load_package({path!r})
x = torch.randn(3000, device="cuda")
torch.testing.assert_close(model(x), ((x.sin() + 1) * 3).relu())
"""


@pytest.mark.gpu
def test_an_aot_inductor_package_runs_without_us(tmp_path):
    model, path = Calls(define(shifted, inline=True)), str(tmp_path / "model.pt2")
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (randn(40),), dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    run_script(tmp_path, LOADS_PACKAGE.format(path=path))


def test_inline_is_checked():
    with pytest.raises(TypeError, match="expected 'inline' to be True or False, but got 'yes'"):
        define(shifted, inline="yes")
    function = tvm_ffi.convert(lambda: None)
    with pytest.raises(ValueError, match="expected a function in Python.*Drop inline=True"):
        tff.op("test::foreign", function, mutates_args=(), schema="() -> ()", inline=True)


def test_redefining_an_op_that_only_an_inlined_body_calls(compiler):
    def define_inner(factor):
        @tff.op("test::inner_of_inlined", mutates_args=(), inline=True)
        def inner(x: Tensor) -> Tensor:
            return x * factor

    @define(inline=True)
    def outer(x: Tensor) -> Tensor:
        return torch.ops.test.inner_of_inlined(x)

    outer.register_fake(lambda x: torch.empty_like(x))
    compiled, x = compiler(lambda x: outer(x)), randn(4)
    for factor in (3, 6):
        define_inner(factor)
        assert_identical(compiled(x), x * factor)


def test_an_op_that_is_tagged_as_random_stays_whole(compiler):
    @define(inline=True, tags=[torch.Tag.nondeterministic_seeded])
    def noisy(x: Tensor) -> Tensor:
        return x + torch.rand_like(x)

    compiler(lambda x: noisy(x))(randn(4))
    assert any(noisy._name in graph for graph in compiler.graphs)

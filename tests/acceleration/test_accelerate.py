"""`tff.accelerate` on a small package that is written for each test."""

import importlib
import itertools
import pickle
import sys
import textwrap

import pytest
import torch

import torch_triton_ffi as tff

from eager import check_step, step, warmed
from helpers import assert_identical, leaf, randn

_numbers = itertools.count()
SOURCES = {
    "__init__": "from .scaling import *",
    "scaling": """
        import torch
        import triton
        import triton.language as tl


        @triton.jit
        def scale_kernel(x, out, factor, count, BLOCK: tl.constexpr):
            index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + index, tl.load(x + index, index < count) * factor, index < count)


        def scaled(x, factor):
            x = x.contiguous()
            out = torch.empty_like(x)
            scale_kernel[(triton.cdiv(x.numel(), 64),)](x, out, factor, x.numel(), BLOCK=64)
            return out


        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, factor):
                ctx.factor = factor
                return scaled(x, factor)

            @staticmethod
            def backward(ctx, grad):
                return scaled(grad, ctx.factor), None


        class ByMaximum(Scale):
            @staticmethod
            def forward(ctx, x):
                return Scale.forward(ctx, x, x.max().item())


        scale = Scale.apply
    """,
    "later": """
        import torch

        from .scaling import Scale


        class Triple(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return Scale.apply(x, 3.0)

            @staticmethod
            def backward(ctx, grad):
                return Scale.apply(grad, 3.0)


        class WithOwnApply(Scale):
            @classmethod
            def apply(cls, x):
                return super().apply(x.sin(), 5.0)
    """,
}


@pytest.fixture
def package(tmp_path, monkeypatch, driver):
    folder = tmp_path / f"kernels_{next(_numbers)}"
    folder.mkdir()
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(folder.name)
    tff.accelerate(folder.name).undo()
    for name in [name for name in sys.modules if name.startswith(folder.name)]:
        del sys.modules[name]


def names(entries):
    return {name.rpartition(".")[2] for name in entries}


def test_functions_and_their_aliases_become_native(package):
    x = leaf(100)
    expected = step(package.scale, (x, 2.0))
    report = tff.accelerate(package)
    assert report.native == []
    for apply in (package.Scale.apply, package.scale, package.scaling.scale):
        assert_identical(step(apply, (x, 2.0)), expected)
    assert tff.stats(package.Scale.apply).native_calls == 4
    assert (names(report.native), report.python) == ({"Scale"}, {})
    assert tff.accelerate(package.__name__) is report


def test_a_function_that_reads_data_is_reported_and_its_kernel_is_native(package, recwarn):
    report, x = tff.accelerate(package), randn(100)
    for _ in range(4):
        assert_identical(package.ByMaximum.apply(x), x * x.max())
    assert names(report.python) == {"ByMaximum"}
    assert names(report.native) == {"scale_kernel"}
    assert "ByMaximum, because it reads a tensor's data" in str(report)
    assert not [each for each in recwarn if each.category is tff.FallbackWarning]


def test_modules_that_are_imported_later(package):
    report, x = tff.accelerate(package), leaf(100)
    later = importlib.import_module(f"{package.__name__}.later")
    for _ in range(3):
        assert_identical(step(later.Triple.apply, (x,)), step(lambda x: x * 3, (x,)))
        assert_identical(step(later.WithOwnApply.apply, (x,)), step(lambda x: x.sin() * 5, (x,)))
    assert {"Triple", "WithOwnApply"} <= names(report.native)
    assert report.python == {}


def test_a_subclass_from_other_code_keeps_its_own_forward(package):
    tff.accelerate(package)

    class Negated(package.Scale):
        @staticmethod
        def forward(ctx, x):
            return package.Scale.forward(ctx, x, -1.0)

    assert_identical(Negated.apply(x := randn(8)), -x)


def test_undo_restores_everything_and_graphs_stay_usable(package):
    def state():
        kernel = package.scale_kernel
        return "apply" in vars(package.Scale), package.scale, type(kernel), package.Scale.apply

    before, report, x = state(), tff.accelerate(package), leaf(8)
    package.scale(x, 2.0)
    out = package.scale(x, 2.0)
    report.undo()
    assert state() == before
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2] * 8
    later = importlib.import_module(f"{package.__name__}.later")
    assert "apply" not in vars(later.Triple)


def test_a_launcher_inlines_an_accelerated_function(package):
    tff.accelerate(package)
    launcher = warmed(lambda x: package.Scale.apply(x.sin(), 2.0).cos(), leaf(8))
    check_step(launcher, leaf(20))


def test_compile_and_pickle_still_work(package):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * 7

    Square.__module__, package.Square = package.__name__, Square
    x = leaf(8)
    expected = step(Square.apply, (x,))
    tff.accelerate(package)
    compiled = torch.compile(lambda x: Square.apply(x), backend="aot_eager", fullgraph=True)
    assert_identical(step(compiled, (x,)), expected)
    assert_identical(pickle.loads(pickle.dumps(package.scale))(x, 2.0), x * 2)


def test_what_is_no_package():
    with pytest.raises(TypeError, match=r"expected 'package' to be a module.*tff\.patch"):
        tff.accelerate(torch.nn.Linear(2, 2))

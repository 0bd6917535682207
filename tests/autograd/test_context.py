"""What a forward leaves on `ctx` reaches the backward as it was, or the op raises."""

import itertools
import random
import types

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from functions import Exp, Norm, norm_reference
from helpers import assert_identical, check_gradients, define, gradients, leaf, natively, randn
from sample_kernels import affine, launch_affine, row_sum_kernel


def compiled(op, **options):
    torch.compiler.reset()
    return torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager", **options)


_calls = itertools.count()


@pytest.mark.filterwarnings("ignore:.*runs as Python")
@pytest.mark.parametrize(
    "number, dynamic",
    [
        (lambda x: random.randrange(2**20), False),
        (lambda x: random.random(), False),
        (lambda x: x.shape[0] + next(_calls), True),
        (lambda x: 3 if type(x) is Tensor else 4, False),
    ],
    ids=["seed", "float", "size and counter", "unknown to the fake"],
)
def test_a_compiled_backward_never_gets_another_run_s_number(number, dynamic):
    class Varies(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.seed = number(x)
            return x * ctx.seed

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.seed

    op, x = define(Varies), torch.ones_like(randn(5)).requires_grad_()
    out, (by_x,) = gradients(op, x, grad=x.detach())
    assert_identical(by_x, out)
    with pytest.raises(RuntimeError, match=r"test::Varies.*ctx\.seed.*keep it in a tensor"):
        compiled(op, dynamic=dynamic)(x)


@pytest.mark.parametrize("other", [lambda x: x.view_as(x), lambda x: x[1:], lambda x: x.t()])
def test_arguments_that_share_memory_leave_no_mark_on_later_calls(other):
    class SavesSecond(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a: Tensor, b: Tensor) -> Tensor:
            ctx.save_for_backward(b[0])
            return affine(a * b[0], 1.0)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    op, a = define(SavesSecond), leaf(4, 4)
    for entry in (op, compiled(op)):
        for b in (other(a.detach()), other(randn(4, 4))):
            check = gradients(lambda a, b: a * b[0], a, b)
            assert_identical(gradients(entry, a, b), check)
    check_gradients(op, lambda a, b: a * b[0], a, other(a.detach()))


@pytest.mark.parametrize("written", [False, True])
def test_a_copy_keeps_the_strides_that_ctx_remembers(written):
    class KeepsStrides(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            rows = x[1:]
            ctx.strides = rows.stride()
            ctx.save_for_backward(rows)
            return affine(x)

        @staticmethod
        def backward(ctx, grad):
            (rows,) = ctx.saved_tensors
            assert rows.stride() == ctx.strides
            if written:
                rows.mul_(1)
            sums = rows.new_empty(3)
            row_sum_kernel[(3,)](rows, sums, *ctx.strides, 4, BLOCK=4)
            return grad * sums.sum()

    op, x, grad = define(KeepsStrides), leaf(4, 40)[:, :4], randn(4, 4)
    gradients(op, x)
    with natively(op):
        torch.testing.assert_close(gradients(op, x, grad=grad)[1], (grad * x[1:].sum(),))


class Helper:
    def scaled(self, ctx, grad):
        return getattr(ctx, "scale", lambda grad: grad)(grad)

    def factor(self, x):
        return 2.0 if x.requires_grad else 5.0


package = types.ModuleType("package")
package.inner = types.SimpleNamespace(helper=Helper())


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_an_object_is_kept_for_any_helper_or_else_missed_loudly():
    class ByMethod(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.scale = lambda grad: grad * 3
            return x * 3

        @staticmethod
        def backward(ctx, grad):
            return package.inner.helper.scaled(ctx, grad)

    class BySpelling(ByMethod):
        @staticmethod
        def backward(ctx, grad):
            return getattr(ctx, "SCALE".lower(), lambda grad: grad)(grad)

    x = leaf(3)
    assert_identical(gradients(define(ByMethod), x), gradients(torch.mul, x, 3))
    with pytest.raises(RuntimeError, match=r"test::BySpelling.*ctx\.scale.*dropped"):
        gradients(define(BySpelling), x)


def test_requires_grad_read_by_a_helper_s_method():
    @define
    def reads(x: Tensor) -> Tensor:
        return affine(x, package.inner.helper.factor(x))

    reads.register_autograd(lambda ctx, grad: grad * 2)
    x = leaf(3)
    assert_identical([reads(x + 0), compiled(lambda x: reads(x + 0))(x)], [x * 2] * 2)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_tensor_inside_an_object_is_no_constant_to_a_second_derivative():
    class InClosure(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            slope = x.exp()
            ctx.scale = lambda grad: grad * slope
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return ctx.scale(grad)

    class NoTensor(Exp):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.scale = lambda grad, x: grad * x.exp()
            ctx.save_for_backward(x)
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return ctx.scale(grad, *ctx.saved_tensors)

    op, x = define(InClosure), leaf(3, dtype=torch.float64)
    (first,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
    assert_identical(first, x.exp())
    with pytest.raises(RuntimeError, match="test::InClosure.*second derivative.*object on ctx"):
        (first + x).sum().backward()
    by_x = torch.func.grad(lambda x: op(x).sum())
    assert_identical(by_x(x), x.exp())
    with pytest.raises(RuntimeError, match="test::InClosure.*second derivative"):
        torch.func.grad(lambda x: (by_x(x) + x).sum())(x)
    assert torch.autograd.gradgradcheck(define(NoTensor), (x,))


def test_a_detached_argument_stays_detached():
    class Detaches(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.save_for_backward(x, x.detach())
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] * ctx.saved_tensors[1]

    op, x = define(Detaches), leaf(3)
    for entry in (Detaches.apply, op, op):
        (first,) = torch.autograd.grad(entry(x).sum(), x, create_graph=True)
        assert_identical(torch.autograd.grad(first.sum(), x), (3 * x,))
    assert tff.stats(op).native_calls == 1


@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_tensor_that_is_detached_under_another_name_stays_detached(falls_back):
    stop_gradient = torch.detach

    class Detaches(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.save_for_backward(x, stop_gradient(x))
            return x**3 + (0 * x.sum().item() if falls_back else 0)

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] * ctx.saved_tensors[1]

    op, x = define(Detaches), leaf(3)
    for _ in range(3):
        (first,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
        assert_identical(torch.autograd.grad(first.sum(), x), (3 * x,))
    assert tff.stats(op).native_calls == (0 if falls_back else 2)


def test_a_backward_may_reuse_an_argument_s_memory_but_not_update_it():
    class Reuses(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor, other: Tensor) -> Tensor:
            ctx.save_for_backward(other)
            return x * other

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(grad), None

    class Updates(Reuses):
        @staticmethod
        def backward(ctx, grad):
            launch_affine(grad, ctx.saved_tensors[0])
            return grad, None

    check_gradients(define(Reuses), torch.mul, leaf(3), randn(3))
    op = define(Updates)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="test::Updates.*argument 1.*lost.*clone"):
            gradients(op, leaf(3), randn(3))


def test_a_compiled_graph_keeps_the_formula_that_it_was_built_with():
    op, x = define(affine), leaf(3)
    op.register_autograd(lambda ctx, grad: (affine(grad, 2.0), None, None))
    out = compiled(op)(x)
    op.register_autograd(lambda ctx, grad: (affine(grad, 3.0), None, None))
    assert_identical(torch.autograd.grad(out.sum(), x), (torch.full_like(x, 2),))


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_methods_that_read_data_under_compile():
    class Reads(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor, count: Tensor) -> Tensor:
            ctx.count = count.item()
            return x * ctx.count + (count * 0).item()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.count, None

    class Compares(Reads):
        @staticmethod
        def backward(ctx, grad):
            return grad * torch.equal(grad, grad), None

    entry, x = compiled(define(Reads)), leaf(3)
    for count in (3, 5):
        assert_identical(gradients(entry, x, torch.tensor(count)), gradients(torch.mul, x, count))
    with pytest.raises(RuntimeError, match="test::Compares.*data.*register_fake"):
        gradients(compiled(define(Compares)), x, torch.tensor(3))


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_compiled_backward_may_reshape_its_gradient_in_place():
    op, x, grad = define(affine), leaf(2, 3), randn(2, 3)
    for scale in (torch.mul, affine):
        op.register_autograd(lambda ctx, grad, f=scale: (f(grad.t_(), 2.0).t(), None, None))
        assert_identical(gradients(compiled(op), x, grad=grad)[1], (grad * 2,))


def test_a_list_of_absent_tensors():
    @define
    def total(x: Tensor, extras: list[Tensor | None]) -> Tensor:
        return affine(x)

    total.register_autograd(lambda ctx, grad: (grad * 2, [None, None]))
    check_gradients(total, lambda x, _: x * 2, leaf(3), [None, None])


def test_a_vectorized_jacobian():
    op, args = define(Norm), (leaf(2, 4), leaf(4))
    actual = torch.autograd.functional.jacobian(op, args, vectorize=True)
    torch.testing.assert_close(actual, torch.autograd.functional.jacobian(norm_reference, args))

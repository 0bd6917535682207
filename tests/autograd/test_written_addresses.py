"""A backward that runs as Python gets a copy of what it writes, even through an address."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_ffi as tff

from helpers import DEVICE, HAS_GPU, define, natively

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as Python")


@triton.jit
def triple_at(address, IN_TABLE: tl.constexpr = False):
    pointer = tl.load(address) if IN_TABLE else address
    pointer = pointer.to(tl.pointer_type(tl.float32)) + tl.arange(0, 128)
    tl.store(pointer, tl.load(pointer) * 3)


def by_integer(tensor):
    triple_at[(1,)](tensor.data_ptr())


def by_storage(tensor):
    triple_at[(1,)](tensor.untyped_storage().data_ptr())


def by_table(tensor):
    triple_at[(1,)](torch.tensor([tensor[:].data_ptr()], device=DEVICE), True)


def by_compiled_kernel(tensor):
    compiled = triple_at[(1,)](torch.zeros_like(tensor), False)
    compiled[(1, 1, 1)](tensor, False)


@pytest.fixture(params=[by_integer, by_storage, by_table, by_compiled_kernel])
def triple_in_place(request):
    if request.param is by_compiled_kernel and not HAS_GPU:
        request.getfixturevalue("driver")
    return request.param


def ones(requires_grad=False):
    return torch.ones(128, device=DEVICE, requires_grad=requires_grad)


def product(backward):
    @define
    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    multiply.register_autograd(backward, setup_context=setup_context)
    return multiply


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient(triple_in_place, create_graph):
    op = product(lambda ctx, grad: (triple_in_place(grad) or grad, None))
    for _ in range(3):
        x, upstream = ones(True), ones()
        sibling = x * 1  # its backward runs second, on the same upstream gradient
        (found,) = torch.autograd.grad(op(x, ones()) + sibling, x, upstream, None, create_graph)
        assert found.unique().tolist() == [4] and upstream.unique().tolist() == [1]


def gradient_beside_a_sibling(op):
    x = ones(True)
    sibling = x * 1
    (op(x, ones()) + sibling).backward(ones())
    return x.grad.unique().tolist()


def test_an_address_that_only_a_later_call_writes(triple_in_place):
    def backward(ctx, grad):
        return (triple_in_place(grad) or grad) if writes.item() else grad * 3, None

    op, writes = product(backward), torch.tensor(False)
    assert gradient_beside_a_sibling(op) == gradient_beside_a_sibling(op) == [4]
    writes.fill_(True)
    assert gradient_beside_a_sibling(op) == gradient_beside_a_sibling(op) == [4]


def test_a_torch_call_that_writes_only_in_a_later_call():
    op = product(lambda ctx, grad: (grad.mul_(3) if writes.item() else grad * 3, None))
    writes = torch.tensor(False)
    assert gradient_beside_a_sibling(op) == gradient_beside_a_sibling(op) == [4]
    writes.fill_(True)
    assert gradient_beside_a_sibling(op) == gradient_beside_a_sibling(op) == [4]


def test_a_torch_call_that_writes_while_a_launch_hook_prevents_tracing():
    op = product(lambda ctx, grad: (grad.mul_(3), None))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_enter_hook = lambda *args: None
        assert gradient_beside_a_sibling(op) == gradient_beside_a_sibling(op) == [4]


def test_a_tensor_that_is_saved_twice(triple_in_place):
    def backward(ctx, grad):
        for saved in ctx.saved_tensors:
            triple_in_place(saved)
        return tuple(saved * grad for saved in ctx.saved_tensors)

    op = product(backward)
    for _ in range(3):
        op(x := ones(True), x).backward(ones())
        assert x.grad.unique().tolist() == [6] and x.unique().tolist() == [1]


def test_an_argument_that_needs_no_gradient_is_written_as_in_torch(triple_in_place):
    op, state = product(lambda ctx, grad: (grad, triple_in_place(ctx.saved_tensors[1]))), ones()
    for expected in (3, 9, 27):
        op(ones(True), state).backward(ones())
        assert state.unique().tolist() == [expected]


def test_the_address_of_a_saved_tensor_can_be_a_key():
    def backward(ctx, grad):
        out = grad * factors[ctx.saved_tensors[0].data_ptr()]
        triple_at[(1,)](out)
        return out, None

    op, x = product(backward), ones(True)
    factors = {x.data_ptr(): 2}
    for _ in range(3):
        assert torch.autograd.grad(op(x, ones()), x, ones())[0].unique().tolist() == [6]


@triton.jit
def copy_tile(descriptor, out):
    tl.store(out + tl.arange(0, 128), descriptor.load([0]))


def test_a_descriptor_that_is_only_read_needs_no_copy():
    def backward(ctx, grad):
        copy_tile[(1,)](TensorDescriptor.from_tensor(grad, [128]), out := torch.empty_like(grad))
        return out, None

    op, x = product(backward), ones(True)
    op(x, ones()).backward(ones())
    with natively(op):
        op(x, ones()).backward(ones())
    assert "clone" not in tff.explain(op, x, ones())


def test_a_gradient_that_an_initialiser_fills_is_copied():
    op = product(lambda ctx, grad: (torch.nn.init.constant_(grad, 3), None))
    for _ in range(3):
        op(x := ones(True), ones()).backward(upstream := ones())
        assert x.grad.unique().tolist() == [3] and upstream.unique().tolist() == [1]

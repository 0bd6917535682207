"""What each of test_distributed.py's two processes runs. They use gloo and the CPU."""

import copy
import functools
import importlib
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import torch_triton_ffi as tff

from functions import Norm, norm_reference
from helpers import define, gradients, natively

norm = define(Norm)


@norm.register_sharding
def _(x, weight, eps=None):
    from torch.distributed.tensor import Replicate, Shard

    placements = [Replicate(), *map(Shard, range(x.ndim - 1))]
    return [([placement], [placement, Replicate(), None]) for placement in placements]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.weight = torch.nn.Parameter(torch.randn(8))
        self.ops = (norm, tff.add, tff.softmax)

    def forward(self, x):
        normed, add, softmax = self.ops
        return softmax(add(normed(self.linear(x), self.weight), x), -1)


def check_data_parallel(wrap):
    model = Model()
    alone = copy.deepcopy(model)
    alone.ops = (norm_reference, torch.add, torch.softmax)
    wrapped = wrap(model)

    def step():
        x = torch.randn(2, 3, 8)
        wrapped(x[dist.get_rank()]).square().sum().backward()
        (alone(x).square().sum() / 2).backward()

    step()
    with natively(*model.ops):
        step()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        torch.testing.assert_close(whole, theirs.grad)


def ddp(mesh):
    check_data_parallel(torch.nn.parallel.DistributedDataParallel)


def fsdp2(mesh):
    from torch.distributed.fsdp import fully_shard

    check_data_parallel(lambda model: fully_shard(model, mesh=mesh))


def layers_of_a_patched_model(mesh):
    from torch.distributed.fsdp import fully_shard

    import tiny_models

    def sharded(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        stock, patched = tiny_models.stock_and_patched()
        wrapped = wrap(patched)

        def step(wrapped=wrapped, stock=stock):
            batches = [tiny_models.batch() | {"use_cache": False} for _ in range(2)]
            wrapped(**batches[dist.get_rank()]).loss.backward()
            (sum(stock(**each).loss for each in batches) / 2).backward()

        for _ in range(2):
            step()
        with tiny_models.as_plans(2):
            step()
        for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
            whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            tiny_models.assert_close(whole, theirs.grad)


def check_sharded(mesh, fn, reference, placements, collectives, *args):
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    sharded = [distribute_tensor(t, mesh, [p]) for t, p in zip(args, placements, strict=True)]
    with CommDebugMode() as communication:
        with torch.no_grad():
            unrecorded = fn(*sharded)
        out = fn(*sharded)
        grads = torch.autograd.grad(out, sharded, out.detach())
    assert collectives == (communication.get_total_counts() > 0)
    expected, expected_grads = gradients(reference, *args, grad=reference(*args))
    actual = [tensor.full_tensor() for tensor in (unrecorded, out, *grads)]
    torch.testing.assert_close(actual, [expected, expected, *expected_grads], atol=1e-4, rtol=1e-4)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def block(x, weight):
    return tff.softmax(tff.add(norm(x, weight), weight))


def block_reference(x, weight):
    return (norm_reference(x, weight) + weight).softmax(-1)


def batch_and_sequence_shards_need_no_collective(mesh):
    from torch.distributed.tensor import Replicate, Shard

    for dim in (0, 1):
        args = leaves((4, 5, 8), 8)
        check_sharded(mesh, block, block_reference, [Shard(dim), Replicate()], False, *args)
    check_sharded(mesh, tff.add, torch.add, [Shard(1), Shard(0)], False, *leaves((3, 5), 5))
    check_sharded(mesh, tff.add, torch.add, [Shard(0), Replicate()], False, *leaves((4, 2), (1, 2)))


def a_sharded_softmax_dimension_is_redistributed(mesh):
    from torch.distributed.tensor import Shard

    for dim, collectives in ((1, False), (0, True)):
        ours, theirs = (lambda x, f=f, dim=dim: f(x, dim) for f in (tff.softmax, torch.softmax))
        check_sharded(mesh, ours, theirs, [Shard(0)], collectives, *leaves((4, 6)))


def ops_for_models_take_shards_of_their_rows(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def reference(name):
        return importlib.import_module(f"torch_triton_ffi.ops.{name}").reference

    def layer(find, x, y, weight, angles):
        normed, total = find("add_rms_norm")(x, y, weight)
        q = find("swiglu")(find("rms_norm")(total, weight), find("layer_norm")(normed, weight))
        return sum(find("rope")(q, find("geglu")(x, y), angles, angles))

    ours, theirs = (functools.partial(layer, find) for find in (vars(tff).get, reference))
    for rows, angles in ((Shard(1), Replicate()), (Shard(2), Shard(1))):
        args = leaves((2, 4, 6, 8), (2, 4, 6, 8), 8, (1, 6, 8))
        check_sharded(mesh, ours, theirs, [rows, rows, Replicate(), angles], False, *args)

    target = torch.tensor([1, -100, -100, 0, 3, 2])
    for name, shapes in (("cross_entropy", [(6, 5)]), ("linear_cross_entropy", [(6, 8), (5, 8)])):
        args = (*leaves(*shapes), target)
        sharded = [
            distribute_tensor(t, mesh, [Shard(0) if len(t) == 6 else Replicate()]) for t in args
        ]
        for reduction in ("mean", "sum", "none"):
            loss = getattr(tff, name)(*sharded, -100, reduction).full_tensor()
            grads = torch.autograd.grad(loss.square().sum(), sharded[:-1])
            expected = reference(name)(*args, -100, reduction)
            torch.testing.assert_close(
                (loss, *(grad.full_tensor() for grad in grads)),
                (expected, *torch.autograd.grad(expected.square().sum(), args[:-1])),
            )


def partial_results(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    @define
    def summaries(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (x * scale).sum(), (x * scale).mean(), scale * 2

    def backward(ctx, by_sum, by_mean, by_double):
        x, scale = ctx.saved_tensors
        each = by_sum + by_mean / x.numel()
        return each * scale.expand_as(x), (each * x).sum(0) + 2 * by_double

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    summaries.register_autograd(backward, setup_context=setup_context)
    choice = ([Partial(), Partial("avg"), Replicate()], [Shard(0), Replicate()])
    summaries.register_sharding(lambda x, scale: [choice])

    def loss(results):
        return results[0].sin() + results[1].exp() + results[2].square().sum()

    x, scale = leaves((4, 3), 3)
    sharded = [distribute_tensor(t, mesh, [p]) for t, p in zip((x, scale), choice[1], strict=True)]
    grads = torch.autograd.grad(loss([t.full_tensor() for t in summaries(*sharded)]), sharded)
    expected = torch.autograd.grad(loss(summaries.__wrapped__(x, scale)), (x, scale))
    torch.testing.assert_close(tuple(grad.full_tensor() for grad in grads), expected)


def compiled_shards(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    x, weight = leaves((4, 5, 8), 8)
    sharded = distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(weight, mesh, [Replicate()])
    out = torch.compile(block, fullgraph=True, backend="aot_eager")(*sharded)
    grads = torch.autograd.grad(out, sharded, out.detach())
    expected = gradients(block_reference, x, weight, grad=block_reference(x, weight))
    torch.testing.assert_close((out.full_tensor(), tuple(g.full_tensor() for g in grads)), expected)


CHECKS = (
    ddp,
    fsdp2,
    layers_of_a_patched_model,
    batch_and_sequence_shards_need_no_collective,
    a_sharded_softmax_dimension_is_redistributed,
    ops_for_models_take_shards_of_their_rows,
    partial_results,
    compiled_shards,
)

if __name__ == "__main__":
    assert "torch.distributed.tensor" not in sys.modules, "rules must wait for DTensor's import"
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    torch.manual_seed(0)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for check in CHECKS:
        check(mesh)
        print(check.__name__, flush=True)
    dist.destroy_process_group()

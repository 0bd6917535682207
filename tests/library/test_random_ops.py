"""Under torch.compile, an op that draws random numbers draws exactly what it does in eager code."""

import functools
import random
from random import uniform as pick

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._inductor.graph import GraphLowering
from torch.utils import checkpoint as checkpointing

import torch_triton_ffi as tff
from torch_triton_ffi.dispatcher.randomness import mentions_random_numbers
from torch_triton_ffi.library.op import defined_ops
from torch_triton_ffi.user_code.reachable import Reachable

from helpers import DEVICE, assert_identical, define, gradients, leaf, packet, randn
from sample_kernels import affine

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as Python")

GENERATOR = torch.Generator()
OWN_RANDOM = random.Random()
DROPOUT = torch.nn.Dropout()


@triton.jit
def noise_kernel(out, seed, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, tl.rand(seed, index), mask=index < count)


def seeded_noise(x: Tensor, seed: int) -> Tensor:
    noise_kernel[(1,)](out := torch.empty_like(x), seed, x.numel(), BLOCK=64)
    return out


def by_seed(x):
    return seeded_noise(x, int(torch.randint(2**30, (), device="cpu")))


def unreadably(x):
    """No name in this function's code gives the draw away."""
    return getattr(torch, "ekil_dnar"[::-1])(x)


DRAWS = {
    "seed": by_seed,
    "torch": lambda x: torch.rand_like(x),
    "method": lambda x: torch.empty_like(x).normal_(),
    "generator": lambda x: torch.rand(x.shape, generator=GENERATOR).to(x.device),
    "python": lambda x: torch.full_like(x, random.random()),
    "imported name": lambda x: torch.full_like(x, pick(1, 2)),
    "own instance": lambda x: torch.full_like(x, OWN_RANDOM.gauss(0, 1)),
    "numpy": lambda x: torch.full_like(x, np.random.rand()),
    "module": lambda x: DROPOUT(torch.ones_like(x)),
}


def noisy_op(draw=by_seed, *, fake=True, **options):
    """Multiplies by noise, which it also returns and saves."""

    def noisy(x: Tensor) -> tuple[Tensor, Tensor]:
        noise = draw(x)
        return x * noise, noise

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1])

    op = define(noisy, **options)
    op.register_autograd(
        lambda ctx, grad, _: grad * ctx.saved_tensors[0], setup_context=setup_context
    )
    if fake:
        op.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
    return op


def noisy_class(draw=lambda x: torch.rand_like(x)):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.save_for_backward(noise := draw(x))
            ctx.shape = x.shape
            return x * noise

        @staticmethod
        def backward(ctx, grad):
            return (grad * ctx.saved_tensors[0]).view(ctx.shape)

    return Noisy


def checkpoint(fn, x, **options):
    """Only in compiled code, because an eager checkpoint restores only torch's own generators."""
    if torch.compiler.is_compiling():
        return checkpointing.checkpoint(fn, x, use_reentrant=False, **options)
    return fn(x)


def seeded(call):
    """What `call` gives from fixed seeds, and then the next number from each generator."""
    for seed in (torch.manual_seed, GENERATOR.manual_seed, random.seed, OWN_RANDOM.seed):
        seed(7)
    np.random.seed(7)
    result = call()
    from_torch = [torch.rand(1, device=DEVICE), torch.rand(1), torch.rand(1, generator=GENERATOR)]
    return result, from_torch, random.random(), OWN_RANDOM.random(), np.random.rand()


def check_compiled(model, x, backend="aot_eager", **options):
    """The op's first call ever is the compiled one."""
    compiled = torch.compile(model, fullgraph=True, backend=backend, **options)
    run = gradients if x.requires_grad else lambda fn, x: fn(x.clone())
    run(compiled, x), run(model, x)  # a call that is traced runs its function more than once
    actual = seeded(lambda: run(compiled, x))
    torch.testing.assert_close(actual, seeded(lambda: run(model, x)))


def every_hazard(call):
    """A model with calls that could be dropped, merged, folded, reordered and recomputed."""

    def model(x):
        call(x)
        first, second = call(x), call(x)
        constant = call(torch.ones_like(x))
        recomputed = checkpoint(lambda x: (call(x), call(x.cos()).sin())[1], x)
        return second * 2 + recomputed * constant + first

    return model


@pytest.mark.parametrize("draw", DRAWS)
def test_every_kind_of_draw_is_noticed_despite_a_registered_fake(draw):
    op = noisy_op(DRAWS[draw])
    check_compiled(every_hazard(lambda x: op(x)[0]), leaf(32))


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("kind", ["op", "class"])
def test_inductor_keeps_every_call_in_order(kind, needs_gradient):
    op = packet(noisy_op()) if kind == "op" else define(noisy_class())
    call = (lambda x: op(x)[0]) if kind == "op" else lambda x: op(x)
    check_compiled(every_hazard(call), randn(32, requires_grad=needs_gradient), "inductor")


@pytest.mark.parametrize("kind", ["op", "class"])
def test_a_draw_that_only_running_the_code_reveals(kind):
    op = noisy_op(unreadably, fake=False) if kind == "op" else define(noisy_class(unreadably))
    call = (lambda x: op(x)[0]) if kind == "op" else lambda x: op(x)
    check_compiled(every_hazard(call), leaf(32), dynamic=True)


def test_a_draw_inside_another_op_or_a_launcher():
    inner = tff.op("test::inner_noise", by_seed, mutates_args=(), schema="(Tensor x) -> Tensor")
    for draw in (lambda x: torch.ops.test.inner_noise(x), inner, tff.launcher(by_seed)):
        op = noisy_op(draw)
        check_compiled(every_hazard(lambda x, op=op: op(x)[0]), leaf(32))


def test_a_launcher_compiles_as_its_own_code():
    function = tff.launcher(noisy_class())
    plain = tff.launcher(lambda x: x * torch.rand_like(x))
    # On CUDA, torch otherwise gives each recomputed draw a generator of its own.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        check_compiled(
            lambda x: checkpoint(lambda x: (function(x) + plain(x) - plain(x)).sin(), x), leaf(32)
        )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("draw", [DRAWS["python"], DRAWS["torch"], unreadably])
def test_a_backward_that_draws(draw, backend):
    op = define(affine)
    op.register_autograd(lambda ctx, grad: (affine(grad) * draw(grad), None, None))
    check_compiled(lambda x: op(x) + op(x), leaf(32), backend)


def test_a_backward_that_launches_nothing_does_not_freeze_its_draw():
    op = define(affine)
    op.register_autograd(lambda ctx, grad: (grad * random.random(), None, None))
    check_compiled(lambda x: op(x), leaf(32))


def test_a_number_that_setup_context_draws_is_refused():
    def setup_context(ctx, inputs, output):
        ctx.factor = random.random()

    op = define(affine)
    op.register_autograd(
        lambda ctx, grad: (grad * ctx.factor, None, None), setup_context=setup_context
    )
    with pytest.raises(RuntimeError, match=r"ctx\.factor.*keep it in a tensor"):
        torch.compile(lambda x: op(x), fullgraph=True, backend="aot_eager")(leaf(4))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_op_that_writes_its_noise(backend):
    @define(mutates_args=["x"])
    def add_noise(x: Tensor) -> None:
        x.add_(by_seed(x))

    def noised(x):
        add_noise(noise := torch.zeros_like(x))
        return x * noise

    def in_place(x):
        add_noise(x[8:])
        return x, every_hazard(noised)(x)

    check_compiled(every_hazard(noised), leaf(32), backend)
    check_compiled(in_place, randn(32), backend)


def test_an_op_whose_written_argument_is_left_out():
    @define(mutates_args=["mask"])
    def noise(x: Tensor, mask: Tensor | None) -> Tensor:
        return torch.rand_like(x)

    check_compiled(every_hazard(lambda x: x * noise(x.detach(), None)), leaf(32))


def test_an_op_with_no_tensor_argument():
    @define
    def noise(count: int, device: torch.device) -> Tensor:
        return torch.rand(count, device=device)

    check_compiled(every_hazard(lambda x: x * noise(32, x.device)), leaf(32))


def test_autocast_inference_mode_and_selective_checkpointing():
    op = noisy_op()
    recompute_all = functools.partial(checkpointing.create_selective_checkpoint_contexts, [])
    model = every_hazard(lambda x: op(x)[0])
    with torch.autocast(DEVICE, torch.bfloat16):
        check_compiled(model, leaf(32))
    with torch.inference_mode():
        check_compiled(model, randn(32))
    check_compiled(
        lambda x: checkpoint(lambda x: op(x)[0].sin(), x, context_fn=recompute_all), leaf(32)
    )


@pytest.mark.parametrize("budget", [0.0, 0.1])
def test_a_small_memory_budget_recomputes_no_draw(budget):
    op = noisy_op()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_compiled(lambda x: op(op(x)[0].sin())[0].sin(), leaf(32))


@pytest.mark.parametrize("construct", ["cond", "region"])
def test_a_subgraph_that_cannot_keep_the_order_is_refused(construct):
    op = noisy_op()

    def difference(x):
        return op(x)[0] - op(x)[0]

    region = torch.compiler.nested_compile_region(difference)
    models = {
        "cond": lambda x: torch.cond(x.sum() > 0, difference, lambda x: x + 1, (x,)),
        "region": lambda x: region(region(x)),  # torch inlines one that is used once
    }
    with pytest.raises(RuntimeError, match="draw the seed outside the op"):
        torch.compile(models[construct], fullgraph=True, backend="aot_eager")(leaf(4))


def test_a_seed_that_ctx_keeps_as_a_number_is_refused():
    @define
    class KeepsSeed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.seed = torch.randint(2**30, ()).item()
            return x * seeded_noise(x, ctx.seed)

        @staticmethod
        def backward(ctx, grad):
            return grad * seeded_noise(grad, ctx.seed)

    with pytest.raises(RuntimeError, match="KeepsSeed.*random seed.*Keep it in a tensor"):
        torch.compile(lambda x: KeepsSeed(x), fullgraph=True, backend="aot_eager")(leaf(4))


def test_an_exported_program_keeps_every_call():
    op, x = noisy_op(), randn(32)

    class Model(torch.nn.Module):
        def forward(self, x):
            op(x)
            return op(x)[0] - op(x)[0]

    exported = torch.export.export(Model(), (x,)).run_decompositions().module()
    exported(x)
    assert_identical(seeded(lambda: exported(x)), seeded(lambda: Model()(x)))


def test_a_draw_that_nothing_revealed_raises_once_and_is_then_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    op, x = noisy_op(unreadably), randn(32)

    def model(x):
        return op(x)[0] - op(x)[0]

    with pytest.raises(RuntimeError, match=r"noisy.*tags=\[torch.Tag.nondeterministic_seeded\]"):
        torch.compile(model, fullgraph=True)(x)
    check_compiled(model, x, "inductor")


@pytest.mark.parametrize("remedy", ["tag", "eager call"])
def test_the_remedies_for_such_a_draw(remedy):
    op = noisy_op(unreadably, tags=[torch.Tag.nondeterministic_seeded] * (remedy == "tag"))
    if remedy == "eager call":
        op(randn(32))
    check_compiled(every_hazard(lambda x: op(x)[0]), leaf(32))


def calls_in_compiled_training_step(op):
    x, y = leaf(32), randn(32)
    compiled = torch.compile(
        lambda x, y: (op(y, 3), x * op(y, 5) + op(y, 5))[1],
        fullgraph=True,
        backend="aot_eager",
    )
    compiled(x, y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x, y)
    return sum(event.name == op._qualname for event in profile.events())


def test_a_pure_op_is_still_merged_and_dropped_even_after_a_random_namesake():
    def random_namesake(x: Tensor, seed: int) -> Tensor:
        return by_seed(x)

    def pure(x: Tensor, seed: int) -> Tensor:
        return x + seed

    (torchs := torch.library.custom_op("test::pure", pure, mutates_args=())).register_fake(pure)
    fewest = calls_in_compiled_training_step(torchs)
    assert fewest < 3
    for fn, calls in ((random_namesake, 3), (seeded_noise, fewest)):
        op = tff.op("test::sometimes_random", fn, mutates_args=())
        op.register_fake(lambda x, seed: torch.randn_like(x))
        assert calls_in_compiled_training_step(op) == calls


def test_no_built_in_op_is_taken_for_random():
    built_in = [op for op in defined_ops if op._namespace == "tff"]
    assert len(built_in) > 5
    for op in built_in:
        backward = op._gradient and op._gradient.formula.backward
        assert not mentions_random_numbers(Reachable(op._host_function, backward)), op


def test_inductor_makes_no_cuda_graph_of_a_random_op(monkeypatch):
    reasons, codegen = [], GraphLowering.codegen

    def note_reason(graph):
        reasons.append(graph.disable_cudagraphs_reason)
        return codegen(graph)

    monkeypatch.setattr(GraphLowering, "codegen", note_reason)
    options = {"fullgraph": True, "options": {"fx_graph_cache": False}}
    for op in (noisy_op(), define(affine)):
        torch.compile(lambda x, op=op: op(x), **options)(randn(32))
    assert "draws random numbers" in reasons[0] and reasons[1] is None


@pytest.mark.gpu
def test_reduce_overhead_does_not_replay_a_seed():
    op, x = noisy_op(), randn(32)
    compiled = torch.compile(lambda x: op(x)[0] + 1, fullgraph=True, mode="reduce-overhead")
    assert len({compiled(x).sum().item() for _ in range(6)}) == 6

"""A layer that runs as one plan notices each change to its modules, and loses no side effect."""

import contextlib
import functools
import types

import pytest
import torch
import transformers
from torch.autograd.forward_ad import dual_level
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import torch_triton_ffi as tff
from torch_triton_ffi.patching.layers import budget

from helpers import DEVICE
from tiny_models import (
    as_plans,
    assert_close,
    batch,
    gradients_of,
    layer_stats,
    step,
    stock_and_patched,
    tiny,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@contextlib.contextmanager
def assigned(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, old)


@contextlib.contextmanager
def own_forward(module):
    module.forward = lambda x: -torch.nn.Linear.forward(module, x)
    yield
    del module.forward


def negate(module, args, out):
    return -out


def parameter(*shape):
    return torch.nn.Parameter(
        torch.arange(torch.Size(shape).numel(), device=DEVICE).sin().view(shape)
    )


# Each takes a layer, and gives a context manager that changes it. The number is how many of the two
# layers then run as plans.
CHANGES = {
    "a weight": (lambda layer: assigned(layer.mlp.up_proj, "weight", parameter(96, 64)), 2),
    "a bias": (lambda layer: assigned(layer.mlp.down_proj, "bias", parameter(64)), 2),
    "a number": (lambda layer: assigned(layer.input_layernorm, "variance_epsilon", 0.5), 2),
    "a module": (lambda layer: assigned(layer.mlp, "act_fn", torch.nn.Tanh()), 2),
    "a hook on the layer": (lambda layer: layer.register_forward_hook(negate), 2),
    "a hook inside": (lambda layer: layer.mlp.down_proj.register_forward_hook(negate), 1),
    "a pre-hook inside": (lambda layer: layer.mlp.register_forward_pre_hook(lambda _, x: -x[0]), 1),
    "a user's class": (lambda layer: assigned(layer.mlp.up_proj, "__class__", Doubled), 1),
    "a forward of its own": (lambda layer: own_forward(layer.self_attn.o_proj), 1),
    "a global hook": (
        lambda layer: torch.nn.modules.module.register_module_forward_hook(
            lambda module, args, out: -out if module is layer.mlp else out
        ),
        0,
    ),
}


@torch.no_grad()
def test_each_change_after_warm_up_is_seen_and_so_is_its_end():
    """The changes share one model, because each new model is traced again."""
    (stock, patched), ids = stock_and_patched(use_cache=False), batch()["input_ids"]
    patched(ids)
    unchanged = stock(ids).logits
    for name, (change, planned) in CHANGES.items():
        with change(stock.model.layers[1]), change(patched.model.layers[1]):
            expected = stock(ids).logits
            assert not torch.allclose(expected, unchanged, atol=1e-3), name
            assert_close(patched(ids).logits, expected)
            with as_plans(planned):
                assert_close(patched(ids).logits, expected)
        with as_plans(2):
            assert_close(patched(ids).logits, unchanged)


def test_the_report_says_why_a_layer_has_no_plan():
    model = tiny()
    model.model.layers[0].mlp.register_forward_hook(negate)
    model.model.layers[1].mlp.up_proj.__class__ = Doubled
    changed = tff.patch(model).changed
    assert changed["model.layers.0"] == "op by op while its LlamaMLP has a hook"
    assert changed["model.layers.1"].startswith("op by op while its Doubled has code from outside")


def test_a_checkpoint_is_recomputed_by_the_route_of_its_forward():
    (stock, patched), inputs = stock_and_patched(use_cache=False), batch()
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(stock, inputs)[2]
    down = patched.model.layers[0].mlp.down_proj
    changes = (
        contextlib.nullcontext,
        functools.partial(down.register_forward_hook, lambda *_: None),
        functools.partial(torch.nn.modules.module.register_module_forward_hook, lambda *_: None),
        functools.partial(FlopCounterMode, display=False),
        dual_level,
        tff.disabled,
    )
    for change in changes:
        for in_forward, in_backward in ((change, changes[0]), (changes[0], change)):
            with in_forward():
                loss = patched(**inputs).loss
            with in_backward():
                loss.backward()
            assert_close(gradients_of(patched), expected)
    with as_plans(4):
        step(patched, inputs)


def as_transformers_own(function):
    return types.FunctionType(function.__code__, vars(modeling_llama))


def counts_and_keeps_its_input(self, x):
    self.calls, self.last_input = self.calls + 1, x
    return x * self.calls


@torch.no_grad()
def test_a_forward_that_assigns_to_its_module_loses_no_assignment(monkeypatch):
    forward = as_transformers_own(counts_and_keeps_its_input)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    (stock, patched), ids = stock_and_patched(use_cache=False), batch()["input_ids"]
    mlps = [model.model.layers[1].mlp for model in (patched, stock)]
    for layer in (*stock.model.layers, *patched.model.layers):
        layer.mlp.calls = 0
    for _ in range(4):
        assert_close(patched(ids).logits, stock(ids).logits)
        assert_close(*((mlp.calls, mlp.last_input) for mlp in mlps))
    assert "its forward assigns to one of its modules" in str(tff.stats())


def reads_the_data(self, x):
    return x * x.max().item()


@torch.no_grad()
def test_a_layer_that_cannot_be_planned_goes_op_by_op_and_stats_says_why(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", as_transformers_own(reads_the_data))
    (stock, patched), ids = stock_and_patched(use_cache=False), batch()["input_ids"]
    patched(ids)
    with as_plans(0):
        assert_close(patched(ids).logits, stock(ids).logits)
    assert "LlamaDecoderLayer, no cache runs as Python: it reads a tensor's data" in str(
        tff.stats()
    )


def negated(function):
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, torch.neg, function(*args, **kwargs))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (transformers.DynamicCache, "update"),
        (transformers.DynamicLayer, "update"),
        (modeling_llama.LlamaDecoderLayer, "forward"),
        (torch.nn.functional, "scaled_dot_product_attention"),
    ],
)
@torch.no_grad()
def test_a_function_that_is_replaced_for_a_while(monkeypatch, owner, name):
    (stock, patched), ids = stock_and_patched(), batch()["input_ids"]
    unchanged = stock(ids).logits
    for _ in range(2):  # before the first plan, and after it
        with monkeypatch.context() as temporarily:
            temporarily.setattr(owner, name, negated(getattr(owner, name)))
            assert not torch.allclose(stock(ids).logits, unchanged, atol=1e-3)
            assert_close(patched(ids).logits, stock(ids).logits)
        patched(ids)
        with as_plans(2):
            assert_close(patched(ids).logits, unchanged)


@pytest.mark.parametrize("is_warm", [False, True])
@torch.no_grad()
def test_a_users_function_gets_the_real_module_on_every_call(monkeypatch, is_warm):
    _, patched = stock_and_patched(attn_implementation="eager", use_cache=False)
    ids, seen, attend = batch()["input_ids"], [], modeling_llama.eager_attention_forward
    if is_warm:
        patched(ids)

    def noting(module, *args, **kwargs):
        seen.append(module)
        return attend(module, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", noting)
    for _ in range(3):
        patched(ids)
    assert seen == [layer.self_attn for layer in patched.model.layers] * 3
    assert "it calls noting, which is from outside torch" in str(tff.stats())


def writes_and_then_rotates(self, hidden_states, **kwargs):
    return rotate_half(hidden_states.mul_(2))  # noqa: F821


@torch.no_grad()
def test_a_layer_is_not_started_again_after_it_has_written_its_argument(monkeypatch):
    forward = as_transformers_own(writes_and_then_rotates)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    _, patched = stock_and_patched(use_cache=False)
    patched.model.norm(torch.ones(64, device=DEVICE))  # The first op loads the native libraries.
    with pytest.raises(tff.Error, match="written one of its arguments in place. Call tff.unpatch"):
        patched(batch()["input_ids"])


def test_a_layer_that_changes_on_every_step_stops_being_traced(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_TRACES", 2)
    (stock, patched), inputs = stock_and_patched(use_cache=False), batch()
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    for epsilon in (0.1, 0.2, 0.3, 0.4):
        for layer in (*stock.model.layers, *patched.model.layers):
            layer.input_layernorm.variance_epsilon = epsilon
        assert_close(step(patched, inputs), step(stock, inputs))
    assert layer_stats(forward_only=True)["traces"] == 2


@torch.no_grad()
def test_a_tensor_that_a_hook_leaves_on_the_layer_may_have_any_size():
    (_, patched), ids = stock_and_patched(use_cache=False), batch()["input_ids"]
    for layer in patched.model.layers:
        layer.register_forward_hook(lambda layer, _, out: setattr(layer, "features", out))
    for length in (9, 7, 5):
        patched(ids[:, :length])
    with as_plans(2 * 2):
        patched(ids[:, :6])
        patched(ids[:, :3])

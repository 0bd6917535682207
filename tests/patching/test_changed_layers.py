"""A layer that runs as one plan notices each change to its modules, and loses no side effect."""

import contextlib
import functools
import types

import pytest
import torch
from torch.autograd.forward_ad import dual_level
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import torch_triton_ffi as tff

from helpers import DEVICE
from tiny_models import as_plans, assert_close, batch, gradients_of, step, stock_and_patched, tiny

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

"""A patched model trains as stock does, whatever surrounds its forward and backward."""

import contextlib
import functools

import pytest
import torch
from torch.autograd.forward_ad import dual_level
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_ffi as tff
from torch_triton_ffi.ops.gated_linear import gated_linear
from torch_triton_ffi.ops.rms_norm import model_rms_norm
from torch_triton_ffi.patching import causal_lm

from helpers import DEVICE, assert_identical, gradients, natively, randn
from op_cases import fp16_accumulation
from tiny_models import assert_close, batch, gradients_of, step, stock_and_patched, tiny

pytestmark = pytest.mark.usefixtures("quick_compiles", "op_by_op")


@pytest.fixture(autouse=True)
def _every_batch_is_large(monkeypatch):
    monkeypatch.setattr(causal_lm, "_is_worth_deferring", lambda *sizes: True)


@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)], ids=repr)
def test_a_step_with_no_label_gives_gradients_of_zero(count, defers):
    stock, patched = stock_and_patched()
    tff.patch(patched, defer_logits=defers)
    inputs = batch() | {"num_items_in_batch": count}
    inputs["labels"].fill_(-100)
    step(patched, inputs)
    with natively(tff.linear_cross_entropy if defers else tff.cross_entropy):
        loss, _, found = step(patched, inputs)
    expected_loss, _, expected = step(stock, inputs)
    assert_identical((loss, found), (expected_loss, expected))
    assert not any(gradient.any() for gradient in found.values())


def hook_on(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


@contextlib.contextmanager
def forward_replaced(model):
    down = model.model.layers[0].mlp.down_proj
    down.forward = functools.partial(torch.nn.Linear.forward, down)
    yield
    del down.forward


@contextlib.contextmanager
def evaluating(model):
    model.eval()
    yield
    model.train()


# Each gives a context manager inside which a patched module takes another route.
CHANGES = {
    "a hook on down_proj": hook_on("model.layers.0.mlp.down_proj"),
    "a hook on act_fn": hook_on("model.layers.1.mlp.act_fn"),
    "a hook on lm_head": hook_on("lm_head"),
    "a forward of its own": forward_replaced,
    "global hooks and a mode": lambda model: FlopCounterMode(display=False),
    "forward mode": lambda model: dual_level(),
    "eval": evaluating,
}


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_is_recomputed_by_the_routes_of_its_forward(change, during):
    stock, patched = stock_and_patched(use_cache=False)
    inputs = batch()

    def changed_in(phase):
        return CHANGES[change](patched) if phase == during else contextlib.nullcontext()

    with changed_in("forward"):
        loss = checkpoint(lambda: patched(**inputs).loss, use_reentrant=False)
    expected = step(stock, inputs)[2]
    with changed_in("backward"):
        loss.backward()
    assert_close(gradients_of(patched), expected)


def test_each_checkpointed_layer_and_each_graph_keeps_its_own_routes():
    stock, patched = stock_and_patched()
    inputs, results = batch(), []
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with CHANGES["a hook on down_proj"](model):
            hooked = model(**inputs).loss
        total = hooked + model(**inputs).loss
        total.backward(retain_graph=True)
        total.backward()
        results.append(gradients_of(model))
    assert_close(*results)


def test_one_checkpoint_may_call_a_module_by_both_routes():
    mlp, x = tff.nn.GatedMLP(64, 96, device=DEVICE), randn(2, 9, 64, requires_grad=True)

    def twice(x):
        with mlp.down_proj.register_forward_hook(lambda *_: None):
            x = mlp(x)
        return mlp(x)

    expected = gradients(twice, x)
    with natively(tff.swiglu, gated_linear):
        assert_identical(
            gradients(lambda x: checkpoint(twice, x, use_reentrant=False), x), expected
        )


@pytest.mark.parametrize("family", ["Llama", "Gemma"])
def test_embeddings_that_were_made_in_inference_mode(family):
    stock, patched = stock_and_patched(family)
    with torch.inference_mode():
        embeddings = randn(2, 9, 64)
    inputs = {"inputs_embeds": embeddings, "labels": batch()["labels"]}
    step(patched, inputs)
    with natively(model_rms_norm):
        assert_close(step(patched, inputs), step(stock, inputs))


def test_a_frozen_weight_that_was_made_in_inference_mode():
    """Gemma's norm saves `1 + weight`."""
    norm, x = tiny("Gemma").model.norm, randn(9, 64, requires_grad=True)
    with torch.inference_mode():
        norm.weight = torch.nn.Parameter(norm.weight.clone(), requires_grad=False)
    expected = gradients(norm, x)
    assert tff.patch(norm).changed
    assert_close(gradients(norm, x), expected)


def test_the_flops_are_those_of_stock():
    inputs, counts = batch(), []
    for model in stock_and_patched(attn_implementation="eager"):
        with FlopCounterMode(display=False) as counter:
            model(**inputs).loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.gpu
@pytest.mark.parametrize("autocasts", [False, True])
def test_fp16_accumulation_after_a_step_without_it(autocasts):
    stock, patched = (model if autocasts else model.half() for model in stock_and_patched())
    inputs = batch()

    def head_gradient(model):
        with torch.autocast(DEVICE, torch.float16, enabled=autocasts):
            loss = model(**inputs).loss
        loss.backward()
        return gradients_of(model)["lm_head.weight"].float()

    head_gradient(patched)
    with fp16_accumulation():
        ours, theirs = head_gradient(patched), head_gradient(stock)
    assert (ours - theirs).norm() < 0.05 * theirs.norm()

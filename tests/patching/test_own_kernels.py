"""Small layers use our kernels for their matmuls and their cache, and large ones use torch's."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_ffi as tff
from torch_triton_ffi.ops import small_linear
from torch_triton_ffi.ops.gated_linear import gated_linear

from helpers import DEVICE, leaf
from tiny_models import (
    as_plans,
    assert_close,
    batch,
    generate,
    layer_stats,
    step,
    stock_and_patched,
    tiny,
)

pytestmark = pytest.mark.usefixtures("quick_compiles", "small_products", "small_linears_in_float32")
MATMULS = {"aten::linear", "aten::mm", "aten::addmm", "aten::matmul"}


def torch_calls_in_layers(model, call):
    """The names of the ops of torch that `call` runs during the first layer's forward."""
    layer, ranges = model.model.layers[0], []

    def enter(*_):
        ranges.append(torch.profiler.record_function("layer").__enter__())

    def leave(*_):
        ranges.pop().__exit__(None, None, None)

    def names_under(event):
        return {event.name}.union(*map(names_under, event.cpu_children))

    hooks = layer.register_forward_pre_hook(enter), layer.register_forward_hook(leave)
    with hooks[0], hooks[1], torch.profiler.profile() as profile:
        call()
    return set().union(*(names_under(event) for event in profile.events() if event.name == "layer"))


@pytest.mark.parametrize("family, settings", [("Qwen2", {}), ("Mistral", {"sliding_window": 11})])
def test_generation_calls_no_matmul_and_no_cat_of_torchs(family, settings):
    (stock, patched), ids = stock_and_patched(family, **settings), batch()["input_ids"]

    def run(model=patched):
        return generate(model, ids, max_new_tokens=6)

    assert {"aten::linear", "aten::cat"} <= torch_calls_in_layers(stock, lambda: run(stock))
    assert_close(run(), run(stock))
    with as_plans(2 * 6):
        assert_close(run(), run(stock))
    assert not MATMULS & torch_calls_in_layers(patched, run)
    cache = patched(ids).past_key_values
    with torch.no_grad():
        patched(ids[:, :1], past_key_values=cache)
        names = torch_calls_in_layers(patched, lambda: patched(ids[:, :1], past_key_values=cache))
    assert "aten::add" in names and "aten::cat" not in names


def test_a_step_uses_them_up_to_one_number_of_tokens(monkeypatch):
    monkeypatch.setattr(small_linear, "_MOST_ROWS", 18)
    stock, patched = stock_and_patched("Qwen2", use_cache=False)
    for tokens in (9, 10):
        ids = torch.randint(3, 100, (2, tokens), device=DEVICE)
        inputs = {"input_ids": ids, "labels": ids}
        for _ in range(2):
            assert_close(step(patched, inputs), step(stock, inputs))
        with as_plans(2):
            assert_close(step(patched, inputs), step(stock, inputs))
        names = torch_calls_in_layers(patched, functools.partial(patched, ids))
        assert bool(MATMULS & names) == (tokens == 10)


def test_a_warm_step_can_be_frozen_although_that_runs_op_by_op():
    (stock, patched), inputs = stock_and_patched(use_cache=False), batch()
    step(patched, inputs)
    # The fused op that a large layer uses has a plan too, but not one for this model.
    gated_linear(*(leaf(2, 2, dtype=torch.float64) for _ in range(3)), False)
    with tff.frozen(), as_plans(0):
        assert_close(step(patched, inputs), step(stock, inputs))


def test_in_bfloat16_adapters_of_float32_keep_torchs_matmuls(monkeypatch):
    import peft

    monkeypatch.setattr(small_linear, "_DTYPES", (torch.bfloat16,))
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(tiny(use_cache=False).bfloat16(), config)
    patched, inputs = copy.deepcopy(stock), batch()
    tff.patch(patched)
    step(patched, inputs), step(patched, inputs)
    with as_plans(2):
        torch.testing.assert_close(step(patched, inputs), step(stock, inputs), atol=0.08, rtol=0.02)
    with torch.profiler.profile(record_shapes=True) as profile:
        patched.model.model(inputs["input_ids"])
    matmuls = [event for event in profile.events() if event.name == "aten::mm"]
    assert len(matmuls) == 2 * 2 and all(4 in event.input_shapes[1] for event in matmuls)


def test_gradients_flow_through_a_cache():
    stock, patched = stock_and_patched()
    ids = batch()["input_ids"]

    def gradient(model):
        cache = model(ids).past_key_values
        loss = model(ids[:, :2], past_key_values=cache).logits.square().mean()
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)

    for _ in range(3):
        assert_close(gradient(patched), gradient(stock))
    assert layer_stats(forward_only=True)["native_calls"] >= 2 * 2 * 2


def test_a_prompt_in_16_bits_uses_our_attention_unless_the_model_is_in_training():
    stock, patched = stock_and_patched(use_cache=False)
    ids = torch.randint(3, 100, (1, 40), device=DEVICE)
    stock.half().eval(), patched.half().eval()
    with torch.no_grad():
        patched(ids[:, :33])
        with as_plans(2):
            torch.testing.assert_close(patched(ids).logits, stock(ids).logits, atol=0.02, rtol=0)
        assert "attention" not in str(torch_calls_in_layers(patched, lambda: patched(ids)))
        without_gradients = patched.train()(ids).logits
    assert torch.equal(without_gradients, patched(ids).logits)


def test_the_flops_of_a_backward_are_stocks():
    def flops(model):
        loss = model(**batch()).loss
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    stock, patched = stock_and_patched(use_cache=False, attn_implementation="eager")
    assert flops(patched) == flops(stock) == flops(patched)
    assert tff.stats(small_linear.small_linear).traces > 0


def test_a_linear_module_with_no_weight_is_no_obstacle():
    (stock, patched), ids = stock_and_patched(use_cache=False), batch()["input_ids"]
    for layer in patched.model.layers:
        layer.spare = torch.nn.Linear(4, 4, device=DEVICE)
        layer.spare.weight = None
    patched(ids)
    with as_plans(2):
        assert_close(patched(ids).logits, stock(ids).logits)


@pytest.mark.parametrize(
    "owner, name", [(F, "linear"), (torch.nn.Linear, "forward"), (torch, "cat")]
)
def test_a_function_that_is_replaced_after_warm_up_is_called(monkeypatch, owner, name):
    (stock, patched), ids = stock_and_patched(), batch()["input_ids"]
    before = generate(patched, ids)[1]
    with as_plans(2 * 4):
        generate(patched, ids)
    original = getattr(owner, name)

    def changed(*args, **kwargs):
        result = original(*args, **kwargs)
        # Only the cache concatenates along this dimension.
        return result if name == "cat" and kwargs.get("dim", args[-1]) != -2 else result * 1.5

    monkeypatch.setattr(owner, name, changed)
    after = generate(patched, ids)[1]
    assert_close(after, generate(stock, ids)[1])
    assert not torch.allclose(after[1], before[1])


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [None, True])
def test_a_real_shape_in_bfloat16_is_as_close_to_float32_as_stock_is(graphs):
    shape = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "initializer_range": 0.02}
    stock = tiny(**shape).bfloat16()
    exact, patched = copy.deepcopy(stock).float(), copy.deepcopy(stock)
    tff.patch(patched, graphs=graphs)

    def results(model, ids):
        gradients = step(model.train(), {"input_ids": ids, "labels": ids, "use_cache": False})[2]
        with torch.no_grad():
            prompt = model.eval()(ids[:1, :-1])
            token = model(ids[:1, -1:], past_key_values=prompt.past_key_values)
        return gradients | {"prompt": prompt.logits, "token": token.logits}

    for tokens in [77, 256] + [200] * 10:
        ids, before = torch.randint(3, 100, (4, tokens), device=DEVICE), layer_stats()
        ours, theirs, expected = (results(model, ids) for model in (patched, stock, exact))
        for name, value in expected.items():
            assert (ours[name] - value).norm() <= 1.5 * (theirs[name] - value).norm(), name
    assert (layer_stats() - before)["graph_calls"] == 2 * 4  # both passes, a prompt, a token
    assert tff.stats(small_linear.small_linear).traces > 0

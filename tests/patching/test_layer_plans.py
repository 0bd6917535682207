"""A patched model runs each layer as one plan, and still gives stock's results."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_triton_ffi as tff
from torch_triton_ffi.ops.short_attention import short_attention

from helpers import DEVICE
from tiny_models import (
    VOCABULARY,
    as_plans,
    assert_close,
    batch,
    generate,
    gradients_of,
    layer_stats,
    step,
    stock_and_patched,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def check_steps(stock, patched, planned, **options):
    """The forward is traced in the first step, and the backward by the second."""
    for _ in range(2):
        inputs = batch() | {"use_cache": False} | options
        assert_close(step(patched, inputs), step(stock, inputs))
    with as_plans(planned):
        assert_close(step(patched, inputs), step(stock, inputs))


def check_generation(stock, patched, planned, ids, **options):
    expected = generate(stock, ids, **options)
    assert_close(generate(patched, ids, **options), expected)
    with as_plans(planned):
        assert_close(generate(patched, ids, **options), expected)


def test_one_trace_serves_every_layer_and_length_and_survives_train_and_eval():
    stock, patched = stock_and_patched(num_hidden_layers=3)
    ids = torch.randint(3, VOCABULARY, (1, 12), device=DEVICE)
    check_steps(stock, patched, 3, use_cache=True)
    check_generation(stock, patched, 3 * 4, ids[:, :7])
    assert layer_stats(forward_only=True)["traces"] == 3  # a step, a prompt and a token
    with as_plans(3 * 40 + 3):
        assert_close(
            generate(patched, ids, max_new_tokens=40), generate(stock, ids, max_new_tokens=40)
        )
        step(patched.train(), batch())


def test_a_plan_fuses_the_residual_add_and_uses_our_attention():
    _, patched = stock_and_patched()
    generate(patched, batch()["input_ids"])
    assert tff.stats(tff.add_rms_norm).traces == tff.stats(short_attention).traces == 2


def test_padding_beams_and_a_sliding_window():
    stock, patched = stock_and_patched("Mistral", sliding_window=11)
    ids = batch()["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    check_generation(stock, patched, 2 * 6, ids, attention_mask=mask, num_beams=2, max_new_tokens=6)


def test_the_cache_is_as_stock_leaves_it_whoever_made_it():
    stock, patched = stock_and_patched("Mistral", sliding_window=11)
    ids = batch()["input_ids"]

    def caches_of(model):
        caches = transformers.DynamicCache(config=model.config), transformers.DynamicCache()
        for cache in caches:
            for tokens in (ids, ids[:, :3], ids[:, :3]):
                with torch.no_grad():
                    model(tokens, past_key_values=cache)
        return [(e.keys, e.values, e.get_seq_length()) for cache in caches for e in cache.layers]

    assert_close(caches_of(patched), caches_of(stock))
    with as_plans(2 * 5):  # A cache with no config has no entries on its first call.
        assert_close(caches_of(patched), caches_of(stock))


def test_a_static_cache_goes_op_by_op():
    stock, patched = stock_and_patched()
    options = {"cache_implementation": "static", "disable_compile": True}
    check_generation(stock, patched, 0, batch()["input_ids"], **options)


def test_the_users_choice_of_attention_is_respected():
    stock, patched = stock_and_patched()
    ids = batch()["input_ids"]
    generate(patched, ids)

    def profiled_ops():
        generate(patched, ids)
        with torch.profiler.profile() as profile, as_plans(2 * 4):
            assert_close(generate(patched, ids), expected)
        return " ".join(event.name for event in profile.events())

    expected = generate(stock, ids)
    assert "scaled_dot_product" not in profiled_ops()
    with sdpa_kernel(SDPBackend.MATH):
        assert "softmax" in profiled_ops()
    patched.set_attn_implementation("eager")
    assert "softmax" in profiled_ops()


def test_outputs_of_every_layer():
    stock, patched = stock_and_patched(attn_implementation="eager")
    ids = batch()["input_ids"]

    @torch.no_grad()
    def outputs(model, name):
        return model(ids, use_cache=False, **{f"output_{name}": True})[name]

    outputs(patched, "hidden_states")
    for name, planned in (("hidden_states", 2), ("attentions", 0), ("hidden_states", 2)):
        with as_plans(planned):
            assert_close(outputs(patched, name), outputs(stock, name))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, patched = stock_and_patched()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_steps(stock, patched, 4)


def test_a_gradient_penalty_on_one_weight():
    stock, patched = stock_and_patched(attn_implementation="eager", use_cache=False)
    ids = batch()["input_ids"]

    def gradients(model):
        loss, weight = model(ids).logits.square().mean(), model.model.layers[0].mlp.up_proj.weight
        torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum().backward()
        return gradients_of(model)

    for _ in range(2):
        assert_close(gradients(patched), gradients(stock))
    assert layer_stats(forward_only=True)["native_calls"] >= 2


def test_autocast():
    stock, patched = stock_and_patched("Qwen3")
    inputs = batch() | {"use_cache": False}

    def mixed_step(model):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(**inputs)
        output.loss.backward()
        return output.loss, output.logits, model.model.layers[0].mlp.up_proj.weight.grad

    first, _ = mixed_step(patched), mixed_step(patched)
    with as_plans(2):
        warm = mixed_step(patched)
    assert_close(warm, first)
    torch.testing.assert_close(warm, mixed_step(stock), atol=0.08, rtol=0.02)


def test_lora_that_is_added_after_warm_up_and_then_changed():
    import peft

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    @torch.no_grad()
    def check(planned):
        patched(ids, use_cache=False)
        with as_plans(planned):
            assert_close(*(model(ids, use_cache=False).logits for model in (patched, stock)))

    (stock, patched), ids = stock_and_patched(), batch()["input_ids"]
    check(2)
    stock, patched = with_lora(stock), with_lora(patched)
    check_steps(stock, patched, 2)
    first, second = (layer._tff_state.plans for layer in patched.model.model.layers)
    assert first is second
    check(2)
    for model in (stock, patched):
        model.model.model.layers[1].mlp.down_proj.scaling["default"] = 7.0
    check(2)
    with stock.disable_adapter(), patched.disable_adapter():
        check(2)
    for model in (stock, patched):
        model.merge_adapter()
    check(2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_warm_model_has_its_own_weights_and_options(duplicate):
    (stock, patched), ids = stock_and_patched(use_cache=False), batch()["input_ids"]
    tff.patch(patched, graphs=False)
    with torch.no_grad():
        patched(ids)
        twin = duplicate(patched)
        for parameter in patched.parameters():
            parameter.zero_()
        twin(ids)
        with as_plans(2):
            assert_close(twin(ids).logits, stock(ids).logits)
    assert twin.model.layers[0]._tff_graphs is False


def test_a_warm_model_and_a_replaced_weight_are_freed_without_the_collector():
    _, patched = stock_and_patched()
    for _ in range(2):
        generate(patched, batch()["input_ids"])
    projections = [layer.mlp.up_proj for layer in patched.model.layers]
    replaced, kept = (weakref.ref(projection.weight) for projection in projections)
    gc.collect()
    gc.disable()
    try:
        projections[0].weight = torch.nn.Parameter(projections[0].weight.clone())
        assert replaced() is None
        del patched, projections
        assert kept() is None
    finally:
        gc.enable()


def test_frozen_uses_the_plans_that_exist_and_traces_none():
    (stock, patched), inputs = stock_and_patched(), batch() | {"use_cache": False}
    step(patched, inputs)
    with tff.frozen(), as_plans(0):
        assert_close(step(patched, inputs), step(stock, inputs))
    generate(patched, inputs["input_ids"])
    with tff.frozen(), as_plans(2 * 4):
        generate(patched, inputs["input_ids"])


@pytest.mark.parametrize("graphs", [None, True, False])
@pytest.mark.usefixtures("driver")
def test_graphs_is_passed_on(graphs):
    (stock, patched), ids = stock_and_patched(), batch()["input_ids"][:1]
    tff.patch(patched, graphs=graphs)
    check_generation(stock, patched, 2 * 12, ids, max_new_tokens=12)
    assert (layer_stats()["graph_calls"] > 0) == (graphs is not False)
    [launcher, *_] = patched.model.layers[0]._tff_state.plans._launchers.values()
    assert launcher._handler.options.graphs is graphs


@pytest.mark.usefixtures("driver")
def test_training_with_captured_layers_follows_stock_as_the_weights_change():
    stock, patched = stock_and_patched(use_cache=False)
    tff.patch(patched, graphs=True)
    # The stand-in driver cannot run the assertion in our loss's kernel.
    for model in (stock, patched):
        model.loss_function = lambda logits, **_: logits.square().mean()
    for _ in range(10):
        inputs, graph_calls = batch(), layer_stats()["graph_calls"]
        results = [step(model, inputs) for model in (patched, stock)]
        assert_close(*results)
        with torch.no_grad():
            for model in (patched, stock):
                for name, parameter in model.named_parameters():
                    parameter -= 0.01 * results[1][2][name]
    assert layer_stats()["graph_calls"] - graph_calls == 2 * 2  # forward and backward


def test_graphs_must_be_a_bool_or_none():
    model = torch.nn.LayerNorm(4)
    with pytest.raises(TypeError, match="tff.patch: expected 'graphs' to be True, False or None"):
        tff.patch(model, graphs="yes")
    assert type(model) is torch.nn.LayerNorm

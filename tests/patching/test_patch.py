"""What `tff.patch` changes, and its modules one by one. test_layer_plans.py has whole layers."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import torch_triton_ffi as tff
from torch_triton_ffi.ops.gated_linear import gated_linear
from torch_triton_ffi.ops.rms_norm import model_rms_norm
from torch_triton_ffi.ops.short_attention import short_attention

from helpers import DEVICE, assert_identical, natively, randn, run_script
from tiny_models import FAMILIES, assert_close, batch, generate, step, stock_and_patched, tiny

pytestmark = pytest.mark.usefixtures("quick_compiles", "op_by_op")

TRAINING_OPS = (model_rms_norm, tff.rope, gated_linear, tff.cross_entropy)


def check_step(patched, stock, inputs, ops=TRAINING_OPS):
    step(patched, inputs)
    with natively(*ops):
        actual = step(patched, inputs)
    assert_close(actual, step(stock, inputs))


def assert_uses_no_op(call):
    tff.reset()
    call()
    for op in (*TRAINING_OPS, tff.swiglu):
        assert tff.stats(op).native_calls == tff.stats(op).python_calls == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_training_and_generation(family):
    stock, patched = stock_and_patched(family)
    inputs = batch()
    check_step(patched, stock, inputs)

    prompt, gate = inputs["input_ids"][:1], tff.geglu if "Gemma" in family else tff.swiglu
    generate(patched, prompt)
    attention = [] if family == "Gemma2" else [short_attention]  # Gemma 2 caps its scores.
    with natively(model_rms_norm, tff.rope, gate, *attention):
        assert_close(generate(patched, prompt), generate(stock, prompt))


def test_the_report():
    model = tiny()
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    report = tff.patch(model)
    assert str(report) == inspect.cleandoc(
        """
        Patched: 11 modules
             1 LlamaForCausalLM: cross_entropy, linear_cross_entropy
             2 LlamaDecoderLayer: one plan
             2 LlamaAttention: rope, attention
             1 LlamaMLP: swiglu
             5 LlamaRMSNorm: rms_norm
        Left alone: 1 module
             1 LlamaMLP: no op has its activation, ReLU()
        """
    )
    assert report.changed["model.norm"] == "rms_norm"
    assert list(report.skipped) == ["model.layers.1.mlp"]
    assert tff.patch(model).changed == {}
    assert tff.unpatch(model).changed == report.changed
    assert str(tff.unpatch(model)) == "Restored: 0 modules"


def test_only_that_instance_changes_and_unpatch_restores_it():
    stock, patched = stock_and_patched()
    inputs = batch()
    assert_uses_no_op(lambda: step(stock, inputs))
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert str(patched) == str(stock)
    tff.unpatch(patched)
    assert list(map(type, patched.modules())) == list(map(type, stock.modules()))
    assert_uses_no_op(lambda: step(patched, inputs))


def test_parameters_and_hooks_are_kept():
    model, inputs, calls = tiny(), batch(), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    parameters, expected = dict(model.named_parameters()), step(model, inputs)
    expected_calls, calls[:] = calls[:], []
    tff.patch(model)
    assert_close(step(model, inputs), expected)
    assert calls == expected_calls
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())


def test_hooks_added_later_and_global_ones_are_called():
    _, model = stock_and_patched()
    mlp, seen = model.model.layers[0].mlp, []
    with mlp.down_proj.register_full_backward_hook(lambda module, *_: seen.append(module)):
        step(model, batch())
    assert seen == [mlp.down_proj]
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        step(model, batch())
    assert mlp.act_fn in seen


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    stock, patched = stock_and_patched()
    twin = duplicate(patched)
    with torch.no_grad():
        for parameter in patched.parameters():
            parameter.zero_()
    tff.unpatch(patched)
    check_step(twin, stock, batch())


def test_a_patched_model_is_freed_without_the_collector():
    model = torch.nn.Sequential(torch.nn.LayerNorm(4))
    tff.patch(model)
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip(("stock", "patched"), stock_and_patched(), strict=True):
        model.save_pretrained(tmp_path / name)
    stock, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("stock", "patched")
    )
    assert "model.safetensors" in stock
    assert patched == stock


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, patched = stock_and_patched()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_step(patched, stock, batch())


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora(patched_first):
    import peft

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, config)

    stock, patched = stock_and_patched()
    if not patched_first:
        tff.unpatch(patched)
    stock, patched = with_lora(stock), with_lora(patched)
    tff.patch(patched)
    check_step(patched, stock, batch(), (model_rms_norm, tff.rope, tff.swiglu, tff.cross_entropy))


def test_compile_has_our_ops_in_one_graph():
    stock, patched = stock_and_patched(num_hidden_layers=1, use_cache=False)
    inputs, graphs = batch(), []

    def backend(graph, examples):
        graphs.append({str(node.target).rpartition(".")[0] for node in graph.graph.nodes})
        return torch._dynamo.lookup_backend("inductor" if DEVICE == "cuda" else "aot_eager")(
            graph, examples
        )

    patched.compile(backend=backend, fullgraph=True)
    assert_close(step(patched, inputs), step(stock, inputs))
    [targets] = graphs
    assert {"tff._model_rms_norm", "tff.rope", "tff.swiglu", "tff.cross_entropy"} <= targets


def test_mixed_precision_keeps_every_modules_dtype():
    inputs, results = batch(), []
    for model in stock_and_patched("Qwen3"):
        dtypes = []
        for module in model.modules():
            if "RMSNorm" in type(module).__name__:
                module.register_forward_hook(lambda _, x, y, seen=dtypes: seen.append(y.dtype))
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(**inputs)
        output.loss.backward()
        results.append((dtypes, output.loss, output.logits, model.lm_head.weight.grad))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[1][1:], results[0][1:], atol=0.08, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        lambda labels: {"num_items_in_batch": 7},
        lambda labels: {
            "num_items_in_batch": labels.new_tensor(7),
            "shift_labels": labels.flatten(),
        },
        lambda labels: {"output_hidden_states": True, "attention_mask": labels > 0},
    ],
)
def test_the_losss_options(options):
    stock, patched = stock_and_patched()
    inputs = batch()
    check_step(patched, stock, inputs | options(inputs["labels"]))


def test_what_stock_refuses_is_refused():
    partial = {
        "rope_type": "linear",
        "factor": 2.0,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
    }
    inputs = batch()
    for model in stock_and_patched(rope_parameters=partial):
        with pytest.raises(RuntimeError, match="must match the size"):
            model(**inputs)
    for model in stock_and_patched():
        with pytest.raises(RuntimeError, match="Int"):
            model(**inputs | {"labels": inputs["labels"].int()})


def test_a_users_loss_function_is_used():
    _, model = stock_and_patched()
    model.loss_function = lambda logits, **_: logits.sum()
    output = model(**batch())
    assert_identical(output.loss, output.logits.sum())


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return tuple(2 * each for each in result) if isinstance(result, tuple) else 2 * result

    return wrapper


@pytest.mark.parametrize(
    "owner, attribute, module",
    [
        (modeling_llama.LlamaRMSNorm, "forward", "model.norm"),
        (modeling_llama.LlamaMLP, "forward", "model.layers.0.mlp"),
        (transformers.loss.loss_utils, "fixed_cross_entropy", ""),
    ],
)
def test_what_another_library_replaced_is_left_alone(monkeypatch, owner, attribute, module):
    monkeypatch.setattr(owner, attribute, doubled(getattr(owner, attribute)))
    model, inputs = tiny(), batch()
    expected = step(model, inputs)
    assert module in tff.patch(model).skipped
    assert_close(step(model, inputs), expected)


def test_a_rotation_that_another_library_replaced_is_left_alone(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", doubled(modeling_llama.rotate_half))
    model, inputs = tiny(), batch()
    expected = step(model, inputs)
    assert tff.patch(model).changed["model.layers.0.self_attn"] == "attention"
    assert_close(step(model, inputs), expected)


def test_a_forward_that_a_later_release_changed_is_left_alone(monkeypatch):
    other = transformers.models.cohere.modeling_cohere.CohereLayerNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", other)
    assert "no op computes its variant" in tff.patch(tiny()).skipped["model.norm"]


def test_an_sdpa_that_another_library_replaced_is_called(monkeypatch):
    (stock, patched), ids = stock_and_patched(), batch()["input_ids"]
    sdpa = doubled(torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    assert_close(generate(patched, ids), generate(stock, ids))


def test_patching_nothing_warns():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.warns(RuntimeWarning, match="tff.patch: .* in the Sequential, but found none"):
        assert tff.patch(model).changed == {}


@pytest.mark.parametrize("offloads", [False, True])
def test_a_model_that_was_loaded_with_a_device_map(tmp_path, offloads):
    import accelerate

    stock, ids = tiny(), batch()["input_ids"]
    stock.save_pretrained(tmp_path / "model")
    blocks = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(blocks, DEVICE) | {"model.layers.1": "disk" if offloads else DEVICE}
    model = type(stock).from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "offloaded"
    )
    if not offloads:  # One device needs no hooks, but several get these.
        accelerate.dispatch_model(model, device_map, force_hooks=True)
    assert "forward" in vars(model.model.layers[1].input_layernorm)
    assert tff.patch(model).skipped == {}
    generate(model, ids)
    before = tff.stats(model_rms_norm).native_calls
    assert_close(generate(model, ids), generate(stock, ids))
    assert tff.stats(model_rms_norm).native_calls - before == 5 * 4
    assert tff.unpatch(model).skipped == {}
    assert_uses_no_op(lambda: generate(model, ids))


def test_torchs_norms_in_any_model():
    class Shifted(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    norms = [torch.nn.LayerNorm(64), torch.nn.RMSNorm(64), Shifted(64), torch.nn.LayerNorm((9, 64))]
    model = torch.nn.Sequential(*norms, torch.nn.LayerNorm(64)).to(DEVICE)
    model[4].forward = torch.sin
    x = randn(2, 9, 64)
    expected = model(x)
    report = tff.patch(model)
    assert report.changed == {"0": "layer_norm", "1": "rms_norm"}
    assert list(report.skipped) == ["2", "3", "4"]
    model(x)
    with natively(tff.layer_norm, tff.rms_norm):
        assert_close(model(x), expected)


def test_forward_mode_still_works():
    ids, results = batch()["input_ids"], []
    for model in stock_and_patched(attn_implementation="eager"):
        embeddings = model.model.embed_tokens(ids).detach()
        logits = lambda x, model=model: model(inputs_embeds=x).logits  # noqa: E731
        results.append(torch.func.jvp(logits, (embeddings,), (embeddings.cos() / 100,)))
    assert_close(*results)


@pytest.mark.parametrize("function", [tff.patch, tff.unpatch])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match=f"tff.{function.__name__}.*'model'.*Module.*str"):
        function("llama")


def test_transformers_is_optional(tmp_path):
    source = """
        import sys
        sys.modules["transformers"] = None
        import torch, torch_triton_ffi as tff
        print(tff.patch(torch.nn.Sequential(torch.nn.RMSNorm(4), torch.nn.ReLU())))
    """
    assert "1 RMSNorm: rms_norm" in run_script(tmp_path, source).stdout

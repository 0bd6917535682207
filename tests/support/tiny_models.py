"""Randomly initialised transformers models, all of one shape so that they share their kernels."""

import collections
import contextlib
import copy
import gc

import torch
import transformers

import torch_triton_ffi as tff
from torch_triton_ffi.patching.layers import plans

from helpers import DEVICE

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
VOCABULARY = 160


def tiny(family="Llama", **settings):
    config_class = getattr(
        transformers, "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config"
    )
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "initializer_range": 0.1,
    }
    model = getattr(transformers, f"{family}ForCausalLM")(config_class(**shape | settings))
    with torch.no_grad():  # a norm's weight starts as a constant, which would hide its misuse
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) * 0.3
    return model.to(DEVICE)


def stock_and_patched(family="Llama", **settings):
    stock = tiny(family, **settings)
    patched = copy.deepcopy(stock)
    tff.patch(patched)
    return stock, patched


def batch():
    ids = torch.randint(3, VOCABULARY, (2, 9), device=DEVICE)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels}


def gradients_of(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return found


def step(model, inputs):
    """The loss, the logits and the gradients."""
    output = model(**inputs)
    output.loss.backward()
    return output.loss, output.logits, gradients_of(model)


def layer_stats(forward_only=False):
    """The sum of the counters of every patched layer's launchers."""
    total = collections.Counter()
    for shared in list(plans._plans.values()):
        for launcher in shared._launchers.values():
            for handler in launcher._handlers[: 1 if forward_only else 2]:
                total.update(handler.counts())
    return total


@contextlib.contextmanager
def as_plans(count):
    """Fails unless the block runs `count` layers as plans, and no layer's launcher as Python."""
    gc.collect()  # The launchers of a dead model would vanish from the counts.
    before, forwards_before = layer_stats(), layer_stats(forward_only=True)
    yield
    assert layer_stats()["python_calls"] == before["python_calls"], "a layer's launcher ran Python"
    assert layer_stats(forward_only=True)["native_calls"] - forwards_before["native_calls"] == count


def generate(model, ids, **options):
    """The tokens and each token's logits."""
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None} | options
    output = model.eval().generate(ids, output_logits=True, return_dict_in_generate=True, **options)
    return output.sequences, output.logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)

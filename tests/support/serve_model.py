"""Serves every call in some ranges from a model's bundle, and compares each with the stock model.

This is a program, because a bundle must work in a process that has never traced the model. Its
argument is a folder that `serve` has filled.
"""

import contextlib
import copy
import functools
import itertools
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import torch_triton_ffi as tff
from torch_triton_ffi.dispatcher.op_misses import OpMissHandler
from torch_triton_ffi.kernel.arguments import tensors_in

from helpers import CHECKOUT_PATH, DEVICE, HAS_GPU, natively, run_python
from tiny_models import VOCABULARY, generate, gradients_of


def serve(folder, stock, batches, lengths, *, backends=(), autocast=False):
    """Saves what has been precompiled, and serves it in a new process.

    Each of `backends` is a back end of torch.compile, and whether to train with it.
    """
    tff.save(folder / "model.tff")
    torch.save((stock, batches, lengths, backends, autocast), folder / "case.pt")
    run_python(__file__, folder, PYTHONPATH=CHECKOUT_PATH)


def inputs_of(batch, length, is_padded):
    ids = torch.randint(3, VOCABULARY, (batch, length), device=DEVICE)
    if not is_padded:
        return {"input_ids": ids}
    mask = torch.ones_like(ids)
    mask[-1, length - 1 :] = length == 1  # Padding on the right leaves each query a key.
    return {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}


def plain(model, inputs):
    with torch.no_grad():
        return model.eval()(**inputs, use_cache=False).logits


def in_two_parts(model, inputs):
    """The first token, or half of them, and then the rest on top of their cache."""
    cut, cache, logits = max(inputs["input_ids"].size(1) // 2, 1), None, []
    for part in (slice(cut), slice(cut, None))[: inputs["input_ids"].size(1)]:
        own = {name: value[:, part] for name, value in inputs.items()}
        if "attention_mask" in inputs:
            own["attention_mask"] = inputs["attention_mask"][:, : part.stop]
        with torch.inference_mode():
            output = model.eval()(**own, past_key_values=cache, use_cache=True)
        cache, logits = output.past_key_values, [*logits, output.logits]
    return logits


def trained(model, inputs, **options):
    """The loss is a sum if there is one token, which leaves no label to take the mean of."""
    if inputs["input_ids"].size(1) == 1 or "attention_mask" in inputs:
        options["num_items_in_batch"] = 7
    output = model.train()(**inputs, labels=inputs["input_ids"], **options)
    with torch.autocast(DEVICE, enabled=False):
        output.loss.backward()
    return output.loss, output.logits, list(gradients_of(model).values())


def generated(model, inputs, most):
    """Greedy tokens may differ in 16 bits, so both models are made to choose the same ones."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    options = {
        "max_new_tokens": min(most - ids.size(1), 3),
        "attention_mask": torch.ones_like(ids) if mask is None else mask.flip(1),
        "prefix_allowed_tokens_fn": lambda row, so_far: [3 + row + len(so_far)],
        "pad_token_id": 0,
    }
    return generate(model, ids, **options)


class Comparison:
    def __init__(self, stock, autocast):
        self.stock, self.patched = stock, copy.deepcopy(stock)
        tff.patch(self.patched)
        self.is_exact = stock.dtype == torch.float32 and not autocast

    def check(self, call, *args, model=None, ops, **options):
        expected = call(self.stock, *args, **options)
        with natively(*ops):
            actual = call(self.patched if model is None else model, *args, **options)
        for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=True):
            scale = max(theirs.abs().max().item(), 0.1)
            tolerance = scale * (2e-4 if self.is_exact else 0.15)
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@contextlib.contextmanager
def without_misses():
    """No call may leave C++, be it to retry on copies or to let a module run its own code."""

    serve_miss = OpMissHandler.python_kernel

    def refuse(handler, args, kwargs):
        # On a GPU, SDPA chooses its back end by size, and with that the layout of its gradients.
        if HAS_GPU and handler.name.startswith("the backward of"):
            return serve_miss(handler, args, kwargs)
        layouts = [(t.shape, t.stride()) for t in tensors_in(args)]
        raise AssertionError(f"{handler.name} has missed a call with {layouts}")

    with mock.patch.object(OpMissHandler, "python_kernel", refuse):
        yield


def main(folder):
    stock, batches, lengths, backends, autocast = torch.load(folder / "case.pt", weights_only=False)
    models, functions = Comparison(stock, autocast), tff.load(folder / "model.tff")
    names = ("_model_rms_norm", "layer_norm", "rope")
    ops = [functions[name] for name in names if name in functions]
    trains = any(parameter.requires_grad for parameter in stock.parameters())
    cases = list(itertools.product(batches, lengths, (False, True)))
    warnings.simplefilter("error", tff.FallbackWarning)
    with tff.frozen(), torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        with without_misses():
            for batch, length, is_padded in cases:
                inputs = inputs_of(batch, length, is_padded)
                short = [] if length > 16 or autocast else [functions["_short_attention"]]
                models.check(plain, inputs, ops=ops + short)
                models.check(in_two_parts, inputs, ops=ops + short)
                if length < lengths[-1]:
                    models.check(generated, inputs, lengths[-1], ops=ops + short)
                for use_cache in (False, True) if trains else ():
                    models.check(trained, inputs, ops=ops, use_cache=use_cache)
        for backend, has_backward in backends:
            torch.compiler.reset()
            compiled = torch.compile(models.patched, backend=backend, dynamic=True, fullgraph=True)
            # Inductor compiles the formulas of our ops, and so calls none for small logits.
            called = [] if backend == "inductor" else ops + [tff.cross_entropy] * has_backward
            call = functools.partial(trained, use_cache=False) if has_backward else plain
            for batch, length in itertools.product(batches, lengths):
                models.check(call, inputs_of(batch, length, False), model=compiled, ops=called)
    counts = tff.stats().values()
    assert not any(count.python_calls or count.traces or count.compiles for count in counts)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Compares a tiny patched model of every causal LM type in transformers with the stock one.

    python tests/support/families.py [TYPE ...]

prints the table of families for the docs, and fails if any model differs. tests/patching/
test_families.py runs a sample.
"""

import collections
import copy
import dataclasses
import gc
import sys
import traceback
import warnings
from unittest import mock

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

import torch_triton_ffi as tff
from torch_triton_ffi.inspection.stats import COUNTED_UNDER
from torch_triton_ffi.patching.layers import planned_layer

from tiny_families import MODEL_TYPES, tiny_model_of
from tiny_models import batch, gradients_of, layer_stats

NEW_TOKENS = 4
OPS = ("rms_norm", "layer_norm", "swiglu", "geglu", "rope", "attention", "cross_entropy")


class NoStockModel(Exception):
    """The unpatched model cannot be built or run at this size, so there is nothing to compare."""


@dataclasses.dataclass
class Outcome:
    # The built-in ops that the patched model has run.
    ops: list
    # Whether "all", "some" or "none" of its layers' calls were plans, in a step and in generation.
    training: str
    decoding: str
    reasons: list


def _step(model, inputs):
    torch.manual_seed(1)  # for dropout
    output = model.train()(**inputs, use_cache=False)
    output.loss.backward()
    return {"loss": output.loss, "logits": output.logits, **gradients_of(model)}


def _generate(model, inputs):
    """Its first row is padded on the left. The result has each token's logits."""
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, :2] = 0
    torch.manual_seed(1)  # for Reformer's hashing
    output = model.eval().generate(
        inputs["input_ids"],
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


def _assert_same(actual, expected):
    """Errors are relative to each tensor's norm. A gradient that should be 0 is only noise."""
    assert actual.keys() == expected.keys()
    for name, theirs in expected.items():
        ours = actual[name]
        assert (ours is None) == (theirs is None), name
        if theirs is not None and theirs.is_floating_point():
            error, norm = (ours.float() - theirs.float()).norm(), theirs.float().norm()
            tolerance = 1e-3 if theirs.dtype == torch.float32 else 2e-2
            assert error <= tolerance * norm + 1e-5, f"{name}: {error} of {norm}"
        elif theirs is not None:
            assert torch.equal(ours, theirs), name


def _share_of_plans(model, run, expected):
    """Runs until the model is warm, checking each run, and says how many layers ran as plans."""
    for _ in range(2):
        _assert_same(run(model), expected)
    calls = []
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    hooks = [layer.register_forward_pre_hook(lambda *_: calls.append(None)) for layer in layers]
    before = layer_stats(forward_only=True)["native_calls"]
    _assert_same(run(model), expected)
    planned = layer_stats(forward_only=True)["native_calls"] - before
    for hook in hooks:
        hook.remove()
    return "none" if not planned else "all" if planned == len(calls) else "some"


def _has_grouped_experts(model):
    return any(hasattr(module, "_apply_gate") for module in model.modules())


def compare(model_type):
    """Asserts that the patched model's loss, logits, gradients and generation are stock's."""
    torch.manual_seed(0)
    inputs = batch()
    runs = [lambda model: _step(model, inputs), lambda model: _generate(model, inputs)]
    try:
        stock = tiny_model_of(model_type)
        patched = copy.deepcopy(stock)
        for model in (stock, patched):  # BigBird replaces its attention on a first call.
            _step(model, inputs)
        expected = [run(stock) for run in runs]
    except Exception as error:
        raise NoStockModel(f"{type(error).__name__}: {error}") from error
    # The last model's launchers must be gone, and its gate no longer counted as this one's.
    gc.collect()
    COUNTED_UNDER["tff::_gated_linear"].clear()
    before = {name: tff.stats(getattr(tff, name)) for name in OPS}
    tff.patch(patched)
    if _has_grouped_experts(patched):
        # Torch traces a grouped matmul only in bfloat16, where rounding can pick other experts than
        # stock's. So the ops are compared with stock in float32, and plans with those ops.
        with mock.patch.object(planned_layer, "_may_plan_now", lambda: False):
            for run, results in zip(runs, expected, strict=True):
                _assert_same(run(patched), results)
        patched.bfloat16()
        expected = [run(patched) for run in runs]
    shares = [_share_of_plans(patched, *pair) for pair in zip(runs, expected, strict=True)]
    used = [name for name in OPS if tff.stats(getattr(tff, name)) != before[name]]
    reasons = [line for line in str(tff.stats()).splitlines() if " runs as Python: " in line]
    return Outcome(used, *shares, reasons)


def print_table(outcomes):
    types_by_row = collections.defaultdict(list)
    for model_type, outcome in outcomes.items():
        row = ", ".join(outcome.ops) or "none", outcome.training, outcome.decoding
        types_by_row[row].append(model_type)
    print("| Model types | Ops | Layers as plans: training | Generation |\n|---|---|---|---|")
    for row, types in sorted(types_by_row.items(), key=lambda item: (-len(item[1]), item[1])):
        print(f"| {', '.join(types)} | {' | '.join(row)} |")


def main(model_types):
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "tff.patch: expected modules")
    outcomes, untested, failed = {}, [], []
    for position, model_type in enumerate(model_types):
        if position % 8 == 0:  # An op keeps only so many plans.
            tff.reset()
        try:
            outcomes[model_type] = compare(model_type)
            progress = outcomes[model_type]
        except NoStockModel as error:
            untested.append(model_type)
            progress = f"not tested: {str(error).splitlines()[0]}"
        except Exception:
            failed.append(model_type)
            progress = f"FAILED\n{traceback.format_exc()}"
        print(f"{model_type}: {progress}", file=sys.stderr, flush=True)
    print_table(outcomes)
    print(f"\nThe same as stock: {len(outcomes)}. Not tested: {untested}. Different: {failed}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or MODEL_TYPES))

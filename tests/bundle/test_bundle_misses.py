"""What a built-in op and a patched model do with a call that their plans lack."""

import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_triton_ffi as tff
from torch_triton_ffi.patching import bundles

from bundles import patched_norm, ready
from helpers import DEVICE, gradients, leaf, randn
from tiny_models import assert_close, batch, generate, step, stock_and_patched

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_strided_call_under_autocast_is_served_on_copies():
    hidden, weight = randn(8, 6, dtype=torch.bfloat16).t(), randn(5, 8)
    rest = (weight, torch.arange(6, device=DEVICE) % 5, -100, "none")
    with torch.autocast(DEVICE, torch.bfloat16):
        tff.precompile(tff.linear_cross_entropy, hidden.contiguous(), *rest)
        with tff.frozen():
            found, expected = (
                tff.linear_cross_entropy(h, *rest) for h in (hidden, hidden.contiguous())
            )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_bundle_that_generate_has_warmed_serves_other_calls_with_advice(ship, monkeypatch):
    # An op that another test has loaded with no source keeps its bundle for good.
    with_source = weakref.WeakSet(op for op in bundles.defined_ops if op._handler.has_source)
    monkeypatch.setattr(bundles, "defined_ops", with_source)
    stock, patched = stock_and_patched(num_hidden_layers=1)
    inputs = batch()
    generate(patched, inputs["input_ids"])
    with tff.frozen(), pytest.raises(RuntimeError, match="pass that model to tff.precompile"):
        patched(**inputs)
    norm = ship()["_model_rms_norm"]
    with tff.frozen():
        remedy = "tff::rope.*the model to tff.precompile"
        with pytest.warns(tff.FallbackWarning, match=remedy), ready(norm), torch.no_grad():
            assert_close(patched(**inputs).logits, stock(**inputs).logits)
        with pytest.warns(tff.FallbackWarning) as caught:
            assert_close(step(patched, inputs), step(stock, inputs))
    warned = {str(warning.message).partition(": ")[0] for warning in caught}
    assert warned == {"tff::rms_norm", "tff::rope", "tff::swiglu"}


def test_a_loss_that_the_bundle_lacks_is_the_models_own(ship):
    stock, patched = stock_and_patched(num_hidden_layers=0)
    inputs = batch() | {"use_cache": False}
    step(patched, inputs)
    ship()
    inputs["num_items_in_batch"] = 5
    with tff.frozen(), pytest.warns(tff.FallbackWarning, match="tff::cross_entropy"):
        assert_close(step(patched, inputs), step(stock, inputs))


def test_a_recomputation_skips_the_op_that_its_forward_has_skipped(ship):
    norm, x = patched_norm(), leaf(3, 8)
    with torch.no_grad():
        norm(x)
    ship()
    with tff.frozen(), warnings.catch_warnings():
        warnings.simplefilter("ignore", tff.FallbackWarning)
        out = checkpoint(norm, x, use_reentrant=False)
    expected = gradients(nn.LayerNorm(8, device=DEVICE), x)
    torch.testing.assert_close(gradients(lambda x: out, x), expected)


def test_a_backward_that_the_bundle_lacks_says_what_to_do(ship):
    norm, x = patched_norm(), leaf(3, 8)
    norm(x)
    ship()
    with tff.frozen(), pytest.raises(RuntimeError, match="backward of.*that model to tff.precomp"):
        norm(x).sum().backward()

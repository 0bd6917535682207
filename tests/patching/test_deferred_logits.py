"""A patched model's training step on a batch whose logits are too large to compute unasked."""

import copy
import pickle

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.patching import causal_lm

from helpers import DEVICE, natively
from tiny_models import VOCABULARY, assert_close, batch, gradients_of, stock_and_patched

pytestmark = pytest.mark.usefixtures("quick_compiles", "op_by_op")


@pytest.fixture(autouse=True)
def _every_batch_is_large(monkeypatch):
    monkeypatch.setattr(causal_lm, "_is_worth_deferring", lambda *sizes: True)


def is_pending(logits):
    return type(logits) is not torch.Tensor and logits._value.dense is None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def written_in_place(logits):
    logits[:, 0] = 0
    return logits.mul_(2).square().mean()


def converted_and_then_written(logits):
    converted = logits.double()
    logits.mul_(2)
    return converted.square().mean()


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_never_computes_them(tied):
    stock, patched = stock_and_patched(tie_word_embeddings=tied)
    inputs = batch()
    patched(**inputs).loss.backward()
    patched.zero_grad()
    with natively(tff.linear_cross_entropy):
        output = patched(**inputs)
        converted = output.logits.detach().clone().double()
        output.loss.backward()
    expected = stock(**inputs)
    expected.loss.backward()
    assert is_pending(output.logits) and is_pending(converted)
    assert output.logits.shape == expected.logits.shape
    assert_close((output.loss, gradients_of(patched)), (expected.loss, gradients_of(stock)))


@pytest.mark.parametrize(
    "extra_loss",
    [
        lambda logits: logits.logsumexp(-1).square().mean(),
        lambda logits: torch.cat([logits, logits])[:, -1].double().mean(),
        lambda logits: Square.apply(logits).mean(),
        lambda logits: tff.softmax(logits).square().sum(),
        written_in_place,
        converted_and_then_written,
    ],
)
def test_reading_them_gives_their_values_and_gradients(extra_loss):
    inputs, results = batch(), []
    for model in stock_and_patched():
        output = model(**inputs)
        loss = output.loss + extra_loss(output.logits)
        loss.backward()
        results.append((loss, output.logits + 0, gradients_of(model)))
    assert type(output.logits) is not torch.Tensor
    assert_close(*results)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
        lambda logits: torch.from_dlpack(logits.detach()),
        lambda logits: pickle.loads(pickle.dumps(logits.detach())),
        lambda logits: copy.deepcopy(logits.detach()),
    ],
)
def test_other_ways_to_read_them(read):
    inputs = batch()
    assert_close(*(read(model(**inputs).logits) for model in stock_and_patched()))


def test_they_keep_the_autocast_of_their_forward():
    inputs, results = batch(), []
    for model in stock_and_patched():
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(**inputs)
        results.append((output.loss, output.logits + 0))
    torch.testing.assert_close(*results, atol=0.08, rtol=0.02)


def test_they_can_be_read_after_the_weights_have_changed():
    inputs, results = batch(), []
    for model in stock_and_patched():
        output = model(**inputs)
        output.loss.backward()
        torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
        results.append(output.logits)
    assert is_pending(results[1])
    assert_close(*results)


@pytest.mark.parametrize("change", [lambda t: t, lambda t: t.div_(2), torch.Tensor.detach])
def test_the_loss_function_can_be_called_on_them_again(change):
    inputs, results = batch(), []
    for model in stock_and_patched():
        logits = change(model(**inputs).logits)
        model.lm_head.weight.data.zero_()
        loss = model.loss_function(logits, inputs["labels"], VOCABULARY)
        results.append((loss, loss.requires_grad))
    assert_close(*results)


def test_watching_their_gradient_warns_and_the_remedy_works():
    stock, patched = stock_and_patched()
    inputs, results = batch(), []
    with pytest.warns(RuntimeWarning, match="retain_grad.*defer_logits=False"):
        patched(**inputs).logits.retain_grad()
    tff.patch(patched, defer_logits=False)
    for model in (stock, patched):
        output = model(**inputs)
        results.append(torch.autograd.grad(output.loss, output.logits))
    assert_close(*results)


def test_torch_func():
    labels, embeddings = batch()["labels"], torch.randn(2, 9, 64, device=DEVICE)

    def gradient(model):
        return torch.func.grad(lambda x: model(inputs_embeds=x, labels=labels).loss)(embeddings)

    assert_close(*map(gradient, stock_and_patched()))


@pytest.mark.parametrize(
    "family, prepare",
    [
        ("Llama", lambda model: model.eval()),
        ("Llama", lambda model: model.lm_head.register_forward_hook(lambda _, x, y: y * 2)),
        ("Gemma2", lambda model: None),  # it caps its logits
    ],
)
def test_they_are_computed_where_the_loss_needs_them(family, prepare):
    inputs, results = batch(), []
    for model in stock_and_patched(family):
        prepare(model)
        output = model(**inputs)
        output.loss.backward()
        assert type(output.logits) is torch.Tensor
        results.append((output.loss, output.logits, gradients_of(model)))
    assert_close(*results)

"""A real model, patched beside stock. It is downloaded from the Hugging Face hub."""

import copy

import pytest
import torch
import transformers

import torch_triton_ffi as tff

from helpers import DEVICE, natively
from tiny_models import as_plans

pytestmark = pytest.mark.download
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_LAYERS = ("model.layers.0.", "model.layers.15.", "model.layers.29.")
TEXT = (
    "The ferry left the north pier an hour late, with eleven crates of pears and a broken radio. "
    "Fog hid the second buoy, so the pilot counted bells and kept the wind on her left cheek. "
    "By noon the island's chimney stood out of the mist, and the gulls came to meet the boat. "
    "Nobody on the quay had waited, except for a brown dog that knew the timetable was a guess."
)


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture
def models():
    stock = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    patched = copy.deepcopy(stock)
    assert tff.patch(patched).skipped == {}
    return stock, patched


def test_greedy_text_is_the_same(models, tokenizer):
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(DEVICE)

    def answer(model, length=32):
        ids = model.generate(**prompt, max_new_tokens=length, do_sample=False)
        return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])

    stock, patched = models
    answer(patched, 3)
    with as_plans(30 * 32):
        text = answer(patched)
    assert text == answer(stock)
    assert "light" in text or "blue" in text


def test_fifty_steps_follow_the_same_loss_curve(models, tokenizer):
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"].to(DEVICE)
    batches = ids[:, :80].split(16, 1) * 10

    def curve(model):
        # Every norm learns, so the backward passes through every layer. Most matrices do not,
        # which halves the time on a CPU.
        for name, parameter in model.train().named_parameters():
            parameter.requires_grad_(parameter.dim() == 1 or name.startswith(TRAINED_LAYERS))
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
        for batch in batches:
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    stock, patched = map(curve, models)
    ours = [next(patched), next(patched)]
    with as_plans(30 * 48), natively(tff.cross_entropy):
        ours += patched
    assert len(ours) == 50
    assert ours == pytest.approx(list(stock), rel=1e-3)
    assert sum(ours[-10:]) < 0.9 * sum(ours[:10])

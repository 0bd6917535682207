"""A patched model trains and generates for long, with the stock model's results and flat memory.

`make soak` runs 1,000 training steps and 10,000 tokens in each configuration.
"""

import argparse
import random
import sys

import torch

import torch_triton_ffi as tff

from helpers import DEVICE
from soak import SLACK_BYTES, memory
from tiny_models import VOCABULARY, as_plans, generate, step, tiny

ROUNDS = 10
# The first rounds trace plans and build graphs.
SETTLING_ROUNDS = 3
LAYERS = 2
BATCH_SHAPES = ((2, 9), (4, 16), (3, 33), (1, 64))
PROMPT_LENGTHS = (3, 17, 40)
NEW_TOKENS = 25
# Rounding would make two training runs drift apart, so the stock model takes the patched model's
# weights, and is compared with it on one step in this many.
CHECK_ONE_STEP_IN = 10
# The largest error, relative to the norm of the stock model's result.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1}


class ModelSoak:
    """A small Llama, stock and patched, and the work that they are both given."""

    def __init__(self, dtype, graphs):
        self.stock, self.patched = (tiny(num_hidden_layers=LAYERS).to(dtype) for _ in range(2))
        tff.patch(self.patched, graphs=graphs)
        self.optimizer = torch.optim.AdamW(self.patched.parameters(), lr=1e-4)
        self.tolerance = TOLERANCES[dtype]
        self.worst_error = 0.0
        self.choose = random.Random(0)

    def compare(self, found, expected):
        error = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
        assert error < self.tolerance, error
        self.worst_error = max(self.worst_error, error)

    def train(self, steps):
        self.patched.train()
        for number in range(steps):
            ids = torch.randint(VOCABULARY, self.choose.choice(BATCH_SHAPES), device=DEVICE)
            inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
            loss = self.patched(**inputs).loss
            loss.backward()
            if number % CHECK_ONE_STEP_IN == 0:
                self.stock.load_state_dict(self.patched.state_dict())
                expected_loss, _, expected_gradients = step(self.stock.train(), inputs)
                self.compare(loss, expected_loss)
                for name, parameter in self.patched.named_parameters():
                    self.compare(parameter.grad, expected_gradients[name])
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def generate(self, tokens):
        """Compares each token's logits with those of one stock forward over the whole text."""
        self.stock.eval().load_state_dict(self.patched.state_dict())
        for _ in range(tokens // NEW_TOKENS):
            shape = (1, self.choose.choice(PROMPT_LENGTHS))
            prompt = torch.randint(3, VOCABULARY, shape, device=DEVICE)
            text, logits = generate(self.patched, prompt, max_new_tokens=NEW_TOKENS)
            expected = self.stock(text[:, :-1], use_cache=False).logits[0, -NEW_TOKENS:]
            for found, wanted in zip(logits, expected, strict=True):
                self.compare(found[0], wanted)


def soak(dtype, graphs, steps, tokens):
    """Raises for a wrong result or a layer in Python. Gives the growth on the host and the GPU."""
    models, usage = ModelSoak(dtype, graphs), []
    steps, tokens = steps // ROUNDS, tokens // ROUNDS

    def one_round():
        models.train(steps)
        models.generate(tokens)
        usage.append(memory())

    for _ in range(SETTLING_ROUNDS):
        one_round()
    with as_plans((ROUNDS - SETTLING_ROUNDS) * (steps + tokens) * LAYERS):
        for _ in range(ROUNDS - SETTLING_ROUNDS):
            one_round()
    print(f"{dtype}, graphs={graphs}: the largest relative error is {models.worst_error:.1e}")
    return [last - first for first, last in zip(usage[SETTLING_ROUNDS], usage[-1], strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=10_000, help="a multiple of 250")
    options = parser.parse_args()
    has_grown = False
    for dtype, graphs in ((torch.float32, None), (torch.bfloat16, True)):
        host, gpu = soak(dtype, graphs, options.steps, options.tokens)
        print(f"Growth once settled: {host // 1024} KiB on the host, {gpu // 1024} on the GPU")
        has_grown |= host > SLACK_BYTES or gpu > 0
    sys.exit(has_grown)

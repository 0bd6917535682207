"""`torch.compile(backend="tff")`. Torch finds the back end by the installed package's entry point."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_triton_ffi as tff
from benchmarks.backend_models import ARCHITECTURES
from torch_triton_ffi.launchers.define import launchers

from functions import Exp
from helpers import (
    DEVICE,
    HAS_GPU,
    as_graphs,
    assert_identical,
    gradients,
    leaf,
    natively,
    randn,
    run_script,
)

_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TINY = {
    "BERT": _LAYERS | {"num_attention_heads": 2, "vocab_size": 100},
    "ViT": _LAYERS | {"num_attention_heads": 2, "image_size": 32},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "image_size": 32},
    "T5": {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1},
    "Llama": _LAYERS | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 100},
}


@pytest.fixture
def graphs():
    """Gives the launchers that the back end has made during this test, oldest first."""
    gc.collect()
    earlier = list(launchers)
    return lambda: sorted((each for each in launchers if each not in earlier), key=repr)


def compiled(fn, **options):
    return torch.compile(fn, backend="tff", options={"strict": True}, **options)


def step(model, inputs, seed):
    """Everything that a step gives or changes."""
    torch.manual_seed(seed)
    with torch.set_grad_enabled(model.training):
        output = model(**inputs)
    if model.training:
        output.loss.backward()
    found = output.logits, [p.grad for p in model.parameters()], list(model.buffers())
    model.zero_grad()
    return found


@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_gives_eager_results_at_new_sizes_with_no_new_trace(name, is_training, graphs):
    architecture = ARCHITECTURES[name]
    eager = architecture.model(DEVICE, torch.float32, **TINY[name]).train(is_training)
    model = compiled(copy.deepcopy(eager), fullgraph=True)

    def compare(size):
        is_image = name in ("ViT", "ResNet")
        inputs = architecture.inputs(eager, size if is_image else 2, size)
        for each in inputs.values():
            if isinstance(each, torch.Tensor) and (is_image or each.dim() == 2):
                torch._dynamo.maybe_mark_dynamic(each, 0 if is_image else 1)
        torch.testing.assert_close(step(model, inputs, size), step(eager, inputs, size))

    for size in (9, 10, 11):
        compare(size)
    with natively(graphs()[-1]):
        for size in (12, 7, 21):
            compare(size)
    with (as_graphs if HAS_GPU else natively)(graphs()[-1]):
        for _ in range(8):
            compare(12)


def test_results_are_kept_and_arguments_are_written(graphs, driver):
    def accumulate(x, weight, total):
        out = F.linear(x, weight).tanh()
        total += out.sum(0)
        return out

    run, weight, inputs = compiled(accumulate), randn(8, 8), randn(20, 4, 8)
    totals = torch.zeros(2, 8, device=DEVICE).unbind()
    results = [run(x.clone(), weight, totals[0]) for x in inputs[:12]]
    with as_graphs(*graphs()):
        results += [run(x.clone(), weight, totals[0]) for x in inputs[12:]]
    torch.testing.assert_close(results, [accumulate(x, weight, totals[1]) for x in inputs])
    torch.testing.assert_close(*totals)


def test_a_float_that_varies_is_no_tensor_to_read(graphs):
    def scale(x, factor):
        return F.leaky_relu(x * factor, 0.5)

    run = compiled(scale, dynamic=True)
    for factor in (0.5, 1.5):
        run(randn(5), factor)
    with natively(*graphs()):
        for count, factor in ((6, 2.5), (9, -0.1)):
            x = randn(count)
            assert_identical(run(x, factor), scale(x, factor))


def test_each_graph_around_a_break_is_native_forward_and_backward(graphs):
    def broken(x):
        y = tff.softmax(x.sin())
        torch._dynamo.graph_break()
        return y.cos() * x

    run, x = compiled(broken), leaf(4, 8)
    for _ in range(3):
        gradients(run, x)
    assert len(graphs()) == 2
    with natively(*graphs()):
        torch.testing.assert_close(gradients(run, x), gradients(broken, x))


def project_under_autocast(x):
    with torch.autocast(DEVICE, torch.bfloat16):
        return (x @ x.t()).float()


def partly_without_gradients(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale


@pytest.mark.parametrize(
    "fn", [project_under_autocast, partly_without_gradients, lambda x: Exp.apply(x.sin()) * x]
)
def test_constructs_that_dynamo_keeps_in_its_graph(fn, graphs):
    run, x = compiled(fn, fullgraph=True), leaf(4, 8)
    for _ in range(3):
        gradients(run, x)
    with natively(*graphs()):
        torch.testing.assert_close(gradients(run, x), gradients(fn, x))


def test_a_graph_with_no_plan_runs_as_python_with_a_warning():
    def recomputed(x):
        return checkpoint(torch.sin, x, use_reentrant=False).cos()

    run, x = torch.compile(recomputed, backend="tff"), leaf(4)
    with pytest.warns(tff.FallbackWarning, match=r"graph \d+/\d+ runs as Python"):
        for _ in range(3):
            torch.testing.assert_close(gradients(run, x), gradients(recomputed, x))


@pytest.mark.parametrize(
    "options, error",
    [
        ({"mode": "max-autotune"}, "expected no 'mode'.* Leave it out"),
        (
            {"options": {"cpp_wrapper": True}},
            "only 'strict' and 'graphs', but it has 'cpp_wrapper'",
        ),
        ({"options": {"graphs": "yes"}}, "expected 'graphs' to be True, False or None"),
    ],
)
def test_options_are_checked(options, error):
    with pytest.raises(RuntimeError, match=error):
        torch.compile(lambda x: x + 1, backend="tff", **options)(randn(2))


NO_IMPORT = """
import sys
import torch

run, x = torch.compile(lambda x: x.sin() + 1, backend="tff"), torch.ones(4)
for _ in range(3):
    assert torch.equal(run(x), x.sin() + 1)
assert sys.modules["torch_triton_ffi"].stats()["graph 0/0"].native_calls == 2
assert "torch._inductor.scheduler" not in sys.modules
"""


def test_the_back_end_needs_no_import_and_no_inductor(tmp_path):
    run_script(tmp_path, NO_IMPORT)

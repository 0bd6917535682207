"""What release 0.1.0 pickled opens today, gives PyTorch's results and runs natively.

tests/data/pickled_objects.py says what each member of the archive is.
"""

import copy
import functools
import io
import pickle
import tarfile

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.patching import causal_lm

import pickled_objects
import training_ops
from helpers import ROOT, natively
from released_bundle import LOSSES, assert_same, outcome
from tiny_models import FAMILIES, assert_close, batch, gradients_of, step, tiny

pytestmark = pytest.mark.usefixtures("quick_compiles")

FUNCTIONS = pickled_objects.functions()
LOADERS = {"pickle": pickle.load, "pt": functools.partial(torch.load, weights_only=False)}


@functools.cache
def members():
    with tarfile.open(ROOT / "tests/data/pickles.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def stored(name):
    """The object as each of `pickle` and `torch.save` stored it."""
    return [load(io.BytesIO(members()[f"{name}.{suffix}"])) for suffix, load in LOADERS.items()]


def new_and_called(name):
    return [*stored(f"new/{name}"), *stored(f"called/{name}")]


def op_named(name):
    return getattr(torch.ops.tff, name)


@pytest.fixture
def every_batch_is_large(monkeypatch):
    monkeypatch.setattr(causal_lm, "_is_worth_deferring", lambda *sizes: True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_op_or_a_launcher(name):
    original, call = FUNCTIONS[name]
    is_stored_by_name = name.startswith("decorated") or not name.endswith("launcher")
    expected = outcome(call.reference, call, LOSSES["weighted"])
    for function in new_and_called(name):
        assert (function is original) == is_stored_by_name
        assert_same(outcome(function, call, LOSSES["weighted"]), expected, name)
        with natively(function):
            assert_same(outcome(function, call, LOSSES["weighted"]), expected, name)


def test_a_strict_launcher_is_still_strict():
    for launcher in stored("strict_reads_data"):
        with pytest.raises(RuntimeError, match="strict"):
            launcher(torch.ones(3))


def test_the_apply_of_a_class():
    for gate, product in stored("applies"):
        assert gate == training_ops.Gate.apply and product is training_ops.Product


def module_outcome(forward, module, name):
    torch.manual_seed(0)
    x, *others = pickled_objects.arguments_for(name)
    out = forward(x, *others)
    return out, torch.autograd.grad(LOSSES["weighted"]([out]), [x, *module.parameters()])


@pytest.mark.parametrize("name", pickled_objects.MODULES)
def test_a_module(name):
    make, reference, op_name = pickled_objects.MODULES[name]
    for module in new_and_called(name):
        assert type(module) is type(make())
        assert module.state_dict().keys() == make().state_dict().keys()
        expected = module_outcome(functools.partial(reference, module), module, name)
        assert_close(module_outcome(module, module, name), expected)
        with natively(op_named(op_name), *[module.launcher] if name == "Holder" else []):
            assert_close(module_outcome(module, module, name), expected)


def check_patched_model(model, stock, inputs, *, is_fused):
    family = type(stock).__name__
    loss = tff.linear_cross_entropy if is_fused else tff.cross_entropy
    unused_loss = tff.cross_entropy if is_fused else tff.linear_cross_entropy
    for each in (model, stock):
        gradients_of(each)  # A model that was called was stored with its gradients.
    expected = step(stock, inputs)
    assert_close(step(model, inputs), expected)
    unused = tff.stats(unused_loss).native_calls
    with natively(loss, tff.rope, op_named("_model_rms_norm"), op_named("_gated_linear")):
        assert_close(step(model, inputs), expected)
    assert tff.stats(unused_loss).native_calls == unused, family
    assert not tff.unpatch(model).skipped
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


@pytest.mark.usefixtures("every_batch_is_large")
@pytest.mark.parametrize("option", ["fused", "unfused"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_patched_modules_of_a_model(family, option):
    """They were stored without transformers' own state, which comes from the installed version."""
    stock = tiny(family)
    is_fused = option == "fused" and not getattr(stock.config, "final_logit_softcapping", None)
    for modules in new_and_called(f"{family}_{option}"):
        model = copy.deepcopy(stock)
        for name, module in modules.items():
            target = model.get_submodule(name)
            target.__class__ = type(module)
            vars(target).update(vars(module) | vars(target))
        check_patched_model(model, stock, batch(), is_fused=is_fused)


@pytest.mark.usefixtures("every_batch_is_large")
def test_a_whole_patched_model():
    inputs = {name: tensor.cpu() for name, tensor in batch().items()}
    try:
        twins = new_and_called("whole_stock")
        step(twins[0], inputs)
    except Exception as error:
        pytest.skip(f"this transformers cannot run the unpatched pickle either: {error!r}")
    for model, stock in zip(new_and_called("whole_patched"), twins, strict=True):
        check_patched_model(model, stock, inputs, is_fused=True)


def test_the_loss_function_of_a_patched_model():
    model = tiny()
    tff.patch(model)
    assert stored("loss_function") == [model.loss_function] * 2


def test_a_report_and_stats():
    for report in stored("report"):
        assert report.changed["model.norm"] == "rms_norm" and report.skipped == {}
        assert "Patched: 18 modules" in repr(report) and "2 Gemma3MLP: geglu" in repr(report)
    for stats in stored("stats"):
        assert type(stats) is type(tff.stats(tff.add))
        assert dict(stats) == {"native_calls": 1, "python_calls": 1, "traces": 1, "compiles": 0}

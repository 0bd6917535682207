"""`tff.launcher` against `apply`, on the `autograd.Function` classes of liger-kernel."""

import contextlib
import importlib
import importlib.metadata
import itertools
import pkgutil
import random
import warnings

import pytest
import torch

import torch_triton_ffi as tff

from helpers import DEVICE, HAS_GPU, assert_identical, natively, undecorated
from liger_cases import (
    BOTH,
    CASES,
    LEFT_OUT,
    LIGER_VERSION,
    SETTINGS,
    Inputs,
    differentiable,
    short_tuning,
)

ON_THE_CPU = ["rms_norm", "rope", "softmax", "swiglu", "tvd"]
# How far the order of a sum may move it, as a share of the tensor's largest value.
REORDERING = {torch.bfloat16: 0.05, torch.float32: 1e-4}


def installed_classes():
    for package in ("liger_kernel.ops", "liger_kernel.ops.experimental"):
        for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            if found.ispkg:
                continue
            for name, value in vars(importlib.import_module(found.name)).items():
                is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
                if is_function and value.__module__ == found.name:
                    yield f"{found.name}.{name}".removeprefix("liger_kernel.ops.")


def class_of(case):
    return case.cls or pytest.skip(f"the installed Liger lacks {case.path}")


def bits(tensor):
    return tensor.detach().flatten().contiguous().view(torch.uint8)


def observe(apply, case, setting, native=()):
    """All that a caller can see of a call and its backward, as copies by name."""
    inputs, seen = Inputs(setting, DEVICE), {}

    def watch(direction):
        return natively(apply) if direction in native else contextlib.nullcontext()

    def note_results(kind, values):
        for position, value in values:
            seen[f"{kind} {position}"] = None if value is None else value.detach().clone()
            if value is not None:
                # A gradient that reuses an input's memory has that flag, but no graph.
                layout = [value.requires_grad and kind != "gradient", *value.stride()]
                seen[f"requires_grad and strides of {kind} {position}"] = torch.tensor(layout)

    def note_memory(kind, values):
        for position, value in enumerate(values):
            if isinstance(value, torch.Tensor):  # with the gaps between its rows
                memory = value.new_empty(0).set_(value.untyped_storage())
                seen[f"{kind} {position}"] = memory.clone()

    args = case.arguments(inputs)
    with watch("forward"):
        result = apply(*args)
    seen["is a tuple"] = torch.tensor(isinstance(result, tuple))
    note_results("output", enumerate(result if isinstance(result, tuple) else [result]))
    note_memory("after the forward, argument", args)
    if torch.is_grad_enabled():
        outputs = differentiable(result)
        incoming = [inputs.gradient(output) for output in outputs]
        leaves = {position: arg for position, arg in enumerate(args) if differentiable(arg)}
        with watch("backward"):
            gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
        note_results("gradient", zip(leaves, gradients, strict=True))
        note_results("after the backward, output", enumerate(outputs))
        note_memory("after the backward, argument", args)
        note_memory("after the backward, incoming gradient", incoming)
    return seen


def compare(launcher, case, setting, native=()):
    print(setting, "with grad" if torch.is_grad_enabled() else "under no_grad")
    # The launcher goes first, so that it meets kernels that are not compiled or tuned yet.
    actual = observe(launcher, case, setting, native)
    expected = undecorated(observe, case.cls.apply, case, setting)
    for name in (f"gradient {position}" for position in case.unordered):
        if name in expected:
            one, other = actual.pop(name), expected.pop(name)
            tolerance = REORDERING[other.dtype] * other.abs().max().item()
            torch.testing.assert_close({name: one}, {name: other}, rtol=0, atol=tolerance)
    assert_identical(actual, expected)
    for name, value in expected.items():
        assert value is None or torch.equal(bits(actual[name]), bits(value)), name


def check_case(case, settings):
    launcher = tff.launcher(class_of(case))

    def compare_all(native):
        for setting in settings:
            compare(launcher, case, setting, native)
        with torch.no_grad():
            compare(launcher, case, settings[0], native)

    # Results are checked even if a direction falls back. A failure then shows the reason.
    with short_tuning(), warnings.catch_warnings():
        warnings.filterwarnings("always", ".*runs as Python", RuntimeWarning)
        warnings.showwarning = lambda message, *_: print(message)
        compare_all(native=())
        # After a forward that falls back, the graph is the class's own.
        planned = itertools.takewhile(lambda direction: direction not in case.reads_data, BOTH)
        compare_all(native=list(planned))


def test_every_class_has_a_case_or_a_reason():
    listed = {case.path for case in CASES.values()} | set(LEFT_OUT)
    version = importlib.metadata.version("liger-kernel")
    installed = set(installed_classes())
    if version != LIGER_VERSION and installed != listed:
        added, removed = sorted(installed - listed), sorted(listed - installed)
        pytest.skip(f"against {LIGER_VERSION}, Liger {version} adds {added} and lacks {removed}")
    assert installed == listed


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_launcher_equals_apply(name):
    check_case(CASES[name], SETTINGS)


@pytest.mark.skipif(HAS_GPU, reason="every case runs on the GPU")
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_launcher_equals_apply_on_the_cpu(name):
    # One setting changes width, dtype and layout together, which saves traces.
    check_case(CASES[name], [*SETTINGS[:2], SETTINGS[-1]._replace(contiguous=False)])


@pytest.mark.gpu
def test_a_thousand_row_counts_take_few_traces():
    cls = class_of(CASES["layer_norm"])
    launcher = tff.launcher(cls)
    # The backward has a variant for each number of rows per multiprocessor, and for each class of
    # row count. So this range compiles at most seven of it, and one forward.
    most = 3 * torch.cuda.get_device_properties(DEVICE).multi_processor_count
    inputs = Inputs(SETTINGS[0]._replace(rows=most), DEVICE)
    x, weight, bias, eps = CASES["layer_norm"].arguments(inputs)
    incoming = inputs.gradient(x)

    def results(apply, rows):
        leaves = x.detach()[:rows].requires_grad_(), weight, bias
        output = apply(*leaves, eps)
        return output, *torch.autograd.grad(output, leaves, incoming[:rows])

    for rows in random.Random(0).choices(range(1, most + 1), k=1000):
        assert all(map(torch.equal, results(launcher, rows), results(cls.apply, rows))), rows
    assert tff.stats(launcher).traces <= 20
    assert tff.stats(launcher).native_calls >= 1950

"""`tff.stats()`, the profiler, the log, and what `tff.explain` shows of a plan."""

import gc
import logging
import logging.handlers
import re
import types

import pytest
import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff

import tiny_models
from helpers import HAS_GPU, define, gradients, leaf, natively, randn, warm_call
from sample_kernels import affine, affine_kernel


def test_stats_has_every_function_by_name_and_prints_those_that_ran():
    def reads_data(x):
        return x * x.item()

    gc.collect()
    op, kernel, x = define(affine), tff.jit(affine_kernel), randn(1)
    first, second = tff.launcher(reads_data), tff.launcher(reads_data)
    warm_call(op, x)
    kernel[(1,)](x, None, torch.empty_like(x), 2.0, 1, BLOCK=4)
    with pytest.warns(tff.FallbackWarning):
        second(x)
    table = tff.stats()
    assert table[op._qualname] == tff.stats(op) and table["reads_data (2)"] == tff.stats(second)
    assert table["reads_data"] == tff.stats(first) and table["tff::softmax"].native_calls == 0
    assert tff.stats(kernel) in [table[name] for name in table if name.startswith("affine_kernel")]
    assert not any(name.startswith("tff::_") for name in table)
    text = str(table)
    assert re.match(r"function +native_calls  python_calls  traces  compiles  graph_calls\n", text)
    assert re.search(rf"\n{op._qualname} +1 +1 +1 +\d +\d\n", text) and "tff::softmax" not in text
    assert "reads_data (2) runs as Python: it reads a tensor's data" in text
    assert "return x * x.item()" in text
    tff.reset()
    assert "\n" not in str(tff.stats())


@pytest.mark.usefixtures("op_by_op")
@pytest.mark.parametrize(("family", "gate"), [("Llama", "swiglu"), ("Gemma2", "geglu")])
def test_a_patched_models_calls_count_under_the_ops_of_its_report(family, gate):
    model, inputs = tiny_models.tiny(family), tiny_models.batch()
    report = tff.patch(model)
    tiny_models.step(model, inputs)
    before = tff.stats()
    tiny_models.step(model, inputs)
    calls = {n: stats.native_calls - before[n].native_calls for n, stats in tff.stats().items()}
    modules = ", ".join(report.changed.values()).split(", ")
    expected = {f"tff::{name}": 2 * modules.count(name) for name in ("rms_norm", "rope", gate)}
    assert {name: count for name, count in calls.items() if count} == expected | {
        "tff::cross_entropy": 2
    }


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.options = {"scale": scale, "sizes": x.shape}
        return affine(x, scale), {"rows": x.shape[0]}

    @staticmethod
    def backward(ctx, grad, _):
        return affine(grad, ctx.options["scale"]), None


def test_launchers_appear_in_the_profiler():
    plain, function, x = tff.launcher(lambda x: affine(x).sin()), tff.launcher(Doubled), leaf(3, 5)
    for _ in range(2):
        with torch.profiler.profile(record_shapes=True) as profile:
            plain(x.detach())
            function(x, 2.0)[0].sum().backward()
    assert tff.stats(plain).native_calls == 1
    events = {event.name: event for event in profile.events()}
    assert events["<lambda>"].input_shapes == [[3, 5]]
    assert events["aten::sin"].cpu_parent.name == "<lambda>"
    assert {"Doubled", "DoubledBackward"} <= set(events)


@pytest.fixture
def log():
    logger, handler = logging.getLogger("torch_triton_ffi"), logging.handlers.BufferingHandler(99)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


def test_the_log_tells_of_each_trace_compile_and_fall_back(log, each_back_end):
    @triton.jit
    def fill(out, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    settings = types.SimpleNamespace(reads_data=False)

    @tff.launcher
    def filled(x):
        fill[(1,)](out := torch.empty_like(x), VALUE=x.shape[0])
        return out * x[0].item() if settings.reads_data else out

    filled(randn(2))
    with natively(filled):
        filled(randn(2)), filled(randn(3))
    settings.reads_data = True
    with pytest.warns(tff.FallbackWarning):
        filled(randn(2)), filled(randn(2))
    *work, fallback = log()
    assert work == [
        "filled has to be traced: it has no plan yet.",
        "filled has to compile kernel fill: it has no variant yet.",
        "filled has to compile kernel fill: VALUE is 3, not 2.",
        "filled has to be traced: `settings.reads_data` has changed.",
    ]
    assert fallback.startswith("filled runs as Python: it reads a tensor's data")


def test_explain_shows_results_and_the_context_in_the_users_terms():
    fast, x = tff.launcher(Doubled), leaf(3, 5)
    gradients(lambda x: fast(x, 2.0)[0], x)
    text = tff.explain(fast, x, 2.0)
    forward, backward = text.split("\n\n")
    assert "  ctx.options['scale'] = 2.0\n  ctx.options['sizes'][0] = x.size(0)\n" in forward
    assert "  return (t0, {'rows': x.size(0)})\n" in forward
    assert "  ctx.options['scale'] == 2.0\n" in backward
    assert not re.search(r"numbers\[|bits\(|\d{12}", text)


def test_explain_leaves_out_guards_that_follow_from_others():
    def host(x):
        size = x.shape[0]
        assert size > 4 and size > 8 and 4 * size <= 4096 and size <= 512 and size % 2 == 0
        return affine(x)

    guards = tff.explain(tff.launcher(host), randn(64)).partition("guards:\n")[2].partition("steps")
    assert sorted(guards[0].split("\n  ")) == sorted(
        ["  x.stride(0) == 1", "x.size(0) % 2 == 0", "8 < x.size(0)", "x.size(0) <= 512\n"]
    )


def test_explain_lists_the_settings_that_a_plan_has_read():
    settings = {"mode": "fast", "scale": 1.0}
    fast = tff.launcher(lambda x: x * settings["scale"] if settings["mode"] == "fast" else -x)
    for settings["scale"] in (1.0, 2.0):
        text = tff.explain(fast, randn(2))
    assert "  settings['mode'] == 'fast'\n" in text
    assert "  settings['scale'] is read on every call\n" in text
    assert "mul.Tensor(x, settings['scale'])" in text


def test_explain_gives_the_variant_of_this_call_with_its_resources(driver):
    def host(x):
        out, count = torch.empty_like(x), x.numel()
        block = triton.next_power_of_2(count)
        return out, affine_kernel[(1,)](x, None, out, 2.0, count, BLOCK=block, num_warps=2)

    fast = tff.launcher(lambda x: host(x)[0])
    fast(randn(8))
    assert "affine_kernel(BLOCK=64): not compiled yet" in tff.explain(fast, randn(64))
    fast(x := randn(64))
    compiled = host(x)[1]
    assert not HAS_GPU or compiled.n_regs > 0
    before_graphs = tff.explain(fast, x).partition("\ngraphs:\n")[0]
    assert before_graphs.endswith(
        "kernels:\n  affine_kernel(BLOCK=64): num_warps=2, num_stages=3, num_ctas=1, "
        f"{compiled.n_regs} registers, {compiled.n_spills} spills, 0 bytes of shared memory"
    )

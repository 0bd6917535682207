"""An edit takes effect whatever torch.compile has cached."""

import importlib.util
import json
import os
import sys

import pytest
import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.codecache import compiled_fx_graph_hash
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

import torch_triton_ffi as tff
from torch_triton_ffi._patches import in_torch
from torch_triton_ffi.library.compile_cache import extend_compile_cache_keys
from torch_triton_ffi.user_code.fingerprint import fingerprint

from helpers import run_script

MODULE = """
import types

import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff

SLOPE = 2.0
FINISH = torch.abs


@triton.jit
def helper(value):
    return value + 10


@triton.jit
def kernel(x, out):
    tl.store(out + tl.program_id(0), helper(tl.load(x + tl.program_id(0))) * 1)


class Sizes:
    def length(self):
        return 3


sizes = Sizes()
package = types.ModuleType("package")
package.inner = types.ModuleType("package.inner")
package.inner.unit = lambda: 1


@tff.op("edited::head", mutates_args=())
def head(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(sizes.length() + 0)
    kernel[(out.numel(),)](x, out)
    return out


def scaled(grad):
    import imported_late

    return FINISH(grad * SLOPE) * imported_late.FACTOR * package.inner.unit()


head.register_autograd(lambda ctx, grad: scaled(grad.sum()).expand(6) - 0)
"""
EDITS = {
    "kernel": ("* 1)", "* 2)"),
    "kernel's helper": ("+ 10", "+ 20"),
    "host function": ("+ 0)", "+ 1)"),
    "method": ("return 3", "return 4"),
    "backward": ("- 0", "- 1"),
    "backward's helper": ("grad * SLOPE", "grad / SLOPE"),
    "constant": ("SLOPE = 2.0", "SLOPE = 5.0"),
    "torch function": ("torch.abs", "torch.neg"),
    "fake": ("def scaled", "head.register_fake(lambda x: x.new_empty(3))\ndef scaled"),
    "dotted name": ("lambda: 1", "lambda: 2"),
    "late import": ("FACTOR = 1", "FACTOR = 7"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_fingerprint_changes_with_the_code_and_only_then(edit, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def of(name, change):
        (tmp_path / "imported_late.py").write_text(change("FACTOR = 1"))
        (tmp_path / f"{name}.py").write_text(change(MODULE))
        importlib.invalidate_caches()
        spec = importlib.util.spec_from_file_location("edited", tmp_path / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "edited", module)
        spec.loader.exec_module(module)
        return fingerprint(module.head._code())

    original = of("original", lambda text: text)
    assert (
        of("commented", lambda text: text.replace("import torch\n", "import torch\n# \n"))
        == original
    )
    assert of("changed", lambda text: text.replace(*EDITS[edit])) != original


SCRIPT = """
import json
import torch
from torch._dynamo.utils import counters

from edited import head
from functions import Norm, norm_reference
from helpers import DEVICE, define, gradients, leaf

x = torch.ones(6, device=DEVICE, requires_grad=True)
out = torch.compile(lambda x: torch.ops.edited.head(x), fullgraph=True)(x)
(by_x,) = torch.autograd.grad(out, x, torch.ones_like(out))

norm, args = define(Norm), (leaf(2, 3, 8), leaf(8))
compiled = torch.compile(lambda *args: norm(*args), fullgraph=True)
torch.testing.assert_close(gradients(compiled, *args), gradients(norm_reference, *args))
print(json.dumps([out.tolist(), by_x[0].item(), counters["aot_autograd"]["autograd_cache_hit"]]))
"""


def test_the_next_process_hits_the_cache_until_the_code_is_edited(tmp_path):
    def run(source):
        (tmp_path / "edited.py").write_text(source)
        done = run_script(tmp_path, SCRIPT, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache")
        return json.loads(done.stdout)

    (tmp_path / "imported_late.py").write_text("FACTOR = 1")
    assert run(MODULE) == [[11] * 3, 6, 0]
    assert run(MODULE) == [[11] * 3, 6, 2]
    # The second graph does not reach the edited op.
    assert run(MODULE.replace("grad * SLOPE", "grad * 5 * SLOPE")) == [[11] * 3, 30, 1]


@pytest.fixture
def step():
    """Compiles and differentiates a function. It also says whether the graph was in the cache."""

    def run(fn, x):
        torch.compiler.reset()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        out = torch.compile(fn, fullgraph=True)(x)
        (gradient,) = torch.autograd.grad(out, x, torch.ones_like(out))
        return gradient, counters["aot_autograd"]["autograd_cache_hit"] > hits

    with fresh_cache():
        yield run


def define_stretch(factor, name="reach::stretch"):
    @tff.op(name, mutates_args=())
    def stretch(x: Tensor) -> Tensor:
        return x * 2**factor


def key_of(fn):
    """Inductor's key for the graph of `fn`."""
    x = torch.ones(2, 2)
    return compiled_fx_graph_hash(make_fx(fn)(x), [x], {}, [])[0]


def test_a_graph_without_our_ops_has_the_key_that_it_has_without_us():
    ours = key_of(torch.sin)
    in_torch.compile_cache_keys.undo()
    try:
        assert key_of(torch.sin) == ours
    finally:
        extend_compile_cache_keys()
    assert in_torch.compile_cache_keys.is_installed()


def test_a_key_changes_only_with_the_ops_that_its_graph_reaches():
    define_stretch(1)
    key = key_of(torch.ops.reach.stretch)
    define_stretch(2, "reach::unrelated")
    assert key_of(torch.ops.reach.stretch) == key
    define_stretch(2)
    assert key_of(torch.ops.reach.stretch) != key


def by_name(ctx, grad):
    return torch.ops.reach.stretch(grad)


def by_computed_name(ctx, grad):
    return getattr(torch.ops.reach, "STRETCH".lower())(grad)


@pytest.mark.parametrize("make_op", [tff.op, torch.library.custom_op])
@pytest.mark.parametrize("backward", [by_name, by_computed_name])
def test_an_edit_to_an_op_that_only_a_backward_calls_takes_effect(step, make_op, backward):
    @make_op(f"reach::outer_{make_op.__name__}", mutates_args=())
    def outer(x: Tensor) -> Tensor:
        return x.clone()

    outer.register_fake(lambda x: torch.empty_like(x))
    outer.register_autograd(backward)
    x = torch.ones(2, 2, requires_grad=True)
    # A graph whose key cannot cover the op is never cached.
    is_cached = backward is by_name
    for factor, gradient, is_hit in ((1, 2, False), (1, 2, is_cached), (2, 4, False)):
        if not is_hit:
            define_stretch(factor)
        found, was_hit = step(lambda x: outer(x), x)
        assert (found[0, 0].item(), was_hit) == (gradient, is_hit)


def test_an_inlined_body_is_traced_again_whatever_it_reads(step, monkeypatch):
    @tff.op("reach::power", mutates_args=(), inline=True)
    def power(x: Tensor) -> Tensor:
        return x @ x if os.environ["TEST_POWER"] == "2" else x @ x @ x

    power.register_autograd(
        lambda ctx, grad: grad @ ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    for exponent, gradient in (("2", 4), ("3", 8)):
        monkeypatch.setenv("TEST_POWER", exponent)
        found, _ = step(lambda x: power(x), torch.ones(2, 2, requires_grad=True))
        assert found[0, 0].item() == gradient

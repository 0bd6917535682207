"""An edit takes effect whatever torch.compile has cached."""

import importlib.util
import json
import sys

import pytest

from torch_triton_ffi.user_code.fingerprint import fingerprint

from helpers import run_script

MODULE = """
import types

import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff

SLOPE = 2.0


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

    return grad * SLOPE * imported_late.FACTOR * package.inner.unit()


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
    assert run(MODULE.replace("grad * SLOPE", "grad * 5 * SLOPE")) == [[11] * 3, 30, 0]

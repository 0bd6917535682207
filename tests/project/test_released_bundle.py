"""A bundle with gradients, which release 0.1.0 wrote, opens whole and runs natively."""

import lzma
import os
import platform

import pytest

from bundles import NO_TRITON
from helpers import CHECKOUT_PATH, ROOT, run_python

DATA = ROOT / "tests/data"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86-64")


def unpacked(name, folder):
    path = folder / name
    path.write_bytes(lzma.decompress((DATA / f"{name}.xz").read_bytes()))
    return path


@pytest.fixture
def path(tmp_path):
    return unpacked("training.tff", tmp_path)


def run(script, path):
    """A new process, because a loaded bundle stays registered."""
    run_python("-c", script, path, PYTHONPATH=os.pathsep.join([CHECKOUT_PATH, str(DATA)]))


def test_without_its_source_or_triton(path):
    script = """
import released_bundle

released_bundle.check(sys.argv[1], has_source=False)
assert "training_ops" not in sys.modules
"""
    run(NO_TRITON + script, path)


def test_with_its_source(path):
    """Python 3.12 wrote the bundle, and its digests must match under any other version too."""
    script = """
import sys, released_bundle, training_ops

functions = released_bundle.check(sys.argv[1], has_source=True)
assert functions["gate"] is training_ops.Gate and functions["Product"] is training_ops.Product
"""
    run(script, path)


def test_a_compiled_graph_never_gets_a_private_ops_earlier_results(tmp_path):
    """Inductor trusts today's fake, and would read a float32 gradient as bfloat16."""
    script = """
import sys, torch, torch.nn.functional as F, torch_triton_ffi as tff

tff.load(sys.argv[1])
hidden, weight = (torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (24, 40))
target, grad = torch.randint(40, (24,)), torch.rand(24).bfloat16()
ours = torch.compile(lambda w: tff.linear_cross_entropy(hidden, w * 0.5, target, reduction="none"))
theirs = F.cross_entropy(F.linear(hidden, weight * 0.5), target, reduction="none")
found, expected = (torch.autograd.grad(out, weight, grad)[0] for out in (ours(weight), theirs))
assert (found - expected).norm() < 0.02 * expected.norm()
"""
    run(script, unpacked("chunked_loss.tff", tmp_path))


def test_inspect_lists_it(path):
    listing = run_python("-m", "torch_triton_ffi", "inspect", path, "--plans").stdout
    for name in ("training::gate", "ScaleInPlace", "tff::rope", "scale_kernel", "x86-64"):
        assert name in listing

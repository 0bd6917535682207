"""A bundle with gradients, which release 0.1.0 wrote, opens whole and runs natively."""

import lzma
import os
import platform

import pytest

from bundles import NO_TRITON
from helpers import CHECKOUT_PATH, ROOT, run_python

DATA = ROOT / "tests/data"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86-64")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "training.tff"
    path.write_bytes(lzma.decompress((DATA / "training.tff.xz").read_bytes()))
    return path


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


def test_inspect_lists_it(path):
    listing = run_python("-m", "torch_triton_ffi", "inspect", path, "--plans").stdout
    for name in ("training::gate", "ScaleInPlace", "tff::rope", "scale_kernel", "x86-64"):
        assert name in listing

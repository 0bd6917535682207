"""Distributions work outside the checkout, and native libraries follow their keys."""

import dataclasses
import os
import shutil
import subprocess
import threading

import pytest

from torch_triton_ffi import _native
from torch_triton_ffi._native import build

from helpers import ROOT, run_python

_USE = """
import os, sys
import torch
import torch_triton_ffi as tff

assert tff.__file__.startswith(os.environ["SITE"]), tff.__file__
sys.path.append(os.environ["TESTS"])
from helpers import randn, warm_call

for x in (randn(5), torch.randn(5)):
    assert torch.equal(warm_call(tff.add, x, x), x * 2)
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy, so that building leaves nothing in the real one."""
    monkeypatch.setenv("CXXFLAGS", "-O0")
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


def _install_and_use(tmp_path, requirement, *flags, cache):
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, *flags, requirement)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    setting = {
        "PYTHONPATH": path,
        "SITE": site,
        "TESTS": ROOT / "tests/support",
        "TFF_CACHE_DIR": cache,
    }
    return run_python("-c", _USE, cwd=tmp_path, **setting)


@pytest.mark.packaging
def test_an_offline_wheel_from_the_sdist_needs_no_further_build(tmp_path, checkout):
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    (wheel,) = tmp_path.glob("*linux*.whl")
    _install_and_use(tmp_path, wheel, "--no-index", cache=tmp_path / "cache")
    assert os.listdir(tmp_path / "cache") == ["cpu"]


@pytest.mark.packaging
def test_an_isolated_install_from_git_builds_the_bridge_on_first_use(tmp_path, checkout):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    done = _install_and_use(tmp_path, f"git+file://{checkout}", cache=tmp_path / "cache")
    assert done.stderr.count("building native code") == 1
    assert len(list((tmp_path / "cache").glob("tff_torch-*.so"))) == 1


def test_a_library_for_other_versions_or_sources_is_not_used(tmp_path, monkeypatch):
    _native.bridge()
    for library in _native.libraries():
        assert dataclasses.replace(library).find()
        assert dataclasses.replace(library, built_against=("another",)).find() is None
    monkeypatch.setattr(build, "_SOURCES", shutil.copytree(ROOT / "csrc", tmp_path / "csrc"))
    monkeypatch.setattr(build, "INCLUDE_DIR", tmp_path / "csrc/include")
    assert build.runtime_library().find()
    with open(tmp_path / "csrc/include/tff/framework.h", "a") as header:
        header.write("\n")
    assert build.runtime_library().find() is build.torch_library().find() is None


def test_racing_builds_compile_once_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    for folder in ("tiny", "include/tff"):
        (tmp_path / folder).mkdir(parents=True)
    source = tmp_path / "tiny/tiny.cc"
    source.write_text("not C++")
    with pytest.raises(build.BuildError, match=r"(?s)tiny\.cc.*error"):
        build.ensure_built([build.Library("tiny", (), (), ())])
    assert os.listdir(tmp_path / "cache") == ["build.lock"]

    source.write_text("int answer() { return 42; }")
    capfd.readouterr()
    libraries = [build.Library("tiny", (), (), ())]
    threads = [threading.Thread(target=build.ensure_built, args=(libraries,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert libraries[0].find() and capfd.readouterr().err.count("building native code") == 1

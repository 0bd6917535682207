"""The registry of patches works, matches its page, and holds every patch that we make."""

import json
import os
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from torch_triton_ffi import _patches
from torch_triton_ffi._patches import registry
from torch_triton_ffi._patches.registry import Lifetime, wrap_attribute
from torch_triton_ffi.bundle import targets

from helpers import CHECKOUT_PATH, ROOT, run_python


def test_the_page_lists_exactly_the_declared_patches():
    page = (ROOT / "docs/reference/patches.md").read_text()
    rows = re.findall(r"^\| (.*) \| .+ \| (.*) \| (.*) \|$", page, re.MULTILINE)
    declared = [(d.target, d.why, d.lifetime.value) for d in _patches.declarations]
    assert [row for row in rows if row[0] != "What"] == declared
    for path in re.findall(r"\(`(\S+\.py)`\)", page):
        assert (ROOT / "torch_triton_ffi" / path).is_file()


@pytest.fixture(scope="module")
def changes():
    done = run_python(ROOT / "tests/support/patch_workload.py", PYTHONPATH=CHECKOUT_PATH)
    return json.loads(done.stdout.splitlines()[-1])


def test_importing_patches_only_what_the_page_says(changes):
    inductor = "torch._inductor.codecache.FxGraphHashDetails.__init__"
    autograd = "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache.save"
    always = {"sys.meta_path", "torch.ops.tff.__getattr__"}
    assert set(changes["imported"]) - always == {inductor, autograd}


def test_a_workload_leaves_the_permanent_patches_and_no_others(changes):
    permanent = [d.target for d in _patches.declarations if d.lifetime is Lifetime.PROCESS]
    assert sorted(changes["installed"]) == sorted(permanent)
    assert changes["environment"] == []


def test_undoing_restores_everything_so_nothing_is_patched_outside_the_registry(changes):
    assert {
        "logger torch._subclasses.fake_tensor",
        "sys.meta_path",
        "torch.ops.patches.__getattr__",
        "transformers.models.llama.modeling_llama._tff_rope",
        "triton.knobs.runtime_knobs.scope",
        "triton.runtime._allocation._allocator",
        "triton.runtime.autotuner.Autotuner._bench",
        "triton.runtime.jit.JITFunction.run",
    } <= set(changes["used"])
    assert changes["undone"] == []


def test_precompiling_for_another_gpu_restores_torch_and_triton():
    owners = (torch.cuda, type(triton.runtime.driver))
    before = [dict(vars(owner)) for owner in owners]
    with targets.answering_for("sm_75"):
        assert torch.cuda.get_device_capability() == (7, 5)
        assert triton.runtime.driver.active.get_current_target().arch == 75
    for owner, members in zip(owners, before, strict=True):
        assert all(
            vars(owner)[name] is value
            for name, value in members.items()
            if callable(value) or name == "active"
        )


@pytest.fixture
def add(monkeypatch):
    """A patch, in an empty registry, that adds to an object's `value` and then calls `then`."""
    monkeypatch.setattr(registry, "declarations", [])
    monkeypatch.setattr(registry, "_installations", {})

    @registry.patch("value", Lifetime.BLOCK, per_object=True)
    def add(undo, owner, then=lambda: None):
        wrap_attribute(undo, owner, "value", lambda value: value + 1)
        then()

    return add


def test_threads_install_a_patch_once_for_each_object(add):
    owners, barrier = [types.SimpleNamespace(value=0) for _ in range(2)], threading.Barrier(8)

    def install(index):
        barrier.wait(60)
        add.install(owners[index % 2], lambda: threading.Event().wait(0.01))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(install, range(8)))
    assert [owner.value for owner in owners] == [1, 1]
    assert registry.installed() == [add.declaration]
    registry.undo_all()
    assert [owner.value for owner in owners] == [0, 0]
    assert registry.installed() == []


def test_undoing_leaves_an_inherited_attribute_inherited(add):
    derived = type("Derived", (type("Base", (), {"value": 0}),), {})
    with add.applied(derived):
        assert derived.value == 1
    assert "value" not in vars(derived)


def test_a_number_that_a_patch_sets_is_not_taken_for_a_patch_elsewhere(add):
    with add.applied(owner := types.SimpleNamespace(value=0)):
        assert owner.value == 1
        assert not registry.is_replacement(1)


def test_a_temporary_patch_stays_until_the_last_of_overlapping_blocks_ends(add):
    owner = types.SimpleNamespace(value=0)
    first, second = add.applied(owner), add.applied(owner)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert owner.value == 1
    second.__exit__(None, None, None)
    assert owner.value == 0


def test_a_failed_installation_is_undone_and_can_be_repeated(add):
    owner = types.SimpleNamespace(value=0)
    with pytest.raises(ZeroDivisionError):
        add.install(owner, lambda: 1 / 0)
    assert (owner.value, add.is_installed(owner)) == (0, False)
    add.install(owner)
    assert (owner.value, add.is_installed(owner)) == (1, True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_an_installation_gets_the_patch_once(add):
    owner, is_inside, may_end = types.SimpleNamespace(value=0), threading.Event(), threading.Event()
    arguments = (owner, lambda: is_inside.set() or may_end.wait(60))
    (thread := threading.Thread(target=add.install, args=arguments)).start()
    assert is_inside.wait(60)
    if (child := os.fork()) == 0:
        try:
            add.install(owner)
        finally:
            os._exit(0 if owner.value == 1 and add.is_installed(owner) else 1)
    may_end.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

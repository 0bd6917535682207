"""The cache on disk when it is damaged, full, read-only or shared, and builds cut short."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from torch_triton_ffi._native import build, code_cache
from torch_triton_ffi.backends.cpu import toolchain
from torch_triton_ffi.cpp.flags import flags_for

ANSWER = 'extern "C" [[gnu::visibility("default")]] int answer() { return 42; }'

# Like setup.py, this script loads build.py without the package, and so starts quickly.
_BUILDER = """
import ctypes, pathlib, runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
recipe = runpy.run_path(sys.argv[1])["ensure_built"].__globals__
recipe["_SOURCES"] = pathlib.Path(sys.argv[2])
(path,) = recipe["ensure_built"]([recipe["Library"]("tiny", (), (), ())])
print(ctypes.CDLL(str(path)).answer())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder, with the sources of a one-function library beside it."""
    monkeypatch.setenv("TFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/tiny.cc").write_text(ANSWER)
    return tmp_path / "cache"


def build_tiny(version="1"):
    return build.ensure_built([build.Library("tiny", (version,), (), ())])[0]


def start_builder(cache, **environment):
    command = [sys.executable, "-c", _BUILDER, build.__file__, cache.parent]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def start_stuck_builder(cache):
    """Starts a build whose compiler hangs, and returns the builder and the compiler's pid."""
    compiler, started = cache.parent / "stuck-c++", cache.parent / "started"
    compiler.write_text(
        '#!/bin/sh\necho $$ > "$STARTED.new"; mv "$STARTED.new" "$STARTED"\nexec sleep 100\n'
    )
    compiler.chmod(0o755)
    builder = start_builder(cache, CXX=str(compiler), STARTED=str(started))
    while not started.exists():
        assert builder.poll() is None, builder.communicate()
        time.sleep(0.01)
    return builder, int(started.read_text())


def names_in(folder):
    return sorted(name.partition("-")[0] for name in os.listdir(folder))


@pytest.mark.parametrize("variable", ["CXX", "CXXFLAGS"])
def test_an_open_quote_in_a_variable_is_reported(cache, monkeypatch, variable):
    monkeypatch.setenv(variable, "'-O1")
    for attempt in (build_tiny, lambda: toolchain.load(ANSWER)):
        with pytest.raises(build.BuildError, match=f"expected {variable} .*Correct or unset"):
            attempt()


@pytest.mark.parametrize(
    "variable, value",
    [
        ("CXX", " "),
        ("CXX", "c++ -std=gnu++14"),
        ("CXXFLAGS", "-std=c++17 -fno-exceptions -fPIE"),
        ("CXXFLAGS", "-Ofast"),
        ("CXXFLAGS", "-ffast-math -ffinite-math-only"),
    ],
)
def test_flags_meant_for_other_builds_do_no_harm(cache, monkeypatch, variable, value):
    source = """
        extern "C" [[gnu::visibility("default")]] int answer() {
          volatile float zero = 0;
          const float nan = zero / zero;
          return nan != nan ? 42 : 0;
        }"""
    needs = "\nstatic_assert(__cplusplus >= 202002L && __cpp_exceptions);"
    (cache.parent / "tiny/tiny.cc").write_text(source + needs)
    monkeypatch.setenv(variable, value)
    assert ctypes.CDLL(str(build_tiny())).answer() == toolchain.load(source).answer() == 42
    assert "-std=c++17" not in flags_for(False, [], [], []).compile


def test_eight_processes_share_an_empty_cache_and_one_is_killed_in_mid_build(cache):
    victim, compiler = start_stuck_builder(cache)
    others = [start_builder(cache) for _ in range(7)]
    victim.kill()
    victim.communicate()
    try:
        outputs = [other.communicate(timeout=90) for other in others]
    finally:
        os.kill(compiler, signal.SIGKILL)  # it outlives its builder, and must not hold the lock
    assert [answer for answer, _ in outputs] == ["42\n"] * 7
    assert sum("building native code" in notice for _, notice in outputs) == 1
    assert names_in(cache) == ["build.lock", "tff_tiny"]


def test_ctrl_c_stops_the_compiler_and_leaves_nothing(cache):
    builder, compiler = start_stuck_builder(cache)
    time.sleep(1)  # until the builder has recorded the compiler's process
    builder.send_signal(signal.SIGINT)
    assert builder.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    with pytest.raises(ProcessLookupError):
        os.kill(compiler, 0)
    assert names_in(cache) == ["build.lock"]
    assert ctypes.CDLL(str(build_tiny())).answer() == 42


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:5000],
    "one bit": lambda data: data[:4200] + bytes([data[4200] ^ 1]) + data[4201:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_code_is_built_again(cache, damage):
    toolchain.load(ANSWER)
    library, (kernel,) = build_tiny(), (cache / "cpu").iterdir()
    for path in (library, kernel):
        data = path.read_bytes()
        path.unlink()  # the loaded kernel maps this file, so do not overwrite it
        path.write_bytes(damage(data))
    assert ctypes.CDLL(str(build_tiny())).answer() == toolchain.load(ANSWER).answer() == 42
    assert build.read_sealed(library) and build.read_sealed(kernel)


def test_a_cache_that_cannot_be_written(cache):
    """Folders take the place of files and vice versa, because permissions do not stop root."""
    library = build_tiny()
    (cache / "build.lock").unlink()
    (cache / "build.lock").mkdir()
    (cache / "cpu").touch()
    assert build_tiny() == library
    assert toolchain.load(ANSWER).answer() == 42
    with pytest.raises(build.BuildError, match="Set TFF_CACHE_DIR to a writable folder"):
        build_tiny("2")


def test_a_full_disk_leaves_nothing_half_written(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.mkdir()
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(build.BuildError) as raised:
            build_tiny()
        with pytest.raises(OSError):
            code_cache.write(cache / "cpu/kernel.so", bytes(10000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "room on the disk" in str(raised.value)
    assert (names_in(cache), names_in(cache / "cpu")) == (["build.lock", "cpu"], [])
    assert ctypes.CDLL(str(build_tiny())).answer() == 42


def test_the_oldest_files_make_room(cache, monkeypatch):
    monkeypatch.setattr(build, "MAX_LIBRARIES", 2)
    assert [path.exists() for path in list(map(build_tiny, "123"))] == [False, True, True]
    monkeypatch.setattr(code_cache, "MAX_BYTES", 25000)
    for age, name in enumerate("abc"):
        code_cache.write(cache / "cpu" / name, bytes(10000))
        os.utime(cache / "cpu" / name, (age, age))
    assert names_in(cache / "cpu") == ["b", "c"]
    monkeypatch.setattr(code_cache, "MAX_FILES", 2)
    code_cache.write(cache / "cpu/d", b"")
    assert names_in(cache / "cpu") == ["c", "d"]


def test_a_build_spares_the_old_library_that_it_needs(cache, monkeypatch):
    monkeypatch.setattr(build, "MAX_LIBRARIES", 2)
    oldest, other = map(build_tiny, "12")
    needed = build.ensure_built([build.Library("tiny", (version,), (), ()) for version in "13"])
    assert needed[0] == oldest
    assert [path.exists() for path in (*needed, other)] == [True, True, False]


@pytest.mark.parametrize("swapped", ["torch", "apache-tvm-ffi"])
def test_a_swapped_dependency_changes_the_libraries_that_link_it(tmp_path, monkeypatch, swapped):
    def file_names():
        return build.runtime_library().file_name, build.torch_library().file_name

    before = file_names()
    if swapped == "torch":
        (tmp_path / "version.py").write_text("__version__ = '2.99.0'")
        real = build.package_dir
        monkeypatch.setattr(build, "package_dir", lambda n: tmp_path if n == swapped else real(n))
    else:
        (metadata := tmp_path / "apache_tvm_ffi-0.99.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: apache-tvm-ffi\nVersion: 0.99\n")
        monkeypatch.syspath_prepend(tmp_path)
    changed = [old != new for old, new in zip(before, file_names(), strict=True)]
    assert changed == [swapped != "torch", True]

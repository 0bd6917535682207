"""Compiling a host function in C++: its cache, its messages and its files."""

import io
import sys
from pathlib import Path

import pytest

import torch_triton_ffi as tff

from helpers import run_script
from sample_kernels import affine_kernel

QUICK = ["-O0"]
ANSWER = '#include "value.h"\r\nint Answer() { return VALUE + OFFSET; }\r\nTFF_HOST(Answer);\r\n'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Empty, but for the native libraries."""
    from torch_triton_ffi import _native

    _native.bridge()
    (folder := tmp_path / "cache é").mkdir()
    for library in _native.libraries():
        (folder / library.file_name).symlink_to(library.find())
    monkeypatch.setenv("TFF_CACHE_DIR", str(folder))
    return folder


def test_a_source_is_compiled_once_and_again_when_what_it_reads_changes(tmp_path, cache):
    folder = tmp_path / "naïve 漢字 #1 $HOME"
    (folder / "more headers").mkdir(parents=True)
    (source := folder / "my host.cc").write_bytes(b"\xef\xbb\xbf" + ANSWER.encode())
    (folder / "value.h").write_text('#include "deep.h"')
    (header := folder / "more headers/deep.h").write_text("#define VALUE 40")
    options = {"extra_cflags": [*QUICK, "-DOFFSET=2"], "extra_include_paths": [str(header.parent)]}

    def answer_and_compiles(code=source):
        host = tff.wrap([], code, **options)("answer")
        return host(), tff.stats(host).compiles

    assert answer_and_compiles() == (42, 1)
    with open(source, encoding="utf-8", newline="") as file:
        assert answer_and_compiles(file) == (42, 0)
    script = f"""
        import pathlib, torch_triton_ffi as tff
        host = tff.wrap([], pathlib.Path({str(source)!r}), **{options!r})("answer")
        print(host(), tff.stats(host).compiles)
    """
    assert run_script(tmp_path, script).stdout == "42 0\n"
    header.write_text("#define VALUE 50")
    assert answer_and_compiles() == (52, 1)
    (entry,) = (path for path in (cache / "hosts").iterdir() if not path.suffix)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert answer_and_compiles() == (52, 1)


def test_a_compile_error_is_at_the_users_file_and_line(tmp_path):
    (source := tmp_path / 'a "quoted" é.cc').write_bytes(
        b"\xef\xbb\xbf// one\r\n\r\nint x = y;\r\n"
    )
    with pytest.raises(RuntimeError, match=r"(?s)broken: .* é\.cc:3:\d+: error: .*int x = y;"):
        tff.wrap([], source, QUICK)("broken")()


def test_an_error_in_source_text_is_at_its_line_in_python():
    line = sys._getframe().f_lineno
    text = """
        #error my own words
    """
    with pytest.raises(
        RuntimeError, match=rf"test_cpp_build\.py:{line + 2}:\d+: error: .*own words"
    ):
        tff.wrap([], text, ["-E"])("broken")()


@pytest.mark.parametrize(
    "text, error",
    [
        ("", "register a function under LOST_NAME"),
        ("int Absent(); int Lost() { return Absent(); } TFF_HOST(Lost);", "loaded: .*Absent"),
        ('TVM_FFI_STATIC_INIT_BLOCK() { throw std::runtime_error("early"); }', "init .*early"),
    ],
    ids=["registers nothing", "lacks a symbol", "throws while loading"],
)
def test_a_library_that_cannot_serve(text, error):
    with pytest.raises(RuntimeError, match=f"lost: .*{error}"):
        tff.wrap([], io.StringIO(text), QUICK)("lost")()


@pytest.mark.parametrize(
    "arguments, name, error, text",
    [
        (([], ""), 'a"; system("x', ValueError, "can name a macro"),
        (([], ""), lambda: None, ValueError, "can name a macro"),
        (([], "add.cc"), "f", TypeError, "pathlib.Path"),
        (([], Path("absent.cc")), "f", FileNotFoundError, "absent.cc"),
        ((affine_kernel, ""), "f", TypeError, "list of Triton kernels"),
        (([print], ""), "f", TypeError, "list of Triton kernels"),
        (([affine_kernel, tff.jit(affine_kernel)], ""), "f", ValueError, "AFFINE_KERNEL_STUB"),
        (([], "", "-O3"), "f", TypeError, "extra_cflags"),
    ],
)
def test_bad_arguments_are_refused_before_any_compile(arguments, name, error, text):
    with pytest.raises(error, match=f"tff.wrap: .*{text}"):
        tff.wrap(*arguments)(name)


def test_include_paths_hold_our_header_and_what_it_includes():
    for header in ("tff/launch.h", "tvm/ffi/function.h", "dlpack/dlpack.h"):
        assert any(Path(folder, header).is_file() for folder in tff.include_paths())

"""Compiles the C++ source of a host function, caches the library on disk, and loads it."""

import contextlib
import ctypes
import hashlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _frozen, _native
from .._errors import TffRuntimeError
from .._fork import ForkSafeLock
from .._native import build, code_cache
from .flags import Flags
from .source import Source, global_name, line_directive, preamble

# Libraries are loaded one at a time, because each hands over its function through TVM-FFI's global
# registry, under a name that another may share.
_loading = ForkSafeLock()
# The other global names that users' sources have registered.
_registered: set[str] = set()


def _digest_of(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def _headers_in(rule: bytes) -> list[str]:
    """Lists the included headers, from the `make` rule that the compiler writes for `-MMD`."""
    words = re.findall(r"(?:\\[ #]|\S)+", os.fsdecode(rule).replace("\\\n", " "))
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words[2:]]


def _compile(name: str, text: bytes, command: list[str], flags: Flags) -> tuple[bytes, list[str]]:
    """Returns the library's bytes, and the headers and object files that it was built from."""
    with tempfile.TemporaryDirectory(prefix="tff-") as scratch:
        source, rule, library = (Path(scratch, f"host.{kind}") for kind in ("cc", "d", "so"))
        source.write_bytes(text)
        files = ["-MMD", "-MT", "host", "-MF", str(rule), str(source), "-o", str(library)]
        done = build.try_to_run([*command, *files, *flags.link])
        if done.returncode != 0:
            raise build.BuildError(f"{name}: its C++ does not compile.\n{done.stderr[:20000]}")
        print(done.stderr, end="", file=sys.stderr)
        linked = [flag for flag in flags.link if flag.endswith((".a", ".o"))]
        return library.read_bytes(), [*_headers_in(rule.read_bytes()), *linked]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a file lock if it can. The lock only avoids duplicate compiles, so it is optional."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(build.file_lock(path))
        yield


def _library(
    name: str, source: Source, header: bytes, flags: Flags, on_compile: Callable[[], None]
) -> bytes:
    """Returns the library's bytes, from the cache unless one of the files that it used changed."""
    command = [*build.compiler(), *flags.compile]
    command += [f"-iquote{source.folder}"] if source.folder else []
    compiler = code_cache.predefined_macros(tuple(build.compiler()))
    # The key leaves out the source's line number, so editing the Python around it needs no compile.
    key = repr((command, compiler, flags, header, source.text, source.folder and source.file))
    path = build.cache_dir() / "hosts" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with _locked(path.with_suffix(".lock")):
        if entry := code_cache.read(path):
            digests, _, library = entry.partition(b"\n")
            if all(_digest_of(file) == digest for file, digest in json.loads(digests).items()):
                return library
        _frozen.check(name, "compile its C++", "it is not in the cache")
        started = time.time()
        text = header + line_directive(source) + source.text
        library, files = _compile(name, text, command, flags)
        on_compile()
        with contextlib.suppress(OSError):
            inputs = json.dumps({file: _digest_of(file) for file in files})
            # A file that changed during the compile may not match its digest, so nothing is cached
            # then.
            if not any(started < os.path.getmtime(file) <= time.time() for file in files):
                code_cache.write(path, inputs.encode() + b"\n" + library)
        return library


@contextlib.contextmanager
def _replacing_earlier_names() -> Iterator[None]:
    """Lets a source that is loaded again register its global names again, which TVM-FFI refuses."""
    from tvm_ffi import registry

    earlier = {name: registry.get_global_func(name, allow_missing=True) for name in _registered}
    for name in earlier:
        registry.remove_global_func(name)
    before = set(registry.list_global_func_names())
    try:
        yield
    finally:
        added = set(registry.list_global_func_names()) - before
        _registered.update(added)
        for name, function in earlier.items():
            if function is not None and name not in added:
                registry.register_global_func(name, function)


def load_host_function(
    name: str, source: Source, kernels: dict[str, Any], flags: Flags, on_compile: Callable[[], None]
) -> Any:
    """Compiles and loads `source`, and returns the host function that it registers.

    `kernels` maps each kernel's name to the TVM-FFI function that launches it.
    """
    import tvm_ffi

    library = _library(name, source, preamble(name, list(kernels)), flags, on_compile)
    with _loading, _replacing_earlier_names():
        module = _open_copy(name, library)
        try:
            module["tff_initialize"](_native.torch.allocate, list(kernels.values()))
        except Exception as error:
            raise TffRuntimeError(
                f"{name}: a static init block of its C++ failed: {error}"
            ) from None
        finally:
            function = tvm_ffi.get_global_func(global_name(name), allow_missing=True)
            if function is not None:
                tvm_ffi.remove_global_func(global_name(name))
    if function is None:
        raise TffRuntimeError(
            f"{name}: expected its C++ to register a function under {name.upper()}_NAME, but it "
            "did not. End the source with TFF_HOST(YourFunction);"
        )
    return function


def _open_copy(name: str, library: bytes) -> Any:
    """Loads a private copy of `library`, from the cache's folder or else a temporary one.

    Each copy has its own static variables, and so its own kernels. It is never unloaded.
    """
    import tvm_ffi

    for folder in (build.cache_dir() / "hosts", None):
        try:
            with tempfile.TemporaryDirectory(prefix="loading-", dir=folder) as scratch:
                (copy := Path(scratch, "host.so")).write_bytes(library)
                ctypes.CDLL(str(copy))  # unlike TVM-FFI, ctypes reports a missing symbol at once
                return tvm_ffi.load_module(str(copy))
        except OSError as error:
            failure = str(error)
    raise build.BuildError(
        f"{name}: its C++ cannot be loaded: {failure}. For torch's or CUDA's symbols use "
        "torch_wrap, and name other libraries in extra_ldflags."
    )

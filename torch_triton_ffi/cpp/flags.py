"""Finds the headers and libraries for compiling a host function in C++."""

import importlib.metadata
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._native import build

_COMPILE = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden")
_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda")


@dataclass(frozen=True)
class Flags:
    """The compiler's and the linker's arguments. All the fields are part of the cache key."""

    compile: tuple[str, ...]
    link: tuple[str, ...]
    # The packages' versions stand in for their headers, which are too many to hash.
    versions: tuple[str, ...]


def include_paths() -> list[str]:
    """The folders of our C++ headers, and of TVM-FFI's, which they include."""
    return [str(build.INCLUDE_DIR), *map(str, build.runtime_library().include_dirs)]


def _toolkit() -> Path | None:
    """The folder of an installed CUDA toolkit, or None."""
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    homes += [nvcc and str(Path(nvcc).resolve().parent.parent), "/usr/local/cuda"]
    whole = (Path(h) for h in homes if h and Path(h, "include/crt/host_config.h").is_file())
    return next((home.resolve() for home in whole), None)


def _cuda_libraries(toolkit: Path | None) -> list[str]:
    """The paths of the CUDA runtime that torch has loaded and of the driver, where they exist."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = {line[line.index("/") : -1] for line in maps if "/libcudart.so" in line}
    drivers = ["/usr/lib/x86_64-linux-gnu/libcuda.so.1", "/usr/lib64/libcuda.so.1"]
    drivers = [str(toolkit / "lib64/stubs/libcuda.so"), *drivers] if toolkit else drivers
    return [*sorted(loaded)[-1:], *[path for path in drivers if os.path.isfile(path)][:1]]


def flags_for(
    with_torch: bool, cflags: Sequence[str], ldflags: Sequence[str], includes: Sequence[str]
) -> Flags:
    library = build.torch_library() if with_torch else build.runtime_library()
    toolkit = _toolkit()
    cuda = toolkit or build.package_dir("triton") / "backends/nvidia"
    system = [*library.include_dirs, cuda / "include"]
    if not toolkit:  # pip's NVIDIA packages have headers such as cuBLAS's
        system += sorted(build.package_dir("torch").parent.glob("nvidia/*/include"))
    needed = list(map(str, build.runtime_library().link_with))
    if with_torch:
        paths = (build.package_dir("torch") / f"lib/lib{name}.so" for name in _TORCH_LIBRARIES)
        needed += [*(str(path) for path in paths if path.is_file()), *_cuda_libraries(toolkit)]
    return Flags(
        (
            *_COMPILE,
            *(f"-I{path}" for path in (build.INCLUDE_DIR, *map(os.path.abspath, includes))),
            *(f"-isystem{path}" for path in system),
            *build.user_flags(),
            *cflags,
        ),
        ("-shared", "-Wl,--as-needed", *ldflags, *needed),
        (*library.built_against, importlib.metadata.version("triton")),
    )

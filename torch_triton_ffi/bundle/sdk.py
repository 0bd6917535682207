"""Copies out the headers and libraries that a C++ program needs to load a bundle."""

import shutil
from pathlib import Path

from .._native import build


def copy_into(folder: Path, with_torch: bool) -> list[str]:
    """Fills `folder`, and returns the compiler flags that use it.

    At run time the program needs only the folder's `lib`, and libtorch if `with_torch` is set.
    """
    runtime = build.runtime_library()
    libraries = {"libtff.so": runtime}
    if with_torch:
        libraries["libtff_torch.so"] = build.libtorch_library()
    built = dict(zip(libraries, build.ensure_built(list(libraries.values())), strict=True))
    include, lib = folder.absolute() / "include", folder.absolute() / "lib"
    lib.mkdir(parents=True, exist_ok=True)
    for name, path in (built | {path.name: path for path in runtime.link_with}).items():
        (lib / name).unlink(missing_ok=True)  # A running program may have it mapped.
        shutil.copy(path, lib / name)
    for headers in (build.INCLUDE_DIR, *runtime.include_dirs):
        shutil.copytree(headers, include, dirs_exist_ok=True)
    flags = [f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}"]
    # Our libraries find the runtime through TVM-FFI's registry, so no symbol keeps it linked.
    flags += ["-Wl,--no-as-needed", "-ltff", "-ltvm_ffi"]
    if with_torch:
        torch = build.package_dir("torch")
        flags += [f"-isystem{path}" for path in libraries["libtff_torch.so"].include_dirs[1:]]
        flags += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltff_torch"]
        flags += ["-ltorch", "-ltorch_cpu", "-lc10"]
    return flags

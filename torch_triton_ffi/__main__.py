"""The command line, `python -m torch_triton_ffi`: build, info, inspect and sdk."""

import argparse
import importlib.metadata
import platform
import shlex
import sys
from pathlib import Path

import torch

from . import __version__, _native
from ._native import build
from .bundle.listing import listing
from .bundle.sdk import copy_into


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _print_build_state() -> None:
    for library in _native.libraries():
        state = library.find() or "not built; `python -m torch_triton_ffi build` builds it now"
        print(f"{library.name} library: {state}")


def _info() -> None:
    print(f"torch_triton_ffi: {__version__}")
    print(f"python: {platform.python_version()} ({platform.platform()})")
    print(f"torch: {torch.__version__}")
    for distribution in ("triton", "apache-tvm-ffi"):
        print(f"{distribution}: {_version_of(distribution)}")
    for index in range(torch.cuda.device_count()):
        device = torch.cuda.get_device_properties(index)
        print(f"cuda:{index}: {device.name} (sm_{device.major}{device.minor})")
    if torch.cuda.device_count() == 0:
        print("cuda: no device")
    print(f"cache: {build.cache_dir()}")
    _print_build_state()


def _build_now() -> None:
    _native.bridge()
    _print_build_state()


def _inspect(file: str, plans: bool) -> None:
    print("\n".join(listing(file, plans)))


def _sdk(folder: Path, with_torch: bool) -> None:
    print(shlex.join(copy_into(folder, with_torch)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_triton_ffi")
    commands = parser.add_subparsers(required=True, metavar="{build,info,inspect,sdk}")
    parsers = {}
    for name, run, description in (
        ("build", _build_now, "build the native libraries now rather than on first use"),
        ("info", _info, "report versions, devices and the state of the build"),
        ("inspect", _inspect, "list what a bundle holds"),
        ("sdk", _sdk, "copy out what a C++ program needs to load bundles, and print its flags"),
    ):
        parsers[name] = commands.add_parser(name, help=description)
        parsers[name].set_defaults(run=run)
    parsers["inspect"].add_argument("file")
    parsers["inspect"].add_argument(
        "--plans", action="store_true", help="show guards and steps too"
    )
    parsers["sdk"].add_argument("folder", type=Path)
    parsers["sdk"].add_argument(
        "--with-torch", action="store_true", help="for tff::LoadIntoTorch too"
    )
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("run")(**arguments)
    except (build.BuildError, OSError, ValueError) as error:
        sys.exit(f"torch_triton_ffi: {error}")


if __name__ == "__main__":
    main()

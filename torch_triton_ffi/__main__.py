"""`python -m torch_triton_ffi build` and `python -m torch_triton_ffi info`."""

import argparse
import importlib.metadata
import platform
import sys

import torch

from . import __version__, _build, _native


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
    print(f"cache: {_build.cache_dir()}")
    _print_build_state()


def _build_now() -> None:
    try:
        _native.bridge()
    except _build.BuildError as error:
        sys.exit(f"torch_triton_ffi: {error}")
    _print_build_state()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_triton_ffi")
    commands = parser.add_subparsers(required=True, metavar="{build,info}")
    for name, run, description in (
        ("build", _build_now, "build the native libraries now rather than on first use"),
        ("info", _info, "report versions, devices and the state of the build"),
    ):
        commands.add_parser(name, help=description).set_defaults(run=run)
    parser.parse_args().run()


if __name__ == "__main__":
    main()

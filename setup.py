"""Ships the C++ sources, with whichever native libraries this environment can build.

A library that is missing, or was built against other versions, is built on first use.
"""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def load_recipe() -> ModuleType:
    """`_native/build.py` on its own: importing the package would need torch."""
    spec = importlib.util.spec_from_file_location(
        "tff_build", ROOT / "torch_triton_ffi/_native/build.py"
    )
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class BuildWithNativeCode(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "torch_triton_ffi")
        for stale in ("csrc", "lib"):
            shutil.rmtree(package / stale, ignore_errors=True)
        shutil.copytree(ROOT / "csrc", package / "csrc")
        recipe = load_recipe()
        for describe in (recipe.runtime_library, recipe.torch_library):
            try:
                library = describe()
                if built := library.find():
                    (package / "lib").mkdir(exist_ok=True)
                    shutil.copy(built, package / "lib")
                else:
                    recipe.compile_into(package / "lib", [library])
            except recipe.BuildError as error:
                print(f"leaving a native library to be built on first use: {error}")


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(cmdclass={"build_py": BuildWithNativeCode}, distclass=PlatformDistribution)

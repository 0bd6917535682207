"""The rules of the layout in docs/internals/architecture.md, checked on the sources' text."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = "torch_triton_ffi"
# From the top down. The package's own `_` modules lie beneath them all.
LAYERS = re.findall(
    rf"^\| `{PACKAGE}/([a-z]\w*)/?`", (ROOT / "docs/internals/architecture.md").read_text(), re.M
)
# Those modules, in turn, may import `_patches`, which imports only this one of them.
BENEATH_PATCHES = "_fork"
# This module only keeps a path that pickles name, and nothing in the package imports it.
PICKLE_PATHS = {("library/introspect.py", "inspection.stats.Stats")}
# Those of Python and of transformers.
OTHERS_PRIVATE_NAMES = {
    "_at_fork_reinit",
    "_current_frames",
    "_getframe",
    "_make",
    "_norm",
    "_replace",
}
FRAMEWORK_HEADER = re.compile(
    r'^\s*#\s*include\s*[<"]((?:.*/)?(?:(?:torch|ATen|c10|pybind11)/.*|Python\.h))[>"]', re.M
)


def parsed(texts):
    return {path: ast.parse(text) for path, text in texts.items()}


@pytest.fixture(scope="module")
def sources():
    paths = sorted((ROOT / PACKAGE).rglob("*.py"))
    return parsed({path.relative_to(ROOT / PACKAGE).as_posix(): path.read_text() for path in paths})


def layer_of(name):
    """Of a path or a dotted name within the package."""
    return re.split(r"[./]", name)[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports_in(path, tree):
    """The full name of whatever it imports, anywhere, with the name that this binds."""
    package = ".".join((PACKAGE, *Path(path).parent.parts))
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from ((a.name, a.asname or a.name.partition(".")[0]) for a in node.names)
            case ast.ImportFrom():
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((f"{base}.{a.name}", a.asname or a.name) for a in node.names)
            case ast.Constant(str(text)) if re.fullmatch(r"(\.\.|torch\.|triton\.)\w[\w.]*", text):
                yield importlib.util.resolve_name(text, package), None  # as for importlib


def own_imports(sources):
    """Each file with a name that it imports from the package, less the package's own name."""
    for path, tree in sources.items():
        for name, _ in imports_in(path, tree):
            if name.partition(".")[0] == PACKAGE:
                yield path, name.partition(".")[2]


def upward_imports(sources):
    def depth(name):
        layer = layer_of(name)
        if layer in LAYERS:
            return LAYERS.index(layer)
        if layer in ("_patches", BENEATH_PATCHES):
            return len(LAYERS) + 1 + (layer == BENEATH_PATCHES)
        return len(LAYERS) if is_private(layer) else -1

    return {
        (path, name)
        for path, name in own_imports(sources)
        if depth(name) < depth(path) and name != "__version__"
    }


def import_cycle(sources):
    modules = {path.removesuffix(".py").replace("/", "."): path for path in sources}
    sorter = graphlib.TopologicalSorter()
    for path, name in own_imports(sources):
        imported = modules.get(name) or modules.get(name.rpartition(".")[0])
        if imported:
            sorter.add(path, imported)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def private_imports_of_ops(sources):
    """`_compat` only stands for torch's own private names, and `Op` is what `tff.op` returns.

    The `Tff` errors are subclasses of `tff.Error` and a built-in class, as a user could define.
    `library.lowering` only stands for Inductor's table of decompositions.
    """
    public = {name for _, name in own_imports({"__init__.py": sources["__init__.py"]})}
    return {
        (path, name)
        for path, name in own_imports(sources)
        if layer_of(path) == "ops"
        and layer_of(name) not in ("ops", "_compat")
        and name not in {*public, "library.op.Op"}
        and not name.startswith("library.lowering.")
        and not name.startswith("_errors.Tff")
    }


def names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case ast.Attribute(ast.Name("self"), ctx=ast.Store()):
                yield node.attr


def private_names_outside_compat(sources):
    """Types are unknown here, so an attribute that we never define is taken for torch's."""
    known = OTHERS_PRIVATE_NAMES.union(*map(names_defined_in, sources.values()))
    found = set()
    for path, tree in sources.items():
        if layer_of(path) in ("_compat", "_patches"):
            continue
        theirs = [
            pair for pair in imports_in(path, tree) if layer_of(pair[0]) in ("torch", "triton")
        ]
        found |= {(path, name) for name, _ in theirs if any(map(is_private, name.split(".")))}
        bound = {name for _, name in theirs}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                is_ours = node.attr in known or node.attr.startswith("_tff_")
                if not is_ours or layer_of(ast.unparse(node)) in bound:
                    found.add((path, ast.unparse(node)))
    return found


def test_the_table_lists_every_folder(sources):
    folders = {layer_of(path) for path in sources if "/" in path and not is_private(layer_of(path))}
    assert sorted(LAYERS) == sorted(folders)


def test_imports_point_down(sources):
    assert upward_imports(sources) - PICKLE_PATHS == set()


def test_no_files_import_each_other(sources):
    assert import_cycle(sources) == set()


def test_built_in_ops_use_only_the_public_api(sources):
    assert private_imports_of_ops(sources) == set()


def test_private_names_stay_in_compat_and_patches(sources):
    assert private_names_outside_compat(sources) == set()


@pytest.mark.parametrize("folder", ["runtime", "include/tff"])
def test_the_runtime_includes_neither_torch_nor_python(folder):
    texts = {path.name: path.read_text() for path in (ROOT / "csrc" / folder).rglob("*.*")}
    assert texts
    assert [(name, h) for name, text in texts.items() for h in FRAMEWORK_HEADER.findall(text)] == []


@pytest.mark.parametrize(
    "header",
    ["<torch/library.h>", "<ATen/core/Tensor.h>", "<python3.12/Python.h>", '"../torch/dispatch.h"'],
)
def test_a_frameworks_header_is_noticed(header):
    assert FRAMEWORK_HEADER.findall(f"#include <span>\n#include {header}\n") == [header[1:-1]]


@pytest.mark.parametrize(
    ("check", "path", "text"),
    [
        (upward_imports, "plan/new.py", "from ..trace.inputs import Inputs"),
        (upward_imports, "plan/new.py", "def f():\n    from .. import library"),
        (upward_imports, "plan/new.py", "if TYPE_CHECKING:\n    import torch_triton_ffi.trace"),
        (upward_imports, "plan/new.py", "import_module('..trace.inputs', __package__)"),
        (upward_imports, "library/autograd/new.py", "from ... import op"),
        (upward_imports, "_new.py", "from .cpp import flags"),
        (upward_imports, "_patches/new.py", "from .. import _compat"),
        (upward_imports, "_patches/new.py", "from ..kernel import hooks"),
        (upward_imports, "_fork.py", "from . import _patches"),
        (import_cycle, "plan/expr.py", "def f():\n    from .steps import Plan"),
        (private_imports_of_ops, "ops/new.py", "from ..trace.current import refuse_tracing"),
        (private_imports_of_ops, "ops/kernels/new.py", "from ... import _native"),
        (private_names_outside_compat, "nn/new.py", "import torch._dynamo"),
        (private_names_outside_compat, "nn/new.py", "from triton.runtime import _allocation"),
        (private_names_outside_compat, "nn/new.py", "import torch as t\nt._library.utils"),
        (private_names_outside_compat, "nn/new.py", "import_module('torch._inductor')"),
        (private_names_outside_compat, "nn/new.py", "tensor._version"),
    ],
)
def test_a_breach_is_noticed(check, path, text):
    sound = {
        "__init__.py": "from .library.define import op",
        "ops/add.py": "from ..library.define import op",
        "plan/steps.py": "from .expr import Expr",
        "plan/expr.py": "_library = None",
        "_compat/tensors.py": "import torch._C",
    }
    assert not check(parsed(sound))
    assert check(parsed(sound | {path: text}))

"""The docs' code runs, and their output, signatures and links are the real ones.

| Block | Check |
|---|---|
| python | Runs, in its page's namespace. One that starts with `# name.py` runs as a program. |
| text | Is part of what the block before it printed, or of a mistake's message. |
| cpp | Is compiled if it starts with `// name.cc`, and is otherwise an excerpt of an example. |
| sh | A `c++` line runs, or is an example's. Others name real targets, commands and files. |
"""

import ast
import contextlib
import functools
import inspect
import io
import os
import re
import subprocess
import sys
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.__main__ import main

import symptoms
from helpers import CHECKOUT_PATH, ROOT, run_python

README, API = ROOT / "README.md", ROOT / "docs/reference/api.md"
TROUBLESHOOTING = ROOT / "docs/guide/troubleshooting.md"
CONTRIBUTING, ARCHITECTURE = ROOT / "CONTRIBUTING.md", ROOT / "docs/internals/architecture.md"
PAGES = [README, CONTRIBUTING, *sorted((ROOT / "docs").rglob("*.md"))]
CLASSES = ("tff.Error", "tff.FallbackWarning")
CONTINUES = "continues the [README's example]"
FENCE = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        named = re.match(r"(?:#|//) (\w+\.(?:py|cc))\n", self.code)
        return named and named[1]


def name_of(page):
    """A guide and its reference page may share a stem."""
    return page.stem if page.parent == ROOT else f"{page.parent.name}_{page.stem}"


def blocks_of(page):
    text = page.read_text()
    assert not re.search("```|~~~", prose_of(page)), f"{page.name} has an indented or open fence"
    return [
        Block(page, text.count("\n", 0, found.start(2)) + 1, *found.groups())
        for found in FENCE.finditer(text)
    ]


def prose_of(page):
    return FENCE.sub("", page.read_text())


def quotes(quote, text, gap="..."):
    """Whether `text` has the parts between the gaps in order, however they are spaced."""
    parts = (r"\s+".join(map(re.escape, part.split())) for part in quote.split(gap))
    return re.search(".*?".join(parts), text, re.DOTALL) is not None


def is_from_an_example(code):
    sources = (ROOT / "examples").rglob("*.cc")
    return any(quotes(code, source.read_text(), gap="// ...") for source in sources)


def run_in(module, block):
    """Gives what it prints. Triton needs a file, and this one has the page's line numbers."""
    path = Path(f"{block.page.stem}_{block.line}.py").absolute()
    path.write_text(source := "\n" * (block.line - 1) + block.code)
    module.__file__ = str(path)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, path, "exec"), vars(module))
    return printed.getvalue()


def run_as_program(block):
    Path(block.file_name).write_text(block.code)
    arguments = "-W", "error::RuntimeWarning", block.file_name
    return run_python(*arguments, cwd=Path.cwd(), PYTHONPATH=CHECKOUT_PATH).stdout


def help_of(*command):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as text:
        patch.setattr(sys, "argv", ["tff", *command, "--help"])
        with pytest.raises(SystemExit, match="0"):
            main()
    return text.getvalue()


def check_command(line):
    match line.partition(" #")[0].split():
        case ["c++", *_] if is_from_an_example(line):
            pass
        case ["c++", *_]:
            path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
            subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": path})
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line
        case ["python", "-m", "torch_triton_ffi", command, *_]:
            help_of(command)
        case ["python", script, *_]:
            assert (ROOT / script).is_file(), line
        case ["pip", "install", *_, "."]:
            pass  # test_packaging.py installs the checkout
        case _:
            pytest.fail(f"no check knows the command {line!r}")


def message_of(mistake):
    with warnings.catch_warnings(), pytest.raises(Exception) as raised:
        warnings.simplefilter("error", RuntimeWarning)
        mistake()
    return str(raised.value)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=name_of)
@pytest.mark.usefixtures("quick_compiles")
def test_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = sys.modules[f"docs_{name_of(page)}"] = types.ModuleType(f"docs_{name_of(page)}")
    if quotes(CONTINUES, prose_of(page)):
        run_in(module, next(block for block in blocks_of(README) if block.language == "python"))
    outputs = list(map(message_of, symptoms.MISTAKES)) if page == TROUBLESHOOTING else []
    uncompiled = set()
    for block in blocks_of(page):
        match block.language, block.file_name:
            case "python", None:
                outputs = [run_in(module, block)]
            case "python", _:
                outputs = [run_as_program(block)]
            case "text", _:
                assert any(quotes(block.code, text) for text in outputs), f"{block}: {outputs}"
            case "cpp", None:
                assert is_from_an_example(block.code), f"{block} is in no example"
            case "cpp", name:
                Path(name).write_text(block.code)
                uncompiled.add(name)
            case "sh", _:
                for line in block.code.splitlines():
                    check_command(line)
            case _:
                pytest.fail(f"{block}: no check knows the language {block.language!r}")
        if block.language in ("python", "sh"):
            uncompiled = {name for name in uncompiled if name not in block.code}
    assert not uncompiled


def test_the_readmes_op_runs_natively(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("readme")
    (example,) = (block for block in blocks_of(README) if block.language == "python")
    assert "mylib::scale runs natively" in run_in(module, example)
    assert tff.stats(module.scale).python_calls == tff.stats(module.scale).native_calls == 1


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def source_named(path):
    return next((p for p in (ROOT / path, ROOT / "torch_triton_ffi" / path) if p.is_file()), None)


@pytest.mark.parametrize("page", [CONTRIBUTING, ARCHITECTURE], ids=name_of)
def test_the_code_that_a_page_points_to_is_there(page):
    source_path = r"`([\w/]+/\w+\.(?:py|cc|h))`"
    paths = re.findall(source_path, prose_of(page))
    assert paths and [path for path in paths if not source_named(path)] == []
    places = re.findall(rf"`(\w+)`\s+in\s+{source_path}", prose_of(page))
    missing = [
        (name, path)
        for name, path in places
        if not re.search(rf"(class |def |^){name}\b", source_named(path).read_text(), re.M)
    ]
    assert places and missing == []


@pytest.mark.parametrize("page", PAGES[1:], ids=name_of)
def test_every_page_is_listed(page):
    index = CONTRIBUTING if page.parent == ARCHITECTURE.parent else README
    assert page in {target for target, _ in links_of(index)}


def api_entries():
    """The code in the first column of the API page's tables."""
    cells = re.findall(r"^\| (`.*?) \|", API.read_text(), re.MULTILINE)
    return [entry for cell in cells for entry in re.findall("`(.*?)`", cell)]


def test_the_api_page_has_every_public_name():
    public = {f"tff.{name}" for name in tff.__all__ if name != "nn"}
    public |= {f"tff.nn.{name}" for name in tff.nn.__all__}
    named = {entry.partition("(")[0] for entry in api_entries()}
    assert {name for name in named if name.startswith("tff.")} == public


def parameters_of(fn):
    """Without annotations. An op that is a class takes what its forward does, less ctx."""
    if inspect.isclass(definition := getattr(fn, "__wrapped__", None)):
        fn = functools.partial(definition.forward, None)
    return [one.replace(annotation=one.empty) for one in inspect.signature(fn).parameters.values()]


@pytest.mark.parametrize(
    "entry",
    [
        entry
        for entry in api_entries()
        if entry.startswith(("tff.", "op.")) and entry not in CLASSES
    ],
    ids=lambda entry: entry.partition("(")[0],
)
def test_signatures(entry):
    name, parenthesis, rest = entry.partition("(")
    root, *path = name.split(".")
    actual = parameters_of(functools.reduce(getattr, path, {"tff": tff, "op": tff.add}[root]))
    if not parenthesis:  # it has the constructor of torch's module
        assert actual == parameters_of(getattr(torch.nn, path[-1]))
        return
    headers = f"({rest}", inspect.Signature(actual)
    documented, real = (ast.unparse(ast.parse(f"def f{header}: ...")) for header in headers)
    assert documented == real


def test_the_api_page_has_every_command_and_option():
    commands = re.search(r"\{(.*?)\}", help_of())[1].split(",")
    real = {name: set(re.findall(r"--[\w-]+", help_of(name))) - {"--help"} for name in commands}
    lines = [entry for entry in api_entries() if entry.startswith("python -m torch_triton_ffi ")]
    assert {line.split()[3]: set(re.findall(r"--[\w-]+", line)) for line in lines} == real


def test_the_api_page_has_every_environment_variable():
    sources = "".join(path.read_text() for path in Path(tff.__file__).parent.rglob("*.py"))
    read = set(re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', sources))
    assert "TFF_CACHE_DIR" in read and read <= {entry.partition("=")[0] for entry in api_entries()}

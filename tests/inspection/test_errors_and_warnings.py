"""`tff.Error`, `tff.FallbackWarning`, and the warning about repeated traces."""

import ast
import builtins
import pickle
import types
import warnings

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from helpers import ROOT, define, randn
from sample_kernels import affine, launch_affine

SOURCES = {
    path.relative_to(ROOT / "torch_triton_ffi").as_posix(): ast.parse(path.read_text())
    for path in (ROOT / "torch_triton_ffi").rglob("*.py")
}


def writes_its_argument(x: Tensor) -> None:
    launch_affine(x, x)


def traced_while_frozen():
    with tff.frozen():
        define(affine)(randn(2))


MISTAKES = [
    (ValueError, lambda: tff.op("no namespace", affine, mutates_args=())),
    (ValueError, lambda: tff.op("test::unannotated", lambda x: x, mutates_args=())),
    (TypeError, lambda: tff.launcher(3)),
    (TypeError, lambda: tff.stats(3)),
    (IndexError, lambda: tff.softmax(randn(2), 5)),
    (NotImplementedError, lambda: tff.softmax(randn(2, dtype=torch.int32))),
    (RuntimeError, lambda: tff.add(randn(2), randn(3))),
    (RuntimeError, lambda: define(writes_its_argument)(randn(2))),
    (RuntimeError, lambda: tff.launcher(lambda x: x * x.item(), strict=True)(randn(1))),
    (RuntimeError, traced_while_frozen),
]


@pytest.mark.parametrize(("builtin", "mistake"), MISTAKES)
def test_an_error_is_ours_and_of_its_built_in_class(builtin, mistake):
    with pytest.raises(tff.Error) as caught:
        mistake()
    assert isinstance(caught.value, builtin)
    # A DataLoader's worker sends the class of an error to its parent.
    assert pickle.loads(pickle.dumps(type(caught.value))) is type(caught.value)


def test_a_users_own_error_is_not_ours():
    with pytest.raises(ZeroDivisionError) as caught:
        tff.launcher(lambda x: x * (1 // 0))(randn(2))
    assert not isinstance(caught.value, tff.Error)


def test_no_source_file_raises_a_bare_built_in_error():
    # These files catch such errors themselves, or imitate Python's own.
    internal = {"bundle/bindings.py", "trace/numbers.py", "user_code/stack.py"}
    internal |= {"_patches/in_python.py", "trace/data_pointers.py"}
    protocols = ("AttributeError", "SystemExit", "IsADirectoryError")
    found = {
        (path, node.exc.func.id)
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call)
        if isinstance(node.exc.func, ast.Name) and hasattr(builtins, node.exc.func.id)
    }
    assert {pair for pair in found if pair[0] not in internal and pair[1] not in protocols} == set()


def test_a_fall_back_can_be_caught_by_its_class():
    assert issubclass(tff.FallbackWarning, RuntimeWarning)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tff.FallbackWarning)
        with pytest.raises(tff.FallbackWarning, match="data; pass the tensor to the kernel"):
            tff.launcher(lambda x: x * x.item())(randn(1))


def test_every_reason_for_a_fall_back_says_what_to_change():
    """Such a text starts with "it" or "its", and has its remedy after a semicolon."""
    refusals = {"Untraceable", "TraceError", "refuse", "refuse_tracing", "_refuse_if_from_user"}
    refusals |= {"_refuse", "_fallback", "of_function", "OutOfRange"}
    texts = []
    for tree in SOURCES.values():
        assigned = {
            ast.unparse(node.targets[0]): node.value
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign)
        }
        texts += [value for name, value in assigned.items() if name.endswith(".obstacle")]
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args):
            if ast.unparse(call.func).rpartition(".")[2] in refusals:
                first = call.args[0]
                is_constant = isinstance(first, ast.Name) and first.id.isupper()
                texts.append(assigned.get(first.id, first) if is_constant else first)
    literal = [
        ast.unparse(text) for text in texts if isinstance(text, ast.Constant | ast.JoinedStr)
    ]
    assert len(literal) > 60
    assert [text for text in literal if len(text) > 2 and "; " not in text] == []


def repeated(x):
    return x * sum(1 for _ in range(x.shape[0]))


def by_table(x):
    return x * {size: size for size in range(20)}[x.shape[0]]


def by_torch(x):
    return torch.stack(x.unbind())


@pytest.mark.parametrize("host", [repeated, by_table, by_torch])
def test_the_third_trace_names_the_line_that_needs_a_size(host):
    fast = tff.launcher(host, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fast(randn(2)), fast(randn(3))
    with pytest.warns(tff.FallbackWarning, match=r"traced again.*`x.size\(0\)`") as caught:
        fast(randn(4))
    assert (caught[0].filename, caught[0].lineno) == (__file__, host.__code__.co_firstlineno + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fast(randn(5))


def test_the_third_trace_names_the_line_that_needs_a_number_or_a_setting():
    settings = types.SimpleNamespace()
    by_argument = tff.launcher(lambda x, n: x * len(range(n)))
    by_setting = tff.launcher(lambda x: x * len(settings.name))
    with pytest.warns(tff.FallbackWarning) as caught:
        for n in (2, 3, 4):
            settings.name = "a" * n
            by_argument(randn(2), n), by_setting(randn(2))
    first, second = (str(warning.message) for warning in caught)
    assert "needs the exact value of `n`" in first
    assert "it reads `settings.name`, which has changed again" in second


def test_traces_for_other_dtypes_and_branches_give_no_warning():
    fast = tff.launcher(lambda x: x * (1 if x.shape[0] < 4 else 2 if x.shape[0] % 2 else 3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for dtype in (torch.float32, torch.float64, torch.int32):
            for size in (2, 5, 6):
                fast(randn(size, dtype=dtype))
    assert tff.stats(fast).traces == 9

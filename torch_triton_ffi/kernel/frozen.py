"""`tff.frozen`, and the hooks that report Triton's compiles and tuning to it and the log."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .. import _compat, _frozen
from .._patches import in_triton, when_imported


class _Caller(threading.local):
    name: str | None = None
    # The last tuning that was reported. An autotuner times many configs, but is reported once.
    last_tuned: tuple[int, str] | None = None


_caller = _Caller()


class on_behalf_of:
    """A context that names the op to blame for this thread's compiles and tuning."""

    def __init__(self, name: str | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._outer, _caller.name = _caller.name, self._name or _caller.name

    def __exit__(self, *error: object) -> None:
        _caller.name = self._outer


def _is_reported() -> bool:
    """`tff.frozen` forbids everyone's compiles, but the log tells only of ours."""
    return _frozen.is_on() or (_caller.name is not None and _frozen.is_reporting())


def check_compile(kernel_name: str, why: str) -> None:
    """Call this before compiling a kernel. Inside `tff.frozen` it raises or warns."""
    if _is_reported():
        _frozen.check(_caller.name or "Triton", f"compile kernel {kernel_name}", why)


def check_variant(kernel_name: str, new: dict[str, str], earlier: list[dict[str, str]]) -> None:
    """Like `check_compile`, but says how the new variant differs from the closest earlier one.

    Each variant is given as a description of Triton's specialisation for each parameter.
    """
    if not _is_reported():
        return

    def changes_from(old: dict[str, str]) -> list[str]:
        changed = [name for name in new if new[name] != old.get(name)]
        return [f"{name} is {new[name]}, not {old.get(name)}" for name in changed]

    fewest = min(map(changes_from, earlier), key=len, default=["it has no variant yet"])
    check_compile(kernel_name, "; ".join(fewest) or "its options have changed")


def _watching(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(benchmark)
    def watched(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_reported():
            named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
            key = [f"{name}={named[name]}" for name in tuner.keys if name in named]
            dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
            why = f"its key is new ({', '.join(key + list(dict.fromkeys(dtypes)))})"
            if _caller.last_tuned != (id(tuner.fn), why):
                action = f"tune kernel {tuner.base_fn.__name__}"
                _frozen.check(_caller.name or "Triton", action, why)
                _caller.last_tuned = id(tuner.fn), why
        return benchmark(tuner, *args, **kwargs)

    return watched


def _watch_triton() -> None:
    in_triton.kernel_compile.install(functools.partial(_compat.reporting_compiles, check_variant))
    in_triton.autotuner_benchmark.install(_watching)


def watch_triton_if_reporting() -> None:
    """Installs the hooks, unless neither `tff.frozen` nor the log would use them."""
    if _frozen.is_reporting() and not in_triton.autotuner_benchmark.is_installed(_watching):
        with contextlib.suppress(ImportError):  # The program has blocked Triton's import.
            when_imported("triton", _watch_triton)


@contextlib.contextmanager
def frozen(*, warn: bool = False) -> Iterator[None]:
    """Raises on any trace, compile or tuning, on any thread, for as long as the block is open.

    Args:
        warn: Log a warning to the logger "torch_triton_ffi" instead, and do the work.
    """
    _frozen.open_blocks.append(bool(warn))
    try:
        watch_triton_if_reporting()
        yield
    finally:
        _frozen.open_blocks.remove(bool(warn))

"""Runs a Triton autotuner safely from any thread, and finds what it chose and on what basis."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from .. import _compat


def uses_tritons_run(tuner: Any) -> bool:
    """Whether Triton's own `run` chooses the config. An override may depend on anything."""
    from triton.runtime import Autotuner

    return bool(type(tuner).run is Autotuner.run)


class _FirstResultWins(collections.UserDict[Any, Any]):
    """An autotuner's cache, in which threads that tune one key together keep the first result."""

    def __init__(self, results: dict[Any, Any]) -> None:
        self.data = results

    def __setitem__(self, key: Any, config: Any) -> None:
        self.data.setdefault(key, config)


@functools.lru_cache(maxsize=1024)
def _one_call_class(cls: Any) -> Any:
    """A subclass that copies assignments, such as `best_config`, to the shared autotuner."""

    def assign(tuner: Any, name: str, value: Any) -> None:
        cls.__setattr__(tuner, name, value)
        if name != "pre_hook":  # a trace wraps that hook for one call
            setattr(tuner._tff_shared, name, value)

    return type(cls)(cls.__name__, (cls,), {"__setattr__": assign})


def for_one_call(tuner: Any) -> Any:
    """Returns a copy of `tuner` for one call, which no other thread's call can disturb.

    Triton stores a call's arguments, and the copies for `restore_value`, on the autotuner, so two
    threads cannot share one. A lock is no remedy: it would be held while a user's hooks and prune
    functions run, and could deadlock with that user's own locks.
    """
    cls: Any = type(tuner)
    twin = object.__new__(_one_call_class(cls))
    members = vars(twin)
    members.update(vars(tuner), _tff_shared=tuner)
    if uses_tritons_run(tuner):
        members["cache"] = _FirstResultWins(tuner.cache)
    _compat.rebind_restore_hooks(members, twin)
    return twin


def config_of(tuner: Any, launch: dict[str, Any]) -> Any:
    """The config of `tuner` that matches a launch's keyword arguments, or None."""
    # A subclass may keep its results elsewhere, such as in a database.
    cached = tuner.cache.values() if isinstance(tuner.cache, Mapping) else ()
    known: list[Any] = [getattr(tuner, "best_config", None), *tuner.configs, *cached]
    for config in known:
        settings = config.all_kwargs() if hasattr(config, "all_kwargs") else None
        if settings is not None and all(
            k in launch and launch[k] == v for k, v in settings.items()
        ):
            return config
    return None


def declarations_of(tuner: Any) -> tuple[Any, ...]:
    """A snapshot of an autotuner's configs, keys and cache.

    If it differs when a subclass calls Triton's `run`, the subclass has influenced the choice.
    """
    return id(tuner.configs), list(map(id, tuner.configs)), list(tuner.keys), id(tuner.cache)


def deciding_values(tuner: Any, by_key: bool, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The values, apart from dtypes, on which the choice of a config can depend.

    With `by_key` they are the tuning keys. Otherwise they are all the scalars, sizes and strides.
    """
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    if by_key:
        return [named[key] for key in tuner.keys if key in named and len(tuner.configs) > 1]
    return [_numbers_of(value) for name, value in named.items() if name != "grid"]


def _numbers_of(value: Any) -> Any:
    if isinstance(value, _compat.descriptor_classes()):
        return list(value.shape), list(value.strides)
    if isinstance(value, tuple):
        return list(map(_numbers_of, value))
    return (value.shape, value.stride()) if hasattr(value, "stride") else value

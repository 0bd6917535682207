"""What an autotuner chose, and what it went by."""

from typing import Any

from .. import _compat


def is_stock(tuner: Any) -> bool:
    """Whether Triton's own code decides. A subclass's `run` may go by anything."""
    from triton.runtime import Autotuner

    return bool(type(tuner).run is Autotuner.run)


def config_of(tuner: Any, launch: dict[str, Any]) -> Any:
    """The config behind a launch with these keywords, or None."""
    known: list[Any] = [getattr(tuner, "best_config", None), *tuner.configs, *tuner.cache.values()]
    for config in known:
        settings = config.all_kwargs() if hasattr(config, "all_kwargs") else None
        if settings is not None and all(
            k in launch and launch[k] == v for k, v in settings.items()
        ):
            return config
    return None


def declarations_of(tuner: Any) -> tuple[Any, ...]:
    """A subclass that sets any of these on its way to Triton's `run` has had a say."""
    return id(tuner.configs), list(map(id, tuner.configs)), list(tuner.keys), id(tuner.cache)


def deciding_values(tuner: Any, by_key: bool, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the choice can depend on, apart from dtypes."""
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

"""Whether the process may trace, compile and tune. kernel/frozen.py has `tff.frozen`."""

import logging

_log = logging.getLogger("torch_triton_ffi")
# One for each open block, on any thread: whether it only warns.
open_blocks: list[bool] = []


class FrozenError(RuntimeError):
    """Work that belongs in the warm-up was needed after it."""


def is_on() -> bool:
    return bool(open_blocks)


def check(name: str, work: str, why: str) -> None:
    """Call it before the work starts."""
    if not (warns := list(open_blocks)):
        return
    text = f"{name} would have to {work} inside tff.frozen(): {why}."
    if not all(warns):
        raise FrozenError(f"{text} Precompile such a call first, or load a bundle that has it.")
    _log.warning(text.replace("would have", "has", 1))

"""The state behind `tff.frozen()`, which forbids tracing, compiling and tuning after warm-up.

Every trace, compile and tuning is announced here, so this is also where they are logged.

It is in the lowest layer so that every layer can check it. kernel/frozen.py has `tff.frozen`
itself.
"""

import logging

from ._errors import TffRuntimeError

log = logging.getLogger("torch_triton_ffi")
# One entry for each `tff.frozen()` block that is open on any thread: its `warn` argument.
open_blocks: list[bool] = []


class Unserved(TffRuntimeError):
    """A call has no plan or no kernel, and this process may not or cannot make one."""


class FrozenError(Unserved):
    """A call inside `tff.frozen()` needed to trace, compile or tune."""


def remedy_for_models(name: str) -> str:
    """The user of a patched model has never called the built-in op that an error names."""
    if "tff::" not in name:
        return ""
    return (
        " If a model made the call, pass that model to tff.precompile, with dynamic_shapes that "
        "include this input and in the same grad mode and autocast."
    )


def is_on() -> bool:
    return bool(open_blocks)


def is_reporting() -> bool:
    """Whether `check` will use its reason, which may take time to work out."""
    return is_on() or log.isEnabledFor(logging.INFO)


def check(name: str, work: str, why: str) -> None:
    """Raises FrozenError inside `tff.frozen()`, or logs a warning if every open block only warns.

    Call this before the work starts. The message reads "`name` would have to `work` ...: `why`".
    """
    if not (warns := list(open_blocks)):
        log.info("%s has to %s: %s.", name, work, why)
        return
    text = f"{name} would have to {work} inside tff.frozen(): {why}."
    if not all(warns):
        remedy = "Precompile such a call first, or load a bundle that has it."
        raise FrozenError(f"{text} {remedy}{remedy_for_models(name)}")
    log.warning(text.replace("would have", "has", 1))

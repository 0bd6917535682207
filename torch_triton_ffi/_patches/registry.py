"""Installs, lists and undoes patches.

A patch is a function that makes a change, and pushes the reverse of that change on an ExitStack:

    @patch("`Autotuner._bench`", Lifetime.PROCESS)
    def benchmark(undo: ExitStack, wrap: Wrap) -> None:
        '''The first paragraph gives the reason.'''
        wrap_attribute(undo, Autotuner, "_bench", wrap)

`benchmark.install(wrap)` then makes the change once, and `with benchmark.applied(wrap)` makes it
for as long as any thread is inside such a block.
"""

import enum
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec

from .._fork import ForkSafeLock

Arguments = ParamSpec("Arguments")
# Takes an attribute's current value, and returns its replacement.
Wrap = Callable[[Any], Any]


class Lifetime(enum.Enum):
    """How long a patch stays installed. The values are the words in docs/reference/patches.md."""

    PROCESS = "Permanent"
    BLOCK = "Temporary"
    OBJECT = "That object's"


class Declaration(NamedTuple):
    """One row of docs/reference/patches.md, which also says when the patch is installed.

    The text is Markdown.
    """

    target: str
    lifetime: Lifetime
    why: str


declarations: list[Declaration] = []


def declare(target: str, lifetime: Lifetime, why: str) -> Declaration:
    """Lists a patch. Call it directly only for one that other code both makes and ends."""
    declarations.append(declaration := Declaration(target, lifetime, why))
    return declaration


@dataclass
class _Installation:
    undo: ExitStack = field(default_factory=ExitStack)
    is_complete: bool = False
    open_blocks: int = 0


# Oldest first. The int is the id of the patched object, for a patch that has many, and else 0.
_installations: dict[tuple["Patch[...]", int], _Installation] = {}


@dataclass(eq=False)
class Patch(Generic[Arguments]):
    """A declared change that any thread may ask for, and that is made only once.

    Each patch has a lock of its own. With a shared one, a thread whose patch imports Triton could
    deadlock with the thread that is importing Triton and installs another patch as that ends.
    """

    declaration: Declaration
    change: Callable[Concatenate[ExitStack, Arguments], None]
    per_object: bool
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)

    def _key(self, args: tuple[object, ...]) -> tuple["Patch[...]", int]:
        return self, id(args[0]) if self.per_object else 0

    def is_installed(self, *patched_object: object) -> bool:
        installation = _installations.get(self._key(patched_object))
        return installation is not None and installation.is_complete

    def install(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """Makes the change, unless it is in place already. Then the arguments are not used."""
        if self.is_installed(*args):
            return
        with self.lock:
            if self.is_installed(*args):
                return
            key = self._key(args)
            _remove(key)  # A forked child may have inherited half of another thread's change.
            installation = _installations[key] = _Installation()
            try:
                self.change(installation.undo, *args, **kwargs)
                installation.is_complete = True
            except BaseException:
                _remove(key)
                raise

    @contextmanager
    def applied(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[None]:
        """Keeps the change in place until the last such block ends, on whichever thread.

        The lock is free during the block, which may run a user's code.
        """
        key = self._key(args)
        with self.lock:
            self.install(*args, **kwargs)
            installation = _installations[key]
            installation.open_blocks += 1
        try:
            yield
        finally:
            with self.lock:
                installation.open_blocks -= 1
                if installation.open_blocks == 0 and _installations.get(key) is installation:
                    _remove(key)

    def undo(self, *patched_object: object) -> None:
        _remove(self._key(patched_object))


def _remove(key: tuple[Patch[...], int]) -> None:
    with key[0].lock:
        if installation := _installations.pop(key, None):
            installation.undo.close()


def patch(
    target: str, lifetime: Lifetime, per_object: bool = False
) -> Callable[[Callable[Concatenate[ExitStack, Arguments], None]], Patch[Arguments]]:
    """Declares a patch. One that is `per_object` is made once for each first argument."""

    def decorate(change: Callable[Concatenate[ExitStack, Arguments], None]) -> Patch[Arguments]:
        why = (inspect.getdoc(change) or "").partition("\n\n")[0].replace("\n", " ")
        return Patch(declare(target, lifetime, why), change, per_object)

    return decorate


def installed() -> list[Declaration]:
    """The patches that the registry has in place now, oldest first."""
    return list(dict.fromkeys(each.declaration for each, _ in list(_installations)))


def undo_all() -> None:
    """Restores the originals, newest first, because two patches may wrap one method.

    This is for tests and debugging. Existing ops and patched models rely on their patches.
    """
    for key in reversed(list(_installations)):
        _remove(key)


# By their ids, the functions and descriptors that `wrap_attribute` has in place now.
_replacements: dict[int, object] = {}


def is_replacement(value: object) -> bool:
    return id(value) in _replacements


def wrap_attribute(undo: ExitStack, owner: Any, name: str, wrap: Wrap) -> None:
    """Replaces an attribute of a module or class, which may be one that the class inherits."""
    members = dict(vars(owner))
    replacement = wrap(getattr(owner, name))
    setattr(owner, name, replacement)
    # A plain value such as 1 is shared with unrelated code, so its id does not identify a patch.
    if callable(replacement) or hasattr(type(replacement), "__get__"):
        _replacements[id(replacement)] = replacement
        undo.callback(_replacements.pop, id(replacement), None)
    if name in members:
        undo.callback(setattr, owner, name, members[name])
    else:
        undo.callback(delattr, owner, name)


def add_name(undo: ExitStack, namespace: dict[str, Any], name: str, value: object) -> None:
    """Adds a name to a namespace, unless the name has another value there."""
    if namespace.setdefault(name, value) is value:
        undo.callback(namespace.pop, name, None)


def prepend(undo: ExitStack, items: list[Any], item: object) -> None:
    def remove() -> None:
        with suppress(ValueError):  # The list's owner may have reset it.
            items.remove(item)

    undo.callback(remove)
    items.insert(0, item)

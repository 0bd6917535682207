"""Keeps torch.compile from treating an op that draws random numbers as a pure function.

Note [Random ops]
A compiler may merge two equal calls of a pure op, drop one whose result is unused, reorder them,
or run one again in the backward. The tag `nondeterministic_seeded` prevents only some of that, and
a recomputation restores only one of torch's generators. So once an op is known to draw, its calls
become ordered effects whose results are always saved. Each then runs exactly once, as in eager
code, whichever generator it uses.

An op is known to draw if it has that tag, if its code mentions a generator or a random function, or
if it draws while it runs on fake tensors. A real run that draws although none of these showed it
raises if it is part of a compiled graph, because that graph may already be wrong.
"""

import functools
import random
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from .._fork import ForkSafeLock
from ..kernel.arguments import tensors_in, with_tensors
from ..trace.randomness import draws
from ..trace.recording import Recording, SeenCall
from ..trace.torch_writes import written_by
from ..user_code.reachable import Reachable

# Ways to draw that are not named after an ATen op.
_RANDOM_NAMES = {
    *("random", "secrets", "urandom", "uuid4", "default_rng", "Generator", "default_generator"),
    *("default_generators", "distributions", "gumbel_softmax", "dropout1d", "dropout2d"),
    *("dropout3d", "kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"),
    *("trunc_normal_", "orthogonal_", "manual_seed", "set_rng_state"),
}
_RANDOM_MODULES = ("random", "secrets", "numpy.random", "torch.distributions")
_RANDOM_CLASSES = (random.Random, torch.Generator, torch.nn.RReLU, _compat.DropoutModule)
# The qualified names of the overloads that are known to draw.
_random_ops: set[str] = set()
_lock = ForkSafeLock()


def _is_random_name(name: str, mentions_dropout: bool) -> bool:
    """Whether a name in code suggests a draw. Attention draws only if it has dropout."""
    if name in _RANDOM_NAMES:
        return True
    return name in _compat.seeded_aten_names() and (mentions_dropout or "attention" not in name)


def _is_random_object(item: Any) -> bool:
    """Whether an object that code can reach is a generator, or a function or module that draws."""
    if name := _compat.op_name_of(item):
        return name in _random_ops
    if isinstance(item, torch.nn.Module):
        return any(isinstance(module, _RANDOM_CLASSES) for module in item.modules())
    if isinstance(item, types.ModuleType):
        return item.__name__.startswith(_RANDOM_MODULES)
    if isinstance(item, types.BuiltinFunctionType | types.MethodType | types.FunctionType):
        # Such as what `from torch import randint as draw` or `from random import choice` gives.
        if (item.__module__ or "").startswith("torch") and _is_random_name(item.__name__, False):
            return True
        item = getattr(item, "__self__", item)
    owner = item if isinstance(item, type | types.FunctionType) else type(item)
    return isinstance(item, _RANDOM_CLASSES) or str(owner.__module__).startswith(_RANDOM_MODULES)


def _is_generator(item: Any) -> bool:
    """Whether code that reaches this object may draw without one of torch's ops."""
    is_torchs = isinstance(item, torch.nn.Module) or _compat.op_name_of(item)
    return not is_torchs and _is_random_object(item)


def mentions_random_numbers(code: Reachable) -> bool:
    mentions_dropout = any("dropout" in name for name in code.names)
    return any(_is_random_name(name, mentions_dropout) for name in code.names) or any(
        map(_is_random_object, code.objects)
    )


def _drew(call: SeenCall) -> bool:
    """Whether a real call drew, going by its name. A layer such as dropout must be training."""
    is_layer = any(word in call.name for word in ("dropout", "rrelu", "lstm", "gru", "rnn"))
    return _is_random_name(call.name, False) and (not is_layer or "True" in call.scalars)


class _DrawWatch(_compat.TorchDispatchMode):
    """A dispatch mode that calls `on_draw` after each op that draws, whether ATen's or ours."""

    def __init__(self, on_draw: Callable[[], None]) -> None:
        super().__init__()
        self._on_draw = on_draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if draws(func, args, kwargs or {}) or _compat.op_name_of(func) in _random_ops:
            self._on_draw()
        return result


class Randomness:
    """Whether some functions draw random numbers, and the overloads that run those functions.

    An op has one for its forward and one for its backward.
    """

    def __init__(self, op_name: str) -> None:
        self._op_name = op_name
        self._functions: list[Callable[..., Any] | None] = []
        self._overloads: list[_compat.OpOverload] = []
        self._undo: dict[str, Callable[[], None]] = {}
        self._has_read_code = False
        self.draws = False
        # Whether only a real run revealed the draws. Graphs cached before it must not be reused.
        self.was_overlooked = False

    def add(self, overloads: Sequence[_compat.OpOverload], *functions: Any) -> None:
        """Adds functions that may draw, and overloads that become effects if any of them does."""
        self._overloads += (new for new in overloads if new not in self._overloads)
        self._functions += functions
        self._has_read_code = False
        if self.draws or self._is_tagged:
            self._note_draw()

    @property
    def _is_tagged(self) -> bool:
        return any(torch.Tag.nondeterministic_seeded in op.tags for op in self._overloads)

    def check_before_compiling(self) -> bool:
        """Whether the op is known to draw. The code is read only while a graph is being built."""
        if not self._has_read_code and not self.draws and _compat.is_compiling():
            if mentions_random_numbers(Reachable(*self._functions)):
                self._note_draw()
            self._has_read_code = True
        return self.draws

    def can_be_inlined(self) -> bool:
        """Whether a graph of the functions' own calls would make all of their draws.

        Such a graph holds torch's random ops, but would freeze a number from any other generator.
        """
        if not self.check_before_compiling():
            return True
        if self._is_tagged:  # The user knows of a draw, which may be one that no name shows.
            return False
        code = Reachable(*self._functions)
        has_torchs_draws = not code.names.isdisjoint(_compat.seeded_aten_names())
        may_have_others = code.names & _RANDOM_NAMES or any(map(_is_generator, code.objects))
        return has_torchs_draws and not may_have_others

    def before_fake(self) -> None:
        """Call this before the op's fake, which every compiler runs first when it meets a call."""
        if self.check_before_compiling():
            _compat.protect_effects_in_inductor(
                f"{self._op_name} draws random numbers, which a replay might not draw again"
            )

    def watching(self, fake: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a fake that runs the real functions on fake tensors, so as to notice its draws."""

        @functools.wraps(fake)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.draws or not _compat.is_compiling():
                return fake(*args, **kwargs)
            with _DrawWatch(self._note_draw):
                return fake(*args, **kwargs)

        return watched

    def check_real_run(self, real: Recording) -> None:
        """Notices the draws of a real run, and raises if a compiled graph may have missed them.

        This goes by the thread's own torch calls and not by the generators' states, because any
        thread can advance a generator.
        """
        if self.draws or not any(map(_drew, real.calls)):
            return
        code = Reachable(*self._functions)
        self.was_overlooked = self._has_read_code or not mentions_random_numbers(code)
        self._note_draw()
        if not self.was_overlooked:
            return
        if self._has_read_code:  # Then a graph has been built with the op.
            _compat.forget_compiled_code()
        if _compat.is_in_compiled_graph():
            raise TffRuntimeError(
                f"{self._op_name}: expected to know before torch.compile ran that the op draws "
                "random numbers, but only this call showed it, so the compiled graph may have "
                "merged or repeated its calls. Pass tags=[torch.Tag.nondeterministic_seeded] to "
                "tff.op, or call the op once before compiling."
            )

    def _note_draw(self) -> None:
        with _lock:
            for op in self._overloads:
                if (name := _compat.op_name_of(op) or "") not in self._undo:
                    self._undo[name] = _compat.make_effectful(op, self.functionalize)
                    _random_ops.add(name)
            self.draws = True

    def release(self) -> None:
        """Removes the effects, so that a later op with the same name starts out pure."""
        with _lock:
            self._overloads = []
            while self._undo:
                name, undo = self._undo.popitem()
                _random_ops.discard(name)
                undo()

    def functionalize(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Runs in place of functionalization's own handling of a call."""
        if not self.draws:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        if not _compat.can_record_effects(mode):
            raise TffRuntimeError(
                f"{self._op_name}: expected an op that draws random numbers to be called where "
                "torch.compile can keep its calls in order, but it is inside a construct such as "
                "torch.cond or a nested compile region. Call it outside that, or draw the seed "
                "outside the op and pass it in."
            )
        with _compat.never_recomputed():
            if not any(map(_compat.is_written, _compat.schema_of(op).arguments)):
                return mode.__torch_dispatch__(op, types, args, kwargs)
            # Torch gives no effect to an op that writes to its arguments. So the call goes between
            # two effects: it depends on the first, and the second depends on it.
            written = written_by(op, args, kwargs)
            with mode:
                for tensor in written:
                    tensor.copy_(_fence(tensor))
                if not written:  # The arguments that the op writes are optional, and all None.
                    args = with_tensors(args, map(_fence, tensors_in(args)))
            result = mode.__torch_dispatch__(op, types, args, kwargs)
            with mode:
                for tensor in (*written, *tensors_in(result)):
                    _keep(tensor)
            return result


def _define_effect(name: str, schema: str, kernel: Callable[..., Any]) -> _compat.OpOverload:
    """Defines a helper op whose calls torch.compile keeps, and keeps in order."""
    _library.define(name + schema)
    _library.impl(name, _compat.never_compiled(kernel), "CompositeExplicitAutograd")
    return _compat.add_ordered_effect(_compat.lookup_overload(f"tff::{name}"))


_library = torch.library.Library("tff", "FRAGMENT")
_fence = _define_effect("_copy_in_order", "(Tensor x) -> Tensor", lambda x: x.clone())
_keep = _define_effect("_use_in_order", "(Tensor x) -> ()", lambda x: None)

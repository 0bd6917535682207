"""`tff.load`."""

import os
from collections.abc import Callable
from typing import Any

from .. import _compat, _native
from .._fork import ForkSafeLock
from ..autograd import layout as layouts
from ..autograd.formula import Formula
from ..kernel.parameters import Record
from ..launchers.define import Launcher, launchers
from ..library.define import QUALIFIED_NAME
from ..library.op import Op
from ..runtime import late_definitions
from ..runtime.observation import note_call_of
from ..runtime.plan_cache import PrecompiledPlan
from . import bindings, sourceless
from .fakes import BundledPlan
from .file import OpenBundle, Refusal
from .functions import ROLES, handlers_of
from .sources import BUILT_IN, first_change, sources_of

_one_at_a_time = ForkSafeLock()


class Functions(dict[str, Any]):
    """An op is also found by what follows its ::, if no other has that."""

    def _ending_in(self, key: object) -> list[Any]:
        return [function for name, function in self.items() if name.endswith(f"::{key}")]

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(f"expected one of {list(self)}, but got {key!r}")
        return self._ending_in(key)[0]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._ending_in(key)) == 1

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The functions of a bundle by name. Its ops are registered, with fakes and gradients.

    It needs neither Triton nor their source. A function that is defined already gains the bundle's
    plans, if they were made from the same source. If it raises, nothing has changed.

    A bundle is native code: load only one that you would trust as a shared library.
    """
    bundle = OpenBundle(path)
    _native.bundle.check_targets(bundle.handle)
    entries, new_ops = bundle.manifest["functions"], list[Op]()
    with _one_at_a_time:
        try:
            functions = [_already_defined(bundle, entry) for entry in entries]
            _check_calls(bundle)
            for position, entry in enumerate(entries):
                if functions[position] is None and "schema" in entry:
                    new_ops.append(op := sourceless.define_op(entry))
                    functions[position] = op
            ready = [
                f or sourceless.define_launcher(e) for f, e in zip(functions, entries, strict=True)
            ]
            additions = [_prepared(bundle, *pair) for pair in enumerate(ready)]
        except BaseException as error:
            for op in new_ops:
                _compat.undefine(op)
            if isinstance(error, Refusal) or not isinstance(error, Exception):
                raise
            why = f"it is malformed: {type(error).__name__}: {error}. Save it again."
            raise bundle.refusal(why) from error
        for add in additions:
            add()
    pairs = zip(entries, ready, strict=True)
    return Functions({e["name"]: f for e, f in pairs if "is_for_compiled_backward" not in e})


def _already_defined(bundle: OpenBundle, entry: Record) -> Op | Launcher | None:
    name = entry["name"]
    if "schema" not in entry:
        return _launcher_for(bundle, entry)
    if not QUALIFIED_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no op's name")
    schema, existing = _compat.parse_schema(name + entry["schema"]), _compat.schema_named(name)
    if existing is None:
        return None
    op = _compat.find_custom_op(name)
    if not isinstance(op, Op):
        raise bundle.refusal(f"{name} is defined already, and not by tff.op. Rename one of them.")
    ours = (
        sourceless.defined[op][0] if op in sourceless.defined else sources_of(op, entry["inlined"])
    )
    # A built-in op means the same in every release.
    change = None if BUILT_IN in ours else first_change(entry["sources"], ours)
    if str(existing) != str(schema):
        change = "schema"
    elif entry["has_gradient"] != (op._gradient is not None):
        change = "backward"
    if change:
        raise _other_source(bundle, name, change)
    return op


def _launcher_for(bundle: OpenBundle, entry: Record) -> Launcher | None:
    """Launchers may share a name, so one with the bundle's source is enough."""
    change = None
    for launcher in list(launchers):
        if launcher._name == entry["name"] and launcher._handler.has_source:
            change = first_change(entry["sources"], sources_of(launcher, entry["inlined"]))
            if change is None:
                return launcher
    if change:
        raise _other_source(bundle, entry["name"], change)
    return None


def _other_source(bundle: OpenBundle, name: str, change: str) -> Refusal:
    return bundle.refusal(
        f"{name} is defined already, from other source than the bundle's: its {change} "
        "differs. Save the bundle again, or load it in a process that does not define the function."
    )


def _has_same_callees(entry: Record, function: Op | Launcher) -> bool:
    if not (entry["inlined"] and function._handler.has_source):
        return True
    ours = sources_of(function, entry["inlined"])
    return BUILT_IN in ours or first_change(entry["sources"], ours) is None


def _check_calls(bundle: OpenBundle) -> None:
    entries = bundle.manifest["functions"]
    own = {entry["name"] for entry in entries}
    if len(own) != len(entries):
        raise ValueError("two functions have one name")
    for entry in entries:
        steps = (step for role in ROLES for plan in entry[role] for step in plan["steps"])
        for name, overload in {(step["op"], step["overload"]) for step in steps if "op" in step}:
            if name not in own and _compat.schema_named(name, overload) is None:
                raise bundle.refusal(
                    f"{entry['name']} calls {name}, which is not defined. Import the module that "
                    "defines it first."
                )


def _formula_for(entry: Record, function: Op | Launcher) -> tuple[Formula | None, bool]:
    """What the bundle's contexts belong to, and whether that is the function's own."""
    if isinstance(function, Launcher):
        return function._backward.formula if function._backward else None, True
    if function._gradient is None:
        return None, True
    if (
        BUILT_IN in entry["sources"]
        and entry["sources"] != sources_of(function)
        and function._handler.has_source
    ):
        # Another release's forward may keep other things than our backward reads.
        fakes = sourceless.fakes_for(entry["name"], entry["schema"])
        return sourceless.formula_without_source(entry["name"], fakes), False
    return function._gradient.formula, True


def _bindings(entry: Record, function: Op | Launcher) -> Record:
    formula, is_own = _formula_for(entry, function)
    gradient = getattr(function, "_gradient", None)
    found: Record = {}
    for index, text in enumerate(entry["contexts"]):
        assert formula is not None
        layout = layouts.from_text(entry["name"], formula, text)
        names = gradient.backward.names_of(layout) if gradient else [layout.number]
        found[bindings.context_number(index)] = layout.number
        for is_new in (False, True):
            found[bindings.context_argument(index, is_new)] = [
                f"'{name}'" for name in names[: None if is_new else 1]
            ]
    if isinstance(function, Launcher):
        for index, shape in enumerate(entry["shapes"]):
            found[bindings.shape_number(index)] = bindings.number_of_shape(
                function._handler.shapes, shape
            )
    for name in {a["is"][0] for role in ROLES for plan in entry[role] for a in plan["arguments"]}:
        if name.startswith(prefix := bindings.needs_argument("")):
            # Compiled code adds what it expects of ctx, which a plan's guards see to.
            head = name.removeprefix(prefix)
            found[name] = [f"'{head}'", f"'{head}|*"][: 1 + is_own]
        elif name.startswith("@") and name not in found:
            found[name] = [f"constant {id(bindings.object_named(name))}"]
    return found


def _prepared(bundle: OpenBundle, position: int, function: Op | Launcher) -> Callable[[], None]:
    """A function that gives `function` its plans, and cannot fail."""
    from ..plan.loaded import take_entry_ids

    entry = bundle.manifest["functions"][position]
    function._go_native()
    bound, handlers, plans = _bindings(entry, function), handlers_of(function), {}
    for role in handlers:
        first = take_entry_ids(len(entry[role]))
        handles = _native.bundle.plans(bundle.handle, position, role, bound, first)
        pairs = enumerate(zip(handles, entry[role], strict=True), first)
        plans[role] = {
            id_: PrecompiledPlan(handle, str(plan["text"])) for id_, (handle, plan) in pairs
        }
    inlined = list(map(str, entry["inlined"]))

    def add() -> None:
        for name in inlined:
            note_call_of(name)
        # Another thread may have redefined one of those since the check. From here on, that shows.
        epochs = {role: handler.cache.epoch for role, handler in handlers.items()}
        if not _has_same_callees(entry, function):
            return
        late_definitions.loaded_functions.add(function)
        if isinstance(function, Launcher) and not function._handler.has_source:
            late_definitions.sourceless_launcher_names.add(entry["name"])
        for role, handler in handlers.items():
            with handler.cache.unchanged_since(epochs[role]) as is_current:
                if is_current or not handler.has_source:
                    handler.cache.add_precompiled(plans[role])
            if fake := sourceless.defined.get(function, ({}, {}))[1].get(role):
                fake.plans += (BundledPlan(plan, bound) for plan in entry[role])
                fake.value.append(bundle.digest)

    return add

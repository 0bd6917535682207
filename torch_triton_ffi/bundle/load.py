"""`tff.load`, which gives a bundle's plans to its functions, and defines any that are missing."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from .. import _compat, _native
from .._errors import TffKeyError, TffValueError
from .._fork import ForkSafeLock
from ..autograd.backward_arguments import encodings_served, formulas_of
from ..autograd.layout import layout_with
from ..kernel.parameters import Record
from ..launchers.define import Launcher, launchers
from ..library.define import QUALIFIED_NAME
from ..library.gradients.kernels import OtherRelease
from ..library.gradients.request import GradRequest
from ..library.op import Op
from ..runtime import late_definitions
from ..runtime.observation import note_call_of
from ..runtime.plan_cache import PrecompiledPlan
from . import bindings, sourceless
from .fakes import BundledPlan
from .file import BundleError, OpenBundle
from .functions import FORWARD_PLANS, ROLES, handlers_of
from .sources import BUILT_IN, first_change, sources_of

_one_at_a_time = ForkSafeLock()


class Functions(dict[str, Any]):
    """A bundle's functions by name. "scale" also finds "mylib::scale", unless that is ambiguous."""

    def _ending_in(self, key: object) -> list[Any]:
        return [function for name, function in self.items() if name.endswith(f"::{key}")]

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise TffKeyError(f"expected one of {list(self)}, but got {key!r}")
        return self._ending_in(key)[0]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._ending_in(key)) == 1

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Loads a bundle, and returns its functions by name.

    Its ops are registered, with their fakes and gradients. That needs neither Triton nor their
    source. A function that is defined already gains the bundle's plans, if they were made from the
    same source. If `load` raises, nothing has changed.

    A bundle is native code: load only one that you would trust as a shared library.
    """
    bundle = OpenBundle(path)
    _native.bundle.check_targets(bundle.handle)
    entries = bundle.manifest["functions"]
    functions, new_ops = list[Op | Launcher](), list[Op]()
    with _one_at_a_time:
        try:
            existing = [_already_defined(bundle, entry) for entry in entries]
            _check_calls(bundle)
            for entry, function in zip(entries, existing, strict=True):
                if function is None and "schema" in entry:
                    new_ops.append(function := sourceless.define_op(entry))
                functions.append(function or sourceless.define_launcher(entry))
            additions = [_prepared(bundle, *pair) for pair in enumerate(functions)]
        except BaseException as error:
            for op in new_ops:
                _compat.undefine(op)
            if isinstance(error, BundleError) or not isinstance(error, Exception):
                raise
            why = f"it is malformed: {type(error).__name__}: {error}. Save it again."
            raise bundle.error(why) from error
        for add in additions:
            add()
    pairs = zip(entries, functions, strict=True)
    return Functions({e["name"]: f for e, f in pairs if "is_for_compiled_backward" not in e})


def _already_defined(bundle: OpenBundle, entry: Record) -> Op | Launcher | None:
    """This process's function for `entry`, if it has one. Raises if its source differs."""
    name = entry["name"]
    if "schema" not in entry:
        return _launcher_for(bundle, entry)
    if not QUALIFIED_NAME.fullmatch(name):
        raise TffValueError(f"{name!r} is no op's name")
    schema, existing = _compat.parse_schema(name + entry["schema"]), _compat.schema_named(name)
    if existing is None:
        return None
    op = _compat.find_custom_op(name)
    if not isinstance(op, Op):
        raise bundle.error(f"{name} is defined already, and not by tff.op. Rename one of them.")
    origin = sourceless.defined.get(op)
    ours = origin.sources if origin else sources_of(op, entry["inlined"])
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
            ours = sources_of(launcher, entry["inlined"])
            change = None if BUILT_IN in ours else first_change(entry["sources"], ours)
            if change is None:
                return launcher
    if change:
        raise _other_source(bundle, entry["name"], change)
    return None


def _other_source(bundle: OpenBundle, name: str, change: str) -> BundleError:
    return bundle.error(
        f"{name} is defined already, from other source than the bundle's: its {change} "
        "differs. Save the bundle again, or load it in a process that does not define the function."
    )


def _has_same_callees(entry: Record, function: Op | Launcher) -> bool:
    """Whether the ops that are inlined in the bundle's plans still have the bundle's source."""
    if not (entry["inlined"] and function._handler.has_source):
        return True
    ours = sources_of(function, entry["inlined"])
    return BUILT_IN in ours or first_change(entry["sources"], ours) is None


def _check_calls(bundle: OpenBundle) -> None:
    """Raises if a plan calls an op that is neither in the bundle nor defined."""
    entries = bundle.manifest["functions"]
    own = {entry["name"] for entry in entries}
    if len(own) != len(entries):
        raise TffValueError("two functions have one name")
    for entry in entries:
        steps = (step for role in ROLES for plan in entry[role] for step in plan["steps"])
        for name, overload in {(step["op"], step["overload"]) for step in steps if "op" in step}:
            if name not in own and _compat.schema_named(name, overload) is None:
                raise bundle.error(
                    f"{entry['name']} calls {name}, which is not defined. Import the module that "
                    "defines it first."
                )


def _is_from_other_release(entry: Record, function: Op | Launcher) -> bool:
    """Whether `function` is a built-in op with a formula, and the bundle's has other source."""
    is_built_in = BUILT_IN in entry["sources"] and function._handler.has_source
    return is_built_in and entry["has_gradient"] and entry["sources"] != sources_of(function)


def _bindings(entry: Record, function: Op | Launcher, other: OtherRelease | None) -> Record:
    """This process's value for each name in the entry's plans. See bindings.py."""
    own: Any = function._backward if isinstance(function, Launcher) else function._gradient
    owner = other or own  # It has the formula that the entry's contexts belong to.
    found: Record = {}
    for index, text in enumerate(entry["contexts"]):
        assert owner is not None
        layout = layout_with(entry["name"], owner.formula, text)
        found[bindings.context_number(index)] = layout.number
        for is_new in (False, True):
            spellings = [f"'{name}'" for name in encodings_served(layout, is_new)]
            found[bindings.context_argument(index, is_new)] = spellings
    if isinstance(function, Launcher):
        shapes = function._handler.shapes
        for index, shape in enumerate(entry["shapes"]):
            found[bindings.shape_number(index)] = bindings.number_of_shape(shapes, shape)
    for name in {a["is"][0] for role in ROLES for plan in entry[role] for a in plan["arguments"]}:
        if name.startswith(prefix := bindings.needs_argument("")):
            found[name] = _request_spellings(GradRequest.decode(name.removeprefix(prefix)), other)
        elif name.startswith("@") and name not in found:
            found[name] = [f"constant {id(bindings.object_named(name))}"]
    return found


def _request_spellings(request: GradRequest, other: OtherRelease | None) -> list[str]:
    """The spellings under which eager and compiled calls may use a forward plan for `request`."""
    if other:
        compiled = f"'{dataclasses.replace(request, bundle=other.digest).encode()}'"
    else:
        # The * matches whatever a graph expects of `ctx`, because the plan's guards see to that.
        compiled = f"'{dataclasses.replace(request, expected='*').encode()}"
    return [f"'{request.encode()}'", compiled]


def _prepared(bundle: OpenBundle, position: int, function: Op | Launcher) -> Callable[[], None]:
    """Does all that may fail, and returns a function that then gives `function` its plans."""
    from ..plan.loaded import take_entry_ids

    entry = bundle.manifest["functions"][position]
    function._go_native()
    origin = sourceless.defined.get(function)
    fakes, other = origin.fakes if origin else {}, None
    if _is_from_other_release(entry, function):
        # See Note [Another release's ctx] in library/gradients/kernels.py.
        fakes = sourceless.fakes_for(entry["name"], entry["schema"])
        formula = sourceless.formula_without_source(entry["name"], fakes)
        formulas_of(entry["name"]).append(formula)
        other = OtherRelease(str(bundle.digest), formula, [])
    bound, handlers, plans = _bindings(entry, function, other), handlers_of(function), {}
    for role in handlers:
        first = take_entry_ids(len(entry[role]))
        handles = _native.bundle.plans(bundle.handle, position, role, bound, first)
        pairs = zip(handles, entry[role], strict=True)
        loaded = (PrecompiledPlan(handle, str(plan["text"])) for handle, plan in pairs)
        plans[role] = dict(enumerate(loaded, first))
    inlined = list(map(str, entry["inlined"]))

    def add() -> None:
        for name in inlined:
            note_call_of(name)
        # Another thread may have redefined an inlined op since the sources were compared. So they
        # are compared again, and from here on a redefinition changes the epoch.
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
            if fake := fakes.get(role):
                fake.plans += (BundledPlan(plan, bound) for plan in entry[role])
                fake.value.append(bundle.digest)
        if other and isinstance(function, Op) and function._gradient:
            other.plan_ids.extend(plans[FORWARD_PLANS])
            function._gradient.other_releases[other.digest] = other

    return add

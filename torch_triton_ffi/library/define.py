"""`tff.op`: checks a definition, and makes its Op."""

import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, TypedDict, overload

import torch
from typing_extensions import Unpack

from .._errors import TffTypeError, TffValueError
from .._signatures import P, R
from ..autograd.aliases import detached, presented
from ..autograd.context import Context, flags_of
from ..autograd.formula import formula_of_class, is_function_class, overridden
from ..autograd.policy import OP_POLICY
from ..direct.function import NativeFunction
from ..kernel.arguments import tensors_in, with_tensors
from ..runtime.late_definitions import warning_of_dropped_plans
from ..runtime.options import RunOptions
from ..user_code.reach import standing_for
from .compile_cache import extend_compile_cache_keys
from .function_op import FunctionOp
from .op import DeviceTypes, Op, OpOptions, as_list, replacing
from .schema import check_differentiable, checked_schema

QUALIFIED_NAME = re.compile(r"[A-Za-z_]\w*::[A-Za-z_]\w*", re.ASCII)

extend_compile_cache_keys()


class _Options(TypedDict, total=False):
    device_types: DeviceTypes
    schema: str | None
    tags: Sequence[torch.Tag] | None
    strict: bool
    graphs: bool | None
    inline: bool


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: type) -> Op: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, fn: Callable[P, R]) -> Op[P, R]: ...


Names = str | Iterable[str]


@overload
def op(
    name: str, fn: None = None, /, *, mutates_args: Names, **options: Unpack[_Options]
) -> _Decorator: ...
@overload
def op(  # type: ignore[overload-overlap]
    name: str, fn: type, /, *, mutates_args: Names, **options: Unpack[_Options]
) -> Op: ...
@overload
def op(
    name: str, fn: Callable[P, R], /, *, mutates_args: Names, **options: Unpack[_Options]
) -> Op[P, R]: ...
def op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Sequence[torch.Tag] | None = None,
    strict: bool = False,
    graphs: bool | None = None,
    inline: bool = False,
) -> Any:
    """Registers a Triton host function as `torch.ops.<namespace>.<name>`, launched from C++.

    On a call that no plan serves yet, the function's body runs once for real and again on fake
    tensors. After that it runs only if a global, an attribute or a setting that it read changes.

    Args:
        name: "namespace::name". Defining a name again replaces the op.
        fn: The host function, an `autograd.Function` class, what `tff.wrap` gives or a
            `tvm_ffi.Function`. Omit it to use `op` as a decorator.
        mutates_args: The names of the arguments that it writes, or "unknown" for all of them.
        device_types: The device types that it serves. By default, all.
        schema: Such as "(Tensor x, float eps) -> Tensor". By default, taken from its annotations.
        tags: `torch.Tag`s for the op.
        strict: Raise where a call would otherwise fall back to Python.
        graphs: By default, its kernel launches are replayed as CUDA graphs. True captures its
            matmuls and other torch calls too. False launches one by one.
        inline: Show torch.compile and AOTInductor the function's body instead of the op, so that
            its torch calls fuse with their neighbours. Eager calls stay as they are.
    """
    if not isinstance(name, str) or not QUALIFIED_NAME.fullmatch(name):
        raise TffValueError(
            f"tff.op: expected a name of the form 'namespace::name', but got {name!r}. Write "
            "@tff.op('mylib::my_op', mutates_args=())."
        )
    for device_type in filter(None, as_list(device_types)):
        try:
            torch.device(device_type)
        except RuntimeError:
            raise TffValueError(
                f"{name}: expected device_types such as 'cuda' or 'cpu', but got {device_type!r}."
            ) from None
    is_collection = isinstance(tags, Collection | None)
    if not is_collection or not all(isinstance(tag, torch.Tag) for tag in tags or ()):
        raise TffTypeError(
            f"{name}: expected 'tags' to be a sequence of torch.Tag, but got {tags!r}. Write "
            "tags=[torch.Tag.pointwise], for example."
        )
    mutated = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)
    module = sys._getframe(1).f_globals.get("__name__", "")
    if not isinstance(inline, bool):
        raise TffTypeError(
            f"{name}: expected 'inline' to be True or False, but got {inline!r}. Pass inline=True "
            "to let a compiler see the function's body."
        )
    run_options = RunOptions.checked(name, strict, graphs)
    options = OpOptions(module, device_types, tags, run_options, inline)

    def register(fn: Callable[..., Any]) -> Op:
        with warning_of_dropped_plans(name), replacing(name):
            if is_function_class(fn):
                return register_class(fn)
            if isinstance(fn, getattr(sys.modules.get("tvm_ffi"), "Function", ())):
                return register_native(NativeFunction(name, None, lambda on_compile: fn))
            return register_native(fn) if isinstance(fn, NativeFunction) else register_function(fn)

    def register_function(fn: Callable[..., Any]) -> Op:
        if not callable(fn) or isinstance(fn, type):
            raise TffTypeError(
                f"{name}: expected a host function, but got {fn!r}. Pass a function or an "
                "autograd.Function class."
            )
        text = checked_schema(name, fn, mutated, schema)
        return Op(name, text, fn, fn, options)

    def register_native(fn: NativeFunction) -> Op:
        if inline:
            raise TffValueError(
                f"{name}: expected a function in Python, for inline=True, but got a TVM-FFI "
                "function, whose body a compiler cannot see. Drop inline=True."
            )
        if not (schema or fn._stub):
            raise TffTypeError(
                f"{name}: expected a schema, for a function with no annotated stub. Pass one such "
                "as schema='(Tensor x) -> Tensor'."
            )
        text = checked_schema(name, fn._stub or fn, mutated, schema)
        return FunctionOp(name, text, fn, fn, options)

    def register_class(cls: type) -> Op:
        if mutated:
            raise TffValueError(
                f"{name}: expected mutates_args=() for an autograd.Function, because an op that "
                f"writes its arguments can have no backward, but got {mutates_args!r}. Write to "
                "clones, and return them."
            )
        host_function = _host_function_of_class(name, cls)
        text = checked_schema(name, _prototype_of(host_function), mutated, schema)
        check_differentiable(name, text)
        defined = Op(name, text, host_function, cls, options)
        vars(defined)["__signature__"] = inspect.signature(host_function)
        if formula := formula_of_class(cls):
            defined._use_formula(formula)
        if vmap := overridden(cls, "vmap"):
            defined.register_vmap(vmap)
        return defined

    return register if fn is None else register(fn)


def _host_function_of_class(op_name: str, cls: type) -> Callable[..., Any]:
    """A Function's forward, for calls that need no gradient. It has the op's signature."""
    forward = overridden(cls, "forward")
    if forward is None:
        raise TffTypeError(f"{op_name}: expected {cls.__name__} to define forward. Add one.")
    takes_context = overridden(cls, "setup_context") is None
    signature = inspect.signature(forward)
    signature = signature.replace(parameters=list(signature.parameters.values())[takes_context:])

    def host_function(*args: Any) -> Any:
        tensors = tensors_in(args)
        needs = [False] * len(tensors)
        args = with_tensors(args, iter(presented(tensors, needs)))
        omitted = [None] * (len(signature.parameters) - len(args))
        flags = flags_of(args, needs) + omitted
        context = [Context(op_name, OP_POLICY, flags)] if takes_context else []
        return detached(forward(*context, *args))

    vars(host_function)["__signature__"] = signature
    return standing_for(host_function, forward)


def _prototype_of(host_function: Callable[..., Any]) -> Callable[..., Any]:
    """A function from which torch can infer the schema of `host_function`.

    Torch looks annotations up in a function's globals, so the prototype has the user's globals.
    """
    namespace = getattr(inspect.unwrap(host_function), "__globals__", {})
    prototype = types.FunctionType((lambda: None).__code__, namespace)
    vars(prototype)["__signature__"] = inspect.signature(host_function)
    return prototype

"""Dynamo, the caches of torch.compile, and DTensor."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from .. import _interrupts

Function = TypeVar("Function", bound=Callable[..., Any])


DTENSOR_MODULE = "torch.distributed.tensor"


def forget_compiled_code() -> None:
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def has_own_data_dependent_number(numbers: list[Any], others: list[Any]) -> bool:
    """Whether `numbers` use a value read from a fake tensor that none of `others` accounts for."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    known = free_unbacked_symbols([value for value in others if isinstance(value, symbolic)])
    return bool(free_unbacked_symbols(numbers) - known)


def register_sharding(op: OpOverload, rule: Callable[..., Any]) -> None:
    """Safe in the middle of DTensor's import, which torch's own function is not."""
    from torch.distributed.tensor import DTensor, _op_schema

    propagator = DTensor._op_dispatcher.sharding_propagator
    # By default, the cache of decisions would ignore every argument before the first int.
    keywords = [formal.name for formal in op._schema.arguments if formal.kwarg_only]
    info = _op_schema.RuntimeSchemaInfo(0, keywords or None, needs_pytree=True)

    def on_first_use(call: Any) -> Any:
        from torch.distributed.tensor import experimental

        experimental.register_sharding(op)(rule)
        propagator.op_to_schema_info[op] = info
        return propagator.op_strategy_funcs[op](call)

    propagator.register_op_strategy(op, on_first_use, info)
    propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()


def choose_sharding(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    """The DTensorSpec that each tensor argument must have, and those of the results."""
    from torch.distributed.tensor import DTensor

    dispatcher = DTensor._op_dispatcher
    info: Any = dispatcher.unwrap_to_op_info(op, args, kwargs)
    dispatcher.sharding_propagator.propagate(info)
    chosen = info.output_sharding
    schema = chosen.redistribute_schema if chosen.needs_redistribute else info.schema
    return list(schema.args_spec), chosen.output_spec


def importing_dynamo_first(fn: Any, when_imported: Callable[[], None] = lambda: None) -> Any:
    """`fn` would import it, which takes seconds, and breaks for good if Ctrl-C cuts it short."""
    if "torch._dynamo" in sys.modules:
        return fn

    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            with _interrupts.held():
                importlib.import_module("torch._dynamo")
        when_imported()
        return fn(*args, **kwargs)

    return call


def without_dynamo(fn: Callable[..., Any]) -> Callable[..., Any]:
    # Torch sets an attribute on what it is given, which a bound method does not allow.
    disabled = torch._disable_dynamo(lambda *args, **kwargs: fn(*args, **kwargs))  # type: ignore[attr-defined]
    return importing_dynamo_first(disabled)  # type: ignore[no-any-return]


def never_compiled(fn: Function) -> Function:
    """Keeps Dynamo out of `fn` and all that it calls, at no cost, and without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn

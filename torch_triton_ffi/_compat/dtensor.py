"""DTensor's sharding rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

DTENSOR_MODULE = "torch.distributed.tensor"


def register_sharding(op: OpOverload, rule: Callable[..., Any]) -> None:
    """Gives `op` a sharding rule. Unlike torch's function, this is safe during DTensor's import."""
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
    """The DTensorSpec that DTensor requires of each tensor argument, and the results' specs."""
    from torch.distributed.tensor import DTensor

    dispatcher = DTensor._op_dispatcher
    info: Any = dispatcher.unwrap_to_op_info(op, args, kwargs)
    dispatcher.sharding_propagator.propagate(info)
    chosen = info.output_sharding
    schema = chosen.redistribute_schema if chosen.needs_redistribute else info.schema
    return list(schema.args_spec), chosen.output_spec

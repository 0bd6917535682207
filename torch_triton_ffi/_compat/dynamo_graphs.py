"""What the nodes of Dynamo's graphs stand for."""

from typing import Any, NamedTuple

import torch

from .symbolic import hint_of


def id_of_current_graph() -> str:
    """The id by which torch's logs name the graph that Dynamo is compiling, such as "0/1"."""
    return str(torch._guards.CompileContext.current_compile_id())


def example_value_of(node: torch.fx.Node) -> Any:
    """The fake tensor or the symbolic number that Dynamo has for a node of its graph."""
    return node.meta.get("example_value")


def is_symbolic_example(node: torch.fx.Node) -> bool:
    return isinstance(example_value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def example_number_of(node: torch.fx.Node) -> Any:
    """The value that a node's number had in the call that Dynamo compiled."""
    example = example_value_of(node)
    return hint_of(example) if is_symbolic_example(node) else example


def is_wrapped_float(argument: torch.fx.Node) -> bool:
    """Whether this argument of Dynamo's graph is a tensor that stands for a Python float."""
    described = argument.meta.get("grapharg")
    is_wrapped = described is not None and described.pass_arg_as_tensor and not described.is_tensor
    return is_wrapped and example_value_of(argument).dtype == torch.float64


def _is_higher_order(node: torch.fx.Node, name: str) -> bool:
    target = node.target
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() == name


def is_checkpoint(node: torch.fx.Node) -> bool:
    """Whether the node calls `checkpoint`. Its first argument is then the body's graph."""
    return _is_higher_order(node, "tag_activation_checkpoint")


def checkpoint_options_of(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The options of a checkpoint that Dynamo keeps on its body, and not on its node."""
    context_fn = body.meta.get("_checkpoint_context_fn")
    return {"context_fn": context_fn} if context_fn else {}


def function_positions_of(node: torch.fx.Node) -> list[tuple[int, ...]] | None:
    """For a node that applies an autograd.Function, the positions of the tensors that it marks.

    They are those for `save_for_backward`, `mark_non_differentiable` and `mark_dirty`. The node's
    first two arguments are the graphs of the forward and of the backward.
    """
    if not _is_higher_order(node, "autograd_function_apply"):
        return None
    options: Any = node.kwargs
    names = ("saved_for_backward_idx", "non_differentiable_idx", "dirty_idx")
    return [tuple(options.get(name, ())) for name in names]


class KernelLaunch(NamedTuple):
    kernel: Any
    constants: dict[str, Any]
    # These two may hold other nodes.
    grids: Any
    arguments: Any


def kernel_launch_of(node: torch.fx.Node) -> KernelLaunch | None:
    """The Triton launch that a node makes. It is None for one that takes a tensor descriptor."""
    options: Any = node.kwargs
    is_launch = _is_higher_order(node, "triton_kernel_wrapper_mutation")
    if not is_launch or options["tma_descriptor_metadata"]:
        return None
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    kernel = table.get_kernel(options["kernel_idx"])
    constants = table.get_constant_args(options["constant_args_idx"])
    return KernelLaunch(kernel, constants, options["grid"], options["kwargs"])

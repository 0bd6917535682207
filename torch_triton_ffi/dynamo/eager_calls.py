"""Turns the nodes that Dynamo makes for a compiler back into the calls that eager code makes.

Torch can run those nodes without a compiler, but not as eager code would. Depending on its version,
a checkpoint then saves every activation, or draws other random numbers when it recomputes. A
Function is a new class on each call, and a kernel is hidden from the launcher.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .. import _compat
from ..kernel.arguments import tensors_in
from ..trace.current import apply_function, refuse_tracing
from .contexts import function_of

Function = Callable[..., Any]
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "setitem")


def take_floats(module: GraphModule) -> list[int]:
    """Makes the graph take floats as floats, and returns their positions among its arguments.

    Dynamo passes a float that may vary as a CPU tensor, which the graph and its subgraphs only ever
    read with `item()`. A plan cannot read a tensor's data, but it can take any float.
    """
    arguments = enumerate(module.graph.find_nodes(op="placeholder"))
    wrapped = {i: node for i, node in arguments if _compat.is_wrapped_float(node)}
    # A subgraph's argument has the same fake tensor as the value that is passed for it.
    fakes = {id(_compat.example_value_of(node)) for node in wrapped.values()}
    for graph in (each.graph for each in module.modules() if isinstance(each, GraphModule)):
        for read in graph.find_nodes(op="call_method", target="item"):
            if id(_compat.example_value_of(read.args[0])) in fakes:
                read.replace_all_uses_with(read.args[0])
                graph.erase_node(read)
    return list(wrapped)


def take_device(module: GraphModule) -> list[torch.device]:
    """Adds a last argument for the graph's device, unless a tensor argument is on that device.

    A launcher finds its device among its arguments. Returns the values of the added arguments.
    """

    def devices_of(nodes: Iterable[Node]) -> list[torch.device]:
        return [tensor.device for tensor in tensors_in(list(map(_compat.example_value_of, nodes)))]

    graph, arguments = module.graph, module.graph.find_nodes(op="placeholder")
    gpus = (device for device in devices_of(graph.nodes) if device.type == "cuda")
    device = next(gpus, torch.device("cpu"))
    if device in devices_of(arguments):
        return []
    with graph.inserting_after(arguments[-1]) if arguments else graph.inserting_before():
        graph.placeholder("device_of_graph")
    return [device]


def as_eager_function(
    module: GraphModule, wrap_checkpointed: Callable[[GraphModule], Function]
) -> Function:
    """Rewrites the graph and returns its `forward`. Checkpoints run `wrap_checkpointed(body)`."""

    def take_subgraph(node: Node) -> GraphModule:
        attribute: Any = node.args[0]
        node.args = node.args[1:]
        return module.get_submodule(attribute.target)  # type: ignore[return-value]

    for node in module.graph.nodes:
        if _compat.is_checkpoint(node):
            body = take_subgraph(node)
            written = _written_arguments(body)
            node.kwargs = {**node.kwargs, **_compat.checkpoint_options_of(body)}
            node.target = _checkpoint_of(wrap_checkpointed(body), written, node.kwargs)
        elif positions := _compat.function_positions_of(node):
            passes = [as_eager_function(take_subgraph(node), wrap_checkpointed) for _ in range(2)]
            node.target = _apply_of(passes[0], passes[1], *positions)
        elif launch := _compat.kernel_launch_of(node):
            node.target = _launch_of(launch.kernel, launch.constants)
            node.args = (launch.grids, launch.arguments)
        else:
            continue
        node.kwargs = {}
    return function_of(module)


def _written_arguments(body: GraphModule) -> set[int]:
    """The positions of the arguments that the graph writes in place, such as buffers."""

    def is_written_by(argument: Node, user: Node) -> bool:
        name = str(getattr(user.target, "__name__", user.target))
        return user.args[:1] == (argument,) and (name.endswith("_") or name in _IN_PLACE_OPERATORS)

    arguments = enumerate(body.graph.find_nodes(op="placeholder"))
    return {i for i, node in arguments if any(is_written_by(node, user) for user in node.users)}


def _checkpoint_of(body: Function, written: Collection[int], options: dict[str, Any]) -> Function:
    """A function that calls `body` under `checkpoint`.

    Dynamo passes the body even its module's buffers as arguments. A checkpoint's backward raises if
    an argument has been written, so the body gets the `written` ones through a closure instead.
    """
    # A reentrant checkpoint would give no gradient to the weights if no input needed one.
    options = options | {"use_reentrant": False}

    def recomputed(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return body(*args)
        refuse_tracing(
            "it has a checkpoint, so only the checkpointed functions get plans; "
            "switch checkpointing off if the activations fit in memory"
        )
        closure = {position: args[position] for position in written}

        def with_closure(*saved: Any) -> Any:
            return body(*(closure.get(i, value) for i, value in enumerate(saved)))

        saved = (None if i in written else value for i, value in enumerate(args))
        return checkpoint(with_closure, *saved, **options)

    return recomputed


def _apply_of(
    forward_graph: Function,
    backward_graph: Function,
    saved: Collection[int],
    non_differentiable: Collection[int],
    dirty: Collection[int],
) -> Function:
    """A function that applies the two graphs as one autograd.Function.

    `forward_graph` returns the outputs, and the values that `backward_graph` takes last. `saved`
    has positions among those values. `non_differentiable` and `dirty` have positions of outputs.
    """

    class CompiledFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            output, values = forward_graph(*args)
            outputs = output if isinstance(output, tuple | list) else (output,)
            # A position may be past the end, because Dynamo counts outputs that are no tensors and
            # then leaves them out of its graph. Torch's own back ends ignore such a position too.
            ctx.mark_non_differentiable(
                *(t for i, t in enumerate(outputs) if i in non_differentiable)
            )
            ctx.mark_dirty(*(t for i, t in enumerate(outputs) if i in dirty))
            ctx.save_for_backward(*(value for i, value in enumerate(values) if i in saved))
            ctx.values = tuple(None if i in saved else value for i, value in enumerate(values))
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            tensors = iter(ctx.saved_tensors)
            values = [next(tensors) if i in saved else value for i, value in enumerate(ctx.values)]
            return backward_graph(*grads, *values)

    def apply(*args: Any) -> Any:
        return apply_function(CompiledFunction, CompiledFunction.apply, *args)

    return apply


def _launch_of(kernel: Any, constants: dict[str, Any]) -> Function:
    def launch(grids: Sequence[Any], arguments: dict[str, Any]) -> None:
        """An autotuned kernel has a grid for each of its configs."""

        def grid_of_config(meta: dict[str, Any]) -> Any:
            for config, grid in zip(kernel.configs, grids, strict=True):
                if all(meta[name] == value for name, value in config.kwargs.items()):
                    return grid

        kernel[grids[0] if len(grids) == 1 else grid_of_config](**arguments, **constants)

    return launch

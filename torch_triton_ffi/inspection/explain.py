"""`tff.explain`, which looks up the route of a call and prints it."""

from typing import Any

import torch

from .. import _compat
from ..autograd.opaque import is_differentiated
from ..kernel.arguments import map_leaves, tensors_in
from ..launchers.define import Launcher
from ..library.function_op import FunctionOp
from ..library.op import Op
from ..plan.printing import format_entry
from ..runtime.miss_handler import MissHandler
from ..runtime.observation import observing
from ..runtime.plan_cache import PrecompiledPlan
from ..runtime.routes import Fallback, Route
from .functions import resolve


def explain(fn: object, /, *args: Any, **kwargs: Any) -> str:
    """The plan that serves this call, or the reason and source line that keep it in Python.

    If the call has to be traced first, the function runs once, on copies of the tensors that it
    may write. For a call that needs a gradient, the plans that the backward has so far follow.
    """
    function = resolve("explain", fn)
    forward, backward = function._handlers_for(is_differentiated(tensors_in((args, kwargs))))
    if isinstance(function, FunctionOp) and backward is None:
        return f"{forward.name} runs natively, with no plan: it is one TVM-FFI function"
    route = function._look_up(args, kwargs)
    if route is None:
        with observing(forward.cache, is_explained=True) as seen:
            _call_on_copies(function, args, kwargs)
        if seen.inputs is None:
            return (
                f"{forward.name} does not run its host function for these arguments: its fake "
                "implementation or a kernel from register_kernel serves them"
            )
        route = seen.route
    return "\n\n".join([_format_route(forward.name, route), *_backward_texts(forward, backward)])


def _format_route(name: str, route: "Route | None") -> str:
    if route is None:
        return (
            f"{name} has no plan yet, because this call autotuned, another thread is tracing it, "
            "or an op was defined again. Call tff.explain again."
        )
    if isinstance(route, PrecompiledPlan):
        return route.text
    if not isinstance(route, Fallback):
        return format_entry(name, route.entry)
    text = f"{name} runs as Python: {route.reason}"
    return f"{text}\n{format_entry('Otherwise it', route.preview)}" if route.preview else text


def _backward_texts(forward: MissHandler, backward: MissHandler | None) -> list[str]:
    entries = backward.cache.entries() if backward else []
    return [format_entry(f"The backward of {forward.name}", loaded.entry) for loaded in entries]


def _call_on_copies(function: Op | Launcher, args: Any, kwargs: dict[str, Any]) -> None:
    copies = {id(t): copy_with_layout(t) for t in function._may_write(args, kwargs)}
    args, kwargs = map_leaves(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
    function(*args, **kwargs)


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that selects the same plan, because it keeps the strides and the storage offset."""
    if not _compat.is_plain(tensor) or tensor.layout != torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)

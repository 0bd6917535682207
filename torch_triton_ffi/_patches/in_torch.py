"""Patches to torch."""

import functools
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .registry import Lifetime, Wrap, add_name, declare, patch, wrap_attribute

COMPILE_CACHE_MODULE = "torch._inductor.codecache"
AUTOGRAD_CACHE_MODULE = "torch._functorch._aot_autograd.autograd_cache"
_LOGGERS_OF_SYMBOLIC_ERRORS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)


@patch("`FxGraphHashDetails.__init__`", Lifetime.PROCESS)
def compile_cache_keys(undo: ExitStack, digest: Callable[[Any, Any, bool], str | None]) -> None:
    """Adds the code of our ops that a graph can reach to its keys in torch.compile's caches, so
    that an edit takes effect.

    `digest` takes the GraphModule, its inputs, and whether the key is AOTAutograd's. Both
    AOTAutograd and Inductor hash this class's attributes.
    """

    def wrap(init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(init)
        def with_digest(
            self: Any, /, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
        ) -> None:
            is_for_autograd = type(self).__module__ == AUTOGRAD_CACHE_MODULE
            if found := digest(gm, example_inputs, is_for_autograd):
                self.torch_triton_ffi_ops = found
            init(self, gm, example_inputs, *args, **kwargs)

        return with_digest

    wrap_attribute(undo, sys.modules[COMPILE_CACHE_MODULE].FxGraphHashDetails, "__init__", wrap)


@patch("`AOTAutogradCache.save`", Lifetime.PROCESS)
def autograd_cache_saves(undo: ExitStack, is_key_incomplete: Callable[[], bool]) -> None:
    """Keeps a graph out of the cache if it inlines one of our ops, or uses one its key lacks."""

    def wrap(save: Callable[..., None]) -> Any:
        @functools.wraps(save)
        def unless_incomplete(*args: Any, **kwargs: Any) -> None:
            if not is_key_incomplete():
                save(*args, **kwargs)

        return staticmethod(unless_incomplete)

    wrap_attribute(undo, sys.modules[AUTOGRAD_CACHE_MODULE].AOTAutogradCache, "save", wrap)


@patch("The loggers of fake tensors and symbolic shapes", Lifetime.PROCESS)
def log_filter(undo: ExitStack, record_filter: Any) -> None:
    """Hides the errors that torch logs on a tracing thread, after which the call still succeeds."""
    for logger in map(logging.getLogger, _LOGGERS_OF_SYMBOLIC_ERRORS):
        logger.addFilter(record_filter)
        undo.callback(logger.removeFilter, record_filter)


@patch("`torch.ops.<namespace>.__getattr__`", Lifetime.PROCESS, per_object=True)
def missing_op_lookup(undo: ExitStack, namespace: Any, look_up: Callable[[str], Any]) -> None:
    """Makes other threads wait for an op that is being redefined, instead of finding it missing."""
    add_name(undo, vars(namespace), "__getattr__", look_up)


@patch("`torch.cuda.get_device_properties`", Lifetime.BLOCK)
def device_properties(undo: ExitStack, wrap: Wrap) -> None:
    """Describes the target GPU to that thread. `get_device_capability` calls this function too."""
    wrap_attribute(undo, torch.cuda, "get_device_properties", wrap)


@patch(
    "`torch.cuda.current_device`, `_exchange_device`, `_maybe_exchange_device`, and the CUDA "
    "device guard in C++",
    Lifetime.BLOCK,
)
def current_device(undo: ExitStack, wrap: Wrap, pretend_gpu: Callable[[bool], bool]) -> None:
    """Lets a host function ask for the current device and use `torch.cuda.device`."""
    was_pretending = pretend_gpu(True)
    undo.callback(pretend_gpu, was_pretending)
    for name in ("current_device", "_exchange_device", "_maybe_exchange_device"):
        wrap_attribute(undo, torch.cuda, name, wrap)


declare(
    "The `torch.ops` overload and packet of one of our ops",
    Lifetime.OBJECT,
    "Sends their calls straight to C++, and an earlier definition's calls to the latest one "
    "(`_compat/op_entries.py`).",
)
declare(
    "An FX node's `meta`, and the dependencies of Inductor's graph",
    Lifetime.OBJECT,
    "Stops the call from being recomputed, reordered or replayed (`_compat/effects.py`).",
)
declare(
    "The backward of an `autograd.Function`'s node",
    Lifetime.OBJECT,
    "Sends that backward's kernels to the CPU back end too (`_compat/autograd.py`).",
)
declare(
    "A module's `__class__`",
    Lifetime.OBJECT,
    "Gives that one module a `forward` that calls the built-in ops (`patching/patch.py`).",
)
declare(
    "The `apply` of a package's Functions, its modules' names for those, "
    "and its kernels' `__class__`",
    Lifetime.OBJECT,
    "Sends their calls to C++, until the report's `undo()` (`acceleration/package.py`).",
)

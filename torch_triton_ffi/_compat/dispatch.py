"""The dispatcher, its modes, and the rest of torch's thread-local state."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch._ops import OpOverload
from torch._subclasses import fake_tensor, functional_tensor
from torch.overrides import _get_current_function_mode_stack as _function_modes
from torch.utils import _device, _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes

_Key = torch._C.DispatchKey
_TRACED_TENSORS = (fake_tensor.FakeTensor, functional_tensor.FunctionalTensor)

# Context managers, each for the current thread.
no_torch_function = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # type: ignore[attr-defined]
without_dispatch_modes = torch._C._DisableTorchDispatch
without_autocast = torch._C._DisableAutocast  # type: ignore[attr-defined]
forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled
python_dispatcher = torch._C._EnablePythonDispatcher

# Torch's own function, even if a library has replaced the one in `torch.nn.functional`.
SDPA = torch._C._nn.scaled_dot_product_attention


class _EagerDropout(torch.overrides.TorchFunctionMode):
    """Undoes the Python dispatcher's `dropout`, which calls `native_dropout` on every device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.native_dropout:
            return func(*args, **(kwargs or {}))
        with torch._C._DisablePythonDispatcher():
            return torch.dropout(*args), None


def attention_with_symbolic_sizes(*args: Any, **kwargs: Any) -> Any:
    """SDPA, making the calls of eager mode. Its math back end gets torch's Python `matmul`."""
    op = torch.ops.aten.scaled_dot_product_attention.default
    # An ordinary call would go to the mode, which is switched off while it serves a call.
    with python_dispatcher(), _EagerDropout():
        return torch._C._dispatch_call_boxed(op._handle, *args, **kwargs)


class ThreadLocalDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that other threads cannot notice.

    Torch's own `__enter__` also sets process-wide flags, which make torch.compile skip frames on
    every thread, and which stay set if two threads' modes overlap.
    """

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _python_dispatch._pop_mode(getattr(self, "_mode_key", None))


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Lets code beneath the Autograd key build graphs of its own, as a Function's methods can."""
    with contextlib.ExitStack() as stack:
        if not torch.is_inference_mode_enabled():
            for key in (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(forward_mode(False))
        yield


@contextlib.contextmanager
def recording_gradients() -> Iterator[None]:
    """Makes autograd record calls and track views, whatever the caller has switched off."""
    with torch.inference_mode(False), with_autograd(), torch.enable_grad():
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides calls from every mode and transform."""
    with no_torch_function(), _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Suspends every `torch.func` transform, so that calls such as `requires_grad_` are allowed.

    `unobserved` only hides calls from a transform, which then still forbids those.
    """
    return pyfunctorch.temporarily_clear_interpreter_stack()


def has_dispatch_modes() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_Key.Python)


def is_ordinary_or_traced(value: object) -> bool:
    """Whether `value` is a strided tensor of no subclass, or what stands for one in a trace.

    A subclass may know torch's ops and not ours. Dynamo can trace this test.
    """
    tensor: Any = value
    kind = type(tensor)
    if kind is torch.Tensor or kind is torch.nn.Parameter or isinstance(tensor, _TRACED_TENSORS):
        return tensor.layout == torch.strided and not tensor.is_nested
    return False


def is_traced_class(cls: type) -> bool:
    """Whether this is the class of a plain tensor while AOTAutograd or `torch.export` traces."""
    return cls is torch.Tensor or issubclass(cls, _TRACED_TENSORS)


def is_building_graph() -> bool:
    """Whether torch.compile, torch.export or make_fx is tracing this thread's calls."""
    return is_recording_calls() or tracing_context() is not None


def tracing_context() -> Any:
    """The object that torch keeps for the compile that this thread is in, or None."""
    return torch._guards.TracingContext.try_get()


def is_recording_calls() -> bool:
    """Whether this thread's calls are being added to an FX graph."""
    return proxy_mode() is not None


def proxy_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


def can_use_dispatch_modes() -> bool:
    """False if a mode of ours would be ignored, or another dispatch mode is already active."""
    hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.Python)
    return not hidden and torch._C._len_torch_dispatch_stack() == 0


@contextlib.contextmanager
def only_function_mode(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Makes `mode` the only function mode, and in force even if the caller disabled them."""
    others = [torch._C._pop_torch_function_stack() for _ in _function_modes()]
    try:
        with contextlib.ExitStack() as stack:
            if not torch._C._is_torch_function_enabled():
                stack.enter_context(torch._C._EnableTorchFunction())  # type: ignore[attr-defined]
                stack.enter_context(torch._C.DisableTorchFunctionSubclass())
            stack.enter_context(mode)
            yield
    finally:
        for other in reversed(others):
            torch._C._push_on_torch_function_stack(other)


def has_function_modes() -> bool:
    """Whether a TorchFunctionMode is on, other than the one that sets a default device."""
    # A patched layer asks on every call, and the length alone is much quicker to get.
    return torch._C._len_torch_function_stack() > 0 and any(
        not isinstance(mode, _device.DeviceContext) for mode in _function_modes()
    )


def callers_default_device() -> torch.device | None:
    """The default device at the place where the op was called, or None.

    The mode that holds that device is off the stack while the op runs, so it may have to be found
    among the Python frames.
    """
    # Every fall-back of an op comes here, and `_function_modes` would build a list each time.
    for position in range(torch._C._len_torch_function_stack()):
        mode = torch._C._get_function_stack_at(position)
        if isinstance(mode, _device.DeviceContext):
            return mode.device
    frame: Any = sys._getframe()
    code = _device.DeviceContext.__torch_function__.__code__
    while frame is not None:
        if frame.f_code is code:
            return frame.f_locals["self"].device  # type: ignore[no-any-return]
        frame = frame.f_back
    return None


def defaults_to_cpu() -> bool:
    """Whether nothing has set a default device, not even `torch.set_default_tensor_type`."""
    return callers_default_device() is None and torch._C._get_default_device() == "cpu"


def takes_default_device(function: object) -> bool:
    """Whether `function` is a factory, such as `torch.empty`, that uses the default device."""
    return function in _device._device_constructors()


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return op.has_kernel_for_dispatch_key(getattr(_Key, f"Autocast{device_type.upper()}"))


def call_composite(op: OpOverload, autocast: Sequence[str], args: Any, kwargs: Any) -> Any:
    """Runs the C++ decomposition of `op`, with autocast on for the given device types."""
    with contextlib.ExitStack() as stack:
        for device_type in autocast:
            key = getattr(_Key, f"Autocast{device_type.upper()}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def redispatch_below_lazy_views(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    """Continues a call from the Conjugate or Negative key, once both kinds of view are resolved."""
    return op.redispatch(keys.remove(_Key.Conjugate).remove(_Key.Negative), *args, **kwargs)

"""`tff.op`: a host function as a torch.library op with a native launcher."""

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import torch

from .. import _compat, _native
from .._build import BuildError
from ..kernel.arguments import tensors_in
from ..kernel.backend import DirectLaunches
from ..kernel.intercept import intercept
from .fake import call_without_launching
from .runner import Runner

DeviceTypes = str | Sequence[str] | None

_QUALIFIED_NAME = re.compile(r"[A-Za-z_]\w*::[A-Za-z_]\w*", re.ASCII)
_DISPATCH_KEYS = {"cuda": "CUDA", "cpu": "CPU"}

defined_ops: "weakref.WeakSet[Op]" = weakref.WeakSet()


def _as_list(device_types: DeviceTypes) -> list[str | None]:
    return [device_types] if isinstance(device_types, str | None) else list(device_types)


def _with_cpu_launches(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def call(ctx: Any, *grads: Any) -> Any:
        if torch.compiler.is_compiling() or not any(
            type(grad) in (torch.Tensor, torch.nn.Parameter) and grad.is_cpu
            for grad in tensors_in(grads)
        ):
            return backward(ctx, *grads)
        with intercept(DirectLaunches(torch.device("cpu"))):
            return backward(ctx, *grads)

    return call


class Op(_compat.CustomOp):
    """A registered host function. Its `register_*` methods are those of a torch custom op.

    Torch's class registers Python kernels for everything. The native ones go on top of those, as
    soon as the native libraries are there: now if they are built, or else on the first call.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        fn: Callable[..., Any],
        device_types: DeviceTypes,
        tags: Sequence[torch.Tag] | None,
        strict: bool,
    ) -> None:
        @functools.wraps(fn)
        def python_kernel(*args: Any, **kwargs: Any) -> Any:
            return self._runner(*args, **kwargs)

        super().__init__(name, schema, python_kernel, tags)
        functools.update_wrapper(self, fn, updated=())
        self._runner = Runner(fn, self._overload, strict, self._go_native)
        self._entry: Callable[..., Any] = self._overload
        self._lock = threading.RLock()
        self._detach: dict[str, Callable[[], None]] = {}
        self._host_device_types = set(_as_list(device_types))
        self._user_device_types: set[str | None] = set()

        for device_type in self._host_device_types:
            super().register_kernel(device_type, python_kernel)
        if _compat.schema_of(self._overload).returns:  # torch supplies the fake of any other op
            self.register_fake(functools.partial(call_without_launching, fn))
        self._when_undefined(functools.partial(self._retire, name))
        defined_ops.add(self)
        if _native.is_built():
            with contextlib.suppress(BuildError):  # the first call reports it
                self._go_native()

    def __repr__(self) -> str:
        return f"<tff.op {_compat.schema_of(self._overload).name}>"

    def register_kernel(
        self, device_types: DeviceTypes, fn: Callable[..., Any] | None = None, /
    ) -> Callable[..., Any]:
        """Serves these device types with `fn` in place of the host function."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        with self._lock:
            self._user_device_types.update(_as_list(device_types))
            for key in self._detach.keys() - set(self._native_keys()):
                self._detach.pop(key)()
            for device_type in _as_list(device_types):
                super().register_kernel(device_type, fn)
        return fn

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """Registers a backward formula. It may launch kernels itself, on the CPU too."""
        super().register_autograd(_with_cpu_launches(backward), setup_context=setup_context)

    def _is_served_by_host_function(self, device_type: str) -> bool:
        for candidate in (device_type, None):
            if candidate in self._user_device_types | self._host_device_types:
                return candidate not in self._user_device_types
        return False

    def _native_keys(self) -> list[str]:
        """The dispatch keys that get a C++ kernel."""
        schema = _compat.schema_of(self._overload)
        keys = ["AutogradCUDA", "AutogradCPU"]
        keys += [
            key for kind, key in _DISPATCH_KEYS.items() if self._is_served_by_host_function(kind)
        ]
        writes = any(map(_compat.is_written, schema.arguments))
        if writes and not any(result.alias_info for result in schema.returns):
            keys.append("ADInplaceOrView")
        # With no tensor there is no backend key, so the call is caught on its way down.
        takes_tensors = any("Tensor" in str(argument.type) for argument in schema.arguments)
        if not takes_tensors and "CUDA" in keys and not self._user_device_types:
            keys.append("BackendSelect")
        return keys

    def _go_native(self) -> None:
        bridge = _native.bridge()
        with self._lock:
            if self._runner.cache is not None:
                return
            name = _compat.schema_of(self._overload).name
            self._runner.cache = cache = self._runner.new_cache()
            for key in self._native_keys():
                self._detach[key] = _native.function("torch.attach")(
                    name, key, cache.launcher_function
                )
            self._entry = bridge.Entry(name, self._overload)
            bridge.route_calls_to_entry(Op)

    def _retire(self, name: str) -> None:
        """Removes the native kernels. From here on this object calls the op that has its name."""
        with self._lock:
            while self._detach:
                self._detach.popitem()[1]()
            self._retired_entry = self._entry  # it keeps this object's overload from dangling
            self._entry = lambda *args, **kwargs: _compat.lookup_overload(name)(*args, **kwargs)
        defined_ops.discard(self)


@overload
def op(
    name: str,
    fn: None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Sequence[torch.Tag] | None = None,
    strict: bool = False,
) -> Callable[[Callable[..., Any]], Op]: ...


@overload
def op(
    name: str,
    fn: Callable[..., Any],
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Sequence[torch.Tag] | None = None,
    strict: bool = False,
) -> Op: ...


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
) -> Op | Callable[[Callable[..., Any]], Op]:
    """Registers a Triton host function as `torch.ops.<namespace>.<name>`, launched from C++.

    The function must depend only on its arguments: on a call that no plan serves yet, its body
    runs once for real and again on fake tensors, and after that not at all.

    Args:
        name: "namespace::name". Defining a name again replaces the op.
        fn: The host function. Omit it to use `op` as a decorator.
        mutates_args: The names of the arguments that it writes, or "unknown" for all of them.
        device_types: The device types that it serves. By default, all.
        schema: Such as "(Tensor x, float eps) -> Tensor". By default, taken from its annotations.
        tags: `torch.Tag`s for the op.
        strict: Raise where a call would otherwise fall back to Python.
    """
    if not isinstance(name, str) or not _QUALIFIED_NAME.fullmatch(name):
        raise ValueError(
            f"tff.op: expected a name of the form 'namespace::name', but got {name!r}. Write "
            "@tff.op('mylib::my_op', mutates_args=())."
        )
    for device_type in filter(None, _as_list(device_types)):
        try:
            torch.device(device_type)
        except RuntimeError:
            raise ValueError(
                f"{name}: expected device_types such as 'cuda' or 'cpu', but got {device_type!r}."
            ) from None
    mutated = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)

    def register(fn: Callable[..., Any]) -> Op:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"{name}: expected a host function, but got {fn!r}. Pass a function.")
        text = _checked_schema(name, fn, mutated, schema)
        if _compat.is_custom_op_defined(name):
            # Other ops' plans may rely on the shapes that the old definition returned.
            for other in list(defined_ops):
                if other._runner.cache:
                    other._runner.cache.clear()
        return Op(name, text, fn, device_types, tags, strict)

    return register if fn is None else register(fn)


def _checked_schema(
    name: str, fn: Callable[..., Any], mutates_args: str | tuple[str, ...], schema: str | None
) -> str:
    """Fails before anything is registered, so that an earlier definition stays usable."""
    if isinstance(mutates_args, str) and mutates_args != "unknown":
        raise ValueError(
            f"{name}: expected mutates_args to be a sequence of names or 'unknown', but got "
            f"{mutates_args!r}. Write mutates_args=({mutates_args!r},)."
        )
    try:
        text = schema or torch.library.infer_schema(fn, mutates_args=mutates_args)
        arguments = _compat.parse_schema(name + text).arguments
    except (ValueError, RuntimeError) as error:
        raise type(error)(f"{name}: {error}") from None
    written = {argument.name for argument in arguments if _compat.is_written(argument)}
    if mutates_args != "unknown" and written != set(mutates_args):
        raise ValueError(
            f"{name}: the schema marks {sorted(written)} as mutated, but mutates_args is "
            f"{sorted(mutates_args)}. Make them agree."
        )
    for argument in arguments:
        if argument.kwarg_only and "Tensor" in str(argument.type):
            raise NotImplementedError(
                f"{name}: argument '{argument.name}' is a keyword-only tensor, which torch's "
                "custom ops do not take. Move it before the *."
            )
    return text

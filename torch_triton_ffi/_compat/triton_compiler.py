"""Runs Triton's compiler, or only its front end, and reads its IR. None of this needs a GPU."""

import contextlib
import functools
import importlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from .._errors import TffRuntimeError
from .triton_runtime import gpu_target, variant_choice


@contextlib.contextmanager
def parsed_ir(compiled: Any) -> Iterator[Any]:
    """The Triton IR of a compiled kernel, as an MLIR module that is valid inside the block."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    backend = make_backend(compiled.metadata.target)
    context = _mlir_context(backend)
    stage = next((name for name in ("ttir", "ttgir") if name in compiled.asm), None)
    if stage is None:  # TRITON_STORE_BINARY_ONLY=1 was set when it was compiled
        yield _first_stage_again(compiled, backend, context)
        return
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(compiled.asm[stage])
        file.flush()
        yield ir.parse_mlir_module(file.name, context)


def _first_stage_again(compiled: Any, backend: Any, context: Any) -> Any:
    metadata, source = compiled.metadata._asdict(), compiled.src
    options = backend.parse_options(dict(metadata))
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    first_stage = next(iter(stages.values()))
    return first_stage(source.make_ir(backend.target, options, *helpers, context), metadata)


def _mlir_context(backend: Any) -> Any:
    from triton._C.libtriton import ir

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


@functools.cache
def _front_end_backend(architecture: int = 90) -> Any:
    """Triton's compiler back end. By default, the front end accepts what it would for an H100."""
    from triton.compiler import make_backend

    return make_backend(gpu_target(architecture))


# By the id of a kernel: that kernel, which keeps the id in use, and its argument binder.
_binders: dict[int, tuple[Any, Callable[..., Any]]] = {}


class FrontEnd:
    """Triton's front end for one launch. It touches no driver and none of the kernel's caches."""

    def __init__(
        self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], architecture: int = 90
    ) -> None:
        from triton import knobs
        from triton.runtime import jit

        if id(kernel) not in _binders:
            backend = _front_end_backend()
            binder = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
            _binders[id(kernel)] = kernel, binder
        self._kernel = kernel
        self._backend = _front_end_backend(architecture)
        self._kwargs = kwargs | {"debug": kwargs.get("debug", kernel.debug) or knobs.runtime.debug}
        self._bound = _binders[id(kernel)][1](*args, **self._kwargs)
        _, specialization, options = self._bound
        # Alignment makes no difference to the IR.
        classes = [
            (type_, None if isinstance(type_, str) and type_ != "constexpr" else value)
            for type_, value in specialization
        ]
        self.key: str = kernel.cache_key + jit.compute_cache_key({}, classes, options)
        for (name, _), (value, scope) in kernel.used_global_vals.items():
            if scope.get(name) != value:
                raise TffRuntimeError(
                    f"Global variable {name} has changed since kernel {kernel.__name__} was "
                    f"compiled, from {value} to {scope.get(name)}. Pass it as an argument."
                )

    @property
    def choices(self) -> dict[str, str]:
        """The specialisation of each parameter, and the options: what identifies a CPU variant."""
        _, specialization, options = self._bound
        pairs = zip(self._kernel.arg_names, specialization, strict=True)
        found = {name: variant_choice(type_, value, False) for name, (type_, value) in pairs}
        return found | {name: str(value) for name, value in options.items()}

    def module(self) -> tuple[Any, dict[str, Any], Any]:
        options, signature, constants, _ = self._packed()
        return triton_module(self._kernel, signature, constants, options)

    def compile(self) -> Any:
        import triton

        options, *stated = self._packed()
        source = _source_class(self._kernel)(self._kernel, *stated)
        return triton.compile(source, self._backend.target, vars(options))

    def _packed(self) -> Any:
        return self._kernel._pack_args(self._backend, self._kwargs, *self._bound)


def triton_module(
    kernel: Any, signature: dict[str, Any], constants: dict[Any, Any], options: Any
) -> tuple[Any, dict[str, Any], Any]:
    """Lowers a kernel. Returns its optimised Triton IR, the parameters' types and the options."""
    from triton.compiler import ASTSource
    from triton.compiler.compiler import filter_traceback

    backend = _front_end_backend()
    options = backend.parse_options(options) if isinstance(options, dict) else options
    context = _mlir_context(backend)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    source = ASTSource(kernel, signature, constants)
    try:
        module = source.make_ir(backend.target, options, *helpers, context)
    except Exception as error:
        filter_traceback(error)
        raise
    # For a GPU before Hopper, tensor descriptors become plain pointers.
    return backend.make_ttir(module, {}, options, 80), signature, options


def compile_for_architecture(
    kernel: Any,
    signature: dict[str, str],
    constants: dict[str, Any],
    aligned: Collection[str],
    options: dict[str, Any],
    architecture: int,
) -> Any:
    """Compiles a kernel with an explicit signature for any GPU, without touching the driver."""
    import triton

    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = _source_class(kernel)(kernel, signature, constants, attributes)
    options = options | {"debug": bool(kernel.debug or triton.knobs.runtime.debug)}
    return triton.compile(source, gpu_target(architecture), options)


def _source_class(kernel: Any) -> Any:
    if kernel.is_gluon():
        return importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    return importlib.import_module("triton.compiler").ASTSource


def print_generically(module: Any) -> str:
    """The module's text in MLIR's generic form. This spoils the module for any other use.

    Triton's bindings have no switch for that form, but MLIR prints any invalid module in it. So
    this adds a function with no body.
    """
    from triton._C.libtriton import ir

    builder = ir.builder(module.context)
    type_ = builder.get_function_ty([], [])
    unfinished = builder.get_or_insert_function(module, "no body", type_, "private", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return str(module.str())

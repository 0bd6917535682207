"""Notes a trace's differentiable calls and saved tensors.

GradientRecorder in trace/gradients.py says when the tracer calls each method.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from .. import _compat
from .._errors import Mismatch, Untraceable
from ..autograd.formula import Formula, formula_of_class, overridden
from ..autograd.forward import ForwardCall
from ..autograd.function_classes import as_positional, backward_of, run_forward, signature_of
from ..autograd.layout import PackedContext, split_results
from ..autograd.policy import LAUNCHER_POLICY
from ..kernel.arguments import tensors_in, with_tensors
from ..trace.builder import DERIVED_BACKWARD, PlanBuilder
from ..trace.current import guarded_attribute
from ..trace.custom_ops import as_the_kernel_gets, under_autocast_rule
from ..trace.gradients import TapeResults
from ..trace.inline import inline
from ..trace.recording import InnerCall
from ..trace.tensors import watch_tensors
from ..trace.torch_calls import FunctionWatch
from ..trace.torch_writes import written_by
from .assembly import assemble
from .function_nodes import Backward, derive_from, is_source, with_node
from .notes import FormulaCall, Note, Notes, OpCall, Saved
from .seen_graph import SeenGraph, nodes_behind, what_ops_save
from .tape import Tapes

_UNKNOWN_HISTORY = (
    "it differentiates through a tensor whose history a trace cannot follow, such as a view that "
    "was made under no_grad, a new leaf or the result of a C++ Function; "
    "do that outside the function"
)
# Runs a forward, and returns what the caller gets and the packed context.
Forward = Callable[[], tuple[Any, PackedContext]]


@functools.cache
def _formula_of_class(cls: Any) -> Formula:
    found = formula_of_class(cls) or Formula(cls.backward)
    return Formula(found.backward, found.setup_context, found.forward, policy=LAUNCHER_POLICY)


@functools.cache
def _formula_of_custom_op(backward: Callable[..., Any], op: Any) -> Formula:
    return Formula(backward, policy=LAUNCHER_POLICY)


def _never_unpacked(position: int) -> NoReturn:
    raise Untraceable("it reads what autograd has saved; do that outside the function")


class TapeRecorder:
    """Records one trace of a call whose real run has built the graph `seen`."""

    def __init__(
        self, tapes: Tapes, seen: SeenGraph, builder: PlanBuilder, watch: FunctionWatch
    ) -> None:
        self._tapes = tapes
        self._seen = seen
        self._builder = builder
        self._watch = watch
        self._notes = Notes()
        self._noted: set[int] = set()  # The ids of the tensors that the notes mention.
        self._classes: dict[Formula, type] = {}
        self._is_in_formula = False
        # The trace's nodes hold this hook from C++, where the garbage collector sees no cycle.
        recorder = weakref.proxy(self)
        self._pack_hook = lambda tensor: recorder._pack(tensor)
        builder.guard_autograd_settings()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Autocast treats a leaf differently, and the fake arguments all start as leaves.
        with _compat.no_torch_function(), torch.enable_grad():
            for argument, fake in self._builder.tensor_arguments():
                if argument.requires_grad and not argument.is_cast_once:
                    with _compat.unobserved():
                        leaf = torch.empty(0, requires_grad=True, device="cpu")
                    derive_from(leaf, fake.requires_grad_(False))
        with torch.autograd.graph.saved_tensors_hooks(self._pack_hook, _never_unpacked):
            yield

    def _pack(self, tensor: torch.Tensor) -> int:
        with self._watch.guarded(), _compat.no_torch_function():
            self._notes.saved.append(self._saved_now(self._builder.stand_in(tensor)))
        return len(self._notes.saved) - 1

    def _saved_now(self, tensor: torch.Tensor, is_kept_on_context: bool = False) -> Saved:
        writes = self._builder.written[self._builder.root_of(tensor).slot.index]
        return Saved(tensor, writes, len(self._builder.argument_writes), is_kept_on_context)

    def _tensor_of(self, packed: Any) -> Any:
        return self._notes.saved[packed].tensor if type(packed) is int else packed

    def _used(self, tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, bool]]:
        """Checks that the tape can account for the history of each of a call's tensors."""
        used = [(tensor, tensor.requires_grad) for tensor in tensors]
        for tensor in (t for t, requires_grad in used if requires_grad):
            if torch.is_anomaly_enabled():
                raise Untraceable(
                    "anomaly detection is on, which needs a node for each op; switch it off"
                )
            if id(tensor) not in self._noted and not self._builder.is_given(tensor):
                raise Untraceable(_UNKNOWN_HISTORY)
            hooks = _compat.saved_tensors_hooks()
            if hooks is None or hooks[0] is not self._pack_hook:
                raise Untraceable(
                    "it sets saved-tensor hooks, as a checkpoint does; put that around the call"
                )
        return used

    def _add(self, note: Note) -> None:
        self._notes.pending.append(note)
        self._noted.update(map(id, (*note.made, *note.written, *(t for t, _ in note.used))))

    def after_op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self._is_in_formula or not torch.is_grad_enabled() or op.namespace != "aten":
            return
        tensors = tensors_in((args, kwargs))
        # A view of a constant matters too, because a later write may give both of them a history.
        is_view = op.is_view and op is not torch.ops.aten.lift_fresh.default
        if not (is_view or any(tensor.requires_grad for tensor in tensors)):
            return
        given = set(map(id, tensors))
        made = [tensor for tensor in tensors_in(result) if id(tensor) not in given]
        if (written := written_by(op, args, kwargs)) or made:
            self._add(Note(OpCall(op, args, kwargs, result), self._used(tensors), made, written))
        # Autocast shares the cast of a weight among calls, so a cast counts as a call of its own.
        if op is _compat.TO_COPY:
            self.after_call()

    def after_call(self) -> None:
        if not self._is_in_formula:
            self._notes.end_call()

    def _is_differentiated(self, tensors: list[torch.Tensor]) -> bool:
        with _compat.no_torch_function():
            needs_gradient = any(tensor.requires_grad for tensor in tensors)
        return needs_gradient and torch.is_grad_enabled() and not self._is_in_formula

    def apply_function(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or overridden(cls, "setup_context"):
            args = as_positional(cls.__name__, signature_of(cls), *args, **kwargs)
        args = tuple(map(self._builder.stand_in, args))
        inputs = [value for value in args if isinstance(value, torch.Tensor)]
        if not self._is_differentiated(inputs):
            return NotImplemented
        formula = _formula_of_class(cls)
        self._classes[formula] = cls
        forward = functools.partial(run_forward, cls.__name__, cls, formula, args, True)
        return self._call_formula(
            cls.__name__, functools.partial(backward_of, cls), inputs, forward
        )

    def call_op(
        self,
        op: Any,
        args: Any,
        kwargs: dict[str, Any],
        run: Callable[[Any, dict[str, Any]], Any],
        inner: InnerCall | None,
    ) -> Any:
        name = _compat.op_name_of(op) or ""
        definition = _compat.find_custom_op(name)
        if definition is None or not self._is_differentiated(tensors_in((args, kwargs))):
            return NotImplemented
        schema = _compat.schema_of(_compat.overload_of_custom_op(definition))
        args, keywords = as_the_kernel_gets(schema, args, kwargs)
        with under_autocast_rule(definition, args) as args:
            if isinstance(definition, _compat.CustomOp):
                return self._call_our_op(name, inner, args, keywords)
            return self._call_torchs_custom_op(name, definition, run, args, keywords)

    def _call_our_op(self, name: str, inner: InnerCall | None, args: Any, keywords: Any) -> Any:
        """Inlines the plan of the op's hidden forward."""
        inputs = tensors_in(args)
        needs = "".join(str(int(tensor.requires_grad)) for tensor in inputs)

        def forward() -> tuple[Any, PackedContext]:
            returned = NotImplemented
            if inner and inner.inputs.contract.returns_context:
                self._watch.before_step()
                with _compat.no_torch_function():
                    returned = inline(self._builder, inner, (needs, *args), keywords)
            if returned is NotImplemented:
                raise Untraceable(
                    f"it needs a gradient through {name}, which has no plan for that; "
                    "see tff.explain of that op"
                )
            results, packed = split_results(returned)
            return results[0] if len(results) == 1 else results, packed

        return self._call_formula(name, None, inputs, forward)

    def _call_torchs_custom_op(
        self, name: str, op: Any, run: Callable[[Any, Any], Any], args: Any, keywords: Any
    ) -> Any:
        find_backward = functools.partial(guarded_attribute, op, _compat.BACKWARD_OF_OP)
        inputs = [value for value in args if isinstance(value, torch.Tensor)]
        if find_backward() is None or len(inputs) < len(tensors_in(args)):
            raise Untraceable(
                f"it needs a gradient through {name}, which has no backward or takes a list of "
                "tensors; call it outside the function"
            )

        def forward() -> tuple[Any, PackedContext]:
            formula = _formula_of_custom_op(find_backward(), op)
            call = ForwardCall(name, formula, args, [tensor.requires_grad for tensor in inputs])
            output = run(args, keywords)
            outputs = output if isinstance(output, tuple) else [output]
            if len(tensors_in(outputs)) > sum(isinstance(each, torch.Tensor) for each in outputs):
                raise Untraceable(f"{name} returns a list of tensors; call it outside the function")
            if setup_context := guarded_attribute(op, _compat.SETUP_CONTEXT_OF_OP):
                extra = {"keyword_only_inputs": keywords} if keywords else {}
                watch_tensors(output)
                with self._watch.inside_op():
                    setup_context(ctx=call.context, inputs=args, output=output, **extra)
            return output, call.pack(outputs)

        return self._call_formula(name, find_backward, inputs, forward)

    def _call_formula(
        self,
        name: str,
        find_backward: Callable[[], Callable[..., Any]] | None,
        inputs: list[torch.Tensor],
        forward: Forward,
    ) -> Any:
        """Runs `forward` under a node, notes the call, and returns what the caller gets."""
        is_our_op = find_backward is None
        with self._watch.guarded(), _compat.no_torch_function():
            used = self._used(inputs)
        # What `forward` has returned. The node's outputs are the tensors in `output`.
        output: Any = None
        outputs: list[torch.Tensor] = []
        packed: Any = None

        def run() -> tuple[list[torch.Tensor], PackedContext]:
            nonlocal output, outputs, packed
            output, packed = forward()
            items = output if isinstance(output, tuple) else [output]
            # Only one of our ops has its autograd look for tensors inside lists.
            tensors = tensors_in(items) if is_our_op else filter(torch.is_tensor, items)
            outputs = list(map(self._builder.stand_in, tensors))
            intermediates = list(map(self._builder.stand_in, packed.intermediates))
            packed = packed._replace(intermediates=intermediates)
            return outputs, packed

        first_saved, self._is_in_formula = len(self._notes.saved), True
        try:
            results = with_node(name, find_backward and Backward(find_backward), inputs, run)
        finally:
            self._is_in_formula = False
        with self._watch.guarded(), _compat.no_torch_function():
            call = FormulaCall(find_backward, inputs, outputs, results, packed)
            self._note_formula(name, call, used, first_saved)
        self.after_call()
        watch_tensors(results)
        if is_our_op:
            return with_tensors(output, iter(results))
        remaining = iter(results)
        if not isinstance(output, tuple):
            return next(remaining, output)
        return tuple(next(remaining) if isinstance(item, torch.Tensor) else item for item in output)

    def _note_formula(
        self, name: str, call: FormulaCall, used: list[tuple[torch.Tensor, bool]], first_saved: int
    ) -> None:
        layout, saved = call.packed.layout, self._notes.saved
        written = [t for t, is_dirty in zip(call.outputs, layout.dirty, strict=True) if is_dirty]
        self._builder.check_writes(name, written)
        # The node has saved its tensors after those writes. The attributes of `ctx` come last.
        saved[first_saved:] = [
            self._saved_now(each.tensor, is_kept_on_context=position >= layout.saved_count)
            for position, each in enumerate(saved[first_saved:])
        ]
        # A tensor with a history that reaches `ctx` another way matters to a second derivative.
        others = (t for t in call.packed.intermediates if id(t) in self._noted and t.requires_grad)
        given = set(map(id, call.inputs))
        made = [tensor for tensor in call.results if id(tensor) not in given]
        self._add(Note(call, [*used, *((tensor, True) for tensor in others)], made, written))

    def finish(self, results: list[Any]) -> TapeResults | None:
        builder, seen = self._builder, self._seen
        if any(each.fake.grad_fn is not None for each in builder.outside.values()):
            raise Untraceable(
                "autograd records its write to a tensor that is no argument; write to a clone"
            )
        tensors = {i: t for i, t in enumerate(results) if isinstance(t, torch.Tensor)}
        made = {i: tensor for i, tensor in tensors.items() if not builder.is_given(tensor)}
        with_history = {i: tensor for i, tensor in made.items() if _compat.history_of(tensor)}
        for position in seen.requiring_grad & made.keys() - with_history.keys():
            if builder.root_of(made[position]).is_new:
                raise Untraceable(_UNKNOWN_HISTORY)
        if not self._noted.issuperset(map(id, with_history.values())):
            raise Untraceable(_UNKNOWN_HISTORY)
        nodes = nodes_behind((t.grad_fn for t in with_history.values()), lambda n: not is_source(n))
        self._check_nodes(nodes)
        tensor_of = None if seen.has_hooks else self._tensor_of
        if with_history.keys() != seen.with_history or what_ops_save(nodes, tensor_of) != seen.ops:
            raise Mismatch(
                "its trace and its real run build different autograd graphs; "
                "make it do the same when it is called twice"
            )
        if not with_history:
            return None
        builder.note_not_storable(DERIVED_BACKWARD)
        return assemble(self._tapes, builder, self._notes, results, with_history, seen)

    def _check_nodes(self, nodes: list[Any]) -> None:
        for node in nodes:
            if hasattr(node, "variable"):
                is_known = self._builder.is_given(node.variable)
            elif _compat.function_of_node(node):
                # A class that the function defines anew on each call would hold the trace's fakes.
                cls = self._classes.get(node.layout.formula) if hasattr(node, "layout") else node
                is_known = cls is None or cls in self._seen.functions
            else:
                is_known = "CppNode" not in node.name()
            if not is_known:
                raise Untraceable(_UNKNOWN_HISTORY)

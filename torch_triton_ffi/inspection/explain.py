"""`tff.explain`, which looks up the route of a call and prints it."""

from typing import Any

from ..autograd.opaque import is_differentiated
from ..kernel.arguments import tensors_held_by, tensors_in
from ..library.function_op import FunctionOp
from ..runtime.miss_handler import MissHandler
from ..runtime.observation import observing
from ..runtime.plan_cache import PrecompiledPlan
from ..runtime.routes import Answer, SelectedPlan, answer_for
from ..trace.arguments import is_object, walk_arguments
from ..trace.copies import restored_afterwards, with_copies
from .functions import resolve
from .graph_text import graph_lines
from .kernel_text import kernel_lines
from .plan_text import plan_text


def explain(fn: object, /, *args: Any, **kwargs: Any) -> str:
    """The plan that serves this call, or the reason and source line that keep it in Python.

    If the call has to be traced first, the function runs once, on copies of the tensors that it
    may write. For a call that needs a gradient, the plans that the backward has so far follow.
    """
    function = resolve("explain", fn)
    forward, backward = function._handlers_for(is_differentiated(tensors_in((args, kwargs))))
    if isinstance(function, FunctionOp) and backward is None:
        return f"{forward.name} runs natively, with no plan: it is one TVM-FFI function"
    answer = function._look_up(args, kwargs)
    if answer is None:
        objects = list(filter(is_object, walk_arguments((args, kwargs))))
        with (
            restored_afterwards(tensors_held_by(objects)),
            observing(forward.cache, is_explained=True) as seen,
        ):
            args, kwargs = with_copies((args, kwargs), function._may_write(args, kwargs))
            function(*args, **kwargs)
        if seen.inputs is None:
            return (
                f"{forward.name} does not run its host function for these arguments: its fake "
                "implementation or a kernel from register_kernel serves them"
            )
        answer = answer_for(seen.route, seen.inputs, seen.inputs.registers)
    texts = [_answer_text(forward, answer)]
    if backward:
        for traced in list(backward.cache.traced):
            selected = SelectedPlan(traced.loaded, traced.inputs, traced.inputs.registers)
            texts.append(_entry_text(f"The backward of {forward.name}", backward, selected))
    return "\n\n".join(texts)


def _answer_text(handler: MissHandler, answer: Answer) -> str:
    name = handler.name
    if answer is None:
        return (
            f"{name} has no plan yet, because this call autotuned, another thread is tracing it, "
            "or an op was defined again. Call tff.explain again."
        )
    if isinstance(answer, PrecompiledPlan):
        return answer.text
    if isinstance(answer, SelectedPlan):
        return _entry_text(name, handler, answer)
    text = f"{name} runs as Python: {answer.reason}"
    return (
        f"{text}\n{plan_text('Otherwise it', handler, *answer.preview)}" if answer.preview else text
    )


def _entry_text(title: str, handler: MissHandler, selected: SelectedPlan) -> str:
    entry = selected.loaded.entry
    sections = {
        "kernels": kernel_lines(selected),
        "graphs": graph_lines(selected, handler.options.graphs),
    }
    return plan_text(title, handler, entry, selected.inputs, sections)

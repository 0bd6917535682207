"""Describes the compiled kernels that a plan launches for one call, for `tff.explain`."""

from typing import TYPE_CHECKING, Any

from ..backends.variants import native_kernel
from ..kernel.arguments import Address
from ..plan.steps import Constant, Launch, Pointer
from ..runtime.routes import SelectedPlan
from ..trace.inputs import Inputs

if TYPE_CHECKING:
    from ..plan.loaded import Evaluator


def kernel_lines(selected: SelectedPlan) -> list[str]:
    """One line for each variant: its constexprs and options, and then its use of the GPU."""
    plan, value_of = selected.loaded.entry.plan, selected.loaded.evaluate(selected.registers)
    if plan is None or value_of is None:
        return []
    launches = (step for step in plan.steps if isinstance(step, Launch))
    return list(dict.fromkeys(_line_for(step, value_of, selected.inputs) for step in launches))


def _line_for(step: Launch, value_of: "Evaluator", inputs: Inputs) -> str:
    def value_on_call(argument: Any) -> Any:
        if isinstance(argument, Constant):
            return argument.value
        if not isinstance(argument, Pointer):
            return value_of(argument)
        # Only alignment matters, and torch aligns the start of each storage.
        bases = inputs.tensors[argument.base.index : argument.base.index + 1]
        start = sum(base.offset * base.dtype.itemsize for base in bases)
        return Address(argument.dtype, start + int(value_of(argument.byte_offset)))

    values = {name: value_on_call(argument) for name, argument in step.arguments.items()}
    config = {
        p.name: values[p.name] for p in step.kernel.params if p.is_constexpr and p.name in values
    }
    kernel = native_kernel(step.kernel, step.form, step.device)
    summary = kernel.summary(step.device, list(values.values()))
    if summary is None:
        summary = "not compiled yet for these arguments"
    text = ", ".join(f"{name}={value}" for name, value in config.items())
    return f"{step.kernel.__name__}({text}): {summary}"

"""Turns a kernel's IR into one C++ function, which runs one program of the grid."""

import contextlib
import functools
import importlib.resources
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..._errors import KernelError, Reason
from . import atomics, collectives, elementwise, formulas, loops, reductions
from .code import Code, Tensor
from .fusion import is_view, materialized_values
from .ir import Module, Operation, Region, Value
from .scalars import FLOATS, Unsupported, as_element, unsigned_type

ENTRY = "run_program"
_HEADERS = ("prelude.h", "elementary.h")
# One thread runs a whole program, so barriers are needless. Compiler hints are ignored.
_NO_EFFECT = {"gpu.barrier", "ttg.barrier", "ttg.local_barrier", "llvm.intr.assume"}
_EXITS = {"scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return"}
# A guess at how often a loop runs. It only affects how many threads a launch uses.
_LOOP_TRIPS = 16

# Emits the code that leaves a region, given the values that the region yields.
Exit = Callable[[list[Tensor]], None]


@dataclass(frozen=True)
class Translation:
    """A kernel's C++ source, and what the runtime needs to run it. `Code` explains the numbers."""

    source: str
    arena_bytes: int
    work: int
    # The messages of the device assertions. The function returns n if the nth of them fails, and 0
    # on success. The messages are not part of the source.
    assertions: list[str]


class _Translator:
    """Walks a kernel's IR in order, and emits C++ for each operation.

    Control flow and calls are translated here. Other operations go to the module for their kind.
    """

    def __init__(self, module: Module, kernel_name: str) -> None:
        self._module = module
        self._kernel_name = kernel_name
        self._materialized = materialized_values(module.root)
        self._tensors: dict[Value, Tensor] = {}
        self.code = Code()
        self.assertions: list[str] = []

    def kernel(self, function: Operation) -> None:
        """Emits the whole kernel. Each argument arrives as one 64-bit word of `cells`."""
        with self._reporting_unsupported(function):
            parameters = self._variables(function.blocks()[0].arguments)
        for position, parameter in enumerate(parameters):
            element, cell = parameter.element, f"cells[{position}]"
            if element in (*FLOATS, "ptr"):
                text = f"bits<{element}>(({unsigned_type(element)}){cell})"
            else:
                text = as_element(element, cell)
            self.code.line(f"{parameter.name} = {text};")
        self._region(function.regions[0], parameters, lambda _: self.code.line("return 0;"))

    def _variables(self, values: Sequence[Value]) -> list[Tensor]:
        return [self.code.variable(value.type) for value in values]

    def _region(self, region: Region, arguments: Sequence[Tensor], on_exit: Exit) -> None:
        """Emits the blocks of a region. Branches between them become `goto`s."""
        labels = {block.label: self.code.fresh("block") for block in region[1:]}
        inputs = {block.label: self._variables(block.arguments) for block in region[1:]}

        def jump(label: str, values: Sequence[Tensor]) -> None:
            loops.assign(self.code, inputs[label], values)
            self.code.line(f"goto {labels[label]};")

        for block in region:
            self._tensors.update(
                zip(block.arguments, inputs.get(block.label, arguments), strict=True)
            )
            if block.label in labels:
                self.code.line(f"{labels[block.label]}:;")
            for operation in block.operations:
                operands = [self._tensors[value] for value in operation.operands]
                if operation.name in _EXITS:
                    on_exit(operands)
                elif operation.name == "cf.br":
                    jump(operation.successors[0], operands)
                elif operation.name == "cf.cond_br":
                    first, second = operation.successors
                    with self.code.braces(f"if ({operands[0].scalar})"):
                        jump(first, operands[1 : 1 + len(inputs[first])])
                    jump(second, operands[1 + len(inputs[first]) :])
                else:
                    self._tensors.update(
                        zip(operation.results, self._results(operation, operands), strict=True)
                    )

    @contextlib.contextmanager
    def _reporting_unsupported(self, operation: Operation) -> Iterator[None]:
        """Turns `Unsupported` into an error that names the operation and the user's line."""
        try:
            yield
        except Unsupported as detail:
            what = f"{operation.name} {detail}".strip()
            place = Reason.at("", self._module.frames(operation))
            raise KernelError.lacking(self._kernel_name, what, place) from None

    def _results(self, operation: Operation, operands: list[Tensor]) -> list[Tensor]:
        with self._reporting_unsupported(operation):
            results = self._operation(operation, operands)
        return [
            loops.materialize(self.code, tensor) if value in self._materialized else tensor
            for value, tensor in zip(operation.results, results, strict=True)
        ]

    def _operation(self, operation: Operation, operands: list[Tensor]) -> list[Tensor]:
        code, name = self.code, operation.name
        if name in elementwise.NAMES:
            return [formulas.elementwise_result(operation, operands)]
        if is_view(operation):
            broadcasts = name in ("tt.splat", "tt.broadcast")
            return [formulas.view(operation.results[0].type, operands[0], broadcasts=broadcasts)]
        if name in collectives.BY_NAME:
            return collectives.BY_NAME[name](code, operation, *operands)
        if name in atomics.NAMES:
            return atomics.atomic(code, operation, *operands)
        match name:
            case "arith.constant" | "ub.poison":
                return [formulas.constant(code, operation)]
            case "tt.make_range":
                return [formulas.arange(operation)]
            case "tt.get_program_id" | "tt.get_num_programs":
                array = "program" if name == "tt.get_program_id" else "grid"
                (result,) = self._variables(operation.results)
                code.line(f"{result.name} = {array}[{operation.integer('axis')}];")
                return [result]
            case "tt.reduce" | "tt.scan":
                write = reductions.reduce if name == "tt.reduce" else reductions.scan
                combine = functools.partial(self._combine, operation.regions[0])
                return write(code, operation, combine, *operands)
            case "tt.call":
                callee = self._module.functions[operation.attributes["callee"].removeprefix("@")]
                arguments = [loops.materialize(code, operand) for operand in operands]
                return self._inline(callee.regions[0], arguments, operation.results)
            case "scf.if":
                return self._if(operation, operands[0])
            case "scf.for" | "scf.while":
                work = code.work
                results = (self._for if name == "scf.for" else self._while)(operation, operands)
                code.work = min(work + (code.work - work) * _LOOP_TRIPS, 2**31)
                return results
            case "tt.store":
                loops.store(code, *operands)
            case "tt.assert":
                reason = Reason.at(operation.attributes["message"], self._module.frames(operation))
                self.assertions.append(str(reason))
                with loops.each_element(code, operands[0]) as (holds,):
                    code.line(f"if (!{holds}) return {len(self.assertions)};")
            case _ if name not in _NO_EFFECT:
                raise Unsupported
        return []

    def _inline(
        self, region: Region, arguments: Sequence[Tensor], returns: Sequence[Value]
    ) -> list[Tensor]:
        """Emits a function's body in place, and returns variables with the types of `returns`."""
        results, end = self._variables(returns), self.code.fresh("end")

        def leave(values: list[Tensor]) -> None:
            loops.assign(self.code, results, values)
            self.code.line(f"goto {end};")

        self._region(region, arguments, leave)
        self.code.line(f"{end}:;")
        return results

    def _combine(self, region: Region, texts: Sequence[str]) -> list[str]:
        arguments = self._variables(region[0].arguments)
        for argument, text in zip(arguments, texts, strict=True):
            self.code.line(f"{argument.name} = {text};")
        results = self._inline(region, arguments, region[0].arguments[: len(texts) // 2])
        return [result.scalar for result in results]

    def _if(self, operation: Operation, condition: Tensor) -> list[Tensor]:
        results = self._variables(operation.results)
        for header, region in zip(
            (f"if ({condition.scalar})", "else"), operation.regions, strict=True
        ):
            with self.code.braces(header):
                self._region(region, [], functools.partial(loops.assign, self.code, results))
        return results

    def _for(self, operation: Operation, operands: list[Tensor]) -> list[Tensor]:
        counter, *carried = self._variables(operation.blocks()[0].arguments)
        loops.assign(self.code, carried, operands[3:])
        start, end, step = (operand.scalar for operand in operands[:3])
        i, type_ = counter.name, counter.element
        type_ = unsigned_type(type_) if operation.flag("unsignedCmp") else type_
        with self.code.braces(f"for ({i} = {start}; ({type_}){i} < ({type_}){end}; {i} += {step})"):
            repeat = functools.partial(loops.assign, self.code, carried)
            self._region(operation.regions[0], [counter, *carried], repeat)
        return carried

    def _while(self, operation: Operation, operands: list[Tensor]) -> list[Tensor]:
        carried, results = self._variables(operation.operands), self._variables(operation.results)
        loops.assign(self.code, carried, operands)

        def test(values: list[Tensor]) -> None:
            loops.assign(self.code, results, values[1:])
            self.code.line(f"if (!{values[0].scalar}) break;")

        with self.code.braces("for (;;)"):
            self._region(operation.regions[0], carried, test)
            self._region(
                operation.regions[1], results, functools.partial(loops.assign, self.code, carried)
            )
        return results


def translate(module: Module, entry: str, kernel_name: str) -> Translation:
    """Translates the function `entry` of `module`. `kernel_name` is for error messages."""
    translator = _Translator(module, kernel_name)
    translator.kernel(module.functions[entry])
    code = translator.code
    lines = [
        *(importlib.resources.files(__package__).joinpath(h).read_text("utf-8") for h in _HEADERS),
        *code.function_definitions(),
        f'extern "C" int {ENTRY}(const i64* cells, const i64* program, const i64* grid,',
        "char* __restrict arena) {",
        *code.declarations,
        *code.body,
        "}\n",
    ]
    return Translation("\n".join(lines), code.arena_bytes, code.work, translator.assertions)

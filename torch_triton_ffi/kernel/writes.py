"""Finds the pointer arguments that a compiled kernel may write through, by reading its IR.

A missed write corrupts a tensor silently, while a false one only costs a copy or a clear error. So
the tables below list the ops that are known to be harmless, and any other op is assumed to write
through every pointer that it takes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .arguments import leaves

# These ops write through their first operand, and store their other operands in memory.
_STORES = {
    *("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_store"),
    *("tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter"),
    *("ttng.async_tma_copy_local_to_global", "ttng.async_tma_reduce", "ttng.async_tma_scatter"),
}
_SHARED_MEMORY_STORES = {"ttg.local_store", "ttg.local_alloc"}
# The results of these ops come from memory, and not from their operands.
_LOADS = {
    *("tt.load", "tt.atomic_load", "tt.atomic_poll", "tt.descriptor_load", "tt.descriptor_gather"),
    *("ttg.async_copy_global_to_local", "ttng.async_tma_copy_global_to_local"),
    *("ttng.async_tma_gather", "ttg.local_load", "amdg.buffer_load", "amdg.buffer_load_to_local"),
}
# The results of these ops point into the same tensor as their first operand.
_OFFSETS = {"tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor"}
# These ops can compute an offset from a pointer. `base + (other - base)` points into `other`.
_DISTANCES = re.compile(
    r"arith\.(addi|subi|muli|div[su]i|shr[su]i|ext[su]i|trunci|select)"
    r"|tt\.(splat|broadcast|expand_dims)|ttg\.convert_layout"
)
# These ops write no global memory, and their results may point wherever any operand does.
_HARMLESS = re.compile(
    r"(arith|math|ub|gluon)\..*|.*prefetch.*"
    r"|tt\.(splat|unsplat|broadcast|expand_dims|reshape|trans|cat|join|split|gather|bitcast)"
    r"|tt\.(ptr_to_int|int_to_ptr|print|assert|reduce|scan|map_elementwise)"
    r"|ttg\.convert_layout|ttng\.(reinterpret_tensor_descriptor|tensormap_fenceproxy_acquire)"
)
_ASSEMBLY = {"tt.elementwise_inline_asm", "ttg.inline_asm"}
# Matches a whole statement of PTX or AMD assembly whose instruction can write global memory.
_WRITING_INSTRUCTION = re.compile(
    r"(?<![\w.%$])(?:st|atom|red|cp|multimem|sust|sured|tensormap|discard|call"
    r"|[\w.]*(?:store|atomic)\w*)\b[^;]*"
)
# A value ID that stands for everything that the kernel has stored, since a stored pointer can be
# loaded again.
_MEMORY = -1


@dataclass(frozen=True)
class _Op:
    """One operation of the IR. Values and regions are given by their IDs."""

    name: str
    operands: list[int]
    results: list[int]
    regions: list[int]
    parent_region: int | None
    # The name of a function or of a callee.
    symbol: str | None
    assembly: str | None
    constraints: str | None
    is_pure: bool


def _written_by_assembly(op: _Op) -> list[int]:
    """The operands that inline assembly may write through: all, if it computes an address."""
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", op.assembly or "st")
    constraints = (op.constraints or "").split(",")
    outputs = sum("=" in constraint for constraint in constraints)
    inputs = sum("=" not in constraint and "~" not in constraint for constraint in constraints)
    written = []
    for statement in _WRITING_INSTRUCTION.findall(text):
        if re.match(r"\S*\.prefetch|(cp|st|atom|red)(\.(?!global)\w+)*\.shared", statement):
            continue  # it fills a cache, or its destination is shared memory
        target = re.match(r"(?:st|atom|red)\.[^[]*\[\s*\$(\d+)\s*(?:\+\s*\d+\s*)?]", statement)
        if target is None or inputs != len(op.operands) or int(target[1]) < outputs:
            return op.operands
        written.append(op.operands[int(target[1]) - outputs])
    return written


class _Flow:
    """A data-flow graph that links each SSA value to those from which it may get an address."""

    def __init__(self, module: Any) -> None:
        self._ops: list[_Op] = []
        self._types: dict[int, str] = {}
        # For each region, its blocks with their arguments. The entry block comes first.
        self._blocks: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        module.walk(self._read)
        self._functions = {
            op.symbol: op.regions[0]
            for op in self._ops
            if op.name == "tt.func" and op.regions[0] in self._blocks
        }
        self._owners = {region: op for op in self._ops for region in op.regions}
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        self._makers = {result: op for op in self._ops for result in op.results}
        # The values that some op writes through.
        self._targets: list[int] = []
        for op in self._ops:
            if not self._connect_control_flow(op):
                self._connect_data_flow(op)

    def _ids(self, values: list[Any]) -> list[int]:
        self._types.update((value.id(), str(value.get_type())) for value in values)
        return [value.id() for value in values]

    def _read(self, op: Any) -> None:
        name, block = op.get_name(), op.get_block()
        region = None if block is None else block.get_parent().id()
        if region is not None and block.id() not in self._blocks[region]:
            arguments = [block.get_argument(i) for i in range(block.get_num_arguments())]
            self._blocks[region][block.id()] = self._ids(arguments)
        symbol = op.get_str_attr("sym_name") if name == "tt.func" else None
        record = _Op(
            name=name,
            operands=self._ids([op.get_operand(i) for i in range(op.get_num_operands())]),
            results=self._ids([op.get_result(i) for i in range(op.get_num_results())]),
            regions=[op.get_region(i).id() for i in range(op.get_num_regions())],
            parent_region=region,
            symbol=op.get_flat_symbol_ref_attr("callee") if name == "tt.call" else symbol,
            assembly=op.get_str_attr("asm_string"),
            constraints=op.get_str_attr("constraints"),
            is_pure=bool(op.get_bool_attr("pure")),
        )
        self._ops.append(record)

    def _arguments(self, region: int) -> list[int]:
        return next(iter(self._blocks[region].values()), [])

    def parameters(self, function: str) -> list[int]:
        return self._arguments(self._functions[function])

    def _pass(self, sources: list[int], targets: list[int]) -> None:
        """Links each target to the source at the same position."""
        for source, target in zip(sources, targets, strict=False):
            self._sources[target].add(source)

    def _mix(self, sources: list[int], targets: list[int]) -> None:
        """Links each target to every source."""
        for target in targets:
            self._sources[target].update(sources)

    def _connect_control_flow(self, op: _Op) -> bool:
        """Links the values that `op` passes between blocks. Returns False if it is no such op."""
        owner = self._owners.get(op.parent_region) if op.parent_region is not None else None
        if op.name == "scf.for":
            self._pass(op.operands[3:], self._arguments(op.regions[0])[1:])
            self._pass(self._arguments(op.regions[0])[1:], op.results)
        elif op.name == "scf.while":
            self._pass(op.operands, self._arguments(op.regions[0]))
        elif op.name == "scf.condition" and owner:
            self._pass(op.operands[1:], self._arguments(owner.regions[1]))
            self._pass(op.operands[1:], owner.results)
        elif op.name == "scf.yield" and owner:
            first = self._arguments(owner.regions[0])
            targets = {"scf.for": first[1:], "scf.while": first}.get(owner.name, owner.results)
            self._pass(op.operands, targets)
        elif op.name == "ttg.warp_specialize":
            pass  # its partitions and its default region's ttg.warp_yield do the passing
        elif op.name == "ttg.warp_specialize.partitions" and owner:
            # Which of the two ops has the captured values depends on Triton's version.
            for region in op.regions:
                self._pass(op.operands or owner.operands, self._arguments(region))
        elif op.name == "ttg.warp_yield" and owner:
            self._pass(op.operands, owner.results)
        elif op.name == "tt.call" and op.symbol in self._functions:
            self._pass(op.operands, self.parameters(op.symbol or ""))
        elif op.name == "tt.return" and owner:
            for call in self._ops:
                if call.name == "tt.call" and call.symbol == owner.symbol:
                    self._pass(op.operands, call.results)
        elif op.name.startswith("cf.") and op.parent_region is not None:
            # The bindings do not give a branch's destinations: assume any that fits.
            for target in leaves(list(self._blocks[op.parent_region].values())[1:]):
                fitting = (v for v in op.operands if self._types[v] == self._types[target])
                self._sources[target].update(fitting)
        elif op.name.endswith(("return", "yield")) and owner:  # as in the body of a reduction
            self._mix(op.operands, [*owner.results, *self._region_arguments(owner)])
        else:
            return False
        return True

    def _region_arguments(self, op: _Op) -> list[int]:
        return [value for region in op.regions for value in self._arguments(region)]

    def _connect_data_flow(self, op: _Op) -> None:
        if op.name in _STORES:
            self._targets.append(op.operands[0])
            self._mix(op.operands[1:], [_MEMORY])
            self._mix([_MEMORY], op.results)
        elif op.name in _SHARED_MEMORY_STORES:
            self._mix(op.operands, [_MEMORY])
        elif op.name in _LOADS:
            self._mix([_MEMORY], op.results)
        elif op.name in _OFFSETS:
            self._mix([op.operands[0], *self._pointers_behind(op.operands[1:])], op.results)
        elif op.name == "ttng.tensormap_create":  # fills in a descriptor of its second operand
            self._mix(op.operands[1:2], op.operands[:1])
        elif op.name != "arith.cmpi":
            self._mix(op.operands, [*op.results, *self._region_arguments(op)])
            self._targets += self._written_by_other(op)

    def _pointers_behind(self, offsets: list[int]) -> Iterator[int]:
        """The pointers from which integer `offsets` were computed."""
        pending, seen = list(offsets), set(offsets)
        while pending:
            maker = self._makers.get(pending.pop())
            if maker and maker.name == "tt.ptr_to_int":
                yield maker.operands[0]
            elif maker and _DISTANCES.fullmatch(maker.name):
                pending += set(maker.operands) - seen
                seen.update(maker.operands)

    def _written_by_other(self, op: _Op) -> list[int]:
        if op.name in _ASSEMBLY:
            return self._addresses_among(_written_by_assembly(op), "i64")
        if op.name in ("tt.extern_elementwise", "tt.call"):
            return [] if op.is_pure else self._addresses_among(op.operands, "i64")
        return [] if _HARMLESS.fullmatch(op.name) else self._addresses_among(op.operands)

    def _addresses_among(self, values: list[int], *other_types: str) -> list[int]:
        types = ("ptr", "tensordesc", *other_types)
        return [value for value in values if any(name in self._types[value] for name in types)]

    def written(self) -> set[int]:
        """Every value from which the address of some write may come."""
        pending = list(self._targets)
        reached = set(pending)
        while pending:
            fresh = self._sources[pending.pop()] - reached
            reached |= fresh
            pending += fresh
        return reached


def written_in(module: Any, records: list[dict[str, Any]]) -> frozenset[int]:
    """The positions, among the flat arguments, of the pointers that the kernel may write.

    `module` is the kernel's IR, and `records` is the result of `parameter_records`.
    """
    flow = _Flow(module)
    parameters = flow.parameters(module.get_entry_func_name())
    if len(parameters) == len(records):  # if they cannot be paired, every pointer counts
        written = flow.written()
        records = [r for r, value in zip(records, parameters, strict=True) if value in written]
    return frozenset(record["argument"] for record in records if record["type"].startswith("*"))

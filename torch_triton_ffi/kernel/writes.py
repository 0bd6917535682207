"""Finds, in a compiled kernel's IR, the pointer arguments that it may store through."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from .arguments import leaves

# Each writes through its first operand.
_WRITES = {
    "tt.store",
    "tt.atomic_rmw",
    "tt.atomic_cas",
    "tt.atomic_store",
    "tt.descriptor_store",
    "tt.descriptor_reduce",
    "tt.descriptor_scatter",
    "ttng.async_tma_copy_local_to_global",
    "ttng.async_tma_reduce",
    "ttng.async_tma_scatter",
}
# Their results come from memory or are flags, so they point into none of their operands.
_NOT_ADDRESSES = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather", "arith.cmpi"}
# Their results point where their first operand does.
_OFFSETS = {"tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor"}


@dataclass(frozen=True)
class _Op:
    name: str
    operands: list[int]
    results: list[int]
    regions: list[int]
    parent_region: int | None
    symbol: str | None


class _Flow:
    """Which SSA values each value may take its address from."""

    def __init__(self, module: Any) -> None:
        self._ops: list[_Op] = []
        self._types: dict[int, str] = {}
        # A region's blocks, entry first, each with its arguments.
        self._blocks: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        module.walk(self._read)
        self._functions = {op.symbol: op.regions[0] for op in self._ops if op.name == "tt.func"}
        self._owners = {region: op for op in self._ops for region in op.regions}
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        for op in self._ops:
            self._connect(op)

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
        self._ops.append(
            _Op(
                name,
                self._ids([op.get_operand(i) for i in range(op.get_num_operands())]),
                self._ids([op.get_result(i) for i in range(op.get_num_results())]),
                [op.get_region(i).id() for i in range(op.get_num_regions())],
                region,
                op.get_flat_symbol_ref_attr("callee") if name == "tt.call" else symbol,
            )
        )

    def _arguments(self, region: int) -> list[int]:
        return next(iter(self._blocks[region].values()), [])

    def parameters(self, function: str) -> list[int]:
        return self._arguments(self._functions[function])

    def _pass(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._sources[target].add(source)

    def _connect(self, op: _Op) -> None:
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
        elif op.name == "tt.call":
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
        elif op.name not in _WRITES | _NOT_ADDRESSES:
            for result in op.results:
                self._sources[result].update(
                    op.operands[:1] if op.name in _OFFSETS else op.operands
                )

    def written(self) -> set[int]:
        pending = [op.operands[0] for op in self._ops if op.name in _WRITES]
        reached = set(pending)
        while pending:
            fresh = self._sources[pending.pop()] - reached
            reached |= fresh
            pending += fresh
        return reached


def written_in(module: Any, records: list[dict[str, Any]]) -> frozenset[int]:
    """Positions of the written pointers among the flat arguments, given parameter_records."""
    flow = _Flow(module)
    parameters = flow.parameters(module.get_entry_func_name())
    if len(parameters) != len(records):
        return frozenset()
    written = flow.written()
    return frozenset(
        record["argument"]
        for record, value in zip(records, parameters, strict=True)
        if value in written and record["type"].startswith("*")
    )

"""A word-level netlist. A bit is an integer: 0 and 1 are constants, and any other is a net."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Bits = tuple[int, ...]  # the least significant bit first
Direction = Literal["input", "output"]
Attributes = dict[str, int | str]

BITWISE_OPERATORS = frozenset({"and", "or", "xor", "not"})
# Each output bit depends only on the operands' bits at or below its own index.
ARITHMETIC_OPERATORS = frozenset({"add", "subtract", "negate", "multiply"})
COMPARISON_OPERATORS = frozenset({"==", "!=", "<", "<=", ">", ">="})


class SizedInteger(NamedTuple):
    value: int
    width: int


ParameterValue = int | str | SizedInteger


@dataclass
class NamedWire:
    name: str
    bits: Bits
    attributes: Attributes = field(default_factory=dict)
    section: str = ""  # the submodule that was merged into this one, if it declares the wire


@dataclass(frozen=True)
class BlockDescription:
    """What a module's header says of the Amaranth object that the module comes from."""

    class_name: str
    purpose: str
    latency: int | None = None
    interface: tuple[str, ...] = ()  # the names of its port signals, inputs first
    parameters: tuple[tuple[str, int], ...] = ()
    keep_hierarchy: bool = False


@dataclass(eq=False)
class HierarchyScope:
    """The cells that become one module."""

    name: str
    description: BlockDescription
    parent: "HierarchyScope | None" = None
    wires: list[NamedWire] = field(default_factory=list)


@dataclass
class BitAssignment:
    offset: int
    value: Bits


@dataclass
class BitConditional:
    """An if/else-if chain. Each branch has a condition bit and a body."""

    branches: list[tuple[int, list["BitStatement"]]]
    otherwise: list["BitStatement"] = field(default_factory=list)


BitStatement = BitAssignment | BitConditional


class MemoryWrite(NamedTuple):
    clock: int
    address: Bits
    data: Bits
    enables: Bits  # one per data bit


@dataclass(eq=False)
class MemoryCell:
    scope: HierarchyScope
    name: str
    width: int
    depth: int
    attributes: Attributes
    initial_rows: tuple[int, ...] = ()
    writes: list[MemoryWrite] = field(default_factory=list)

    def get_input_bits(self) -> Bits:
        return tuple(bit for w in self.writes for bit in (w.clock, *w.address, *w.data, *w.enables))


@dataclass(eq=False)
class OperationCell:
    """Combinational logic. Operands have the output's width, with these exceptions.

    A comparison's have equal widths. A product's are no wider than it. A `select`'s first is the
    condition, a shift's second is the distance, and a `read`'s is an address in `memory`.
    """

    scope: HierarchyScope
    operator: str
    operands: list[Bits]
    output: Bits
    signed: bool = False
    memory: MemoryCell | None = None

    def get_input_bits(self) -> Bits:
        return tuple(itertools.chain(*self.operands))


@dataclass(eq=False)
class RegisterCell:
    """Takes `initial_value` while any of `resets` is high, and otherwise runs `body`."""

    scope: HierarchyScope
    name: str
    output: Bits
    clock: int
    body: list[BitStatement]
    initial_value: int = 0
    resets: Bits = ()
    is_reset_asynchronous: bool = False
    attributes: Attributes = field(default_factory=dict)
    read_port: OperationCell | None = None  # if this is a memory's output register
    is_redundant_copy: bool = False
    section: str = ""

    def get_input_bits(self) -> Bits:
        return (self.clock, *self.resets, *iterate_statement_bits(self.body))


@dataclass(eq=False)
class InstanceCell:
    scope: HierarchyScope
    name: str
    module: str
    inputs: dict[str, Bits]
    outputs: dict[str, Bits]
    parameters: dict[str, ParameterValue] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)
    submodule: "ModuleNetlist | None" = None  # if `partition` created this instance

    def get_input_bits(self) -> Bits:
        return tuple(itertools.chain(*self.inputs.values()))


NetlistCell = OperationCell | RegisterCell | MemoryCell | InstanceCell


class NetlistPort(NamedTuple):
    direction: Direction
    bits: Bits


@dataclass(eq=False)
class ModuleNetlist:
    """The cells of `scope` and, until `partition` has run, those of the scopes below it."""

    scope: HierarchyScope
    ports: dict[str, NetlistPort] = field(default_factory=dict)
    operations: list[OperationCell] = field(default_factory=list)
    registers: list[RegisterCell] = field(default_factory=list)
    memories: list[MemoryCell] = field(default_factory=list)
    instances: list[InstanceCell] = field(default_factory=list)
    scopes: list[HierarchyScope] = field(default_factory=list)  # each after its parent
    aliases: dict[int, int] = field(default_factory=dict)  # `simplification` removes them
    bit_count: int = 2

    def list_cells(self) -> list[NetlistCell]:
        return [*self.operations, *self.registers, *self.memories, *self.instances]

    def map_drivers(self) -> dict[int, OperationCell | RegisterCell]:
        cells: list[OperationCell | RegisterCell] = [*self.operations, *self.registers]
        return {bit: cell for cell in cells for bit in cell.output}

    def create_bits(self, width: int) -> Bits:
        self.bit_count += width
        return tuple(range(self.bit_count - width, self.bit_count))

    def add_operation(
        self, scope: HierarchyScope, operator: str, operands: list[Bits], width: int
    ) -> Bits:
        self.operations.append(OperationCell(scope, operator, operands, self.create_bits(width)))
        return self.operations[-1].output

    def resolve_aliases(self, bits: Bits) -> Bits:
        aliases = self.aliases
        while not aliases.keys().isdisjoint(bits):
            bits = tuple(map(aliases.get, bits, bits))
        return bits

    def evaluate_statements(
        self, scope: HierarchyScope, statements: list[BitStatement], value: Bits
    ) -> Bits:
        """Return `value` as `statements` leave it, adding a multiplexer for each condition."""
        for statement in statements:
            if isinstance(statement, BitAssignment):
                end = statement.offset + len(statement.value)
                value = (*value[: statement.offset], *statement.value, *value[end:])
                continue
            result = self.evaluate_statements(scope, statement.otherwise, value)
            for condition, body in reversed(statement.branches):
                if_true = self.evaluate_statements(scope, body, value)
                differing = [i for i, bit in enumerate(if_true) if bit != result[i]]
                if differing:
                    span = slice(differing[0], differing[-1] + 1)
                    operands = [(condition,), if_true[span], result[span]]
                    selected = self.add_operation(scope, "select", operands, len(operands[1]))
                    result = (*result[: span.start], *selected, *result[span.stop :])
            value = result
        return value

    def sort_operations(self) -> None:
        """Put each operation after those that it reads, except around a word-level cycle."""
        drivers = {bit: operation for operation in self.operations for bit in operation.output}
        ordered: list[OperationCell] = []
        visited: set[OperationCell | None] = {None}
        stack: list[tuple[OperationCell | None, Iterator[OperationCell | None]]]
        stack = [(None, iter(self.operations))]
        while stack:
            current, sources = stack[-1]
            source = next((source for source in sources if source not in visited), None)
            if source is not None:
                visited.add(source)
                bits = self.resolve_aliases(source.get_input_bits())
                stack.append((source, iter(dict.fromkeys(map(drivers.get, bits)))))
                continue
            stack.pop()
            if current is not None:
                ordered.append(current)
        self.operations = ordered


def get_output_bits(cell: NetlistCell) -> Bits:
    if isinstance(cell, InstanceCell):
        return tuple(itertools.chain(*cell.outputs.values()))
    return () if isinstance(cell, MemoryCell) else cell.output


def iterate_statement_bits(
    statements: list[BitStatement], *, conditions: bool = True
) -> Iterator[int]:
    for statement in statements:
        if isinstance(statement, BitAssignment):
            yield from statement.value
            continue
        for condition, body in statement.branches:
            if conditions:
                yield condition
            yield from iterate_statement_bits(body, conditions=conditions)
        yield from iterate_statement_bits(statement.otherwise, conditions=conditions)


def map_statement_bits(
    statements: list[BitStatement], function: Callable[[Bits], Bits]
) -> list[BitStatement]:
    """Return `statements` with `function` applied to their bits and constant conditions folded."""
    mapped: list[BitStatement] = []
    for statement in statements:
        if isinstance(statement, BitAssignment):
            mapped.append(BitAssignment(statement.offset, function(statement.value)))
            continue
        branches, otherwise = [], statement.otherwise
        for original, body in statement.branches:
            (condition,) = function((original,))
            if condition == 1:
                otherwise = body
                break
            if condition != 0:
                branches.append((condition, map_statement_bits(body, function)))
        otherwise = map_statement_bits(otherwise, function)
        while branches and not branches[-1][1] and not otherwise:
            branches.pop()
        mapped += [BitConditional(branches, otherwise)] if branches else otherwise
    return mapped


def encode_constant(value: int, width: int) -> Bits:
    return tuple(map(int, reversed(f"{value % (1 << width):0{width}b}"))) if width else ()


def decode_constant(bits: Sequence[int], *, signed: bool = False) -> int:
    value = int("".join(map(str, reversed(bits))) or "0", 2)
    return value - (1 << len(bits)) if signed and bits and bits[-1] else value


def is_constant(bits: Sequence[int]) -> bool:
    return max(bits, default=0) <= 1


def resize_bits(bits: Bits, width: int, *, signed: bool) -> Bits:
    return bits[:width] + (bits[-1] if signed and bits else 0,) * (width - len(bits))

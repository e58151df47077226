"""Triple modular redundancy: three copies of each state element, read through a majority voter."""

from dataclasses import replace
from typing import Literal

from hwgen.hardware.hdl.netlist import (
    BitAssignment,
    Bits,
    BlockDescription,
    HierarchyScope,
    MemoryCell,
    ModuleNetlist,
    NamedWire,
    OperationCell,
    RegisterCell,
    iterate_statement_bits,
    map_statement_bits,
)

Triplication = Literal["none", "control", "all"]

# A `Signal` or `Memory` with this attribute, 1 or 0, overrides its module's setting.
OVERRIDE_ATTRIBUTE = "triplicate"
COPY_SUFFIXES = ("a", "b", "c")

_MEMORY_PORTS = ("write_enable", "write_address", "write_data", "read_address", "read_data")
_MEMORY_COPY = BlockDescription(
    "MemoryCopy",
    "One of three copies of a memory. Its own module keeps synthesis from merging the copies.",
    interface=_MEMORY_PORTS,
    keep_hierarchy=True,
)


def triplicate_state(netlist: ModuleNetlist, level: Triplication) -> None:
    """Triplicate the registers that have a reset (`control`), or `all` registers and memories."""
    for memory in list(netlist.memories):
        if memory.attributes.pop(OVERRIDE_ATTRIBUTE, level == "all"):
            _triplicate_memory(netlist, memory)
    registers = []
    for register in netlist.registers:
        default = level == "all" or (level == "control" and bool(register.resets))
        override = register.attributes.pop(OVERRIDE_ATTRIBUTE, default)
        # A RAM's output register is part of the RAM primitive, and is copied with its memory.
        is_in_ram = register.read_port and register.read_port.memory.writes  # type: ignore[union-attr]
        registers += (
            _triplicate_register(netlist, register) if override and not is_in_ram else [register]
        )
    netlist.registers = registers
    netlist.sort_operations()


def _triplicate_register(netlist: ModuleNetlist, register: RegisterCell) -> list[RegisterCell]:
    """Every copy loads the next state of the voted value, so an upset lasts one cycle."""
    scope, name = register.scope, register.name or "state"
    next_value = netlist.evaluate_statements(scope, register.body, register.output)
    scope.wires.append(NamedWire(f"{name}_next", next_value, section=register.section))
    copies = [
        replace(
            register,
            name=f"{name}_{suffix}",
            output=netlist.create_bits(len(register.output)),
            body=[BitAssignment(0, next_value)],
            attributes=register.attributes | {"dont_touch": "true"},
            is_redundant_copy=True,
        )
        for suffix in COPY_SUFFIXES
    ]
    _add_voter(netlist, scope, [copy.output for copy in copies], register.output)
    return copies


def _triplicate_memory(netlist: ModuleNetlist, memory: MemoryCell) -> None:
    """A row's upset is outvoted until the row is written again."""
    reads = [operation for operation in netlist.operations if operation.memory is memory]
    registers = {r.read_port: r for r in netlist.registers if r.read_port in reads}
    outputs: dict[OperationCell, list[Bits]] = {read: [] for read in reads}
    for suffix in COPY_SUFFIXES:
        scope = HierarchyScope(f"{memory.name}_{suffix}", _MEMORY_COPY, parent=memory.scope)
        netlist.scopes.append(scope)
        copy = replace(memory, scope=scope)
        netlist.memories.append(copy)
        for write in memory.writes:
            enables = tuple(dict.fromkeys(write.enables))
            scope.wires.append(NamedWire("clk", (write.clock,)))
            scope.wires += map(NamedWire, _MEMORY_PORTS, (enables, write.address, write.data))
        for read in reads:
            data = netlist.create_bits(len(read.output))
            netlist.operations.append(replace(read, scope=scope, output=data, memory=copy))
            if register := registers.get(read):
                data = _copy_read_register(netlist, register, netlist.operations[-1])
            scope.wires += map(NamedWire, _MEMORY_PORTS[3:], (read.operands[0], data))
            outputs[read].append(data)
        scope.wires = [wire for wire in scope.wires if wire.bits]
    netlist.memories.remove(memory)
    for read in reads:
        netlist.operations.remove(read)
        if register := registers.get(read):
            netlist.registers.remove(register)
        _add_voter(netlist, memory.scope, outputs[read], (register or read).output)


def _copy_read_register(
    netlist: ModuleNetlist, register: RegisterCell, read: OperationCell
) -> Bits:
    assert register.read_port is not None
    original = register.read_port.output
    body = map_statement_bits(register.body, lambda bits: read.output if bits == original else bits)
    first_bit = next(iterate_statement_bits(body), 0)
    if first_bit not in read.output:
        read.scope.wires.append(NamedWire("read_enable", (first_bit,)))
    output = netlist.create_bits(len(register.output))
    copy = replace(register, scope=read.scope, output=output, body=body, read_port=read, section="")
    netlist.registers.append(copy)
    return output


def _add_voter(
    netlist: ModuleNetlist, scope: HierarchyScope, copies: list[Bits], output: Bits
) -> None:
    a, b, c = copies
    width = len(output)
    both = netlist.add_operation(scope, "and", [a, b], width)
    either = netlist.add_operation(scope, "or", [a, b], width)
    tie_break = netlist.add_operation(scope, "and", [c, either], width)
    netlist.operations.append(OperationCell(scope, "or", [both, tie_break], output))

"""Lowering of one module's netlist to a syntax tree."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hwgen.hardware.hdl.names import RESERVED_WORDS, NameScope, legalize_name, qualify_name
from hwgen.hardware.hdl.netlist import (
    COMPARISON_OPERATORS,
    BitAssignment,
    Bits,
    BitStatement,
    InstanceCell,
    MemoryCell,
    ModuleNetlist,
    NamedWire,
    OperationCell,
    RegisterCell,
    decode_constant,
)
from hwgen.hardware.hdl.rtlil import split_write
from hwgen.hardware.hdl.syntax import (
    HdlAssignment,
    HdlConditional,
    HdlConnection,
    HdlExpression,
    HdlInstance,
    HdlMemory,
    HdlModule,
    HdlProcess,
    HdlSignal,
    HdlStatement,
)

# An unnamed value with one reader is written inline, up to this many operands.
_MAX_INLINE_OPERANDS = 40
# An unnamed value of up to this many operands is repeated at each reader.
_MAX_REPEATED_OPERANDS = 5
_INVERSE_COMPARISONS = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_RESULT_NOUNS = {
    **dict.fromkeys(COMPARISON_OPERATORS, "condition"),
    **dict.fromkeys(("<<", ">>"), "shifted"),
    **{"add": "sum", "subtract": "difference", "multiply": "product", "negate": "negated"},
    **{"select": "selected", "not": "inverted", "read": "row"},
}


@dataclass(eq=False)
class _Net:
    """The bits of one input port or cell output. It has a `name` once it is declared."""

    bits: Bits
    name: str = ""
    name_hint: str = ""
    operation: OperationCell | None = None
    expression: HdlExpression | None = None
    operand_count: int = 1
    is_inline: bool = False


def lower_netlist(
    netlist: ModuleNetlist, get_inner_names: Callable[[str], Sequence[str]]
) -> tuple[HdlModule, dict[str, str]]:
    """Return the syntax tree, and each netlist port's name in it.

    `get_inner_names` returns the signal names inside a module, its ports first. An instance of it
    must have another name, or Verilator reports that the signal hides the instance.
    """
    lowering = _Lowering(netlist, get_inner_names)
    return lowering.create_module(), lowering.port_names


class _Lowering:
    def __init__(
        self, netlist: ModuleNetlist, get_inner_names: Callable[[str], Sequence[str]]
    ) -> None:
        self._netlist, self._names = netlist, NameScope()
        self._inner_names = {
            module: {name: rank for rank, name in enumerate(get_inner_names(module))}
            for module in {cell.module for cell in netlist.instances}
        }
        self.port_names = {port: self._names.allocate(port) for port in netlist.ports}
        self._instance_names = {
            cell: self._names.allocate(cell.name, self._inner_names[cell.module])
            for cell in netlist.instances
        }
        self._memories = {cell: self._declare_memory(cell) for cell in netlist.memories}
        self._ports = {
            port: HdlSignal(self.port_names[port], len(bits), direction)
            for port, (direction, bits) in netlist.ports.items()
        }
        # The first output port that has exactly a cell's bits is that cell's signal.
        self._undriven_outputs = {
            bits: port
            for port, (direction, bits) in reversed(netlist.ports.items())
            if direction == "output"
        }
        self._driven_ports: set[str] = set()
        self._wires_by_first_bit = defaultdict(list)
        for wire in netlist.scope.wires:
            self._wires_by_first_bit[wire.bits[0]].append(wire)
        self._stem_counts = Counter(wire.name.partition("$")[0] for wire in netlist.scope.wires)
        self._interface_names = {
            name
            for module in (netlist, *(cell.submodule for cell in netlist.instances))
            if module
            for name in module.scope.description.interface
        }
        self._sources: dict[int, tuple[_Net, int]] = {}
        self._signals: list[HdlSignal] = []
        self._assignments: list[HdlAssignment] = []
        self._generated_names: list[str] = []
        self._operand_count = 0

    def create_module(self) -> HdlModule:
        netlist = self._netlist
        for port, (direction, bits) in netlist.ports.items():
            if direction == "input":
                self._add_net(_Net(bits, self.port_names[port]))
        registers = {cell: self._declare_register(cell) for cell in netlist.registers}
        for instance in netlist.instances:
            self._declare_instance_outputs(instance)
        self._lower_operations(registers)
        processes = self._create_processes(registers)
        instances = tuple(map(self._create_instance, netlist.instances))
        for port, (direction, bits) in netlist.ports.items():
            if direction == "output" and port not in self._driven_ports:
                self._assign(self.port_names[port], self._read(bits, is_root=True))
        if netlist.scope.parent is not None:
            self._declare_specialized_ports()
        return HdlModule(
            tuple(self._ports.values()),
            tuple(self._signals),
            tuple(self._memories.values()),
            tuple(self._assignments),
            processes,
            instances,
            tuple(self._generated_names),
            netlist.scope.description.keep_hierarchy,
        )

    def _declare_specialized_ports(self) -> None:
        """Show a submodule's whole interface, where its ports omit constant or unused bits.

        A member without a port becomes a wire, and one with a partial port `<port>_full`.
        """
        netlist, declared = self._netlist, {signal.name for signal in self._signals}
        for wire in netlist.scope.wires:
            port = netlist.ports.get(wire.name)
            # A FIFO's three levels are one signal, which has a port if anything reads it.
            if wire.name not in netlist.scope.description.interface or wire.name.endswith("level"):
                continue
            name = legalize_name(wire.name) + ("_full" if port else "")
            bits = tuple(bit if bit == 1 or bit in self._sources else 0 for bit in wire.bits)
            if port and port.bits == bits:
                continue
            if name not in declared and (any(bits) or bits == wire.bits):
                value = self._read(bits, is_root=True)
                self._signals.append(HdlSignal(self._names.allocate(name), len(bits), value=value))

    def _add_net(self, net: _Net) -> _Net:
        self._sources.update((bit, (net, index)) for index, bit in enumerate(net.bits) if bit > 1)
        return net

    def _assign(self, name: str, value: HdlExpression) -> None:
        self._assignments.append(
            HdlAssignment(HdlExpression("signal", value.width, name=name), value)
        )

    def _find_wire(self, bits: Bits) -> NamedWire | None:
        """Return the gateware's signal that starts with `bits`. Interface aliases rank last."""
        wires = [
            w for w in self._wires_by_first_bit.get(bits[0], ()) if w.bits[: len(bits)] == bits
        ]
        return min(
            wires,
            key=lambda w: (
                len(w.bits),
                self._is_alias(w),
                self._stem_counts[w.name.partition("$")[0]] > 1,
            ),
            default=None,
        )

    def _is_alias(self, wire: NamedWire) -> bool:
        """Return whether `wire` is only an interface member, such as a submodule's port."""
        is_port = "__" in wire.name or wire.name.partition("$")[0] in self._interface_names
        return is_port and not wire.attributes

    def _claim_output_port(self, bits: Bits) -> str | None:
        port = self._undriven_outputs.pop(bits, None)
        if port is not None:
            self._driven_ports.add(port)
        return port

    def _declare_memory(self, cell: MemoryCell) -> HdlMemory:
        name = self._names.allocate(cell.name)
        index_name = self._names.allocate(f"{name}_row")
        return HdlMemory(
            name, cell.width, cell.initial_rows, index_name, tuple(cell.attributes.items())
        )

    def _declare_register(self, cell: RegisterCell) -> _Net:
        attributes = tuple(cell.attributes.items())
        wire = self._find_wire(cell.output)
        # A register keeps a name of its own, which timing constraints may refer to.
        is_only_port = not attributes and (wire is None or self._is_alias(wire))
        if is_only_port and (port := self._claim_output_port(cell.output)):
            self._ports[port] = self._ports[port]._replace(initial_value=cell.initial_value)
            return self._add_net(_Net(cell.output, self.port_names[port]))
        name = qualify_name(cell.section, (wire.name if wire else cell.name) or "state")
        is_reserved = legalize_name(name) in RESERVED_WORDS or name in self._netlist.ports
        name = self._names.allocate(f"{name}_reg" if is_reserved else name)
        if not (wire or cell.name):
            self._generated_names.append(name)
        self._signals.append(
            HdlSignal(name, len(cell.output), None, cell.initial_value, attributes=attributes)
        )
        return self._add_net(_Net(cell.output, name))

    def _declare_instance_outputs(self, cell: InstanceCell) -> None:
        for port, bits in cell.outputs.items():
            if output_port := self._claim_output_port(bits):
                self._add_net(_Net(bits, self.port_names[output_port]))
                continue
            name = f"{self._instance_names[cell]}_{port}"
            wire = None if cell.submodule else self._find_wire(bits)
            if wire and len(wire.bits) == len(bits) and not self._is_alias(wire):
                name = wire.name if self._stem_counts[wire.name] == 1 and not wire.section else name
            self._signals.append(HdlSignal(self._names.allocate(name), len(bits)))
            self._add_net(_Net(bits, self._signals[-1].name))

    def _lower_operations(self, registers: dict[RegisterCell, _Net]) -> None:
        netlist = self._netlist
        nets = [self._add_net(_Net(cell.output, operation=cell)) for cell in netlist.operations]
        read_counts: Counter[int] = Counter()

        def add_reader(bits: Bits, name: str) -> None:
            """An unnamed net that needs a wire is named after one of its readers."""
            read_counts.update(bits)
            for bit in set(bits) & self._sources.keys():
                net = self._sources[bit][0]
                net.name_hint = net.name_hint or name

        for register, net in registers.items():
            add_reader(register.get_input_bits(), net.name)
        for memory, declaration in self._memories.items():
            for write in memory.writes:
                enables = tuple(dict.fromkeys(write.enables))
                add_reader(write.address * len(enables) + write.data + enables, declaration.name)
        for instance, name in self._instance_names.items():
            for port, bits in instance.inputs.items():
                add_reader(bits, f"{name}_{port}")
        for port, (direction, bits) in netlist.ports.items():
            if direction == "output":
                add_reader(bits, port)
        wires = {net: self._find_wire(net.bits) for net in nets}
        for net in reversed(nets):
            assert net.operation is not None
            wire = wires[net]
            name = qualify_name(wire.section, wire.name) if wire else net.name_hint
            add_reader(net.operation.get_input_bits(), name)

        for net in nets:
            assert net.operation is not None
            self._operand_count = 0
            expression = self._create_expression(net.operation)
            is_forward_declared, wire = bool(net.name), wires[net]
            net.expression, net.operand_count = expression, self._operand_count
            is_read_once = all(read_counts[bit] == 1 for bit in net.bits)
            is_alias = wire and is_read_once and self._is_alias(wire)
            if is_forward_declared:
                self._assign(net.name, expression)
            elif port_name := self._claim_output_port(net.bits):
                net.name = self.port_names[port_name]
                self._assign(net.name, expression)
            elif wire and not is_alias:
                self._declare_wire(net, wire)
            elif is_read_once:
                net.is_inline = net.operand_count <= _MAX_INLINE_OPERANDS
            else:
                is_cheap = len(net.bits) == 1 or all(read_counts[bit] <= 2 for bit in net.bits)
                net.is_inline = is_cheap and net.operand_count <= _MAX_REPEATED_OPERANDS

    def _create_expression(self, cell: OperationCell) -> HdlExpression:
        operands = tuple(self._read(bits or (0,)) for bits in cell.operands)
        if cell.memory:
            name, depth = self._memories[cell.memory].name, cell.memory.depth
            return HdlExpression("read", len(cell.output), operands, name, depth)
        if cell.operator == "not" and operands[0].operator in _INVERSE_COMPARISONS:
            return operands[0]._replace(operator=_INVERSE_COMPARISONS[operands[0].operator])
        if cell.operator in ("any", "all") and len(cell.operands[0]) == 2:
            bits = operands[0].operands[::-1] if operands[0].operator == "concatenate" else ()
            if bits:
                return HdlExpression("or" if cell.operator == "any" else "and", 1, bits)
        is_signed = cell.signed and cell.operator in ("multiply", ">>", *COMPARISON_OPERATORS)
        return HdlExpression(cell.operator, len(cell.output), operands, signed=is_signed)

    def _declare_wire(self, net: _Net, wire: NamedWire | None = None) -> None:
        """Declare `net`, with its expression unless a word-level cycle has left that unknown."""
        assert net.operation is not None
        wire = wire or self._find_wire(net.bits)
        noun = _RESULT_NOUNS.get(net.operation.operator, "term")
        hint = legalize_name(net.name_hint)
        name = qualify_name(wire.section, wire.name) if wire else f"{hint}_{noun}"
        net.name = self._names.allocate(name)
        if not wire:
            self._generated_names.append(net.name)
        attributes = tuple(wire.attributes.items()) if wire else ()
        self._signals.append(
            HdlSignal(net.name, len(net.bits), value=net.expression, attributes=attributes)
        )

    def _read(self, bits: Bits, *, is_root: bool = False) -> HdlExpression:
        """Return the value of `bits`. `is_root` is for the whole right side of an assignment."""
        width = significant_width = len(bits)
        while significant_width > 1 and bits[significant_width - 1] == bits[significant_width - 2]:
            significant_width -= 1
        is_signed = bits[-1] > 1
        if bits[-1] == 0:
            significant_width -= 1
        is_extended = significant_width < width and bits[-1] != 1
        if not is_extended or max(bits) <= 1 or (is_signed and significant_width == 1):
            significant_width = width
        bits = bits[:significant_width]
        parts, start = [], 0
        while start < len(bits):
            # Verilog cannot select the sign bit of an expression, so that operand needs a name.
            may_inline = not (is_signed and significant_width < width)
            parts.append(self._read_run(bits, start, may_inline, is_root and len(bits) == width))
            start += parts[-1].width
        value = parts[0] if len(parts) == 1 else HdlExpression("concatenate", start, tuple(parts))
        return (
            value if start == width else HdlExpression("extend", width, (value,), signed=is_signed)
        )

    def _read_run(self, bits: Bits, start: int, may_inline: bool, is_root: bool) -> HdlExpression:
        """Return the longest constant, repeated bit or slice of one net that begins at `start`."""
        end = start + 1
        self._operand_count += 1
        if bits[start] <= 1:
            while end < len(bits) and bits[end] <= 1:
                end += 1
            return HdlExpression("constant", end - start, value=decode_constant(bits[start:end]))
        net, low = self._sources[bits[start]]
        if low == 0 and bits[start : start + len(net.bits)] == net.bits and 0 not in net.bits:
            end = start + len(net.bits)
        while end < len(bits) and self._sources.get(bits[end]) == (net, low + end - start):
            end += 1
        width, expression = end - start, net.expression
        is_whole = width == len(net.bits)
        # In Verilog, the context of a product sets its width and signedness.
        is_allowed = expression and (
            expression.operator != "multiply" or (is_root and width == len(bits))
        )
        if expression and is_whole and net.is_inline and not net.name and may_inline and is_allowed:
            self._operand_count += net.operand_count - 1
            value = expression
        else:
            if not net.name:
                self._declare_wire(net)
            value = HdlExpression("signal" if is_whole else "slice", width, (), net.name, low)
        if width == 1:
            while end < len(bits) and bits[end] == bits[start]:
                end += 1
        return value if end - start == width else HdlExpression("repeat", end - start, (value,))

    def _lower_statements(self, statements: list[BitStatement], net: _Net) -> list[HdlStatement]:
        lowered: list[HdlStatement] = []
        for statement in statements:
            if isinstance(statement, BitAssignment):
                is_whole = len(statement.value) == len(net.bits)
                operator = "signal" if is_whole else "slice"
                target = HdlExpression(
                    operator, len(statement.value), (), net.name, statement.offset
                )
                lowered.append(HdlAssignment(target, self._read(statement.value, is_root=True)))
                continue
            branches = tuple(
                (self._read((condition,)), tuple(self._lower_statements(body, net)))
                for condition, body in statement.branches
            )
            otherwise = tuple(self._lower_statements(statement.otherwise, net))
            overwrites = all(_assigns_whole_signal(body) for _, body in branches)
            if overwrites and not otherwise:  # the earlier statements are this one's `else`
                otherwise, lowered = tuple(lowered), []
            if len(otherwise) == 1 and isinstance(otherwise[0], HdlConditional):
                branches, otherwise = branches + otherwise[0].branches, otherwise[0].otherwise
            lowered.append(HdlConditional(branches, otherwise))
        return lowered

    def _create_processes(self, registers: dict[RegisterCell, _Net]) -> tuple[HdlProcess, ...]:
        groups: defaultdict[tuple[int, Bits, bool, bool, str], list[RegisterCell]]
        groups = defaultdict(list)
        for cell in registers:
            if cell.read_port is None:
                key = (cell.clock, cell.resets, cell.is_reset_asynchronous, cell.is_redundant_copy)
                groups[*key, cell.section].append(cell)
        processes = []
        for (clock, resets, is_asynchronous, is_redundant, section), cells in groups.items():
            statements: list[HdlStatement] = []
            for cell in cells:
                statements += _convert_hold(self._lower_statements(cell.body, registers[cell]))
            body, reset = _merge_conditionals(statements), None
            if resets:
                reset = self._read(resets[:1])
                for bit in resets[1:]:
                    reset = HdlExpression("or", 1, (reset, self._read((bit,))))
                initialization = tuple(
                    HdlAssignment(
                        HdlExpression("signal", len(cell.output), name=registers[cell].name),
                        HdlExpression("constant", len(cell.output), value=cell.initial_value),
                    )
                    for cell in cells
                )
                body = (HdlConditional(((reset, initialization),), body),)
            if body:
                reset = reset if is_asynchronous else None
                title = f"{section}: {'control' if resets else 'data'}" if section else ""
                processes.append(HdlProcess(self._read((clock,)), body, reset, is_redundant, title))
        return (*processes, *self._create_memory_processes(registers))

    def _create_memory_processes(self, registers: dict[RegisterCell, _Net]) -> list[HdlProcess]:
        """A process per memory and clock, which is the form that RAM inference expects."""
        bodies: defaultdict[tuple[MemoryCell | None, int], list[HdlStatement]] = defaultdict(list)
        for cell, memory in self._memories.items():
            for write in cell.writes:
                address = self._read(write.address or (0,))
                row = HdlExpression("read", cell.width, (address,), memory.name, cell.depth)
                for offset, enable, bits in split_write(write):
                    part = HdlExpression("row_slice", len(bits), (row,), value=offset)
                    target = row if len(bits) == cell.width else part
                    assignment = HdlAssignment(target, self._read(bits))
                    branch = (self._read((enable,)), (assignment,))
                    bodies[cell, write.clock].append(HdlConditional((branch,)))
        for register, net in registers.items():
            if register.read_port:
                key = (register.read_port.memory, register.clock)
                bodies[key] += self._lower_statements(register.body, net)
        return [
            HdlProcess(self._read((clock,)), tuple(body))
            for (_, clock), body in bodies.items()
            if body
        ]

    def _create_instance(self, cell: InstanceCell) -> HdlInstance:
        connections = [
            *(HdlConnection(port, "input", self._read(bits)) for port, bits in cell.inputs.items()),
            *(
                HdlConnection(port, "output", self._read(bits))
                for port, bits in cell.outputs.items()
            ),
        ]
        ranks = self._inner_names[cell.module]
        connections.sort(key=lambda connection: ranks.get(connection.port, 0))
        return HdlInstance(
            self._instance_names[cell],
            cell.module,
            tuple(cell.parameters.items()),
            tuple(connections),
            tuple(cell.attributes.items()),
        )


def _assigns_whole_signal(statements: tuple[HdlStatement, ...]) -> bool:
    return any(isinstance(s, HdlAssignment) and s.target.operator == "signal" for s in statements)


def _convert_hold(statements: list[HdlStatement]) -> list[HdlStatement]:
    """Rewrite a register's only statement, `q <= enable ? d : q`, as `if (enable) q <= d`."""
    match statements:
        case [HdlAssignment(target, HdlExpression("select", _, (enable, data, fallback)))]:
            if fallback == target:
                return [HdlConditional(((enable, (HdlAssignment(target, data),)),))]
    return statements


def _merge_conditionals(statements: list[HdlStatement]) -> tuple[HdlStatement, ...]:
    """Merge adjacent conditionals that test the same conditions."""

    def get_conditions(statement: HdlStatement) -> tuple[HdlExpression, ...]:
        branches = statement.branches if isinstance(statement, HdlConditional) else ()
        return tuple(condition for condition, _ in branches)

    merged: list[HdlStatement] = []
    for conditions, group in itertools.groupby(statements, get_conditions):
        members = list(group)
        if not conditions or len(members) == 1:
            merged += members
            continue
        conditionals = [member for member in members if isinstance(member, HdlConditional)]
        branches = tuple(
            (
                condition,
                _merge_conditionals([s for c in conditionals for s in c.branches[index][1]]),
            )
            for index, condition in enumerate(conditions)
        )
        otherwise = _merge_conditionals([s for c in conditionals for s in c.otherwise])
        merged.append(HdlConditional(branches, otherwise))
    return tuple(merged)

"""A reader for the subset of RTLIL that Amaranth emits."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hwgen.hardware.hdl.elaboration import FragmentInfo
from hwgen.hardware.hdl.netlist import (
    Attributes,
    BitAssignment,
    BitConditional,
    Bits,
    BitStatement,
    HierarchyScope,
    InstanceCell,
    MemoryCell,
    MemoryWrite,
    ModuleNetlist,
    NamedWire,
    NetlistPort,
    OperationCell,
    ParameterValue,
    RegisterCell,
    SizedInteger,
    decode_constant,
    encode_constant,
    is_constant,
    resize_bits,
)

_SAME_WIDTH_OPERATORS = {
    **{f"${name}": name for name in ("and", "or", "xor", "not", "add")},
    **{"$sub": "subtract", "$neg": "negate"},
}
_COMPARISONS = {"$eq": "==", "$ne": "!=", "$lt": "<", "$le": "<=", "$gt": ">", "$ge": ">="}
_REDUCTIONS = {
    "$reduce_bool": "any",
    "$reduce_or": "any",
    "$reduce_and": "all",
    "$reduce_xor": "parity",
}
_SHIFTS = {"$shl": "<<", "$shr": ">>", "$sshr": ">>", "$shift": ">>"}
_MAX_SELECT_BITS = 4


@dataclass
class _RtlilCell:
    cell_type: str
    name: str
    attributes: Attributes
    parameters: dict[str, ParameterValue] = field(default_factory=dict)
    ports: dict[str, Bits] = field(default_factory=dict)
    wire_names: dict[str, str] = field(default_factory=dict)  # of ports connected to a whole wire

    def get_integer(self, parameter: str) -> int:
        value = self.parameters.get(parameter, 0)
        return value.value if isinstance(value, SizedInteger) else int(value)


def read_rtlil(text: str, info: FragmentInfo) -> ModuleNetlist:
    """Read the first module of `text`, with the modules below it flattened into scopes."""
    modules: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in text.splitlines():
        if line.startswith("module "):
            lines = modules[line.split()[1]] = []
        elif line.startswith((" ", "connect ")):
            lines.append(line)
    top = next(iter(modules))
    assert info.description is not None
    scope = HierarchyScope(top.removeprefix("\\"), info.description)
    netlist = ModuleNetlist(scope, scopes=[scope])
    netlist.ports = _ModuleReader(netlist, modules, scope, info).read_module(top)
    return netlist


class _ModuleReader:
    def __init__(
        self,
        netlist: ModuleNetlist,
        modules: dict[str, list[str]],
        scope: HierarchyScope,
        info: FragmentInfo,
    ) -> None:
        self._netlist, self._modules, self._scope, self._info = netlist, modules, scope, info
        self._wires: dict[str, NamedWire] = {}
        self._initial_values: dict[str, int] = {}
        self._read_counts: Counter[str] = Counter()
        self._memories: dict[str, MemoryCell] = {}
        self._scaled_values: dict[Bits, tuple[Bits, int]] = {}  # products with a constant
        self._processes: dict[str, list[BitStatement]] = {}  # by the wire that each one drives
        # By the name of each merged submodule, the signals that it drives.
        self._sections: dict[str, list[NamedWire | RegisterCell]] = {}
        self._driven_signals: list[NamedWire | RegisterCell] = []

    def read_module(self, name: str) -> dict[str, NetlistPort]:
        """Add the module's cells to the netlist, and return its ports."""
        ports: dict[str, NetlistPort] = {}
        cells: list[_RtlilCell] = []
        attributes: Attributes = {}
        lines = iter(self._modules[name])
        for line in lines:
            keyword, *tokens = line.split()
            if keyword == "attribute":
                value = _parse_value(line.split(None, 2)[2])
                attributes[tokens[0][1:]] = value.value if isinstance(value, tuple) else value
                continue
            if keyword == "wire":
                bits = self._add_wire(tokens[-1], int(tokens[1]), attributes)
                if tokens[2] in ("input", "output") and bits:
                    is_input = tokens[2] == "input"
                    ports[tokens[-1][1:]] = NetlistPort("input" if is_input else "output", bits)
                if tokens[2] != "input":
                    self._driven_signals.append(self._wires[tokens[-1]])
            elif keyword == "memory":
                width, depth = int(tokens[1]), int(tokens[3])
                memory = MemoryCell(self._scope, tokens[-1][1:], width, depth, attributes)
                self._memories[tokens[-1]] = memory
                self._netlist.memories.append(memory)
            elif keyword == "cell":
                cells.append(self._parse_cell(_RtlilCell(tokens[0], tokens[1], attributes), lines))
            elif keyword == "process":
                target = next(lines).split()
                default = BitAssignment(0, self._parse_assignment(target[1:]).value)
                self._processes[target[1]] = [default, *self._parse_statements(lines)[0]]
            else:
                self._alias(self._wires[tokens[0]].bits, self._parse_bits(tokens[1:]))
            attributes = {}

        # A transparent read port refers to the write ports.
        cells.sort(key=lambda cell: cell.cell_type == "$memrd_v2")
        registers = [register for cell in cells if (register := self._add_cell(cell))]
        self._extract_resets(registers)
        self._netlist.registers += registers
        self._driven_signals += registers
        # Sibling submodules, such as an engine's memories, repeat each other's signal names.
        for section, signals in self._sections.items() if len(self._sections) > 1 else ():
            for signal in signals:
                signal.section = section
        for target_name, statements in self._processes.items():
            bits = self._wires[target_name].bits
            self._alias(bits, self._netlist.evaluate_statements(self._scope, statements, bits))
        return ports

    def _add_wire(self, token: str, width: int, attributes: Attributes) -> Bits:
        if "init" in attributes:
            self._initial_values[token] = int(attributes.pop("init"))
        attributes = {
            name: value
            for name, value in attributes.items()
            if name.isidentifier() and not name.startswith("enum_")
        }
        is_anonymous = token.startswith(("$", "\\$", "\\port$"))
        wire = NamedWire("" if is_anonymous else token[1:], self._netlist.create_bits(width))
        wire.attributes = attributes
        self._wires[token] = wire
        if wire.name and width:
            self._scope.wires.append(wire)
        return wire.bits

    def _alias(self, targets: Bits, sources: Bits) -> None:
        self._netlist.aliases.update(zip(targets, sources, strict=True))

    def _parse_bits(self, tokens: list[str]) -> Bits:
        chunks: list[Bits] = []
        for token in tokens:
            if token[0] in "\\$":
                self._read_counts[token] += 1
                chunks.append(self._wires[token].bits)
            elif token[0] == "[":
                high, _, low = token[1:-1].partition(":")
                chunks[-1] = chunks[-1][int(low or high) : int(high) + 1]
            elif token not in "{}":
                width, digits = token.split("'")
                chunks.append(tuple(map(int, digits[::-1][: int(width)])))
        if len(chunks) == 1:
            return chunks[0]
        return tuple(bit for chunk in reversed(chunks) for bit in chunk)

    def _parse_cell(self, cell: _RtlilCell, lines: Iterator[str]) -> _RtlilCell:
        for line in lines:
            keyword, *tokens = line.split()
            if keyword == "end":
                break
            if keyword == "connect":
                cell.ports[tokens[0][1:]] = self._parse_bits(tokens[1:])
                cell.wire_names[tokens[0][1:]] = tokens[1]
                continue
            is_signed = tokens[0] == "signed"
            name, text = line.split(None, 2 + is_signed)[-2:]
            cell.parameters[name[1:]] = _parse_value(text, is_signed)
        return cell

    def _parse_assignment(self, tokens: list[str]) -> BitAssignment:
        if tokens[0] == "{":  # a target of zero width
            return BitAssignment(0, ())
        if tokens[1][0] != "[":
            return BitAssignment(0, self._parse_bits(tokens[1:]))
        offset = int(tokens[1][1:-1].rpartition(":")[2])
        return BitAssignment(offset, self._parse_bits(tokens[2:]))

    def _parse_statements(self, lines: Iterator[str]) -> tuple[list[BitStatement], list[str]]:
        """Return the statements up to the next `case` or `end` line, and that line's tokens."""
        statements: list[BitStatement] = []
        while (tokens := next(lines).split())[0] not in ("case", "end"):
            if tokens[0] == "assign":
                assignment = self._parse_assignment(tokens[1:])
                statements += [assignment] if assignment.value else []
                continue
            subject, branches = self._parse_bits(tokens[1:]), []
            tokens = next(lines).split()
            while tokens[0] == "case":
                condition = self._match_patterns(subject, tokens[1:])
                body, tokens = self._parse_statements(lines)
                branches.append((condition, body))
            statements.append(BitConditional(branches))
        return statements, tokens

    def _match_patterns(self, subject: Bits, patterns: list[str]) -> int:
        """Return a bit that is high if `subject` matches a pattern, or if there is none."""
        result = 0 if patterns else 1
        for pattern in patterns:
            digits = pattern.rstrip(",").partition("'")[2][::-1]
            bits = tuple(bit for bit, digit in zip(subject, digits, strict=True) if digit != "-")
            value = tuple(int(digit) for digit in digits if digit != "-")
            match = bits if value == (1,) else self._add_condition("==", bits, value)
            result = self._add_condition("or", (result,), match)[0] if result else match[0]
        return result

    def _add_condition(self, operator: str, *operands: Bits) -> Bits:
        return self._netlist.add_operation(self._scope, operator, list(operands), 1)

    def _add_cell(self, cell: _RtlilCell) -> RegisterCell | None:
        """Add `cell` to the netlist, except for a flip-flop, which is returned."""
        ports = cell.ports
        if cell.cell_type in ("$dff", "$adff"):
            return self._create_register(cell)
        if cell.cell_type.startswith("$mem"):
            memory = self._memories[str(cell.parameters["MEMID"])]
            if cell.cell_type == "$meminit_v2":
                starts = range(0, len(ports["DATA"]), memory.width or 1)
                rows = (ports["DATA"][start : start + memory.width] for start in starts)
                memory.initial_rows = tuple(map(decode_constant, rows))
            elif cell.cell_type == "$memwr_v2":
                write = MemoryWrite(ports["CLK"][0], ports["ADDR"], ports["DATA"], ports["EN"])
                memory.writes.append(write)
            else:
                self._add_read_port(cell, memory)
        elif cell.cell_type.startswith("$"):
            self._add_operation(cell)
        else:
            self._add_instance(cell)
        return None

    def _add_operation(self, cell: _RtlilCell) -> None:
        cell_type, output = cell.cell_type, cell.ports["Y"]
        operands = [cell.ports[port] for port in ("A", "B") if port in cell.ports]
        signed = bool(cell.get_integer("A_SIGNED"))
        if cell_type == "$mux":
            operator, operands = "select", [cell.ports["S"], *reversed(operands)]
        elif cell_type in _REDUCTIONS:
            operator = _REDUCTIONS[cell_type]
        elif cell_type == "$mul":
            operator, operands = "multiply", [operand[: len(output)] for operand in operands]
            if is_constant(operands[1]) and not signed:
                self._scaled_values[output] = (operands[0], decode_constant(operands[1]))
        elif cell_type in ("$shr", "$shift") and self._add_word_select(operands, output, signed):
            return
        elif cell_type in _SHIFTS:
            operator, width = _SHIFTS[cell_type], max(len(output), len(operands[0]))
            operands[0] = resize_bits(operands[0], width, signed=signed)
            output += self._netlist.create_bits(width - len(output))
        elif cell_type in _COMPARISONS or cell_type in _SAME_WIDTH_OPERATORS:
            operator = _COMPARISONS.get(cell_type) or _SAME_WIDTH_OPERATORS[cell_type]
            width = max(map(len, operands)) if cell_type in _COMPARISONS else len(output)
            operands = [resize_bits(operand, width, signed=signed) for operand in operands]
        else:
            raise NotImplementedError(f"the HDL writer does not support the {cell_type} cell")
        if output:
            operation = OperationCell(self._scope, operator, operands, output, signed)
            self._netlist.operations.append(operation)

    def _add_word_select(self, operands: list[Bits], output: Bits, signed: bool) -> bool:
        """Write a right shift by `index * stride` as a multiplexer, if it has few choices."""
        value, distance = operands
        zero_count = next((count for count, bit in enumerate(distance) if bit), len(distance))
        index, stride = self._scaled_values.get(distance, (distance[zero_count:], 1 << zero_count))
        if stride < 2 or len(index) > _MAX_SELECT_BITS:
            return False
        width = len(output)
        value = resize_bits(value, (stride << len(index)) + width, signed=signed)
        choices = [value[word * stride :][:width] for word in range(1 << len(index))]
        for bit in index:
            choices = [
                self._netlist.add_operation(self._scope, "select", [(bit,), high, low], width)
                for low, high in zip(choices[::2], choices[1::2], strict=True)
            ]
        self._alias(output, choices[0])
        return True

    def _create_register(self, cell: _RtlilCell) -> RegisterCell | None:
        if not cell.get_integer("CLK_POLARITY"):
            raise NotImplementedError("the HDL writer does not support falling-edge clocks")
        if not cell.ports["Q"]:
            return None
        wire, source = self._wires[cell.wire_names["Q"]], cell.wire_names["D"]
        body: list[BitStatement] = [BitAssignment(0, cell.ports["D"])]
        is_private = source[0] == "$" and self._read_counts[source] == 1
        if is_private and source in self._processes and self._wires[source].bits == cell.ports["D"]:
            body = self._processes.pop(source)
            if body[0] == BitAssignment(0, wire.bits):
                del body[0]
        return RegisterCell(
            self._scope,
            wire.name,
            wire.bits,
            cell.ports["CLK"][0],
            body,
            self._initial_values[cell.wire_names["Q"]],
            resets=cell.ports.get("ARST", ()),
            is_reset_asynchronous="ARST" in cell.ports,
            attributes=wire.attributes,
        )

    def _extract_resets(self, registers: list[RegisterCell]) -> None:
        """Move trailing `if (reset) register <= initial_value` statements into `resets`.

        The last one is the domain's. `ResetInserter` puts its own before that, on every register.
        """
        resolve = self._netlist.resolve_aliases
        domain_resets = {
            resolve(wire.bits)
            for wire in self._wires.values()
            if f"_{wire.name.partition('$')[0]}".endswith("_rst")
        }
        registers = [r for r in registers if resolve(_find_reset(r)) in domain_resets]
        while registers:
            for register in registers:
                register.resets += _find_reset(register)
                register.body.pop()
            conditions = {_find_reset(register) for register in registers}
            if len(conditions) > 1 or conditions == {()}:
                break

    def _add_read_port(self, cell: _RtlilCell, memory: MemoryCell) -> None:
        address, data = cell.ports["ADDR"], cell.ports["DATA"]
        read = OperationCell(self._scope, "read", [address], data, memory=memory)
        self._netlist.operations.append(read)
        if not cell.get_integer("CLK_ENABLE"):
            return
        read.output = self._netlist.create_bits(len(data))
        body: list[BitStatement] = [BitAssignment(0, read.output)]
        for index, write in enumerate(memory.writes):
            if cell.get_integer("TRANSPARENCY_MASK") >> index & 1:
                collision = self._add_condition("==", address, write.address)
                for offset, enable, bits in split_write(write):
                    (condition,) = self._add_condition("and", (enable,), collision)
                    body.append(BitConditional([(condition, [BitAssignment(offset, bits)])]))
        register = RegisterCell(
            self._scope,
            self._wires[cell.wire_names["DATA"]].name,
            data,
            cell.ports["CLK"][0],
            [BitConditional([(cell.ports["EN"][0], body)])],
            read_port=read,
        )
        self._netlist.registers.append(register)

    def _add_instance(self, cell: _RtlilCell) -> None:
        name = cell.name[1:]
        # Amaranth appends `$<number>` to a name that a signal has too.
        info = self._info.children.get(name) or self._info.children[name.rpartition("$")[0]]
        if cell.cell_type not in self._modules:
            ports = {port: bits for port, bits in cell.ports.items() if bits}
            inputs = {port: bits for port, bits in ports.items() if port not in info.output_ports}
            outputs = {port: bits for port, bits in ports.items() if port in info.output_ports}
            instance = InstanceCell(self._scope, name, cell.cell_type[1:], inputs, outputs)
            instance.parameters, instance.attributes = cell.parameters, cell.attributes
            self._netlist.instances.append(instance)
            return
        scope = self._scope
        if info.description:
            if name.startswith("U$"):  # an anonymous submodule
                name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", info.description.class_name).lower()
            scope = HierarchyScope(name, info.description, parent=self._scope)
            self._netlist.scopes.append(scope)
        reader = _ModuleReader(self._netlist, self._modules, scope, info)
        for port, (direction, bits) in reader.read_module(cell.cell_type).items():
            if direction == "input":
                self._alias(bits, cell.ports[port])
            else:
                self._alias(cell.ports[port], bits)
        if not info.description and not name.startswith("U$"):
            self._sections[name.partition("$")[0]] = reader._driven_signals


def split_write(write: MemoryWrite) -> Iterator[tuple[int, int, Bits]]:
    """Yield the offset, enable bit and data of each part of `write` that has its own enable."""
    start = 0
    for end in range(1, len(write.data) + 1):
        if end == len(write.data) or write.enables[end] != write.enables[start]:
            yield start, write.enables[start], write.data[start:end]
            start = end


def _find_reset(register: RegisterCell) -> Bits:
    """Return the condition of a last statement that only restores the initial value, if any."""
    reset = [BitAssignment(0, encode_constant(register.initial_value, len(register.output)))]
    match register.body[-1:]:
        case [BitConditional([(condition, body)], [])] if body == reset:
            return (condition,)
    return ()


def _parse_value(text: str, is_signed: bool = False) -> ParameterValue:
    if text.startswith('"'):
        return str(json.loads(text))
    width, quote, digits = text.partition("'")
    if not quote:
        return int(text)
    value = int(digits.replace("x", "0"), 2)
    return value - (int(digits[0]) << int(width)) if is_signed else SizedInteger(value, int(width))

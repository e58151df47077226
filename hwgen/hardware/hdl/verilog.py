"""Printing a module as Verilog-2005 that is also valid SystemVerilog.

Every operand has its exact width. Combinational logic is continuous assignments only, since an
`always @*` block does not run at time zero; so every `reg` is a flip-flop or a memory.
"""

import json

from hwgen.hardware.hdl.layout import (
    LINE_WIDTH,
    indent_lines,
    join_sections,
    pack_items,
    separate_items,
    wrap_lines,
)
from hwgen.hardware.hdl.netlist import COMPARISON_OPERATORS, ParameterValue, SizedInteger
from hwgen.hardware.hdl.syntax import (
    AttributeList,
    HdlAssignment,
    HdlExpression,
    HdlInstance,
    HdlMemory,
    HdlModule,
    HdlProcess,
    HdlSignal,
    HdlStatement,
)

_PREFIX_SYMBOLS = {"not": "~", "negate": "-", "any": "|", "all": "&", "parity": "^"}
_INFIX_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "add": "+", "subtract": "-"}
_TYPICAL_INDENT = 8
# Up to this length, as in a row of lanes, an instance's connections share their lines.
_MAX_PACKED_CONNECTION_CHARACTERS = 150
_ATOMS = ("constant", "signal", "slice", "read", "concatenate", "repeat", "extend")


def format_verilog_module(name: str, module: HdlModule, header: list[str]) -> str:
    ports = [f"{port.direction} {_format_type(port)}{port.name}" for port in module.ports]
    initial_outputs = [_format_initial(p) for p in module.ports if p.initial_value is not None]
    registers = [signal for signal in module.signals if signal.initial_value is not None]
    wires = [signal for signal in module.signals if signal.initial_value is None]
    body = join_sections(
        [*initial_outputs, *map(_format_declaration, registers)],
        *map(_format_memory, module.memories),
        list(map(_format_declaration, wires)),
        [f"assign {_format(target)} = {_format(value)};" for target, value in module.assignments],
        *map(_format_process, module.processes),
        [line for instance in module.instances for line in _format_instance(instance)],
    )
    lines = [
        *(['(* keep_hierarchy = "yes", dont_touch = "true" *)'] if module.keep_hierarchy else []),
        f"module {name} (",
        *indent_lines(separate_items(ports, ",")),
        ");",
        *indent_lines(body),
        "endmodule",
    ]
    # After `///`, no tool reads a comment's first word as a directive.
    return "".join(f"/// {line}".rstrip() + "\n" for line in header) + wrap_lines(lines)


def _format_range(width: int) -> str:
    return f"[{width - 1}:0] " if width > 1 else ""


def _format_type(signal: HdlSignal) -> str:
    return f"{'wire' if signal.initial_value is None else 'reg'} {_format_range(signal.width)}"


def _format_initial(signal: HdlSignal) -> str:
    return f"initial {signal.name} = {_format_constant(signal.initial_value or 0, signal.width)};"


def _format_attributes(attributes: AttributeList) -> str:
    text = ", ".join(f"{name} = {json.dumps(value)}" for name, value in attributes)
    return f"(* {text} *) " if text else ""


def _format_declaration(signal: HdlSignal) -> str:
    text = f"{_format_attributes(signal.attributes)}{_format_type(signal)}{signal.name}"
    if signal.initial_value is not None:
        return f"{text}; {_format_initial(signal)}"
    return f"{text} = {_format(signal.value)};" if signal.value else f"{text};"


def _format_memory(memory: HdlMemory) -> list[str]:
    name, index, depth = memory.name, memory.index_name, len(memory.initial_rows)
    declaration = f"reg {_format_range(memory.width)}{name} [0:{depth - 1}];"
    zero = _format_constant(0, memory.width)
    return [
        _format_attributes(memory.attributes) + declaration,
        f"integer {index};",
        "initial begin",
        f"  for ({index} = 0; {index} < {depth}; {index} = {index} + 1)",
        f"    {name}[{index}] = {zero};",
        *(
            f"  {name}[{row}] = {_format_constant(value, memory.width)};"
            for row, value in enumerate(memory.initial_rows)
            if value
        ),
        "end",
    ]


def _format_process(process: HdlProcess) -> list[str]:
    edges = filter(None, (process.clock, process.asynchronous_reset))
    events = " or ".join(f"posedge {_format_operand(edge)}" for edge in edges)
    # Yosys copies a block's attributes to its flip-flops, and merges none that have `keep`.
    keep = "(* keep *) " if process.is_redundant else ""
    title = [f"/// {process.title}"] if process.title else []
    return [*title, f"{keep}always @({events}) begin", *_format_block(process.body), "end"]


def _format_block(statements: tuple[HdlStatement, ...]) -> list[str]:
    return indent_lines(line for statement in statements for line in _format_statement(statement))


def _format_statement(statement: HdlStatement) -> list[str]:
    if isinstance(statement, HdlAssignment):
        return [f"{_format(statement.target)} <= {_format(statement.value)};"]
    if subject := statement.find_case_subject():
        items = [(_format(condition.operands[1]), body) for condition, body in statement.branches]
        items.append(("default", statement.otherwise))
        lines = [line for item in items for line in _format_case_item(*item)]
        return [f"case ({_format(subject)})", *indent_lines(lines), "endcase"]
    branches = [
        (f"{'else ' if index else ''}if ({_format(condition)})", body)
        for index, (condition, body) in enumerate(statement.branches)
    ]
    branches += [("else", statement.otherwise)] if statement.otherwise else []
    if all(len(body) == 1 and isinstance(body[0], HdlAssignment) for _, body in branches):
        lines = [f"{opening} {_format_statement(body[0])[0]}" for opening, body in branches]
        if max(map(len, lines)) <= LINE_WIDTH - _TYPICAL_INDENT:
            return lines
    lines = []
    for opening, body in branches:
        lines += [f"{'end ' if lines else ''}{opening} begin", *_format_block(body)]
    return [*lines, "end"]


def _format_case_item(choice: str, body: tuple[HdlStatement, ...]) -> list[str]:
    if len(body) == 1 and isinstance(body[0], HdlAssignment):
        return [f"{choice}: {_format_statement(body[0])[0]}"]
    return [f"{choice}: begin", *_format_block(body), "end"] if body else [f"{choice}: ;"]


def _format_instance(instance: HdlInstance) -> list[str]:
    parameters = ", ".join(f".{n}({_format_parameter(v)})" for n, v in instance.parameters)
    opening = [f"{instance.module} {instance.name} ("]
    if parameters:
        opening = [f"{instance.module} #(", *indent_lines([parameters]), f") {instance.name} ("]
    connections = [f".{port}({_format(value)})" for port, _, value in instance.connections]
    attributes = [_format_attributes(instance.attributes).rstrip()] if instance.attributes else []
    lines = separate_items(connections, ",")
    if sum(map(len, lines)) <= _MAX_PACKED_CONNECTION_CHARACTERS:
        lines = pack_items(lines, LINE_WIDTH - len("    "))
    return [*attributes, *opening, *indent_lines(lines), ");"]


def _format_parameter(value: ParameterValue) -> str:
    return _format_constant(*value) if isinstance(value, SizedInteger) else json.dumps(value)


def _format_constant(value: int, width: int) -> str:
    if width == 1:
        return f"1'b{value}"
    return f"{width}'d{value}" if value < 1 << 16 else f"{width}'h{value:0{-(-width // 4)}x}"


def _format_select(low: int, width: int) -> str:
    return f"[{low}]" if width == 1 else f"[{low + width - 1}:{low}]"


def _format_operand(expression: HdlExpression) -> str:
    text = _format(expression)
    return text if expression.operator in (*_ATOMS, "not") else f"({text})"


def _format_signed(expression: HdlExpression) -> str:
    if expression.operator == "constant" and not expression.value >> expression.width - 1:
        return f"{expression.width}'sd{expression.value}"
    return f"$signed({_format(expression)})"


def _format_sign_bit(expression: HdlExpression) -> str:
    if expression.operator == "concatenate":
        return _format_sign_bit(expression.operands[-1])
    if expression.operator == "repeat":
        return _format(expression.operands[0])
    if expression.width == 1:
        return _format(expression)
    return f"{expression.name}[{expression.value + expression.width - 1}]"


def _format_parts(expression: HdlExpression) -> str:
    """Return the inside of a concatenation."""
    parts = expression.operands if expression.operator == "concatenate" else (expression,)
    return ", ".join(map(_format, reversed(parts)))


def _format(expression: HdlExpression) -> str:
    operator, width, operands, name, value, signed = expression
    match operator:
        case "signal":
            return name
        case "slice":
            return name + _format_select(value, width)
        case "constant":
            return _format_constant(value, width)
        case "read":
            return f"{name}[{_format(operands[0])}]"
        case "row_slice":
            return _format(operands[0]) + _format_select(value, width)
        case "concatenate":
            return f"{{{_format_parts(expression)}}}"
        case "repeat":
            return f"{{{width}{{{_format(operands[0])}}}}}"
        case "extend":
            count = width - operands[0].width
            padding = _format_sign_bit(operands[0]) if signed else _format_constant(0, count)
            padding = f"{{{count}{{{padding}}}}}" if signed and count > 1 else padding
            return f"{{{padding}, {_format_parts(operands[0])}}}"
        case "select":
            condition, if_true, if_false = operands
            tail = _format(if_false) if if_false.operator == "select" else _format_operand(if_false)
            return f"{_format_operand(condition)} ? {_format_operand(if_true)} : {tail}"
        case "multiply" if not signed:
            # Braces keep the product's width from extending an operand's own arithmetic.
            return " * ".join(
                _format(x) if x.operator in _ATOMS else f"{{{_format(x)}}}" for x in operands
            )
        case ">>" if signed:
            # `$unsigned` keeps an unsigned context from making the shift a logical one.
            return f"$unsigned({_format_signed(operands[0])} >>> {_format_operand(operands[1])})"
    if operator in _PREFIX_SYMBOLS:
        is_atom = operands[0].operator in _ATOMS
        return _PREFIX_SYMBOLS[operator] + ("{}" if is_atom else "({})").format(
            _format(operands[0])
        )
    if signed:
        symbol = operator if operator in COMPARISON_OPERATORS else "*"
        return f"{_format_signed(operands[0])} {symbol} {_format_signed(operands[1])}"
    left, right = operands
    is_chain = left.operator == operator and operator in _INFIX_SYMBOLS
    left_text = _format(left) if is_chain else _format_operand(left)
    return f"{left_text} {_INFIX_SYMBOLS.get(operator, operator)} {_format_operand(right)}"

"""Printing expressions as VHDL, with the type conversions that each context needs."""

from typing import Literal, NamedTuple

from hwgen.hardware.hdl.netlist import BITWISE_OPERATORS, COMPARISON_OPERATORS
from hwgen.hardware.hdl.syntax import HdlExpression

VhdlType = Literal["std_logic", "boolean", "std_logic_vector", "unsigned", "signed"]
# VHDL infers the type of a `name` (or call) by itself, and that of a `literal` from its context.
VhdlForm = Literal["name", "literal", "operation"]

_SYMBOLS = {"add": "+", "subtract": "-", "==": "=", "!=": "/="}
_REDUCTIONS = {"any": "or", "all": "and", "parity": "xor"}
# Wider constants may not fit VHDL's 32-bit integer.
_MAX_INTEGER_BITS = 30


class VhdlValue(NamedTuple):
    text: str
    width: int
    value_type: VhdlType
    form: VhdlForm = "operation"

    def as_operand(self) -> str:
        return f"({self.text})" if self.form == "operation" else self.text

    def as_qualified(self) -> str:
        """Return an operand whose type does not depend on its context."""
        return self.text if self.form == "name" else f"{self.value_type}'({self.text})"

    def as_bit(self) -> "VhdlValue":
        if self.value_type == "std_logic":
            return self
        if self.value_type == "boolean":
            return VhdlValue(f"to_logic({self.text})", 1, "std_logic", "name")
        return VhdlValue(f"or {self.as_vector().as_qualified()}", 1, "std_logic")

    def as_condition(self) -> str:
        if self.value_type == "boolean":
            return self.text
        bit = self.as_bit()
        return f"{bit.as_qualified() if bit.form == 'literal' else bit.as_operand()} = '1'"

    def as_vector(self, vector_type: VhdlType = "std_logic_vector") -> "VhdlValue":
        if self.value_type == vector_type:
            return self
        if self.value_type in ("std_logic", "boolean"):
            text = f"{vector_type}'(0 => {self.as_bit().text})"
        elif self.form == "literal":
            text = f"{vector_type}'({self.text})"
        else:
            is_number = self.value_type != "std_logic_vector"
            text = f"{vector_type}({self.text if is_number else self.as_qualified()})"
        return VhdlValue(text, self.width, vector_type, "name")

    def as_signal(self) -> "VhdlValue":
        """Convert to the type that a signal of this width has."""
        return self.as_bit() if self.width == 1 else self.as_vector()


def format_vhdl_type(width: int, *, is_vector: bool = False) -> str:
    return f"std_logic_vector({width - 1} downto 0)" if is_vector or width > 1 else "std_logic"


def create_vhdl_literal(value: int, width: int, *, is_vector: bool = False) -> VhdlValue:
    if width == 1 and not is_vector:
        return VhdlValue(f"'{value}'", 1, "std_logic", "literal")
    return VhdlValue(f'{width}x"{value:x}"', width, "std_logic_vector", "literal")


def format_vhdl_assignment(target: HdlExpression, value: HdlExpression) -> str:
    """Return `target <= value;`, with a multiplexer at the root as `when ... else`."""
    choices = []
    while value.operator == "select":
        condition, if_true, value = value.operands
        choice = translate_expression(if_true).as_signal().text
        choices.append(f"{choice} when {translate_expression(condition).as_condition()} else ")
    last = translate_expression(value).as_signal().text
    return f"{translate_expression(target).text} <= {''.join(choices)}{last};"


def translate_expression(expression: HdlExpression) -> VhdlValue:
    operator, width, operands, name, value, signed = expression
    signal_type: VhdlType = "std_logic" if width == 1 else "std_logic_vector"
    number_type: VhdlType = "signed" if signed else "unsigned"
    selection = f"({value})" if width == 1 else f"({value + width - 1} downto {value})"
    if operator == "constant":
        return create_vhdl_literal(value, width)
    if operator in ("signal", "slice"):
        return VhdlValue(name + selection * (operator == "slice"), width, signal_type, "name")
    values = [translate_expression(operand) for operand in operands]
    first = values[0]
    if operator in BITWISE_OPERATORS:
        texts = [operand.as_signal().as_operand() for operand in values]
        if operands[0].operator == operator != "not":
            texts[0] = first.text
        text = f"not {texts[0]}" if operator == "not" else f" {operator} ".join(texts)
        return VhdlValue(text, width, signal_type)
    if operator in _REDUCTIONS:
        return VhdlValue(
            f"{_REDUCTIONS[operator]} {first.as_vector().as_qualified()}", 1, signal_type
        )
    match operator:
        case "read":
            text = f"{name}(to_row({first.as_vector().text}, {value}))"
            return VhdlValue(text, width, signal_type, "name")
        case "row_slice":
            return VhdlValue(first.text + selection, width, signal_type, "name")
        case "concatenate":
            text = " & ".join(part.as_signal().as_operand() for part in reversed(values))
            return VhdlValue(text, width, signal_type)
        case "repeat":
            text = f"std_logic_vector'({width - 1} downto 0 => {first.as_bit().text})"
            return VhdlValue(text, width, signal_type, "name")
        case "extend":
            text = f"resize({first.as_vector(number_type).text}, {width})"
            return VhdlValue(text, width, number_type, "name")
        case "select":
            choices = ", ".join(choice.as_signal().text for choice in values[1:])
            return VhdlValue(f"mux({first.as_condition()}, {choices})", width, signal_type, "name")
        case "negate":
            return VhdlValue(f"0 - {first.as_vector('unsigned').as_operand()}", width, "unsigned")
        case "<<" | ">>":
            function = "shift_left" if operator == "<<" else "shift_right"
            distance = f"to_integer({values[1].as_vector('unsigned').text})"
            text = f"{function}({first.as_vector(number_type).text}, {distance})"
            return VhdlValue(text, width, number_type, "name")
        case "multiply":
            text = " * ".join(factor.as_vector(number_type).as_operand() for factor in values)
            product = VhdlValue(text, first.width + values[1].width, number_type)
            if product.width > width:  # `resize` would keep a signed product's sign bit
                product = product.as_vector("unsigned")
            if product.width == width:
                return product
            return VhdlValue(f"resize({product.text}, {width})", width, product.value_type, "name")
    if operator not in COMPARISON_OPERATORS and first.value_type == "signed":
        number_type = "signed"  # a sum has the same bits in either type
    right = operands[1]
    right_text = values[1].as_vector(number_type).as_operand()
    magnitude_bits = min(_MAX_INTEGER_BITS, right.width - (number_type == "signed"))
    if right.operator == "constant" and right.value.bit_length() <= magnitude_bits:
        right_text = str(right.value)
    left_text = first.as_vector(number_type).as_operand()
    text = f"{left_text} {_SYMBOLS.get(operator, operator)} {right_text}"
    return VhdlValue(text, width, "boolean" if operator in COMPARISON_OPERATORS else number_type)

"""Constant folding, merging of equal operations, and removal of unused logic and bits."""

import operator
from collections.abc import Callable

from hwgen.hardware.hdl.netlist import (
    ARITHMETIC_OPERATORS,
    BITWISE_OPERATORS,
    COMPARISON_OPERATORS,
    Bits,
    MemoryCell,
    MemoryWrite,
    ModuleNetlist,
    NetlistCell,
    OperationCell,
    RegisterCell,
    decode_constant,
    encode_constant,
    is_constant,
    map_statement_bits,
    resize_bits,
)

_INTEGER_FUNCTIONS: dict[str, Callable[..., int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "add": operator.add,
    "subtract": operator.sub,
    "negate": operator.neg,
    "multiply": operator.mul,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def simplify_netlist(netlist: ModuleNetlist) -> None:
    netlist.sort_operations()
    remaining = []
    inverses: dict[Bits, Bits] = {}
    outputs: dict[tuple[object, ...], Bits] = {}  # by scope, operator and operands
    for operation in netlist.operations:
        operation.operands = [netlist.resolve_aliases(bits) for bits in operation.operands]
        result = _fold_operation(operation)
        if result is None and operation.operator == "not":
            result = inverses.get(operation.operands[0])
            inverses[operation.output] = operation.operands[0]
        if result is None and operation.memory is None:
            key = (operation.scope, operation.operator, operation.signed, len(operation.output))
            first = outputs.setdefault((*key, *operation.operands), operation.output)
            result = None if first == operation.output else first
        if result is None:
            remaining.append(operation)
        else:
            netlist.aliases.update(zip(operation.output, result, strict=True))
    netlist.operations = remaining
    _substitute_aliases(netlist)
    remove_unused_logic(netlist)


def _fold_operation(operation: OperationCell) -> Bits | None:
    """Return the bits that equal the output, if there are any. May reduce `operation` in place."""
    name, operands, width = operation.operator, operation.operands, len(operation.output)
    if name in COMPARISON_OPERATORS:
        return _fold_comparison(operation)
    if name in _INTEGER_FUNCTIONS and all(map(is_constant, operands)):
        values = (decode_constant(bits, signed=operation.signed) for bits in operands)
        return encode_constant(_INTEGER_FUNCTIONS[name](*values), width)
    if name == "select":
        return _fold_selection(operation)
    if name in ("any", "all", "parity"):
        neutral = int(name == "all")
        bits = tuple(bit for bit in operands[0] if bit != neutral)
        if name != "parity" and 1 - neutral in bits:
            return (1 - neutral,)
        operation.operands = [bits]
        return (bits or (neutral,)) if len(bits) <= 1 else None
    if name in ("<<", ">>") and is_constant(operands[1]):
        distance = min(decode_constant(operands[1]), width)
        if name == "<<":
            return ((0,) * distance + operands[0])[:width]
        fill = operands[0][-1] if operation.signed else 0
        return operands[0][distance:] + (fill,) * distance
    if name in ("and", "or", "xor"):
        return _fold_bitwise(operation)
    if name in ("add", "subtract") and not any(operands[1]):
        return operands[0]
    if name == "add" and not any(operands[0]):
        return operands[1]
    if name == "multiply":
        for value, factor in (operands, operands[::-1]):
            constant = (
                decode_constant(factor, signed=operation.signed) if is_constant(factor) else -1
            )
            if constant == 0:
                return (0,) * width
            if constant > 0 and constant.bit_count() == 1:
                shifted = (0,) * (constant.bit_length() - 1) + value
                return resize_bits(shifted, width, signed=operation.signed)
    return None


def _fold_bitwise(operation: OperationCell) -> Bits | None:
    neutral = int(operation.operator == "and")
    result = []
    for left, right in zip(*operation.operands, strict=True):
        if neutral in (left, right):
            result.append(right if left == neutral else left)
        elif operation.operator != "xor" and (1 - neutral in (left, right) or left == right):
            result.append(min(left, right))
        else:
            return None
    return tuple(result)


def _fold_selection(operation: OperationCell) -> Bits | None:
    condition, if_true, if_false = operation.operands
    if condition == (1,) or if_true == if_false:
        return if_true
    if condition == (0,):
        return if_false
    if (if_true, if_false) == ((1,), (0,)):
        return condition
    if (if_true, if_false) == ((0,), (1,)):
        operation.operator, operation.operands = "not", [condition]
    elif if_false == (0,):
        operation.operator, operation.operands = "and", [condition, if_true]
    elif if_true == (1,):
        operation.operator, operation.operands = "or", [condition, if_false]
    return None


def _fold_comparison(operation: OperationCell) -> Bits | None:
    name, (left, right) = operation.operator, operation.operands
    if left == right:
        return (int(name in ("==", "<=", ">=")),)
    if name not in ("==", "!="):
        (low, high), (other_low, other_high) = (
            _get_value_range(bits, operation.signed) for bits in (left, right)
        )
        compare = _INTEGER_FUNCTIONS[name]
        is_decided = compare(low, other_high) == compare(high, other_low)
        return (int(compare(low, other_high)),) if is_decided else None
    pairs = [pair for pair in zip(left, right, strict=True) if pair[0] != pair[1]]
    if any(map(is_constant, pairs)):
        return (int(name == "!="),)
    if len(pairs) == 1 and min(pairs[0]) <= 1:
        constant, bit = sorted(pairs[0])
        if (name == "==") == bool(constant):
            return (bit,)
        operation.operator, operation.operands = "not", [(bit,)]
    operation.signed = False
    return None


def _get_value_range(bits: Bits, signed: bool) -> tuple[int, int]:
    lowest, highest = [bit if bit <= 1 else 0 for bit in bits], [min(bit, 1) for bit in bits]
    if signed and bits:
        lowest[-1], highest[-1] = highest[-1], lowest[-1]
    return decode_constant(lowest, signed=signed), decode_constant(highest, signed=signed)


def _substitute_aliases(netlist: ModuleNetlist) -> None:
    resolve = netlist.resolve_aliases
    for operation in netlist.operations:
        operation.operands = [resolve(bits) for bits in operation.operands]
    for register in netlist.registers:
        (register.clock,) = resolve((register.clock,))
        register.resets = tuple(bit for bit in resolve(register.resets) if bit != 0)
        register.body = map_statement_bits(register.body, resolve)
    for memory in netlist.memories:
        memory.writes = [
            MemoryWrite(resolve((write.clock,))[0], *map(resolve, write[1:]))
            for write in memory.writes
        ]
    for instance in netlist.instances:
        instance.inputs = {port: resolve(bits) for port, bits in instance.inputs.items()}
    for name, port in netlist.ports.items():
        netlist.ports[name] = port._replace(bits=resolve(port.bits))
    for scope in netlist.scopes:
        for wire in scope.wires:
            wire.bits = resolve(wire.bits)
    netlist.aliases = {}


def remove_unused_logic(netlist: ModuleNetlist) -> None:
    """Keep what an output port or an instance depends on, and narrow operations to match."""
    drivers = netlist.map_drivers()
    named_first_bits = {wire.bits[0] for scope in netlist.scopes for wire in scope.wires}
    used_bits: set[int] = set()
    used_cells: set[NetlistCell] = set()
    pending: dict[OperationCell | RegisterCell, None] = {}

    def mark_used(bits: Bits) -> None:
        new_bits = set(bits) - used_bits
        used_bits.update(new_bits)
        pending.update((drivers[bit], None) for bit in new_bits if bit in drivers)

    def narrow(operation: OperationCell) -> tuple[list[Bits], Bits]:
        name, operands, output = operation.operator, operation.operands, operation.output
        is_per_bit = name in BITWISE_OPERATORS or name == "select"
        if not (is_per_bit or name in ARITHMETIC_OPERATORS or name == "<<"):
            return operands, output
        indices = [index for index, bit in enumerate(output) if bit in used_bits]
        # A named signal keeps its low bits, so that its indices keep their meaning.
        low = indices[0] if is_per_bit and output[0] not in named_first_bits else 0
        span, whole = slice(low, indices[-1] + 1), {"select": 0, "<<": 1}.get(name)
        return [bits if i == whole else bits[span] for i, bits in enumerate(operands)], output[span]

    for port in netlist.ports.values():
        if port.direction == "output":
            mark_used(port.bits)
    for instance in netlist.instances:
        mark_used(instance.get_input_bits())
    while pending:
        cell, _ = pending.popitem()
        source: MemoryCell | RegisterCell | None
        if isinstance(cell, OperationCell):
            for bits in narrow(cell)[0]:
                mark_used(bits)
            used_cells.add(cell)
            source = cell.memory
        else:
            source = cell
        if source and source not in used_cells:
            used_cells.add(source)
            mark_used(source.get_input_bits())

    netlist.operations = [cell for cell in netlist.operations if cell in used_cells]
    netlist.registers = [cell for cell in netlist.registers if cell in used_cells]
    netlist.memories = [cell for cell in netlist.memories if cell in used_cells]
    for operation in netlist.operations:
        operation.operands, operation.output = narrow(operation)

"""A SIMD vector type for the Numba kernels.

Numba widens all integer arithmetic to 64 bits, and its vectorised loops run scalar code for the
last 31 elements, which is all of a small layer. These types lower to LLVM vectors directly.
Operators take two vectors of one element type. Comparisons give a vector of booleans.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8

# Numba checks the types of these when it compiles a kernel; Python never holds one.
Vector = Any
Pointer = Any
Record = Any
Context = Any
Typed = tuple[object, Callable[..., ir.Value]]


class VectorType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Context, vector_type: VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, LANES))


def define_intrinsic(typer: Callable[..., Typed]) -> Callable[..., Vector]:
    """`typer` receives argument types, and returns a signature and a code generator."""
    return intrinsic(typer)


def wrap_generator(generate: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Adapt `generate(builder, *arguments)` to Numba's calling convention."""
    return lambda context, builder, signature, arguments: generate(builder, *arguments)


def is_float(vector: ir.Value) -> bool:
    return not isinstance(vector.type.element, ir.IntType)


def build_cast(builder: ir.IRBuilder, value: ir.Value, target: ir.Type) -> ir.Value:
    """Resize a signed integer or a float, or each element of a vector of them."""
    source_element, target_element = (getattr(t, "element", t) for t in (value.type, target))
    if value.type == target:
        return value
    if isinstance(source_element, ir.IntType):
        resize = builder.sext if source_element.width < target_element.width else builder.trunc
    else:
        resize = builder.fpext if isinstance(target_element, ir.DoubleType) else builder.fptrunc
    return resize(value, target)


def build_broadcast(builder: ir.IRBuilder, scalar: ir.Value, vector_type: ir.Type) -> ir.Value:
    index_type = ir.IntType(32)
    element = build_cast(builder, scalar, vector_type.element)
    first = builder.insert_element(vector_type(None), element, index_type(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index_type, LANES)(None))


def _define_operator(
    function: Callable[..., object], generate: Callable[..., ir.Value], *, compares: bool = False
) -> None:
    def infer_type(left: types.Type, right: types.Type) -> VectorType | None:
        if not (isinstance(left, VectorType) and left == right):
            return None
        return VectorType(types.boolean) if compares else left

    type_callable(function)(lambda context: infer_type)
    lower_builtin(function, VectorType, VectorType)(wrap_generator(generate))


def _define_arithmetic(function: Callable[..., object], instruction: str) -> None:
    def generate(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, "f" * is_float(left) + instruction)(left, right)

    _define_operator(function, generate)


def _define_comparison(function: Callable[..., object], symbol: str) -> None:
    def generate(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        if not is_float(left):
            return builder.icmp_signed(symbol, left, right)
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return compare(symbol, left, right)

    _define_operator(function, generate, compares=True)


_define_arithmetic(operator.add, "add")
_define_arithmetic(operator.sub, "sub")
_define_arithmetic(operator.mul, "mul")
_define_arithmetic(operator.or_, "or_")
_define_comparison(operator.ne, "!=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")


@define_intrinsic
def offset_pointer(_: Context, values: types.Array | types.CPointer, offset: types.Type) -> Typed:
    """A pointer `offset` elements into an array, or past another pointer."""

    def generate(context: Context, builder: ir.IRBuilder, _: object, arguments: list) -> ir.Value:
        start, distance = arguments
        if isinstance(values, types.Array):
            start = context.make_array(values)(context, builder, start).data
        return builder.gep(start, [distance], inbounds=True)

    return types.CPointer(values.dtype)(values, types.intp), generate


def _build_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer, [offset], inbounds=True), vector_type.as_pointer())


@define_intrinsic
def load_vector(_: Context, pointer: types.CPointer, offset: types.Type) -> Typed:
    def generate(builder: ir.IRBuilder, start: ir.Value, distance: ir.Value) -> ir.Value:
        return builder.load(_build_address(builder, start, distance), align=4)

    return VectorType(pointer.dtype)(pointer, types.intp), wrap_generator(generate)


@define_intrinsic
def store_vector(
    _: Context, pointer: types.CPointer, offset: types.Type, vector: types.Type
) -> Typed:
    def generate(context: Context, builder: ir.IRBuilder, _: object, arguments: list) -> ir.Value:
        builder.store(arguments[2], _build_address(builder, *arguments[:2]), align=4)
        return context.get_dummy_value()

    return types.none(pointer, types.intp, VectorType(pointer.dtype)), generate


@define_intrinsic
def transpose_block(
    _: Context,
    target: types.CPointer,
    target_stride: types.Type,
    source: types.CPointer,
    source_stride: types.Type,
) -> Typed:
    """Store the transpose of the LANES vectors at `source` as LANES vectors at `target`."""

    def generate(context: Context, builder: ir.IRBuilder, _: object, arguments: list) -> ir.Value:
        def list_addresses(start: ir.Value, stride: ir.Value) -> list[ir.Value]:
            offsets = (builder.mul(stride, stride.type(row)) for row in range(LANES))
            return [_build_address(builder, start, offset) for offset in offsets]

        rows = [builder.load(address, align=4) for address in list_addresses(*arguments[2:])]
        lanes_type = ir.VectorType(ir.IntType(32), LANES)
        # Each pass exchanges one bit of the row index with that bit of the lane index.
        for bit in (1 << n for n in range(LANES.bit_length() - 1)):
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            masks = lanes_type(low), lanes_type([lane + bit for lane in low])
            rows = [
                builder.shuffle_vector(rows[row & ~bit], rows[row | bit], masks[row & bit > 0])
                for row in range(LANES)
            ]
        for row, address in zip(rows, list_addresses(*arguments[:2]), strict=True):
            builder.store(row, address, align=4)
        return context.get_dummy_value()

    return types.none(target, types.intp, source, types.intp), generate


@define_intrinsic
def broadcast_scalar(_: Context, like: VectorType | types.CPointer, scalar: types.Type) -> Typed:
    """`scalar` in every lane, with the element type of the vector or pointer `like`."""

    def generate(context: Context, builder: ir.IRBuilder, _: object, arguments: list) -> ir.Value:
        element = context.cast(builder, arguments[1], scalar, like.dtype)
        return build_broadcast(builder, element, ir.VectorType(element.type, LANES))

    return VectorType(like.dtype)(like, scalar), generate


@define_intrinsic
def cast_vector(_: Context, like: VectorType, vector: VectorType) -> Typed:
    def generate(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> ir.Value:
        return build_cast(builder, value, target.type)

    return like(like, vector), wrap_generator(generate)


@define_intrinsic
def select_lanes(_: Context, mask: VectorType, if_true: VectorType, if_false: VectorType) -> Typed:
    return if_true(mask, if_true, if_true), wrap_generator(ir.IRBuilder.select)


@define_intrinsic
def xor_bits(_: Context, left: VectorType, right: VectorType) -> Typed:
    """An integer vector that is non-zero where the bits of the operands differ.

    LLVM repacks a vector of booleans that lives across a branch, so loops accumulate these.
    """
    width = 32 if left.dtype == types.int32 else 64

    def generate(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        words = ir.VectorType(ir.IntType(width), LANES)
        return builder.xor(*(builder.bitcast(operand, words) for operand in operands))

    return VectorType(types.Integer.from_bitwidth(width))(left, left), wrap_generator(generate)


@define_intrinsic
def get_lane_bits(_: Context, mask: VectorType) -> Typed:
    """An integer whose bit n is set if lane n of `mask` is true or non-zero."""

    def generate(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
        is_set = builder.icmp_unsigned("!=", lanes, lanes.type(None))
        return builder.zext(builder.bitcast(is_set, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), wrap_generator(generate)


@define_intrinsic
def count_trailing_zeros(_: Context, bits: types.Type) -> Typed:
    def generate(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.cttz(value, ir.IntType(1)(1))

    return types.int64(types.int64), wrap_generator(generate)

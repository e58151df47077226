"""The nodes' rules on vectors, for the kernels.

Integer networks run in int32 or int64, and equal the reference. Float networks run in float64 and
round each scale's and neuron's result to float32, so the order of a sum does not affect it.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from hwgen.experiments.campaigns.simulator.records import RESET_SUBTRACT, RESET_VALUE
from hwgen.experiments.campaigns.simulator.vectors import (
    LANES,
    Context,
    Record,
    Typed,
    Vector,
    VectorType,
    broadcast_scalar,
    build_broadcast,
    build_cast,
    define_intrinsic,
    get_lane_bits,
    is_float,
    select_lanes,
    wrap_generator,
)

# The kernels allocate nothing, and reference counting would double the time of a small fault.
JIT_OPTIONS: dict = {"_nrt": False, "error_model": "numpy"}
jit_inline: Callable = register_jitable(**{"forceinline": True, **JIT_OPTIONS})
jit_function: Callable = register_jitable(**JIT_OPTIONS)

# The vectors of one parameter block, in the order of their offsets in `records`.
ParameterVectors = tuple[Vector, Vector, Vector, Vector, Vector]

_FLOAT32 = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.VectorType(ir.IntType(32), LANES)


class Opcode(IntEnum):
    INPUT = 0
    POTENTIAL = 1  # a neuron's stored potential, which the neuron's own update writes
    SYNAPSE = 2
    SCALE = 3
    GUARD = 4
    NEURON = 5
    MAX_POOL = 6
    SUM_POOL = 7
    ADD = 8
    MULTIPLY = 9
    CONCAT = 10
    REMAP = 11
    DELAY = 12


def _build_rounding(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return builder.fpext(builder.fptrunc(values, _FLOAT32), values.type)


@define_intrinsic
def apply_affine(
    _: Context, values: VectorType, gains: VectorType, offsets: VectorType, shift: types.Type
) -> Typed:
    """(values·gains + offsets) >> shift, at the 64-bit width of `offsets`."""

    def generate(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        value, gain, offset, distance = operands
        if is_float(value):
            return _build_rounding(builder, builder.fadd(builder.fmul(value, gain), offset))
        product = builder.mul(*(build_cast(builder, v, offset.type) for v in (value, gain)))
        # AVX2 has no arithmetic 64-bit shift, and for a shift below 32 the low halves agree.
        shift_right = builder.ashr if value.type == offset.type else builder.lshr
        distances = build_broadcast(builder, distance, offset.type)
        return build_cast(builder, shift_right(builder.add(product, offset), distances), value.type)

    return values(values, values, offsets, types.int64), wrap_generator(generate)


@define_intrinsic
def shift_or_round(_: Context, values: VectorType, shift: types.Type) -> Typed:
    def generate(builder: ir.IRBuilder, value: ir.Value, distance: ir.Value) -> ir.Value:
        if is_float(value):
            return _build_rounding(builder, value)
        return builder.ashr(value, build_broadcast(builder, distance, value.type))

    return values(values, types.int64), wrap_generator(generate)


@define_intrinsic
def saturate_or_round(_: Context, values: VectorType, low: types.Type, high: types.Type) -> Typed:
    def generate(builder: ir.IRBuilder, value: ir.Value, *bounds: ir.Value) -> ir.Value:
        if is_float(value):
            return _build_rounding(builder, value)
        for symbol, bound in zip("<>", bounds, strict=True):
            limit = build_broadcast(builder, bound, value.type)
            value = builder.select(builder.icmp_signed(symbol, value, limit), limit, value)
        return value

    return values(values, types.int64, types.int64), wrap_generator(generate)


@define_intrinsic
def wrap_to_width(_: Context, values: VectorType, low: types.Type, mask: types.Type) -> Typed:
    """Integers modulo `mask` + 1, from `low` upwards, as a signal of that width carries them."""

    def generate(builder: ir.IRBuilder, value: ir.Value, *scalars: ir.Value) -> ir.Value:
        if is_float(value):
            return value
        lows, masks = (build_broadcast(builder, scalar, value.type) for scalar in scalars)
        return builder.add(builder.and_(builder.sub(value, lows), masks), lows)

    return values(values, types.int64, types.int64), wrap_generator(generate)


@define_intrinsic
def force_bits(_: Context, values: VectorType, keep: types.Type, flip: types.Type) -> Typed:
    """values & keep ^ flip. For floats the masks apply to the float32 encoding."""

    def generate(builder: ir.IRBuilder, value: ir.Value, *masks: ir.Value) -> ir.Value:
        word = (
            builder.bitcast(builder.fptrunc(value, _FLOAT32), _INT32) if is_float(value) else value
        )
        keeps, flips = (build_broadcast(builder, mask, word.type) for mask in masks)
        word = builder.xor(builder.and_(word, keeps), flips)
        return (
            builder.fpext(builder.bitcast(word, _FLOAT32), value.type) if is_float(value) else word
        )

    return values(values, types.int64, types.int64), wrap_generator(generate)


@define_intrinsic
def reaches_threshold(
    _: Context, values: VectorType, limits: VectorType, strict: types.Type
) -> Typed:
    """values ≥ limits, or for floats with `strict` values > limits."""

    def generate(
        builder: ir.IRBuilder, value: ir.Value, limit: ir.Value, flag: ir.Value
    ) -> ir.Value:
        if not is_float(value):
            return builder.icmp_signed(">=", value, limit)
        return builder.select(flag, *(builder.fcmp_ordered(s, value, limit) for s in (">", ">=")))

    return VectorType(types.boolean)(values, values, types.boolean), wrap_generator(generate)


@jit_inline
def combine_values(opcode: int, left: Vector, right: Vector) -> Vector:
    """The rule of a node with two operands, or one step of a pool's reduction."""
    if opcode == Opcode.MAX_POOL:
        return select_lanes((right > left) | (right != right), right, left)
    return left * right if opcode == Opcode.MULTIPLY else left + right


@jit_inline
def apply_elementwise(
    tensor: Record, values: Vector, operands: Vector, parameters: ParameterVectors
) -> Vector:
    """The rule of each stateless elementwise node, on a channel path and in propagation alike."""
    opcode, (gain, offset, low, high, _) = tensor.opcode, parameters
    if opcode == Opcode.SCALE:
        return apply_affine(values, gain, offset, tensor.shift)
    if opcode == Opcode.GUARD:
        return select_lanes((low > values) | (values > high), broadcast_scalar(values, 0), values)
    if opcode == Opcode.ADD or opcode == Opcode.MULTIPLY:
        return combine_values(opcode, values, operands)
    if opcode == Opcode.DELAY:
        return values
    raise ValueError("the opcode has no elementwise rule")


class NeuronRule(NamedTuple):
    """A neuron's settings by value, so that a loop need not reload them after each store."""

    decay_shift: int
    low: int
    high: int
    reset: int
    late_reset: bool
    strict: bool
    max_spikes: int


@jit_inline
def get_neuron_rule(tensor: Record) -> NeuronRule:
    return NeuronRule(
        tensor.decay_shift,
        tensor.low,
        tensor.high,
        tensor.reset,
        tensor.late_reset != 0,
        tensor.strict != 0,
        tensor.max_spikes,
    )


@jit_inline
def is_plain_rule(rule: NeuronRule, reset: int) -> bool:
    """Whether the neuron emits at most one spike, and has the type of `reset` on the same step."""
    return rule.reset == reset and rule.max_spikes == 1 and not rule.late_reset


@jit_inline
def get_plain_rule(rule: NeuronRule, reset: int) -> NeuronRule:
    """`rule` with the settings of `is_plain_rule` as constants, so a loop has no tests of them."""
    max_spikes: int = np.int64(1)  # type: ignore[assignment]  # a literal would compile twice
    return NeuronRule(
        rule.decay_shift, rule.low, rule.high, int(reset), False, rule.strict, max_spikes
    )


@jit_inline
def charge_membrane(
    rule: NeuronRule,
    stored: Vector,
    current: Vector,
    threshold: Vector,
    decay: Vector,
    rest: Vector,
) -> Vector:
    total = shift_or_round(stored * decay, rule.decay_shift) + current
    if rule.late_reset:
        fired = reaches_threshold(stored, threshold, rule.strict)
        total = select_lanes(fired, _reset_potential(rule, total, threshold, rest), total)
    return saturate_or_round(total, rule.low, rule.high)


@jit_inline
def fire_spikes(
    rule: NeuronRule, potential: Vector, threshold: Vector, rest: Vector
) -> tuple[Vector, Vector]:
    """The spike count, and the potential that the neuron stores."""
    zero, one = broadcast_scalar(potential, 0), broadcast_scalar(potential, 1)
    fired = reaches_threshold(potential, threshold, rule.strict)
    spikes, consumed = select_lanes(fired, one, zero), threshold
    for _ in range(1, rule.max_spikes):
        extra = select_lanes(potential >= consumed + threshold, spikes, zero) > zero
        if not get_lane_bits(extra):
            break
        spikes = select_lanes(extra, spikes + one, spikes)
        consumed = select_lanes(extra, consumed + threshold, consumed)
    if rule.late_reset:
        return spikes, potential
    if rule.reset == RESET_VALUE:  # it has the membrane's width, so it cannot saturate
        return spikes, select_lanes(fired, rest, potential)
    reset = saturate_or_round(
        _reset_potential(rule, potential, consumed, rest), rule.low, rule.high
    )
    return spikes, select_lanes(fired, reset, potential)


@jit_inline
def _reset_potential(rule: NeuronRule, potential: Vector, consumed: Vector, rest: Vector) -> Vector:
    if rule.reset == RESET_VALUE:
        return rest
    return potential - consumed if rule.reset == RESET_SUBTRACT else potential

"""The stages of the stateless elementwise nodes."""

from functools import singledispatch

from amaranth import Const, Mux

from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.multiplier import multiply_lanes
from hwgen.hardware.gateware.pipeline import Values, cast, get_value_shape, map_lanes
from hwgen.network.nodes import Guard, Node
from hwgen.network.nodes.elementwise import AffineNode


@singledispatch
def build_stage(node: Node, context: EngineContext, values: Values) -> Values:
    """Apply `node` to each lane of `values`, and advance the context's pipeline accordingly."""
    raise TypeError(f"no hardware stage is registered for {type(node).__name__} {node.name!r}")


@build_stage.register
def _build_scale(node: AffineNode, context: EngineContext, values: Values) -> Values:
    pipeline, shape = context.pipeline, get_value_shape(context.design.types[node.name])
    gains = context.read_parameter(node, "gain")
    if not isinstance(gains[0], Const) or gains[0].value != 1:
        values, gains = pipeline.step(unscaled=values, gain=gains)
        products, _ = multiply_lanes(context, "scaled", values, gains, bypass=[])
        (values,) = pipeline.step(product=products)
    offsets = context.read_parameter(node, "offset")
    if not isinstance(offsets[0], Const) or offsets[0].value != 0:
        (values,) = pipeline.step(offset_sum=map_lanes(lambda x, b: x + b, values, offsets))
    shift = context.read_parameter(node, "shift")[0]
    if isinstance(shift, Const):
        return [cast(value.shift_right(shift.value), shape) for value in values]
    return pipeline.step(shifted=[cast(value >> shift, shape) for value in values])[0]


@build_stage.register
def _build_guard(node: Guard, context: EngineContext, values: Values) -> Values:
    lows, highs = context.read_parameter(node, "low"), context.read_parameter(node, "high")
    in_range = map_lanes(lambda x, low, high: (x >= low) & (x <= high), values, lows, highs)
    values, in_range = context.pipeline.step(unguarded=values, in_range=in_range)
    guarded = map_lanes(lambda x, is_inside: Mux(is_inside, x, 0), values, in_range)
    return context.pipeline.step(guarded=guarded)[0]

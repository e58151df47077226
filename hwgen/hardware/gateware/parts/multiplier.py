"""The multipliers of gains and zero points: inferred, or pipelined in logic."""

from amaranth import Const, Mux, Shape, Value

from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.adder_tree import Term, build_adder_tree
from hwgen.hardware.gateware.pipeline import Values, cast, map_lanes, multiply, register_signal
from hwgen.hardware.planner.arithmetic import TermRange


def multiply_lanes(
    context: EngineContext, name: str, values: Values, factors: Values, bypass: Values
) -> tuple[Values, Values]:
    """Each lane's product, and `bypass` at the same stage, to which the pipeline advances.

    With `Design.logic_multipliers` a product is an adder tree. Otherwise it is combinational, and
    the caller's registers around it are those of a DSP slice.
    """
    factor = factors[0]
    is_shift = isinstance(factor, Const) and abs(factor.value).bit_count() <= 1
    if is_shift or len(factor) == 1 or not context.design.logic_multipliers:
        return map_lanes(multiply, values, factors), bypass
    products = []
    for lane, (value, factor) in enumerate(zip(values, factors, strict=True)):
        product, latency = _add_partial_products(context, f"{name}{lane}", value, factor)
        products.append(product)
    for stage in range(latency):
        (bypass,) = context.pipeline.step(**{f"{name}_bypass{stage}_lane": bypass})
    return products, bypass


def _add_partial_products(
    context: EngineContext, name: str, value: Value, factor: Value
) -> tuple[Value, int]:
    """The product and its latency. The top bit of a signed `factor` has a negative weight."""
    low = -(1 << len(value) - 1) if value.shape().signed else 0
    high, terms = low + (1 << len(value)) - 1, []
    for bit in range(len(factor)):
        if isinstance(factor, Const) and not factor.value >> bit & 1:
            continue
        gated = value if isinstance(factor, Const) else Mux(factor[bit], value, 0)
        partial = register_signal(context.m, cast(gated, value.shape()), f"{name}_partial{bit}")
        is_negative = factor.shape().signed and bit == len(factor) - 1
        terms.append(Term(partial, TermRange(low, high, bit, is_negative)))
    # These widths hold every partial sum, so nothing wraps.
    bits = len(value) + len(factor) + 2
    (total,), latency = build_adder_tree(context.m, context.library, terms, bits, name=name)
    return cast(total.value.shift_left(total.range.shift), Shape(bits, signed=True)), 1 + latency

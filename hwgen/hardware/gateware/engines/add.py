"""The sum of two streams."""

import operator
from collections.abc import Callable

from amaranth import Value

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.pipeline import Values, cast, get_value_shape
from hwgen.hardware.planner.engines.add import AddEngine


class AddComponent(EngineComponent[AddEngine]):
    """Adds one beat of `i0` and one of `i1` per cycle."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        return combine_inputs(self, context, issue_enable, "sum", operator.add)


def combine_inputs(
    component: EngineComponent,
    context: EngineContext,
    issue_enable: Value,
    name: str,
    operation: Callable[[Value, Value], Value],
) -> Values:
    """`operation` on each lane of the two inputs, in registers called `name`."""
    shape = get_value_shape(context.design.types[component.engine.name])
    left, right = component.consume_inputs(context, issue_enable)
    for _ in range(context.design.read_latency - 1):
        left, right = context.pipeline.step(left=left, right=right)
    results = [cast(operation(a, b), shape) for a, b in zip(left, right, strict=True)]
    return context.pipeline.step(**{name: results})[0]

"""The product of two streams."""

from amaranth import Const, Mux, Value

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.engines.add import combine_inputs
from hwgen.hardware.gateware.pipeline import Values
from hwgen.hardware.planner.engines.multiply import MultiplyEngine


class MultiplyComponent(EngineComponent[MultiplyEngine]):
    """Multiplies one beat of `i0` by one of `i1` per cycle."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        return combine_inputs(self, context, issue_enable, "product", _multiply_values)


def _multiply_values(left: Value, right: Value) -> Value:
    for gate, value in ((left, right), (right, left)):
        if len(gate) == 1 and not gate.shape().signed:
            return Mux(gate, value, Const(0, value.shape()))
    return left * right

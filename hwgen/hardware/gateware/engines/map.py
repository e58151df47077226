"""Elementwise nodes with no head."""

from amaranth import Value

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.pipeline import Values
from hwgen.hardware.planner.engines.map import MapEngine


class MapComponent(EngineComponent[MapEngine]):
    """Applies elementwise nodes to one beat of `i0` per cycle."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        return context.delay_for_tables(*self.consume_inputs(context, issue_enable))

"""The replay of a tensor that is computed once per sample."""

from amaranth import Value
from amaranth.lib import wiring

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.line_buffer import (
    add_line_buffer,
    issue_from_line_buffer,
)
from hwgen.hardware.gateware.pipeline import Values, get_value_shape, split_word
from hwgen.hardware.planner.engines.repeat import RepeatEngine


class RepeatComponent(EngineComponent[RepeatEngine]):
    """Stores each frame of `i0`, and outputs it once for every step."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        buffer = add_line_buffer(context, self.engine.window, wiring.flipped(self.i0))
        issue_from_line_buffer(context, buffer, issue_enable)
        return split_word(buffer.taps[0], get_value_shape(self.engine.inputs[0]))

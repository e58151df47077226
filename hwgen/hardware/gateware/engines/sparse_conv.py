"""An event-driven convolution."""

from amaranth import Value
from amaranth.lib import wiring

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.accumulator_array import accumulate_events
from hwgen.hardware.gateware.parts.line_buffer import add_line_buffer, get_read_values
from hwgen.hardware.gateware.parts.rank_encoder import RankEncoder
from hwgen.hardware.gateware.pipeline import Values
from hwgen.hardware.planner.engines.sparse_conv import SparseConvEngine


class SparseConvComponent(EngineComponent[SparseConvEngine]):
    """Reads each window from a line buffer, and adds one row of weights per non-zero input."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine = context.m, self.engine
        buffer = add_line_buffer(context, engine.window, wiring.flipped(self.i0))
        m.submodules.encoder = encoder = RankEncoder(context.library, engine, buffer.latency)
        m.d.comb += [
            buffer.read_enable.eq(encoder.not_almost_full),
            encoder.valid.eq(buffer.valid),
            encoder.values.eq(get_read_values(buffer, engine)),
            encoder.issue_enable.eq(issue_enable),
            context.pipeline.valid.eq(encoder.burst_last),
        ]
        context.pipeline.wait(encoder.latency)
        return accumulate_events(context, engine, encoder.events)

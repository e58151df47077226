"""A dense layer that skips its zero inputs."""

from amaranth import Value
from amaranth.lib import wiring

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.accumulator_array import accumulate_events
from hwgen.hardware.gateware.parts.line_buffer import (
    add_line_buffer,
)
from hwgen.hardware.gateware.parts.output_fifo import add_credit_fifo
from hwgen.hardware.gateware.parts.sparse_encoder import SparseEncoder
from hwgen.hardware.gateware.pipeline import Values
from hwgen.hardware.planner.engines.dense import DenseEngine
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS


class DenseComponent(EngineComponent[DenseEngine]):
    """Adds one row of weights for each non-zero value of `i0`, one row per port per cycle.

    With fewer accumulators than outputs, each frame is stored and scanned once per fold.
    """

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine, source = context.m, self.engine, wiring.flipped(self.i0)
        if engine.window:
            buffer = add_line_buffer(context, engine.window, source)
            source, not_almost_full = add_credit_fifo(
                m,
                "replay_fifo",
                SHALLOW_FIFO_ROWS,
                buffer.latency + 1,
                buffer.valid,
                buffer.taps[0],
            )
            m.d.comb += buffer.read_enable.eq(not_almost_full)
        m.submodules.encoder = encoder = SparseEncoder(engine)
        wiring.connect(m, source, encoder.i)
        m.d.comb += [
            encoder.issue_enable.eq(issue_enable),
            context.pipeline.valid.eq(encoder.burst_last),
        ]
        context.pipeline.wait(encoder.latency)
        inputs_last = context.pipeline.valid
        sums = accumulate_events(context, engine, encoder.events)
        inputs = [event.value for event in encoder.events]
        context.memories.check_sums(inputs, inputs_last, sums, context.pipeline.valid)
        return sums

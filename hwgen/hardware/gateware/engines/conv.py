"""A convolution that spends the same cycles on every input."""

from dataclasses import replace

from amaranth import Signal, Value
from amaranth.lib import wiring

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.accumulator_array import accumulate_products
from hwgen.hardware.gateware.parts.line_buffer import (
    add_line_buffer,
    get_read_values,
    issue_from_line_buffer,
)
from hwgen.hardware.gateware.parts.output_fifo import add_output_fifo
from hwgen.hardware.gateware.pipeline import RegisterPipeline, Values, select, split_word
from hwgen.hardware.planner.engines.conv import ConvEngine


class ConvComponent(EngineComponent[ConvEngine]):
    """Reads each window from a line buffer once per fold, and multiplies it by the weights.

    Where the steps share the weights, they are summed together and then output in sequence.
    """

    @property
    def output_burst_interval(self) -> int:
        return 1 if self.engine.reordering else self.engine.burst_interval

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine = context.m, self.engine
        if not engine.reordering:
            return self._convolve(context, issue_enable)
        sum_last = Signal()
        sum_enable = Signal()
        summing = replace(context, pipeline=RegisterPipeline(m, sum_last))
        sums = self._convolve(summing, sum_enable)
        queue = add_output_fifo(
            summing, "sum_fifo", sums, sum_last, sum_enable, engine.burst_interval
        )
        buffer = add_line_buffer(context, engine.reordering, queue)
        issue_from_line_buffer(context, buffer, issue_enable)
        steps = engine.folding.steps
        frame_done = Counter(m, "replay_beat", engine.out_beats, buffer.valid).wraps
        step = Counter(m, "replay_step", steps, frame_done)
        values = split_word(buffer.taps[0], sums[0].shape())
        lanes = [values[first : first + steps] for first in range(0, len(values), steps)]
        return context.pipeline.step(step_sum=[select(lane, step.value) for lane in lanes])[0]

    def _convolve(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine = context.m, self.engine
        buffer = add_line_buffer(context, engine.window, wiring.flipped(self.i0))
        issue_from_line_buffer(context, buffer, issue_enable)
        source = context.memories.create_weight_source(0)
        m.d.comb += buffer.read_enable.eq(source.ready)
        row = Counter(m, "weight_row", engine.weight_rows, buffer.valid)
        input_sets = [get_read_values(buffer, engine, n) for n in range(engine.input_sets)]
        weights = source.read(row.value, buffer.valid)
        return accumulate_products(context, engine, input_sets, [weights], source.latency)

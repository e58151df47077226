"""Max and sum pooling."""

from functools import reduce

from amaranth import Cat, Const, Mux, Signal, Value
from amaranth.lib import wiring

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.line_buffer import (
    add_line_buffer,
    issue_from_line_buffer,
)
from hwgen.hardware.gateware.pipeline import (
    Values,
    delay_signal,
    get_value_shape,
    register_signal,
    split_word,
)
from hwgen.hardware.planner.engines.pool import PoolEngine


class PoolComponent(EngineComponent[PoolEngine]):
    """Reads each window from a line buffer, one beat per cycle, and outputs its maximum or sum."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine = context.m, self.engine
        source, width = engine.inputs[0], engine.folding.out_width
        neutral = Const(source.low if engine.pool.kind == "max" else 0, get_value_shape(source))
        padding_beat = Const.cast(Cat([neutral] * engine.folding.in_width)).value
        buffer = add_line_buffer(context, engine.window, wiring.flipped(self.i0), padding_beat)
        issue_from_line_buffer(context, buffer, issue_enable)

        values = split_word(buffer.taps[0], get_value_shape(source))
        # After a reset, this stays high until the line buffer's registers have emptied.
        window_first = delay_signal(m, context.pipeline.valid, 2, "window_first", init=1)
        shape, results = get_value_shape(context.design.types[engine.name]), []
        for lane in range(width):
            value = register_signal(m, reduce(self._combine, values[lane::width]), f"value{lane}")
            pooled = Signal(shape, name=f"pooled{lane}", reset_less=True)
            m.d.sync += pooled.eq(Mux(window_first, value, self._combine(pooled, value)))
            results.append(pooled)
        context.pipeline.wait(2)
        return results

    def _combine(self, first: Value, second: Value) -> Value:
        if self.engine.pool.kind == "sum":
            return first + second
        return (
            first | second
            if self.engine.inputs[0].is_spikes
            else Mux(second > first, second, first)
        )

"""Padding, upsampling and cropping: each output pixel is one input pixel, or zero."""

from collections.abc import Sequence

from amaranth import Cat, Const, Module, Mux, Signal, Value

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.memory.engine_memories import WritePort
from hwgen.hardware.gateware.pipeline import (
    Values,
    delay_data,
    delay_signal,
    get_value_shape,
    register_signal,
    select,
    split_word,
)
from hwgen.hardware.gateware.streams import is_transfer
from hwgen.hardware.planner.engines.remap import ROW_IDLE_CYCLES, RemapEngine

_ADDRESS_STAGES = 2


class RemapComponent(EngineComponent[RemapEngine]):
    """Stores rows of `i0` in a ring buffer, and reads one beat of the output per cycle from it."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine, pipeline = context.m, self.engine, context.pipeline
        beat_bits, slot_bits = ((n - 1).bit_length() for n in (engine.row_beats, engine.ring_rows))
        is_running = Signal()
        m.d.comb += pipeline.valid.eq(is_running & issue_enable)
        group = Counter(m, "group", engine.groups, pipeline.valid)
        x = Counter(m, "x", len(engine.remap.columns), group.wraps)
        y = Counter(m, "y", len(engine.schedule), x.wraps)

        sources, required, released = zip(*engine.schedule, strict=True)
        released_rows = _look_up(m, "released_rows", released, y.value)
        stored_rows = Signal(range(engine.ring_rows + 1))
        oldest_slot = Signal(slot_bits)
        is_filled, write_port = self._write_rows(m, beat_bits, slot_bits)
        m.d.comb += self.i0.ready.eq(stored_rows != engine.ring_rows)
        m.d.sync += stored_rows.eq(stored_rows - Mux(x.wraps, released_rows, 0) + is_filled)
        with m.If(x.wraps):
            m.d.sync += oldest_slot.eq(oldest_slot + released_rows)
        is_stale = delay_signal(m, x.wraps, ROW_IDLE_CYCLES - 1, "schedule_stale", init=1)
        has_rows = stored_rows >= _look_up(m, "required_rows", required, y.value)
        m.d.sync += is_running.eq(Mux(is_running, ~x.wraps, has_rows & ~is_stale))

        columns = engine.remap.columns
        row = _look_up(m, "source_row", [max(source, 0) for source in sources], y.value)
        column = _look_up(m, "column_beat", [max(c, 0) * engine.groups for c in columns], x.value)
        is_inside = _look_up(m, "row_inside", [source >= 0 for source in sources], y.value)
        is_inside &= _look_up(m, "column_inside", [c >= 0 for c in columns], x.value)
        (slot,), (group_index,) = pipeline.step(base_slot=[oldest_slot], group_index=[group.value])
        beat = (column + group_index + Const(0, beat_bits))[:beat_bits]
        address = Cat(beat, (slot + row)[:slot_bits])
        (address,), (is_inside,) = pipeline.step(read_address=[address], inside=[is_inside])
        word = context.memories.add_buffer(
            m, engine.row_buffer, address, pipeline.valid & is_inside, write_port
        )
        pipeline.wait(context.memories.latency)
        is_inside = delay_data(m, is_inside, context.memories.latency, "inside")
        values = split_word(Mux(is_inside, word, 0), get_value_shape(engine.inputs[0]))
        return pipeline.step(pixel=values)[0]

    def _write_rows(self, m: Module, beat_bits: int, slot_bits: int) -> tuple[Value, WritePort]:
        """The flag that an input row is complete, and the port that writes the ring buffer."""
        is_accepted, slot = is_transfer(self.i0), Signal(slot_bits, name="write_slot")
        beat = Counter(m, "write_beat", self.engine.row_beats, is_accepted)
        with m.If(beat.wraps):
            m.d.sync += slot.eq(slot + 1)
        # Writes lag by as much as reads do, so a released row outlives its last read.
        return beat.wraps, WritePort(
            delay_signal(m, is_accepted, _ADDRESS_STAGES, "write_enable"),
            delay_data(m, Cat(beat.value[:beat_bits], slot), _ADDRESS_STAGES, "write_address"),
            delay_data(m, Value.cast(self.i0.payload), _ADDRESS_STAGES, "write_data"),
        )


def _look_up(m: Module, name: str, table: Sequence[int], index: Value) -> Value:
    """`table[index]`, one cycle later."""
    if len(set(table)) == 1:
        return Const(table[0])
    width = int(max(table)).bit_length()
    return register_signal(m, select([Const(int(entry), width) for entry in table], index), name)

"""Finding the non-zero inputs of a dense layer, several per cycle."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.pipeline import delay_signal, register_signal, select
from hwgen.hardware.gateware.streams import create_fifo, is_transfer
from hwgen.hardware.planner.engines.dense import DenseEngine
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS

_LUT_INPUTS = 6


def _has_two_ones(flags: Value) -> Value:
    return Cat(flags[k] & flags[:k].any() for k in range(1, len(flags))).any()


def create_event_layout(row_count: int, value_bits: int) -> data.StructLayout:
    """A non-zero input and the row of its weights. While `valid` is low, `value` is 0."""
    row_bits = max(1, (row_count - 1).bit_length())
    return data.StructLayout({"valid": 1, "row": row_bits, "value": value_bits})


class SparseEncoder(wiring.Component):
    """Distributes a step's inputs over the ports in turn. Each port then skips its zeros.

    A port selects one non-zero input per cycle, which is in `events` `latency` cycles later. When
    every port has finished the step and `issue_enable` is high, `burst_last` is high for a cycle.
    With several folds, the step arrives once for each, and the rows continue to count up.
    """

    latency = 2

    def __init__(self, engine: DenseEngine) -> None:
        self._engine = engine
        self._bits = engine.inputs[0].bits
        event = create_event_layout(engine.weight_rows, self._bits)
        super().__init__(
            {
                "i": In(stream.Signature(data.ArrayLayout(self._bits, engine.folding.in_width))),
                "issue_enable": In(1),
                "burst_last": Out(1),
                "events": Out(data.ArrayLayout(event, engine.folding.ports)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        engine, bits = self._engine, self._bits
        ports, chunk = engine.folding.ports, engine.chunk
        accepted = is_transfer(self.i)
        beat = Counter(m, "beat", engine.folds * engine.in_beats, accepted)
        step_beat = Counter(m, "step_beat", engine.in_beats, accepted) if engine.folds > 1 else beat
        beat_valid = delay_signal(m, accepted, 1, "beat_valid")
        beat_index = register_signal(m, beat.value, "beat_index")
        beat_is_last = register_signal(m, step_beat.last, "beat_is_last")
        payload = register_signal(m, self.i.payload, "payload")
        layout = data.StructLayout({"values": chunk * bits, "index": len(beat_index), "last": 1})

        not_almost_full, finished = [], []
        for port in range(ports):
            values = Cat(payload.word_select(port + ports * k, bits) for k in range(chunk))
            m.submodules[f"queue{port}"] = queue = create_fifo(layout.size, SHALLOW_FIFO_ROWS)
            m.d.comb += [
                queue.w_data.eq(Cat(values, beat_index, beat_is_last)),
                queue.w_en.eq(beat_valid & (values.any() | beat_is_last)),
            ]
            # `ready` and `beat_valid` are registers, so up to three beats follow a stop.
            not_almost_full.append(queue.level < SHALLOW_FIFO_ROWS - 4)
            finished.append(self._add_port(m, port, queue, layout(queue.r_data)))
        m.d.sync += self.i.ready.eq(Cat(not_almost_full).all())
        m.d.comb += self.burst_last.eq(Cat(*finished, self.issue_enable).all())
        return m

    def _add_port(
        self, m: Module, port: int, queue: fifo.SyncFIFOBuffered, entry: data.View
    ) -> Value:
        """Add one port's scanner, and return its flag for having finished the step."""
        bits, chunk = self._bits, self._engine.chunk
        pending = Signal(chunk, name=f"pending{port}")
        is_last, finished = Signal(name=f"is_last{port}"), Signal(name=f"finished{port}")
        index = Signal.like(entry.index, name=f"index{port}", reset_less=True)
        values = Signal.like(entry.values, name=f"chunk{port}", reset_less=True)

        after_first = Cat(pending[:k].any() if k else Const(0) for k in range(chunk))
        remaining = pending & after_first
        # This equals `remaining.any()` in fewer LUT levels, since it starts the longest path.
        groups = [pending[start : start + _LUT_INPUTS] for start in range(0, chunk, _LUT_INPUTS)]
        group_flags = Cat(group.any() for group in groups)
        has_more = Cat(_has_two_ones(flags) for flags in (*groups, group_flags)).any()
        m.d.comb += queue.r_en.eq(~finished & ~has_more)
        with m.If(queue.r_en):
            nonzero = Cat(entry.values.word_select(k, bits).any() for k in range(chunk))
            m.d.sync += [
                pending.eq(Mux(queue.r_rdy, nonzero, 0)),
                is_last.eq(queue.r_rdy & entry.last),
                finished.eq(is_last),
                index.eq(entry.index),
                values.eq(entry.values),
            ]
        with m.Elif(~finished):
            m.d.sync += pending.eq(remaining)
        with m.If(self.burst_last):
            m.d.sync += finished.eq(0)

        first = Signal(chunk, name=f"first{port}")
        m.d.comb += first.eq(pending & ~after_first)
        offset_bits = range((chunk - 1).bit_length())
        offset = Cat(Cat(first[k] for k in range(chunk) if k >> b & 1).any() for b in offset_bits)
        row = register_signal(m, Cat(offset, index), f"row{port}")
        value = active = delay_signal(m, ~finished & pending.any(), 1, f"active{port}_")
        if bits > 1:
            scanned = register_signal(m, values, f"scanned{port}")
            value = Mux(
                active, select([scanned.word_select(k, bits) for k in range(chunk)], row), 0
            )
        event = self.events[port]
        m.d.comb += [
            event.valid.eq(delay_signal(m, active, 1, f"event{port}_valid")),
            event.row.eq(register_signal(m, row, f"event{port}_row")),
            event.value.eq(register_signal(m, value, f"event{port}_value")),
        ]
        return finished

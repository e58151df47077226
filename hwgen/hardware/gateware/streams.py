"""Blocks between `amaranth.lib.stream` ports `i` and `o`. Each transfers one beat per cycle."""

from typing import TypeVar

from amaranth import Cat, Elaboratable, Module, Mux, Shape, Signal, Value
from amaranth.hdl import ShapeLike
from amaranth.lib import data, fifo, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.pipeline import delay_signal, get_value_shape, register_signal
from hwgen.network.ranges import TensorType

# Vivado rejects a variable of more than a million bits.
_MAX_FIFO_BITS = 1 << 19
# A FIFO of this many rows is in block RAM. Up to this width, an output queue costs few LUTs.
_MIN_PIPELINED_ROWS = 256
_MAX_PIPELINED_BITS = 40
_OUTPUT_QUEUE_ROWS = 16

_Port = TypeVar("_Port", stream.Interface, wiring.PureInterface)


def create_beat_layout(tensor_type: TensorType, width: int) -> data.ArrayLayout:
    """The payload of a stream that carries `width` values of a tensor per beat."""
    return data.ArrayLayout(get_value_shape(tensor_type), width)


def is_transfer(port: stream.Interface) -> Value:
    return port.valid & port.ready


def connect_chain(m: Module, source: _Port, **blocks: Elaboratable) -> _Port:
    """Add `blocks` to `m` by name, connect them in series after `source`, and return the end."""
    for name, block in blocks.items():
        m.submodules[name] = block
        wiring.connect(m, source, block.i)
        source = block.o
    return source


def fork_stream(m: Module, source: stream.Interface, sinks: list[stream.Interface]) -> None:
    """Pass each beat to all `sinks` at once. Their `ready` must not depend on `valid`."""
    m.d.comb += source.ready.eq(Cat(sink.ready for sink in sinks).all())
    for sink in sinks:
        m.d.comb += [sink.payload.eq(source.payload), sink.valid.eq(is_transfer(source))]


class StreamBlock(wiring.Component):
    def __init__(self, in_shape: ShapeLike, out_shape: ShapeLike) -> None:
        super().__init__(
            {"i": In(stream.Signature(in_shape)), "o": Out(stream.Signature(out_shape))}
        )


class Fifo(StreamBlock):
    """Holds at least `depth` beats, and registers every path between its ports. Latency 2.

    A deep and narrow one has a `PipelinedFifo`, whose latency is 5.
    """

    def __init__(self, shape: ShapeLike, depth: int) -> None:
        super().__init__(shape, shape)
        self._bits, self._depth = Shape.cast(shape).width, depth

    def elaborate(self, platform: object) -> Module:
        m = Module()
        rows = max(2, min(self._depth, _MAX_FIFO_BITS // self._bits))
        end = wiring.flipped(self.i)
        for part in range(-(-self._depth // rows)):
            if rows >= _MIN_PIPELINED_ROWS and self._bits <= _MAX_PIPELINED_BITS:
                end = connect_chain(m, end, **{f"part{part}": PipelinedFifo(self._bits, rows)})
                continue
            m.submodules[f"part{part}"] = queue = create_fifo(self._bits, rows)
            wiring.connect(m, end, queue.w_stream)
            end = queue.r_stream
        wiring.connect(m, end, wiring.flipped(self.o))
        return m


class PipelinedFifo(StreamBlock):
    """A FIFO whose block RAM drives only a register with no enable, ahead of a short queue.

    Synthesis can make that register the RAM's own, which removes its slow outputs from every path.
    """

    def __init__(self, bits: int, rows: int) -> None:
        super().__init__(bits, bits)
        self._bits, self._rows = bits, rows

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.rows = storage = memory.Memory(
            shape=self._bits, depth=self._rows, init=[], attrs={"no_rw_check": 1}
        )
        m.submodules.output_queue = queue = create_fifo(self._bits, _OUTPUT_QUEUE_ROWS)
        write_port, read_port = storage.write_port(), storage.read_port()
        level = Signal(range(self._rows + 1))
        is_full = Signal()
        has_data = Signal()
        has_space = Signal()
        write, read = is_transfer(self.i), has_data & has_space
        m.d.sync += has_space.eq(queue.level < _OUTPUT_QUEUE_ROWS // 2)
        with m.If(write & ~read):
            m.d.sync += [level.eq(level + 1), has_data.eq(1), is_full.eq(level == self._rows - 1)]
        with m.If(read & ~write):
            m.d.sync += [level.eq(level - 1), has_data.eq(level != 1), is_full.eq(0)]
        m.d.comb += [
            self.i.ready.eq(~is_full),
            write_port.en.eq(write),
            write_port.addr.eq(Counter(m, "write_address", self._rows, write).value),
            write_port.data.eq(self.i.payload),
            read_port.addr.eq(Counter(m, "read_address", self._rows, read).value),
            queue.w_en.eq(delay_signal(m, read, 2, "row_valid")),
            queue.w_data.eq(register_signal(m, read_port.data, "row")),
        ]
        wiring.connect(m, queue.r_stream, wiring.flipped(self.o))
        return m


def create_fifo(bits: int, rows: int) -> fifo.SyncFIFOBuffered:
    """Amaranth's FIFO with a memory of `rows`; its output register holds one more beat."""
    return fifo.SyncFIFOBuffered(width=bits, depth=rows + 1)


class WidthConverter(StreamBlock):
    """Changes the width of beats by a whole ratio, low bits first. Latency 1.

    A record is `narrow_beats` beats of the narrower side, and starts a new wide beat. The unused
    end of its last wide beat is dropped, or filled with zeros. At equal widths it is a register.
    """

    def __init__(
        self, in_shape: ShapeLike, out_shape: ShapeLike, narrow_beats: int | None = None
    ) -> None:
        super().__init__(in_shape, out_shape)
        in_bits, out_bits = Shape.cast(in_shape).width, Shape.cast(out_shape).width
        self._narrow, wide = sorted((in_bits, out_bits))
        if wide % self._narrow:
            raise ValueError(f"expected widths in a whole ratio, got {in_bits} and {out_bits}")
        self._ratio = wide // self._narrow
        self.narrow_beats = narrow_beats or self._ratio
        self.in_bits, self.out_bits = in_bits, out_bits

    def elaborate(self, platform: object) -> Module:
        m = Module()
        i, o = self.i, self.o
        payload = Value.cast(i.payload)
        is_free = ~o.valid | o.ready
        advance = is_free & i.valid
        part, is_last = self._count_parts(m, advance)
        output = Signal(len(Value.cast(o.payload)), reset_less=True)
        m.d.comb += o.payload.eq(output)
        narrowing = len(payload) > self._narrow
        m.d.comb += i.ready.eq(is_free & is_last if narrowing else is_free)
        with m.If(is_free):
            m.d.sync += o.valid.eq(i.valid if narrowing else i.valid & is_last)
        if narrowing:
            with m.If(is_free):
                parts = payload[: self._narrow * min(self._ratio, self.narrow_beats)]
                m.d.sync += output.eq(parts.word_select(part, self._narrow))
            return m
        for index in range(min(self._ratio, self.narrow_beats)):
            slot = output[index * self._narrow : (index + 1) * self._narrow]
            may_be_padding = 0 < self.narrow_beats % self._ratio <= index
            if may_be_padding:
                with m.If(is_free & (part == 0)):
                    m.d.sync += slot.eq(0)
            with m.If(is_free & (part == index)):
                m.d.sync += slot.eq(payload)
        return m

    def _count_parts(self, m: Module, advance: Value) -> tuple[Value, Value]:
        """The index of the narrow beat in the wide one, and whether it is the final one there."""
        if self.narrow_beats % self._ratio == 0 or self.narrow_beats < self._ratio:
            counter = Counter(m, "part", min(self._ratio, self.narrow_beats), advance)
            return counter.value, counter.last
        part = Signal(range(self._ratio))
        is_last = Counter(m, "beat", self.narrow_beats, advance).last | (part == self._ratio - 1)
        with m.If(advance):
            m.d.sync += part.eq(Mux(is_last, 0, part + 1))
        return part, is_last


class RecordResizer(StreamBlock):
    """Cuts records of `in_beats` to `out_beats`, or pads them with zeros. Latency 0.

    `last` marks the final beat of a padded record.
    """

    def __init__(self, bits: int, in_beats: int, out_beats: int) -> None:
        super().__init__(bits, bits)
        self._in_beats, self._out_beats = in_beats, out_beats
        self.last = Signal()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        common_beats, beats = sorted((self._in_beats, self._out_beats))
        padding = self._out_beats > common_beats
        in_tail = Signal()
        advance = is_transfer(self.o if padding else self.i)
        beat = Counter(m, "beat", beats, advance)
        if common_beats < beats:
            with m.If(advance):
                m.d.sync += in_tail.eq(~beat.last & (in_tail | (beat.value == common_beats - 1)))
        m.d.comb += [
            self.last.eq(beat.last),
            self.o.payload.eq(Mux(in_tail, 0, self.i.payload) if padding else self.i.payload),
            self.o.valid.eq(self.i.valid | in_tail if padding else self.i.valid & ~in_tail),
            self.i.ready.eq(self.o.ready & ~in_tail if padding else self.o.ready | in_tail),
        ]
        return m

"""The line buffer behind convolution, pooling and replay."""

import itertools

from amaranth import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.memory.engine_memories import EngineMemories, WritePort
from hwgen.hardware.gateware.pipeline import delay_data, delay_signal, register_signal
from hwgen.hardware.gateware.streams import is_transfer
from hwgen.hardware.planner.engines.windowed import WindowedEngine
from hwgen.hardware.planner.window import WindowShape

_ADDRESS_STAGES = 2


class LineBuffer(wiring.Component):
    """Stores the rows of a frame that a window still needs, and reads them in `shape`'s order.

    It starts one read per cycle while `read_enable` is high, and idles for a cycle after each
    output row. The last read of a burst also waits for `issue_enable`, and raises `burst_last`.
    `latency` cycles after a read, `valid` is high and `taps` holds a beat for each plane, kernel
    row and kernel column. Outside the frame, and when idle, that beat is `padding_beat`.
    """

    def __init__(self, memories: EngineMemories, shape: WindowShape, padding_beat: int = 0) -> None:
        self._memories, self._shape = memories, shape
        self._padding_beat = Const(padding_beat, shape.beat_bits)
        self.latency = _ADDRESS_STAGES + memories.latency + 1
        super().__init__(
            {
                "i": In(stream.Signature(shape.beat_bits)),
                "read_enable": In(1, init=1),
                "issue_enable": In(1, init=1),
                "burst_last": Out(1),
                "valid": Out(1),
                "taps": Out(data.ArrayLayout(shape.beat_bits, shape.read_ports)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        shape = self._shape
        address_bits, partition_groups = shape.address_bits, shape.groups // shape.partitions
        running = Signal()
        read = Signal()

        group = Counter(m, "group", partition_groups, read)
        column = Counter(m, "kernel_column", shape.kernel[1] // shape.taps, group.wraps)
        row = Counter(m, "kernel_row", shape.kernel[0] // shape.row_taps, column.wraps)
        repeat = Counter(m, "repeat", shape.repeats, row.wraps)
        partition = Counter(m, "partition", shape.partitions, repeat.wraps)
        x = Counter(m, "x", shape.out_size[1], partition.wraps)
        y = Counter(m, "y", shape.out_size[0], x.wraps)
        ends_burst = Const(1) if shape.is_replay else row.last & column.last & group.last
        m.d.comb += [
            read.eq(running & self.read_enable & (self.issue_enable | ~ends_burst)),
            self.burst_last.eq(read & ends_burst),
        ]

        frame_address = Signal(address_bits)
        with m.If(y.wraps):
            m.d.sync += frame_address.eq(frame_address + shape.height * shape.row_beats)
        (row_stride, column_stride), (top, left) = shape.stride, shape.padding
        corner = -top * shape.row_beats - left * shape.groups
        origin = (
            frame_address
            + y.add_scaled(row_stride * shape.row_beats, address_bits, start=corner)
            + x.add_scaled(column_stride * shape.groups, address_bits)
        )
        offset = (
            row.add_scaled(shape.row_beats, address_bits)
            + column.add_scaled(shape.groups, address_bits)
            + partition.add_scaled(partition_groups, address_bits)
            + group.value
        )
        origin, offset = (
            register_signal(m, (part | Const(0, address_bits))[:address_bits], name)
            for name, part in (("window_origin", origin), ("window_offset", offset))
        )
        input_y = self._add_coordinate(m, "input_y", 0, y, row)
        input_x = self._add_coordinate(m, "input_x", 1, x, column)
        was_read = delay_signal(m, read, 1, "was_read")

        write_ports = self._add_writer(m, running, x.wraps, y.value)
        positions = itertools.product(range(shape.planes), range(shape.row_taps), range(shape.taps))
        for port, (buffer, (plane, tap_y, tap_x)) in enumerate(
            zip(shape.list_buffers(), positions, strict=True)
        ):
            is_inside = was_read
            if top:
                is_inside &= (input_y >= -tap_y) & (input_y < shape.height - tap_y)
            if left:
                is_inside &= (input_x >= -tap_x) & (input_x < shape.width - tap_x)
            enable = delay_signal(m, is_inside, 1, f"tap{port}_enable")
            address = origin + offset + (tap_y * shape.row_beats + tap_x * shape.groups)
            address = register_signal(m, address[:address_bits], f"tap{port}_address")
            beat = self._memories.add_buffer(m, buffer, address, enable, write_ports[plane])
            is_padding = delay_signal(m, ~enable, self._memories.latency, f"tap{port}_padding", 1)
            tap = register_signal(m, Mux(is_padding, self._padding_beat, beat), f"tap{port}")
            m.d.comb += self.taps[port].eq(tap)
        m.d.comb += self.valid.eq(delay_signal(m, was_read, self.latency - 1, "valid"))
        return m

    def _add_coordinate(
        self, m: Module, name: str, axis: int, outer: Counter, inner: Counter
    ) -> Value:
        """The row or column of the first tap, which padding can put outside the frame."""
        shape = self._shape
        size, padding = (shape.height, shape.width)[axis], shape.padding[axis]
        if not padding:
            return Const(0)
        coordinate_shape = signed((size + padding).bit_length() + 1)
        corner = outer.add_scaled(shape.stride[axis], coordinate_shape, start=-padding)
        return register_signal(m, corner + inner.value, name)

    def _add_writer(
        self, m: Module, running: Signal, row_done: Value, output_row: Value
    ) -> list[WritePort]:
        """Accept beats while a row is free, and run the reader while its rows are stored."""
        shape = self._shape
        capacity = (1 << shape.address_bits) // shape.unit_beats
        stored_rows = Signal(range(capacity + 1))
        needed_rows = Signal.like(stored_rows)
        freed_rows = Signal.like(stored_rows)
        default = max(shape.schedule, key=shape.schedule.count)
        m.d.comb += [needed_rows.eq(default[0]), freed_rows.eq(default[1])]
        for index, (needed, freed) in enumerate(shape.schedule):
            if (needed, freed) != default:
                with m.If(output_row == index):
                    m.d.comb += [needed_rows.eq(needed), freed_rows.eq(freed)]

        accepted = is_transfer(self.i)
        row_filled = Counter(m, "input_beat", shape.planes * shape.unit_beats, accepted).wraps
        released_rows = register_signal(m, freed_rows, "released_rows")
        m.d.comb += self.i.ready.eq(stored_rows != capacity)
        m.d.sync += [
            stored_rows.eq(Mux(row_done, stored_rows - released_rows, stored_rows) + row_filled),
            running.eq(Mux(running, ~row_done, stored_rows >= needed_rows)),
        ]

        # Writes are delayed as much as reads, so a freed row is not overwritten before it is read.
        enable = delay_signal(m, accepted, _ADDRESS_STAGES, "write_enable")
        address = Signal(shape.address_bits, name="write_address")
        beat = delay_data(m, self.i.payload, _ADDRESS_STAGES, "write_data")
        with m.If(enable):
            m.d.sync += address.eq(address + 1)
        if shape.planes == 1:
            return [WritePort(enable, address, beat)]
        frame_done = Counter(m, "written_beat", shape.unit_beats, enable).wraps
        plane = Counter(m, "plane", shape.planes, frame_done)
        with m.If(frame_done & ~plane.last):
            m.d.sync += address.eq(address - (shape.unit_beats - 1))
        return [WritePort(enable & (plane.value == n), address, beat) for n in range(shape.planes)]


def add_line_buffer(
    context: EngineContext, shape: WindowShape, source: stream.Interface, padding_beat: int = 0
) -> LineBuffer:
    context.m.submodules[shape.name] = buffer = LineBuffer(context.memories, shape, padding_beat)
    wiring.connect(context.m, source, buffer.i)
    return buffer


def issue_from_line_buffer(context: EngineContext, buffer: LineBuffer, issue_enable: Value) -> None:
    """Make the buffer's bursts those of the pipeline, and advance to the stage of their data."""
    context.m.d.comb += [
        buffer.issue_enable.eq(issue_enable),
        context.pipeline.valid.eq(buffer.burst_last),
    ]
    context.pipeline.wait(buffer.latency)


def get_read_values(buffer: LineBuffer, engine: WindowedEngine, input_set: int = 0) -> Value:
    """The inputs of one read for one of the engine's input sets, by replica."""
    bits = engine.inputs[0].bits
    return Cat(
        buffer.taps[tap][first * bits : (first + engine.read_channels) * bits]
        for tap, first in engine.list_read_offsets(input_set)
    )

"""The on-chip encoder: the stored cut, RMS scaling and quantisation of 8-bit pixels."""

from amaranth import Const, Module, Mux, Shape, Signal, Value, unsigned
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.on_chip.dataflow import (
    StallingPipeline,
    add_fifo,
    add_values,
    broadcast_over_record,
    clip_value,
    fork_with_fifo,
    get_lanes,
)
from hwgen.hardware.gateware.pipeline import Values, cast, get_value_shape, name_signal, select
from hwgen.hardware.gateware.sequences import MAX_STEPS_IN_FLIGHT, SEQUENCE_FLAG
from hwgen.hardware.gateware.streams import (
    Fifo,
    StreamBlock,
    WidthConverter,
    connect_chain,
    create_beat_layout,
    create_fifo,
    is_transfer,
)
from hwgen.hardware.planner.on_chip import EncoderPlan
from hwgen_host.pipeline.fixed_point import MAX_PIXEL, PIXEL_BITS, RmsArithmetic

_PIXEL = unsigned(PIXEL_BITS)
_SQUARES = [pixel * pixel for pixel in range(MAX_PIXEL + 1)]


class PixelEncoder(wiring.Component):
    """Takes raw pixels on `i`, and outputs the network's input frames on `o`.

    Each frame is the image under one mask. With RMS scaling, a frame waits in a FIFO until its
    gain is known, so the latency is one frame. In a streaming core each image gives one frame, and
    the masks are used in turn from the start of the sequence.
    """

    def __init__(self, plan: EncoderPlan) -> None:
        self._plan = plan
        ports = {
            "i": In(stream.Signature(plan.lanes * PIXEL_BITS)),
            "o": Out(stream.Signature(create_beat_layout(plan.output, plan.out_width))),
        }
        super().__init__(ports | ({"sequence": In(SEQUENCE_FLAG)} if plan.counts_steps else {}))

    def elaborate(self, platform: object) -> Module:
        m, plan = Module(), self._plan
        # The two shallow FIFOs keep `ready` from crossing several blocks in one cycle.
        source = add_fifo(m, "input_fifo", wiring.flipped(self.i), 2)
        if plan.repeats > 1:
            repeater = FrameRepeater(plan.lanes * PIXEL_BITS, plan.beat_count, plan.repeats)
            source = add_fifo(m, "copy_fifo", connect_chain(m, source, repeater=repeater), 2)
        pipeline, lanes = StallingPipeline(m, "cut", source), get_lanes(source, _PIXEL)
        if plan.code_table is not None and plan.code_table != tuple(range(MAX_PIXEL + 1)):
            (lanes,) = pipeline.register(code=pipeline.look_up("code", plan.code_table, lanes))
        if rows := plan.mask_rows:
            if plan.counts_steps:
                beat = pipeline.count_beats("beat", plan.beat_count)
                first_row = self._count_steps(m, "first_row", plan.beat_count, beat.wraps)
                lanes, (row,) = pipeline.register(input=lanes, row=[first_row + beat.value])
            else:
                row = pipeline.count_beats("row", len(rows)).value
            lanes, (mask,) = pipeline.register(
                unmasked=lanes, mask=pipeline.look_up("masks", rows, [row])
            )
            mask = cast(mask, unsigned(plan.lanes))
            lanes = [Mux(mask[index], lane, 0) for index, lane in enumerate(lanes)]
        if plan.rms:
            (pixels,) = pipeline.register(pixel=lanes)
            pipeline, lanes = self._scale_frames(m, pipeline.finish(pixels), plan.rms)
        (codes,) = pipeline.register(output=[cast(v, get_value_shape(plan.output)) for v in lanes])
        end = pipeline.finish(codes)
        if plan.lanes < plan.out_width:
            widener = WidthConverter(len(end.payload), self.o.payload.shape(), plan.pixel_beats)
            end = connect_chain(m, end, widener=widener)
            # The engines skip zeros faster than the lanes produce them.
            end = add_fifo(m, "output_fifo", end, plan.output_fifo_depth)
        wiring.connect(m, end, wiring.flipped(self.o))
        return m

    def _count_steps(self, m: Module, name: str, stride: int, frame_done: Value) -> Value:
        """`stride` times the mask index of the oldest frame that has had no `frame_done`.

        It is valid three cycles after the record's header, which is before its first pixel is.
        """
        assert self._plan.masks is not None
        last = stride * (len(self._plan.masks) - 1)
        following = Signal(range(last + 1), name=f"next_{name}")
        current = name_signal(m, Mux(self.sequence.starts_sequence, 0, following), name)
        with m.If(self.sequence.valid):
            m.d.sync += following.eq(Mux(current == last, 0, current + stride))
        m.submodules[f"{name}_fifo"] = fifo = create_fifo(len(current), MAX_STEPS_IN_FLIGHT)
        m.d.comb += [
            fifo.w_en.eq(self.sequence.valid),
            fifo.w_data.eq(current),
            fifo.r_en.eq(frame_done),
        ]
        return fifo.r_data

    def _scale_frames(
        self, m: Module, source: stream.Interface, rms: RmsArithmetic
    ) -> tuple[StallingPipeline, Values]:
        plan = self._plan
        direct, delayed = fork_with_fifo(m, "frame", source, plan.frame_fifo_depth)
        pipeline = StallingPipeline(m, "energy", direct)
        squares = pipeline.look_up("square", _SQUARES, get_lanes(direct, _PIXEL))
        (squares,) = pipeline.register(square=squares)
        shape = Shape.cast(range(plan.max_energy + 1))
        energy = pipeline.reduce_record("sum", add_values, squares, plan.beat_count, shape)
        solver = GainSolver(shape, rms)
        gains = connect_chain(m, pipeline.finish([energy]), gain_solver=solver)
        m.d.comb += solver.frame.eq(
            self._count_steps(m, "frame_index", 1, is_transfer(solver.i))
            if plan.counts_steps
            else Counter(m, "frame_index", len(rms.energy_limits), is_transfer(solver.i)).value
        )
        pipeline, gain = broadcast_over_record(
            m, "scale", delayed, gains, plan.beat_count, gains.payload.shape()
        )
        pixels, (gain,) = pipeline.register(pixel=get_lanes(delayed, _PIXEL), gain=[gain])
        (products,) = pipeline.register(product=[pixel * gain + rms.bias for pixel in pixels])
        return pipeline, [clip_value(p.shift_right(rms.shift), rms.max_code) for p in products]


class FrameRepeater(StreamBlock):
    """Outputs each frame of `beat_count` beats `repeats` times. Latency 0.

    The first copy passes straight through; the others recirculate through a FIFO.
    """

    def __init__(self, bits: int, beat_count: int, repeats: int) -> None:
        super().__init__(bits, bits)
        self._bits, self._beat_count, self._repeats = bits, beat_count, repeats

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # With room for more than a frame, the FIFO is always ready.
        m.submodules.frame = fifo = Fifo(self._bits, self._beat_count + 2)
        beat = Counter(m, "beat", self._beat_count, is_transfer(self.o))
        copy = Counter(m, "copy", self._repeats, beat.wraps)
        is_replaying = Signal()
        with m.If(beat.wraps):
            m.d.sync += is_replaying.eq(~copy.last)
        m.d.comb += [
            self.o.payload.eq(Mux(is_replaying, fifo.o.payload, self.i.payload)),
            self.o.valid.eq(Mux(is_replaying, fifo.o.valid, self.i.valid)),
            self.i.ready.eq(self.o.ready & ~is_replaying),
            fifo.o.ready.eq(self.o.ready & is_replaying),
            fifo.i.payload.eq(self.o.payload),
            fifo.i.valid.eq(is_transfer(self.o) & ~copy.last),
        ]
        return m


class GainSolver(StreamBlock):
    """For each frame's energy, the largest gain with gain^2 * energy <= the limit of `frame`.

    It is a restoring square root whose unit is the energy, so it needs no multiplier. It finds one
    bit per cycle, and takes the next energy two cycles after the last.
    """

    def __init__(self, energy_shape: Shape, rms: RmsArithmetic) -> None:
        self._rms, self._gain_bits = rms, max(1, rms.max_gain.bit_length())
        super().__init__(energy_shape, self._gain_bits)
        self.frame = Signal(range(len(rms.energy_limits)))

    def elaborate(self, platform: object) -> Module:
        m, rms, gain_bits = Module(), self._rms, self._gain_bits
        energy_bits = len(self.i.payload)
        limits: list[Value] = [Const(limit) for limit in rms.energy_limits]
        # For the trial bit b: limit − gain² · energy, gain · energy · 2^(b + 1), and energy · 4^b.
        remainder = Signal(range(max(rms.energy_limits) + 2), reset_less=True)
        cross_term = Signal(energy_bits + 2 * gain_bits, reset_less=True)
        square_term = Signal(energy_bits + 2 * gain_bits - 2, reset_less=True)
        root = Signal(gain_bits, reset_less=True)
        is_busy = Signal()
        bit = Counter(m, "trial_bit", gain_bits, is_busy)
        difference = Signal(max(len(remainder), len(cross_term)) + 2)
        # A carry-save stage leaves one carry chain for remainder − cross_term − square_term.
        first, second, third = (
            cast(v, difference.shape()) for v in (remainder, cross_term, square_term)
        )
        borrows = name_signal(m, ~first & (second | third) | second & third, "borrows")
        partial_difference = name_signal(m, first ^ second ^ third, "partial_difference")
        m.d.comb += [
            difference.eq(partial_difference - borrows.shift_left(1)),
            self.i.ready.eq(~is_busy & ~self.o.valid),
            self.o.payload.eq(clip_value(root, rms.max_gain)),
        ]
        with m.If(is_transfer(self.i)):
            m.d.sync += [
                is_busy.eq(1),
                remainder.eq(select(limits, self.frame)),
                cross_term.eq(0),
                square_term.eq(self.i.payload.shift_left(2 * gain_bits - 2)),
            ]
        with m.If(is_busy):
            fits, halved = ~difference[-1], cross_term.shift_right(1)
            m.d.sync += [
                root.eq(root.shift_left(1) | fits),
                cross_term.eq(Mux(fits, halved + square_term, halved)),
                square_term.eq(square_term.shift_right(2)),
            ]
            with m.If(fits):
                m.d.sync += remainder.eq(difference)
        with m.If(bit.wraps):
            m.d.sync += [is_busy.eq(0), self.o.valid.eq(1)]
        with m.If(is_transfer(self.o)):
            m.d.sync += self.o.valid.eq(0)
        return m

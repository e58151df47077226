"""A delay of some steps."""

from amaranth import Const, Mux, Signal, Value

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.pipeline import Values
from hwgen.hardware.planner.engines.delay import DelayEngine


class DelayComponent(EngineComponent[DelayEngine]):
    """Outputs frames of zeros for the length of the delay, and then the frames of `i0`.

    The frames that a sample or a sequence leaves behind are discarded.
    """

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        control = self._control_sequence if self.engine.is_streaming else self._control_sample
        is_zero = control(context, issue_enable)
        values = [Mux(is_zero, Const(0, value.shape()), value) for value in self.i0.payload]
        return context.delay_for_tables(values)

    def _control_sample(self, context: EngineContext, issue_enable: Value) -> Value:
        """The phases of a sample are zeros, the delayed frames, and the discarded frames."""
        m, engine, source = context.m, self.engine, self.i0
        is_zero = Signal(init=1)
        is_discarding = Signal()
        advance = Signal()
        frame_done = Counter(m, "beat", engine.out_beats, advance).wraps
        phase = Counter(m, "phase", engine.frames + engine.delay_frames, frame_done)
        with m.If(frame_done):
            m.d.sync += [
                is_zero.eq(phase.last | is_zero & (phase.value != engine.delay_frames - 1)),
                is_discarding.eq(
                    ~phase.last & (is_discarding | (phase.value == engine.frames - 1))
                ),
            ]
        # Outside a loop the zeros wait for their sample, so that no result can precede it.
        is_available = source.valid if engine.has_earlier_source else is_zero | source.valid
        m.d.comb += [
            source.ready.eq(~is_zero & (issue_enable | is_discarding)),
            advance.eq(is_available & (issue_enable | is_discarding)),
            context.pipeline.valid.eq(advance & ~is_discarding),
        ]
        return is_zero

    def _control_sequence(self, context: EngineContext, issue_enable: Value) -> Value:
        """After a reset the FIFO fills once. From then on, each step replaces one frame in it."""
        m, engine, source = context.m, self.engine, self.i0
        flags, is_issued = context.sequence_flags.add_reader("delay_flags"), context.pipeline.valid
        unfilled_frames, zero_frames = (
            Signal(range(engine.delay_frames + 1), init=engine.delay_frames, name=name)
            for name in ("unfilled_frames", "zero_frames")
        )
        is_filling = unfilled_frames != 0
        frame_done = Counter(m, "beat", engine.out_beats, is_issued).wraps
        m.d.comb += [
            source.ready.eq(issue_enable & flags.valid & ~is_filling),
            is_issued.eq(issue_enable & flags.valid & (is_filling | source.valid)),
            flags.ready.eq(frame_done),
        ]
        with m.If(frame_done):
            remaining = zero_frames - (zero_frames != 0)
            m.d.sync += [
                unfilled_frames.eq(unfilled_frames - is_filling),
                zero_frames.eq(Mux(flags.payload, engine.delay_frames - 1, remaining)),
            ]
        return flags.payload | (zero_frames != 0)

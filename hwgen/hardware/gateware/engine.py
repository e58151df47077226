"""The base class of the components that implement engines."""

from typing import Generic, TypeVar

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.memory.system import MemorySystem
from hwgen.hardware.gateware.parts.output_fifo import add_output_fifo
from hwgen.hardware.gateware.pipeline import RegisterPipeline, Values
from hwgen.hardware.gateware.sequences import SEQUENCE_FLAG, SequenceFlags
from hwgen.hardware.gateware.stages import build_stage
from hwgen.hardware.gateware.streams import create_beat_layout
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.plan import Plan
from hwgen.network.nodes import Neuron

EngineT = TypeVar("EngineT", bound=Engine)


class EngineComponent(wiring.Component, Generic[EngineT]):
    """Streams `i0` (and `i1`) in and `o` out: by step, by pixel, and by group of channels.

    An engine stalls only before a burst, so its pipeline has no enables. A reset discards every
    step in flight.
    """

    def __init__(
        self, library: Library, memory_system: MemorySystem, plan: Plan, engine: EngineT
    ) -> None:
        self._library, self._memory_system, self._plan = library, memory_system, plan
        self.engine = engine
        ports = {
            f"i{n}": In(stream.Signature(create_beat_layout(source, engine.get_input_width(n))))
            for n, source in enumerate(engine.inputs)
        }
        output_layout = create_beat_layout(engine.output, engine.folding.out_width)
        ports["o"] = Out(stream.Signature(output_layout))
        if engine.needs_sequence_flags:
            ports["sequence"] = In(SEQUENCE_FLAG)
        super().__init__(ports | memory_system.get_engine_ports(engine))

    @property
    def inputs(self) -> list[stream.Interface]:
        return [getattr(self, f"i{operand}") for operand in range(len(self.engine.inputs))]

    @property
    def output_burst_interval(self) -> int:
        """The minimum number of cycles between two bursts of the pipeline that feeds `o`."""
        return self.engine.burst_interval

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        """Compute the head's output from `inputs`, and return one value per output lane.

        The head issues a burst by driving the pipeline's first `valid`, and may do so only while
        `issue_enable` is high. On return, the pipeline's `valid` marks the returned beats.
        """
        raise NotImplementedError

    def elaborate(self, platform: object) -> Module:
        m, engine = Module(), self.engine
        burst_last = Signal()
        issue_enable = Signal()
        pipeline = RegisterPipeline(m, burst_last)
        memories = self._memory_system.create_engine_memories(m, engine, self)
        flags = SequenceFlags(m, self._plan, self.sequence if engine.needs_sequence_flags else None)
        context = EngineContext(m, pipeline, self._plan, engine, self._library, memories, flags)

        values = self.build_head(context, issue_enable)
        for node in engine.nodes:
            if node is not engine.head:
                values = build_stage(node, context, values)
            if node is engine.nodes[-1]:
                values = _clear_padding_lanes(context, values)
            if node is engine.nodes[-1] or isinstance(node, Neuron):
                values = context.add_probe(node, "output", values)
                pipeline.step()

        interval = self.output_burst_interval
        output = add_output_fifo(context, "output_fifo", values, burst_last, issue_enable, interval)
        wiring.connect(m, output, wiring.flipped(self.o))
        memories.connect()
        return m

    def consume_inputs(self, context: EngineContext, issue_enable: Value) -> list[Values]:
        """Issue a burst for each beat that all inputs offer, and return each input's values."""
        m, inputs = context.m, self.inputs
        m.d.comb += context.pipeline.valid.eq(Cat(issue_enable, *(i.valid for i in inputs)).all())
        for port in inputs:
            others = (other.valid for other in inputs if other is not port)
            m.d.comb += port.ready.eq(Cat(issue_enable, *others).all())
        return [list(port.payload) for port in inputs]


def _clear_padding_lanes(context: EngineContext, values: Values) -> Values:
    """Zero the lanes past the last channel, which the next layer would count as inputs."""
    engine = context.engine
    pixel_lanes = len(values) // engine.out_pixels
    used_lanes = engine.output.shape[0] % pixel_lanes
    if not used_lanes:
        return values
    is_last_group = Counter(context.m, "output_group", engine.groups, context.pipeline.valid).last
    return [
        value if lane % pixel_lanes < used_lanes else Mux(is_last_group, Const(0), value)
        for lane, value in enumerate(values)
    ]

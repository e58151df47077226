"""The start-of-sequence flags of a streaming core, from each record's header to the engines."""

from collections.abc import Sequence

from amaranth import Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.streams import create_fifo
from hwgen.hardware.planner.plan import Plan
from hwgen.network.nodes import Delay

MAX_STEPS_IN_FLIGHT = 32

# One flag per step. It needs no `ready`, because the gate admits only as many as the FIFOs hold.
SEQUENCE_FLAG = wiring.Signature({"valid": Out(1), "starts_sequence": Out(1)})


class SequenceGate(wiring.Component):
    """Removes the header from each record on `i`, and outputs its lowest bit on `flag`.

    The other words pass with no latency, and `flag` follows the header by one cycle. A record waits
    while MAX_STEPS_IN_FLIGHT earlier ones have had no `result_sent`.
    """

    def __init__(self, plan: Plan) -> None:
        self._wire, words = plan.wire, stream.Signature(plan.wire.bus_bits)
        super().__init__(
            {"i": In(words), "o": Out(words), "flag": Out(SEQUENCE_FLAG), "result_sent": In(1)}
        )

    def elaborate(self, platform: object) -> Module:
        m, wire = Module(), self._wire
        header_words, record_words = (
            byte_count * 8 // wire.bus_bits for byte_count in (wire.header_bytes, wire.sample_bytes)
        )
        in_header = Signal(init=1)
        is_first_word = Signal(init=1)
        steps_in_flight = Signal(range(MAX_STEPS_IN_FLIGHT + 1))
        is_blocked = is_first_word & (steps_in_flight == MAX_STEPS_IN_FLIGHT)
        is_accepted = self.i.valid & self.i.ready
        word = Counter(m, "word", record_words, is_accepted)
        with m.If(is_accepted):
            m.d.sync += [
                is_first_word.eq(word.last),
                in_header.eq(word.last | in_header & (word.value != header_words - 1)),
            ]
        m.d.comb += [
            self.o.payload.eq(self.i.payload),
            self.o.valid.eq(self.i.valid & ~in_header),
            self.i.ready.eq(in_header & ~is_blocked | ~in_header & self.o.ready),
        ]
        m.d.sync += [
            self.flag.valid.eq(is_accepted & is_first_word),
            self.flag.starts_sequence.eq(self.i.payload[0]),
            steps_in_flight.eq(steps_in_flight + self.flag.valid - self.result_sent),
        ]
        return m

    def connect_engines(self, m: Module, components: Sequence[wiring.Component]) -> None:
        for component in components:
            if "sequence" in component.signature.members:
                wiring.connect(m, self.flag, component.sequence)


class SequenceFlags:
    """An engine's copies of the flags. Each stage that has state reads them at its own step."""

    def __init__(self, m: Module, plan: Plan, port: wiring.PureInterface | None) -> None:
        self._m, self._port = m, port
        # An engine that feeds a delay can trail the results by the length of every delay.
        delays = (node.steps for node in plan.design.network.nodes if isinstance(node, Delay))
        self._depth = MAX_STEPS_IN_FLIGHT + sum(delays) + len(plan.engines)

    def add_reader(self, name: str) -> stream.Interface:
        """A stream with one flag per step, which is valid three cycles after the step's header."""
        assert self._port is not None
        self._m.submodules[name] = queue = create_fifo(1, self._depth)
        self._m.d.comb += [
            queue.w_en.eq(self._port.valid),
            queue.w_data.eq(self._port.starts_sequence),
        ]
        return queue.r_stream

"""The blocks that carry signals and streams between the dies (SLRs) of one device."""

from collections.abc import Callable

from amaranth import Module, Shape, Signal, Value
from amaranth.hdl import ShapeLike
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.parts.output_fifo import add_credit_fifo
from hwgen.hardware.planner.geometry import ceil_power_of_two

# (name, value, source SLR, sink SLR) to the value on the sink's die.
DieTransfer = Callable[[str, Value, int, int], Value]


class CrossingRegister(wiring.Component):
    """A register with no logic, enable or reset, on one side of a boundary between two dies."""

    latency = 1

    def __init__(self, bits: int) -> None:
        super().__init__({"i": In(bits), "o": Out(bits)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # A shift register primitive would put both sides of the crossing on one die.
        stage = Signal.like(self.i, name="stage", reset_less=True, attrs={"shreg_extract": "no"})
        m.d.sync += stage.eq(self.i)
        m.d.comb += self.o.eq(stage)
        return m


class CrossingReceiver(wiring.Component):
    """The FIFO at the far end of a stream that takes `stage_count` cycles in each direction.

    The sender may transfer a beat whenever it sees `not_almost_full`.
    """

    def __init__(self, shape: ShapeLike, stage_count: int) -> None:
        self.stage_count = stage_count
        super().__init__(
            {
                "valid": In(1),
                "payload": In(Shape.cast(shape).width),
                "not_almost_full": Out(1),
                "o": Out(stream.Signature(shape)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m, in_flight = Module(), 2 * self.stage_count
        depth = ceil_power_of_two(2 * in_flight + 8)
        output, has_space = add_credit_fifo(m, "fifo", depth, in_flight, self.valid, self.payload)
        m.d.comb += self.not_almost_full.eq(has_space)
        wiring.connect(m, output, wiring.flipped(self.o))
        return m

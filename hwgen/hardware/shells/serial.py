"""A UART: eight data bits, no parity, one stop bit."""

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

FRAME_BITS = 10


def create_bit_timer(m: Module, running: Value, delay: int, period: int) -> Value:
    """Return a pulse `delay` cycles after `running` rises, and then one every `period` cycles."""
    countdown = Signal(range(-1, period))
    with m.If(~running):
        m.d.sync += countdown.eq(delay - 2)
    with m.Elif(countdown < 0):
        m.d.sync += countdown.eq(period - 2)
    with m.Else():
        m.d.sync += countdown.eq(countdown - 1)
    return countdown[-1] & running


class UartReceiver(wiring.Component):
    """Samples the middle of each bit. The next byte overwrites one that was not accepted."""

    def __init__(self, cycles_per_bit: int) -> None:
        super().__init__({"rx": In(1, init=1), "o": Out(stream.Signature(8))})
        self._cycles_per_bit = cycles_per_bit

    def elaborate(self, platform: object) -> Module:
        m = Module()
        level = Signal()
        running = Signal()
        m.submodules.rx_cdc = FFSynchronizer(self.rx, level, init=1)
        sample_tick = create_bit_timer(m, running, self._cycles_per_bit // 2, self._cycles_per_bit)
        # Filled with ones, so the start bit's 0 in bit 0 marks a complete frame.
        shift_register = Signal(FRAME_BITS - 1)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(~running):
            m.d.sync += [running.eq(~level), shift_register.eq(-1)]
        with m.Elif(sample_tick):
            m.d.sync += shift_register.eq(Cat(shift_register[1:], level))
            with m.If(~shift_register[0]):
                m.d.sync += [
                    running.eq(0),
                    self.o.valid.eq(1),
                    self.o.payload.eq(shift_register[1:]),
                ]
            with m.Elif(shift_register.all() & level):  # a glitch, not a start bit
                m.d.sync += running.eq(0)
        return m


class UartTransmitter(wiring.Component):
    """Idles for one cycle between bytes."""

    def __init__(self, cycles_per_bit: int) -> None:
        super().__init__({"i": In(stream.Signature(8)), "tx": Out(1, init=1)})
        self._cycles_per_bit = cycles_per_bit

    def elaborate(self, platform: object) -> Module:
        m = Module()
        running = Signal()
        bit_end = create_bit_timer(m, running, self._cycles_per_bit, self._cycles_per_bit)
        shift_register = Signal(FRAME_BITS - 1)  # the stop bit is the highest 1
        m.d.comb += self.i.ready.eq(~running)
        with m.If(~running & self.i.valid):
            m.d.sync += [running.eq(1), self.tx.eq(0), shift_register.eq(Cat(self.i.payload, 1))]
        with m.If(bit_end):
            m.d.sync += [running.eq(shift_register.any()), shift_register.eq(shift_register >> 1)]
            m.d.sync += self.tx.eq(shift_register[0] | ~shift_register.any())
        return m

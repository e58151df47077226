"""AXI buses as flat signatures, and register slices and clock crossings for their channels."""

from collections.abc import Callable

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.fifo import AsyncFIFO
from amaranth.lib.wiring import In, Out

CROSSING_DEPTH = 16
# The stream ends of a buffer for one channel, given its name, its width and whether the master
# drives it.
BufferFactory = Callable[[str, int, bool], tuple[stream.Interface, stream.Interface]]


def create_signature(**channels: dict[str, int]) -> wiring.Signature:
    """Return a master's view of `channels`, each a dict of field widths, with valid and ready."""
    members: dict[str, wiring.Member] = {}
    for channel, widths in channels.items():
        forward, backward = (In, Out) if channel in ("b", "r") else (Out, In)
        members |= {channel + field: forward(width) for field, width in widths.items()}
        members |= {f"{channel}valid": forward(1), f"{channel}ready": backward(1)}
    return wiring.Signature(members)


class SkidBuffer(wiring.Component):
    """A register slice: flip-flops drive every output. One beat per cycle, latency 1."""

    def __init__(self, width: int) -> None:
        super().__init__({"i": In(stream.Signature(width)), "o": Out(stream.Signature(width))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        output_data = Signal(len(self.i.payload), reset_less=True)
        skid_data = Signal(len(self.i.payload), reset_less=True)
        skid_empty = Signal(init=1)
        m.d.comb += [self.o.payload.eq(output_data), self.i.ready.eq(skid_empty)]
        with m.If(skid_empty):
            m.d.sync += skid_data.eq(self.i.payload)
        with m.If(~self.o.valid | self.o.ready):
            m.d.sync += [
                self.o.valid.eq(self.i.valid | ~skid_empty),
                output_data.eq(Mux(skid_empty, self.i.payload, skid_data)),
                skid_empty.eq(1),
            ]
        with m.Elif(self.i.valid):
            m.d.sync += skid_empty.eq(0)
        return m


class AxiRegisterSlice(wiring.Component):
    """A `SkidBuffer` on every channel, between the master on `i` and the slave on `o`."""

    def __init__(self, signature: wiring.Signature) -> None:
        super().__init__({"i": In(signature), "o": Out(signature)})

    def elaborate(self, platform: object) -> Module:
        m = Module()

        def add_buffer(name: str, width: int, _: bool) -> tuple[stream.Interface, stream.Interface]:
            m.submodules[name] = buffer = SkidBuffer(width)
            return buffer.i, buffer.o

        _connect_channels(m, self.i, self.o, add_buffer)
        return m


class AxiClockCrossing(wiring.Component):
    """An asynchronous FIFO on every channel, between the master on `i` and the slave on `o`."""

    def __init__(self, signature: wiring.Signature, master_domain: str, slave_domain: str) -> None:
        super().__init__({"i": In(signature), "o": Out(signature)})
        self._domains = master_domain, slave_domain

    def elaborate(self, platform: object) -> Module:
        m = Module()

        def add_buffer(
            name: str, width: int, from_master: bool
        ) -> tuple[stream.Interface, stream.Interface]:
            write_domain, read_domain = self._domains if from_master else self._domains[::-1]
            m.submodules[name] = fifo = AsyncFIFO(
                width=width, depth=CROSSING_DEPTH, w_domain=write_domain, r_domain=read_domain
            )
            return fifo.w_stream, fifo.r_stream

        _connect_channels(m, self.i, self.o, add_buffer)
        return m


def _connect_channels(
    m: Module, master: wiring.PureInterface, slave: wiring.PureInterface, add_buffer: BufferFactory
) -> None:
    names = list(master.signature.members)
    for channel in (name.removesuffix("valid") for name in names if name.endswith("valid")):
        from_master = channel not in ("b", "r")
        source, sink = (master, slave) if from_master else (slave, master)
        valid, ready = f"{channel}valid", f"{channel}ready"
        fields = [name for name in names if name.startswith(channel) and name not in (valid, ready)]
        payload = Cat(getattr(source, field) for field in fields)
        buffer_input, buffer_output = add_buffer(channel, len(payload), from_master)
        m.d.comb += [
            buffer_input.payload.eq(payload),
            buffer_input.valid.eq(getattr(source, valid)),
            getattr(source, ready).eq(buffer_input.ready),
            Cat(getattr(sink, field) for field in fields).eq(buffer_output.payload),
            getattr(sink, valid).eq(buffer_output.valid),
            buffer_output.ready.eq(getattr(sink, ready)),
        ]

"""The AXI4-Lite slave through which a host reaches the registers of the core and the shell."""

from amaranth import Module, Mux, Signal
from amaranth.lib import wiring

from hwgen.hardware.shells import axi
from hwgen.hardware.shells.link import CoreLink


def create_register_signature(address_bits: int) -> wiring.Signature:
    """Return AXI4-Lite without the response codes, which are always OKAY."""
    address = {"addr": address_bits}
    return axi.create_signature(
        aw=address, w={"data": 32, "strb": 4}, b={}, ar=address, r={"data": 32}
    )


def connect_registers(m: Module, bus: wiring.PureInterface, link: CoreLink) -> None:
    """Respond at every address, independently of the streams. Each output is a register.

    Unmapped offsets read 0. Writes to them, and writes of less than a word, have no effect.
    """
    access = link.access.payload
    offset_bits = len(access.offset)
    unmapped_offset = (1 << offset_bits) - 4
    address = Signal.like(bus.awaddr, name="register_address")
    is_full_word = Signal()
    m.d.sync += [bus.awready.eq(0), bus.wready.eq(0), bus.arready.eq(0)]
    with m.FSM(name="registers"):
        with m.State("idle"):
            m.d.sync += [
                access.write.eq(bus.awvalid),
                access.value.eq(bus.wdata),
                address.eq(Mux(bus.awvalid, bus.awaddr, bus.araddr)),
                is_full_word.eq(~bus.awvalid | bus.wstrb.all()),
            ]
            with m.If(bus.awvalid & bus.wvalid):
                m.d.sync += [bus.awready.eq(1), bus.wready.eq(1)]
                m.next = "decode"
            # As on PCIe, a read does not overtake a write.
            with m.Elif(bus.arvalid & ~bus.awvalid):
                m.d.sync += bus.arready.eq(1)
                m.next = "decode"
        with m.State("decode"):
            is_mapped = is_full_word & (address[offset_bits:] == 0)
            m.d.sync += access.offset.eq(Mux(is_mapped, address, unmapped_offset))
            m.next = "access"
        with m.State("access"):
            m.d.comb += link.access.valid.eq(1)
            with m.If(link.access.ready):
                m.d.sync += [
                    bus.bvalid.eq(access.write),
                    bus.rvalid.eq(~access.write),
                    bus.rdata.eq(link.read_value),
                ]
                m.next = "respond"
        with m.State("respond"), m.If(Mux(access.write, bus.bready, bus.rready)):
            m.d.sync += [bus.bvalid.eq(0), bus.rvalid.eq(0)]
            m.next = "idle"

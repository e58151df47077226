"""The shells between a DMA engine and the core: AMD's XDMA and AXI DMA, and F2's XDMA Shell."""

from amaranth import Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.boards.board import F2Board, VivadoBoard, ZynqBoard
from hwgen.hardware.gateware.streams import connect_chain
from hwgen.hardware.shells import axi, f2
from hwgen.hardware.shells.external_memory import ExternalMemoryPort
from hwgen.hardware.shells.link import CoreLink
from hwgen.hardware.shells.register_bridge import connect_registers, create_register_signature
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.shells import LINE_BYTES, ShellKind, ShellRegister

# 16 KiB. The XDMA driver probes every BAR of 32 KiB or more for its own registers.
BAR_BITS = 14
PACKET_LINES_BITS = 25  # one read transfers at most 2 GiB


class _DmaShell(wiring.Component):
    """While PACKET_LINES is 0, as it is after a reset, samples are discarded.

    The DMA engine may still buffer beats of a transfer that timed out.
    """

    def __init__(
        self, manifest: Manifest, board: VivadoBoard, members: dict[str, wiring.Member]
    ) -> None:
        self._manifest, self._board = manifest, board
        self._memory_port = ExternalMemoryPort(manifest, board)
        super().__init__({"core_clk": In(1), **members, **self._memory_port.members})
        self._packet_lines = Signal(PACKET_LINES_BITS, name="packet_lines")
        self._disabled = Signal(init=1, name="dma_disabled")

    def _add_link(
        self, m: Module, registers: wiring.PureInterface, samples: stream.Interface
    ) -> CoreLink:
        bits = self._board.link_bits
        kind = ShellKind.ZYNQ if isinstance(self._board, ZynqBoard) else ShellKind.XDMA
        shell_registers = self._memory_port.registers | {
            ShellRegister.KIND: kind.value,
            ShellRegister.PACKET_LINES: self._packet_lines,
        }
        m.submodules.link = link = CoreLink(
            self._manifest, bits, shell_registers, has_core_clock=self._board.has_core_clock
        )
        m.d.comb += link.core_clk.eq(self.core_clk)
        m.d.sync += self._disabled.eq(self._packet_lines == 0)
        connect_registers(m, registers, link)
        h2c_slice = ResetInserter(self._disabled)(axi.SkidBuffer(bits))
        self._memory_port.connect(m, self, link, connect_chain(m, samples, h2c_slice=h2c_slice))
        return link


class StreamDmaShell(_DmaShell):
    """`c2h_last` ends each packet of PACKET_LINES lines.

    `h2c` has no tlast, since the XDMA driver also asserts it where its descriptor ring wraps.
    """

    def __init__(self, manifest: Manifest, board: VivadoBoard) -> None:
        members = {
            "registers": In(create_register_signature(BAR_BITS)),
            "h2c": In(stream.Signature(board.link_bits)),
            "c2h": Out(stream.Signature(board.link_bits)),
            "c2h_last": Out(1),
        }
        super().__init__(manifest, board, members)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bits = self._board.link_bits
        results = self._add_link(m, self.registers, wiring.flipped(self.h2c)).results
        packet_beats = self._packet_lines * (LINE_BYTES * 8 // bits)
        beat_number = Signal(len(packet_beats), init=1)
        is_last = beat_number == packet_beats
        with m.If(self._disabled):
            m.d.sync += beat_number.eq(1)
        with m.Elif(results.valid & results.ready):
            m.d.sync += beat_number.eq(Mux(is_last, 1, beat_number + 1))
        m.submodules.c2h_slice = c2h_slice = ResetInserter(self._disabled)(axi.SkidBuffer(bits + 1))
        m.d.comb += [
            c2h_slice.i.payload.eq(Cat(results.payload, is_last)),
            c2h_slice.i.valid.eq(results.valid),
            results.ready.eq(c2h_slice.i.ready),
            Cat(self.c2h.payload, self.c2h_last).eq(c2h_slice.o.payload),
            self.c2h.valid.eq(c2h_slice.o.valid),
            c2h_slice.o.ready.eq(self.c2h.ready),
        ]
        return m


class F2DmaShell(_DmaShell):
    """Turns the DMA engine's writes on PCIS into samples, and serves its reads from the results.

    A DMA burst waits for the core, which AWS's shell allows for 5 s. A host access has only 8 µs,
    so it reads zeros and its writes are discarded; so are DMA bursts while PACKET_LINES is 0. A
    write burst that neither starts at address 0 nor continues the previous one is discarded too,
    so reordered data causes a timeout and not a wrong result.
    """

    def __init__(self, manifest: Manifest, board: F2Board) -> None:
        members = {
            "ocl": In(create_register_signature(f2.BAR0_BITS)),
            "pcis": In(f2.create_pcis_signature(has_read_data=True)),
        }
        super().__init__(manifest, board, members)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        samples = stream.Signature(f2.LINE_BITS).create(path=("samples",))
        results = self._add_link(m, self.ocl, samples).results
        pcis = wiring.flipped(self.pcis)
        bus = connect_chain(m, pcis, pcis_slice=axi.AxiRegisterSlice(pcis.signature))

        next_line = Signal(f2.BAR4_BITS - f2.LINE_SHIFT)
        writes_samples = Signal()
        with f2.accept_write_bursts(m, bus) as is_address_phase:
            m.d.comb += [
                samples.payload.eq(bus.wdata),
                samples.valid.eq(bus.wvalid & writes_samples),
                bus.wready.eq(samples.ready | ~writes_samples),
            ]
        line = bus.awaddr[f2.LINE_SHIFT :]
        with m.If(is_address_phase & bus.awvalid):
            is_sequential = (line == 0) | (line == next_line)
            m.d.sync += writes_samples.eq((bus.awid != f2.HOST_ID) & is_sequential)
            with m.If((bus.awid != f2.HOST_ID) & is_sequential):
                m.d.sync += next_line.eq(line)
        with m.If(samples.valid & samples.ready):
            m.d.sync += next_line.eq(next_line + 1)

        reads_results = (bus.rid != f2.HOST_ID) & ~self._disabled
        is_reading = f2.accept_read_bursts(m, bus, has_data=results.valid | ~reads_results)
        m.d.comb += [
            bus.rdata.eq(Mux(reads_results, results.payload, 0)),
            results.ready.eq(is_reading & reads_results & bus.rready),
        ]
        return m

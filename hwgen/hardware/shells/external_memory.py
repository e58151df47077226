"""The port from a shell to the DDR memory that holds a core's external weights."""

from amaranth import Cat, ClockDomain, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from hwgen.hardware.boards.board import VivadoBoard, XdmaBoard, ZynqBoard
from hwgen.hardware.gateware.streams import connect_chain
from hwgen.hardware.shells import axi
from hwgen.hardware.shells.link import (
    CORE_ADDRESS_BITS,
    CoreLink,
    ShellRegisters,
    get_external_bits,
    get_read_channels,
)
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.shells import LINE_BYTES, MEMORY_PAGE_BYTES, ShellRegister

ZYNQ_ADDRESS_BITS = 36  # the processor's upper DDR starts at 32 GiB


def _get_write_channels(data_bits: int) -> dict[str, dict[str, int]]:
    return {"aw": {"addr": CORE_ADDRESS_BITS}, "w": {"data": data_bits}, "b": {"resp": 2}}


class MemoryUploader(wiring.Component):
    """Passes `i` to `o`. While `enable` is set, it writes `i` to memory from address 0 instead.

    Each beat is one AXI write, at one write per two cycles. `line_count` counts the lines that
    were acknowledged with OKAY. `flush` restarts at address 0, and lets a started write finish.
    """

    def __init__(self, data_bits: int) -> None:
        super().__init__(
            {
                "i": In(stream.Signature(data_bits)),
                "o": Out(stream.Signature(data_bits)),
                "bus": Out(axi.create_signature(**_get_write_channels(data_bits))),
                "enable": In(1),
                "memory_ready": In(1),
                "flush": In(1),
                "line_count": Out(32),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus, beat_bytes = self.bus, len(self.i.payload) // 8
        beat_index = Signal(CORE_ADDRESS_BITS - exact_log2(beat_bytes))
        acknowledged_beats = Signal.like(beat_index, name="acknowledged_beats")
        write_data = Signal(len(bus.wdata), reset_less=True)
        is_idle = ~bus.awvalid & ~bus.wvalid
        m.d.comb += [
            self.o.payload.eq(self.i.payload),
            bus.wdata.eq(write_data),
            bus.bready.eq(1),
            self.line_count.eq(acknowledged_beats >> exact_log2(LINE_BYTES // beat_bytes)),
        ]
        with m.If(bus.awready):
            m.d.sync += bus.awvalid.eq(0)
        with m.If(bus.wready):
            m.d.sync += bus.wvalid.eq(0)
        with m.If(is_idle):
            m.d.sync += [write_data.eq(self.i.payload), bus.awaddr.eq(beat_index * beat_bytes)]
        with m.If(~self.enable):
            m.d.comb += [self.o.valid.eq(self.i.valid), self.i.ready.eq(self.o.ready)]
        with m.Elif(is_idle & self.memory_ready):
            m.d.comb += self.i.ready.eq(1)
            with m.If(self.i.valid):
                m.d.sync += [bus.awvalid.eq(1), bus.wvalid.eq(1), beat_index.eq(beat_index + 1)]
        with m.If(bus.bvalid & (bus.bresp == 0)):
            m.d.sync += acknowledged_beats.eq(acknowledged_beats + 1)
        with m.If(self.flush):
            m.d.sync += [beat_index.eq(0), acknowledged_beats.eq(0)]
        return m


class ExternalMemoryPort:
    """The ports, registers and logic that external weights add to a shell; none without them.

    On Zynq the processor writes the weights itself, and the shell adds their base address. On
    other boards the shell writes them. MIG, on an XDMA board, has a clock of its own.
    """

    def __init__(self, manifest: Manifest, board: VivadoBoard) -> None:
        self.members: dict[str, wiring.Member] = {}
        self.registers: ShellRegisters = {}
        self._board, self._data_bits = board, get_external_bits(manifest)
        if not self._data_bits:
            return
        if isinstance(board, ZynqBoard):
            channels = get_read_channels(ZYNQ_ADDRESS_BITS, self._data_bits)
            page_bits = ZYNQ_ADDRESS_BITS - exact_log2(MEMORY_PAGE_BYTES)
            self._base_page = Signal(page_bits, reset_less=True, name="memory_base_page")
            self.registers[ShellRegister.MEMORY_BASE_PAGE] = self._base_page
        else:
            channels = get_read_channels(CORE_ADDRESS_BITS, self._data_bits)
            channels |= _get_write_channels(self._data_bits)
            self._uploader, self._upload = MemoryUploader(self._data_bits), Signal(name="upload")
            self.registers[ShellRegister.UPLOAD] = self._upload
            self.registers[ShellRegister.UPLOADED_LINES] = self._uploader.line_count[:]  # read-only
            self.members["memory_ready"] = In(1)
        if isinstance(board, XdmaBoard):
            self.members |= {"memory_clk": In(1), "memory_rst": In(1)}
        self.members["memory"] = Out(axi.create_signature(**channels))

    def connect(
        self, m: Module, shell: wiring.Component, link: CoreLink, samples: stream.Interface
    ) -> None:
        """Connect `samples` to `link`, and `link` to the memory port of `shell`."""
        if self._data_bits:
            signature = shell.memory.signature
            bus = signature.create(path=("memory_bus",))
            _connect_members(m, link.weights, bus)
            if isinstance(self._board, ZynqBoard):
                shift = exact_log2(MEMORY_PAGE_BYTES)
                address = link.weights.araddr
                m.d.comb += bus.araddr.eq(Cat(address[:shift], address[shift:] + self._base_page))
            else:
                samples = connect_chain(m, samples, uploader=self._uploader)
                _connect_members(m, self._uploader.bus, bus)
                m.submodules.memory_ready_cdc = FFSynchronizer(
                    shell.memory_ready, self._uploader.memory_ready
                )
                m.d.comb += [
                    self._uploader.enable.eq(self._upload),
                    self._uploader.flush.eq(link.flushing),
                ]
            bus = connect_chain(m, bus, **self._create_boundary(m, shell))
            wiring.connect(m, bus, wiring.flipped(shell.memory))
        wiring.connect(m, samples, link.samples)

    def _create_boundary(self, m: Module, shell: wiring.Component) -> dict[str, wiring.Component]:
        signature = shell.memory.signature
        if isinstance(self._board, XdmaBoard):
            m.domains.memory = domain = ClockDomain(local=True)
            m.d.comb += [domain.clk.eq(shell.memory_clk), domain.rst.eq(shell.memory_rst)]
            return {"memory_crossing": axi.AxiClockCrossing(signature, "sync", "memory")}
        # The pblocks put the second slice on the die of the memory controller.
        names = ["memory_slice", "controller_slice"] if self._board.slrs else ["memory_slice"]
        return {name: axi.AxiRegisterSlice(signature) for name in names}


def _connect_members(m: Module, master: wiring.PureInterface, bus: wiring.PureInterface) -> None:
    """Drive the channels of `bus` that `master` has."""
    for name, member in master.signature.members.items():
        source, sink = (master, bus) if member.flow == Out else (bus, master)
        m.d.comb += getattr(sink, name).eq(getattr(source, name))

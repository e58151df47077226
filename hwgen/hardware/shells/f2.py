"""The shell between AWS's Small Shell and the core."""

from collections.abc import Iterator
from contextlib import contextmanager

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.boards.board import F2Board
from hwgen.hardware.gateware.streams import connect_chain
from hwgen.hardware.shells import axi
from hwgen.hardware.shells.external_memory import ExternalMemoryPort
from hwgen.hardware.shells.link import CoreLink
from hwgen.hardware.shells.register_bridge import connect_registers, create_register_signature
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.shells import (
    LINE_BYTES,
    RESULT_RING_LINES,
    SAMPLE_RING_LINES,
    Doorbell,
    ReportWord,
    ShellKind,
    ShellRegister,
)

LINE_BITS = 8 * LINE_BYTES
LINE_SHIFT = LINE_BYTES.bit_length() - 1
BAR0_BITS = 26
BAR4_BITS = 37
HOST_ID = 0x20  # the AXI ID of the host's own accesses on PCIS; DMA channels use 0 to 3
REPORT_INTERVAL_CYCLES = 64

# These signatures hold the AXI4 signals that the shells use. The wrapper ties off the others.
PCIM = axi.create_signature(aw={"addr": 64}, w={"data": LINE_BITS}, b={"resp": 2})


def create_pcis_signature(*, has_read_data: bool) -> wiring.Signature:
    return axi.create_signature(
        aw={"id": 16, "addr": BAR4_BITS},
        w={"data": LINE_BITS, "strb": LINE_BYTES, "last": 1},
        b={"id": 16},
        ar={"id": 16, "len": 8},
        r={"id": 16, "last": 1} | ({"data": LINE_BITS} if has_read_data else {}),
    )


@contextmanager
def accept_write_bursts(m: Module, bus: wiring.PureInterface) -> Iterator[Value]:
    """Serve one burst at a time, and yield a value that is 1 in the address phase.

    The statements of the `with` block apply in the data phase, and must drive `wready`.
    """
    with m.FSM(name="writes"):
        with m.State("address"):
            m.d.comb += bus.awready.eq(1)
            m.d.sync += bus.bid.eq(bus.awid)
            with m.If(bus.awvalid):
                m.next = "data"
        with m.State("data"):
            yield bus.awready
            with m.If(bus.wvalid & bus.wready & bus.wlast):
                m.next = "response"
        with m.State("response"):
            m.d.comb += bus.bvalid.eq(1)
            with m.If(bus.bready):
                m.next = "address"


def accept_read_bursts(m: Module, bus: wiring.PureInterface, has_data: Value | int) -> Signal:
    """Serve one burst at a time, and return a signal that is 1 in the data phase."""
    is_reading = Signal()
    remaining_beats = Signal.like(bus.arlen, name="remaining_beats")
    m.d.comb += [
        bus.arready.eq(~is_reading),
        bus.rvalid.eq(is_reading & has_data),
        bus.rlast.eq(remaining_beats == 0),
    ]
    with m.If(~is_reading):
        m.d.sync += [
            is_reading.eq(bus.arvalid),
            bus.rid.eq(bus.arid),
            remaining_beats.eq(bus.arlen),
        ]
    with m.Elif(bus.rvalid & bus.rready):
        m.d.sync += [is_reading.eq(~bus.rlast), remaining_beats.eq(remaining_beats - 1)]
    return is_reading


class SampleRing(wiring.Component):
    """A ring buffer that the host writes over PCIS in any order and size, and its doorbells.

    Lines up to the doorbell SAMPLES_WRITTEN leave on `o`. The bus never waits for them: a burst
    takes two cycles more than its beats. Reads return zeros. `flush` clears the counters, and
    lets a started transaction finish.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "pcis": In(create_pcis_signature(has_read_data=False)),
                "flush": In(1),
                "o": Out(stream.Signature(LINE_BITS)),
                "samples_read": Out(32),
                "results_read": Out(32),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.ring = ring = memory.Memory(shape=LINE_BITS, depth=SAMPLE_RING_LINES, init=[])
        samples_written = Signal(32)
        doorbells = {
            Doorbell.SAMPLES_WRITTEN: samples_written,
            Doorbell.RESULTS_READ: self.results_read,
        }
        self._store_writes(m, ring.write_port(granularity=8), doorbells)
        accept_read_bursts(m, self.pcis, has_data=1)

        port, read_count = ring.read_port(), self.samples_read
        output_free = ~self.o.valid | self.o.ready
        # The counters differ by at most the ring's size.
        not_empty = (read_count ^ samples_written)[: len(port.addr) + 1].any()
        m.d.comb += [
            port.addr.eq(read_count),
            port.en.eq(output_free),
            self.o.payload.eq(port.data),
        ]
        with m.If(output_free):
            m.d.sync += self.o.valid.eq(not_empty)
            with m.If(not_empty):
                m.d.sync += read_count.eq(read_count + 1)
        with m.If(self.flush):
            m.d.sync += [signal.eq(0) for signal in (self.o.valid, read_count, *doorbells.values())]
        return m

    def _store_writes(
        self, m: Module, port: memory.WritePort, doorbells: dict[Doorbell, Signal]
    ) -> None:
        bus = self.pcis
        line = Signal.like(port.addr, name="line")
        region = Signal(BAR4_BITS - LINE_SHIFT - len(line))
        with accept_write_bursts(m, bus) as is_address_phase:
            m.d.comb += bus.wready.eq(1)
            with m.If(bus.wvalid):
                m.d.sync += line.eq(line + 1)  # a burst stays inside 4 KiB
        with m.If(is_address_phase):
            m.d.sync += Cat(line, region).eq(bus.awaddr[LINE_SHIFT:])

        is_beat = bus.wvalid & bus.wready
        write_data = Signal(LINE_BITS, reset_less=True)
        m.d.comb += port.data.eq(write_data)
        m.d.sync += [
            write_data.eq(bus.wdata),
            port.addr.eq(line),
            port.en.eq(Mux(is_beat & (region == 0), bus.wstrb, 0)),
        ]
        for word, doorbell in doorbells.items():
            write_enable = Signal(name=f"{word.name.lower()}_enable")
            is_full_word = bus.wstrb.word_select(word.value, 4).all()
            m.d.sync += write_enable.eq(is_beat & (region == 1) & (line == 0) & is_full_word)
            with m.If(write_enable):
                m.d.sync += doorbell.eq(write_data.word_select(word.value, 32))


class ResultWriter(wiring.Component):
    """Writes results to the ring in the host's page, and after them a report of the counters.

    Each write is one line, issued together with its data, so it cannot exceed PCIM's 8 µs timeout.
    It writes one line per two cycles. It starts no write while `session` is 0, or between a failed
    write and the next `flush`: a report must not count results that were lost.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "pcim": Out(PCIM),
                "flush": In(1),
                "i": In(stream.Signature(LINE_BITS)),
                "page": In(64),
                "session": In(32),
                "samples_read": In(32),
                "results_read": In(32),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus = self.pcim
        results_written = Signal(32)
        fields = {
            ReportWord.SAMPLES_READ: self.samples_read,
            ReportWord.RESULTS_WRITTEN: results_written,
            ReportWord.SESSION: self.session,
        }
        report = Cat(fields[word] for word in ReportWord)
        last_report = Signal(len(report))
        timer = Signal(range(REPORT_INTERVAL_CYCLES))
        write_failed = Signal()
        # A write takes two cycles, so each of these may be one cycle old.
        enabled = Signal()
        not_full = Signal()
        report_due = Signal()
        ring_bits = (RESULT_RING_LINES - 1).bit_length()
        m.d.sync += [
            timer.eq(timer + 1),
            write_failed.eq(enabled & bus.bvalid & bus.bresp.any() | write_failed & ~self.flush),
            enabled.eq(self.session.any() & ~write_failed & ~self.flush),
            not_full.eq(
                (results_written ^ self.results_read)[: ring_bits + 1] != RESULT_RING_LINES
            ),
        ]
        with m.If((timer == 0) & (report != last_report)):
            m.d.sync += report_due.eq(1)

        with m.If(bus.awready):
            m.d.sync += bus.awvalid.eq(0)
        with m.If(bus.wready):
            m.d.sync += bus.wvalid.eq(0)
        is_idle = ~bus.awvalid & ~bus.wvalid
        is_result = self.i.valid & self.i.ready
        write_data = Signal(LINE_BITS, reset_less=True)
        line = Signal(ring_bits + 1)
        page = Signal(64 - LINE_SHIFT - len(line))
        m.d.comb += [
            bus.wdata.eq(write_data),
            bus.awaddr[LINE_SHIFT:].eq(Cat(line, page)),
            bus.bready.eq(1),
            self.i.ready.eq(is_idle & enabled & not_full & ~report_due),
        ]
        with m.If(is_idle):
            m.d.sync += [
                write_data.eq(self.i.payload),
                line.eq(results_written[:ring_bits]),
                page.eq(self.page[-len(page) :]),
            ]
            with m.If(report_due):
                m.d.sync += [write_data[: len(report)].eq(report), line.eq(RESULT_RING_LINES)]
                m.d.sync += [last_report.eq(report), report_due.eq(0)]
            with m.If((report_due | is_result) & enabled):
                m.d.sync += [bus.awvalid.eq(1), bus.wvalid.eq(1)]
        with m.If(self.flush):
            m.d.sync += results_written.eq(0)
        with m.Elif(is_result):
            m.d.sync += results_written.eq(results_written + 1)
        with m.If(~enabled):
            m.d.sync += [last_report.eq(0), report_due.eq(0)]
        return m


class F2SmallShell(wiring.Component):
    """Registers on OCL, samples on PCIS through a register slice, and results on PCIM."""

    def __init__(self, manifest: Manifest, board: F2Board) -> None:
        self._manifest, self._board = manifest, board
        self._memory_port = ExternalMemoryPort(manifest, board)
        super().__init__(
            {
                "core_clk": In(1),
                "ocl": In(create_register_signature(BAR0_BITS)),
                "pcis": In(create_pcis_signature(has_read_data=False)),
                "pcim": Out(PCIM),
                **self._memory_port.members,
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        page_low = Signal(32)
        page_high = Signal(32)
        session = Signal(32)
        shell_registers = self._memory_port.registers | {
            ShellRegister.KIND: ShellKind.F2.value,
            ShellRegister.PAGE_LOW: page_low,
            ShellRegister.PAGE_HIGH: page_high,
            ShellRegister.SESSION: session,
        }
        m.submodules.link = link = CoreLink(
            self._manifest, LINE_BITS, shell_registers, has_core_clock=self._board.has_core_clock
        )
        m.submodules.sample_ring = ring = SampleRing()
        m.submodules.result_writer = writer = ResultWriter()
        connect_registers(m, self.ocl, link)
        pcis = wiring.flipped(self.pcis)
        pcis = connect_chain(m, pcis, pcis_slice=axi.AxiRegisterSlice(pcis.signature))
        wiring.connect(m, pcis, ring.pcis)
        wiring.connect(m, writer.pcim, wiring.flipped(self.pcim))
        self._memory_port.connect(m, self, link, ring.o)
        wiring.connect(m, link.results, writer.i)
        m.d.comb += [
            link.core_clk.eq(self.core_clk),
            ring.flush.eq(link.flushing),
            writer.flush.eq(link.flushing),
            writer.page.eq(Cat(page_low, page_high)),
            writer.session.eq(session),
            writer.samples_read.eq(ring.samples_read),
            writer.results_read.eq(ring.results_read),
        ]
        return m

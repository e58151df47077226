"""Weights in external memory: the core's AXI4 read master, and each engine's prefetch FIFO."""

from collections.abc import Sequence

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import fifo, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.memory.banks import resize
from hwgen.hardware.gateware.memory.ecc import split_bits
from hwgen.hardware.gateware.memory.load_bus import LOAD_BUS, ROW_ADDRESS_BITS
from hwgen.hardware.gateware.pipeline import delay_signal, register_signal, select
from hwgen.hardware.planner.memory_layout import PREFETCH_READY_ROWS
from hwgen.hardware.planner.memory_map import ExternalRegion
from hwgen_common.formats.registers import EXTERNAL_COLUMN_BITS, FIRST_EXTERNAL_BANK, ROW_BITS

# A power of two of at most 4 KiB, so that an aligned burst crosses no AXI page boundary.
_BURST_BEATS = 32
_MAX_OUTSTANDING_BURSTS = 16
_INCREMENTING_BURST = 1


def create_axi_read_signature(bus_bits: int) -> wiring.Signature:
    address = {"arid": Out(1), "araddr": Out(32), "arlen": Out(8), "arsize": Out(3)}
    address |= {"arburst": Out(2), "arvalid": Out(1), "arready": In(1)}
    data = {"rid": In(1), "rdata": In(bus_bits), "rresp": In(2), "rlast": In(1)}
    return wiring.Signature(address | data | {"rvalid": In(1), "rready": Out(1)})


def create_beat_signature(bus_bits: int) -> wiring.Signature:
    """Beats to one engine. Flow control is by credits, so both directions may be pipelined."""
    ports = {"flush": Out(1), "valid": Out(1), "data": Out(bus_bits)}
    return wiring.Signature(ports | {"row_consumed": In(1)})


class ExternalReader(wiring.Component):
    """Reads each region again and again from its start, as far as its engine's FIFO has room.

    It never stalls the read data channel. `flush` restarts every region; bursts that were already
    requested are received and discarded. `error` is high from a failed beat until a flush.

    While `test` fetches from an external bank, each of its tags reads that bank's next beat.
    """

    def __init__(
        self, regions: Sequence[ExternalRegion], bus_bits: int, *, has_self_test: bool
    ) -> None:
        self._regions, self._bus_bits, self._has_self_test = regions, bus_bits, has_self_test
        ports = {
            "axi": Out(create_axi_read_signature(bus_bits)),
            "flush": In(1),
            "error": Out(1),
            "streams": Out(create_beat_signature(bus_bits)).array(len(regions)),
        }
        test = {name: LOAD_BUS.members[name] for name in ("bank", "fetch", "tag", "response")}
        super().__init__(ports | ({"test": In(wiring.Signature(test))} if has_self_test else {}))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        axi, region_count = self.axi, len(self._regions)
        current = Signal(range(max(2, region_count)), name="current_region")
        m.submodules.burst_regions = bursts = fifo.SyncFIFO(
            width=len(current) + self._has_self_test, depth=_MAX_OUTSTANDING_BURSTS
        )
        discarding = Signal(init=1)
        issue = Signal()
        m.d.sync += discarding.eq(self.flush | discarding & bursts.r_rdy)

        requests = [
            self._add_region(m, index, issue & (current == index), discarding)
            for index in range(region_count)
        ]
        has_credit, address, length = (
            select(list(values), current) for values in zip(*requests, strict=True)
        )
        m.d.comb += [
            issue.eq(has_credit & ~axi.arvalid & bursts.w_rdy & ~discarding),
            bursts.w_en.eq(issue),
            bursts.w_data.eq(current),
            bursts.r_en.eq(axi.rvalid & axi.rlast),
            axi.arsize.eq((self._bus_bits // 8).bit_length() - 1),
            axi.arburst.eq(_INCREMENTING_BURST),
            axi.rready.eq(1),
        ]
        m.d.sync += axi.arvalid.eq(issue | axi.arvalid & ~axi.arready)
        with m.If(issue):
            m.d.sync += [axi.araddr.eq(address), axi.arlen.eq(length - 1)]
        with m.If(~has_credit):
            m.d.sync += current.eq(Mux(current == region_count - 1, 0, current + 1))

        data = register_signal(m, axi.rdata, "beat")
        m.d.sync += self.error.eq(~discarding & (self.error | axi.rvalid & axi.rresp[1]))
        for index, stream in enumerate(self.streams):
            m.d.comb += stream.data.eq(data)
            m.d.sync += [
                stream.valid.eq(axi.rvalid & (bursts.r_data == index) & ~discarding),
                stream.flush.eq(discarding),
            ]
        if self._has_self_test:
            self._add_test_reads(m, bursts, data, discarding)
        return m

    def _add_test_reads(
        self, m: Module, bursts: fifo.SyncFIFO, data: Value, discarding: Signal
    ) -> None:
        """Single-beat bursts, whose entries in `bursts` have the highest bit set."""
        axi, test = self.axi, self.test
        is_external = test.bank[FIRST_EXTERNAL_BANK.bit_length() - 1]
        is_testing = register_signal(m, test.fetch & is_external, "is_testing")
        requested, issued = (
            Signal(ROW_ADDRESS_BITS, name=f"test_{name}") for name in ("requested", "issued")
        )
        column, page = test.bank[:EXTERNAL_COLUMN_BITS], test.bank[EXTERNAL_COLUMN_BITS:-1]
        with m.If(is_testing):
            m.d.sync += [discarding.eq(1), requested.eq(requested + test.tag)]
            with m.If((requested != issued) & ~axi.arvalid & bursts.w_rdy):
                m.d.comb += [bursts.w_en.eq(1), bursts.w_data[-1].eq(1)]
                m.d.sync += [
                    issued.eq(issued + 1),
                    axi.arvalid.eq(1),
                    axi.araddr.eq(Cat(issued, page) * (self._bus_bits // 8)),
                    axi.arlen.eq(0),
                ]
        with m.Else():
            m.d.sync += [requested.eq(0), issued.eq(0)]
        is_test_beat = axi.rvalid & bursts.r_data[-1] & is_testing
        with m.If(is_test_beat & axi.rresp[1]):
            m.d.sync += self.error.eq(1)
        columns = [resize(cells, ROW_BITS) for cells in split_bits(data, ROW_BITS)]
        is_valid = delay_signal(m, is_test_beat, 1, "test_beat_valid")
        response = Mux(is_valid, Cat(select(columns, column), 1), 0)
        m.d.comb += test.response.eq(register_signal(m, response, "test_beat"))

    def _add_region(
        self, m: Module, index: int, issue: Value, discarding: Value
    ) -> tuple[Value, Value, Value]:
        """Whether the region may request a burst, and that burst's address and length."""
        region, burst_bytes = self._regions[index], _BURST_BEATS * self._bus_bits // 8
        first_burst, burst_count = region.address // burst_bytes, -(-region.beats // _BURST_BEATS)
        capacity = region.fifo_rows * region.row_beats
        burst = Signal(range(first_burst + burst_count + 1), name=f"region{index}_burst")
        credit = Signal(range(capacity + 1), name=f"region{index}_credit")
        is_last = burst == first_burst + burst_count - 1
        length = Mux(is_last, (region.beats - 1) % _BURST_BEATS + 1, _BURST_BEATS)
        returned = Mux(self.streams[index].row_consumed, region.row_beats, 0)
        # The next request is at least two cycles away, so the debit may be a cycle late.
        debit = register_signal(m, Mux(issue, length, 0), f"region{index}_debit")
        m.d.sync += credit.eq(credit + returned - debit)
        with m.If(issue):
            m.d.sync += burst.eq(Mux(is_last, first_burst, burst + 1))
        with m.If(discarding):
            m.d.sync += [burst.eq(first_burst), credit.eq(capacity)]
        return credit >= _BURST_BEATS, burst.shift_left(burst_bytes.bit_length() - 1), length


class PrefetchControl:
    """Assembles beats into rows, and keeps the pointers of the FIFO that holds them.

    `ready` is high while PREFETCH_READY_ROWS rows can be read. Each cycle with `read` takes the row
    at `read_address`. Only `flush` clears this state, since it arrives in order with the beats.
    """

    def __init__(self, m: Module, region: ExternalRegion, stream: wiring.PureInterface) -> None:
        def create_register(name: str, size: int) -> Signal:
            return Signal(range(size), name=f"prefetch_{name}", reset_less=True)

        flush, valid, data = (
            register_signal(m, getattr(stream, name), f"prefetch_{name}")
            for name in ("flush", "valid", "data")
        )
        self.module = m
        self.read = Signal(name="prefetch_read")
        self.ready, self.write = create_register("ready", 2), create_register("write", 2)
        self.read_address = create_register("read_address", region.fifo_rows)
        self.write_address = create_register("write_address", region.fifo_rows)
        level = create_register("level", region.fifo_rows + 1)
        beat = create_register("beat", region.row_beats)
        is_last_beat = beat == region.row_beats - 1 if region.row_beats > 1 else Const(1)
        beats = [
            Signal.like(data, name=f"prefetch_beat{index}", reset_less=True)
            for index in range(region.row_beats)
        ]
        self.row = Cat(beats)
        with m.If(valid):
            m.d.sync += [
                earlier.eq(later) for earlier, later in zip(beats, [*beats[1:], data], strict=True)
            ]
            m.d.sync += beat.eq(Mux(is_last_beat, 0, beat + 1))
        m.d.sync += [
            self.write.eq(valid & is_last_beat),
            self.write_address.eq(self.write_address + self.write),
            self.read_address.eq(self.read_address + self.read),
            level.eq(level + self.write - self.read),
            self.ready.eq(level > PREFETCH_READY_ROWS),
            stream.row_consumed.eq(self.read),
        ]
        with m.If(flush):
            registers = (self.write, self.write_address, self.read_address, level, self.ready, beat)
            m.d.sync += [register.eq(0) for register in registers]

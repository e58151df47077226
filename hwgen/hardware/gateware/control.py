"""The AXI4-Lite registers of `hwgen_common.formats.registers`."""

from amaranth import Cat, Const, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.memory.load_bus import LOAD_BUS, MAX_BUS_LATENCY
from hwgen.hardware.gateware.memory.march import MarchTest
from hwgen.hardware.gateware.pipeline import name_signal
from hwgen.hardware.planner.design import Design
from hwgen_common.formats.registers import (
    ADDRESS_BITS,
    EXPECTED_ONES_BIT,
    FIRST_EXTERNAL_BANK,
    MAGIC,
    PROTOCOL_VERSION,
    ROW_WORDS,
    Control,
    MemoryCommand,
    Register,
    Status,
)

AXI_LITE = wiring.Signature(
    {
        "awaddr": Out(ADDRESS_BITS),
        "awvalid": Out(1),
        "awready": In(1),
        "wdata": Out(32),
        "wstrb": Out(4),
        "wvalid": Out(1),
        "wready": In(1),
        "bresp": In(2),
        "bvalid": In(1),
        "bready": Out(1),
        "araddr": Out(ADDRESS_BITS),
        "arvalid": Out(1),
        "arready": In(1),
        "rdata": In(32),
        "rresp": In(2),
        "rvalid": In(1),
        "rready": Out(1),
    }
)

# A soft reset, a fetch and a read of STATUS take this long: a power of two above the bus latency.
_WAIT_CYCLES = 1 << MAX_BUS_LATENCY.bit_length()

RegisterValues = dict[int, Value]


class ControlRegisters(wiring.Component):
    """Serves one access at a time, a write before a read, independently of the streams.

    `resetting` is high during a soft reset, and `loaded` while CONTENTS is not 0. `corrected`, and
    a bit of `uncorrected` for each engine, are pulses. A read of STATUS waits until the error of
    any memory read that preceded it has arrived.
    """

    def __init__(self, design: Design, structure_hash: int, contents_hash: int) -> None:
        self._design, self._structure_hash, self._contents_hash = (
            design,
            structure_hash,
            contents_hash,
        )
        self._has_errors = design.is_protected or bool(design.external_nodes)
        ports = {
            "bus": In(AXI_LITE),
            "resetting": Out(1),
            "busy": In(1),
            "samples_in": In(32),
            "samples_out": In(32),
            "busy_cycles": In(32),
        }
        if design.has_load_bus:
            ports |= {"load": Out(LOAD_BUS)}
        if design.requires_load:
            ports |= {"loaded": Out(1)}
        if self._has_errors:
            ports |= {"corrected": In(1), "uncorrected": In(32), "bus_error": In(1)}
        super().__init__(ports)
        self._address = Signal(ADDRESS_BITS - 2, name="address", reset_less=True)
        self._write_data = Signal(32, name="write_data", reset_less=True)
        self._writing = Signal(name="writing")
        self._write_done = Signal(name="write_done")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus, design, writing = self.bus, self._design, self._writing
        in_transaction = Signal()
        reading = Signal()
        read_done = Signal()
        write_requested = bus.awvalid & bus.wvalid
        with m.If(~in_transaction):
            m.d.sync += self._address.eq(Mux(write_requested, bus.awaddr, bus.araddr)[2:])
        m.d.sync += [
            self._write_data.eq(bus.wdata),
            writing.eq(~in_transaction & write_requested),
            reading.eq(~in_transaction & ~write_requested & bus.arvalid),
            in_transaction.eq(in_transaction | write_requested | bus.arvalid),
        ]
        m.d.comb += [bus.awready.eq(writing), bus.wready.eq(writing), bus.arready.eq(reading)]

        status = {Status.BUSY: self.busy}
        registers: RegisterValues = {
            Register.MAGIC: Const(MAGIC),
            Register.VERSION: Const(PROTOCOL_VERSION),
            Register.SAMPLES_IN: self.samples_in,
            Register.SAMPLES_OUT: self.samples_out,
            Register.BUSY_CYCLES: self.busy_cycles,
            **_split_registers(Register.STRUCTURE_LOW, Const(self._structure_hash, 64)),
            **_split_registers(Register.CONTENTS_LOW, Const(self._contents_hash, 64)),
        }
        is_slow_write = starts_reset = self._decode_control(m, Control.RESET)
        is_slow_read = Const(0)
        if design.requires_load:
            registers |= self._add_contents_hash(m)
        if design.has_load_bus:
            registers |= self._add_load_port(m, status)
            is_slow_write |= self._decode_command(MemoryCommand.FETCH)
        if self._has_errors:
            registers |= self._add_error_registers(m, status)
            is_slow_read = reading & (self._address == Register.STATUS // 4)
            is_slow_read &= self.loaded if design.requires_load else 1
            is_slow_read = name_signal(m, is_slow_read, "is_slow_read")
        if self._has_errors or design.has_self_test:
            registers[Register.CYCLES] = cycles = Signal(32, name="cycles")
            m.d.sync += cycles.eq(cycles + 1)
        registers[Register.STATUS] = Cat(status.get(flag, Const(0)) for flag in Status)

        wait_counter = Signal(range(_WAIT_CYCLES))
        is_waiting_read = Signal()
        with m.If(is_slow_write | is_slow_read | (wait_counter != 0)):
            m.d.sync += wait_counter.eq(wait_counter + 1)
        wait_ends = wait_counter == _WAIT_CYCLES - 1
        m.d.comb += read_done.eq(reading & ~is_slow_read | wait_ends & is_waiting_read)
        m.d.sync += [
            is_waiting_read.eq(is_slow_read | is_waiting_read & ~wait_ends),
            self._write_done.eq(writing & ~is_slow_write | wait_ends & ~is_waiting_read),
            # It ends early, so that the engines are running again when the write is answered.
            self.resetting.eq(starts_reset | self.resetting & (wait_counter != _WAIT_CYCLES // 2)),
            bus.bvalid.eq(self._write_done | bus.bvalid & ~bus.bready),
            bus.rvalid.eq(read_done | bus.rvalid & ~bus.rready),
        ]
        with m.If(read_done):
            self._read_register(m, registers)
        with m.If(bus.bvalid & bus.bready | bus.rvalid & bus.rready):
            m.d.sync += in_transaction.eq(0)
        return m

    def _read_register(self, m: Module, registers: RegisterValues) -> None:
        with m.Switch(self._address):
            for offset, value in sorted(registers.items()):
                with m.Case(offset // 4):
                    m.d.sync += self.bus.rdata.eq(value)
            with m.Default():
                m.d.sync += self.bus.rdata.eq(0)

    def _decode_write(self, offset: int) -> Value:
        return self._writing & (self._address == offset // 4)

    def _decode_control(self, m: Module, flag: Control) -> Value:
        is_set = self._decode_write(Register.CONTROL) & (self._write_data & flag.value).any()
        return name_signal(m, is_set, f"{flag.name}_written".lower())

    def _decode_command(self, command: MemoryCommand) -> Value:
        return self._decode_write(Register.MEMORY_COMMAND) & (self._write_data == command.value)

    def _add_writable(self, m: Module, registers: RegisterValues) -> RegisterValues:
        for offset, target in registers.items():
            with m.If(self._decode_write(offset)):
                m.d.sync += target.eq(self._write_data)
        return registers

    def _add_contents_hash(self, m: Module) -> RegisterValues:
        contents_hash = Signal(64)
        registers = self._add_writable(m, _split_registers(Register.CONTENTS_LOW, contents_hash))
        m.d.sync += self.loaded.eq(contents_hash.any())
        if self._design.reloadable:
            return registers
        # Part of the model is in the bitstream, so the host must not be able to claim another.
        fixed_hash = Mux(self.loaded, Const(self._contents_hash, 64), 0)
        return _split_registers(Register.CONTENTS_LOW, fixed_hash)

    def _add_load_port(self, m: Module, status: dict[Status, Value]) -> RegisterValues:
        load = self.load
        row = Signal.like(load.row, name="row")
        row_data = Signal(32 * ROW_WORDS, reset_less=True)
        registers: RegisterValues = {Register.MEMORY_BANK: load.bank, Register.MEMORY_ROW: row}
        registers = self._add_writable(
            m, registers | _split_registers(Register.MEMORY_DATA, row_data)
        )
        storing = Signal()
        fetching = Signal()
        m.d.sync += [
            storing.eq(self._decode_command(MemoryCommand.STORE)),
            fetching.eq(self._decode_command(MemoryCommand.FETCH) | fetching & ~self._write_done),
        ]
        with m.If(self._write_done & fetching):
            m.d.sync += row_data.eq(load.response[:-1])
        with m.If(self._write_done & (fetching | storing)):
            m.d.sync += row.eq(row + 1)
        request = [
            load.row.eq(row),
            load.data.eq(row_data),
            load.store.eq(storing),
            load.fetch.eq(fetching),
        ]
        if not self._design.has_self_test:
            m.d.comb += request
            return registers

        test = MarchTest()
        m.submodules.march_test = ResetInserter(self.resetting)(test)
        m.d.comb += [test.last_row.eq(row), test.ones.eq(row_data), test.response.eq(load.response)]
        m.d.sync += [
            *request,
            test.read_only.eq(load.bank >= FIRST_EXTERNAL_BANK),
            test.start.eq(self._decode_command(MemoryCommand.TEST)),
            test.log_next.eq(self._decode_command(MemoryCommand.NEXT_LOG_ENTRY)),
            load.tag.eq(test.read),
        ]
        with m.If(test.busy):
            m.d.sync += [load.row.eq(test.row), load.store.eq(test.write), load.fetch.eq(1)]
        with m.If(test.write_zeros):
            m.d.sync += load.data.eq(0)
        status |= {Status.TEST_BUSY: test.busy, Status.TEST_LOG_VALID: test.log_valid}
        entry = test.log_entry
        registers[Register.TEST_LOG_ROW] = entry.row | entry.expected_ones << EXPECTED_ONES_BIT
        return registers | _split_registers(Register.TEST_LOG_DATA, entry.data)

    def _add_error_registers(self, m: Module, status: dict[Status, Value]) -> RegisterValues:
        corrected_count = Signal(32)
        uncorrected_count = Signal(32)
        error_engines = Signal(32)
        memory_error = Signal()
        bus_error = Signal()
        has_corrected = Signal()
        has_uncorrected = Signal()
        m.d.sync += [
            has_corrected.eq(self.corrected),
            has_uncorrected.eq(self.uncorrected.any()),
            error_engines.eq(error_engines | self.uncorrected),
            bus_error.eq(bus_error | self.bus_error),
            memory_error.eq(memory_error | has_uncorrected | self.bus_error),
        ]
        for counter, event in (
            (corrected_count, has_corrected),
            (uncorrected_count, has_uncorrected),
        ):
            with m.If(event):
                m.d.sync += counter.eq(counter + 1)
        with m.If(self._decode_control(m, Control.CLEAR_ERRORS)):
            cleared = (corrected_count, uncorrected_count, error_engines, memory_error, bus_error)
            m.d.sync += [register.eq(0) for register in cleared]
        status |= {Status.MEMORY_ERROR: memory_error, Status.BUS_ERROR: bus_error}
        return {
            Register.CORRECTED_ERRORS: corrected_count,
            Register.UNCORRECTED_ERRORS: uncorrected_count,
            Register.ERROR_ENGINES: error_engines,
        }


def _split_registers(first_offset: int, value: Value) -> RegisterValues:
    return {
        first_offset + start // 8: value[start : start + 32] for start in range(0, len(value), 32)
    }

"""The one memory component: storage, error detection and correction, and the test port."""

import operator
from dataclasses import dataclass

from amaranth import Cat, Const, Module, Mux, Signal, Value

from hwgen.hardware.gateware.memory import ecc
from hwgen.hardware.gateware.memory.banks import BankArray, BankFactory, WritePort, resize
from hwgen.hardware.gateware.memory.load_bus import LoadRequest, reduce_pipelined
from hwgen.hardware.gateware.pipeline import delay_signal, register_signal
from hwgen.hardware.planner.memory_layout import MemoryForm
from hwgen_common.formats.registers import ROW_BITS
from hwgen_common.formats.row_encoding import count_check_bits


@dataclass(frozen=True)
class ReadPort:
    """With `zero_when_idle`, the row reads as 0 after a cycle without `enable`."""

    address: Value
    enable: Value
    zero_when_idle: bool = False


class Memory:
    """A table or a state buffer, as the submodule `module`. `data` follows the address by 2 cycles.

    Every enabled read is checked while `checks_enabled` is high. On the other cycles a table reads
    its rows in turn, which finds and corrects errors before they are used. `corrected` and
    `uncorrected` pulse for each error that a read finds. The OR of `responses` answers
    the load bus.

    The ports are values, not the members of a signature, because a signal as wide as a whole row
    would be slow to simulate.
    """

    def __init__(
        self,
        factory: BankFactory,
        name: str,
        form: MemoryForm,
        read: ReadPort,
        write: WritePort | None,
        load: LoadRequest | None,
        checks_enabled: Value,
    ) -> None:
        self.module = self._m = m = Module()
        self._form, self._encoding = form, form.encoding
        self._load = load = load if form.is_loadable else None
        self._read, self._is_fetching = read, load.fetch if load else Const(0)
        self._address = Signal(range(max(2, form.rows)), name="read_address")
        self._enable = Signal(name="read_enable")
        self._banks = banks = BankArray(m, factory, name, form, load)
        self.corrected: Value = Const(0)
        self.uncorrected: Value = Const(0)
        self.responses: list[Value] = []

        self._is_scanned = self._encoding.has_check_bits and not form.is_state
        self._scan_row = Signal.like(self._address, name="scan_row")
        self._scan_column = Signal(range(len(banks.columns)), name="scan_column")
        m.d.comb += [
            self._enable.eq(read.enable),
            self._address.eq(
                Mux(self._enable, read.address, self._scan_row)
                if self._is_scanned
                else read.address
            ),
        ]
        is_checked = checks_enabled & ~self._is_fetching
        if write:
            # Block RAM returns undefined data from a row that is being written.
            is_checked &= self._enable & ~(write.enable & (write.address == self._address))
        self._is_checked = self._exclude_bypassed_rows(is_checked)
        if self._is_scanned and self._encoding.code != "scrub":
            self._advance_scan_row(~self._enable)

        writes = self._encode_write(write) if write else []
        if self._encoding.code == "scrub" or (load and self._encoding.code == "parity"):
            self._folded_row, self._fold_latency = self._fold_selected_columns()
        elif load:
            # One tree for all of the engine's columns fills its LUTs, which one per memory cannot.
            self._respond_with_columns(self._gate_columns(), 2)
        if self._encoding.code == "secded":
            columns, write_backs = self._correct_on_read()
            writes = writes or write_backs
        else:
            columns = self._register_columns()
        if self._encoding.code == "parity":
            self._check_parity()
        elif self._encoding.code == "scrub":
            writes = self._scrub_in_background()
        banks.connect(self._address, writes)

        payload = ecc.extract_payload(self._encoding, columns)
        copies = ecc.split_bits(payload, self._encoding.data_bits)[: self._encoding.copies]
        self.data = ecc.reduce_xor(copies)

    def _encode_write(self, write: WritePort) -> list[WritePort]:
        cells = write.data if self._form.is_prefetch else ecc.encode_row(self._encoding, write.data)
        return [write._replace(data=column) for column in ecc.split_bits(cells, ROW_BITS)]

    def _exclude_bypassed_rows(self, is_checked: Value) -> Value:
        """`is_checked` a cycle later, when the row's cells show whether its bypass flag is set."""
        is_checked = delay_signal(self._m, is_checked, 1, "checked_read")
        if cell_count := self._encoding.bypass_cells:
            is_checked &= ~ecc.extract_payload(self._encoding, self._banks.columns)[
                -cell_count:
            ].xor()
        return is_checked

    def _advance_scan_row(self, advance: Value) -> None:
        is_last = self._scan_row == self._form.rows - 1
        with self._m.If(advance):
            self._m.d.sync += self._scan_row.eq(Mux(is_last, 0, self._scan_row + 1))

    def _register_columns(self) -> list[Value]:
        m, columns = self._m, self._banks.columns
        if self._read.zero_when_idle:
            was_enabled = register_signal(m, self._enable, "was_enabled")
            columns = [Mux(was_enabled, column, 0) for column in columns]
        return [register_signal(m, column, f"column{n}_data") for n, column in enumerate(columns)]

    def _fold_selected_columns(self) -> tuple[Value, int]:
        """The XOR of the selected columns, and its latency from the address.

        With all columns selected, this is the first part of a check, since the codes are linear.
        With one, it is that bank's row. One tree therefore serves checks, scrubbing and the bus.
        """
        folded, stage_count = reduce_pipelined(
            self._m, self._gate_columns(), operator.xor, "folded"
        )
        self._respond_with_columns([folded], 2 + stage_count)
        return folded, 2 + stage_count

    def _gate_columns(self) -> list[Value]:
        """Each column where it is selected and 0 otherwise, 2 cycles after the address."""
        m, banks, load = self._m, self._banks, self._load
        gated = []
        for index, column in enumerate(banks.columns):
            is_selected = Const(1)
            if self._encoding.code == "scrub":
                is_selected = self._enable | (self._scan_column == index)
            if load:
                is_selected = Mux(load.fetch, banks.selected_columns[index], is_selected)
            is_selected = register_signal(m, is_selected, f"column{index}_selected")
            gated.append(register_signal(m, Mux(is_selected, column, 0), f"column{index}_gated"))
        return gated

    def _respond_with_columns(self, columns: list[Value], latency: int) -> None:
        if self._load:
            tag = self._load.tag & Cat(self._banks.selected_columns).any()
            first = Cat(resize(columns[0], ROW_BITS), self._delay_data(tag, latency, "tag"))
            self.responses = [first, *columns[1:]]

    def _check_parity(self) -> None:
        m = self._m
        if self._load:
            folded, latency = self._folded_row, self._fold_latency
        else:
            folded, stage_count = reduce_pipelined(m, self._banks.columns, operator.xor, "folded")
            latency = 1 + stage_count
        groups = ecc.split_bits(folded, self._encoding.parity_bits)
        parity = register_signal(m, ecc.reduce_xor(groups), "parity")
        is_checked = delay_signal(m, self._is_checked, latency, "checked_parity")
        self.uncorrected = delay_signal(m, is_checked & parity.any(), 1, "parity_error")

    def _correct_on_read(self) -> tuple[list[Value], list[WritePort]]:
        """The corrected columns, and the ports that write them back to a table."""
        m, check_bits = self._m, count_check_bits(self._encoding.codeword_data_bits)
        address = self._delay_data(self._address, 3, "write_back_address")
        columns, writes, single_errors, double_errors = [], [], [], []
        for index, cells in enumerate(self._banks.columns):
            syndrome = Mux(self._is_checked, ecc.compute_syndrome(cells, check_bits), 0)
            syndrome = register_signal(m, syndrome, f"column{index}_syndrome")
            columns.append(
                ecc.correct_codeword(register_signal(m, cells, f"column{index}_data"), syndrome)
            )
            is_single, is_double = ecc.classify_syndrome(syndrome)
            single_errors.append(delay_signal(m, is_single, 1, f"column{index}_single_error"))
            double_errors.append(delay_signal(m, is_double, 1, f"column{index}_double_error"))
            if not self._form.is_state:
                data = register_signal(m, columns[-1], f"column{index}_write_back")
                writes.append(self._create_write_back(single_errors[-1], address, data))
        self.corrected = delay_signal(m, Cat(single_errors).any(), 1, "corrected")
        self.uncorrected = delay_signal(m, Cat(double_errors).any(), 1, "uncorrected")
        if self._read.zero_when_idle:
            was_enabled = self._delay_data(self._enable, 2, "was_enabled")
            columns = [Mux(was_enabled, column, 0) for column in columns]
        return columns, writes

    def _scrub_in_background(self) -> list[WritePort]:
        """One decoder checks the engine's reads, and corrects one bank's row per idle cycle."""
        m, columns, latency = self._m, self._banks.columns, self._fold_latency + 1
        check_bits = count_check_bits(self._encoding.codeword_data_bits)
        syndrome = register_signal(
            m, ecc.compute_syndrome(self._folded_row, check_bits), "syndrome"
        )
        codeword = register_signal(m, self._folded_row, "codeword")
        is_checked = delay_signal(m, self._is_checked, latency - 1, "checked_syndrome")
        was_used = self._delay_data(self._enable, latency, "was_used")
        is_single, is_double = ecc.classify_syndrome(syndrome)
        was_wrong = is_checked & Mux(was_used, syndrome.any(), is_double)
        self.uncorrected = delay_signal(m, was_wrong, 1, "uncorrected")
        is_repairable = delay_signal(m, is_checked & ~was_used & is_single, 1, "repairable")
        address = self._delay_data(self._address, latency + 1, "error_address")
        column = self._delay_data(self._scan_column, latency + 1, "error_column")
        data = register_signal(m, ecc.correct_codeword(codeword, syndrome), "write_back_data")
        write = self._create_write_back(is_repairable, address, data)
        self.corrected = delay_signal(m, write.enable, 1, "corrected")

        is_row_done = ~self._enable & (self._scan_column == len(columns) - 1)
        has_jumped = Signal(name="scan_has_jumped")
        with m.If(~self._enable):
            m.d.sync += self._scan_column.eq(Mux(is_row_done, 0, self._scan_column + 1))
        self._advance_scan_row(is_row_done)
        with m.If(is_row_done):
            m.d.sync += has_jumped.eq(0)
        # The scan moves to a row that the engine has read wrongly, and completes that row.
        is_used_error = delay_signal(m, was_wrong & was_used, 1, "used_error")
        with m.If(is_used_error & ~has_jumped):
            m.d.sync += [self._scan_row.eq(address), self._scan_column.eq(0), has_jumped.eq(1)]
        return [
            WritePort(write.enable & (column == index), address, data[: len(cells)])
            for index, cells in enumerate(columns)
        ]

    def _create_write_back(self, enable: Value, address: Value, data: Value) -> WritePort:
        """A write that would collide with the engine's read is left to the next scan."""
        collides = self._enable & (self._address == address)
        return WritePort(enable & ~collides, address, data)

    def _delay_data(self, value: Value, cycles: int, name: str) -> Value:
        for stage in range(cycles):
            value = register_signal(self._m, value, f"{name}{stage}")
        return value

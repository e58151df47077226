"""The banks of one memory: their instances, their ports, and the spare rows of a state memory."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from amaranth import Cat, ClockSignal, Const, Instance, Module, Mux, Signal, Value

from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.memory.load_bus import ROW_ADDRESS_BITS, LoadRequest
from hwgen.hardware.gateware.pipeline import register_signal, select
from hwgen.hardware.planner.memory_geometry import BankSlice
from hwgen.hardware.planner.memory_layout import MemoryForm
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen_common.formats.contents import Contents, format_bank


class WritePort(NamedTuple):
    enable: Value
    address: Value
    data: Value


@dataclass(frozen=True)
class BankFactory:
    """Instantiates banks. With `inline_contents`, an initialised bank is a module of its own."""

    library: Library
    memory_map: MemoryMap
    inline_contents: Contents | None

    def create_instance(
        self, number: int, form: MemoryForm, address: Value, data: Signal, write: WritePort | None
    ) -> Instance:
        bank = self.memory_map.banks[number]
        address_bits = max(1, (bank.rows - 1).bit_length())
        arguments = {
            "p_ROWS": bank.rows,
            "p_WIDTH": bank.width,
            "p_ADDRESS_BITS": address_bits,
            "p_STYLE": form.geometry.select_style(bank.rows, bank.width),
            "i_clk": ClockSignal(),
            "i_address": resize(address, address_bits),
            "o_data": data,
        }
        if write:
            arguments |= {
                "i_write": write.enable,
                "i_write_address": resize(write.address, address_bits),
                "i_write_data": write.data[: bank.width],
            }
        if form.is_state or form.is_loadable:
            return Instance(self.library.template("ram", "ram"), **arguments)
        template, name = (
            "initialized_ram" if write else "rom",
            self.memory_map.plan.banks[number].name,
        )
        module, inline_rows = template, ""
        if self.inline_contents:
            lines = format_bank(self.inline_contents.banks[number], bank.width).decode().split()
            module = f"{template}_{name}"
            inline_rows = "\n".join(
                f"rows[{row}] = {bank.width}'h{text};" for row, text in enumerate(lines)
            )
        module = self.library.template(template, module, inline_rows=inline_rows)
        return Instance(module, p_FILE=f"{name}.mem", **arguments)


class BankArray:
    """Banks in columns, side by side, and in pages, one above another. Spare rows are a page.

    `columns` has the row at the previous cycle's address. `selected_columns` has, for each column,
    whether the load bus addresses one of its banks.
    """

    def __init__(
        self, m: Module, factory: BankFactory, name: str, form: MemoryForm, load: LoadRequest | None
    ) -> None:
        self._m, self._factory, self._name, self._form, self._load = m, factory, name, form, load
        self._first_bank = factory.memory_map.first_banks[name]
        self._banks: list[BankSlice] = form.list_banks()
        self._row_bits = (form.geometry.bank_rows - 1).bit_length()
        self._column_count = count = form.geometry.column_count
        self._page_count = len(self._banks) // count
        self._words = [
            Signal(bank.width, name=f"bank{index}_data") for index, bank in enumerate(self._banks)
        ]
        self._page = Signal(range(self._page_count), name="page", reset_less=True)
        self.columns = [select(self._words[column::count], self._page) for column in range(count)]
        self._selected = [
            register_signal(m, load.bank == self._first_bank + index, f"bank{index}_selected")
            for index in range(len(self._banks))
            if load
        ]
        self.selected_columns = [Cat(self._selected[n::count]).any() for n in range(count)]

    def connect(self, address: Value, writes: Sequence[WritePort] = ()) -> None:
        """Read at `address`, and write each column through its port in `writes`, if any."""
        m, load, count = self._m, self._load, self._column_count
        spare_page = self._page_count - 1 if self._form.spare_rows else None
        page, row, spare_row = address[self._row_bits :], address[: self._row_bits], Const(0)
        if spare_page is not None:
            assignments = self._add_assignments()
            is_spare, spare_row = _match_spare_row(assignments, address)
            write_is_spare, write_spare_row = _match_spare_row(assignments, writes[0].address)
            page = Mux(is_spare, spare_page, page)
        if load:
            row, spare_row = (Mux(load.fetch, load.row, value) for value in (row, spare_row))
            pages = (Mux(selected, n // count, 0) for n, selected in enumerate(self._selected))
            load_page = register_signal(m, functools.reduce(operator.or_, pages), "load_page")
            page = Mux(load.fetch, load_page, page)
        if self._page_count > 1:
            m.d.sync += self._page.eq(page)
        if load:
            # The pages of a column share these multiplexers.
            writes = [_multiplex_store(load, write) for write in writes]

        for index, word in enumerate(self._words):
            bank_page, column = divmod(index, count)
            write = writes[column] if writes else None
            if write and bank_page == spare_page:
                assert load
                spare_address = Mux(load.store, load.row, write_spare_row)
                write = WritePort(write.enable & write_is_spare, spare_address, write.data)
            elif write and self._form.rows > self._form.geometry.bank_rows:
                is_this_page = write.address[self._row_bits :] == bank_page
                write = write._replace(enable=write.enable & is_this_page)
            if load:
                write = write or WritePort(Const(0), load.row, load.data)
                write = write._replace(enable=Mux(load.store, self._selected[index], write.enable))
            bank_row = spare_row if bank_page == spare_page else row
            m.submodules[f"{self._name}_{index}"] = self._factory.create_instance(
                self._first_bank + index, self._form, bank_row, word, write
            )

    def _add_assignments(self) -> list[Signal]:
        """For each spare row, a valid bit and then the row that it replaces. They have no reset."""
        m, load = self._m, self._load
        assert load
        number = self._factory.memory_map.assignment_banks[self._name]
        is_selected = register_signal(m, load.bank == number, "assignments_selected")
        assignments = []
        for index in range(self._form.spare_rows):
            width = 1 + (self._form.rows - 1).bit_length()
            assignments.append(Signal(width, name=f"spare{index}_assignment", reset_less=True))
            with m.If(is_selected & load.store & (load.row[:3] == index)):
                m.d.sync += assignments[-1].eq(load.data)
        return assignments


def resize(value: Value, width: int) -> Value:
    """The low `width` bits of an unsigned `value`."""
    return Cat(value, Const(0, width))[:width]


def _multiplex_store(load: LoadRequest, write: WritePort) -> WritePort:
    row = Mux(load.store, load.row, write.address[:ROW_ADDRESS_BITS])
    data = Mux(load.store, load.data[: len(write.data)], write.data)
    return WritePort(write.enable, Cat(row, write.address[ROW_ADDRESS_BITS:]), data)


def _match_spare_row(assignments: list[Signal], address: Value) -> tuple[Value, Value]:
    """Whether a spare row replaces `address`, and which."""
    matches = [
        assignment == Cat(1, resize(address, len(assignment) - 1)) for assignment in assignments
    ]
    indices = (Mux(match, index, 0) for index, match in enumerate(matches))
    return Cat(matches).any(), functools.reduce(operator.or_, indices)

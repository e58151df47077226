"""The addresses of a plan's memories: bank numbers on the load bus, and external byte ranges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hwgen.hardware.planner.memory_layout import (
    MemoryTable,
    StateLayout,
    count_row_beats,
    list_prefetch_layouts,
    list_state_banks,
    list_state_layouts,
)
from hwgen.hardware.planner.plan import Plan
from hwgen_common.formats.contents import group_banks
from hwgen_common.formats.memory_records import (
    BankExtent,
    ExternalImage,
    ExternalTable,
    MemoryRecord,
    StateBank,
    StateMemory,
)

# No AXI burst may cross a multiple of this many bytes.
_PAGE_BYTES = 4096
# The longest path from a row's read to its correction or to the status register.
_CHECK_LATENCY = 32


class ExternalRegion(NamedTuple):
    """The rows of one engine's `tables`, side by side, each padded to `row_beats` bus beats."""

    tables: list[MemoryTable]
    address: int
    row_beats: int
    fifo_rows: int

    @property
    def beats(self) -> int:
        return self.tables[0].rows * self.row_beats


@dataclass(frozen=True)
class MemoryMap:
    plan: Plan

    @cached_property
    def state_layouts(self) -> list[StateLayout]:
        return [layout for engine in self.plan.engines for layout in list_state_layouts(engine)]

    @cached_property
    def state_banks(self) -> tuple[StateBank, ...]:
        return list_state_banks(self.state_layouts)

    @cached_property
    def banks(self) -> tuple[BankExtent, ...]:
        return (*self.plan.banks, *self.state_banks)

    @cached_property
    def first_banks(self) -> dict[str, int]:
        """The number of each memory's first bank, by the memory's name."""
        return {bank.memory: number for number, bank in reversed(list(enumerate(self.banks)))}

    @cached_property
    def assignment_banks(self) -> dict[str, int]:
        """The bank number of each state memory's spare-row registers."""
        return {layout.name: n for n, layout in enumerate(self.state_layouts, len(self.banks))}

    @cached_property
    def external_regions(self) -> dict[int, ExternalRegion]:
        """By engine index."""
        regions, address = {}, 0
        for engine in self.plan.engines:
            if tables := [t for t in self.plan.tables if t.engine is engine and t.is_external]:
                fifo_rows = list_prefetch_layouts(tables)[0].form.rows
                region = ExternalRegion(tables, address, count_row_beats(tables), fifo_rows)
                regions[engine.index] = region
                address += -(-self._count_bytes(region) // _PAGE_BYTES) * _PAGE_BYTES
        return regions

    @cached_property
    def external_tables(self) -> tuple[ExternalTable, ...]:
        return tuple(
            ExternalTable(
                memory=table.name,
                first_row=0,
                first_bit=0,
                rows=table.rows,
                width=table.form.encoding.width,
                address=region.address,
                row_bytes=region.row_beats * self.plan.design.external_bus_bits // 8,
                row_offset=sum(earlier.form.encoding.width for earlier in region.tables[:index]),
            )
            for region in self.external_regions.values()
            for index, table in enumerate(region.tables)
        )

    @cached_property
    def memory_banks(self) -> dict[str, dict[int, BankExtent]]:
        """By memory name, its banks by their numbers. An external table counts as one bank."""
        return group_banks(self.banks, self.external_tables)

    @property
    def external_bytes(self) -> int:
        regions = self.external_regions.values()
        return max((region.address + self._count_bytes(region) for region in regions), default=0)

    @property
    def scan_cycles(self) -> int:
        """The cycles in which an idle core checks every row of every table."""
        forms = [table.form for table in self.plan.tables if not table.is_external]
        passes = (
            form.rows * (form.geometry.column_count if form.encoding.code == "scrub" else 1)
            for form in forms
            if form.encoding.has_check_bits
        )
        return max((cycles + _CHECK_LATENCY for cycles in passes), default=0)

    def create_record(self, fifo_banks: Sequence[BankExtent]) -> MemoryRecord:
        design = self.plan.design
        encodings = {table.name: table.form.encoding for table in self.plan.tables}
        encodings |= {layout.name: layout.form.encoding for layout in self.state_layouts}
        image = ExternalImage(
            file="mem/external.bin",
            bus_bits=design.external_bus_bits,
            size_bytes=self.external_bytes,
            cycles_per_beat=design.external_cycles_per_beat,
            tables=self.external_tables,
        )
        state_memories = tuple(
            StateMemory(
                name=layout.name,
                rows=layout.form.rows,
                value_bits=layout.buffer.value_bits,
                spare_rows=layout.form.spare_rows,
                assignment_bank=self.assignment_banks[layout.name],
                is_sequence_state=design.is_sequence_state(layout.buffer),
            )
            for layout in self.state_layouts
        )
        return MemoryRecord(
            protection=design.protection,
            self_test=design.has_self_test,
            scan_cycles=self.scan_cycles,
            placements=design.indexed_placements,
            corrections=dict(design.corrections),
            encodings=encodings,
            state_banks=self.state_banks,
            state_memories=state_memories,
            fifo_banks=tuple(fifo_banks),
            external=image if self.external_regions else None,
        )

    def _count_bytes(self, region: ExternalRegion) -> int:
        return region.beats * self.plan.design.external_bus_bits // 8

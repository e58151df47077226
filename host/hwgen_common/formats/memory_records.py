"""What a manifest records of each memory."""

from typing import Literal

from pydantic import Field

from hwgen_common.formats.records import Identifier, Record, RelativePath
from hwgen_common.formats.row_encoding import RowEncoding

Protection = Literal["none", "detect", "auto", "full"]
WeightStorage = Literal["auto", "on-chip", "external"]
Placement = Literal["block", "ultra", "external"]
Correction = Literal["scrub", "secded", "triplicate"]


class BankExtent(Record):
    """The cells of the memory `memory` that start at `first_row` and `first_bit`."""

    memory: Identifier
    first_row: int
    first_bit: int
    rows: int
    width: int


class Bank(BankExtent):
    """A bank of a table. Its number is its index in the manifest.

    `file` has a line of hexadecimal for each row. The host loads every bank of a `ram` design, and
    the `loadable` banks of any other.
    """

    file: RelativePath
    loadable: bool = False

    @property
    def name(self) -> str:
        """The name of its RTL instance."""
        return self.file.removeprefix("mem/").removesuffix(".mem")


class StateBank(BankExtent):
    """A bank of a memory that the core writes. Its number follows those of the tables' banks."""

    name: Identifier  # of its RTL instance


class StateMemory(Record):
    """A memory that the core writes. Its `spare_rows` follow its `rows`, in banks of their own.

    Row n of the write-only `assignment_bank` holds 2 × r + 1 while spare row n replaces row r.
    """

    name: Identifier
    rows: int
    value_bits: int
    spare_rows: int
    assignment_bank: int
    # A streaming core's memories with this flag hold all of a sequence's state, on the load bus.
    is_sequence_state: bool = False


class ExternalTable(BankExtent):
    """A table whose row n starts at bit `row_offset` of the byte `address` + n × `row_bytes`."""

    address: int
    row_bytes: int
    row_offset: int


class ExternalImage(Record):
    """The weights that the core reads through `m_axi`, from address 0."""

    file: RelativePath
    bus_bits: int
    size_bytes: int
    cycles_per_beat: float  # the planner's estimate of the memory's sustained rate
    tables: tuple[ExternalTable, ...] = ()


class MemoryRecord(Record):
    """The options of a design's memories. The defaults describe a version-1 design."""

    protection: Protection = "none"
    self_test: bool = False
    scan_cycles: int = 0  # for one background check of every row, while the core is idle
    # By synapse index, where the planner chose one.
    placements: dict[int, Placement] = Field(default_factory=dict)
    # By "<engine number>/<memory>", the choices of `auto`.
    corrections: dict[str, Correction] = Field(default_factory=dict)
    # By memory name.
    encodings: dict[str, RowEncoding] = Field(default_factory=dict)
    state_banks: tuple[StateBank, ...] = ()
    state_memories: tuple[StateMemory, ...] = ()
    # The self-test's banks in FIFOs and other memories without spare rows, from FIRST_FIFO_BANK.
    fifo_banks: tuple[BankExtent, ...] = ()
    external: ExternalImage | None = None

    @property
    def external_tables(self) -> tuple[ExternalTable, ...]:
        return self.external.tables if self.external else ()

    @property
    def requires_load(self) -> bool:
        """Whether weights are in UltraRAM or external memory, which no bitstream initialises."""
        return any(placement != "block" for placement in self.placements.values())

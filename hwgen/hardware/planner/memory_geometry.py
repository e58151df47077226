"""The physical form of a memory: its banks, and the FPGA resource that implements each bank."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from hwgen_common.formats.registers import ROW_BITS

# One UltraRAM deep. With ROW_BITS, a bank stays under Vivado's limit of 2^20 bits per variable.
BANK_ROWS = 4096
LUT_ROWS = 64
# Eight LUTs form a RAM of 64 rows of this many bits, or of 32 rows of twice as many.
LUT_RAM_BITS = 7

MemoryStyle = Literal["auto", "distributed", "block", "ultra"]


class StateBuffer(NamedTuple):
    """A RAM that an engine writes and reads, such as its membranes or a line buffer."""

    name: str  # unique in the engine
    role: str
    rows: int
    width: int
    value_bits: int


class BankSlice(NamedTuple):
    first_row: int
    first_bit: int
    rows: int
    width: int


@dataclass(frozen=True, slots=True)
class MemoryGeometry:
    """A memory of `rows` × `width` cells. `allow_ultra` permits UltraRAM where it is efficient."""

    rows: int
    width: int
    writable: bool = True
    allow_ultra: bool = False
    family: str = "xcup"

    @property
    def column_count(self) -> int:
        """Banks side by side in a row."""
        return -(-self.width // ROW_BITS)

    @property
    def bank_rows(self) -> int:
        """A ROM that is too shallow for block RAM is split into banks of one LUT per column."""
        is_small = self.rows <= 2 * LUT_ROWS or self.rows * self.width <= 1024
        return LUT_ROWS if is_small and not self.writable else BANK_ROWS

    def list_banks(self) -> list[BankSlice]:
        depth = self.bank_rows
        return [
            BankSlice(row, bit, min(depth, self.rows - row), min(ROW_BITS, self.width - bit))
            for row in range(0, self.rows, depth)
            for bit in range(0, self.width, ROW_BITS)
        ]

    def select_style(self, rows: int, width: int) -> MemoryStyle:
        """The `ram_style` or `rom_style` of a bank of this memory."""
        if not self.writable:
            return "auto" if rows <= LUT_ROWS else "block"
        if self.allow_ultra and rows > BANK_ROWS // 4 and width >= 36:
            return "ultra"
        if rows > 2 * LUT_ROWS and rows * max(width, LUT_RAM_BITS) > 4096:
            return "block"
        # With "auto", synthesis uses block RAM that the plan has not counted. An ECP5's
        # distributed RAM is too shallow to require.
        return "auto" if self.family == "ecp5" else "distributed"

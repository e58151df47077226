"""Faults in the cells of memory banks, by bank number, as [row, word] 32-bit words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from hwgen_common.formats.contents import join_banks
from hwgen_common.formats.memory_records import BankExtent


class StuckBits(NamedTuple):
    """The cells in `mask` always read as in `value`, which is 0 elsewhere."""

    mask: np.ndarray
    value: np.ndarray


StuckCells = Mapping[int, StuckBits]


@dataclass(frozen=True)
class CellFaults:
    """Permanent `stuck` cells, and `upsets`: cells that are inverted once.

    An array may have fewer rows or words than its bank.
    """

    stuck: StuckCells = field(default_factory=dict)
    upsets: Mapping[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def create_upset(cls, bank: int, row: int, bit: int) -> Self:
        return cls(upsets={bank: _mark_cell(row, bit)})

    @classmethod
    def create_stuck_cell(cls, bank: int, row: int, bit: int, value: int) -> Self:
        mask = _mark_cell(row, bit)
        return cls(stuck={bank: StuckBits(mask, mask * bool(value))})


def count_stuck_cells(cells: StuckCells) -> int:
    return sum(int(np.unpackbits(bits.mask.view(np.uint8)).sum()) for bits in cells.values())


def join_stuck_cells(cells: StuckCells, banks: Mapping[int, BankExtent]) -> StuckBits:
    """The stuck cells of the memory that `banks` form, as [row, bit] arrays."""
    faulty = {number: cells[number] for number in banks.keys() & cells.keys()}
    return StuckBits(
        join_banks({number: bits.mask for number, bits in faulty.items()}, banks),
        join_banks({number: bits.value for number, bits in faulty.items()}, banks),
    )


def _mark_cell(row: int, bit: int) -> np.ndarray:
    words = np.zeros((row + 1, bit // 32 + 1), np.uint32)
    words[row, -1] = 1 << bit % 32
    return words

"""How a row of data is stored in a row of cells: redundant copies, a bypass flag and check bits.

The payload of a row is each copy of the data in turn, then the cells of the bypass flag. The data
is the XOR of its copies, and the flag is the XOR of its cells, so one fault-free cell per bit is
enough to store any value. A row whose flag is set is neither checked nor corrected.

Rows are [row, bit] arrays of 0 and 1 here.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwgen_common.formats.registers import ROW_BITS

# "parity": check cells follow the payload, and bits of equal index modulo `parity_bits` XOR to 0.
# "sums": no check bits; the engine compares its weighted sums with a table of checksums.
# "secded" and "scrub": each bank holds one Hsiao codeword, check bits first. "secded" is corrected
# on every read; "scrub" is checked on every read, and corrected in the background.
Code = Literal["none", "parity", "sums", "scrub", "secded"]

MAX_PARITY_BITS = 8  # divides ROW_BITS, so that the banks of a row can be XORed together
SECDED_DATA_BITS = 207  # with its 9 check bits, one bank row
# With 30 % of cells stuck, all 16 cells of a flag are stuck in one row of 230 million.
BYPASS_CELLS = 16
_PARITY_COPIES = 4


@dataclass(frozen=True, slots=True)
class RowEncoding:
    """A `repairable` encoding can be made consistent with stuck cells anywhere in the row.

    A row of several banks must have MAX_PARITY_BITS.
    """

    data_bits: int
    code: Code = "none"
    copies: int = 1
    repairable: bool = False
    parity_bits: int = MAX_PARITY_BITS

    @property
    def is_secded(self) -> bool:
        return self.code in ("scrub", "secded")

    @property
    def has_check_bits(self) -> bool:
        return self.is_secded or self.code == "parity"

    @property
    def bypass_cells(self) -> int:
        return BYPASS_CELLS * (self.repairable and self.has_check_bits)

    @property
    def payload_bits(self) -> int:
        return self.data_bits * self.copies + self.bypass_cells

    @property
    def codeword_data_bits(self) -> int:
        return min(self.payload_bits, SECDED_DATA_BITS)

    @property
    def width(self) -> int:
        """The cells in a row."""
        if self.is_secded:
            codeword_count = -(-self.payload_bits // SECDED_DATA_BITS)
            return self.payload_bits + codeword_count * count_check_bits(self.codeword_data_bits)
        if self.code == "parity":
            return self.payload_bits + self.parity_bits * (_PARITY_COPIES if self.repairable else 1)
        return self.payload_bits

    def list_payload_cells(self) -> np.ndarray:
        """The cell index of each payload bit."""
        indices = np.arange(self.payload_bits)
        if not self.is_secded:
            return indices
        codewords, offsets = np.divmod(indices, SECDED_DATA_BITS)
        return codewords * ROW_BITS + count_check_bits(self.codeword_data_bits) + offsets

    def extract_payload(self, cells: np.ndarray) -> np.ndarray:
        return (
            cells[:, self.list_payload_cells()] if self.is_secded else cells[:, : self.payload_bits]
        )

    def split_copies(self, cells: np.ndarray) -> np.ndarray:
        """The [row, copy, bit] cells that hold the data."""
        copies = self.extract_payload(cells)[:, : self.data_bits * self.copies]
        return copies.reshape(len(cells), self.copies, self.data_bits)

    def decode(self, cells: np.ndarray) -> np.ndarray:
        """The data in `cells`, without error correction."""
        return np.bitwise_xor.reduce(self.split_copies(cells), axis=1)

    def encode(self, data: np.ndarray) -> np.ndarray:
        """The cells of a fault-free memory: the first copy holds `data`, and the others zeros."""
        return self.encode_payload(_pad_columns(data, self.payload_bits))

    def encode_payload(self, payload: np.ndarray) -> np.ndarray:
        if self.is_secded:
            starts = range(0, self.payload_bits, SECDED_DATA_BITS)
            parts = (payload[:, start : start + SECDED_DATA_BITS] for start in starts)
            return np.hstack([self._encode_codeword(part) for part in parts])
        cells = _pad_columns(payload, self.width)
        if self.code == "parity":
            check_cells = self.payload_bits + np.arange(self.parity_bits)
            cells[:, check_cells] = self.compute_parity(cells)[:, check_cells % self.parity_bits]
        return cells

    def compute_parity(self, cells: np.ndarray) -> np.ndarray:
        """The XOR of each row's cells, by their index modulo `parity_bits`."""
        group_count = self.parity_bits
        padded = _pad_columns(cells, -(-self.width // group_count) * group_count)
        return np.stack(
            [np.bitwise_xor.reduce(padded[:, n::group_count], axis=1) for n in range(group_count)],
            1,
        )

    def _encode_codeword(self, data: np.ndarray) -> np.ndarray:
        check_bits = count_check_bits(self.codeword_data_bits)
        columns = list_syndromes(check_bits)[check_bits : check_bits + data.shape[1]]
        syndromes = np.bitwise_xor.reduce(data * np.array(columns, np.uint16), axis=1)
        return np.hstack([(syndromes[:, None] >> np.arange(check_bits) & 1).astype(np.uint8), data])


def count_check_bits(data_bits: int) -> int:
    """The check bits of a SECDED code for `data_bits`."""
    return next(count for count in itertools.count(3) if 2 ** (count - 1) - count >= data_bits)


@functools.cache
def list_syndromes(check_bits: int) -> tuple[int, ...]:
    """The syndrome of an error in each cell of a codeword: the columns of Hsiao's matrix."""
    odd_weight = (value for value in range(1 << check_bits) if value.bit_count() % 2)
    return tuple(sorted(odd_weight, key=int.bit_count))


def _pad_columns(rows: np.ndarray, width: int) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, width - rows.shape[1]))) if width > rows.shape[1] else rows

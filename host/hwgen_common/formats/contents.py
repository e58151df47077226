"""The values in a design's memory banks, as arrays, as files and as register writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hwgen_common.errors import HwgenError, wrap_validation_errors
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.memory_records import Bank, BankExtent, ExternalTable
from hwgen_common.formats.registers import MemoryCommand, Register

# Where cells are listed by bank number, each external table counts as one bank, from this number.
FIRST_EXTERNAL_TABLE = 1 << 20


@dataclass(frozen=True)
class Contents:
    """For each bank of a manifest, its [row, word] 32-bit words, the low word first.

    A load skips `fixed_banks`, which the bitstream initialises. `external` is the image of the
    external memory. `spare_assignments` has the words of each assignment bank, by its number.
    """

    hash: str
    banks: tuple[np.ndarray, ...]
    fixed_banks: frozenset[int] = frozenset()
    external: np.ndarray | None = None
    spare_assignments: Mapping[int, np.ndarray] = field(default_factory=dict)


def format_bank(words: np.ndarray, width: int) -> bytes:
    """A bank as `$readmemh` reads it."""
    digits = np.frombuffer(words[:, ::-1].astype(">u4").tobytes().hex().encode(), np.uint8)
    lines = digits.reshape(len(words), -1)[:, (-width) // 4 :]
    return np.pad(lines, ((0, 0), (0, 1)), constant_values=ord("\n")).tobytes()


def read_bank(build_directory: Path, bank: Bank) -> np.ndarray:
    path = build_directory / bank.file
    word_count = -(-bank.width // 32)
    with wrap_validation_errors(path):
        lines = path.read_text().split()
        data = bytes.fromhex("".join(line.zfill(8 * word_count) for line in lines))
    if len(lines) != bank.rows or len(data) != bank.rows * word_count * 4:
        raise HwgenError(f"{path} should hold {bank.rows} rows of {bank.width} bits; build again")
    return np.frombuffer(data, ">u4").reshape(bank.rows, word_count)[:, ::-1].astype(np.uint32)


def read_contents(build_directory: Path, manifest: Manifest) -> Contents:
    external = None
    if image := manifest.memory.external:
        path = build_directory / image.file
        with wrap_validation_errors(path):
            external = np.fromfile(path, np.uint8)
        if len(external) != image.size_bytes:
            raise HwgenError(f"{path} should hold {image.size_bytes} bytes; build again")
    banks = tuple(read_bank(build_directory, bank) for bank in manifest.banks)
    fixed_banks = list_fixed_banks(manifest.banks, manifest.fault_masks)
    return Contents(manifest.contents_hash, banks, fixed_banks, external)


def list_fixed_banks(banks: Sequence[Bank], fault_masks: str) -> frozenset[int]:
    return frozenset(
        n for n, bank in enumerate(banks) if fault_masks != "ram" and not bank.loadable
    )


def list_all_banks(manifest: Manifest) -> tuple[BankExtent, ...]:
    """The banks of the tables and of the state memories, in the order of their numbers."""
    return (*manifest.banks, *manifest.memory.state_banks)


def number_banks(
    banks: Sequence[BankExtent], external_tables: Sequence[ExternalTable] = ()
) -> dict[int, BankExtent]:
    return dict(enumerate(banks)) | dict(enumerate(external_tables, FIRST_EXTERNAL_TABLE))


def group_banks(
    banks: Sequence[BankExtent], external_tables: Sequence[ExternalTable] = ()
) -> dict[str, dict[int, BankExtent]]:
    """By memory name, its banks by their numbers."""
    groups: dict[str, dict[int, BankExtent]] = {}
    for number, bank in number_banks(banks, external_tables).items():
        groups.setdefault(bank.memory, {})[number] = bank
    return groups


def split_cells(cells: np.ndarray, banks: Mapping[int, BankExtent]) -> dict[int, np.ndarray]:
    """A memory's [row, bit] cells as the words of each of its `banks`."""
    return {number: pack_bits(cells[_get_slices(bank)]) for number, bank in banks.items()}


def join_banks(words: Mapping[int, np.ndarray], banks: Mapping[int, BankExtent]) -> np.ndarray:
    """The inverse of `split_cells`. A bank that `words` lacks is zeros."""
    last = banks[max(banks)]
    cells = np.zeros((last.first_row + last.rows, last.first_bit + last.width), np.uint8)
    for number in banks.keys() & words.keys():
        as_bytes = np.ascontiguousarray(words[number], "<u4").view(np.uint8)
        cells[_get_slices(banks[number])] = np.unpackbits(
            as_bytes, 1, banks[number].width, "little"
        )
    return cells


def read_external_table(image: np.ndarray, table: ExternalTable) -> np.ndarray:
    """The [row, word] words of `table` in the bytes of an external `image`."""
    cells = np.unpackbits(_get_external_rows(image, table), 1, bitorder="little")
    return pack_bits(cells[:, table.row_offset :][:, : table.width])


def write_external_table(image: np.ndarray, table: ExternalTable, words: np.ndarray) -> None:
    rows = _get_external_rows(image, table)
    cells = np.unpackbits(rows, 1, bitorder="little")
    cells[:, table.row_offset :][:, : table.width] = join_banks({0: words}, {0: table})
    rows[:] = np.packbits(cells, 1, "little")


def pack_bits(cells: np.ndarray, word_bits: int = 32) -> np.ndarray:
    """[row, bit] cells as 32-bit words, with each row padded to a multiple of `word_bits`."""
    padded = np.zeros((len(cells), -(-cells.shape[1] // word_bits) * word_bits), np.uint8)
    padded[:, : cells.shape[1]] = cells
    return np.packbits(padded, 1, "little").view("<u4")


def build_store_writes(
    bank: int, first_row: int, words: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The register offsets and values that store [row, word] `words` in a loadable bank."""
    row_offsets = [*(Register.MEMORY_DATA + 4 * np.arange(words.shape[1])), Register.MEMORY_COMMAND]
    row_values = np.pad(words, ((0, 0), (0, 1)), constant_values=MemoryCommand.STORE)
    offsets = np.r_[Register.MEMORY_BANK, Register.MEMORY_ROW, np.tile(row_offsets, len(words))]
    return offsets.astype(np.uint32), np.r_[bank, first_row, row_values.ravel()].astype(np.uint32)


def _get_external_rows(image: np.ndarray, table: ExternalTable) -> np.ndarray:
    return image[table.address :][: table.rows * table.row_bytes].reshape(table.rows, -1)


def _get_slices(bank: BankExtent) -> tuple[slice, slice]:
    return (
        slice(bank.first_row, bank.first_row + bank.rows),
        slice(bank.first_bit, bank.first_bit + bank.width),
    )

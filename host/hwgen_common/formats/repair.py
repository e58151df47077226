"""Arranging a design's contents around the stuck cells of one device."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hwgen_common.errors import DeviceError
from hwgen_common.formats.cell_faults import StuckBits, StuckCells, join_stuck_cells
from hwgen_common.formats.contents import (
    FIRST_EXTERNAL_TABLE,
    Contents,
    group_banks,
    join_banks,
    list_all_banks,
    read_external_table,
    split_cells,
    write_external_table,
)
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.memory_records import BankExtent, StateMemory
from hwgen_common.formats.registers import FIRST_FIFO_BANK
from hwgen_common.formats.row_encoding import RowEncoding


def adapt_contents(contents: Contents, manifest: Manifest, cells: StuckCells) -> Contents:
    """`contents` as the device can hold them: they read back exactly and pass every check.

    A data bit changes only if it is stuck in every copy. The hash is kept. Raises DeviceError if a
    state memory has more faulty rows than spare ones, or a FIFO has any.
    """
    for number, bank in enumerate(manifest.memory.fifo_banks, FIRST_FIFO_BANK):
        if number in cells:
            raise DeviceError(
                f"{bank.memory} cannot be repaired: it has stuck cells, and no spare rows; a build "
                "with protect='full' keeps three copies of it"
            )

    def adapt_table(
        words: Mapping[int, np.ndarray], banks: Mapping[int, BankExtent]
    ) -> dict[int, np.ndarray]:
        name = next(iter(banks.values())).memory
        encoding = manifest.memory.encodings[name]
        data = encoding.decode(join_banks(words, banks))
        return split_cells(
            _encode_around_faults(name, encoding, data, join_stuck_cells(cells, banks)), banks
        )

    words = dict(enumerate(contents.banks))
    for banks in group_banks(manifest.banks).values():
        if banks.keys() & cells.keys():
            words |= adapt_table(words, banks)
    image = None if contents.external is None else contents.external.copy()
    for number, table in enumerate(manifest.memory.external_tables, FIRST_EXTERNAL_TABLE):
        if number in cells and image is not None:
            adapted = adapt_table({number: read_external_table(image, table)}, {number: table})
            write_external_table(image, table, adapted[number])
    memories = group_banks(list_all_banks(manifest))
    assignments = {
        memory.assignment_bank: _assign_spare_rows(
            memory, join_stuck_cells(cells, memories[memory.name]).mask
        )
        for memory in manifest.memory.state_memories
    }
    return replace(
        contents, banks=tuple(words.values()), external=image, spare_assignments=assignments
    )


def find_residual_faults(encoding: RowEncoding, stuck: StuckBits) -> StuckBits:
    """The [row, bit] data bits that are stuck in every copy."""
    mask = np.bitwise_and.reduce(encoding.split_copies(stuck.mask), axis=1)
    return StuckBits(mask, encoding.decode(stuck.value) & mask)


def _encode_around_faults(
    name: str, encoding: RowEncoding, data: np.ndarray, stuck: StuckBits
) -> np.ndarray:
    payload_mask, payload = (encoding.extract_payload(bits).copy() for bits in stuck)
    first_bypass_cell = encoding.data_bits * encoding.copies
    _solve_xor(payload[:, :first_bypass_cell], payload_mask[:, :first_bypass_cell], data)
    if not encoding.bypass_cells:
        return payload
    flag_cells, flag_mask = payload[:, first_bypass_cell:], payload_mask[:, first_bypass_cell:]
    _solve_xor(flag_cells, flag_mask, np.zeros((len(data), 1), np.uint8))
    cells = encoding.encode_payload(payload)
    if encoding.code == "parity":
        check = np.s_[:, encoding.payload_bits :]
        parity = cells[check][:, : encoding.parity_bits].copy()
        cells[check] = stuck.value[check]
        _solve_xor(cells[check], stuck.mask[check], parity)
        is_inconsistent = encoding.compute_parity(cells).max(axis=1)
    else:
        is_inconsistent = ((cells ^ stuck.value) & stuck.mask).max(axis=1)
    is_unsolved = _solve_xor(flag_cells, flag_mask, is_inconsistent[:, None])
    for row in np.flatnonzero(is_unsolved[:, 0] & is_inconsistent)[:1]:
        raise DeviceError(f"row {row} of {name} cannot be repaired: its check cells are all stuck")
    cells[:, encoding.list_payload_cells()[first_bypass_cell:]] = flag_cells
    return cells & ~stuck.mask | stuck.value


def _solve_xor(cells: np.ndarray, mask: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Invert `cells` outside `mask` so that their copies XOR to `target`; return where none can."""
    width = target.shape[1]
    copies = [np.s_[:, start : start + width] for start in range(0, cells.shape[1], width)]
    difference = target.copy()
    for copy in copies:
        difference ^= cells[copy]
    for copy in copies:
        cells[copy] ^= difference & ~mask[copy]
        difference &= mask[copy]
    return difference


def _assign_spare_rows(memory: StateMemory, stuck_mask: np.ndarray) -> np.ndarray:
    is_faulty = stuck_mask.max(axis=1) != 0
    faulty_rows = np.flatnonzero(is_faulty[: memory.rows])
    spare_rows = np.flatnonzero(~is_faulty[memory.rows :])
    if len(faulty_rows) > len(spare_rows):
        raise DeviceError(
            f"{memory.name} cannot be repaired: it has {len(faulty_rows)} faulty rows, and "
            f"{len(spare_rows)} fault-free spare rows"
        )
    words = np.zeros((memory.spare_rows, 1), np.uint32)
    words[spare_rows[: len(faulty_rows)], 0] = 2 * faulty_rows + 1
    return words

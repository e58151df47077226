"""Saving and restoring the membranes of an idle streaming core, through its load bus."""

from collections.abc import Mapping

import numpy as np

from hwgen_common.formats.contents import (
    build_store_writes,
    group_banks,
    join_banks,
    list_all_banks,
    split_cells,
)
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.memory_records import StateMemory
from hwgen_host import core_access
from hwgen_host.transports.base import Transport

# By memory name, its [row, bit] cells. They are independent of the assignment of spare rows.
Membranes = dict[str, np.ndarray]
SpareAssignments = Mapping[int, np.ndarray]

# About 1 µs, as a read through PCIe takes.
_REGISTER_READ_CYCLES = 250


def estimate_transfer_cycles(manifest: Manifest) -> int:
    """Return the duration of a save and a restore, which the save's reads dominate."""
    names = {memory.name for memory in _list_membrane_memories(manifest)}
    banks = (bank for bank in manifest.memory.state_banks if bank.memory in names)
    return _REGISTER_READ_CYCLES * sum(bank.rows * -(-bank.width // 32) for bank in banks)


def read_membranes(
    link: Transport, manifest: Manifest, assignments: SpareAssignments
) -> Membranes | None:
    """Return None if a delay holds part of the state, or if a row fails its check bits."""
    if any(engine.kind == "delay" for engine in manifest.engines):
        return None
    memories, membranes = group_banks(list_all_banks(manifest)), {}
    for memory in _list_membrane_memories(manifest):
        banks, encoding = memories[memory.name], manifest.memory.encodings[memory.name]
        words = {}
        for number, bank in banks.items():
            word_count = -(-bank.width // 32)
            rows = [core_access.read_row(link, number, row, word_count) for row in range(bank.rows)]
            words[number] = np.array(rows, np.uint32)
        cells = join_banks(words, banks)[_map_rows(memory, assignments)]
        if not np.array_equal(encoding.encode(encoding.decode(cells)), cells):
            return None
        membranes[memory.name] = cells
    return membranes


def write_membranes(
    link: Transport, manifest: Manifest, assignments: SpareAssignments, membranes: Membranes
) -> None:
    memories = group_banks(list_all_banks(manifest))
    for memory in _list_membrane_memories(manifest):
        rows = membranes[memory.name]
        cells = np.zeros((memory.rows + memory.spare_rows, rows.shape[1]), np.uint8)
        cells[_map_rows(memory, assignments)] = rows
        for number, words in split_cells(cells, memories[memory.name]).items():
            link.write_registers(*build_store_writes(number, 0, words))


def _list_membrane_memories(manifest: Manifest) -> list[StateMemory]:
    return [memory for memory in manifest.memory.state_memories if memory.is_sequence_state]


def _map_rows(memory: StateMemory, assignments: SpareAssignments) -> np.ndarray:
    """Return the physical row of each logical row."""
    rows = np.arange(memory.rows)
    for spare_row, (assignment,) in enumerate(assignments.get(memory.assignment_bank, ())):
        if assignment & 1:
            rows[assignment >> 1] = memory.rows + spare_row
    return rows

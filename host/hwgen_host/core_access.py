"""Access to a core through its registers: its identity, its memories and its error status."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hwgen_common.errors import DeviceError, HwgenError
from hwgen_common.formats.contents import Contents, build_store_writes
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.registers import (
    MAGIC,
    PROTOCOL_VERSION,
    Control,
    MemoryCommand,
    Register,
    Status,
)
from hwgen_host.transports.base import Transport

EMPTY = "0" * 16
# Reads are a thousand times slower than writes on some links, so by default a load reads back only
# this many rows of each bank.
_SAMPLED_ROW_COUNT = 4


class ErrorStatus(NamedTuple):
    memory_error: bool
    bus_error: bool
    corrected: int
    uncorrected: int
    engines: tuple[int, ...]  # the numbers, modulo 32, of those with uncorrected errors


def check_identity(link: Transport, manifest: Manifest) -> None:
    if (magic := link.read_register(Register.MAGIC)) != MAGIC:
        raise DeviceError(
            f"no hwgen core answers on the device (MAGIC reads {magic:#010x}); program it with "
            "the build directory's bitstream"
        )
    if (version := link.read_register(Register.VERSION)) != PROTOCOL_VERSION:
        raise DeviceError(
            f"the device uses protocol {version}, and this hwgen {PROTOCOL_VERSION}; build again"
        )
    if (structure_hash := _read_hash(link, Register.STRUCTURE_LOW)) != manifest.structure_hash:
        raise DeviceError(
            f"the device holds the design {structure_hash}, and the build directory "
            f"{manifest.structure_hash}; program it with this directory's bitstream"
        )


def check_loadable(manifest: Manifest) -> None:
    """Refuse a design that cannot run another model."""
    if manifest.fault_masks != "ram":
        raise HwgenError(
            f"this design's weights are fixed (fault_masks={manifest.fault_masks!r}); build with "
            "fault_masks='ram' to load models into it"
        )


def requires_load(manifest: Manifest) -> bool:
    """Whether the design has memories that are empty until the host loads them."""
    return manifest.fault_masks == "ram" or manifest.memory.requires_load


def read_contents_hash(link: Transport) -> str:
    return _read_hash(link, Register.CONTENTS_LOW)


def invalidate_contents(link: Transport) -> None:
    """Mark the memories as empty, which also disables their checks."""
    _write_hash(link, EMPTY)


def load_contents(
    link: Transport,
    contents: Contents,
    *,
    check_all: bool = False,
    on_progress: Callable[[int], object] | None = None,
) -> int:
    """Fill the memories, reset the core and its errors, and return how many rows were read back.

    `on_progress` gets the row count of each bank twice: once written, and once checked.
    """
    banks = {n: words for n, words in enumerate(contents.banks) if n not in contents.fixed_banks}
    # An interrupted load must not be identified as either model.
    invalidate_contents(link)
    if contents.external is not None:
        link.write_external_memory(contents.external)
    for bank, words in contents.spare_assignments.items():
        link.write_registers(*build_store_writes(bank, 0, words))
    for bank, words in banks.items():
        link.write_registers(*build_store_writes(bank, 0, words))
        if on_progress:
            on_progress(len(words))
    # Reading back after the last write also detects a write to the wrong bank.
    checked_row_count = 0
    for bank, words in banks.items():
        row_count = len(words) if check_all else min(len(words), _SAMPLED_ROW_COUNT)
        for row in np.linspace(0, len(words) - 1, row_count).round().astype(int):
            if read_row(link, bank, row, words.shape[1]) != words[row].tolist():
                raise DeviceError(
                    f"bank {bank}, row {row} of the device's memory reads back wrongly; check the "
                    "link and the design's timing, or run the self-test"
                )
        checked_row_count += row_count
        if on_progress:
            on_progress(len(words))
    # A recurrent loop computes its first step right after a reset, so it has used the old contents.
    link.reset()
    clear_errors(link)
    _write_hash(link, contents.hash)
    if (device_hash := read_contents_hash(link)) != contents.hash:
        raise DeviceError(
            f"the device was built for the weights {device_hash}, not {contents.hash}; program it "
            "with the build directory's bitstream"
        )
    return checked_row_count


def read_row(link: Transport, bank: int, row: int, word_count: int) -> list[int]:
    offsets = [Register.MEMORY_BANK, Register.MEMORY_ROW, Register.MEMORY_COMMAND]
    write_registers(link, offsets, [bank, row, MemoryCommand.FETCH])
    return read_words(link, Register.MEMORY_DATA, word_count)


def has_memory_error(link: Transport) -> bool:
    """Whether any result since `clear_errors` may have used a corrupted value."""
    return bool(link.read_register(Register.STATUS) & Status.MEMORY_ERROR)


def read_error_status(link: Transport) -> ErrorStatus:
    status = link.read_register(Register.STATUS)
    corrected, uncorrected, engine_bits = read_words(link, Register.CORRECTED_ERRORS, 3)
    return ErrorStatus(
        memory_error=bool(status & Status.MEMORY_ERROR),
        bus_error=bool(status & Status.BUS_ERROR),
        corrected=corrected,
        uncorrected=uncorrected,
        engines=tuple(number for number in range(32) if engine_bits >> number & 1),
    )


def clear_errors(link: Transport) -> None:
    write_registers(link, [Register.CONTROL], [Control.CLEAR_ERRORS])


def wait_for_scan(link: Transport, manifest: Manifest) -> None:
    """Wait until the idle core has checked, and where it can has corrected, every row once."""
    if not (scan_cycles := manifest.memory.scan_cycles):
        return
    start = link.read_register(Register.CYCLES)
    # A register read takes more than one cycle.
    for _ in range(scan_cycles):
        if (link.read_register(Register.CYCLES) - start) % 2**32 >= scan_cycles:
            return
    raise DeviceError("the device's cycle counter has stopped")


def read_words(link: Transport, first_offset: int, word_count: int) -> list[int]:
    return [link.read_register(first_offset + 4 * word) for word in range(word_count)]


def write_registers(link: Transport, offsets: Sequence[int], values: Sequence[int]) -> None:
    link.write_registers(np.array(offsets, np.uint32), np.array(values, np.uint32))


def _read_hash(link: Transport, low_offset: int) -> str:
    return f"{link.read_register(low_offset + 4):08x}{link.read_register(low_offset):08x}"


def _write_hash(link: Transport, digits: str) -> None:
    halves = [int(digits[8:], 16), int(digits[:8], 16)]
    write_registers(link, [Register.CONTENTS_LOW, Register.CONTENTS_HIGH], halves)

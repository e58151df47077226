"""Running the core's March test over every bank, and reading its log of failed reads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.cell_faults import StuckBits, StuckCells
from hwgen_common.formats.contents import (
    FIRST_EXTERNAL_TABLE,
    list_all_banks,
    pack_bits,
    read_external_table,
)
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.memory_records import BankExtent, ExternalImage
from hwgen_common.formats.registers import (
    EXPECTED_ONES_BIT,
    EXTERNAL_COLUMN_BITS,
    EXTERNAL_PAGE_BEATS,
    FIRST_EXTERNAL_BANK,
    FIRST_FIFO_BANK,
    ROW_BITS,
    ROW_WORDS,
    MemoryCommand,
    Register,
    Status,
)
from hwgen_host import core_access
from hwgen_host.transports.base import Transport

# March X makes six accesses to each row, and may log three reads. External reads take longer.
_MAX_POLLS_PER_ROW = 64
_DRAIN_POLLS = 4096
_LOG_MEMORY = "control_march_test_log_storage"
# The external memory is read after a write of zeros, of ones, and of an address pattern.
_EXTERNAL_PASSES = 3


class SelfTestResult(NamedTuple):
    cells: StuckCells  # of the banks that have any
    cycles: int  # of the core's clock, the host's reads of the log included


def check_self_test(manifest: Manifest) -> None:
    if not manifest.memory.self_test:
        cause = "was built by an earlier hwgen" if manifest.fault_masks == "ram" else "is read-only"
        raise HwgenError(
            f"this design has no self-test, because it {cause}; build with fault_masks='ram'"
        )


def count_tested_rows(manifest: Manifest) -> int:
    external_rows = sum(
        bank.rows for bank in _list_external_banks(manifest.memory.external).values()
    )
    return (
        sum(bank.rows for bank in _list_chip_banks(manifest).values())
        + _EXTERNAL_PASSES * external_rows
    )


def run_self_test(
    link: Transport, manifest: Manifest, on_progress: Callable[[int], object] | None = None
) -> SelfTestResult:
    """Test every cell of every memory. This erases them, so the core needs a load after it.

    `on_progress` gets the row count of each tested bank, up to `count_tested_rows` in all.
    """
    check_self_test(manifest)
    link.reset()
    core_access.invalidate_contents(link)
    tester, cells = _BankTester(link, on_progress), {}
    for number, bank in _list_chip_banks(manifest).items():
        ones = _fill_row(bank, 1)
        stuck_high, stuck_low = np.zeros((2, bank.rows, len(ones)), np.uint32)
        for row, expected_ones, words in tester.test_bank(number, bank, ones):
            if expected_ones:
                stuck_low[row] |= words ^ ones
            else:
                stuck_high[row] |= words
        cells[number] = StuckBits(stuck_high | stuck_low, stuck_high)
    if manifest.memory.external:
        cells |= _test_external_memory(tester, manifest.memory.external)
    return SelfTestResult({n: bits for n, bits in cells.items() if bits.mask.any()}, tester.cycles)


class _BankTester:
    def __init__(self, link: Transport, on_progress: Callable[[int], object] | None) -> None:
        self.link, self._on_progress, self.cycles = link, on_progress, 0

    def test_bank(
        self, number: int, bank: BankExtent, pattern: np.ndarray
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """The row, the expected bit and the data of each failed read, until the test ends."""
        link, start = self.link, self.link.read_register(Register.CYCLES)
        offsets: list[int] = [Register.MEMORY_BANK, Register.MEMORY_ROW]
        offsets += [Register.MEMORY_DATA + 4 * word for word in range(ROW_WORDS)]
        core_access.write_registers(
            link,
            [*offsets, Register.MEMORY_COMMAND],
            [
                number,
                bank.rows - 1,
                *np.pad(pattern, (0, ROW_WORDS - len(pattern))),
                MemoryCommand.TEST,
            ],
        )
        # Each poll takes at least one cycle, or removes one entry.
        for _ in range(bank.rows * _MAX_POLLS_PER_ROW + _DRAIN_POLLS):
            status = link.read_register(Register.STATUS)
            if status & Status.TEST_LOG_VALID:
                entry = link.read_register(Register.TEST_LOG_ROW)
                expected_ones, row = divmod(entry, 1 << EXPECTED_ONES_BIT)
                if bank.memory == _LOG_MEMORY or row >= bank.rows:
                    raise DeviceError("the device cannot be tested: the self-test's log is faulty")
                words = core_access.read_words(link, Register.TEST_LOG_DATA, len(pattern))
                core_access.write_registers(
                    link, [Register.MEMORY_COMMAND], [MemoryCommand.NEXT_LOG_ENTRY]
                )
                yield row, expected_ones, np.array(words, np.uint32)
            elif not status & Status.TEST_BUSY:
                break
        else:
            raise DeviceTimeout(f"the self-test of bank {number} ({bank.memory}) did not complete")
        self.cycles += (link.read_register(Register.CYCLES) - start) % 2**32
        if self._on_progress:
            self._on_progress(bank.rows)


def _fill_row(bank: BankExtent, bit: int) -> np.ndarray:
    return pack_bits(np.full((1, bank.width), bit, np.uint8))[0]


def _list_chip_banks(manifest: Manifest) -> dict[int, BankExtent]:
    """The FIFOs come first, because the log is one of them."""
    fifo_banks = dict(enumerate(manifest.memory.fifo_banks, FIRST_FIFO_BANK))
    return fifo_banks | dict(enumerate(list_all_banks(manifest)))


def _list_external_banks(image: ExternalImage | None) -> dict[int, BankExtent]:
    """The banks of the image as a memory with one row per beat."""
    if image is None:
        return {}
    beat_count = image.size_bytes * 8 // image.bus_bits
    return {
        FIRST_EXTERNAL_BANK + (page << EXTERNAL_COLUMN_BITS) + column: BankExtent(
            memory="external",
            first_row=beat,
            first_bit=bit,
            rows=min(EXTERNAL_PAGE_BEATS, beat_count - beat),
            width=min(ROW_BITS, image.bus_bits - bit),
        )
        for page, beat in enumerate(range(0, beat_count, EXTERNAL_PAGE_BEATS))
        for column, bit in enumerate(range(0, image.bus_bits, ROW_BITS))
    }


def _test_external_memory(tester: _BankTester, image: ExternalImage) -> dict[int, StuckBits]:
    """The core cannot write this memory, so the host writes each pattern, and the core reads it."""
    link = tester.link

    def write_and_read(pattern: np.ndarray, background_bit: int) -> np.ndarray:
        link.write_external_memory(pattern.ravel())
        beats = np.full_like(pattern, 0xFF * background_bit)
        for number, bank in _list_external_banks(image).items():
            cells = beats[bank.first_row :, bank.first_bit // 8 :][:, : bank.width // 8]
            for row, _, words in tester.test_bank(number, bank, _fill_row(bank, background_bit)):
                cells[row] = words.astype("<u4").view(np.uint8)[: cells.shape[1]]
        if link.read_register(Register.STATUS) & Status.BUS_ERROR:
            raise DeviceError("a read of the external memory failed during the self-test")
        return beats

    core_access.clear_errors(link)
    pattern = np.zeros(image.size_bytes, np.uint8).reshape(-1, image.bus_bits // 8)
    stuck_high = write_and_read(pattern, 0)
    stuck_mask = stuck_high | ~write_and_read(~pattern, 1)
    # If an address line is stuck, beat 0 and a beat at a power of two are the same cells.
    pattern[1 << np.arange((len(pattern) - 1).bit_length())] = 0xFF
    for beat in np.flatnonzero(((write_and_read(pattern, 0) ^ pattern) & ~stuck_mask).any(axis=1))[
        :1
    ]:
        raise DeviceError(
            f"the external memory has an address fault: beat {beat} holds the data of another"
        )
    return {
        number: StuckBits(
            *(read_external_table(bits.ravel(), table) for bits in (stuck_mask, stuck_high))
        )
        for number, table in enumerate(image.tables, FIRST_EXTERNAL_TABLE)
    }

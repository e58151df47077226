"""AWS F2's Small Shell: samples are write-combined stores, and results arrive in host memory.

No data is read from a BAR, and the host sends only what fits the device's free ring space.
"""

import fcntl
import mmap
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.pcie import PcieTransport, map_bar
from hwgen_host.transports.shells import (
    COUNTER_MASK,
    LINE_BYTES,
    PAGE_BYTES,
    RESULT_RING_BYTES,
    RESULT_RING_LINES,
    SAMPLE_RING_BYTES,
    SAMPLE_RING_LINES,
    Doorbell,
    ReportWord,
    ShellKind,
    ShellRegister,
    get_timeout_seconds,
)

PCI_DEVICES = Path("/sys/bus/pci/devices")
HUGE_PAGES = Path("/dev/hugepages")
PAGE_MAP = Path("/proc/self/pagemap")

MANAGEMENT_IDS = ["0x1d0f", "0x9248"]
COMMAND_REGISTER = 4
MEMORY_AND_BUS_MASTER = 0b110

SPIN_SECONDS = 200e-6  # a sleep lasts at least 50 µs, longer than a small network's latency


class F2Transport(PcieTransport):
    """`slot` is the number that AWS's tools give the FPGA, or its PCI address."""

    def __init__(self, manifest: Manifest, slot: int | str | Path | None = None) -> None:
        self.timeout = get_timeout_seconds(manifest)
        self._result_bytes = manifest.wire.result_bytes
        self._device = device = find_device(str(slot or 0))
        self._name = device.name
        with ExitStack() as stack:
            try:
                self._registers = stack.enter_context(map_bar(device / "resource0", mmap.PAGESIZE))
                self._ring = stack.enter_context(
                    map_bar(device / "resource4_wc", SAMPLE_RING_BYTES)
                )
                # An uncached store first flushes the processor's write-combining buffers. It uses
                # the same bus as the samples, so it cannot overtake them in AWS's shell either.
                self._doorbells = stack.enter_context(
                    map_bar(device / "resource4", mmap.PAGESIZE, offset=SAMPLE_RING_BYTES)
                )
                page = stack.enter_context(_map_huge_page(HUGE_PAGES / f"hwgen-{device.name}"))
                self._page_address = _get_physical_address(page)
            except OSError as error:
                raise HwgenError(
                    f"{error.filename}: {error.strerror}; run as root, on an F2 instance"
                ) from error
            self._results = page[:RESULT_RING_BYTES].reshape(-1, LINE_BYTES)
            self._report = page[RESULT_RING_BYTES:].data.cast("I")
            self.reset()
            stack.callback(self._write_register, ShellRegister.SESSION, 0)
            self._resources = stack.pop_all()

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        results = np.empty((len(samples), self._result_bytes), np.uint8)
        lines = np.ascontiguousarray(samples).reshape(-1, LINE_BYTES)
        self._transfer_lines(lines, results.reshape(-1, LINE_BYTES))
        return results

    def reset(self) -> None:
        self._reset_shell(ShellKind.F2)
        self._sent_lines = self._received_lines = 0
        _enable_bus_master(self._device / "config")
        self._write_register(ShellRegister.PAGE_LOW, self._page_address & COUNTER_MASK)
        self._write_register(ShellRegister.PAGE_HIGH, self._page_address >> 32)
        # The device's writes are ordered, so none from before the reset follows this number.
        session = secrets.randbits(32) | 1
        self._write_register(ShellRegister.SESSION, session)
        start_time = time.monotonic()
        while self._report[ReportWord.SESSION] != session:
            if not self._back_off(start_time):
                raise DeviceError(
                    f"{self._name} cannot write to host memory; turn the IOMMU off, and "
                    "load the image again"
                )

    def close(self) -> None:
        self._resources.close()

    def _send_lines(self, lines: np.ndarray) -> None:
        self._transfer_lines(lines, lines[:0])

    def _transfer_lines(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        last_progress = time.monotonic()
        while len(outgoing) or len(incoming):
            sent, received = self._write_ring(outgoing), self._read_ring(incoming)
            outgoing, incoming = outgoing[sent:], incoming[received:]
            if sent or received:
                last_progress = time.monotonic()
            elif not self._back_off(last_progress):
                raise DeviceTimeout(
                    f"{self._name} made no progress in {self.timeout:.3g} s; "
                    "see `fpga-describe-local-image --metrics`"
                )

    def _write_ring(self, lines: np.ndarray) -> int:
        occupied_lines = (self._sent_lines - self._report[ReportWord.SAMPLES_READ]) & COUNTER_MASK
        start = self._sent_lines % SAMPLE_RING_LINES
        # The device waits for the doorbell, so a quarter of the ring starts it sooner.
        line_count = min(len(lines), SAMPLE_RING_LINES - start, SAMPLE_RING_LINES // 4)
        if not 0 < line_count <= SAMPLE_RING_LINES - occupied_lines:
            return 0
        words = lines[:line_count].data.cast("B").cast("I")
        first = start * LINE_BYTES // 4
        self._ring[first : first + len(words)] = words
        self._sent_lines = (self._sent_lines + line_count) & COUNTER_MASK
        self._doorbells[Doorbell.SAMPLES_WRITTEN] = self._sent_lines
        return line_count

    def _read_ring(self, lines: np.ndarray) -> int:
        available_lines = (
            self._report[ReportWord.RESULTS_WRITTEN] - self._received_lines
        ) & COUNTER_MASK
        start = self._received_lines % RESULT_RING_LINES
        count = min(len(lines), available_lines, RESULT_RING_LINES - start)
        if count:
            lines[:count] = self._results[start : start + count]
            self._received_lines = (self._received_lines + count) & COUNTER_MASK
            self._doorbells[Doorbell.RESULTS_READ] = self._received_lines
        return count

    def _back_off(self, since: float) -> bool:
        """Yield the processor. Return False if the wait that began at `since` has timed out."""
        elapsed = time.monotonic() - since
        if elapsed < SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(elapsed / 8, 1e-3))
        return elapsed < self.timeout


def find_device(slot: str) -> Path:
    """Return the application function's sysfs directory. Slots are in address order."""
    slots = [
        device.with_suffix(".0")
        for device in sorted(PCI_DEVICES.glob("*"))
        if [(device / name).read_text().strip() for name in ("vendor", "device")] == MANAGEMENT_IDS
    ]
    if not slots:
        raise HwgenError("this machine has no F2 FPGA; use an f2 instance, or another device")
    for number, device in enumerate(slots):
        if slot.lower() in (str(number), device.name):
            return device
    choices = ", ".join(f"{number} ({device.name})" for number, device in enumerate(slots))
    raise HwgenError(f"slot='{slot}' does not exist; the F2 slots are {choices}")


def _enable_bus_master(path: Path) -> None:
    try:
        with path.open("r+b", buffering=0) as config:
            command = os.pread(config.fileno(), 1, COMMAND_REGISTER)[0]
            os.pwrite(config.fileno(), bytes([command | MEMORY_AND_BUS_MASTER]), COMMAND_REGISTER)
    except OSError as error:
        raise DeviceError(f"{path}: {error.strerror}; run as root, with an image loaded") from error


@contextmanager
def _map_huge_page(path: Path) -> Iterator[np.ndarray]:
    # The file persists and keeps the page allocated. If this process is killed, the device's
    # last writes therefore cannot reach memory that belongs to another process.
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HwgenError(
                f"{path} is locked; stop the program that is using the device"
            ) from None
        try:
            file.truncate(PAGE_BYTES)
            page = mmap.mmap(file.fileno(), PAGE_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            yield np.frombuffer(page, np.uint8)
        except OSError as error:
            raise HwgenError(
                f"no free 2 MiB page in {path.parent}; run `sudo sysctl -w vm.nr_hugepages=8`"
            ) from error
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # the mapping holds a copy of the descriptor


def _get_physical_address(page: np.ndarray) -> int:
    with PAGE_MAP.open("rb", buffering=0) as page_map:
        page_map.seek(page.ctypes.data // mmap.PAGESIZE * 8)
        entries = np.frombuffer(page_map.read(PAGE_BYTES // mmap.PAGESIZE * 8), "<i8")
    frames = entries & (1 << 55) - 1
    if not frames.any():
        raise HwgenError(f"{PAGE_MAP} hides physical addresses; run as root, with CAP_SYS_ADMIN")
    address = int(frames[0]) * mmap.PAGESIZE
    if address % PAGE_BYTES or (np.diff(frames) != 1).any():
        raise HwgenError(f"{HUGE_PAGES} does not provide 2 MiB pages; mount hugetlbfs there")
    return address

"""The base of the PCIe transports: registers in a mapped BAR, and uploads to DDR."""

import mmap
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout
from hwgen_common.formats.registers import Control, Register
from hwgen_host.transports.shells import LINE_BYTES, ShellKind, ShellRegister

# Writes are posted, and F2's timeout for each starts when it is issued. A read drains the queue.
WRITES_BETWEEN_READS = 8
UPLOAD_TIMEOUT_SECONDS = 2
_WRITE_CHUNK_SIZE = 1 << 16  # as Python lists, offsets and values take ten times the memory


def map_bar(path: Path, size: int, *, offset: int = 0) -> memoryview:
    """Map part of a BAR as 32-bit words. Releasing the view unmaps it."""
    descriptor = os.open(path, os.O_RDWR | os.O_SYNC)
    try:
        return memoryview(mmap.mmap(descriptor, size, offset=offset)).cast("I")
    finally:
        os.close(descriptor)


class PcieTransport(ABC):
    _registers: memoryview
    _name: str  # of the device, for error messages

    def read_register(self, offset: int) -> int:
        return self._registers[offset // 4]

    def write_registers(self, offsets: np.ndarray, values: np.ndarray) -> None:
        for start in range(0, len(offsets), _WRITE_CHUNK_SIZE):
            chunk = slice(start, start + _WRITE_CHUNK_SIZE)
            writes = zip(offsets[chunk].tolist(), values[chunk].tolist(), strict=True)
            for count, (offset, value) in enumerate(writes, 1):
                self._registers[offset // 4] = value
                if count % WRITES_BETWEEN_READS == 0:
                    self.read_register(ShellRegister.KIND)
        self.read_register(ShellRegister.KIND)

    def write_external_memory(self, image: np.ndarray) -> None:
        lines = np.pad(image, (0, -len(image) % LINE_BYTES)).reshape(-1, LINE_BYTES)
        self.reset()
        self._write_register(ShellRegister.UPLOAD, 1)
        self._send_lines(lines)
        deadline = time.monotonic() + UPLOAD_TIMEOUT_SECONDS
        while (line_count := self.read_register(ShellRegister.UPLOADED_LINES)) != len(lines):
            if time.monotonic() > deadline:
                raise DeviceTimeout(
                    f"the DDR memory of {self._name} acknowledged {line_count:,} of "
                    f"{len(lines):,} lines; it may have failed calibration"
                )
        self.reset()

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def _send_lines(self, lines: np.ndarray) -> None:
        """Write [line, LINE_BYTES] bytes to the sample stream, expecting no results."""

    def _write_register(self, offset: int, value: int) -> None:
        self._registers[offset // 4] = value
        self.read_register(ShellRegister.KIND)

    def _reset_shell(self, expected_kind: ShellKind) -> None:
        # Reading first prevents writes to another vendor's design.
        if (kind := self.read_register(ShellRegister.KIND)) != expected_kind:
            raise DeviceError(
                f"{self._name} does not hold an hwgen {expected_kind.name} design (its KIND "
                f"register is {kind:#010x}); program the bitstream, then rescan the PCIe bus"
            )
        self._write_register(Register.CONTROL, Control.RESET)

"""The interface between the driver and a link to the core."""

from typing import Protocol

import numpy as np


class Transport(Protocol):
    """One thread at a time calls a transport. A failed call raises `DeviceError`."""

    def read_register(self, offset: int) -> int: ...

    def write_registers(self, offsets: np.ndarray, values: np.ndarray) -> None:
        """Write 32-bit `values` to `offsets`, in order."""

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        """Stream [sample, sample_bytes] bytes in while [sample, result_bytes] bytes stream out.

        Accepts any number of samples, and releases the GIL while it waits.
        """

    def write_external_memory(self, image: np.ndarray) -> None:
        """Write the uint8 `image` to the DDR memory that the core reads from address 0."""

    def reset(self) -> None:
        """Reset the core, and discard the data that the link buffers in either direction."""

    def close(self) -> None: ...

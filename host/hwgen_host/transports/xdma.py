"""The character devices of AMD's XDMA driver.

Every transfer is at file offset 0, so the same calls work in stream mode and on F2's XDMA Shell,
whose engine is memory-mapped.
"""

import errno
import fcntl
import mmap
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.pcie import PcieTransport, map_bar
from hwgen_host.transports.shells import (
    LINE_BYTES,
    ShellKind,
    ShellRegister,
    get_max_transfer_samples,
)

MODULE_DIRECTORY = Path("/sys/module/xdma")
ERESTARTSYS = 512  # the errno of a timeout in drivers up to 2020.2
DRAIN_SECONDS = 100e-6  # for the shell to drop the beats that the IP still buffers

_OPEN_HINTS = {
    errno.ENOENT: "load the xdma driver, or set the path of the device's nodes, such as /dev/xdma1",
    errno.EACCES: "install hwgen's udev rule, or run as root",
    errno.EBUSY: "stop the program that is using the device",
}


class XdmaTransport(PcieTransport):
    """`path` is the prefix of the device's nodes. The driver's own timeouts bound every wait."""

    def __init__(self, manifest: Manifest, path: str | Path | None = None) -> None:
        self._name = str(path or "/dev/xdma0")
        self._wire = wire = manifest.wire
        self._batch_size = get_max_transfer_samples(manifest)
        # The engines access these buffers directly, so they must be aligned and writable.
        self._samples = _allocate_aligned(self._batch_size, wire.sample_bytes)
        self._results = _allocate_aligned(self._batch_size, wire.result_bytes)
        self._packet_lines = 0
        with ExitStack() as stack:
            try:
                # Mode "r" omits O_TRUNC, which would end reads at a tlast and miscount them.
                self._c2h = stack.enter_context(FileIO(f"{self._name}_c2h_0", "r"))
                self._h2c = stack.enter_context(FileIO(f"{self._name}_h2c_0", "r+"))
                lock_node(self._c2h)
                registers = map_bar(Path(f"{self._name}_user"), mmap.PAGESIZE)
            except OSError as error:
                raise HwgenError(
                    f"{error.filename}: {error.strerror}; {_get_open_hint(error)}"
                ) from error
            self._registers = stack.enter_context(registers)
            self._threads = stack.enter_context(ThreadPoolExecutor(2, "xdma", _block_signals))
            self.reset()
            self._resources = stack.pop_all()

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        results = np.empty((len(samples), self._wire.result_bytes), np.uint8)
        for start in range(0, len(samples), self._batch_size):
            batch = samples[start : start + self._batch_size]
            outgoing, incoming = self._samples[: len(batch)], self._results[: len(batch)]
            outgoing[:] = batch
            # A tlast before the end of a read would leave a gap in the buffer.
            self._set_packet_lines(incoming.size // LINE_BYTES)
            reading = self._threads.submit(self._transfer, self._c2h.readinto, incoming, "read")
            writing = self._threads.submit(self._transfer, self._h2c.write, outgoing, "write")
            _finish_transfers(writing, reading)
            results[start : start + len(batch)] = incoming
        return results

    def reset(self) -> None:
        self._packet_lines = 0
        self._reset_shell(ShellKind.XDMA)
        time.sleep(DRAIN_SECONDS)

    def close(self) -> None:
        self._resources.close()

    def _send_lines(self, lines: np.ndarray) -> None:
        self._set_packet_lines(1)  # at 0 the shell would drop the lines
        buffer = self._samples.reshape(-1, LINE_BYTES)
        for start in range(0, len(lines), len(buffer)):
            chunk = lines[start : start + len(buffer)]
            outgoing = buffer[: len(chunk)]
            outgoing[:] = chunk
            _finish_transfers(
                self._threads.submit(self._transfer, self._h2c.write, outgoing, "write")
            )

    def _set_packet_lines(self, line_count: int) -> None:
        if self._packet_lines != line_count:
            self._packet_lines = line_count
            self._write_register(ShellRegister.PACKET_LINES, line_count)

    def _transfer(
        self, call: Callable[[memoryview], int | None], data: np.ndarray, operation: str
    ) -> None:
        try:
            byte_count = call(data.data.cast("B"))
        except OSError as error:
            if error.errno not in (errno.ETIMEDOUT, ERESTARTSYS):
                raise DeviceError(f"{self._name}: {error.strerror}; see dmesg") from error
            byte_count = 0
        # A short count is also a timeout. It omits the bytes of the last descriptor chain, so the
        # transfer cannot be resumed.
        if byte_count != data.size:
            raise DeviceTimeout(
                f"{self._name}: a {operation} of {data.size} bytes timed out; see dmesg"
            )


def lock_node(node: FileIO) -> None:
    """The driver admits one user of a stream engine, but any number of a memory-mapped one."""
    try:
        fcntl.flock(node, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), node.name) from None


def _block_signals() -> None:
    """The driver's waits are interruptible, and it reports an interrupted one as a timeout."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _finish_transfers(*transfers: Future[None]) -> None:
    try:
        for transfer in transfers:
            transfer.result()
    except BaseException:
        wait(transfers)  # a pending read would receive the next call's results
        raise


def _get_open_hint(error: OSError) -> str:
    is_other_module = (
        MODULE_DIRECTORY.exists() and not (MODULE_DIRECTORY / "parameters/h2c_timeout").exists()
    )
    if error.errno == errno.ENOENT and is_other_module:
        return (
            "the loaded xdma module is Linux's DMA engine driver, which creates no device nodes; "
            "load the one from Xilinx/dma_ip_drivers"
        )
    return _OPEN_HINTS.get(error.errno or 0, "see dmesg")


def _allocate_aligned(row_count: int, row_bytes: int) -> np.ndarray:
    pages = mmap.mmap(-1, row_count * row_bytes)
    return np.frombuffer(pages, np.uint8).reshape(row_count, row_bytes)

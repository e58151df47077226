"""A serial board behind a pseudo-terminal."""

import os
import select
import threading
import tty
from contextlib import contextmanager
from unittest import mock

from hwgen.hardware.boards.board import read_board
from hwgen_common.formats.manifest import read_manifest
from hwgen_host.transports import uart
from hwgen_sim.design import get_timeout_cycles
from support.devices.bench import BENCH_TEMPLATE, BenchChannel, ShellBench

CHANNELS = {
    "to_device": BenchChannel(True, "", "", {"byte": 8}),
    "from_device": BenchChannel(False, "", "", {"byte": 8}),
}


class SerialDevice:
    """`corruptions[direction] = (index, transform)` applies `transform` to a future byte."""

    def __init__(self, build_directory, temporary_directory, baud_error):
        board, manifest = read_board(build_directory), read_manifest(build_directory)
        self._hertz = board.clock_mhz * 1e6
        body = (
            f"    wire rx, tx;\n    {manifest.prefix}_top top (.oscillator(clk), .rx, .tx);\n"
            f"    serial_port #({board.baud * (1 + baud_error) / self._hertz}) port (clk, tx, rx);"
        )
        sources = sorted((build_directory / "ecp5").glob("*.v"))
        self.bench = ShellBench(
            build_directory, temporary_directory, sources, BENCH_TEMPLATE % body, CHANNELS, 0
        )
        self.bench.run(20 * board.cycles_per_bit)
        self.bench.pop("from_device")
        self.corruptions = {}
        self.busy_cycles = 0
        self._step_cycles = 100 * board.cycles_per_bit
        self._timeout_cycles = get_timeout_cycles(manifest) + 2 * self._step_cycles
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.path = os.ttyname(self._slave)
        self._disconnected = threading.Event()
        self._thread = threading.Thread(target=self._serve_port)
        self._thread.start()

    @property
    def seconds(self):
        return self.busy_cycles / self._hertz

    def disconnect(self):
        if not self._disconnected.is_set():
            self._disconnected.set()
            self._thread.join()
            os.close(self._master)
            os.close(self._slave)

    def _serve_port(self):
        idle_cycles = 0
        while not self._disconnected.is_set():
            is_idle = idle_cycles > self._timeout_cycles
            if select.select([self._master], [], [], 0.02 if is_idle else 0)[0]:
                data = self._corrupt_bytes("to_device", os.read(self._master, 1 << 16))
                self.bench.push("to_device", [(byte,) for byte in data])
                idle_cycles = 0
            elif is_idle:
                continue
            self.bench.run(self._step_cycles)
            data = bytes(byte for byte, _ in self.bench.pop("from_device"))
            os.write(self._master, self._corrupt_bytes("from_device", data))
            idle_cycles = (
                0
                if data or self.bench.count_beats("to_device")
                else idle_cycles + self._step_cycles
            )
            self.busy_cycles += 0 if idle_cycles else self._step_cycles

    def _corrupt_bytes(self, direction, data):
        if direction not in self.corruptions:
            return data
        index, transform = self.corruptions.pop(direction)
        if index < len(data):
            return data[:index] + transform(data[index]) + data[index + 1 :]
        self.corruptions[direction] = (index - len(data), transform)
        return data


@contextmanager
def attach_device(build_directory, temporary_directory, baud_error=0.0):
    """Yield the device, and a function that opens the real transport on it."""
    device = SerialDevice(build_directory, temporary_directory, baud_error)
    try:
        # The simulated device is about a hundred times slower than a real one.
        with mock.patch.object(uart, "get_timeout_seconds", lambda manifest: 60):
            yield device, lambda: uart.UartTransport(read_manifest(build_directory), device.path)
    finally:
        device.disconnect()
        device.bench.close()

"""A Zynq board: PYNQ's calls, the data cache, and AXI DMA in simple mode after PG021."""

import socket
import sys
import threading
import types
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np

from hwgen_common.formats.manifest import read_manifest
from hwgen_host.transports.zynq import ZynqTransport
from support.devices.bench import (
    BENCH_TEMPLATE,
    BenchChannel,
    DdrModel,
    RegisterBusModel,
    ShellBench,
    create_ddr_channels,
    create_register_channels,
    format_instances,
    format_stub,
    parse_ports,
)

BEAT_BYTES = 16
MEMORY_BASE = 0x8_0000_0000  # the upper DDR, whose addresses need the high registers
MM2S, S2MM = 0x00, 0x30
HALTED, IDLE, SLAVE_ERROR = 0x01, 0x02, 0x20


def format_system_stub(prefix, has_ddr, body=""):
    stream = "tdata:128 tkeep:16 tlast tvalid"
    table = [
        ("output", "", "link_clk link_rst_n c2h_tready"),
        ("output", "h2c_", stream),
        ("input", "c2h_", stream),
        ("input", "", "h2c_tready"),
        ("input", "registers_", "awready wready bvalid bresp:2 arready rdata:32 rresp:2 rvalid"),
        ("output", "registers_", "awaddr:32 awvalid wdata:32 wstrb:4 wvalid bready"),
        ("output", "registers_", "araddr:32 arvalid rready"),
    ]
    if has_ddr:
        table += [
            ("input", "weights_", "araddr:36 arlen:8 arsize:3 arburst:2 arvalid rready"),
            ("output", "weights_", "arready rdata:128 rresp:2 rlast rvalid"),
        ]
    return format_stub(f"{prefix}_system", parse_ports(table), body)


class CachedBuffer(np.ndarray):
    """The processor's view. Only `flush` and `invalidate` exchange data with `memory`."""

    def flush(self):
        self.memory[:] = self.ravel()

    def invalidate(self):
        self.ravel()[:] = self.memory

    def freebuffer(self):
        pass


class ZynqDevice(RegisterBusModel):
    """The next transfer of a channel in `failures` ends with that status; 0 never ends."""

    def __init__(self, build_directory, temporary_directory, stall_percent):
        manifest = read_manifest(build_directory)
        fields = {"data": 128, "keep": BEAT_BYTES, "last": 1}
        channels = create_register_channels("registers_", "registers_") | {
            "h2c": BenchChannel(True, "h2c_t", "h2c_t", fields),
            "c2h": BenchChannel(False, "c2h_t", "c2h_t", fields),
        }
        if has_ddr := manifest.memory.external:
            channels |= create_ddr_channels("weights_", 128, 36, writable=False)
        body = "    assign link_clk = bench.clk, link_rst_n = bench.rst_n;\n"
        body += format_instances(channels, "link_clk")
        text = format_system_stub(manifest.prefix, has_ddr, body)
        text += BENCH_TEMPLATE % f"    {manifest.prefix}_top top ();"
        sources = sorted((build_directory / "zynq").glob("*.v"))
        bench = ShellBench(
            build_directory, temporary_directory, sources, text, channels, stall_percent
        )
        super().__init__(bench, 250)
        self.memory, self._next_offset = np.zeros(32 << 20, np.uint8), 4096
        if has_ddr:
            self.ddr = DdrModel(bench, 128, base=MEMORY_BASE, memory=self.memory)
        self.failures = {}
        self._reset_dma()

    def create_pynq_module(self):
        registers = types.SimpleNamespace(
            read=lambda offset: self.read_register(offset // 4),
            write=lambda offset, value: self.write_register(offset // 4, value),
        )
        dma = types.SimpleNamespace(read=self._read_dma, write=self._write_dma)
        return types.SimpleNamespace(
            Overlay=lambda path: path,
            MMIO=lambda address, size: {0xA000_0000: dma, 0xA001_0000: registers}[address],
            allocate=self._allocate,
        )

    def _allocate(self, shape, dtype):
        buffer = np.zeros(shape, dtype).view(CachedBuffer)
        buffer.physical_address = MEMORY_BASE + self._next_offset
        buffer.memory = self.memory[self._next_offset : self._next_offset + buffer.size]
        self._next_offset += -(-buffer.size // 4096) * 4096
        return buffer

    def _reset_dma(self):
        self._dma = {MM2S + 4: HALTED, S2MM + 4: HALTED}
        self._active_transfers = {}
        self.bench.allow_beats("c2h", 0)
        self.bench.pop("h2c")
        self.bench.pop("c2h")

    def _write_dma(self, offset, value):
        assert type(value) is int, "PYNQ's MMIO.write rejects NumPy integers"
        channel, register = (S2MM, offset - S2MM) if offset >= S2MM else (MM2S, offset)
        if register == 0 and value & 4:
            return self._reset_dma()
        self._dma[offset] = value
        if register == 0:
            self._dma[channel + 4] = 0 if value & 1 else HALTED
        elif register == 0x28:
            self._start_transfer(channel, value)
        return None

    def _start_transfer(self, channel, length):
        assert not self._dma[channel + 4] & HALTED and 0 < length < 1 << 26
        start = (self._dma[channel + 0x1C] << 32 | self._dma[channel + 0x18]) - MEMORY_BASE
        assert start > 0 == start % BEAT_BYTES
        beats = self.memory[start : start + length].reshape(-1, BEAT_BYTES)
        self._dma[channel + 4] = self.failures.get(channel, 0)
        if self.failures.pop(channel, None) is not None:
            return
        self._active_transfers[channel] = beats
        if channel == S2MM:
            self.bench.allow_beats("c2h", len(beats))
        else:
            values = [int.from_bytes(beat, "little") for beat in beats]
            self.bench.push("h2c", [(v, 0xFFFF, n == len(values)) for n, v in enumerate(values, 1)])

    def _read_dma(self, offset):
        self.run(128)
        if MM2S in self._active_transfers and not self.bench.count_beats("h2c"):
            del self._active_transfers[MM2S]
            self._dma[MM2S + 4] = IDLE
        buffer = self._active_transfers.get(S2MM)
        if buffer is not None and self.bench.count_beats("c2h") == len(buffer):
            beats = self.bench.pop("c2h")
            assert [last for _, _, last, _ in beats] == [0] * (len(beats) - 1) + [1]
            buffer[:] = [list(value.to_bytes(BEAT_BYTES, "little")) for value, *_ in beats]
            del self._active_transfers[S2MM]
            self._dma[S2MM + 4] = IDLE
        return self._dma.get(offset, 0)


@contextmanager
def attach_device(build_directory, temporary_directory, stall_percent=0):
    """Run the build's own agent in a thread. Yield the device, and a function that connects."""
    device = ZynqDevice(build_directory, temporary_directory, stall_percent)
    agent, source = types.ModuleType("agent"), build_directory / "zynq" / "agent.py"
    agent.__file__ = str(source)
    with mock.patch.dict(sys.modules, pynq=device.create_pynq_module()):
        exec(compile(source.read_text(), source, "exec"), vars(agent))
    agent.time, agent.TIMEOUT_SECONDS = device, 1e-3  # of simulated time
    device.agent, device.path = agent, temporary_directory / "agent"
    transport = agent.AxiDmaTransport()

    def serve_clients():
        with suppress(OSError):
            agent.serve_clients(listener, transport)

    with agent.open_listener(device.path, None) as listener:
        thread = threading.Thread(target=serve_clients)
        thread.start()
        try:
            yield device, lambda: ZynqTransport(read_manifest(build_directory), device.path)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
    device.bench.close()

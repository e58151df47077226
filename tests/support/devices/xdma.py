"""AMD's XDMA IP and its Linux driver, after libxdma.c, cdev_sgdma.c and PG195."""

import errno
import os
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np

from hwgen.hardware.boards.board import read_board
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.registers import Register
from hwgen_host.transports import pcie, xdma
from hwgen_host.transports.shells import ShellRegister
from support.devices.bench import (
    BENCH_TEMPLATE,
    BarModel,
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

PAGE_BYTES = 4096
RING_DESCRIPTORS = 2048
FETCHED_BEATS = 100  # that the IP has fetched when its engine is stopped
TIMEOUT_CYCLES = 20_000  # without a beat; the driver waits 10 s

# From the instantiation template in the NiteFury vendor's project.
MIG_ADDRESS = "id:4 addr:30 len:8 size:3 burst:2 lock cache:4 prot:3 qos:4 valid"
MIG_PORTS = parse_ports(
    [
        ("output", "ddr3_", "addr:16 ba:3 cas_n ck_n ck_p cke ras_n reset_n we_n dm:2 odt"),
        ("inout", "ddr3_", "dq:16 dqs_n:2 dqs_p:2"),
        ("input", "", "sys_clk_p sys_clk_n sys_rst aresetn"),
        ("output", "", "init_calib_complete ui_clk ui_clk_sync_rst"),
        *[("input", f"s_axi_{channel}", MIG_ADDRESS) for channel in ("aw", "ar")],
        ("input", "s_axi_", "wdata:128 wstrb:16 wlast wvalid bready rready"),
        ("output", "s_axi_", "awready wready bid:4 bresp:2 bvalid arready"),
        ("output", "s_axi_r", "id:4 data:128 resp:2 last valid"),
    ]
)


def get_ip_ports(board):
    bits, lanes = board.link_bits, board.lanes
    stream = f"tdata_0:{bits} tkeep_0:{bits // 8} tlast_0 tvalid_0"
    return parse_ports(
        [
            ("input", "sys_", "clk rst_n" if board.family == "xc7" else "clk clk_gt rst_n"),
            ("input", "pci_exp_", f"rxp:{lanes} rxn:{lanes}"),
            ("output", "pci_exp_", f"txp:{lanes} txn:{lanes}"),
            ("input", "", "usr_irq_req m_axis_h2c_tready_0"),
            ("output", "", "axi_aclk axi_aresetn user_lnk_up usr_irq_ack s_axis_c2h_tready_0"),
            ("output", "m_axis_h2c_", stream),
            ("input", "s_axis_c2h_", stream),
            ("input", "m_axil_", "awready wready bvalid bresp:2 arready rdata:32 rresp:2 rvalid"),
            ("output", "m_axil_", "awaddr:32 awprot:3 awvalid wdata:32 wstrb:4 wvalid bready"),
            ("output", "m_axil_", "araddr:32 arprot:3 arvalid rready"),
        ]
    )


def format_ip_stub(prefix, board, body=""):
    return format_stub(f"{prefix}_xdma", get_ip_ports(board), body)


class DeviceNode:
    def __init__(self, device, name):
        self._device, self._name = device, name

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._device.open_nodes.remove(self._name)

    def write(self, data):
        assert self._name == "h2c_0"
        return self._device.transfer("h2c", data)

    def readinto(self, data):
        assert self._name == "c2h_0"
        return self._device.transfer("c2h", data)


class XdmaDriverModel(RegisterBusModel):
    """`stall_after_pages[direction] = n` stops that engine once, `n` pages into a transfer."""

    def __init__(self, bench, megahertz):
        super().__init__(bench, megahertz)
        self.blocked_signals = []  # of the calling thread, in each transfer
        self._is_uploading = False
        self.open_nodes = set()
        self.stall_after_pages = {}
        self.timeout_errno = errno.ETIMEDOUT
        self.ring_index = dict.fromkeys(("h2c", "c2h"), RING_DESCRIPTORS - 1)
        self.ring_wrap_tlasts = 0
        self._engines, self._outcomes = {}, {}
        self._lock = threading.Lock()
        # Neither thread's delay in starting may count against the other's timeout.
        self._start_barrier = threading.Barrier(2, timeout=60)

    def open(self, path, mode):
        name = path.removeprefix("/dev/xdma0_")
        assert mode in ("r", "r+"), "O_TRUNC turns on eop_flush, and O_CREAT could create a file"
        if name not in ("h2c_0", "c2h_0") or name in self.open_nodes:
            code = errno.EBUSY if name in self.open_nodes else errno.ENOENT
            raise OSError(code, os.strerror(code), path)
        self.open_nodes.add(name)
        return DeviceNode(self, name)

    def map_bar(self, path, size):
        assert str(path) == "/dev/xdma0_user" and size <= 16 << 10
        return BarModel(self.read_register, self.write_register)

    def write_register(self, word, value, strobes=0b1111):
        if 4 * word in (ShellRegister.UPLOAD, Register.CONTROL):
            self._is_uploading = 4 * word == ShellRegister.UPLOAD
        super().write_register(word, value, strobes)

    def transfer(self, direction, view):
        data = np.frombuffer(view, np.uint8)
        assert not view.readonly, "the driver pins pages as writable"
        assert data.size and data.size % 64 == 0 == data.ctypes.data % PAGE_BYTES
        self._engines[direction] = self._run_engine(direction, data)
        self.blocked_signals.append(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        if not self._is_uploading:
            self._start_barrier.wait()
        with self._lock:
            while direction in self._engines:
                self.run(128)
                for name, engine in list(self._engines.items()):
                    try:
                        next(engine)
                    except StopIteration as end:
                        self._outcomes[name] = end.value
                        del self._engines[name]
        if byte_count := self._outcomes.pop(direction):
            return byte_count
        raise OSError(self.timeout_errno, os.strerror(self.timeout_errno))

    def _run_engine(self, direction, data):
        """One descriptor per page. A chain ends where the ring wraps, and counts if complete."""
        pages = [data[start : start + PAGE_BYTES] for start in range(0, data.size, PAGE_BYTES)]
        working_pages = self.stall_after_pages.pop(direction, len(pages))
        byte_count = 0
        while pages:
            length = min(len(pages), RING_DESCRIPTORS - self.ring_index[direction])
            self.ring_index[direction] = (self.ring_index[direction] + length) % RING_DESCRIPTORS
            chain, pages = pages[:length], pages[length:]
            self.ring_wrap_tlasts += direction == "h2c" and bool(pages)
            transfer_chain = self._write_chain if direction == "h2c" else self._read_chain
            chain_bytes = yield from transfer_chain(chain[:working_pages])
            if chain_bytes is None or working_pages < length:
                break
            byte_count, working_pages = byte_count + chain_bytes, working_pages - length
        return byte_count

    def _wait_for_beats(self, channel, count):
        previous_counts, progress_cycle = None, self.bench.cycle
        while self.bench.count_beats(channel) != count:
            counts = list(map(self.bench.count_beats, self.DATA_CHANNELS))
            if counts != previous_counts:
                previous_counts, progress_cycle = counts, self.bench.cycle
            if self.bench.cycle - progress_cycle > TIMEOUT_CYCLES:
                return False
            yield
        return True


class XdmaDevice(XdmaDriverModel):
    DATA_CHANNELS = ("h2c", "c2h")

    def __init__(self, build_directory, temporary_directory, stall_percent):
        board, prefix = read_board(build_directory), read_manifest(build_directory).prefix
        self._beat_bytes = board.link_bits // 8
        fields = {"data": board.link_bits, "keep": self._beat_bytes, "last": 1}
        channels = create_register_channels("m_axil_", "m_axil_") | {
            "h2c": BenchChannel(True, "m_axis_h2c_t", "m_axis_h2c_t", fields, "_0"),
            "c2h": BenchChannel(False, "s_axis_c2h_t", "s_axis_c2h_t", fields, "_0"),
        }
        body = "    assign axi_aclk = bench.clk, axi_aresetn = bench.rst_n;\n"
        text = format_ip_stub(prefix, board, body + format_instances(channels, "axi_aclk"))
        if has_ddr := read_manifest(build_directory).memory.external:
            ddr_channels = create_ddr_channels("s_axi_", board.link_bits, 30)
            body = "    assign ui_clk = bench.clk, ui_clk_sync_rst = !sys_rst;\n"
            body += "    assign init_calib_complete = sys_rst;\n"
            body += format_instances(ddr_channels, "ui_clk", len(channels))
            text += format_stub(f"{prefix}_mig", MIG_PORTS, body)
            channels |= ddr_channels
        text += BENCH_TEMPLATE % f"    {prefix}_top top ();"
        sources = sorted((build_directory / "xdma").glob("*.v"))
        bench = ShellBench(
            build_directory, temporary_directory, sources, text, channels, stall_percent
        )
        super().__init__(bench, board.link_mhz)
        bench.allow_beats("c2h", 0)
        if has_ddr:
            self.ddr = DdrModel(bench, board.link_bits)

    def _write_chain(self, pages):
        data, size = b"".join(page.tobytes() for page in pages), self._beat_bytes
        beats = [
            (int.from_bytes(data[end - size : end], "little"), (1 << size) - 1, end == len(data))
            for end in range(size, len(data) + 1, size)
        ]
        self.bench.push("h2c", beats)
        if (yield from self._wait_for_beats("h2c", 0)):
            return len(data)
        self.bench.push("h2c", [beat[:-1] for beat in self.bench.pop("h2c")[:FETCHED_BEATS]])
        return None

    def _read_chain(self, pages):
        size, chain_bytes = self._beat_bytes, 0
        for page in pages:
            self.bench.allow_beats("c2h", page.size // size)
            filled = yield from self._wait_for_beats("c2h", page.size // size)
            self.bench.allow_beats("c2h", 0)
            self.run(2)
            beats = self.bench.pop("c2h")
            if not filled:
                return None
            assert all(keep == (1 << size) - 1 for _, keep, *_ in beats)
            assert not any(beat[2] for beat in beats[:-1]), "tlast would leave a gap in the page"
            self.read_ended_with_tlast = beats[-1][2]
            page[:] = list(b"".join(beat[0].to_bytes(size, "little") for beat in beats))
            chain_bytes += page.size
        return chain_bytes


@contextmanager
def attach_driver(build_directory, device):
    """Yield `device`, and a function that opens the real transport on it."""
    substitutes = {"FileIO": device.open, "map_bar": device.map_bar, "lock_node": lambda node: None}
    with (
        mock.patch.multiple(xdma, time=device, **substitutes),
        mock.patch.object(pcie, "time", device),
        mock.patch.object(pcie, "UPLOAD_TIMEOUT_SECONDS", 50e-6),
    ):
        yield device, lambda: xdma.XdmaTransport(read_manifest(build_directory))
    device.bench.close()


def attach_device(build_directory, temporary_directory, stall_percent=0):
    device = XdmaDevice(build_directory, temporary_directory, stall_percent)
    return attach_driver(build_directory, device)

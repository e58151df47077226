"""An F2 instance, after AWS's Shell Interface Specification: sysfs, BARs and host memory."""

import io
import mmap
import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from hwgen.hardware.boards.board import read_board
from hwgen_common.formats.manifest import read_manifest
from hwgen_host.transports import f2, pcie
from support.devices.bench import (
    BENCH_TEMPLATE,
    SLVERR,
    UNLIMITED,
    BarModel,
    BenchChannel,
    DdrModel,
    RegisterBusModel,
    ShellBench,
    create_ddr_channels,
    create_register_channels,
    format_instances,
    format_port_list,
    format_stub,
    parse_ports,
)
from support.devices.xdma import XdmaDriverModel, attach_driver

ADDRESS = "id:16 addr:64 len:8 size:3 burst:2 cache:4 lock prot:3 qos:4 user:55 valid"
REQUESTS = "wid:16 wdata:512 wstrb:64 wlast wuser:64 wvalid bready rready"
RESPONSES = (
    "awready wready bid:16 bresp:2 bvalid arready rid:16 rdata:512 rresp:2 rlast ruser:64 rvalid"
)
LITE_REQUESTS = "awaddr:32 awvalid wdata:32 wstrb:4 wvalid bready araddr:32 arvalid rready"
LITE_RESPONSES = "awready wready bresp:2 bvalid arready rdata:32 rresp:2 rvalid"
APB = "paddr_N:22 pprot_N:3 psel_N penable_N pwrite_N pwdata_N:32 pstrb_N:4 pready_N"
APB += " prdata_N:32 pslverr_N"
DDR_OUTPUTS = [
    ("output", "M_", "ACT_N MA:18 BA:2 BG:2 CKE:2 ODT:2 CS_N:2 CLK_DN:2 CLK_DP:2 PAR"),
    ("output", "", "RST_DIMM_N"),
    ("output", "cl_sh_ddr_stat_", "ack rdata:32 int:8"),
]
CL_PORTS = parse_ports(
    [
        ("input", "", "clk_main_a0 rst_main_n clk_hbm_ref cfg_max_payload:2 cfg_max_read_req:3"),
        ("input", "sh_cl_", "flr_assert ctl0:32 ctl1:32 ctl2:32 status_vdip:16 pwr_state:2"),
        ("input", "sh_cl_", "glcount0:64 glcount1:64 apppf_irq_ack:16"),
        ("output", "cl_sh_", "flr_done status0:32 status1:32 status2:32 id0:32 id1:32"),
        ("output", "cl_sh_", "status_vled:16 dma_wr_full dma_rd_full apppf_irq_req:16"),
        ("input", "ocl_cl_", f"{LITE_REQUESTS} awuser:55 aruser:55"),
        ("output", "cl_ocl_", LITE_RESPONSES),
        ("input", "sda_cl_", LITE_REQUESTS),
        ("output", "cl_sda_", LITE_RESPONSES),
        *[("input", f"sh_cl_dma_pcis_{channel}", ADDRESS) for channel in ("aw", "ar")],
        ("input", "sh_cl_dma_pcis_", REQUESTS),
        ("output", "cl_sh_dma_pcis_", RESPONSES),
        *[("output", f"cl_sh_pcim_{channel}", ADDRESS) for channel in ("aw", "ar")],
        ("output", "cl_sh_pcim_", REQUESTS),
        ("input", "sh_cl_pcim_", RESPONSES),
        *DDR_OUTPUTS,
        ("input", "CLK_DIMM_", "DP DN"),
        ("inout", "M_", "DQ:64 ECC:8 DQS_DP:18 DQS_DN:18"),
        ("input", "sh_cl_ddr_stat_", "addr:8 wdata:32 wr rd user:3"),
        ("input", "", "drck shift tdi update sel tms tck runtest reset capture bscanid_en"),
        ("output", "", "tdo"),
        ("input", "hbm_apb_", "preset_n_0 preset_n_1"),
        *[("output", "hbm_apb_", APB.replace("N", stack)) for stack in "01"],
        ("input", "PCIE_EP_", "PERSTN REF_CLK_P REF_CLK_N RXP:8 RXN:8"),
        ("input", "PCIE_RP_", "REF_CLK_P REF_CLK_N RXP:8 RXN:8"),
        ("output", "PCIE_", "EP_TXP:8 EP_TXN:8 RP_PERSTN RP_TXP:8 RP_TXN:8"),
    ]
)
DDR_ADDRESS = "id:16 addr:64 len:8 size:3 burst:2 user valid"
SH_DDR_PORTS = parse_ports(
    [
        DDR_OUTPUTS[0],
        ("input", "", "clk rst_n stat_clk stat_rst_n CLK_DIMM_DP CLK_DIMM_DN"),
        ("inout", "M_", "DQ:64 ECC:8 DQS_DP:18 DQS_DN:18"),
        *[("input", f"cl_sh_ddr_axi_{channel}", DDR_ADDRESS) for channel in ("aw", "ar")],
        ("input", "cl_sh_ddr_axi_", "wdata:512 wstrb:64 wlast wvalid bready rready"),
        ("output", "cl_sh_ddr_axi_", RESPONSES.replace(" ruser:64", "")),
        ("input", "sh_ddr_stat_bus_", "addr:8 wdata:32 wr rd"),
        ("output", "sh_ddr_stat_bus_", "ack rdata:32"),
        ("output", "", "cl_RST_DIMM_N ddr_sh_stat_int:8 sh_cl_ddr_is_ready"),
    ]
)
HDK_INCLUDES = {
    "cl_ports.vh": format_port_list(CL_PORTS) + "\n",
    "unused_ddr_template.inc": "".join(
        f"assign {name} = {bits}'(rst_main_n_sync);\n"
        for name, (_, bits) in parse_ports(DDR_OUTPUTS).items()
    ),
}

BURST = {"id": 16, "addr": 64, "len": 8, "size": 3, "burst": 2}
BEAT = {"data": 512, "strb": 64, "last": 1}
TO_PCIS, FROM_PCIS = "sh_cl_dma_pcis_", "cl_sh_dma_pcis_"
CHANNELS = create_register_channels("ocl_cl_", "cl_ocl_") | {
    "pcis_aw": BenchChannel(True, f"{TO_PCIS}aw", f"{FROM_PCIS}aw", BURST),
    "pcis_w": BenchChannel(True, f"{TO_PCIS}w", f"{FROM_PCIS}w", BEAT),
    "pcis_b": BenchChannel(False, f"{FROM_PCIS}b", f"{TO_PCIS}b", {"id": 16, "resp": 2}),
    "pcis_ar": BenchChannel(True, f"{TO_PCIS}ar", f"{FROM_PCIS}ar", BURST),
    "pcis_r": BenchChannel(
        False, f"{FROM_PCIS}r", f"{TO_PCIS}r", {"id": 16, "last": 1, "data": 512}
    ),
    "pcim_aw": BenchChannel(False, "cl_sh_pcim_aw", "sh_cl_pcim_aw", BURST),
    "pcim_w": BenchChannel(False, "cl_sh_pcim_w", "sh_cl_pcim_w", BEAT),
    "pcim_b": BenchChannel(True, "sh_cl_pcim_b", "cl_sh_pcim_b", {"resp": 2}),
}
HOST_ID = 0x20
PAGE_ADDRESS = 0x12_3460_0000
APPLICATION = "0000:34:00.0"


def write_sysfs(directory):
    """Two FPGAs and a network adapter."""
    ids = {APPLICATION: 0xF010, "0000:34:00.1": 0x9248, "0000:00:05.0": 0xEC20}
    for name, device in (ids | {"0000:9f:00.0": 0x9048, "0000:9f:00.1": 0x9248}).items():
        (directory / name).mkdir(parents=True)
        (directory / name / "vendor").write_text("0x1d0f\n")
        (directory / name / "device").write_text(f"{device:#06x}\n")
        (directory / name / "config").write_bytes(bytes(64))


def create_bench(build_directory, temporary_directory, stall_percent):
    """Return the bench around the CL, and its DDR model if it has external weights."""
    manifest = read_manifest(build_directory)
    prefix, channels = manifest.prefix, CHANNELS
    design = build_directory / f"cl_{prefix}" / "design"
    text = (design / f"cl_{prefix}.sv").read_text()
    includes = HDK_INCLUDES | {"cl_id_defines.vh": (design / "cl_id_defines.vh").read_text()}
    for name, include in includes.items():
        text = text.replace(f'`include "{name}"', include)
    body = "".join(f"    wire [{bits - 1}:0] {name};\n" for name, (_, bits) in CL_PORTS.items())
    body += f"    assign clk_main_a0 = clk, rst_main_n = rst_n;\n    cl_{prefix} cl (.*);\n"
    text += BENCH_TEMPLATE % (body + format_instances(CHANNELS, "clk"))
    if manifest.memory.external:
        ddr_channels = create_ddr_channels("cl_sh_ddr_axi_", 512, 64)
        body = format_instances(ddr_channels, "clk", len(CHANNELS))
        text += format_ddr_stub(body + "    assign sh_cl_ddr_is_ready = rst_n;\n")
        channels = CHANNELS | ddr_channels
    sources = [design / f"{prefix}_{name}.v" for name in ("shell", "clock")]
    bench = ShellBench(build_directory, temporary_directory, sources, text, channels, stall_percent)
    return bench, DdrModel(bench, 512) if manifest.memory.external else None


def format_ddr_stub(body=""):
    return format_stub("sh_ddr", SH_DDR_PORTS, body, "#(parameter DDR_PRESENT = 1) ")


class F2DmaDevice(XdmaDriverModel):
    """The XDMA Shell: a memory-mapped engine on PCIS. `reorder_writes` swaps bursts in pairs."""

    DATA_CHANNELS = ("pcis_w", "pcis_r")
    BURST_BYTES = 512

    def __init__(self, build_directory, temporary_directory, stall_percent):
        bench, ddr = create_bench(build_directory, temporary_directory, stall_percent)
        super().__init__(bench, 250)
        self.ddr, self.reorder_writes, self._addresses = ddr, False, {}

    def transfer(self, direction, view):
        self._addresses[direction] = 0
        return super().transfer(direction, view)

    def _list_bursts(self, direction, pages):
        bursts = []
        for page in pages:
            for start in range(0, page.size, self.BURST_BYTES):
                data = page[start : start + self.BURST_BYTES]
                bursts.append(((0, self._addresses[direction], data.size // 64 - 1, 6, 1), data))
                self._addresses[direction] += data.size
        return bursts

    def _write_chain(self, pages):
        self.bench.pop("pcis_b")  # of a transfer that timed out
        bursts = self._list_bursts("h2c", pages)
        if self.reorder_writes:
            bursts[1:3] = bursts[2:0:-1]
        for request, data in bursts:
            self.bench.push("pcis_aw", [request])
            values = [int.from_bytes(line, "little") for line in data.reshape(-1, 64)]
            beats = [(value, (1 << 64) - 1, n == len(values)) for n, value in enumerate(values, 1)]
            self.bench.push("pcis_w", beats)
        is_complete = yield from self._wait_for_beats("pcis_b", len(bursts))
        return sum(page.size for page in pages) if is_complete else None

    def _read_chain(self, pages):
        self.bench.pop("pcis_r")  # of a transfer that timed out
        bursts, byte_count = self._list_bursts("c2h", pages), sum(page.size for page in pages)
        self.bench.push("pcis_ar", [request for request, _ in bursts])
        if not (yield from self._wait_for_beats("pcis_r", byte_count // 64)):
            return None
        beats = iter(self.bench.pop("pcis_r"))
        for _, data in bursts:
            lines = data.reshape(-1, 64)
            for number, line in enumerate(lines, 1):
                axi_id, last, value, _ = next(beats)
                assert (axi_id, last) == (0, number == len(lines))
                line[:] = list(value.to_bytes(64, "little"))
        return byte_count


class F2SmallDevice(RegisterBusModel):
    """The Small Shell. It responds to the device's next `write_errors` writes with SLVERR."""

    def __init__(self, build_directory, temporary_directory, stall_percent):
        bench, ddr = create_bench(build_directory, temporary_directory, stall_percent)
        super().__init__(bench, 250)
        self.ddr = ddr
        self.sysfs, self.huge_pages = (
            temporary_directory / "devices",
            temporary_directory / "hugepages",
        )
        write_sysfs(self.sysfs)
        self.huge_pages.mkdir()
        self.frames = np.arange(512) + PAGE_ADDRESS // mmap.PAGESIZE
        self.write_errors = self.host_writes = 0
        self._random = random.Random(0)
        self._combining_buffer, self._addresses, self._beats = [], [], []

    def stall_results(self, is_stalled):
        """Back-pressure PCIM as a loaded host does, which eventually stalls the core."""
        self.bench.allow_beats("pcim_w", 0 if is_stalled else UNLIMITED)

    def open_page_map(self, mode, buffering):
        entries = (self.frames.astype("<u8") | 1 << 63).tobytes()
        return mock.MagicMock(io.FileIO, **{"__enter__.return_value.read.return_value": entries})

    def map_bar(self, path, size, offset=0):
        assert path.parent == self.sysfs / APPLICATION and offset % mmap.PAGESIZE == 0

        def store_combined(words, values):
            assert 0 <= words.start < words.stop <= size // 4
            assert (values.format, values.shape) == ("I", (words.stop - words.start,))
            self._buffer_stores(offset + 4 * words.start, values.tobytes())

        def store_uncached(word, value):
            self._random.shuffle(self._combining_buffer)
            stores, self._combining_buffer = self._combining_buffer, []
            self.write_pcis([*stores, (offset + 4 * word, value.to_bytes(4, "little"))])

        return {
            "resource0": BarModel(self.read_register, self.write_register),
            "resource4_wc": BarModel(write=store_combined),
            "resource4": BarModel(write=store_uncached),
        }[path.name]

    def _buffer_stores(self, address, data):
        """Split a copy into stores of any size. As in memcpy, some overlap the next."""
        while data:
            size = min(
                self._random.choice((1, 7, 8, 32, 64, 64, 64, 256, 512)), -address % 4096 or 4096
            )
            overlap = self._random.choice((0, 0, min(16, -(address + size) % 4096)))
            self._combining_buffer.append((address, data[: size + overlap]))
            address, data = address + size, data[size:]

    def write_pcis(self, stores):
        for first in range(0, len(stores), self.MAX_OUTSTANDING):
            group = stores[first : first + self.MAX_OUTSTANDING]
            for address, data in group:
                offset, beats = address % 64, (address % 64 + len(data) + 63) // 64
                padded = self._random.randbytes(offset) + data + self._random.randbytes(63)
                strobes = (1 << len(data)) - 1 << offset
                self.bench.push("pcis_aw", [(HOST_ID, address, beats - 1, 6, 1)])
                self.bench.push(
                    "pcis_w",
                    [
                        (
                            int.from_bytes(padded[64 * beat : 64 * beat + 64], "little"),
                            strobes >> 64 * beat & (1 << 64) - 1,
                            beat == beats - 1,
                        )
                        for beat in range(beats)
                    ],
                )
            responses = self.wait_for_responses("pcis_b", len(group), self.bench.cycle)
            assert {response[:2] for response in responses} == {(HOST_ID, 0)}

    def read_pcis(self, address, beats, count):
        """Issue `count` reads at once, and return every beat."""
        self.bench.push("pcis_ar", [(HOST_ID, address, beats - 1, 6, 1)] * count)
        return [
            beat[:-1] for beat in self.wait_for_responses("pcis_r", beats * count, self.bench.cycle)
        ]

    def run(self, cycles):
        super().run(cycles)
        if not self.bench.count_beats("pcim_aw") + self.bench.count_beats("pcim_w"):
            return
        self._addresses += self.bench.pop("pcim_aw")
        self._beats += self.bench.pop("pcim_w")
        is_master = (self.sysfs / APPLICATION / "config").read_bytes()[4] & 0b100
        with (self.huge_pages / f"hwgen-{APPLICATION}").open("r+b", buffering=0) as page:
            while self._addresses and self._beats:
                (axi_id, address, *burst, _), (data, *beat, _) = (
                    self._addresses.pop(0),
                    self._beats.pop(0),
                )
                assert (axi_id, burst, beat) == (0, [0, 6, 1], [(1 << 64) - 1, 1])
                assert address - PAGE_ADDRESS in range(0, 2 << 20, 64), "a write outside the page"
                has_error = self.write_errors > 0 or not is_master
                self.write_errors = max(0, self.write_errors - 1)
                self.bench.push("pcim_b", [(SLVERR * has_error,)])
                if not has_error:
                    page.seek(address - PAGE_ADDRESS)
                    page.write(data.to_bytes(64, "little"))
                    self.host_writes += 1


def attach_device(build_directory, temporary_directory, stall_percent=0):
    """Yield the device, and a function that opens the real transport on it."""
    arguments = (build_directory, temporary_directory, stall_percent)
    if read_board(build_directory).shell == "xdma":
        return attach_driver(build_directory, F2DmaDevice(*arguments))
    return _attach_small_shell(build_directory, F2SmallDevice(*arguments))


@contextmanager
def _attach_small_shell(build_directory, device):
    with (
        mock.patch.multiple(
            f2,
            PCI_DEVICES=device.sysfs,
            HUGE_PAGES=device.huge_pages,
            PAGE_MAP=SimpleNamespace(open=device.open_page_map),
            map_bar=device.map_bar,
            time=device,
            get_timeout_seconds=lambda manifest: 300e-6,  # of simulated time
        ),
        mock.patch.multiple(pcie, time=device, UPLOAD_TIMEOUT_SECONDS=50e-6),
    ):
        yield device, lambda: f2.F2Transport(read_manifest(build_directory), 0)
    device.bench.close()

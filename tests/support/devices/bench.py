"""A board's top level under Verilator, with each valid/ready channel as a queue."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from hwgen_common.formats.manifest import read_manifest
from hwgen_sim.compiler import compile_library
from hwgen_sim.design import list_verilog_sources

SOURCE_DIRECTORY = Path(__file__).parent
RECORD_BYTES = 80
UNLIMITED = 2**31 - 1
SLVERR = 2
START_CYCLES = 200  # for the resets and the clock generator

BENCH_TEMPLATE = """module bench (input clk, input core_clk);
    bit [7:0] resets;
    always @(posedge clk) resets <= {resets[6:0], 1'b1};
    wire rst_n = resets[7];
%s
endmodule
"""


@dataclass(frozen=True)
class BenchChannel:
    """The signals are `<prefix><field><suffix>`, and ready has a prefix of its own."""

    to_device: bool
    prefix: str
    ready_prefix: str
    fields: dict[str, int]
    suffix: str = ""

    def format_instance(self, queue, clock):
        names = ", ".join(self.prefix + field + self.suffix for field in reversed(self.fields))
        return (
            f"    {'source' if self.to_device else 'sink'} #({queue}, {sum(self.fields.values())}) "
            f"channel{queue} ({clock}, {self.prefix}valid{self.suffix}, "
            f"{self.ready_prefix}ready{self.suffix}, {{{names}}});\n"
        )


def create_register_channels(to_device, from_device):
    return {
        "aw": BenchChannel(True, f"{to_device}aw", f"{from_device}aw", {"addr": 32}),
        "w": BenchChannel(True, f"{to_device}w", f"{from_device}w", {"data": 32, "strb": 4}),
        "b": BenchChannel(False, f"{from_device}b", f"{to_device}b", {"resp": 2}),
        "ar": BenchChannel(True, f"{to_device}ar", f"{from_device}ar", {"addr": 32}),
        "r": BenchChannel(False, f"{from_device}r", f"{to_device}r", {"data": 32, "resp": 2}),
    }


def format_instances(channels, clock, first_queue=0):
    numbered = enumerate(channels.values(), first_queue)
    return "".join(channel.format_instance(queue, clock) for queue, channel in numbered)


def format_stub(name, ports, body="", parameters=""):
    return f"module {name} {parameters}(\n{format_port_list(ports)}\n);\n{body}endmodule\n"


def parse_ports(table):
    """Each port's direction and width by name, from rows of direction, prefix and `item:width`s."""
    return {
        prefix + item.partition(":")[0]: (direction, int(item.partition(":")[2] or 1))
        for direction, prefix, items in table
        for item in items.split()
    }


def format_port_list(table):
    return ",\n".join(
        f"{direction} logic [{bits - 1}:0] {name}" for name, (direction, bits) in table.items()
    )


class ShellBench:
    def __init__(
        self, build_directory, temporary_directory, sources, text, channels, stall_percent
    ):
        """`text` is the bench's Verilog, and `sources` the board's; the core's are added."""
        (temporary_directory / "bench.sv").write_text(text)
        core = list_verilog_sources(build_directory, read_manifest(build_directory))
        bench_sources = [
            SOURCE_DIRECTORY / "channels.sv",
            SOURCE_DIRECTORY / "primitives.sv",
            temporary_directory / "bench.sv",
        ]
        self._library = library = compile_library(
            [*bench_sources, *core, *sources],
            "bench",
            SOURCE_DIRECTORY / "harness.cpp",
            defines=["HWGEN_SIM"],
        )
        library.bench_open.restype = ctypes.c_void_p
        memories = f"+hwgen_mem={build_directory / 'mem'}".encode()
        self._handle = ctypes.c_void_p(library.bench_open(memories, stall_percent))
        self._channels = channels
        self._queues = {name: number for number, name in enumerate(channels)}
        self.cycle = 0
        self.run(START_CYCLES)
        for name in channels:
            self.allow_beats(name, UNLIMITED)

    def run(self, cycles):
        self._library.bench_run(self._handle, cycles)
        self.cycle += cycles

    def count_beats(self, name):
        return self._library.bench_count(self._handle, self._queues[name])

    def allow_beats(self, name, beats):
        """Let a channel from the device accept this many more beats."""
        self._library.bench_allow(self._handle, self._queues[name], beats)

    def push(self, name, beats):
        """Each beat is a tuple of its fields."""
        records = []
        for beat in beats:
            record = 0
            widths = self._channels[name].fields.values()
            for value, bits in zip(reversed(beat), reversed(widths), strict=True):
                record = record << bits | value
            records.append(record.to_bytes(RECORD_BYTES, "little"))
        self._library.bench_push(self._handle, self._queues[name], b"".join(records), len(records))

    def pop(self, name):
        """Every waiting beat, as a tuple of its fields and its cycle."""
        data = ctypes.create_string_buffer(self.count_beats(name) * RECORD_BYTES)
        self._library.bench_pop(self._handle, self._queues[name], data)
        raw, beats = data.raw, []
        for start in range(0, len(raw), RECORD_BYTES):
            record = int.from_bytes(raw[start : start + RECORD_BYTES], "little")
            cycle, fields = record >> 8 * (RECORD_BYTES - 4), []
            for bits in self._channels[name].fields.values():
                fields.append(record & (1 << bits) - 1)
                record >>= bits
            beats.append((*fields, cycle))
        return beats

    @property
    def handshake_violations(self):
        """How many times the device withdrew or changed a beat while it was valid."""
        return self._library.bench_handshake_violations(self._handle)

    def close(self):
        self._library.bench_close(self._handle)


class BarModel:
    """A substitute for a mapped BAR."""

    def __init__(self, read=None, write=None):
        self._read, self._write = read, write

    def __getitem__(self, word):
        return self._read(word)

    def __setitem__(self, words, values):
        self._write(words, values)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class RegisterBusModel:
    """Register accesses as PCIe issues them. Replaces the `time` module with simulated time."""

    MAX_OUTSTANDING = 32
    TIMEOUT_SECONDS = 8e-6

    def __init__(self, bench, megahertz):
        self.bench, self._hertz = bench, megahertz * 1e6
        self.max_access_seconds = 0.0  # seconds
        self.register_reads = 0
        self.ddr = None
        self._posted = []

    def run(self, cycles):
        self.bench.run(cycles)
        if self.ddr:
            self.ddr.serve_requests()

    def sleep(self, seconds):
        self._finish_writes()
        self.run(int(seconds * self._hertz))

    def monotonic(self):
        self.sleep(1e-6)  # the host's own work
        return self.seconds

    @property
    def seconds(self):
        return self.bench.cycle / self._hertz

    def read_register(self, word):
        # The read is timed from now, though it waits for the writes before it.
        issued = self.bench.cycle
        self._finish_writes()
        self.register_reads += 1
        self.bench.push("ar", [(4 * word,)])
        [(value, response, _)] = self.wait_for_responses("r", 1, issued)
        assert response == 0
        return value

    def write_register(self, word, value, strobes=0b1111):
        self._posted.append((word, int(value), strobes))
        if len(self._posted) == self.MAX_OUTSTANDING:
            self._finish_writes()

    def wait_for_responses(self, channel, count, issued):
        """Wait for the responses to transactions that were all issued in one cycle."""
        while self.bench.count_beats(channel) < count:
            assert self.bench.cycle - issued < 100 * self.TIMEOUT_SECONDS * self._hertz, "bus hung"
            self.run(16)
        beats = self.bench.pop(channel)
        assert len(beats) == count
        self.max_access_seconds = max(
            self.max_access_seconds, (beats[-1][-1] - issued) / self._hertz
        )
        return beats

    def _finish_writes(self):
        writes, self._posted = self._posted, []
        if writes:
            self.bench.push("aw", [(4 * word,) for word, *_ in writes])
            self.bench.push("w", [write[1:] for write in writes])
            assert not any(
                beat[0] for beat in self.wait_for_responses("b", len(writes), self.bench.cycle)
            )


def create_ddr_channels(prefix, data_bits, address_bits, *, writable=True):
    address = {"addr": address_bits, "len": 8, "size": 3, "burst": 2}
    fields = {"ar": address, "r": {"data": data_bits, "resp": 2, "last": 1}}
    if writable:
        write_data = {"data": data_bits, "strb": data_bits // 8, "last": 1}
        fields |= {"aw": address, "w": write_data, "b": {"resp": 2}}
    return {
        f"ddr_{name}": BenchChannel(name in ("r", "b"), prefix + name, prefix + name, widths)
        for name, widths in fields.items()
    }


class DdrModel:
    """An AXI4 memory at `base`. It responds to the next `write_errors` writes with SLVERR."""

    def __init__(self, bench, data_bits, *, base=0, memory=None):
        self.writable, self.write_errors, self.read_beats = memory is None, 0, 0
        self.memory = bytearray(b"\xa5" * (1 << 20)) if memory is None else memory
        self._bench, self._beat_bytes, self._base = bench, data_bits // 8, base
        self._addresses, self._beats = [], []

    def serve_requests(self):
        for request in self._bench.pop("ddr_ar"):
            starts = self._list_beat_addresses(request)
            beats = (bytes(self.memory[start : start + self._beat_bytes]) for start in starts)
            values = [int.from_bytes(beat, "little") for beat in beats]
            self._bench.push("ddr_r", [(v, 0, n == len(values)) for n, v in enumerate(values, 1)])
            self.read_beats += len(values)
        if self.writable:
            self._addresses += self._bench.pop("ddr_aw")
            self._beats += self._bench.pop("ddr_w")
        while self._addresses and self._beats:
            [start] = self._list_beat_addresses(self._addresses.pop(0))
            data, strobes, last, _ = self._beats.pop(0)
            assert (strobes, last) == ((1 << self._beat_bytes) - 1, 1)
            self._bench.push("ddr_b", [(SLVERR if self.write_errors else 0,)])
            if self.write_errors:
                self.write_errors -= 1
            else:
                end = start + self._beat_bytes
                self.memory[start:end] = data.to_bytes(self._beat_bytes, "little")

    def _list_beat_addresses(self, request):
        address, length, size, burst, _ = request
        start = address - self._base
        end = start + (length + 1) * self._beat_bytes
        assert (1 << size, burst, start % self._beat_bytes) == (self._beat_bytes, 1, 0)
        assert 0 <= start < end <= len(self.memory) and start >> 12 == end - 1 >> 12
        return range(start, end, self._beat_bytes)

"""A build's core under Verilator: a transport with probes and fault injection."""

import ctypes
import os
import tempfile
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.cell_faults import CellFaults, StuckBits
from hwgen_common.formats.contents import (
    FIRST_EXTERNAL_TABLE,
    Contents,
    pack_bits,
    write_external_table,
)
from hwgen_common.formats.manifest import Manifest, read_manifest
from hwgen_common.formats.memory_records import Bank, BankExtent, ExternalTable, StateBank
from hwgen_common.formats.registers import ROW_WORDS, Control, Register
from hwgen_host import core_access
from hwgen_sim import probes
from hwgen_sim.compiler import compile_library
from hwgen_sim.design import (
    check_files,
    get_loadable_banks,
    get_timeout_cycles,
    list_verilog_sources,
)
from hwgen_sim.sources import extract_inline_rows

MAX_STALLS = 0.95
# Compilation and simulation times are both proportional to the design's size, so optimisation
# breaks even at about the same cycle count for all designs.
_OPTIMISATION_THRESHOLD_CYCLES = 150_000
# The harness returns this often, so that Python can handle Ctrl-C.
_CYCLES_PER_CALL = 4096
# This long after a soft reset's write, every engine is stopped. A recurrent loop starts again
# before the write is answered.
_RESET_CYCLES = 10
UNLIMITED = 2**63
# `preload_contents` shortens a longer load to this many rows of each bank.
_MAX_LOAD_CYCLES = 1_000_000
_REGISTER_LOADED_ROWS = 16
# The range of a DDR controller's read latency, in the core's cycles.
_DEFAULT_MEMORY_LATENCY = (30, 90)


class Outcome(IntEnum):
    DONE = 0
    PAUSED = 1
    TIMEOUT = 2
    WRONG_TLAST = 3
    UNSTABLE_OUTPUT = 4
    ILLEGAL_BURST = 5


class Queue(IntEnum):
    INPUT = 0
    OUTPUT = 1
    RESULT_CYCLES = 2
    FIRST_TAP = 3


class Simulator:
    """The clock runs only inside a call, so consecutive calls make one unbroken stream.

    `taps` records every probe until `take_taps` takes it. `stalls` is the fraction of cycles on
    which each bus stalls. `samples_expected` lets a short run skip the C++ optimiser. `waves` is a
    VCD file to write. `inject_faults` is passed to the method of that name. Memories that the host
    loads start empty.
    """

    def __init__(
        self,
        build_directory: str | Path,
        *,
        taps: bool = False,
        stalls: float = 0.0,
        seed: int = 0,
        samples_expected: int | None = None,
        waves: Path | None = None,
        inject_faults: CellFaults | None = None,
    ) -> None:
        if not 0 <= stalls <= MAX_STALLS:
            raise HwgenError(f"stalls must be 0 to {MAX_STALLS}, not {stalls}")
        build_directory = Path(build_directory)
        self.manifest = manifest = read_manifest(build_directory)
        check_files(build_directory, manifest)
        self._timeout_cycles = int(get_timeout_cycles(manifest) / (1 - stalls))
        self._tapped = manifest.probes if taps else ()
        with tempfile.TemporaryDirectory(prefix="hwgen-") as rows_directory:
            sources = [
                extract_inline_rows(source, Path(rows_directory))
                for source in list_verilog_sources(build_directory, manifest)
            ]
            self._library = self._compile_library(
                sources,
                Path(__file__).with_name("harness.cpp"),
                optimise=_estimate_cycles(manifest, samples_expected)
                > _OPTIMISATION_THRESHOLD_CYCLES,
                waves=waves is not None,
            )
            self._bench: int | None = self._library.bench_open(
                os.fsencode(f"+hwgen_mem={build_directory.resolve() / 'mem'}"),
                os.fsencode(f"+hwgen_rows={rows_directory}"),
                os.fsencode(waves or ""),
                *map(ctypes.c_uint64, (manifest.wire.result_bytes, len(manifest.probes), taps)),
                ctypes.c_double(stalls),
                ctypes.c_uint64(seed),
            )
        self.result_cycles = np.empty(0, np.uint64)  # of each result of the last `receive`
        self._pending_upsets: list[CellFaults] = []
        self._external_image = np.zeros(0, np.uint8)
        self._external_stuck: StuckBits | None = None
        self.configure_external_memory()
        if inject_faults:
            self.inject_faults(inject_faults)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read_register(self, offset: int) -> int:
        value = np.zeros(1, np.uint32)
        if self._call("read", offset, value) == Outcome.TIMEOUT:
            raise DeviceTimeout(f"the core did not answer a read of register {offset:#x}")
        return int(value[0])

    def write_registers(self, offsets: np.ndarray, values: np.ndarray) -> None:
        offsets, values = np.array([offsets, values], np.uint32)
        for start in range(0, len(offsets), _CYCLES_PER_CALL):
            part = slice(start, start + _CYCLES_PER_CALL)
            if (
                self._call("write", offsets[part], values[part], len(values[part]))
                == Outcome.TIMEOUT
            ):
                raise DeviceTimeout("the core did not answer a register write")
        if self._pending_upsets and Register.CONTENTS_HIGH in offsets and self._is_loaded():
            while self._pending_upsets:
                self._write_faults(self._pending_upsets.pop())

    def preload_contents(self, contents: Contents) -> None:
        """Load a core whose memories are still empty, in at most about _MAX_LOAD_CYCLES.

        In a larger design the first rows of each bank pass through the registers, and the others
        are written to the arrays directly.
        """
        if _estimate_load_cycles(self.manifest) > _MAX_LOAD_CYCLES:
            for number in get_loadable_banks(self.manifest):
                later_rows = contents.banks[number].copy()
                later_rows[:_REGISTER_LOADED_ROWS] = 0
                self._write_faults(CellFaults(upsets={number: later_rows}))
            first_rows = tuple(words[:_REGISTER_LOADED_ROWS] for words in contents.banks)
            contents = replace(contents, banks=first_rows)
        core_access.load_contents(self, contents)

    def write_external_memory(self, image: np.ndarray) -> None:
        self._external_image = image = image.copy()
        if self._external_stuck:
            mask, value = (bits[: len(image)] for bits in self._external_stuck)
            image[: len(mask)] = image[: len(mask)] & ~mask | value
        self._call("write_memory", image, image.nbytes)

    def configure_external_memory(
        self, latency: tuple[int, int] = _DEFAULT_MEMORY_LATENCY, error_rate: float = 0.0
    ) -> None:
        """Set the range of a burst's latency in cycles, and the fraction of beats that fail."""
        if not 0 <= latency[0] <= latency[1] or not 0 <= error_rate <= 1:
            raise HwgenError(f"{latency=} must be an ascending range, and {error_rate=} 0 to 1")
        self._call("configure_memory", *latency, np.array([error_rate], np.float64))

    def inject_faults(self, faults: CellFaults) -> None:
        """Add stuck cells to the memory arrays, and invert the cells in `faults.upsets`.

        In a core that awaits its load, the upsets occur when the load completes.
        """
        if faults.upsets and not self._is_loaded():
            self._pending_upsets.append(CellFaults(upsets=faults.upsets))
            faults = CellFaults(stuck=faults.stuck)
        self._write_faults(faults)

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        self.send(samples)
        return self.receive(len(samples))

    def reset(self) -> None:
        self._call("clear")  # or the rest of the input would enter the core after its reset
        self._call("restart_probes", _RESET_CYCLES)
        self.write_registers(np.array([Register.CONTROL]), np.array([Control.RESET]))
        self._call("clear")

    def close(self) -> None:
        if self._bench is not None:
            self._call("close")
            self._bench = None

    @property
    def cycle(self) -> int:
        return self._call("cycle")

    @property
    def finished(self) -> int:
        """How many samples `receive` and `take_taps` can return without running the clock."""
        sizes: dict[int, int] = {Queue.OUTPUT: self.manifest.wire.result_bytes // 4}
        for number, probe in enumerate(self._tapped):
            sizes[Queue.FIRST_TAP + number] = probes.count_sample_words(probe)
        return min(self._call("queued", queue) // words for queue, words in sizes.items())

    def send(self, data: np.ndarray) -> None:
        """Run until the core has taken these bytes: samples, frames or any whole bus words."""
        if data.nbytes * 8 % self.manifest.wire.bus_bits:
            raise ValueError(f"{data.nbytes} bytes are not whole words of the bus")
        self._call("offer", np.ascontiguousarray(data), data.nbytes // 4)
        self._run_until(Queue.INPUT, 0, "took no input")

    def receive(self, samples: int) -> np.ndarray:
        """Run until that many results have left, and return their [sample, result_bytes] bytes."""
        size = self.manifest.wire.result_bytes
        results = self._pop_words(Queue.OUTPUT, samples * size // 4, "gave no result")
        self.result_cycles = self._pop_words(Queue.RESULT_CYCLES, 2 * samples, "").view(np.uint64)
        return results.view(np.uint8).reshape(samples, size)

    def idle(self, cycles: int) -> None:
        self._check_outcome(self._call("run", Queue.OUTPUT, UNLIMITED, cycles, UNLIMITED))

    def settle(self) -> None:
        """Run until every engine has done all that the input so far allows."""
        # An engine can work for a whole step before its probe sees a beat.
        engine_cycles = max(engine.worst_cycles_per_sample for engine in self.manifest.engines)
        idle_cycles = int(engine_cycles) + 256
        start = self.cycle
        while (end := max(start, self._call("last_probe_cycle")) + idle_cycles) > self.cycle:
            self.idle(end - self.cycle)

    def take_taps(self, samples: int) -> list[np.ndarray]:
        """For each probe of the manifest, the next samples' [sample, frame, *shape] values."""
        taps = []
        for number, probe in enumerate(self._tapped):
            count = samples * probes.count_sample_words(probe)
            words = self._pop_words(Queue.FIRST_TAP + number, count, f"did not finish {probe.node}")
            taps.append(probes.unpack_words(probe, words))
        return taps

    def force(self, probe: int, keep: np.ndarray, flip: np.ndarray) -> None:
        """From now on the probe passes `value & keep ^ flip`; both broadcast to [frame, *shape]."""
        site = self.manifest.probes[probe]
        keep_words = ~probes.pack_words(site, ~np.asarray(keep, np.int64))  # padding stays as it is
        flip_words = probes.pack_words(site, np.asarray(flip, np.int64))
        self._call("force", probe, keep_words, flip_words, len(keep_words))

    def release(self) -> None:
        """End every force."""
        for probe in range(len(self.manifest.probes)):
            self._call("force", probe, 0, 0, 0)

    def _compile_library(
        self, sources: list[Path], harness: Path, *, optimise: bool, waves: bool
    ) -> ctypes.CDLL:
        library = compile_library(
            sources,
            self.manifest.top,
            harness,
            defines=["HWGEN_SIM"],
            optimise=optimise,
            waves=waves,
        )
        library.bench_open.restype = ctypes.c_void_p
        for name in ("cycle", "last_probe_cycle", "queued"):
            getattr(library, f"bench_{name}").restype = ctypes.c_uint64
        return library

    def _is_loaded(self) -> bool:
        if not core_access.requires_load(self.manifest):
            return True
        return core_access.read_contents_hash(self) != core_access.EMPTY

    def _write_faults(self, faults: CellFaults) -> None:
        memory, no_cells = self.manifest.memory, np.zeros((0, 0), np.uint32)
        chip_banks: list[Bank | StateBank] = [*self.manifest.banks, *memory.state_banks]
        tables = dict(enumerate(memory.external_tables, FIRST_EXTERNAL_TABLE))
        for number in sorted({*faults.stuck, *faults.upsets}):
            planes = (
                *faults.stuck.get(number, (no_cells, no_cells)),
                faults.upsets.get(number, no_cells),
            )
            if table := tables.get(number):
                self._write_external_faults(table, [_pad_to_bank(table, words) for words in planes])
                continue
            if not 0 <= number < len(chip_banks):
                raise HwgenError(f"there is no bank {number}; the design has {len(chip_banks)}")
            bank = chip_banks[number]
            name = np.frombuffer(f"{bank.name}\0".encode(), np.uint8)
            if not self._call("inject", name, bank.rows, *(_pad_to_bank(bank, w) for w in planes)):
                raise HwgenError(
                    f"the RTL has no memory instance {bank.name}; build again to inject faults"
                )

    def _write_external_faults(self, table: ExternalTable, planes: list[np.ndarray]) -> None:
        assert self.manifest.memory.external
        mask, value, upsets = images = np.zeros(
            (3, self.manifest.memory.external.size_bytes), np.uint8
        )
        for image, words in zip(images, planes, strict=True):
            write_external_table(image, table, words)
        if mask.any():
            earlier = self._external_stuck or StuckBits(mask, value & mask)
            self._external_stuck = StuckBits(
                earlier.mask | mask, earlier.value & ~mask | value & mask
            )
        self.write_external_memory(self._external_image ^ upsets[: len(self._external_image)])

    def _pop_words(self, queue: int, count: int, symptom: str) -> np.ndarray:
        self._run_until(queue, count, symptom)
        words = np.empty(count, np.uint32)
        self._call("take", queue, words, count)
        return words

    def _run_until(self, queue: int, words: int, symptom: str) -> None:
        outcome: int = Outcome.PAUSED
        while outcome == Outcome.PAUSED:
            outcome = self._call("run", queue, words, _CYCLES_PER_CALL, self._timeout_cycles)
        if outcome == Outcome.TIMEOUT:
            raise DeviceTimeout(
                f"the core is stuck: it {symptom} in {self._timeout_cycles:,} cycles"
            )
        self._check_outcome(outcome)

    def _check_outcome(self, outcome: int) -> None:
        if outcome == Outcome.WRONG_TLAST:
            raise DeviceError(f"m_axis_tlast does not mark a result's end, on cycle {self.cycle}")
        if outcome == Outcome.UNSTABLE_OUTPUT:
            raise DeviceError(f"m_axis changed while it waited for tready, on cycle {self.cycle}")
        if outcome == Outcome.ILLEGAL_BURST:
            raise DeviceError(f"a read request on m_axi violates AXI4, before cycle {self.cycle}")

    def _call(self, name: str, *arguments: int | np.ndarray) -> int:
        if self._bench is None:
            raise DeviceError("the simulator is closed")
        words = (a.ctypes.data if isinstance(a, np.ndarray) else int(a) for a in arguments)
        function = getattr(self._library, f"bench_{name}")
        return function(ctypes.c_void_p(self._bench), *map(ctypes.c_uint64, words))


def _estimate_cycles(manifest: Manifest, sample_count: int | None) -> float:
    run_cycles = (sample_count or UNLIMITED) * manifest.cycles_per_sample
    return run_cycles + _estimate_load_cycles(manifest)


def _estimate_load_cycles(manifest: Manifest) -> int:
    banks = get_loadable_banks(manifest).values()
    return 4 * sum(bank.rows * (bank.width // 32 + 2) for bank in banks)


def _pad_to_bank(bank: BankExtent, words: np.ndarray) -> np.ndarray:
    """`words` for every row of `bank`, with at least the ROW_WORDS that the harness takes."""
    (columns,) = pack_bits(np.ones((1, bank.width), np.uint8))
    row_count, word_count = words.shape
    if row_count > bank.rows or word_count > len(columns) or (words & ~columns[:word_count]).any():
        raise HwgenError(
            f"a fault is outside {bank.memory}, of {bank.rows} rows of {bank.width} bits"
        )
    padded = np.zeros((bank.rows, max(ROW_WORDS, len(columns))), np.uint32)
    padded[:row_count, :word_count] = words
    return padded

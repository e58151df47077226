"""Single-event upsets under Verilator: inverting any flip-flop or memory cell on any cycle."""

import ctypes
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwgen_common.errors import DeviceTimeout, HwgenError
from hwgen_common.formats.cell_faults import CellFaults
from hwgen_common.formats.contents import FIRST_EXTERNAL_TABLE, read_contents
from hwgen_common.formats.manifest import Manifest, read_manifest
from hwgen_host import core_access
from hwgen_sim.compiler import compile_library
from hwgen_sim.design import get_timeout_cycles, list_verilog_sources
from hwgen_sim.sources import StateElement, list_state_elements
from hwgen_sim.verilator import UNLIMITED, Queue, Simulator

# A faulty run is compared with the fault-free one this often, and ends once their states agree.
_CHECKPOINT_CYCLES = 32
_LOADED, _BEFORE_UPSET = range(2)


class Upset(NamedTuple):
    """`element` indexes `list_core_state`, and `cycle` counts from the first result."""

    element: int
    row: int
    bit: int
    cycle: int


class UpsetOutcome(NamedTuple):
    """The [sample, byte] `results` that left the core: fewer than its samples in a hang."""

    results: np.ndarray
    violates_protocol: bool = False
    detected: bool = False
    corrected: bool = False


def list_core_state(build_directory: Path, manifest: Manifest) -> list[StateElement]:
    return list_state_elements(list_verilog_sources(build_directory, manifest), manifest.top)


def find_bank_elements(elements: Sequence[StateElement], manifest: Manifest) -> dict[int, int]:
    """The index in `elements` of the array of each bank of the manifest that is on the chip."""
    indices = {}
    for index, element in enumerate(elements):
        if element.depth is not None and element.path:
            # Version 1 left the engine's label out of the instance's name.
            indices[element.path[-1]] = indices[f"{element.path[0]}_{element.path[-1]}"] = index
    return {n: indices[bank.name] for n, bank in enumerate(manifest.banks) if bank.name in indices}


class UpsetSimulator(Simulator):
    """A loaded core whose state can be saved, restored and inverted bit by bit."""

    def __init__(self, build_directory: Path, *, samples_expected: int | None = None) -> None:
        manifest = read_manifest(build_directory)
        super().__init__(build_directory, samples_expected=samples_expected)
        self._upset_state = self._call("open_upsets")
        elements = list_core_state(build_directory, manifest)
        self._bank_elements = find_bank_elements(elements, manifest)
        tables = set(self._bank_elements.values())
        for index, element in enumerate(elements):
            path = ".".join(["TOP", manifest.top, *element.path])
            # Verilator keeps the escape of a name that needs one, as many of version 1 do.
            name = f"\\{element.name} " if "$" in element.name else element.name
            names = (np.frombuffer(f"{text}\0".encode(), np.uint8) for text in (path, name))
            # No upset elsewhere can write a read-only bank.
            is_digested = index not in tables or element.is_written
            if not self._call("add_variable", self._upset_state, *names, is_digested):
                raise HwgenError(f"Verilator has no variable {path}.{element.name}; build again")
        if core_access.requires_load(manifest):
            self.preload_contents(read_contents(build_directory, manifest))
        self.reset()
        self._call("save_snapshot", self._upset_state, _LOADED)
        self._loaded_image = self._external_image

    def close(self) -> None:
        if self._bench is not None:
            self._call("close_upsets", self._upset_state)
        super().close()

    def restore_loaded_state(self) -> None:
        """Undo everything since the load: every upset, force and reported error."""
        self._call("restore_snapshot", self._upset_state, _LOADED)
        self._external_image, self._external_stuck = self._loaded_image, None

    def flip_bank_bit(self, bank: int, row: int, bit: int) -> None:
        """Invert a cell of a table. For an external one, a reset discards the prefetched rows."""
        if bank < FIRST_EXTERNAL_TABLE:
            self.flip_bit(self._bank_elements[bank], row, bit)
            return
        self.inject_faults(CellFaults.create_upset(bank, row, bit))
        self.reset()

    def flip_bit(self, element: int, row: int, bit: int) -> None:
        self._call("flip_bit", self._upset_state, element, row, bit)

    def stick_bit(self, element: int, row: int, bit: int, value: int) -> None:
        self._call("stick_bit", self._upset_state, element, row, bit, value)

    def read_errors(self) -> tuple[bool, bool]:
        """Whether the core reports an uncorrected error, and whether a corrected one."""
        status = core_access.read_error_status(self)
        return status.memory_error or status.bus_error, status.corrected > 0

    def run_upsets(self, samples: np.ndarray, upsets: Iterable[Upset]) -> Iterator[UpsetOutcome]:
        """Yield the fault-free outcome of [sample, record, byte] `samples`, then each upset's.

        `upsets` must be sorted by cycle. The first sample's results leave before any of them
        occurs, so they strike a full pipeline.
        """
        result_words = samples.shape[1] * self.manifest.wire.result_bytes // 4
        word_count = len(samples) * result_words
        timeout_cycles = samples.shape[1] * get_timeout_cycles(self.manifest)
        self.restore_loaded_state()
        self._call("offer", np.ascontiguousarray(samples), samples.nbytes // 4)
        self._call("advance", timeout_cycles * len(samples), result_words)
        start = self.cycle
        self._call("save_snapshot", self._upset_state, _BEFORE_UPSET)
        digests = dict(self._run_checkpoints(start, word_count, timeout_cycles * len(samples)))
        expected = self._copy_output(word_count)
        if len(expected) < word_count:
            raise DeviceTimeout("the core gave too few results without any fault")
        # An upset may delay the results, but by less than the driver's timeout.
        cycle_limit = self.cycle - start + timeout_cycles
        yield UpsetOutcome(_split_results(expected, result_words))
        for upset in upsets:
            self._call("restore_snapshot", self._upset_state, _BEFORE_UPSET)
            self._call("advance", start + upset.cycle - self.cycle, UNLIMITED)
            self._call("save_snapshot", self._upset_state, _BEFORE_UPSET)
            self.flip_bit(upset.element, upset.row, upset.bit)
            checkpoints = self._run_checkpoints(start, word_count, cycle_limit)
            has_converged = any(digests.get(cycle) == digest for cycle, digest in checkpoints)
            words = self._copy_output(word_count)
            violates_protocol, errors = bool(self._call("has_violation")), (False, False)
            if has_converged:
                words = np.concatenate([words, expected[len(words) :]])
            else:
                try:
                    errors = self.read_errors()
                except DeviceTimeout:  # without its registers, the driver accepts no result
                    words = words[:result_words]
            yield UpsetOutcome(_split_results(words, result_words), violates_protocol, *errors)

    def _run_checkpoints(
        self, start: int, word_count: int, cycle_limit: int
    ) -> Iterator[tuple[int, int]]:
        """Run until the output is complete, and yield each checkpoint's cycle and state digest."""
        while (elapsed := self.cycle - start) < cycle_limit:
            self._call("advance", _CHECKPOINT_CYCLES - elapsed % _CHECKPOINT_CYCLES, word_count)
            if self._call("queued", Queue.OUTPUT) >= word_count:
                return
            yield self.cycle, self._call("digest_state", self._upset_state)

    def _copy_output(self, max_words: int) -> np.ndarray:
        words = np.empty(min(self._call("queued", Queue.OUTPUT), max_words), np.uint32)
        self._call("copy_output", words, len(words))
        return words

    def _compile_library(
        self, sources: list[Path], harness: Path, *, optimise: bool, waves: bool
    ) -> ctypes.CDLL:
        extension = Path(__file__).with_name("upset_harness.cpp")
        with tempfile.TemporaryDirectory(prefix="hwgen-") as directory:
            combined = Path(directory, harness.name)
            combined.write_text(harness.read_text() + extension.read_text())
            library = compile_library(
                sources,
                self.manifest.top,
                combined,
                defines=["HWGEN_SIM", "HWGEN_UPSETS"],
                optimise=optimise,
                writable_state=True,
            )
        for name in ("open", "open_upsets", "cycle", "last_probe_cycle", "queued", "digest_state"):
            getattr(library, f"bench_{name}").restype = ctypes.c_uint64
        return library


def _split_results(words: np.ndarray, result_words: int) -> np.ndarray:
    return words[: len(words) - len(words) % result_words].reshape(-1, result_words).view(np.uint8)

"""The driver: raw samples to scores through any transport, with recovery from device errors."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.contents import Contents, read_contents
from hwgen_common.formats.manifest import get_model_path, read_manifest
from hwgen_common.formats.registers import Register
from hwgen_common.formats.wire import WireFormat
from hwgen_host import core_access
from hwgen_host.membranes import Membranes, SpareAssignments, read_membranes, write_membranes
from hwgen_host.pipeline import Pipeline
from hwgen_host.pipeline.pipeline import check_cut
from hwgen_host.transports.base import Transport

Result = TypeVar("Result")
ProgressCallback = Callable[[int], object]

MAX_BATCH_BYTES = 1 << 22
_MAX_WORKERS = 32
log = logging.getLogger(__name__)


class MemoryCorruption(DeviceError):
    """The device's memories do not hold the values that were loaded into them."""


@dataclass(frozen=True)
class RepairResult:
    """The outcome of a self-test, and `contents` calibrated and arranged for its faults."""

    contents: Contents
    fault_count: int
    stuck_cell_count: int
    is_calibrated: bool
    test_seconds: float
    calibration_seconds: float


@dataclass(frozen=True)
class DeviceProgram:
    """A model as a design runs it. `contents` is None if the bitstream holds all the weights.

    `repair` runs the self-test, which erases the memories, and adapts the model to the faults.
    """

    pipeline: Pipeline
    contents: Contents | None
    repair: Callable[[Transport], RepairResult] | None = None


@dataclass
class DriverCounters:
    """Totals since the driver was opened."""

    resets: int = 0
    memory_errors: int = 0
    corrected_errors: int = 0
    self_tests: int = 0
    calibrations: int = 0
    loads: int = 0
    load_seconds: float = 0


class Driver:
    """Checks that the device holds the build directory's design, and streams samples through it.

    The first operation loads an empty device with `program`, by default the directory's own model.
    With `self_test`, it begins with `program.repair`. A device that holds another model is an
    error, unless `replace_model` is set. The driver owns `transport` and closes it.

    Threads may call any method but `load` concurrently: they encode in parallel, and share the
    link through a lock.
    """

    def __init__(
        self,
        build_directory: str | Path,
        transport: Transport,
        program: DeviceProgram | None = None,
        *,
        replace_model: bool = False,
        self_test: bool = False,
    ) -> None:
        self.counters = DriverCounters()
        self.last_repair: RepairResult | None = None
        self.failure: DeviceError | None = None  # set while recovery has failed
        # Identifies the sequence whose membranes the core holds. A reset clears it.
        self.state_owner: object = None
        self._link = transport
        self._link_lock = threading.Lock()
        # One worker more than the cores, since one is waiting for the link.
        worker_count = min((os.cpu_count() or 1) + 1, _MAX_WORKERS)
        self._workers = ThreadPoolExecutor(worker_count, "hwgen-batch")
        self._result_count = self._corrected_count = self._checked_row_count = 0
        self._is_synchronized = False
        self._forced_load: Callable[[Transport, Contents], int] | None = None
        try:
            self.manifest = manifest = read_manifest(Path(build_directory))
            self._program = program = program or read_own_program(Path(build_directory))
            self._contents = program.contents  # as loaded, after any repair
            self.needs_repair = self_test and program.repair is not None
            self._reports_errors = manifest.memory.protection != "none" or bool(
                manifest.memory.external
            )
            program.pipeline.check_wire(manifest.wire)
            core_access.check_identity(transport, manifest)
            device_hash = core_access.read_contents_hash(transport)
            if device_hash != self.contents_hash:
                self._require_contents(device_hash)
            is_other_model = device_hash not in (self.contents_hash, core_access.EMPTY)
            if is_other_model and manifest.fault_masks == "ram" and not replace_model:
                raise HwgenError(
                    f"the device holds another model ({device_hash}); name the model to use, or "
                    "restore the build directory's own with `hwgen load`"
                )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._link.close()

    @property
    def pipeline(self) -> Pipeline:
        return self._program.pipeline

    @property
    def contents_hash(self) -> str:
        """Identifies the model. A repair adapts the contents to one device, and keeps the hash."""
        return self._contents.hash if self._contents else self.manifest.contents_hash

    @property
    def class_count(self) -> int:
        return count_scores(self.pipeline, self.manifest.wire)

    def compute_scores(
        self,
        samples: np.ndarray,
        cut: str = "stored",
        on_progress: ProgressCallback | None = None,
        cancellation: threading.Event | None = None,
    ) -> np.ndarray:
        """Return float32 [sample, class] scores of samples from `Pipeline.prepare_samples`.

        `on_progress` receives the size of each finished batch. Setting `cancellation` drops the
        batches that have not reached the device, and raises `CancelledError`.
        """
        pipeline, wire = self.pipeline, self.manifest.wire
        check_cut(cut)
        record_bytes = max(wire.sample_bytes, wire.result_bytes)
        batch_size = min(pipeline.batch_size, max(1, MAX_BATCH_BYTES // record_bytes))
        if cut == "batch" and len(samples) > batch_size:
            pipeline, cut = pipeline.with_cut(samples), "stored"
        scores = np.empty((len(samples), self.class_count), np.float32)
        cancellation = cancellation or threading.Event()

        def exchange_records(records: np.ndarray) -> np.ndarray | None:
            return None if cancellation.is_set() else self.exchange_checked(records)

        def run_batch(start: int) -> int:
            batch = slice(start, start + batch_size)
            records = pipeline.encode_records(samples[batch], wire, cut)
            if (results := self.run_with_recovery(partial(exchange_records, records))) is None:
                raise CancelledError
            scores[batch] = pipeline.decode_records(results, wire)
            return len(records)

        starts = range(0, len(samples), batch_size)
        # With one batch there is nothing to overlap, and a thread would only add latency.
        futures = [self._workers.submit(run_batch, start) for start in starts if len(starts) > 1]
        counts = map(Future.result, futures) if futures else map(run_batch, starts)
        try:
            for count in counts:
                if on_progress:
                    on_progress(count)
        except BaseException:
            cancellation.set()
            wait([future for future in futures if not future.cancel()])
            raise
        return scores

    def exchange(self, records: np.ndarray) -> np.ndarray:
        """Convert packed samples to packed results."""
        return self.run_with_recovery(lambda: self.exchange_checked(records))

    def check_device(self) -> None:
        """Check the idle device's state and memories, and recover it if they have changed."""
        self.run_with_recovery(self._scan_memories)

    def load(
        self,
        program: DeviceProgram,
        *,
        check_all: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> int:
        """Write `program` to the device, and return the number of rows that were read back.

        If that fails, the previous model stays in use.
        """
        if program.contents is None:
            core_access.check_loadable(self.manifest)
        program.pipeline.check_wire(self.manifest.wire)
        with self._link_lock:
            previous = self._program, self._contents, self.failure
            self._program, self._contents = program, program.contents
            self.needs_repair |= bool(self.last_repair and self.last_repair.stuck_cell_count)
            self._is_synchronized = False
            self._forced_load = partial(
                core_access.load_contents, check_all=check_all, on_progress=on_progress
            )
            try:
                self._retry(self._scan_memories)
            except BaseException:
                self._program, self._contents, self.failure = previous
                self._is_synchronized = False
                raise
            finally:
                self._forced_load = None
            return self._checked_row_count

    def run_with_recovery(self, operation: Callable[[], Result]) -> Result:
        """Call `operation` with the link locked. After a `DeviceError`, recover and retry."""
        with self._link_lock:
            return self._retry(operation)

    def exchange_checked(self, records: np.ndarray) -> np.ndarray:
        """Exchange records, and raise if the results may be wrong. Needs `run_with_recovery`."""
        results = self._link.exchange(records)
        self._result_count = (self._result_count + len(records)) % 2**32
        self._check_registers()
        return results

    def save_membranes(self) -> Membranes | None:
        """Return a streaming core's state, if it can be restored. Needs `run_with_recovery`."""
        membranes = read_membranes(self._link, self.manifest, self._spare_assignments)
        self._check_registers()
        return membranes

    def restore_membranes(self, membranes: Membranes) -> None:
        """Needs `run_with_recovery`."""
        write_membranes(self._link, self.manifest, self._spare_assignments, membranes)

    @property
    def _spare_assignments(self) -> SpareAssignments:
        return self._contents.spare_assignments if self._contents else {}

    def _retry(self, operation: Callable[[], Result]) -> Result:
        attempts_left = 1 if self.failure else 2
        may_repair = self._program.repair is not None and not self.needs_repair
        # Scrubbing corrects an upset without the self-test, so those designs retry first.
        has_scrubber = self.manifest.memory.protection in ("auto", "full")
        while True:
            try:
                if not self._is_synchronized:
                    self._synchronize()
                self._is_synchronized = False  # stays so after any exception
                result = operation()
                self._is_synchronized, self.failure = True, None
                return result
            except DeviceError as error:
                self.counters.resets += 1
                attempts_left -= 1
                if isinstance(error, MemoryCorruption):
                    self.counters.memory_errors += 1
                    if may_repair and not (has_scrubber and attempts_left):
                        self.needs_repair, may_repair, attempts_left = True, False, 1
                if not attempts_left:
                    self.failure = error
                    raise
                log.warning("recovering the device: %s", error)

    def _synchronize(self) -> None:
        self.state_owner = None
        # A failed link may hold part of a message, which would corrupt the next read.
        self._link.reset()
        self._result_count = 0
        core_access.check_identity(self._link, self.manifest)
        if self.needs_repair and self._program.repair:
            self._repair_memories(self._program.repair)
        elif (device_hash := core_access.read_contents_hash(self._link)) != self.contents_hash:
            self._load_contents(self._require_contents(device_hash))
        elif (self._forced_load or self._has_persistent_error()) and self._contents:
            self._load_contents(self._contents)
        self.needs_repair = False

    def _require_contents(self, device_hash: str) -> Contents:
        """Return the contents that can replace those of `device_hash`."""
        if self._contents is None:
            raise DeviceError(
                f"the device holds the weights {device_hash}, but the build directory has "
                f"{self.contents_hash}; program it with this directory's bitstream"
            )
        return self._contents

    def _has_persistent_error(self) -> bool:
        if not (self._reports_errors and core_access.has_memory_error(self._link)):
            return False
        core_access.wait_for_scan(self._link, self.manifest)
        self._read_error_status()
        core_access.clear_errors(self._link)
        self._corrected_count = 0
        core_access.wait_for_scan(self._link, self.manifest)
        return core_access.has_memory_error(self._link)

    def _repair_memories(self, repair: Callable[[Transport], RepairResult]) -> None:
        try:
            self.last_repair = result = repair(self._link)
        except DeviceError:
            raise
        except HwgenError as error:
            raise DeviceError(f"self-repair failed: {error}") from error
        self.counters.self_tests += 1
        self.counters.calibrations += result.is_calibrated
        if result.stuck_cell_count:
            log.warning(
                "the self-test found %d stuck cells; the model was adapted to them",
                result.stuck_cell_count,
            )
        self._contents = replace(result.contents, hash=self.contents_hash)
        self._load_contents(self._contents)

    def _load_contents(self, contents: Contents) -> None:
        start = time.perf_counter()
        try:
            load = self._forced_load or core_access.load_contents
            self._checked_row_count = load(self._link, contents)
        except DeviceTimeout:
            raise
        except DeviceError as error:
            raise MemoryCorruption(str(error)) from error
        self._corrected_count = 0
        self.counters.loads += 1
        self.counters.load_seconds += time.perf_counter() - start

    def _scan_memories(self) -> None:
        if self._reports_errors:
            core_access.wait_for_scan(self._link, self.manifest)
        self._check_registers()
        if self._reports_errors:
            self._read_error_status()

    def _read_error_status(self) -> core_access.ErrorStatus:
        status = core_access.read_error_status(self._link)
        self.counters.corrected_errors += max(0, status.corrected - self._corrected_count)
        self._corrected_count = status.corrected
        return status

    def _check_registers(self) -> None:
        # A device that was reset, emptied or used by another program still returns results.
        if self._link.read_register(Register.SAMPLES_OUT) != self._result_count:
            raise DeviceError("the device's result count is wrong: it was reset, or is shared")
        if self._link.read_register(Register.CONTENTS_LOW) != int(self.contents_hash[8:], 16):
            raise DeviceError("the device's contents changed while it was in use")
        if self._reports_errors and core_access.has_memory_error(self._link):
            status = self._read_error_status()
            engines = self.manifest.engines
            names = [engine.name for n, engine in enumerate(engines) if n % 32 in status.engines]
            source = "external memory" if status.bus_error else ", ".join(names) or "the core"
            remedy = "" if self._contents else "; if it persists, program the bitstream again"
            raise MemoryCorruption(f"the device reports a memory error in {source}{remedy}")


def count_scores(pipeline: Pipeline, wire: WireFormat) -> int:
    """Return the number of scores per result. An on-chip decoder has reduced the outputs."""
    shape = wire.output.shape
    return shape[0] if wire.on_chip else pipeline.decoder.count_classes(shape)


def read_own_program(build_directory: Path) -> DeviceProgram:
    """Return the build directory's own model, read now in case the directory is rebuilt."""
    manifest = read_manifest(build_directory)
    pipeline = Pipeline.load(get_model_path(build_directory, manifest))
    needs_contents = core_access.requires_load(manifest)
    return DeviceProgram(
        pipeline, read_contents(build_directory, manifest) if needs_contents else None
    )

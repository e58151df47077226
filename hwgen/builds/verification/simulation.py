"""Running a stimulus through each simulator, as batches of results and probe values."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwgen.builds.verification.stimulus import Stimulus
from hwgen.builds.verification.testbench import (
    create_bench_vectors,
    render_recording_probes,
    render_verilog_testbench,
)
from hwgen.errors import HwgenError
from hwgen.network.model import Model
from hwgen.progress import progress
from hwgen_common.formats.contents import read_contents
from hwgen_common.formats.manifest import Manifest
from hwgen_host import core_access
from hwgen_sim.cocotb_bench import run_cocotb_bench
from hwgen_sim.design import check_files
from hwgen_sim.icarus_bench import LANGUAGE_MODES, run_icarus_bench
from hwgen_sim.verilator import Simulator

# A batch has about this many tapped values, which bounds the memory use.
_BATCH_VALUES = 1 << 21
_MAX_BATCH_SAMPLES = 256


@dataclass(frozen=True)
class SimulationJob:
    build_directory: Path
    manifest: Manifest
    model: Model
    stimulus: Stimulus
    stalls: float = 0.0
    seed: int = 0
    waves: Path | None = None


@dataclass(frozen=True)
class SimulatedBatch:
    first_sample: int
    inputs: np.ndarray
    results: np.ndarray
    taps: list[np.ndarray]
    cycles: np.ndarray  # from the start of the stream to each result


def simulate_with_verilator(job: SimulationJob) -> Generator[SimulatedBatch]:
    manifest, sample_count = job.manifest, job.stimulus.sample_count
    with Simulator(
        job.build_directory,
        taps=True,
        stalls=job.stalls,
        seed=job.seed,
        samples_expected=sample_count,
        waves=job.waves,
    ) as simulator:
        core_access.check_identity(simulator, manifest)
        if core_access.requires_load(manifest):
            simulator.preload_contents(read_contents(job.build_directory, manifest))
        batch_size = _BATCH_VALUES // job.model.network.values_per_sample
        batch_size = max(1, min(_MAX_BATCH_SAMPLES, batch_size))
        start_cycle = simulator.cycle
        pending: deque[tuple[int, np.ndarray]] = deque()
        for start in range(0, sample_count, batch_size):
            stop = min(start + batch_size, sample_count)
            pending.append((start, job.stimulus.get_inputs(range(start, stop))))
            simulator.send(manifest.wire.pack(pending[-1][1], np.arange(start, stop) == 0))
            # Waiting for a result while there is input to send would leave a gap in the stream.
            while pending and (stop == sample_count or simulator.finished >= len(pending[0][1])):
                first_sample, inputs = pending.popleft()
                results, taps = simulator.receive(len(inputs)), simulator.take_taps(len(inputs))
                cycles = simulator.result_cycles - start_cycle
                yield SimulatedBatch(first_sample, inputs, results, taps, cycles)
        if core_access.has_memory_error(simulator):
            raise HwgenError("the core's STATUS register reports an uncorrected memory error")


def simulate_with_cocotb(job: SimulationJob) -> Generator[SimulatedBatch]:
    check_files(job.build_directory, job.manifest)
    vectors, inputs = create_bench_vectors(job.model, job.manifest.wire, job.stimulus)
    with progress(None, "cocotb tests") as bar:

        def update_bar(finished_count: int, test_count: int) -> None:
            bar.total = test_count
            bar.update(finished_count - bar.n)

        observation = run_cocotb_bench(
            job.build_directory,
            job.manifest,
            vectors,
            vhdl_probes=render_recording_probes(job.manifest) if job.manifest.hdl == "vhdl" else {},
            seed=job.seed,
            waves=job.waves,
            on_test=update_bar,
        )
    yield SimulatedBatch(0, inputs[:-1], observation.results, observation.taps, observation.cycles)
    if observation.failure:
        raise HwgenError(observation.failure)


def simulate_with_icarus(job: SimulationJob) -> Generator[SimulatedBatch]:
    """Yield the same samples once for each language mode."""
    manifest = job.manifest
    check_files(job.build_directory, manifest)
    vectors, inputs = create_bench_vectors(job.model, manifest.wire, job.stimulus)
    sources = render_recording_probes(manifest)
    sources[f"{manifest.prefix}_tb.v"] = render_verilog_testbench(manifest, len(inputs))
    for language_mode in LANGUAGE_MODES:
        observation = run_icarus_bench(
            job.build_directory,
            manifest,
            vectors,
            extra_sources=sources,
            language_mode=language_mode,
            stalls=job.stalls,
            seed=job.seed,
            waves=job.waves,
        )
        results, taps, cycles = observation.results, observation.taps, observation.cycles
        yield SimulatedBatch(0, inputs[:-1], results, taps, cycles)
        if observation.failure:
            raise HwgenError(observation.failure)

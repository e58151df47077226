"""`hwgen verify`: simulate a build's RTL and compare every layer with the reference."""

from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, overload

import numpy as np

from hwgen.builds.report.build_report import refresh_build_report
from hwgen.builds.results import store_result
from hwgen.builds.verification import simulation
from hwgen.builds.verification.comparison import Difference, compare_with_reference
from hwgen.builds.verification.formal.proofs import FormalVerification, verify_formally
from hwgen.builds.verification.simulation import SimulationJob
from hwgen.builds.verification.stimulus import (
    Stimulus,
    select_stimulus,
)
from hwgen.data import DataSource
from hwgen.errors import HwgenError
from hwgen.network import reference
from hwgen.network.model import Model
from hwgen.progress import progress
from hwgen_common.files import FileType, check_output_file, write_atomically
from hwgen_common.formats.manifest import Manifest, get_model_path, read_manifest
from hwgen_sim.verilator import MAX_STALLS

SIMULATORS = {
    "verilator": simulation.simulate_with_verilator,
    "cocotb": simulation.simulate_with_cocotb,
    "ghdl": simulation.simulate_with_cocotb,
    "icarus": simulation.simulate_with_icarus,
}
# The default sample count with an event-driven testbench, which is slow, and with waveforms.
SHORT_RUN_SAMPLES = 4
MAX_BENCH_SAMPLES = 10_000


def _is_vcd_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).lstrip().startswith(b"$")


_VCD_FILE_TYPE = FileType("a VCD waveform file", _is_vcd_file)


@dataclass(frozen=True)
class Verification:
    """Every value is simulated."""

    samples: int
    mismatches: int  # samples that differ at any site
    accuracy: float | None
    cycles_per_sample: float | None  # the mean initiation interval
    cycles_per_step: float | None
    latency_cycles: int  # of the first sample, through an empty core
    sites: int  # tensors compared in each sample
    stimulus: str
    simulator: str
    hdl: str  # of the files that were simulated
    first_mismatch: Difference | None


class Mismatch(HwgenError):
    """The hardware differs from the reference. `verification` covers the samples run so far."""

    def __init__(self, verification: Verification) -> None:
        super().__init__(f"mismatch at {verification.first_mismatch}")
        self.verification = verification


@overload
def verify(build_directory: str | Path, *, formal: Literal[True]) -> FormalVerification: ...
@overload
def verify(
    build_directory: str | Path,
    *,
    data: DataSource | None = None,
    density: float | None = None,
    samples: int | None = None,
    sim: str | None = None,
    waves: str | Path | None = None,
    stalls: float = 0.0,
    seed: int = 0,
    formal: Literal[False] = False,
) -> Verification: ...
def verify(
    build_directory: str | Path,
    *,
    data: DataSource | None = None,
    density: float | None = None,
    samples: int | None = None,
    sim: str | None = None,
    waves: str | Path | None = None,
    stalls: float = 0.0,
    seed: int = 0,
    formal: bool = False,
) -> Verification | FormalVerification:
    """Simulate `build_directory`, and raise `Mismatch` at the first difference.

    `sim` defaults to the simulator for the build's HDL. `formal` runs the formal proofs in place
    of a simulation, and raises `ProofFailure` if one fails.
    """
    build_directory = Path(build_directory)
    if formal:
        if stalls or seed or any(x is not None for x in (data, density, samples, sim, waves)):
            raise HwgenError("formal=True runs no simulation, so it takes no other option")
        return verify_formally(build_directory)
    manifest, model = _open_build(build_directory)
    sim = _select_simulator(sim, manifest)
    if samples is None and (waves or sim != "verilator"):
        samples = SHORT_RUN_SAMPLES
    _check_options(sim, samples, stalls, seed)
    if waves:
        if Path(waves).suffix != ".vcd":
            raise HwgenError(f"waves must be a file name that ends in .vcd, not {str(waves)!r}")
        check_output_file(Path(waves), _VCD_FILE_TYPE)
    stimulus = select_stimulus(
        model, manifest.wire, data=data, density=density, samples=samples, seed=seed
    )
    with write_atomically(Path(waves)) if waves else nullcontext() as vcd_path:
        job = SimulationJob(build_directory, manifest, model, stimulus, stalls, seed, vcd_path)
        try:
            outcome: Verification | HwgenError = _run_job(job, sim)
        except HwgenError as error:
            if not (vcd_path and vcd_path.exists()):
                raise
            outcome = error  # the waveform of a failed run is kept
    if isinstance(outcome, HwgenError):
        raise outcome
    if store_result(build_directory, manifest, "verify", outcome):
        refresh_build_report(build_directory)
    return _raise_on_mismatch(outcome)


def verify_inputs(
    build_directory: str | Path, inputs: np.ndarray, *, stalls: float = 0.0, seed: int = 0
) -> Verification:
    """Verify under Verilator on [sample, frame, *shape] integers, as the core's wire takes them."""
    manifest, model = _open_build(Path(build_directory))
    if not manifest.wire.takes_raw_pixels:
        reference.check_inputs(model.network, inputs)
    stimulus = Stimulus(
        "the caller's inputs",
        len(inputs),
        lambda indices: inputs[indices.start : indices.stop],
    )
    job = SimulationJob(Path(build_directory), manifest, model, stimulus, stalls, seed)
    return _raise_on_mismatch(_run_job(job, "verilator"))


def _open_build(build_directory: Path) -> tuple[Manifest, Model]:
    manifest = read_manifest(build_directory)
    model = Model.load(get_model_path(build_directory, manifest))
    if manifest.wire.sequence:
        model = replace(model, network=model.network.as_streaming())
    return manifest, model


def _select_simulator(sim: str | None, manifest: Manifest) -> str:
    if sim not in (None, *SIMULATORS):
        raise HwgenError(f"sim must be one of {', '.join(SIMULATORS)}, not {sim!r}")
    if sim == {"verilog": "ghdl", "vhdl": "icarus"}[manifest.hdl]:
        raise HwgenError(f"sim={sim!r} cannot simulate this build, which has hdl={manifest.hdl!r}")
    if manifest.hdl == "vhdl":
        return "verilator" if sim == "verilator" else "ghdl"
    return sim or "verilator"


def _check_options(sim: str, samples: int | None, stalls: float, seed: int) -> None:
    if seed < 0:
        raise HwgenError(f"seed must not be negative, not {seed}")
    if not 0 <= stalls <= MAX_STALLS:
        raise HwgenError(f"stalls must be 0 to {MAX_STALLS}, not {stalls}")
    if stalls and sim in ("cocotb", "ghdl"):
        raise HwgenError(f"sim={sim!r} sets its own stalls, so stalls must be 0, not {stalls}")
    if sim != "verilator" and (samples or 0) > MAX_BENCH_SAMPLES:
        raise HwgenError(
            f"samples must be at most {MAX_BENCH_SAMPLES:,} with sim={sim!r}, not {samples}"
        )


def _run_job(job: SimulationJob, sim: str) -> Verification:
    """Stop at the first batch that differs. Corner cases are compared, but not scored or timed."""
    manifest, stimulus = job.manifest, job.stimulus
    sample_count = correct_count = mismatch_count = first_cycle = last_cycle = 0
    first_mismatch = None
    # A streaming core follows one sequence in the harness, and restarts on each step in a bench.
    is_sequence = job.model.network.streaming and sim == "verilator"
    sequence = reference.NetworkState(job.model.network) if is_sequence else None
    with (
        closing(SIMULATORS[sim](job)) as batches,
        progress(None, "verifying", total=stimulus.sample_count) as bar,
    ):
        for batch in batches:
            start = batch.first_sample
            mismatch_count, first_mismatch = compare_with_reference(
                job.model, manifest, batch.inputs, batch.results, batch.taps, start, sequence
            )
            if start == 0:
                correct_count, first_cycle = 0, int(batch.cycles[0])
            sample_count = min(start + len(batch.inputs), stimulus.sample_count)
            last_cycle = int(batch.cycles[sample_count - start - 1])
            if stimulus.labels is not None:
                results = batch.results[: sample_count - start]
                classes = job.model.pipeline.decode_records(results, manifest.wire).argmax(axis=1)
                correct_count += int(np.sum(classes == stimulus.labels[start:sample_count]))
            bar.update(sample_count - bar.n)
            if first_mismatch:
                break
    interval = (last_cycle - first_cycle) / (sample_count - 1) if sample_count > 1 else None
    return Verification(
        samples=sample_count,
        mismatches=mismatch_count,
        accuracy=None if stimulus.labels is None else correct_count / sample_count,
        cycles_per_sample=interval,
        cycles_per_step=interval and interval / job.model.network.steps,
        latency_cycles=first_cycle,
        sites=len(manifest.probes) + 1,
        stimulus=stimulus.description,
        simulator=sim,
        hdl="vhdl" if sim == "ghdl" else "verilog",
        first_mismatch=first_mismatch,
    )


def _raise_on_mismatch(verification: Verification) -> Verification:
    if verification.first_mismatch:
        raise Mismatch(verification)
    return verification

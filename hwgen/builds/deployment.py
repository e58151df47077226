"""Running a built design on a device, or under Verilator."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from hwgen.builds.devices import FaultSpecs, open_transport, read_program
from hwgen.errors import HwgenError
from hwgen.network.model import Model
from hwgen.progress import progress
from hwgen_common.errors import wrap_validation_errors
from hwgen_common.files import SCORES_FILE_TYPE, check_output_file, write_atomically
from hwgen_common.formats.contents import list_fixed_banks
from hwgen_common.formats.manifest import read_manifest
from hwgen_host import core_access
from hwgen_host.driver import DeviceProgram, Driver, count_scores
from hwgen_host.inputs import read_inputs
from hwgen_host.pipeline.metrics import Metrics, compute_metrics
from hwgen_host.pipeline.pipeline import check_cut
from hwgen_host.recording_files import InputSource, read_recordings
from hwgen_host.sequence_state import check_streaming_cut, score_sequence
from hwgen_host.transports import DeviceAddress

TOKEN_VARIABLE = "HWGEN_TOKEN"


@dataclass(frozen=True)
class RunResult:
    """The metrics are None unless the inputs have labels."""

    predictions: list[int] | list[str] | list[list[float]]  # labels, or regression values
    accuracy: float | None
    rmse: float | None
    mae: float | None
    r2: float | None
    files: list[str] | None  # of each prediction, if the inputs are image files
    faults: int | None  # that the self-test found, if the device needed a repair


@dataclass(frozen=True)
class LoadResult:
    contents_hash: str
    rows: int
    rows_checked: int
    faults: int | None  # that the self-test found, if the device needed a repair


@dataclass(frozen=True)
class ServerInfo:
    url: str
    name: str
    device: str


def run(
    build_directory: str | Path,
    inputs: InputSource,
    *,
    device: str = "verilator",
    path: str | Path | None = None,
    slot: int | str | None = None,
    model: Model | str | Path | None = None,
    cut: str = "stored",
    scores: str | Path | None = None,
    inject_faults: FaultSpecs = (),
) -> RunResult:
    """Run an array, or .npy, .npz, CSV and image files. `scores` is an .npy file to write.

    On a streaming design each array or file is one recording, with one prediction per step.
    """
    build_directory, address = Path(build_directory), DeviceAddress(device, path, slot)
    manifest = read_manifest(build_directory)
    check_cut(cut)
    program = read_program(build_directory, manifest, model)
    pipeline, is_streaming = program.pipeline, manifest.wire.sequence is not None
    class_count = count_scores(pipeline, manifest.wire)
    if is_streaming:
        check_streaming_cut(cut)
        batches = read_recordings(inputs, pipeline, class_count)
    else:
        batches = [read_inputs(inputs, pipeline, class_count)]
    if scores is not None:
        if Path(scores).suffix.lower() != ".npy":
            raise HwgenError(f"scores='{scores}' must end in .npy")
        input_paths = [model, *(path for batch in batches for path in batch.paths)]
        check_output_file(Path(scores), SCORES_FILE_TYPE, input_paths)
    sample_count = sum(len(batch.samples) for batch in batches)
    transport = open_transport(build_directory, address, inject_faults, sample_count)
    with (
        Driver(build_directory, transport, program, replace_model=model is not None) as driver,
        progress(None, "running", total=sample_count) as bar,
    ):
        parts = [
            score_sequence(driver, batch.samples, bar.update)
            if is_streaming
            else driver.compute_scores(batch.samples, cut, bar.update)
            for batch in batches
        ]
    score_array = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if scores is not None:
        with write_atomically(Path(scores)) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, score_array)
    metrics = Metrics()
    if len(labels := [batch.labels for batch in batches if batch.labels is not None]) == len(parts):
        step_labels = np.concatenate(labels).repeat(len(score_array) // sample_count, axis=0)
        metrics = compute_metrics(pipeline.decoder, score_array, step_labels)
    return RunResult(
        predictions=pipeline.decoder.predict(score_array).tolist(),
        **asdict(metrics),
        files=None if is_streaming else batches[0].image_names,
        faults=_get_fault_count(driver),
    )


def load(
    build_directory: str | Path,
    model: Model | str | Path | None = None,
    *,
    device: str,
    path: str | Path | None = None,
    slot: int | str | None = None,
    quick: bool = False,
    inject_faults: FaultSpecs = (),
) -> LoadResult:
    """Write `model`, or the build directory's own, to the device's memories, and read it back.

    `quick` reads back only a few rows of each bank.
    """
    build_directory, address = Path(build_directory), DeviceAddress(device, path, slot)
    manifest = read_manifest(build_directory)
    if not core_access.requires_load(manifest):
        core_access.check_loadable(manifest)
    program = read_program(build_directory, manifest, model)
    fixed_banks = list_fixed_banks(manifest.banks, manifest.fault_masks)
    row_count = sum(bank.rows for n, bank in enumerate(manifest.banks) if n not in fixed_banks)
    transport = open_transport(build_directory, address, inject_faults, sample_count=0)
    with (
        Driver(build_directory, transport, program, replace_model=True) as driver,
        progress(None, "loading", total=2 * row_count) as bar,
    ):
        checked_count = driver.load(program, check_all=not quick, on_progress=bar.update)
    return LoadResult(driver.contents_hash, row_count, checked_count, _get_fault_count(driver))


def serve(
    build_directory: str | Path,
    *,
    device: str = "verilator",
    path: str | Path | None = None,
    slot: int | str | None = None,
    model: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str = "hwgen",
    cut: str = "stored",
    token_file: str | Path | None = None,
    queue: int = 32,
    max_request_mb: int = 32,
    inject_faults: FaultSpecs = (),
    on_ready: Callable[[ServerInfo], object] = lambda server: None,
) -> None:
    """Serve the design over the Open Inference Protocol until SIGTERM or SIGINT.

    SIGHUP, or a `load` request, reads the file `model` again and swaps it in.
    """
    # Importing the HTTP stack would slow down `run`.
    from hwgen_host.daemon.server import Daemon, get_url, open_listener
    from hwgen_host.daemon.service import InferenceService
    from hwgen_host.daemon.settings import DaemonSettings

    build_directory, address = Path(build_directory), DeviceAddress(device, path, slot)
    settings = DaemonSettings(
        host=host,
        port=port,
        name=name,
        cut=cut,
        token=_read_token(token_file),
        queue=queue,
        max_request_mb=max_request_mb,
    )
    manifest = read_manifest(build_directory)

    def read_model_again() -> DeviceProgram:
        if model is None:
            raise HwgenError("there is no model file to swap in; start the daemon with one")
        return read_program(build_directory, manifest, model)

    program = read_program(build_directory, manifest, model)
    with (
        open_listener(settings) as listener,
        Driver(
            build_directory,
            open_transport(build_directory, address, inject_faults),
            program,
            replace_model=model is not None,
            self_test=True,
        ) as driver,
    ):
        server = ServerInfo(get_url(listener), name, device)
        daemon = Daemon(InferenceService(driver, settings, read_model_again))
        daemon.serve_on(listener, lambda: on_ready(server))


def _get_fault_count(driver: Driver) -> int | None:
    return driver.last_repair.fault_count if driver.last_repair else None


def _read_token(token_file: str | Path | None) -> str | None:
    if token_file is None:
        return os.environ.get(TOKEN_VARIABLE)
    with wrap_validation_errors(token_file):
        return Path(token_file).read_text("utf-8-sig").strip()

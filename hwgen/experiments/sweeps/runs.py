"""One run of a sweep: training a model, and scoring it on fault maps that it has not seen."""

import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hwgen.data import Dataset, select_subset
from hwgen.faults import layers_of, parse_faults
from hwgen.faults.calibration import calibrate_model, has_moments
from hwgen.network.evaluation import compute_scores, load_test_data
from hwgen.network.model import Model
from hwgen.training.options import RECIPE_VERSION, TrainOptions
from hwgen.training.train import train
from hwgen_common.formats.versioning import Document
from hwgen_host.pipeline.metrics import compute_metrics

MODELS_DIRECTORY = "models"
# Far from the consecutive seeds of a sweep's runs, which draw the maps that training sees.
_UNSEEN_SEED_STRIDE = 1_000_003
_CALIBRATION_SAMPLES = 1000
# The threads of a Dask worker would share torch's one random generator.
_TRAINING_LOCK = threading.Lock()

# The data set's name, its frames and its task: event data is binned anew for each step count.
DatasetKey = tuple[str, int | None, str | None]


@dataclass(frozen=True, kw_only=True)
class SweepRun:
    """`trained` is the journal's result, if the run has one and needs no new model."""

    data: str
    faults: str
    options: TrainOptions
    unseen_faults: tuple[str, ...] = ()
    unseen_maps: int = 0
    model_path: Path | None = None
    trained: Document | None = None

    @property
    def dataset_key(self) -> DatasetKey:
        return self.data, self.options.steps, self.options.task


def execute_run(datasets: Mapping[DatasetKey, Dataset], run: SweepRun) -> Document:
    dataset = datasets[run.dataset_key]
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = run.model_path or Path(temporary_directory, "model.safetensors")
        result = run.trained or _train_model(path, dataset, run)
        unseen = {spec: _score_unseen_maps(path, dataset, run, spec) for spec in run.unseen_faults}
    return result | {"unseen": unseen}


def _train_model(path: Path, dataset: Dataset, run: SweepRun) -> Document:
    with _TRAINING_LOCK:
        training = train(path, data=dataset, faults=run.faults, **run.options.model_dump())
    result: Document = {"seed": run.options.seed, "fault_ratio": training.fault_ratio}
    if training.rmse is None:
        result |= {
            "accuracy": training.accuracy,
            "validation_accuracy": training.validation_accuracy,
        }
    else:
        result |= {"rmse": training.rmse, "validation_rmse": training.validation_rmse}
    model_file = run.model_path and f"{MODELS_DIRECTORY}/{run.model_path.name}"
    return result | {"model_file": model_file, "recipe": RECIPE_VERSION}


def _score_unseen_maps(path: Path, dataset: Dataset, run: SweepRun, faults: str) -> Document:
    """The mean test metric over the maps, with the model as stored and calibrated for each."""
    model, spec = Model.load(path), parse_faults(faults)
    x, y = load_test_data(model, dataset, samples=run.options.samples, stratify=True)
    samples = None
    if not has_moments(model):
        samples = dataset.x_train[select_subset(dataset.y_train, _CALIBRATION_SAMPLES)]

    def measure_metric(scored: Model) -> float | None:
        metrics = compute_metrics(scored.pipeline.decoder, compute_scores(scored, x), y)
        return metrics.rmse if metrics.accuracy is None else metrics.accuracy

    rows = []
    for number in range(1 if spec.path else run.unseen_maps):
        seed = run.options.seed + (spec.seed or 0) + _UNSEEN_SEED_STRIDE * (number + 1)
        fault_map = replace(spec, seed=seed).draw(layers_of(model.network))
        stored = replace(model, network=fault_map.apply(model.network))
        calibrated = calibrate_model(model, fault_map, samples)
        rows.append((fault_map.ratio, measure_metric(stored), measure_metric(calibrated)))
    means = np.mean(np.array(rows, float), axis=0).tolist()
    return dict(zip(("ratio", "stored", "calibrated"), means, strict=True))

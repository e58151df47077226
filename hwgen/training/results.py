"""Exporting and scoring a trained model, and recording how it was made."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from hwgen.data import select_subset
from hwgen.data.dataset import LabelledSamples
from hwgen.faults import FaultMap, FaultSpec, layers_of
from hwgen.faults.calibration import RESAMPLED_FAULTS, compute_expected_network
from hwgen.faults.maps import LayerFaults, ParameterFaults
from hwgen.network.evaluation import compute_scores
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes.elementwise import AffineNode
from hwgen.training.qat.model import QatModel
from hwgen.training.splits import Splits
from hwgen.training.trainer import Trainer
from hwgen_host.pipeline.metrics import Metrics, compute_metrics

# A model that stores no map is scored on this many maps that training never drew.
UNSEEN_MAP_COUNT = 5
_STATISTICS_VALUES = 1 << 26
_STATISTICS_SAMPLE_RANGE = (8, 1000)
_GPU_BATCH_VALUES = 1 << 27
_FLOAT64_BITS = 53


@dataclass(frozen=True, kw_only=True)
class Training:
    """The integer network's results. `samples` counts the test samples.

    A classifier has accuracies, and a regression model has `rmse`, `mae` and `r2`; the others are
    None. `input_density` is the fraction of non-zero inputs of each synapse node. `epoch_losses`
    covers the epochs that this call ran.
    """

    path: Path
    accuracy: float | None
    rmse: float | None
    mae: float | None
    r2: float | None
    samples: int
    data: str
    fault_ratio: float
    validation_accuracy: float | None
    validation_rmse: float | None
    resumed_epochs: int
    input_density: dict[str, float]
    epoch_losses: list[float]

    def get_provenance(self) -> dict[str, object]:
        metrics = {"accuracy": self.accuracy} if self.rmse is None else {"rmse": self.rmse}
        return {"data": self.data, **metrics, "test_samples": self.samples}


def score_training(
    path: Path,
    models: list[Model],
    splits: Splits,
    trainer: Trainer,
    faults: FaultMap,
    resumed_epochs: int,
) -> Training:
    """The result for a model under each of its maps, which `models` holds."""
    validation = Metrics()
    if len(splits.validation[0]):
        validation = measure_metrics(models, splits.validation, trainer.device)
    activity, synapses = models[0].activity, models[0].network.synapses
    return Training(
        path=path,
        **asdict(measure_metrics(models, splits.test, trainer.device)),
        samples=len(splits.test[0]),
        data=splits.name,
        fault_ratio=faults.ratio,
        validation_accuracy=validation.accuracy,
        validation_rmse=validation.rmse,
        resumed_epochs=resumed_epochs,
        input_density={node.name: activity[node.source] for node in synapses},
        epoch_losses=trainer.epoch_losses,
    )


def export_model(trainer: Trainer, resampled_faults: FaultSpec | None = None) -> Model:
    """The integer model of a trainer whose statistics are frozen."""
    pipeline, network = trainer.export_pipeline(), trainer.qat_model.export_network()
    samples, targets = trainer.loader.samples, trainer.loader.targets.cpu().numpy()
    count = np.clip(_STATISTICS_VALUES // network.values_per_sample, *_STATISTICS_SAMPLE_RANGE)
    inputs = pipeline.encode(samples[select_subset(targets, int(count))])
    if resampled_faults is None:
        return Model.create(network, pipeline, inputs, {})
    expected = compute_expected_network(network, resampled_faults)
    provenance = {RESAMPLED_FAULTS: str(resampled_faults)}
    return replace(Model.create(expected, pipeline, inputs, provenance), network=network)


def apply_unseen_maps(model: Model, spec: FaultSpec, seed: int) -> list[Model]:
    """`model` under each of several maps of `spec`."""
    layers, first_seed = layers_of(model.network), seed if spec.seed is None else spec.seed
    maps = (replace(spec, seed=first_seed + n).draw(layers) for n in range(UNSEEN_MAP_COUNT))
    return [replace(model, network=faults.apply(model.network)) for faults in maps]


def measure_metrics(models: list[Model], split: LabelledSamples, device: torch.device) -> Metrics:
    """The metrics of the predictions of all `models` together."""
    samples, targets = split
    scores = [
        compute_device_scores(model, samples, device)
        if device.type != "cpu" and _fits_float64(model.network)
        else compute_scores(model, samples)
        for model in models
    ]
    all_targets = np.concatenate([targets] * len(models))
    return compute_metrics(models[0].pipeline.decoder, np.concatenate(scores), all_targets)


@torch.no_grad()
def compute_device_scores(model: Model, samples: np.ndarray, device: torch.device) -> np.ndarray:
    """`model.scores`, bit for bit, in float64. The reference would take longer than training."""
    qat_model, pipeline = QatModel(model.network).to(device).eval(), model.pipeline
    batch_size = max(_GPU_BATCH_VALUES // model.network.values_per_sample, 1)
    scores = []
    for start in range(0, len(samples), batch_size):
        frames = torch.from_numpy(pipeline.encode(samples[start : start + batch_size]))
        outputs = qat_model(frames.to(device).double()).transpose(0, 1)
        scores.append(pipeline.decode(outputs.long().cpu().numpy()))
    return np.concatenate(scores)


def _fits_float64(network: Network) -> bool:
    return all(
        network.types[node.name].bits + (node.shift if isinstance(node, AffineNode) else 0)
        < _FLOAT64_BITS
        for node in network.nodes
    )


def describe_faults(spec: FaultSpec) -> str:
    """The specification's text, but only the name of a file, so that the model holds no path."""
    return spec.path.name if spec.path else str(spec)


def identify_faults(spec: FaultSpec, faults: FaultMap) -> list[object]:
    """Values that distinguish one run's faults from another's, even if a map file has changed."""
    entries: list[LayerFaults | ParameterFaults] = [
        *faults.layers.values(),
        *faults.parameters.values(),
    ]
    arrays = [(entry.stuck_mask, entry.stuck_value, entry.flip_mask) for entry in entries]
    return [describe_faults(spec), spec.onset, *(array for group in arrays for array in group)]

"""`hwgen.calibrate` and `hwgen.evaluate`: a model under a fault map that it was not trained for."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hwgen.data import DataSource, load_calibration_samples
from hwgen.errors import HwgenError
from hwgen.faults.calibration import calibrate_model, has_moments
from hwgen.faults.maps import FaultMap, layers_of
from hwgen.faults.spec import FaultSpec, parse_faults
from hwgen.network.evaluation import (
    compute_scores,
    describe_data,
    get_training_dataset,
    load_test_data,
)
from hwgen.network.model import Model
from hwgen.network.recordings import load_recording, score_recording
from hwgen_common.files import MODEL_FILE_TYPE, check_output_file
from hwgen_host.pipeline.metrics import compute_metrics

_MAX_CALIBRATION_SAMPLES = 2000
# Each sample of a convolutional network gives many observations, so it needs fewer samples.
_MAX_CALIBRATION_VALUES = 1 << 25


@dataclass(frozen=True)
class Calibration:
    path: Path
    fault_ratio: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Metrics of the integer reference: `accuracy`, or for regression `rmse`, `mae` and `r2`.

    `samples` counts the steps of a stream. `trained_on` is the data set that the model names.
    """

    accuracy: float | None
    rmse: float | None
    mae: float | None
    r2: float | None
    samples: int
    data: str
    trained_on: str | None


def calibrate(
    model: Model | str | Path,
    out: str | Path,
    *,
    faults: FaultSpec | str | Path,
    data: DataSource | None = None,
    seed: int = 0,
) -> Calibration:
    """Adapt `model` to `faults` with no labels and no retraining, and write it to `out`.

    The training samples of `data` replace the input statistics that the model stores.
    """
    out, spec = Path(out), parse_faults(faults)
    check_output_file(out, MODEL_FILE_TYPE, [model, spec.path, data])
    calibrated = _calibrate_for(Model.load(model), spec, seed, data)
    calibrated.save(out)
    return Calibration(out, FaultMap.from_network(calibrated.network).ratio)


def evaluate(
    model: Model | str | Path,
    *,
    data: DataSource | None = None,
    samples: int | None = None,
    faults: FaultSpec | str | Path | None = None,
    calibrate: bool = False,
    seed: int = 0,
    streaming: bool = False,
) -> Evaluation:
    """Score `model` on the test split of `data`, or on a class-balanced subset of `samples`.

    `faults`, drawn with `seed`, replaces the model's map, and `calibrate` adapts the model to it
    first. With `streaming`, the data is one recording and every step is scored.
    """
    model = Model.load(model)
    if calibrate and faults is None:
        raise HwgenError("calibrate=True needs faults, the map to calibrate for")
    if streaming:
        recording = load_recording(model, data, samples)
        if recording.labels is None:
            raise HwgenError(f"{describe_data(data)} has no array named labels to score against")
        x, y = recording.inputs, recording.labels
    else:
        x, y = load_test_data(model, data, samples=samples)
    if calibrate:
        model = _calibrate_for(
            model, parse_faults(faults), seed, None if has_moments(model) else data
        )
    elif faults is not None:
        fault_map = parse_faults(faults).draw(layers_of(model.network), seed)
        model = replace(model, network=fault_map.apply(model.network))
    scores = score_recording(model, x) if streaming else compute_scores(model, x)
    return Evaluation(
        **asdict(compute_metrics(model.pipeline.decoder, scores, y)),
        samples=len(y),
        data=describe_data(data),
        trained_on=get_training_dataset(model),
    )


def _calibrate_for(model: Model, spec: FaultSpec, seed: int, data: DataSource | None) -> Model:
    fault_map, samples = spec.draw(layers_of(model.network), seed), None
    if data is None and not has_moments(model):
        if get_training_dataset(model) not in ("sample", "fashion-mnist"):
            raise HwgenError("the model stores no input statistics; give its training set as data")
        data = "sample"
    if data is not None:
        count = max(16, _MAX_CALIBRATION_VALUES // model.network.values_per_sample)
        count = min(count, _MAX_CALIBRATION_SAMPLES)
        samples = load_calibration_samples(data, samples=count, pipeline=model.pipeline)[0]
        samples = model.pipeline.prepare_samples(samples)
    calibrated = calibrate_model(model, fault_map, samples)
    description = spec.path.name if spec.path else str(spec)
    return replace(calibrated, provenance=calibrated.provenance | {"faults": description})

"""`hwgen.repair`: a short retraining of any model for a new fault map."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from hwgen.data import Dataset, DataSource, load_dataset
from hwgen.data.dataset import LabelledSamples
from hwgen.errors import HwgenError
from hwgen.faults import FaultMap, FaultSpec, layers_of, parse_faults
from hwgen.faults.calibration import RESAMPLED_FAULTS, compute_expected_network
from hwgen.network.evaluation import count_classes, load_test_data
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.training.batches import BatchLoader
from hwgen.training.checkpoints import Checkpoint
from hwgen.training.devices import seed_rng, select_device
from hwgen.training.memory import select_batch_size
from hwgen.training.options import FitOptions
from hwgen.training.recipes import REPAIR_RECIPE, select_compensated_rate
from hwgen.training.results import (
    Training,
    describe_faults,
    export_model,
    identify_faults,
    measure_metrics,
    score_training,
)
from hwgen.training.retraining import adapt_to_parameter_faults, create_retrainer, select_best_model
from hwgen.training.splits import split_dataset
from hwgen.training.trainer import Schedule
from hwgen_common.files import MODEL_FILE_TYPE, check_output_file

# The rate is that of training from scratch once this fraction of the weights reads differently.
_FULL_RATE_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class Repair(Training):
    """`accuracy_before` and `rmse_before` are the original model's, under the new faults."""

    accuracy_before: float | None
    rmse_before: float | None


def repair(
    model: Model | str | Path,
    out: str | Path,
    *,
    faults: FaultSpec | str | Path,
    data: DataSource | None = None,
    **options: object,
) -> Repair:
    """Retrain `model`, with compensation, for `faults` instead of any that it has.

    `options` are the fields of `FitOptions`. With `epochs=0`, only gains, offsets and zero points
    change, and the labels are not used.
    """
    output_path, original, spec = Path(out), Model.load(model), parse_faults(faults)
    fit_options = FitOptions.check(**_inherit_options(original, options))
    recipe, device = REPAIR_RECIPE.apply_options(fit_options), select_device(fit_options.device)
    check_output_file(output_path, MODEL_FILE_TYPE, inputs=[data, spec.path])
    if spec.onset:
        raise HwgenError(f"faults={spec.text!r}: a repair starts with the faults; remove the onset")
    if not original.network.synapses:
        raise HwgenError("the model has no synapses to repair")
    new_faults = spec.draw(layers_of(original.network), fit_options.seed)
    splits = split_dataset(_load_matching_dataset(original, data), fit_options)
    batch_size = select_batch_size(
        original.network, len(splits.train[0]), fit_options, recipe, device
    )
    damaged = replace(original, network=new_faults.apply(original.network))
    network = _select_start_network(original, splits.train, device)
    checkpoint = Checkpoint(
        output_path,
        fit_options.model_dump(exclude={"device"}),
        *(getattr(node, field) for node in network.nodes for field in node.get_stored_bits()),
        *identify_faults(spec, FaultMap.from_network(network)),
        *identify_faults(spec, new_faults),
        *splits.train,
    )
    rate = recipe.learning_rate or _select_rate(network, damaged.network, new_faults)
    with seed_rng(fit_options.seed):
        pipeline = original.pipeline.to_integer_arithmetic()
        loader = BatchLoader(*splits.train, pipeline, recipe, batch_size, device)
        trainer = create_retrainer(network, loader, fit_options)
        trainer.inject_faults(replace(new_faults, parameters={}), is_compensated=True)
        if trainer.qat_model.is_stepwise:
            trainer.update_statistics()
        trainer.fit_epochs("repairing", range(recipe.epochs), Schedule(rate, True), checkpoint)
        trainer.freeze_statistics()
        repaired = export_model(trainer)
        if new_faults.parameters:
            repaired = adapt_to_parameter_faults(
                repaired, new_faults, loader, fit_options, recipe.epochs
            )
        training = score_training(
            output_path, [repaired], splits, trainer, new_faults, checkpoint.resumed_epochs
        )
        before = measure_metrics([damaged], splits.test, device)
    result = Repair(**vars(training), accuracy_before=before.accuracy, rmse_before=before.rmse)
    provenance = original.provenance | {
        "faults": describe_faults(spec),
        "repair": fit_options.model_dump(exclude={"device"}, exclude_none=True)
        | {"epochs": recipe.epochs},
        **result.get_provenance(),
    }
    provenance.pop(RESAMPLED_FAULTS, None)
    replace(repaired, provenance=provenance).save(output_path)
    checkpoint.remove()
    return result


def _inherit_options(model: Model, options: dict[str, object]) -> dict[str, object]:
    """`options`, with the `spike_density` that the model was last trained with as a default."""
    history = model.provenance.get("options", {}) | model.provenance.get("repair", {})
    if options.get("spike_density") is None:
        return options | {"spike_density": history.get("spike_density")}
    return options


def _load_matching_dataset(model: Model, data: DataSource | None) -> Dataset:
    load_test_data(model, data, samples=2)  # refuses data of another shape, before a slow read
    if data is None and model.provenance.get("data") != "sample":
        raise HwgenError("data is missing: name the data that the model was trained on")
    dataset = load_dataset(data or "sample", pipeline=model.pipeline)
    if dataset.classes > (class_count := count_classes(model)):
        raise HwgenError(
            f"{dataset.name} has {dataset.classes} classes, and the model {class_count}"
        )
    prepare_samples = model.pipeline.prepare_samples
    return replace(
        dataset, x_train=prepare_samples(dataset.x_train), x_test=prepare_samples(dataset.x_test)
    )


def _select_start_network(model: Model, split: LabelledSamples, device: torch.device) -> Network:
    """The network under the faults that it works best with: it may not be trained for its own."""
    network = model.network
    if resampled_faults := model.provenance.get(RESAMPLED_FAULTS):
        return compute_expected_network(network, parse_faults(resampled_faults))
    if not FaultMap.from_network(network).ratio:
        return network
    fault_free = replace(model, network=parse_faults(None).draw(layers_of(network)).apply(network))
    return select_best_model([model, fault_free], split, device).network


def _select_rate(original: Network, damaged: Network, faults: FaultMap) -> float:
    pairs = zip(original.synapses, damaged.synapses, strict=True)
    changed_count = sum(int((a.read_weights != b.read_weights).sum()) for a, b in pairs)
    fraction = changed_count / sum(node.weights.size for node in original.synapses)
    factor = min(max((fraction / _FULL_RATE_FRACTION) ** 0.5, 0.02), 1)
    return select_compensated_rate(faults.ratio) * factor

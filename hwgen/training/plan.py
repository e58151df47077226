"""Everything that `train` decides before the first batch. Invalid options are refused here."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from hwgen.data import Dataset, DataSource, load_dataset
from hwgen.data.fitting import fit_decoder, holds_images
from hwgen.errors import HwgenError
from hwgen.faults import FaultMap, FaultSpec, layers_of, parse_faults
from hwgen.network.graph import Network
from hwgen.network.nodes import Add, Neuron
from hwgen.network.ranges import TensorType
from hwgen.training import mitigations
from hwgen.training.batches import BatchLoader
from hwgen.training.checkpoints import Checkpoint
from hwgen.training.devices import select_device
from hwgen.training.input_pipeline import create_pipeline, select_steps
from hwgen.training.layers import ConvSpec, DenseSpec, LayerList, PoolSpec, load_layers
from hwgen.training.memory import check_weights_fit, select_batch_size
from hwgen.training.network_builder import InitialNetwork, NetworkConfig, build_network
from hwgen.training.options import DEFAULT_MITIGATION, TrainOptions, parse_mitigation
from hwgen.training.pipeline_modules import InputNorm, Readout
from hwgen.training.qat.model import QatModel
from hwgen.training.recipes import Recipe, select_compensated_rate, select_recipe
from hwgen.training.splits import Splits, split_dataset
from hwgen.training.trainer import Schedule, Trainer
from hwgen_host.pipeline import Pipeline

# Only until the faults start: a rate that kept falling would never cancel their mean.
_PAPER_DECAY = 0.75
# Spike rates lie in [0, 1], which is too narrow a range for logits.
_RATE_SHARPNESS = 5.0
_OUTPUT_GAIN = 2.0
# At the dense networks' rate, VGG-7 loses 3.5 points on held-out images.
_LARGE_KERNEL_WEIGHTS = 1 << 18
_LARGE_KERNEL_RATE = 0.03


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """With `resample_faults`, `faults` is one example of the maps, at the nominal ratio."""

    options: TrainOptions
    recipe: Recipe
    mitigation_names: tuple[str, ...]
    splits: Splits
    pipeline: Pipeline
    initial: InitialNetwork
    spec: FaultSpec
    faults: FaultMap
    onset: int
    device: torch.device

    @property
    def is_compensated(self) -> bool:
        return "compensate" in self.mitigation_names

    @property
    def resampled_faults(self) -> FaultSpec | None:
        """The faults that the stored gains and offsets expect, for a model that stores no map."""
        return _get_nominal_spec(self.spec) if self.options.resample_faults else None

    @property
    def schedule(self) -> Schedule:
        assert self.recipe.learning_rate is not None
        return Schedule(self.recipe.learning_rate, self.is_compensated)

    def describe_recipe(self) -> str:
        recipe, network = self.recipe, self.initial.network
        shifts = f"{recipe.shifted_fraction:.0%} of the images shifted by up to {recipe.shift} px"
        settings = [
            f"{recipe.epochs} epochs on {len(self.splits.train[0]):,} samples",
            f"batches of {recipe.batch_size}",
            f"learning rate {recipe.learning_rate:g}",
            f"{network.input.bits}-bit input",
            shifts if recipe.shift else "",
            "flips" if recipe.flip else "",
            f"mitigation {'+'.join(self.mitigation_names) or 'none'}",
        ]
        return f"Recipe {recipe.name} on {self.device.type}: {', '.join(filter(None, settings))}"

    def create_trainer(self, *, quantize: bool = True, spiking: bool = True) -> Trainer:
        """A trainer for the untrained, fault-free network."""
        initial, pipeline, recipe = self.initial, self.pipeline, self.recipe
        network = initial.network
        qat_model = QatModel(
            network,
            normalised=initial.normalised,
            dropout=self._select_dropout() | initial.dropout,
            quantize=quantize,
            spiking=spiking,
        )
        for name, scale in qat_model.normalised.items():
            is_logit = name == network.output and not pipeline.decoder.is_regression
            gain = _OUTPUT_GAIN if is_logit else 1.0
            scale.initialize_parameters(initial.unit, gain, 0.0)
        outputs_rates = self.is_compensated and network.types[network.output].is_spikes
        readout = Readout(
            pipeline.decoder,
            rmse=not self.is_compensated and "ecoc" not in self.mitigation_names,
            sharpness=_RATE_SHARPNESS if outputs_rates else 1.0,
            is_batch_normalised=network.output in initial.normalised and not self.resampled_faults,
        )
        assert recipe.batch_size is not None
        loader = BatchLoader(
            *self.splits.train,
            replace(pipeline, normaliser=None),
            recipe,
            recipe.batch_size,
            self.device,
            searches_each_batch=pipeline.fragmenter is not None and not self.is_compensated,
        )
        normaliser = pipeline.normaliser
        input_norm = InputNorm(normaliser, pipeline.encoder.unit) if normaliser else None
        return Trainer(
            qat_model, loader, readout, self.options, input_norm=input_norm, searches_cut=True
        )

    def _select_dropout(self) -> dict[str, float]:
        if "hopping" not in self.mitigation_names:
            return {}
        network = self.initial.network
        hidden = {n.name for n in network.nodes if isinstance(n, Neuron)} - {network.output}
        return dict.fromkeys(hidden, mitigations.HOPPING_DROPOUT)

    def run_training(self, trainer: Trainer, checkpoint: Checkpoint | None = None) -> None:
        """Train without faults until their onset and with them after it, then freeze statistics."""
        names, quick_epochs = self.mitigation_names, self.options.quick_epochs
        decaying = replace(self.schedule, decay=_PAPER_DECAY)
        trainer.fit_epochs("fault-free", range(self.onset), decaying, checkpoint, quick_epochs)
        if checkpoint and self.onset:
            checkpoint.detach_stages()
        trainer.reset_rng()
        faults = mitigations.apply_before_faults(trainer, names, self.faults)
        if self.options.resample_faults:
            trainer.resample_faults(self.spec, is_compensated=self.is_compensated)
        else:
            trainer.inject_faults(
                replace(faults, parameters={}), is_compensated=self.is_compensated
            )
        epochs = range(self.onset, self.recipe.epochs)
        trainer.fit_epochs("training", epochs, self.schedule, checkpoint, quick_epochs)
        trainer.freeze_statistics()
        mitigations.apply_after_training(trainer, names)


def make_plan(
    data: DataSource,
    faults: FaultSpec | str | Path | None,
    options: TrainOptions,
    *,
    spiking: bool = True,
) -> TrainingPlan:
    spec, layers = parse_faults(faults), load_layers(options.model)
    device = select_device(options.device)
    dataset = _load_training_data(data, options, layers)
    default_mitigation = DEFAULT_MITIGATION if holds_images(dataset) else "compensate"
    names = parse_mitigation(options.mitigation or default_mitigation)
    is_compensated = "compensate" in names
    if options.resample_faults:
        _check_resampling(spec, names)
    splits = split_dataset(dataset, options)
    recipe = select_recipe(dataset.name, layers, names, options)
    is_flat = not any(isinstance(layer, ConvSpec | PoolSpec) for layer in layers.values())
    pipeline = create_pipeline(dataset, options, recipe, names, is_flat=is_flat)
    _check_quick_epochs(options.quick_epochs, recipe.epochs, pipeline)
    is_regression = dataset.task == "regression"
    if is_regression and "ecoc" in names:
        raise HwgenError(f"mitigation='ecoc' recodes classes, and {dataset.name} has none")
    codewords = mitigations.create_hamming_codewords(dataset.classes) if "ecoc" in names else None
    has_convolutions = any(isinstance(layer, ConvSpec) for layer in layers.values())
    config = NetworkConfig(
        class_count=dataset.classes,
        output_count=dataset.classes if codewords is None else codewords.shape[1],
        weight_bits=options.weight_bits or (8 if has_convolutions else 6),
        membrane_bits=options.membrane_bits,
        is_compensated=is_compensated,
        has_spiking_output=spiking and not (is_compensated or is_regression),
        has_guards="suppression" in names,
        check_size=partial(check_weights_fit, device=device),
    )
    initial = build_network(
        layers,
        config,
        input_type=TensorType(pipeline.input_shape, *pipeline.input_range),
        input_unit=pipeline.input_unit,
        steps=select_steps(dataset, options),
        constant_input=pipeline.frames == 1,
        seed=options.seed,
    )
    network = initial.network
    drawn_spec = _get_nominal_spec(spec) if options.resample_faults else spec
    fault_map = drawn_spec.draw(layers_of(network), options.seed)
    recipe = replace(
        recipe,
        batch_size=select_batch_size(network, len(splits.train[0]), options, recipe, device),
        learning_rate=recipe.learning_rate or _select_rate(network, fault_map, is_compensated),
    )
    decoder = fit_decoder(
        dataset, "entropy" if "fragment" in names else "mean", 1 / initial.output_unit, codewords
    )
    return TrainingPlan(
        options,
        recipe,
        names,
        splits,
        replace(pipeline, decoder=decoder),
        initial,
        spec,
        fault_map,
        _select_onset(spec, names, recipe.epochs),
        device,
    )


def _load_training_data(data: DataSource, options: TrainOptions, layers: LayerList) -> Dataset:
    dataset = load_dataset(data, frames=options.steps, task=options.task)
    if dataset.task == "regression":
        return dataset
    sizes = [layer.size for layer in layers.values() if isinstance(layer, DenseSpec)]
    if sizes and sizes[-1]:
        dataset = dataset.with_class_count(sizes[-1])
    if dataset.classes < 2:
        raise HwgenError(f"{dataset.name} has only one class, so there is nothing to learn")
    return dataset


def _get_nominal_spec(spec: FaultSpec) -> FaultSpec:
    return spec.with_ratio(spec.ratios[0]) if spec.ratio_range else spec


def _check_resampling(spec: FaultSpec, mitigation_names: tuple[str, ...]) -> None:
    if spec.kind in ("none", "file"):
        raise HwgenError(
            f"resample_faults needs a random fault model, such as saf:0.3, not faults={spec.text!r}"
        )
    if spec.cluster > 1 or spec.targets != "weights":
        raise HwgenError(
            f"resample_faults draws independent faults in weights; remove cluster and targets "
            f"from faults={spec.text!r}"
        )
    if needs_map := mitigations.MAP_DEPENDENT_MITIGATIONS.intersection(mitigation_names):
        raise HwgenError(f"mitigation={min(needs_map)!r} needs one map, not resample_faults")


def _check_quick_epochs(quick_epochs: int, epochs: int, pipeline: Pipeline) -> None:
    if quick_epochs and pipeline.frames > 1:
        raise HwgenError(
            f"quick_epochs={quick_epochs} needs a constant input: no fragments, Poisson spikes "
            "or events"
        )
    if quick_epochs >= max(epochs, 1):
        raise HwgenError(f"quick_epochs={quick_epochs} must be less than epochs={epochs}")


def _select_rate(network: Network, faults: FaultMap, is_compensated: bool) -> float:
    if not is_compensated:
        return 0.01 if any(isinstance(node, Add) for node in network.nodes) else 0.001
    kernel_weights = sum(node.weights.size for node in network.synapses if not node.is_dense)
    if kernel_weights > _LARGE_KERNEL_WEIGHTS:
        return _LARGE_KERNEL_RATE
    return select_compensated_rate(faults.ratio)


def _select_onset(spec: FaultSpec, mitigation_names: tuple[str, ...], epochs: int) -> int:
    if spec.onset is not None:
        if spec.onset > epochs:
            raise HwgenError(
                f"faults={spec.text!r}: the onset is after the last of {epochs} epochs"
            )
        return spec.onset
    if epochs < 2 or set(mitigation_names) - {"fragment"} == {"compensate"}:
        return 0
    return max(1, epochs // 10)  # the paper's faults start at epoch 5 of 50

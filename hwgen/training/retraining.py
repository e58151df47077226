"""Training that starts from a model's stored values: for `repair`, and for faulty parameters."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwgen.data.dataset import LabelledSamples
from hwgen.faults import FaultMap
from hwgen.faults.calibration import calibrate_model
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import Add, BinaryNode, Guard, Node, Pool, Scale
from hwgen.training.batches import BatchLoader
from hwgen.training.options import FitOptions
from hwgen.training.pipeline_modules import Readout
from hwgen.training.qat.model import QatModel, Taps
from hwgen.training.results import export_model, measure_metrics
from hwgen.training.splits import select_samples
from hwgen.training.trainer import Schedule, Trainer

_COMPARISON_SAMPLES = 500
_LOGIT_DEVIATION = 2.0
# A pinned channel has no batch norm to absorb the drift that a higher rate causes.
_PINNED_RATE = 0.01


def adapt_to_parameter_faults(
    model: Model, faults: FaultMap, loader: BatchLoader, options: FitOptions, epochs: int
) -> Model:
    """`model`, which is trained for the weight faults of `faults`, adapted to the other faults.

    Calibration gives each faulty parameter a value that its cells can hold. Those values are then
    pinned while the rest is retrained.
    """
    calibrated = calibrate_model(model, faults)
    if not epochs:
        return calibrated
    loader.pipeline = model.pipeline
    trainer = create_retrainer(calibrated.network, loader, options)
    qat_model = trainer.qat_model
    trainer.inject_faults(FaultMap.from_network(qat_model.network), is_compensated=True)
    pinned_features: dict[str, np.ndarray] = {}
    for (name, field), parameter in faults.parameters.items():
        is_faulty = parameter.stuck_mask != 0
        if parameter.flip_mask is not None:
            is_faulty |= parameter.flip_mask != 0
        if field == "zero_point":
            qat_model.synapses[name].pin_zero_points(is_faulty)
        elif name in qat_model.normalised:
            pinned_features[name] = is_faulty | pinned_features.get(name, False)
    for name, scale in qat_model.normalised.items():
        # A gain of 0 marks a channel that calibration has disabled.
        scale.pin_features((scale.node.gain == 0) | pinned_features.get(name, False))
    trainer.fit_epochs("adapting", range(epochs), Schedule(_PINNED_RATE, is_compensated=True))
    trainer.freeze_statistics()
    split = loader.samples, loader.targets.cpu().numpy()
    return select_best_model([export_model(trainer), calibrated], split, loader.device)


def select_best_model(models: list[Model], split: LabelledSamples, device: torch.device) -> Model:
    subset = select_samples(split, _COMPARISON_SAMPLES)
    results = [measure_metrics([model], subset, device) for model in models]
    return models[np.argmax([result.accuracy or -(result.rmse or 0) for result in results])]


def create_retrainer(network: Network, loader: BatchLoader, options: FitOptions) -> Trainer:
    """A trainer whose batch norms compute what the network's gains and offsets do.

    When the faults change, each layer's currents then keep their mean and their deviation.
    """
    network = _insert_missing_scales(network)
    names = {scale.name for node in network.synapses for scale in _find_next_scales(network, node)}
    readout = Readout(loader.pipeline.decoder, rmse=False)
    trainer = Trainer(QatModel(network, normalised=names), loader, readout, options)
    original, scales = QatModel(network).to(loader.device), trainer.qat_model.normalised
    moments: dict[str, list[Tensor]] = {name: [] for name in scales}
    # A comparator, as in an imported adaptive neuron, has a threshold of 0 or 1. Its surrogate
    # gradient is as wide as its currents instead.
    comparators = {
        neuron: list[float]()
        for neuron in trainer.qat_model.neurons.values()
        if neuron.unit == 1 and neuron.node.max_spikes == 1
    }
    deviations = []
    with torch.no_grad():
        for frames, _ in trainer.iterate_calibration_batches():
            taps: Taps = {}
            deviations.append(float(readout(original(frames, taps)).std(1, correction=0).mean()))
            for name, scale in scales.items():
                currents = taps[scale.node.source].flatten(0, 1)
                moments[name].append(torch.stack(scale.compute_moments(currents)))
            for neuron, widths in comparators.items():
                widths.append(float(taps[neuron.node.source].std(correction=0)))
        for neuron, widths in comparators.items():
            neuron.unit = max(1.0, float(np.mean(widths)))
        deviation = float(np.mean(deviations))
        readout.log_sharpness.fill_(_LOGIT_DEVIATION / deviation if deviation else 1).log_()
        for name, scale in scales.items():
            scale.match_node(*torch.stack(moments[name]).mean(0))
    return trainer


def _find_next_scales(network: Network, node: Node) -> Iterator[Scale]:
    for consumer in network.consumers[node.name]:
        if isinstance(consumer, Scale):
            yield consumer
        elif isinstance(consumer, Pool | Add | Guard):
            yield from _find_next_scales(network, consumer)


def _insert_missing_scales(network: Network) -> Network:
    """`network` with a gain of 1 after each synapse that has no gain to compensate with."""
    scale_names = {
        node.name: f"{node.name}_repair_scale"
        for node in network.synapses
        if not any(_find_next_scales(network, node))
    }
    nodes: list[Node] = []
    for node in network.nodes:
        node = replace(node, source=scale_names.get(node.source, node.source))
        if isinstance(node, BinaryNode):
            node = replace(node, other=scale_names.get(node.other, node.other))
        nodes.append(node)
        if node.name in scale_names:
            nodes.append(Scale(name=scale_names[node.name], source=node.name))
    output = scale_names.get(network.output, network.output)
    return replace(network, nodes=tuple(nodes), output=output)

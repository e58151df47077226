"""Float32 networks, spiking or not, trained like the integer ones and under the same faults."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from hwgen.data import DataSource
from hwgen.errors import HwgenError
from hwgen.faults import FaultSpec
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import FLOAT_BITS, INPUT, Guard, Neuron, Node, Scale, Synapse
from hwgen.network.ranges import TensorType
from hwgen.training.devices import seed_rng
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan
from hwgen.training.qat.model import QatModel
from hwgen.training.qat.scales import FixedScale, NormalisedScale
from hwgen_host.pipeline.metrics import compute_metrics

_SCORING_VALUES = 1 << 24


@dataclass(frozen=True)
class FloatLayer:
    """A dense or convolutional layer, with batch norm folded into `weight` and `bias`."""

    name: str
    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class FloatModel(Model):
    """A model whose network is float32. Each Synapse is followed by a Scale that adds its bias."""

    @property
    def accuracy(self) -> float | None:
        """On the test split. It is None for regression, whose errors are in `provenance`."""
        return self.provenance.get("accuracy")

    @property
    def layers(self) -> list[FloatLayer]:
        return [
            FloatLayer(node.name, node.weights, consumer.offset.ravel())
            for node in self.network.synapses
            for consumer in self.network.consumers[node.name]
            if isinstance(consumer, Scale)
        ]


def train_float(
    *,
    data: DataSource = "sample",
    faults: FaultSpec | str | Path | None = "none",
    spiking: bool = True,
    mitigation: str = "compensate",
    **options: object,
) -> FloatModel:
    """Train with no rounding and no saturation. `options` are those of `train`.

    Without `spiking`, each neuron is a ReLU, and each frame of the input is one step.
    """
    train_options = TrainOptions.check(mitigation=mitigation, **options)
    plan = make_plan(data, faults, train_options, spiking=spiking)
    if set(plan.mitigation_names) - {"fragment", "compensate"}:
        raise HwgenError(
            f"mitigation={mitigation!r}: a float network takes fragment and compensate"
        )
    if train_options.resample_faults:
        raise HwgenError("resample_faults=True needs an integer network, which can take a new map")
    with seed_rng(train_options.seed):
        trainer = plan.create_trainer(quantize=False, spiking=spiking)
        plan.run_training(trainer)
    pipeline = trainer.export_pipeline()
    network, output_unit = _export_network(
        trainer.qat_model, plan.initial.unit, pipeline.input_unit
    )
    decoder = pipeline.decoder
    decoder = replace(decoder, unit=decoder.unit * output_unit, arithmetic="float")
    model = FloatModel(network, replace(pipeline, decoder=decoder))
    samples, targets = plan.splits.test
    batch_size = max(_SCORING_VALUES // network.values_per_sample, 1)
    batches = np.split(samples, range(batch_size, len(samples), batch_size))
    metrics = compute_metrics(decoder, np.concatenate(list(map(model.scores, batches))), targets)
    provenance = {name: value for name, value in vars(metrics).items() if value is not None}
    return replace(
        model, provenance={"command": "train_float", "data": plan.splits.name} | provenance
    )


@torch.no_grad()
def _export_network(
    qat_model: QatModel, current_unit: int, input_unit: float
) -> tuple[Network, float]:
    """The network in real units, in which a spike and the default threshold are both 1.

    Also returns the trained network's output that corresponds to a real output of 1.
    """
    network = qat_model.network
    nodes: dict[str, Node] = {}
    units = {INPUT: 1 / input_unit}
    for node in network.nodes:
        name, unit = node.name, units[node.source]
        nodes[name], units[name] = node, unit
        if isinstance(node, Synapse):
            weights = qat_model.synapses[name].compute_centred_weights().cpu().numpy() * unit
            nodes[name] = replace(node, weights=weights, weight_bits=FLOAT_BITS)
            units[name] = 1
        elif isinstance(scale := qat_model.node_modules.get(name), FixedScale | NormalisedScale):
            gain, offset = (v.cpu().numpy() / current_unit for v in scale.fold_parameters())
            units[name] = current_unit
            if isinstance(synapse := nodes.get(node.source), Synapse):
                weights = (synapse.weights.T * gain.ravel()).T
                nodes[node.source], gain = replace(synapse, weights=weights), np.ones(())
            else:
                gain, offset = gain.flat[0] * unit, np.zeros(())
            nodes[name] = Scale(
                name=name, source=node.source, gain=gain, offset=offset, gain_bits=FLOAT_BITS
            )
        elif isinstance(node, Neuron) and qat_model.spiking:
            nodes[name] = replace(
                node,
                membrane_bits=FLOAT_BITS,
                threshold=node.threshold / unit,
                decay=node.decay / 2**node.decay_shift,
                decay_shift=0,
            )
            units[name] = 1
        elif isinstance(node, Neuron):
            nodes[name] = Guard(name=name, source=node.source, low=0.0, high=np.inf)
            units[name] = unit / float(node.threshold)
    float_network = replace(
        network,
        input=TensorType.create_float(network.input.shape),
        steps=network.steps if qat_model.spiking else network.frames,
        nodes=tuple(nodes.values()),
    )
    return float_network, units[network.output]

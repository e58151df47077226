"""Published mitigations, built from a few operations: mask, bound, permute, rescale, recode, pull.

docs/mitigations.md gives each one's source, and where this implementation departs from it.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hwgen.faults import FaultMap
from hwgen.faults.maps import WHOLE_WEIGHT
from hwgen.network.graph import Network
from hwgen.network.nodes import BinaryNode, Neuron, Node, Synapse
from hwgen.training.qat.model import Taps
from hwgen.training.qat.scales import FixedScale, NormalisedScale, QatGuard
from hwgen.training.qat.synapses import QatSynapse
from hwgen.training.trainer import Trainer

MAP_DEPENDENT_MITIGATIONS = frozenset({"routing", "softsnn", "astrocyte", "lifa", "falvolt"})
HOPPING_DROPOUT = 0.2
_ROUTED_FRACTION = 0.25
_MIN_ROUTING_FACTOR = 0.3
_REGULARIZER_STRENGTH = 1e-4
_REGULARIZER_RAMP_EPOCHS = 3
_SATURATED_RATE = 0.99
_THRESHOLD_FACTORS = (0.5, 0.7, 1.4, 2.0)


def apply_before_faults(trainer: Trainer, names: tuple[str, ...], faults: FaultMap) -> FaultMap:
    """Apply the methods that need the fault-free network, and return the faults to train with."""
    if "routing" in names:
        _route_neurons(trainer, faults)
    if "softsnn" in names:
        for synapse in trainer.qat_model.synapses.values():
            largest = synapse.weight.detach().flatten(1).abs().amax(1).round()
            synapse.read_bound = largest.clamp(1, synapse.full_scale).view_as(synapse.read_bound)
    if "suppression" in names:
        _bound_currents(trainer)
    if "astrocyte" in names or "lifa" in names:
        _add_regularizers(trainer, faults, tracks_activity="lifa" in names)
    if "falvolt" in names or "falvolt-nobypass" in names:
        for neuron in trainer.qat_model.neurons.values():
            neuron.add_threshold_factor(trainable=True)
    return _bypass_faults(faults) if "falvolt" in names else faults


def apply_after_training(trainer: Trainer, names: tuple[str, ...]) -> None:
    """Apply the methods that act on the trained, faulty network."""
    if "hopping" in names:
        _disable_saturated_neurons(trainer)
    if "tuning" in names:
        _search_thresholds(trainer)


def create_hamming_codewords(class_count: int) -> np.ndarray:
    """[class, bit] words of the shortest Hamming code that has enough, selected farthest first."""
    check_bits = next(r for r in itertools.count(3) if 2 ** (2**r - r - 1) >= class_count)
    columns = np.array([n for n in range(1, 2**check_bits) if n & n - 1])
    messages = np.arange(2 ** min(len(columns), max(11, class_count.bit_length())))
    data = messages[:, None] >> np.arange(len(columns)) & 1
    words = np.hstack([data, data @ (columns[:, None] >> np.arange(check_bits) & 1) % 2])
    # The all-zero word comes last: a silent output layer would otherwise vote for one class.
    distances, selected = np.where(words.any(axis=1), words.shape[1], 0.5), []
    for _ in range(class_count):
        selected.append(words[distances.argmax()])
        distances = np.minimum(distances, (words != selected[-1]).sum(axis=1))
    return np.array(selected)


@torch.no_grad()
def _measure_nodes(trainer: Trainer, measure: Callable[[Tensor], Tensor], names: list[str]) -> Taps:
    """`measure` of the nodes' [step, sample, ...] values, stacked over the calibration batches."""
    trainer.update_statistics()
    measurements: dict[str, list[Tensor]] = {name: [] for name in names}
    for frames, _ in trainer.iterate_calibration_batches():
        taps: Taps = {}
        trainer(frames, taps)
        for name in names:
            measurements[name].append(measure(taps[name]))
    return {name: torch.stack(values) for name, values in measurements.items()}


def _average_channels(values: Tensor) -> Tensor:
    return values.flatten(0, 1).transpose(0, 1).flatten(1).mean(1, dtype=torch.float32)


def _trace_chain(network: Network, node: Node) -> list[Node]:
    """The unbranched chain of nodes after `node`, up to and including the next synapse."""
    chain: list[Node] = []
    while len(consumers := network.consumers[node.name]) == 1:
        if isinstance(node := consumers[0], BinaryNode):
            break
        chain.append(node)
        if isinstance(node, Synapse):
            break
    return chain


def _find_next_neuron(network: Network, node: Node) -> Neuron | None:
    return next((n for n in _trace_chain(network, node) if isinstance(n, Neuron)), None)


def _bypass_faults(faults: FaultMap) -> FaultMap:
    """The map in which every faulty synapse reads as 0."""
    layers = {
        name: replace(
            layer,
            stuck_mask=layer.faulty * np.int16(WHOLE_WEIGHT),
            stuck_value=np.zeros_like(layer.stuck_value),
            noisy=None,
            flip_mask=None,
        )
        for name, layer in faults.layers.items()
    }
    return replace(faults, layers=layers)


def _bound_currents(trainer: Trainer) -> None:
    guards = trainer.qat_model.select_modules(QatGuard)
    ranges = _measure_nodes(trainer, lambda values: torch.stack(values.aminmax()), list(guards))
    for name, guard in guards.items():
        guard.bounds = torch.stack(ranges[name].aminmax()).long()


@torch.no_grad()
def _route_neurons(trainer: Trainer, faults: FaultMap) -> None:
    """Move the most important neurons to the rows whose outgoing synapses have fewest faults."""
    qat_model, network = trainer.qat_model, trainer.qat_model.network
    rates = _measure_nodes(trainer, _average_channels, list(qat_model.neurons))
    for synapse in network.synapses:
        chain, neuron = _trace_chain(network, synapse), _find_next_neuron(network, synapse)
        if neuron is None or not isinstance(chain[-1], Synapse):
            continue
        row_count, next_weights = len(synapse.weights), qat_model.synapses[chain[-1].name].weight
        outgoing = next_weights.view(len(next_weights), row_count, -1)
        faulty = torch.from_numpy(faults.layers[chain[-1].name].faulty).to(trainer.device)
        fault_free_fraction = 1 - faulty.view(outgoing.shape).float().mean((0, 2))
        measures = outgoing.abs().sum((0, 2)), rates[neuron.name].mean(0)
        importance = torch.stack([m / m.mean().clamp(min=1e-9) for m in measures]).sum(0)
        moved_count = max(1, round(_ROUTED_FRACTION * row_count))
        order = _assign_rows(importance, fault_free_fraction, moved_count)
        for node in (synapse, *chain[:-1]):
            module = qat_model.node_modules.get(node.name)
            if module is not None and not isinstance(module, QatGuard):
                for values in module.state_dict().values():
                    if values.dim():
                        values.copy_(values[order])
        factors = _MIN_ROUTING_FACTOR + (1 - _MIN_ROUTING_FACTOR) * fault_free_fraction
        outgoing.copy_(outgoing[:, order] * factors[:, None])


def _assign_rows(importance: Tensor, row_quality: Tensor, moved_count: int) -> Tensor:
    """The neuron for each row: the `moved_count` most important go to the best rows, in order."""
    neurons, rows = (v.argsort(descending=True, stable=True) for v in (importance, row_quality))
    order = torch.empty_like(neurons)
    order[rows[:moved_count]] = neurons[:moved_count]
    order[rows[moved_count:].sort().values] = neurons[moved_count:].sort().values
    return order


class WeightRegularizer(nn.Module):
    """Pulls fault-free weights to q·w0, where q makes up for the fraction of |w0| that is faulty.

    If `record_rates` is hooked to the neurons, q also follows LIFA's three leaky activity traces.
    """

    initial_weights: Tensor
    stiffness: Tensor
    faulty_fraction: Tensor
    repair_factor: Tensor
    traces: Tensor  # activity, neuron, calcium, gliotransmitter

    def __init__(self, synapse: QatSynapse, faulty: np.ndarray) -> None:
        super().__init__()
        # A closure, because an attribute would register the synapse's parameters a second time.
        self._get_weights = lambda: synapse.weight.flatten(1) / synapse.full_scale
        initial = self._get_weights().detach()
        fault_free = ~torch.from_numpy(faulty).to(initial.device).flatten(1)
        surviving = (initial.abs() * fault_free).sum(1) / initial.abs().sum(1).clamp(min=1e-9)
        stiffness = fault_free / (initial**2 + 1e-6) / fault_free.sum().clamp(min=1)
        self.register_buffer("initial_weights", initial)
        self.register_buffer("stiffness", stiffness)
        self.register_buffer("faulty_fraction", 1 - fault_free.float().mean(1))
        self.register_buffer("repair_factor", (1.03 / (surviving + 0.04)).clamp(0.5, 2))
        self.register_buffer("traces", initial.new_zeros(4, len(initial)))
        self.traces[3] = 1
        self.rates: Tensor | None = None

    def record_rates(self, _neuron: nn.Module, _inputs: tuple[Tensor], spikes: Tensor) -> None:
        self.rates = _average_channels(spikes.detach()[None])

    def forward(self, epoch_index: Tensor) -> Tensor:
        factor = self.repair_factor
        if self.rates is not None:
            activity, neuron, calcium, glia = self.traces
            activity.lerp_(self.rates, 0.1)
            neuron.lerp_(activity / activity.mean().clamp(min=1e-9), 1 / 4)
            calcium.lerp_(neuron, 1 / 8)
            glia.lerp_(calcium + self.faulty_fraction, 1 / 16)
            factor = (factor * (glia / glia.mean().clamp(min=1e-9)).clamp(0.25, 4)).clamp(0.25, 4)
        ramp = ((epoch_index + 1) / _REGULARIZER_RAMP_EPOCHS).clamp(max=1)
        errors = self._get_weights() - factor[:, None] * self.initial_weights
        return _REGULARIZER_STRENGTH * ramp * (self.stiffness * errors**2).sum()


def _add_regularizers(trainer: Trainer, faults: FaultMap, *, tracks_activity: bool) -> None:
    qat_model = trainer.qat_model
    for name, synapse in qat_model.synapses.items():
        regularizer = WeightRegularizer(synapse, faults.layers[name].faulty)
        trainer.regularizers.append(regularizer)
        if tracks_activity and (neuron := _find_next_neuron(qat_model.network, synapse.node)):
            qat_model.neurons[neuron.name].register_forward_hook(regularizer.record_rates)


@torch.no_grad()
def _disable_saturated_neurons(trainer: Trainer) -> None:
    """Disable hidden neurons, or channels, that fire on nearly every step of every sample."""
    qat_model, network = trainer.qat_model, trainer.qat_model.network
    for synapse in network.synapses:
        neuron = _find_next_neuron(network, synapse)
        if neuron and neuron.name != network.output:
            rates = _measure_nodes(trainer, _average_channels, [neuron.name])[neuron.name].mean(0)
            scale = qat_model.node_modules[_trace_chain(network, synapse)[0].name]
            assert isinstance(scale, FixedScale | NormalisedScale)
            scale.gain[rates >= _SATURATED_RATE] = scale.offset[rates >= _SATURATED_RATE] = 0
    trainer.update_statistics()


@torch.no_grad()
def _search_thresholds(trainer: Trainer) -> None:
    """One pass of coordinate search over each layer's threshold, on training samples."""
    batches = list(trainer.iterate_calibration_batches())
    best_quality = trainer.measure_quality(batches)
    for neuron in trainer.qat_model.neurons.values():
        parameter = neuron.add_threshold_factor(trainable=False)
        best_factor = initial_factor = float(parameter)
        for factor in _THRESHOLD_FACTORS:
            parameter.fill_(initial_factor * factor)
            if (quality := trainer.measure_quality(batches)) > best_quality:
                best_quality, best_factor = quality, initial_factor * factor
        parameter.fill_(best_factor)

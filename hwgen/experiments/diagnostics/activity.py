"""Statistics of the currents, potentials and spikes of the integer network's spiking neurons."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hwgen.experiments.diagnostics.diagnosis import HISTOGRAM_EDGES
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import Neuron, Node


def is_spiking(node: Node) -> bool:
    return isinstance(node, Neuron) and node.emits == "spikes"


@dataclass
class NeuronActivity:
    """Sums over one node's neurons, steps and samples. `unit` is the value of one threshold."""

    node: Neuron
    unit: float
    histogram: np.ndarray
    spike_counts: np.ndarray
    count: int = 0
    current_sum: float = 0
    corridor_count: int = 0
    saturated_count: int = 0

    def add_step(self, values: reference.StepValues, corridor_width: float) -> None:
        node, (low, high) = self.node, self.node.membrane_range
        potential = values.potentials[node.name]
        distance = (potential - node.threshold) / self.unit
        is_saturated = (potential == low) | (potential == high)
        self.count += potential.size
        self.saturated_count += int(is_saturated.sum())
        self.corridor_count += int(((abs(distance) <= corridor_width) & ~is_saturated).sum())
        ends = HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1]
        self.histogram += np.histogram(distance.clip(*ends), len(self.histogram), ends)[0]
        self.spike_counts += values.outputs[node.name].sum(axis=0)
        self.current_sum += (
            float(np.abs(values.outputs[node.source], dtype=float).sum()) / self.unit
        )

    def compute_metrics(self) -> dict[str, float]:
        return {
            "pre_activation": self.current_sum / self.count,
            "corridor": self.corridor_count / self.count,
            "spike_rate": float(self.spike_counts.sum()) / self.count,
            "silent": float(np.mean(self.spike_counts == 0)),
            "saturation": self.saturated_count / self.count,
        }


class ActivityRecorder:
    """Runs the reference, and sums a `NeuronActivity` for each spiking node."""

    def __init__(self, network: Network, units: Mapping[str, float], corridor_width: float) -> None:
        self._network, self._corridor_width = network, corridor_width
        self.neurons = {
            node.name: NeuronActivity(
                node,
                units[node.name],
                histogram=np.zeros(len(HISTOGRAM_EDGES) - 1),
                spike_counts=np.zeros(network.types[node.name].shape),
            )
            for node in network.nodes
            if isinstance(node, Neuron) and is_spiking(node)
        }

    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        """The network's [sample, step, *shape] output."""
        outputs = []
        for values in reference.iterate_steps(self._network, inputs):
            for activity in self.neurons.values():
                activity.add_step(values, self._corridor_width)
            outputs.append(values.outputs[self._network.output])
        return np.stack(outputs, axis=1)

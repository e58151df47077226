"""The ranges and currents that a float network has on the calibration samples."""

from dataclasses import dataclass

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.builder import MAX_MAGNITUDE
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import Add, Neuron, Scale, StepScale, Synapse
from hwgen.progress import progress

_RECORDED_CURRENTS_PER_LAYER = 1 << 18


@dataclass(frozen=True, eq=False)
class RecordedCurrents:
    """`currents` is [step, trial]. Trial i is the neuron `indices[i]` on one of the samples."""

    indices: np.ndarray
    currents: np.ndarray


@dataclass(frozen=True, eq=False)
class Observations:
    """`outputs` is [sample, step, value].

    `ranges` holds [minimum or maximum, *shape] arrays of what each node's consumers read, and
    `potential_ranges` those of each neuron's potential before its reset.
    """

    outputs: np.ndarray
    ranges: dict[str, np.ndarray]
    potential_ranges: dict[str, np.ndarray]
    currents: dict[str, RecordedCurrents]
    silent_layers: list[str]


def is_partial_sum(network: Network, name: str) -> bool:
    """Whether the node's only consumer, an `Add` or a `Neuron`, chooses its unit."""
    is_sum = isinstance(network.by_name.get(name), Scale | StepScale | Add)
    return is_sum and any(isinstance(node, Add | Neuron) for node in network.consumers[name])


def observe_network(network: Network, frames: np.ndarray) -> Observations:
    rng, types = np.random.default_rng(0), network.types
    neurons = [node for node in network.nodes if isinstance(node, Neuron)]
    outputs = np.empty((len(frames), network.steps, types[network.output].size), np.float32)
    ranges = {name: np.zeros((2, *types[name].shape)) for name in _list_measured_nodes(network)}
    potential_ranges = {node.name: np.zeros((2, *types[node.name].shape)) for node in neurons}
    recordings: dict[str, list[RecordedCurrents]] = {node.name: [] for node in neurons}
    trials_per_sample = max(8, _RECORDED_CURRENTS_PER_LAYER // (network.steps * len(frames)))
    for batch in progress(reference.split_batches(network, len(frames)), "Calibrating"):
        sample_count, positions = len(frames[batch]), {}
        for name, recorded in recordings.items():
            size = types[name].size
            trial_count = sample_count * min(trials_per_sample, size)
            positions[name] = rng.choice(sample_count * size, trial_count, replace=False)
            currents = np.empty((network.steps, trial_count), np.float32)
            recorded.append(RecordedCurrents(positions[name] % size, currents))
        with np.errstate(all="ignore"):
            for step, values in enumerate(reference.iterate_steps(network, frames[batch])):
                outputs[batch, step] = values.outputs[network.output].reshape(sample_count, -1)
                for name, bounds in ranges.items():
                    if not step or name not in network.constant_names:
                        _extend_range(bounds, values.outputs[name])
                for node in neurons:
                    _extend_range(potential_ranges[node.name], values.potentials[node.name])
                    current = values.outputs[node.source].take(positions[node.name])
                    recordings[node.name][-1].currents[step] = current
    for name, bounds in (*potential_ranges.items(), *ranges.items()):
        if not np.abs(bounds).max() < MAX_MAGNITUDE:
            raise HwgenError(f"{name} grows without bound on the calibration samples")
    joined_recordings = {
        name: RecordedCurrents(
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.currents for part in parts], axis=1),
        )
        for name, parts in recordings.items()
    }
    silent_layers = [n.name for n in neurons if n.emits == "spikes" and not ranges[n.name].any()]
    return Observations(outputs, ranges, potential_ranges, joined_recordings, silent_layers)


def _list_measured_nodes(network: Network) -> list[str]:
    """All nodes but the partial sums, and the weighted sums that only a `Scale` reads."""
    return [
        name
        for name, consumers in network.consumers.items()
        if not is_partial_sum(network, name)
        and not (
            isinstance(network.by_name.get(name), Synapse)
            and all(isinstance(node, Scale | StepScale) for node in consumers)
        )
    ]


def _extend_range(bounds: np.ndarray, values: np.ndarray) -> None:
    np.minimum(bounds[0], values.min(axis=0), out=bounds[0])
    np.maximum(bounds[1], values.max(axis=0), out=bounds[1])

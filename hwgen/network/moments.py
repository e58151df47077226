"""The mean and the covariance of each layer's input, from which a model is calibrated.

They are aggregates, so a model file that holds them contains no training sample.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import Synapse

MAX_RANK = 192
_MAX_OBSERVATIONS = 4096
# With this many observations per component, no component reproduces a single sample.
_OBSERVATIONS_PER_COMPONENT = 4
_POWER_ITERATIONS = 2


@dataclass(frozen=True, eq=False)
class InputMoments:
    """`mean` and `deviation` are [group, input], and `components` is [group, component, input].

    The inputs' correlation matrix is about `componentsᵀ · components`, plus a diagonal.
    """

    mean: np.ndarray
    deviation: np.ndarray
    components: np.ndarray

    @staticmethod
    def from_statistics(statistics: Mapping[str, np.ndarray], name: str) -> "InputMoments | None":
        keys = _list_keys(name)
        if not all(key in statistics for key in keys):
            return None
        return InputMoments(*(statistics[key].astype(np.float32) for key in keys))


class MomentRecorder:
    """Draws input patches of every synapse node from a run of `sample_count` samples."""

    def __init__(self, network: Network, sample_count: int) -> None:
        self._rng = np.random.default_rng(0)
        self._patches: dict[Synapse, list[np.ndarray]] = {node: [] for node in network.synapses}
        self._patches_per_frame = _MAX_OBSERVATIONS / (sample_count * network.steps)

    def record_step(self, step: int, outputs: Mapping[str, np.ndarray]) -> None:
        for node, parts in self._patches.items():
            patches = node.extract_patches(outputs[node.source])
            sample_count, position_count = len(patches), patches.shape[3]
            count = min(math.ceil(self._patches_per_frame), position_count) * sample_count
            # Of a long recording, only a random fraction of the steps is needed.
            is_drawn = self._rng.random(count) < self._patches_per_frame
            samples = (np.arange(count) % sample_count)[is_drawn]
            positions = self._rng.integers(position_count, size=len(samples))
            parts.append(patches[samples, :, :, positions])

    def compute_statistics(self) -> dict[str, np.ndarray]:
        """Entries of `Model.statistics` for every synapse node."""
        statistics: dict[str, np.ndarray] = {}
        for node, parts in self._patches.items():
            by_group = np.concatenate(parts).swapaxes(0, 1).astype(np.float32)
            moments = _summarize(by_group, self._rng)
            statistics.update(zip(_list_keys(node.name), moments, strict=True))
        return statistics


def measure_moments(network: Network, inputs: np.ndarray) -> dict[str, np.ndarray]:
    """`MomentRecorder`'s statistics of encoded `inputs`."""
    recorder = MomentRecorder(network, len(inputs))
    reference.observe_steps(network, inputs, recorder.record_step)
    return recorder.compute_statistics()


def permute_moments(
    statistics: Mapping[str, np.ndarray], name: str, order: np.ndarray
) -> dict[str, np.ndarray]:
    """The entries of the synapse `name`, after its input channels are put in `order`."""
    arrays = {key: statistics[key] for key in _list_keys(name) if key in statistics}
    return {
        key: array.reshape(*array.shape[:-1], len(order), array.shape[-1] // len(order))[
            ..., order, :
        ].reshape(array.shape)
        for key, array in arrays.items()
    }


def _list_keys(name: str) -> list[str]:
    return [f"moments/{name}/{part}" for part in ("mean", "deviation", "components")]


def _summarize(observations: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Moments of [group, observation, input] values, by a randomised range finder."""
    _, count, input_count = observations.shape
    mean, deviation = observations.mean(axis=1), observations.std(axis=1)
    scale = np.where(deviation > 0, deviation, 1) * np.float32(count**0.5)
    standardized = (observations - mean[:, None]) / scale[:, None]
    rank = min(MAX_RANK, input_count, count // _OBSERVATIONS_PER_COMPONENT)
    sketch = rng.standard_normal((len(observations), rank, input_count), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(standardized @ sketch.swapaxes(1, 2)).Q
        sketch = basis.swapaxes(1, 2) @ standardized
    return mean, deviation, sketch.astype(np.float16)

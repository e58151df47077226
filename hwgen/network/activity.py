"""How many of a network's values are non-zero, which determines its cycles per sample."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Neuron, Synapse
from hwgen.network.nodes.windowed import extract_windows

# The fraction of non-zero values that is assumed where the model has no measurement.
DEFAULT_DENSITY = 0.25

QUANTILE_COUNT = 32

_MAX_RECORDED_STEPS = 16
# A smaller difference between an input's densities on two steps may be sampling noise.
_MIN_STEP_DIFFERENCE = 0.75

_MAX_WINDOWS = 512
_MAX_WINDOW_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class ActivityProfile:
    """The distribution of the non-zero inputs of one layer.

    A window is the `window_size` inputs of one weighted sum. `window_densities` and
    `sample_densities` are equally likely densities of a window and of a whole sample, ascending.
    `channel_densities` is the [step, channel] mean, with one row if the steps are alike. Where
    these are None, every input is non-zero independently, with probability `density`.
    """

    density: float = DEFAULT_DENSITY
    window_size: int = 1
    window_densities: np.ndarray | None = None
    sample_densities: np.ndarray | None = None
    channel_densities: np.ndarray | None = None
    _results: dict[Hashable, np.ndarray] = field(default_factory=dict, repr=False)

    def evaluate_windows(
        self,
        key: Hashable,
        function: Callable[[np.ndarray], np.ndarray],
        *,
        worst_case: bool = False,
    ) -> np.ndarray:
        """`function` of a boolean [window, input] sample of the distribution, cached under `key`.

        With `worst_case`, the sample is one window in which every input is non-zero.
        """
        if (key, worst_case) not in self._results:
            windows = np.ones((1, self.window_size), bool) if worst_case else self._windows
            self._results[key, worst_case] = function(windows)
        return self._results[key, worst_case]

    @cached_property
    def _windows(self) -> np.ndarray:
        size, generator = self.window_size, np.random.default_rng(0)
        count = max(1, min(_MAX_WINDOWS, _MAX_WINDOW_VALUES // size) // QUANTILE_COUNT)
        count *= QUANTILE_COUNT if size <= _MAX_WINDOW_VALUES else 1
        if self.window_densities is None:
            counts = np.sort(generator.binomial(size, self.density, 64 * count))[32::64]
        else:
            quantiles = (np.arange(count) + 0.5) * len(self.window_densities) / count
            counts = np.rint(self.window_densities[quantiles.astype(int)] * size).astype(int)
        # The inputs with the smallest keys are a weighted sample without replacement.
        keys = generator.standard_exponential((count, size), np.float32)
        if self.channel_densities is not None:
            rates = -np.log1p(-self.channel_densities.clip(1e-6, 0.999))
            keys /= np.repeat(rates, size // rates.shape[1], axis=1)[np.arange(count) % len(rates)]
        limits = np.c_[np.sort(keys, axis=1), np.full(count, np.inf)][np.arange(count), counts]
        return keys < limits[:, None]


def create_activity_profile(
    node: Synapse, densities: Mapping[str, float], statistics: Mapping[str, np.ndarray]
) -> ActivityProfile:
    """The profile of the input of `node`, from `Model.activity` and `Model.statistics`."""
    window_size = node.weights[0].size * node.groups

    def get_statistic(name: str) -> np.ndarray | None:
        values = statistics.get(f"activity/{node.name}/{name}")
        is_valid = (
            values is not None and values.ndim == 1 and values.size and np.isfinite(values).all()
        )
        return np.clip(values, 0, 1) if values is not None and is_valid else None

    channels, samples = get_statistic("channels"), get_statistic("samples")
    density, windows = densities.get(node.source, DEFAULT_DENSITY), get_statistic("windows")
    if windows is None and node.source in densities and not node.is_dense:
        # Pixels are correlated. For a given mean, windows that are full or empty are the slowest.
        windows = np.clip(density * QUANTILE_COUNT - np.arange(QUANTILE_COUNT)[::-1], 0, 1)
    by_channel = None if channels is None or window_size % len(channels) else channels[None]
    if (by_step := get_statistic("steps")) is not None and not len(by_step) % window_size:
        by_channel = by_step.reshape(-1, window_size)
    return ActivityProfile(
        density,
        window_size,
        windows,
        samples if samples is not None and len(samples) == QUANTILE_COUNT else None,
        by_channel,
    )


class ActivityCounter:
    """Counts the non-zero values of a run. A few hundred samples are enough."""

    def __init__(self, network: Network) -> None:
        self._network = network
        neurons = (node.name for node in network.nodes if isinstance(node, Neuron))
        names = {*neurons, *(node.source for node in network.synapses)} - {INPUT}
        # By tensor, the [sample, channel] counts of each batch, summed over steps and pixels.
        self._counts: dict[str, list[np.ndarray]] = {name: [] for name in (INPUT, *sorted(names))}
        self._windows: dict[Synapse, list[np.ndarray]] = {node: [] for node in network.synapses}
        step_count = network.frames if network.frames <= _MAX_RECORDED_STEPS else 0
        self._input_counts = np.zeros((step_count, network.input.size), int)

    def record_step(self, step: int, outputs: Mapping[str, np.ndarray]) -> None:
        is_active = {name: outputs[name] != 0 for name in self._counts}
        if step < len(self._input_counts):
            self._input_counts[step] += is_active[INPUT].sum(axis=0).ravel()
        for name, batches in self._counts.items():
            counts = is_active[name].reshape(*is_active[name].shape[:2], -1).sum(axis=2)
            batches.append(counts + batches.pop() if step else counts)
        for node, windows in self._windows.items():
            frames = is_active[node.source]
            if node.is_dense:
                windows.append(frames.reshape(len(frames), -1).mean(axis=1))
            else:
                pixels = frames.mean(axis=1, keepdims=True)
                windows.append(extract_windows(node, pixels, 0).mean(axis=(4, 5)).ravel())

    def compute_densities(self) -> dict[str, float]:
        """`Model.activity`."""
        return {name: float(self._compute_channel_densities(name).mean()) for name in self._counts}

    def compute_statistics(self) -> dict[str, np.ndarray]:
        """The entries of `Model.statistics` that `create_activity_profile` reads.

        They are quantiles and means, and hold no single sample's values.
        """
        statistics = {}
        for node, windows in self._windows.items():
            densities = self._compute_channel_densities(node.source)
            summaries = {
                "windows": _average_quantiles(np.concatenate(windows)),
                "samples": _average_quantiles(densities.mean(axis=1)),
                "channels": densities.mean(axis=0),
            }
            if node.is_dense and node.source == INPUT and len(self._input_counts):
                # Fragments use different inputs on each step, which loads the ports unevenly.
                by_step = self._input_counts / len(densities)
                if np.ptp(by_step, axis=0).max() > _MIN_STEP_DIFFERENCE:
                    summaries["steps"] = by_step.ravel()
            for name, summary in summaries.items():
                statistics[f"activity/{node.name}/{name}"] = summary.astype(np.float32)
        return statistics

    def _compute_channel_densities(self, name: str) -> np.ndarray:
        """[sample, channel] fractions of non-zero values."""
        pixel_count = math.prod(self._network.types[name].shape[1:])
        return np.concatenate(self._counts[name]) / (self._network.steps * pixel_count)


def measure_activity(network: Network, inputs: np.ndarray) -> ActivityCounter:
    """The activity of a run of encoded `inputs`."""
    recorder = ActivityCounter(network)
    reference.observe_steps(network, inputs, recorder.record_step)
    return recorder


def _average_quantiles(values: np.ndarray) -> np.ndarray:
    """The mean of each of QUANTILE_COUNT equal parts of the sorted `values`."""
    sums = np.r_[0, np.sort(values).cumsum()]
    edges = np.linspace(0, len(values), QUANTILE_COUNT + 1)
    return np.diff(np.interp(edges, np.arange(len(sums)), sums)) * QUANTILE_COUNT / len(values)


def generate_random_inputs(
    network: Network, density: float, numbers: range, seed: int = 0
) -> np.ndarray:
    """[sample, frame, *shape] inputs. A sample depends only on its number and on `seed`."""
    input_type = network.input
    shape = (network.frames, *input_type.shape)

    def generate_sample(index: int) -> np.ndarray:
        generator = np.random.default_rng([seed, index])
        values = generator.integers(input_type.low, input_type.high, shape, np.int32)
        return (values + (values >= 0)) * (generator.random(shape) < density)

    return np.stack([generate_sample(index) for index in numbers])

"""The inputs on which a design is verified."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hwgen.data import DataSource
from hwgen.errors import HwgenError
from hwgen.network.activity import DEFAULT_DENSITY, generate_random_inputs
from hwgen.network.evaluation import describe_data, get_training_dataset, load_test_data
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import INPUT
from hwgen.network.recordings import load_recording
from hwgen_common.formats.wire import WireFormat

DEFAULT_RANDOM_SAMPLES = 100
MAX_SAMPLES = 10_000_000
_WHITE = 255


@dataclass(frozen=True)
class Stimulus:
    """`get_inputs` returns a range of samples as the integers that the core's `wire.pack` takes."""

    description: str
    sample_count: int
    get_inputs: Callable[[range], np.ndarray]
    labels: np.ndarray | None = None


def select_stimulus(
    model: Model,
    wire: WireFormat,
    *,
    data: DataSource | None = None,
    density: float | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Stimulus:
    """Return test data or random input. By default, the embedded sample if it suits the model."""
    if data is not None and density is not None:
        raise HwgenError("give data or density, not both")
    if density is not None and not 0 <= density <= 1:
        raise HwgenError(f"density must be a fraction from 0 to 1, not {density}")
    if samples is not None and not 1 <= samples <= MAX_SAMPLES:
        raise HwgenError(f"samples must be 1 to {MAX_SAMPLES:,}, not {samples}")
    if data is None and density is None and not suits_embedded_sample(model):
        density = model.activity.get(INPUT, DEFAULT_DENSITY)
    if density is not None:
        return _create_random_stimulus(
            model, wire, density, samples or DEFAULT_RANDOM_SAMPLES, seed
        )
    if model.network.streaming:
        recording = load_recording(model, data, samples, wire)
        steps = recording.inputs[:, None]
        return Stimulus(
            describe_data(data), len(steps), lambda r: steps[r.start : r.stop], recording.labels
        )
    raw_samples, labels = load_test_data(model, data, samples=samples)

    def get_inputs(indices: range) -> np.ndarray:
        return model.pipeline.compute_core_inputs(raw_samples[indices.start : indices.stop], wire)

    is_regression = model.pipeline.decoder.is_regression
    return Stimulus(describe_data(data), len(labels), get_inputs, None if is_regression else labels)


def suits_embedded_sample(model: Model) -> bool:
    is_fashion_mnist = get_training_dataset(model) in ("sample", "fashion-mnist")
    return is_fashion_mnist and model.pipeline.accepts_shape((1, 28, 28))


def create_corner_cases(model: Model, wire: WireFormat) -> dict[str, np.ndarray]:
    """Return named [frame, *shape] inputs at the limits of the core's input range."""
    if not wire.takes_raw_pixels:
        return _create_network_corner_cases(model.network)
    # The darkest grey gets the largest RMS gain.
    levels = {"all zero": 0, "darkest grey": 1, "all highest": _WHITE}
    shape = (wire.frames, *wire.input.shape)
    return {name: np.full(shape, level, np.uint8) for name, level in levels.items()}


def _create_network_corner_cases(network: Network) -> dict[str, np.ndarray]:
    low, high, shape = network.input.low, network.input.high, network.input.shape
    cases: dict[str, int | np.ndarray] = {"all zero": 0, "all highest": high}
    if low:
        cases["all lowest"] = low
    synapse = next((node for node in network.synapses if node.source == INPUT), None)
    if synapse is not None:
        # Inputs with the signs of one neuron's weights give the largest sum that it can have.
        weights = synapse.get_centred_weights()
        row = weights[np.abs(weights).sum(axis=1).argmax()]
        if synapse.is_dense:
            is_excitatory = row.reshape(shape) > 0
        else:
            channel_sums = row.reshape(shape[0] // synapse.groups, -1).sum(axis=1)
            is_excitatory = np.tile(channel_sums, synapse.groups).reshape(-1, 1, 1) > 0
        cases["saturating upwards"] = np.where(is_excitatory, high, low)
        cases["saturating downwards"] = np.where(is_excitatory, low, high)
    return {name: np.broadcast_to(x, (network.frames, *shape)) for name, x in cases.items()}


def _create_random_stimulus(
    model: Model, wire: WireFormat, density: float, sample_count: int, seed: int
) -> Stimulus:
    def draw_pixels(index: int) -> np.ndarray:
        rng, shape = np.random.default_rng([seed, index]), (wire.frames, *wire.input.shape)
        brightness = rng.integers(1, _WHITE, endpoint=True)
        pixels = rng.integers(1, brightness, shape, np.uint8, endpoint=True)
        return pixels * (rng.random(shape) < density)

    def get_inputs(indices: range) -> np.ndarray:
        if wire.takes_raw_pixels:
            return np.stack([draw_pixels(index) for index in indices])
        return generate_random_inputs(model.network, density, indices, seed)

    return Stimulus(f"random input, {density:.0%} non-zero", sample_count, get_inputs)

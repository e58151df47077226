"""Calibration samples, and the host pipeline that turns them into a network's input."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hwgen.data import load_calibration_samples, select_subset
from hwgen.data.fitting import fit_feature_scaler
from hwgen.data.sources import get_dataset_name
from hwgen.data.subsets import select_unlabelled_subset
from hwgen.errors import HwgenError
from hwgen.importers.builder import SourceInput
from hwgen.importers.options import ImportOptions
from hwgen.network.graph import Network
from hwgen.network.ranges import TensorShape
from hwgen_host.inputs.checks import check_size
from hwgen_host.pipeline import Decoder, Encoder, FeatureScaler, Pipeline, Quantiser
from hwgen_host.pipeline.samples import get_value_range

MIN_CALIBRATION_SAMPLES = 32

_MAX_DEFAULT_SAMPLES = 2_000
_MAX_DEFAULT_FRAMES = 100_000
# The number of values that one pass over the calibration samples may compute, and how many
# products of a matrix multiplication cost as much as one value.
_MAX_VALUES_PER_PASS = 6e8
_PRODUCTS_PER_VALUE = 100
_MAX_EXACT_COUNT = 1 << 13
_REAL_INPUT_BITS = (8, 12)
# Features are scaled one by one if a shared scale would cost one of them three bits.
_MAX_SCALE_RATIO = 8
_HEADROOM = 1.25
_OUTLIER_RATIO = 16

# A data set, `(x, y)`, or `x` alone as an array or a tensor.
CalibrationData = Any


@dataclass(frozen=True, eq=False)
class CalibrationSamples:
    """Raw samples, and their labels or regression targets if there are any."""

    name: str
    x: np.ndarray
    y: np.ndarray | None = None
    is_generated: bool = False

    @property
    def sequence_shape(self) -> TensorShape:
        """A sample's shape as [step, ...], without the axes of length 1 that a reader added."""
        return tuple(itertools.dropwhile(lambda size: size == 1, self.x.shape[1:]))


@dataclass(frozen=True, eq=False)
class NetworkInputs:
    """`source_frames` is [sample, frame, value], as the source network receives it.

    A fixed `pipeline` has produced those frames. Without one they are the samples themselves, and
    the imported network receives them through `scaler`.
    """

    samples: CalibrationSamples
    source_frames: np.ndarray
    pipeline: Pipeline | None = None
    scaler: FeatureScaler | None = None
    has_byte_pixels: bool = False

    @staticmethod
    def from_samples(samples: CalibrationSamples, *, is_temporal: bool) -> "NetworkInputs":
        """uint8 images become 0 to 1, as they do in torchvision."""
        x = samples.x
        frames = x.reshape(len(x), samples.sequence_shape[0] if is_temporal else 1, -1)
        if not is_temporal and x.dtype == np.uint8 and x.max() > 1:
            return NetworkInputs(samples, frames / np.float32(255), has_byte_pixels=True)
        inputs = NetworkInputs(samples, frames)
        if len(samples.sequence_shape) > 1 + is_temporal or inputs.exact_quantiser:
            return inputs
        return replace(inputs, scaler=_fit_scaler(frames))

    @staticmethod
    def from_pipeline(samples: CalibrationSamples, pipeline: Pipeline) -> "NetworkInputs":
        frames = pipeline.encode(pipeline.prepare_samples(samples.x))
        return NetworkInputs(samples, frames.reshape(*frames.shape[:2], -1), pipeline)

    @property
    def is_temporal(self) -> bool:
        return self.source_frames.shape[1] > 1

    @property
    def is_representative(self) -> bool:
        """Whether there are enough real samples to trust the ranges and results seen on them."""
        return not self.samples.is_generated and len(self.source_frames) >= MIN_CALIBRATION_SAMPLES

    @cached_property
    def exact_quantiser(self) -> Quantiser | None:
        """The quantiser under which spikes, counts or pixels keep their values."""
        frames = self.source_frames
        pixel_quantiser = Quantiser(low=0, high=255, unit=1 / 255, pixels=True)
        if self.has_byte_pixels:
            return pixel_quantiser
        low, high = get_value_range(frames)
        peak = max(high, -low)
        if peak <= _MAX_EXACT_COUNT and (frames.dtype.kind != "f" or not (frames % 1).any()):
            if peak <= 1:
                return Quantiser(low=int(low), high=1, exact=True)
            limit = (1 << int(1.5 * peak).bit_length()) - 1
            return Quantiser(low=-limit if low else 0, high=limit)
        is_image = not self.is_temporal and low == 0 and high <= 1
        if is_image and np.abs(frames * 255 - np.rint(frames * 255)).max() < 1e-3:
            return pixel_quantiser
        return None

    def describe_input(self, frame_shape: TensorShape, steps: int) -> SourceInput:
        source_input = SourceInput(shape=frame_shape, steps=steps, is_temporal=self.is_temporal)
        if self.scaler is None:
            return source_input
        gain = self.scaler.gain
        inverse_gain = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        return replace(source_input, gain=inverse_gain, offset=self.scaler.center)

    def get_float_frames(self, network: Network) -> np.ndarray:
        """The input of the float `network`."""
        frames = self.source_frames
        frames = self.scaler.scale_features(frames) if self.scaler else frames
        return frames.reshape(*frames.shape[:2], *network.input.shape)

    def create_pipeline(self, input_shape: TensorShape, weight_bits: int) -> Pipeline:
        if self.pipeline is not None:
            return replace(self.pipeline, input_shape=input_shape)
        frame = self.samples.sequence_shape[1:] if self.is_temporal else self.samples.x.shape[1:]
        return Pipeline(
            # An image stays an image for the user, even if the network flattens it.
            sample_shape=frame if len(frame) > 1 else input_shape,
            input_shape=input_shape,
            frames=self.source_frames.shape[1],
            encoder=self.exact_quantiser or self._fit_quantiser(weight_bits),
            decoder=Decoder(),
            scaler=self.scaler,
        )

    def encode_frames(self, pipeline: Pipeline) -> tuple[np.ndarray, float]:
        """The integer network's input, and the float network's value of the integer 1."""
        frames = self.source_frames
        if self.pipeline is not None:
            return frames.reshape(*frames.shape[:2], *pipeline.input_shape), 1.0
        return pipeline.encode(self.get_raw_samples(pipeline)), pipeline.input_unit

    def get_raw_samples(self, pipeline: Pipeline) -> np.ndarray:
        """The samples, with any outlier that `pipeline` would refuse already saturated."""
        if self.pipeline is not None:
            return self.samples.x
        samples = self.samples.x.reshape(len(self.samples.x), *pipeline.raw_shape)
        if self.scaler is None and self.exact_quantiser is None:
            limit = pipeline.input_unit * pipeline.input_range[1]
            return samples.astype(np.float32).clip(-limit, limit)
        return samples

    def select_samples(self, indices: np.ndarray) -> "NetworkInputs":
        x, y = self.samples.x, self.samples.y
        samples = replace(self.samples, x=x[indices], y=None if y is None else y[indices])
        return replace(self, samples=samples, source_frames=self.source_frames[indices])

    def choose_affordable_indices(self, network: Network, sample_count: int | None) -> np.ndarray:
        """`sample_count` samples of all classes, or as many as one pass takes in a few seconds."""
        value_count = network.values_per_sample / 2
        for node in network.synapses:
            product_count = network.types[node.name].size * node.weights[0].size * network.steps
            value_count += product_count / _PRODUCTS_PER_VALUE
        count = sample_count or max(
            MIN_CALIBRATION_SAMPLES, int(_MAX_VALUES_PER_PASS / value_count)
        )
        if self.samples.y is None:
            return select_unlabelled_subset(len(self.source_frames), count)
        return select_subset(self.samples.y, count)

    def _fit_quantiser(self, weight_bits: int) -> Quantiser:
        bits = int(np.clip(weight_bits, *_REAL_INPUT_BITS))
        if self.scaler:
            limit = (1 << bits - 1) - 1
            return Quantiser(low=-limit, high=limit, unit=1 / limit)
        low, high = get_value_range(self.source_frames)
        limit = (1 << bits - (low < 0)) - 1
        magnitudes = np.abs(self.source_frames[self.source_frames != 0].astype(np.float32))
        # An outlier saturates, so that it does not cost all other values their bits.
        peak = min(max(high, -low), _OUTLIER_RATIO * float(np.quantile(magnitudes, 0.99)))
        # Other samples will exceed the peak of these a little, unless it is a natural bound.
        is_bounded = low >= -1 and 0.5 < high <= 1
        unit = (1 if is_bounded else _HEADROOM * peak) / limit
        is_image = not self.is_temporal and low == 0 and high <= 1
        return Quantiser(low=-limit if low else 0, high=limit, unit=unit, pixels=is_image)


def load_samples(data: CalibrationData, options: ImportOptions) -> CalibrationSamples:
    """Read the training split of a data set, or arrays `x` or `(x, y)`."""
    default_count = max(MIN_CALIBRATION_SAMPLES, _MAX_DEFAULT_FRAMES // (options.steps or 1))
    count = options.samples or min(_MAX_DEFAULT_SAMPLES, default_count)
    x, y = load_calibration_samples(data, samples=count, frames=options.steps)
    return CalibrationSamples(get_dataset_name(data), x, y)


def generate_inputs(shape: TensorShape, steps: int, pipeline: Pipeline | None) -> NetworkInputs:
    """Random frames from nearly silent to dense, for a network that came with no data."""
    check_size(f"a sample of {steps} steps", 64 * steps * math.prod(shape), "use fewer steps")
    rng = np.random.default_rng(0)
    densities = np.geomspace(0.01, 0.5, 8, dtype=np.float32).reshape(-1, 1, 1)
    frame_count = pipeline.frames if pipeline else steps
    frames_shape = (len(densities), frame_count, math.prod(shape))
    frames: np.ndarray = (rng.random(frames_shape, np.float32) < densities).astype(np.uint8)
    if pipeline:
        frames = frames * rng.integers(*pipeline.input_range, frames_shape, endpoint=True)
    x = frames.reshape(len(frames), frame_count, *shape)
    samples = CalibrationSamples("random spikes", x if steps > 1 else x[:, 0], is_generated=True)
    return NetworkInputs(samples, frames, pipeline)


def encode_images(
    samples: CalibrationSamples, encoder: Encoder, steps: int | None
) -> NetworkInputs:
    """The spikes that the host's encoder makes of images."""
    if steps is None or samples.x.ndim > 4:
        raise HwgenError(f"encoder={encoder.kind!r} needs steps=, and one image per sample as data")
    shape = samples.x.shape[1:]
    pipeline = Pipeline.for_images(shape, steps, flat=False, encoder=encoder, decoder=Decoder())
    return NetworkInputs.from_pipeline(samples, pipeline)


def _fit_scaler(frames: np.ndarray) -> FeatureScaler | None:
    """A linear scale for each feature, which the first layer's weights and biases undo."""
    if len(frames) < MIN_CALIBRATION_SAMPLES:
        return None
    rows = frames.reshape(-1, frames.shape[2])
    scaler = fit_feature_scaler(rows, linear=True)
    # A feature that is rarely non-zero, such as a pixel at an edge, does not show its range.
    is_dense = np.ptp(np.quantile(rows[:: -(-len(rows) // 1000)], [0.25, 0.75], axis=0), axis=0) > 0
    ratio = np.abs(rows).max() * scaler.gain[is_dense].max(initial=0)
    return scaler if ratio > _MAX_SCALE_RATIO else None

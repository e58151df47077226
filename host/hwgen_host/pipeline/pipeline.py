"""The pipeline: the stages before and after the network."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hwgen_common.errors import HwgenError, wrap_validation_errors
from hwgen_common.formats.model_file import Tensors, read_model_file
from hwgen_common.formats.versioning import Document
from hwgen_common.formats.wire import WireFormat
from hwgen_host.pipeline import records
from hwgen_host.pipeline.decoder import Decoder
from hwgen_host.pipeline.encoders import Encoder, Normaliser, Quantiser
from hwgen_host.pipeline.fixed_point import RmsArithmetic
from hwgen_host.pipeline.fragmenter import Cut, Fragmenter
from hwgen_host.pipeline.on_chip import OnChipPipeline, lower_pipeline
from hwgen_host.pipeline.samples import (
    MAX_LEVEL,
    get_value_range,
    get_white_level,
    is_sample_shape,
    move_channels,
)
from hwgen_host.pipeline.scaling import FeatureScaler, InputLimits
from hwgen_host.pipeline.stage import Stage, load_kernels, store_as

CUTS = ("stored", "batch")
MAX_SAMPLE_VALUES = 1 << 28
_TENSOR_GROUP = "pipeline"
# Encoded values per batch. With more, the allocator releases the buffers after each batch, and
# page faults halve the throughput.
_BATCH_VALUES = 1 << 20


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline(Stage):
    """limits → fragmenter or scaler → encoder → normaliser → the network → decoder.

    With an `Encoder`, a sample is one [channel, height, width] image of `sample_shape`. With a
    `Quantiser`, it is `frames` tensors of that shape. `feature_names` and `label_names` are a
    table's columns. With `resizes_images`, image files are cropped and resized to `sample_shape`.
    `test_fraction` is the part of an unsplit data set that training held out, if not the default.
    """

    tag = "Pipeline"

    sample_shape: tuple[int, ...] = field(metadata=store_as("sample_shape"))
    input_shape: tuple[int, ...] = field(metadata=store_as("input_shape"))
    frames: int = field(metadata=store_as("frames"))
    encoder: Encoder | Quantiser = field(metadata=store_as("encoder"))
    decoder: Decoder = field(metadata=store_as("decoder"))
    fragmenter: Fragmenter | None = field(default=None, metadata=store_as("fragmenter"))
    normaliser: Normaliser | None = field(default=None, metadata=store_as("normaliser"))
    scaler: FeatureScaler | None = field(default=None, metadata=store_as("scaler", optional=True))
    limits: InputLimits | None = field(default=None, metadata=store_as("limits", optional=True))
    feature_names: tuple[str, ...] | None = field(
        default=None, metadata=store_as("feature_names", optional=True)
    )
    label_names: tuple[str, ...] | None = field(
        default=None, metadata=store_as("label_names", optional=True)
    )
    test_fraction: float | None = field(
        default=None, metadata=store_as("test_fraction", optional=True)
    )
    resizes_images: bool = field(default=False, metadata=store_as("resizes_images", optional=True))

    def __post_init__(self) -> None:
        size = self.frame_size
        shapes = (self.sample_shape, self.input_shape)
        if any(min(shape, default=0) < 1 or math.prod(shape) != size for shape in shapes):
            raise HwgenError(f"sample_shape={shapes[0]} does not fit input_shape={shapes[1]}")
        self._check_range("frames", 1, MAX_SAMPLE_VALUES // size)
        self._check_range("test_fraction", 0, 1)
        if self.fragmenter:
            if isinstance(self.encoder, Quantiser) or len(self.sample_shape) != 3:
                raise HwgenError("only [channel, height, width] images can be fragmented")
            self.fragmenter.check_image_shape(self.sample_shape[1:], self.frames)
        if self.normaliser:
            normaliser_shapes = {self.normaliser.gain.shape, self.normaliser.offset.shape}
            if normaliser_shapes - {(size,), (self.frames, size)}:
                raise HwgenError(f"the normaliser needs a gain and an offset for {size} inputs")
        if self.scaler:
            scaler_shapes = {array.shape for array in self.scaler.arrays}
            if isinstance(self.encoder, Encoder) or scaler_shapes != {(size,)}:
                raise HwgenError(f"the scaler needs a Quantiser, and arrays of {size} values")
        if self.limits and {self.limits.low.shape, self.limits.high.shape} not in (
            {(1,)},
            {(size,)},
        ):
            raise HwgenError(f"the limits need arrays of 1 or {size} values")
        if self.resizes_images and len(self.sample_shape) != 3:
            raise HwgenError(f"resizes_images needs an image, not sample_shape={self.sample_shape}")
        if self.feature_names is not None and len(self.feature_names) != size:
            raise HwgenError(f"feature_names needs {size} names, not {len(self.feature_names)}")

    @staticmethod
    def for_images(
        shape: tuple[int, ...],
        steps: int,
        *,
        flat: bool,
        encoder: Encoder,
        decoder: Decoder,
        fragmenter: Fragmenter | None = None,
    ) -> "Pipeline":
        """For images of `shape`. There is one constant frame unless the steps can differ."""
        shape = (1,) * (3 - len(shape)) + tuple(shape)
        return Pipeline(
            sample_shape=shape,
            input_shape=(math.prod(shape),) if flat else shape,
            frames=steps if fragmenter or encoder.kind == "poisson" else 1,
            encoder=encoder,
            decoder=decoder,
            fragmenter=fragmenter,
        )

    @staticmethod
    def for_real_values(
        shape: tuple[int, ...], frames: int, quantiser: Quantiser, decoder: Decoder
    ) -> "Pipeline":
        """For samples that are the network's input as real numbers."""
        shape = tuple(shape)
        return Pipeline(
            sample_shape=shape, input_shape=shape, frames=frames, encoder=quantiser, decoder=decoder
        )

    @staticmethod
    def for_integer_frames(shape: tuple[int, ...], frames: int, low: int, high: int) -> "Pipeline":
        """For samples that are already the network's integer frames."""
        quantiser = Quantiser(low=low, high=high, exact=True)
        return Pipeline.for_real_values(shape, frames, quantiser, Decoder())

    @property
    def input_range(self) -> tuple[int, int]:
        """The minimum and maximum integer that `encode` returns."""
        last_stage = self.normaliser or self.encoder
        return last_stage.low, last_stage.high

    @property
    def input_unit(self) -> float:
        """The real value of the integer 1 at the network's input."""
        return (self.normaliser or self.encoder).unit

    @cached_property
    def frame_size(self) -> int:
        return math.prod(self.sample_shape)

    @cached_property
    def sample_frames(self) -> int:
        """The number of tensors of `sample_shape` in one raw sample."""
        return self.frames if isinstance(self.encoder, Quantiser) else 1

    @property
    def batch_size(self) -> int:
        """The number of samples to encode at a time, which bounds memory."""
        return max(1, _BATCH_VALUES // (self.frames * self.frame_size))

    @cached_property
    def raw_shape(self) -> tuple[int, ...]:
        """The shape of one raw sample."""
        frames = self.sample_frames
        return (frames, *self.sample_shape) if frames > 1 else self.sample_shape

    @property
    def takes_pixels(self) -> bool:
        return isinstance(self.encoder, Encoder) or self.encoder.pixels

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether one sample may have `shape`: `raw_shape`, flattened, or with channels last."""
        return self._match_layout(np.empty((0, *shape), np.uint8)) is not None

    def prepare_samples(self, samples: np.ndarray) -> np.ndarray:
        """`samples` as a checked [sample, *raw_shape] batch, without a copy where possible.

        Refuses what `encode` would, and any sample outside `limits`.
        """
        samples = self._to_raw_layout(samples)
        for start, rows in self._iterate_batches(samples):
            if self.scaler:
                get_value_range(rows)
            else:
                self.encoder.check_values(rows)
            if self.limits:
                frames = rows.reshape(len(rows), self.sample_frames, self.frame_size)
                unit = self.get_raw_unit(rows.dtype)
                self.limits.check_frames(frames, unit, start, self.feature_names)
        return samples

    def get_raw_unit(self, dtype: np.dtype) -> float:
        """The raw value of `dtype` that `limits` call 1: white for pixels, and otherwise 1."""
        if isinstance(self.encoder, Encoder):
            return get_white_level(dtype, self.encoder.white_level)
        return get_white_level(dtype, 1) if self.encoder.pixels else 1

    def encode(self, samples: np.ndarray, cut: str = "stored", *, seed: int = 0) -> np.ndarray:
        """Raw samples as [sample, frame, *input_shape] integers. `limits` are not applied.

        With `cut="batch"` the cut is searched on these samples. Another `seed` gives other
        Poisson spikes, for training; inference always uses 0.
        """
        check_cut(cut)
        rows = self._to_rows(self._to_raw_layout(samples))
        if isinstance(self.encoder, Encoder):
            codes = self._encode_images(self.encoder, rows, cut, seed)
        else:
            frames = rows.reshape(len(rows), self.frames, self.frame_size)
            if self.scaler:
                codes = self.encoder.quantize(self.scaler.scale_features(frames))
            else:
                codes = self.encoder.encode(frames)
        if self.normaliser:
            codes = self.normaliser.normalise_codes(codes, self.encoder.unit)
        return codes.reshape(len(rows), self.frames, *self.input_shape)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """The network's [sample, step, *shape] output as float32 [sample, class] scores."""
        return self.decoder.decode(outputs)

    def encode_records(
        self, samples: np.ndarray, wire: WireFormat, cut: str = "stored"
    ) -> np.ndarray:
        """Raw samples as the [sample, sample_bytes] bytes that a core with `wire` takes."""
        return wire.pack(self.compute_core_inputs(samples, wire, cut))

    def compute_core_inputs(
        self, samples: np.ndarray, wire: WireFormat, cut: str = "stored"
    ) -> np.ndarray:
        """What `wire.pack` takes for raw `samples`: the network's input, or 8-bit pixels."""
        check_cut(cut)
        return records.compute_core_inputs(self, self._to_raw_layout(samples), wire, cut)

    def compute_network_inputs(self, core_inputs: np.ndarray, wire: WireFormat) -> np.ndarray:
        """What the network gets when a core with `wire` is sent `core_inputs`."""
        return records.compute_network_inputs(self, core_inputs, wire)

    def decode_records(self, results: np.ndarray, wire: WireFormat) -> np.ndarray:
        """A core's result records as float32 [sample, class] scores."""
        return records.decode_records(self, results, wire)

    def compute_core_outputs(self, outputs: np.ndarray, wire: WireFormat) -> np.ndarray:
        """What `wire.unpack` should return for samples whose network `outputs` are these."""
        return records.compute_core_outputs(self, outputs, wire)

    def check_wire(self, wire: WireFormat) -> None:
        """Refuse a design that takes other records, or that contains another pipeline."""
        records.check_wire(self, wire)

    @cached_property
    def on_chip(self) -> OnChipPipeline:
        """The integers that a core implements. Refuses a pipeline that has no exact such form."""
        return lower_pipeline(self)

    def to_integer_arithmetic(self) -> "Pipeline":
        """A copy whose encoder and decoder use integer arithmetic, where they have one."""
        encoder, decoder = self.encoder, self.decoder
        if isinstance(encoder, Encoder) and encoder.supports_integer_arithmetic:
            encoder = replace(encoder, arithmetic="integer")
        if decoder.kind == "entropy" and decoder.codewords is None:
            decoder = replace(decoder, arithmetic="integer")
        return replace(self, encoder=encoder, decoder=decoder)

    def with_cut(self, samples: np.ndarray) -> "Pipeline":
        """A copy that stores the cut searched on `samples`."""
        if not self.fragmenter or not isinstance(self.encoder, Encoder):
            return self
        level_sums = np.zeros(self.frame_size, np.uint64)
        for _, rows in self._iterate_batches(self._to_raw_layout(samples)):
            level_sums += _sum_levels(self.encoder.to_levels(rows))
        cut = self._search_cut(self.fragmenter, level_sums, len(samples))
        return replace(self, fragmenter=replace(self.fragmenter, cut=cut))

    def with_influence(self, saliency: np.ndarray, projection: np.ndarray) -> "Pipeline":
        """A copy with the maps SP and WP, from one value for each input of the network."""
        if not self.fragmenter:
            return self
        maps = (np.reshape(values, self.sample_shape) for values in (saliency, projection))
        return replace(self, fragmenter=self.fragmenter.with_influence(*maps))

    def fragments(self, samples: np.ndarray) -> np.ndarray:
        """[sample, frame, *sample_shape] floats: the masked, RMS-scaled images before encoding."""
        if not isinstance(self.encoder, Encoder):
            raise HwgenError("only a pipeline with an Encoder has fragments")
        levels = self.encoder.to_levels(self._to_rows(self._to_raw_layout(samples)))
        gains = self._compute_gains(levels, self.stored_masks)
        scaled = (levels[:, None] & self.stored_masks) * gains[..., None] / MAX_LEVEL
        return scaled.reshape(len(levels), self.frames, *self.sample_shape)

    @cached_property
    def stored_masks(self) -> np.ndarray:
        """uint16 [frame, value], with every bit set where the stored cut shows a value."""
        return self._compute_masks(self.fragmenter.cut if self.fragmenter else None)

    @cached_property
    def rms_arithmetic(self) -> RmsArithmetic | None:
        """The integer RMS scaling of the stored cut, if the pipeline has one."""
        return self._create_rms_arithmetic(self.stored_masks)

    def to_stored(self) -> tuple[Document, Tensors]:
        tensors: Tensors = {}
        return self._serialize(_TENSOR_GROUP, tensors), tensors

    @staticmethod
    def from_stored(document: object, tensors: Tensors) -> "Pipeline":
        if not isinstance(document, dict):
            raise ValueError("the input pipeline is missing")
        return Pipeline._deserialize(_TENSOR_GROUP, document, tensors)

    @staticmethod
    def load(path: str | Path) -> "Pipeline":
        """The pipeline of a model file; the network is not read."""
        header, tensors = read_model_file(Path(path), group=_TENSOR_GROUP)
        with wrap_validation_errors(path):
            return Pipeline.from_stored(header.get("pipeline"), tensors)

    def _match_layout(self, samples: np.ndarray) -> np.ndarray | None:
        if samples.shape[1:] == self.raw_shape:
            return samples
        samples = move_channels(samples, self.sample_frames, self.sample_shape)
        if samples.ndim < 2:
            return None
        if not is_sample_shape(samples.shape[1:], self.sample_frames, self.sample_shape):
            return None
        return samples.reshape(len(samples), *self.raw_shape)

    def _to_raw_layout(self, samples: np.ndarray) -> np.ndarray:
        samples = np.asarray(samples)
        if (batch := self._match_layout(samples)) is None:
            axes = ", ".join(map(str, self.raw_shape))
            steps = f" ({self.frames} steps)" if self.sample_frames > 1 else ""
            raise HwgenError(
                f"the model takes samples of shape [N, {axes}]{steps}, not {list(samples.shape)}"
            )
        return batch

    def _to_rows(self, samples: np.ndarray) -> np.ndarray:
        return samples.reshape(len(samples), self.sample_frames * self.frame_size)

    def _iterate_batches(self, samples: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """The index of each batch's first sample, and its [sample, value] rows."""
        batch_size = self.batch_size
        for start in range(0, len(samples), batch_size):
            yield start, self._to_rows(samples[start : start + batch_size])

    def _encode_images(self, encoder: Encoder, rows: np.ndarray, cut: str, seed: int) -> np.ndarray:
        if self.fragmenter and cut == "batch":
            level_sums = _sum_levels(encoder.to_levels(rows))
            masks = self._compute_masks(self._search_cut(self.fragmenter, level_sums, len(rows)))
            arithmetic = self._create_rms_arithmetic(masks)
        else:
            masks, arithmetic = self.stored_masks, self.rms_arithmetic
        if arithmetic is None:
            levels = encoder.to_levels(rows)
            return encoder.encode(levels, masks, self._compute_gains(levels, masks), seed)
        codes = np.empty((len(rows), *masks.shape), np.uint8)
        load_kernels().encode_integer_fragments(
            encoder.to_bytes(rows),
            masks.astype(np.uint8),
            np.array(arithmetic.energy_limits),
            arithmetic.max_gain,
            arithmetic.bias,
            arithmetic.shift,
            arithmetic.max_code,
            codes,
        )
        return codes

    def _search_cut(self, fragmenter: Fragmenter, level_sums: np.ndarray, sample_count: int) -> Cut:
        divisor = max(sample_count, 1) * self.sample_shape[0] * MAX_LEVEL
        mean_image = level_sums.reshape(self.sample_shape).sum(axis=0) / divisor
        return fragmenter.search_cut(mean_image, self.frames)

    def _compute_masks(self, cut: Cut | None) -> np.ndarray:
        masks = np.full((self.frames, *self.sample_shape), MAX_LEVEL, np.uint16)
        if self.fragmenter:
            if cut is None:
                raise HwgenError("this pipeline stores no cut; call `with_cut`, or use cut='batch'")
            masks *= self.fragmenter.compute_masks(cut, self.frames)[:, None]
        return masks.reshape(self.frames, -1)

    def _create_rms_arithmetic(self, masks: np.ndarray) -> RmsArithmetic | None:
        encoder, fragmenter = self.encoder, self.fragmenter
        if not fragmenter or fragmenter.rms_target is None:
            return None
        if not isinstance(encoder, Encoder) or encoder.arithmetic != "integer":
            return None
        return encoder.create_rms_arithmetic(masks, fragmenter.rms_target, fragmenter.max_gain)

    def _compute_gains(self, levels: np.ndarray, masks: np.ndarray) -> np.ndarray:
        if not self.fragmenter or self.fragmenter.rms_target is None:
            return np.ones((len(levels), self.frames))
        target, max_gain = float(self.fragmenter.rms_target), float(self.fragmenter.max_gain)
        return load_kernels().compute_rms_gains(levels, masks, target, max_gain)


def check_cut(cut: str) -> None:
    if cut not in CUTS:
        raise HwgenError(f"cut must be {' or '.join(CUTS)}, not {cut!r}")


def _sum_levels(levels: np.ndarray) -> np.ndarray:
    return levels.sum(axis=0, dtype=np.uint32 if len(levels) <= MAX_LEVEL else np.uint64)

"""Fitting a pipeline to a data set: its pixel range or feature scaling, limits and labels.

Only the training split decides a result. The test split's samples, but never its labels, widen
the limits, so that a model accepts the data set that it was trained on.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from hwgen.data.dataset import Dataset
from hwgen.data.subsets import select_subset, select_unlabelled_subset
from hwgen.errors import HwgenError
from hwgen_host.pipeline import (
    Decoder,
    Encoder,
    FeatureScaler,
    Fragmenter,
    InputLimits,
    Pipeline,
    Quantiser,
)
from hwgen_host.pipeline.decoder import Arithmetic, DecoderKind, infer_labels, to_class_labels
from hwgen_host.pipeline.samples import get_white_level
from hwgen_host.pipeline.scaling import OUTLIER_MARGIN, count_outliers

_MAX_STATISTICS_VALUES = 1 << 22
_MIN_STATISTICS_SAMPLES = 500
_MIN_IMAGE_SIDE = 6
# A value that varies in most samples, but by less than this fraction of the others' range, would
# be erased by a scale that they share.
_MIN_RELATIVE_RANGE = 1 / 32
_NORMAL_INTERQUARTILE_RANGE = 1.349
# In robust standard deviations: the range that is scaled linearly, and the least that is accepted.
_LINEAR_DEVIATIONS, _ACCEPTED_DEVIATIONS = 4, 8
# The real value at the network's input of a feature at the end of its linear range.
_LINEAR_FULL_SCALE = 2.0
_MIN_BITS_FOR_TAILS = 5
# How far beyond the training data's extreme a value may lie, by the weight of the feature's tails.
_LIGHT_TAIL_MARGIN, _HEAVY_TAIL_MARGIN, _SHARED_SCALE_MARGIN = 2, 8, 4
_MIN_PEAK_MARGIN = 16
_UNLIMITED = 1e300
_MAX_RMS_ACCURACY_LOSS = 0.03
_MAX_REFUSED_TEST_FRACTION = 0.5


def holds_images(dataset: Dataset) -> bool:
    """Whether the samples are two-dimensional pixels that share one scale."""
    x = dataset.x_train
    if dataset.temporal or x.ndim != 4 or min(x.shape[2:]) < _MIN_IMAGE_SIDE:
        return False
    return find_white_level(dataset) is not None and _has_common_scale(_sample_frames(x, 1))


def suits_rms_scaling(dataset: Dataset) -> bool:
    """Whether the samples are images whose class does not lie in their overall level.

    RMS scaling removes that level. The test is whether it makes a nearest-centroid classifier
    worse on training samples.
    """
    if dataset.task == "regression" or not holds_images(dataset):
        return False
    x, y = dataset.x_train, dataset.y_train
    indices = select_subset(y, max(_MIN_STATISTICS_SAMPLES, _MAX_STATISTICS_VALUES // x[0].size))
    white = get_white_level(x.dtype, find_white_level(dataset) or 1)
    rows = (x[indices].reshape(len(indices), -1) / np.float32(white)).clip(0, 1)
    rms = np.sqrt(np.square(rows).mean(axis=1, keepdims=True))
    scaled_rows = rows / np.maximum(rms, 1 / Fragmenter.max_gain)
    accuracies = [_measure_centroid_accuracy(r, y[indices]) for r in (rows, scaled_rows)]
    # Two standard errors keep a small data set's noise from deciding.
    return accuracies[0] - accuracies[1] <= max(_MAX_RMS_ACCURACY_LOSS, len(indices) ** -0.5)


def find_white_level(dataset: Dataset) -> float | None:
    """`Encoder.white_level` for the samples, or None if they do not span a range of pixels.

    Small values, such as spikes of 0 and 1 in bytes, would all be encoded as black.
    """
    if dataset.temporal:
        return None
    values = _sample_frames(dataset.x_train, 1)
    if not (values := values[values != 0]).size:
        return None
    # Marker values may be a few percent of a sparse image's non-zero pixels.
    for tail in (0.0, 0.001, 0.02):
        low, high = np.quantile(values, [tail, 1 - tail])
        for white_level in (1.0, 255.0):
            white = get_white_level(values.dtype, white_level)
            if low / white >= -OUTLIER_MARGIN and 0.25 <= high / white <= 1 + OUTLIER_MARGIN:
                is_marker = white > 1 and values.dtype.kind == "f" and np.median(values) <= 1
                if not is_marker:
                    return white_level
    low, high = np.quantile(values, [0.001, 0.999])
    if low >= 0 and 255 < high <= 65_535 and np.median(values) > 16:
        return float((1 << int(high).bit_length()) - 1)
    return None


def fit_pipeline(
    dataset: Dataset,
    *,
    steps: int,
    flat: bool,
    encoder: Encoder | None = None,
    fragmenter: Fragmenter | None = None,
    bits: int = 8,
) -> Pipeline:
    """The pipeline for `dataset`, with a default decoder and no cut yet.

    With an `encoder`, the samples are pixels. Without one, each feature is scaled to `bits`.
    `fragmenter` loses its RMS scaling unless `suits_rms_scaling`.
    """
    if encoder is not None:
        pipeline = _fit_image_pipeline(dataset, steps, flat, encoder, fragmenter)
    else:
        pipeline = _fit_feature_pipeline(dataset, flat, bits)
    pipeline = replace(
        pipeline,
        feature_names=dataset.feature_names,
        label_names=dataset.label_names,
        test_fraction=dataset.test_fraction,
        resizes_images=dataset.resized and encoder is not None,
    )
    pipeline = replace(pipeline, limits=_fit_limits(pipeline, dataset.x_train))
    return _accept_test_split(pipeline, dataset)


def fit_decoder(
    dataset: Dataset, kind: DecoderKind, unit: float, codewords: np.ndarray | None = None
) -> Decoder:
    """The decoder for `dataset`'s labels, or for its standardised regression targets."""
    if dataset.task == "classification":
        arithmetic: Arithmetic = "integer" if kind == "entropy" and codewords is None else "float"
        return Decoder(
            kind, unit, codewords=codewords, arithmetic=arithmetic, labels=dataset.labels
        )
    deviations = dataset.y_train.std(axis=0)
    return Decoder(
        "mean" if kind == "entropy" else kind,
        unit,
        task="regression",
        target_scale=np.where(deviations > 0, deviations, 1),
        target_offset=dataset.y_train.mean(axis=0),
    )


def fit_feature_scaler(frames: np.ndarray, *, linear: bool = False) -> FeatureScaler:
    """A scaler for [sample, value] `frames`, which maps each value's inliers to [−1, 1].

    A `linear` one can be folded into a layer's weights. Its range is wider, and has no tails.
    """
    return _measure_features(frames).create_scaler(linear)


def attach_data(
    pipeline: Pipeline, x: np.ndarray, y: np.ndarray | None, class_count: int | None = None
) -> Pipeline:
    """An imported network's `pipeline`, with the limits of calibration samples `x`, and the
    labels of `y` if they are not the indices of its `class_count` classes."""
    decoder = pipeline.decoder
    if y is not None and not decoder.is_regression:
        distinct = np.unique(to_class_labels(y))
        is_text = distinct.dtype.kind == "U"
        decoder = replace(
            decoder,
            labels=infer_labels(distinct, class_count or (len(distinct) if is_text else None)),
        )
    limits = _fit_limits(pipeline, replace(pipeline, limits=None).prepare_samples(x))
    return replace(pipeline, decoder=decoder, limits=limits)


@dataclass(frozen=True, eq=False)
class _FeatureStatistics:
    """Arrays with one entry per value. `deviation` is robust, and 0 only for a constant."""

    center: np.ndarray
    deviation: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    is_sparse: np.ndarray

    def compute_limits(self) -> tuple[np.ndarray, np.ndarray]:
        def compute_margin(reach: np.ndarray) -> np.ndarray:
            is_heavy = self.is_sparse | (reach > (_LINEAR_DEVIATIONS + 1) * self.deviation)
            margin = reach * np.where(is_heavy, _HEAVY_TAIL_MARGIN, _LIGHT_TAIL_MARGIN)
            margin = np.maximum(margin, _ACCEPTED_DEVIATIONS * self.deviation)
            # A constant has no gain, so its value cannot change a result.
            return np.where(self.deviation > 0, margin, _UNLIMITED)

        low = self.center - compute_margin(self.center - self.minimum)
        high = self.center + compute_margin(self.maximum - self.center)
        if self.is_sparse.mean() >= 0.5:
            # A few non-zero values, as at the edge of flattened images, do not bound their range.
            high = np.where(self.is_sparse, np.maximum(high, np.median(self.maximum)), high)
        return low, high

    def create_scaler(self, linear: bool) -> FeatureScaler:
        reach = np.maximum(self.maximum - self.center, self.center - self.minimum)
        if linear:
            spread = np.minimum(1.25 * reach, 4 * _LINEAR_DEVIATIONS * self.deviation)
        else:
            spread = np.minimum(reach, _LINEAR_DEVIATIONS * self.deviation)
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        if linear:
            return FeatureScaler(center=self.center, gain=gain)
        # The tails reach ±2 at the limits, so that no accepted value saturates.
        low, high = self.compute_limits()
        limit = np.maximum(high - self.center, self.center - low) * gain
        tail_gain = 1 / np.log(np.maximum(limit, math.e))
        return FeatureScaler(center=self.center, gain=gain, tail_gain=tail_gain)


def _sample_frames(x: np.ndarray, frames: int) -> np.ndarray:
    """[frame, value] rows of enough samples for robust statistics."""
    count = max(_MIN_STATISTICS_SAMPLES // frames + 1, _MAX_STATISTICS_VALUES // x[0].size)
    subset = x if count >= len(x) else x[select_unlabelled_subset(len(x), count)]
    return subset.reshape(len(subset) * frames, -1)


def _measure_centroid_accuracy(rows: np.ndarray, y: np.ndarray) -> float:
    """The leave-one-out accuracy of the nearest class mean."""
    _, y, counts = np.unique(y, return_inverse=True, return_counts=True)
    centroids = np.stack([rows[y == index].mean(axis=0) for index in range(len(counts))])
    squares = np.square(rows).sum(axis=1, keepdims=True) + np.square(centroids).sum(axis=1)
    distances = squares - 2 * rows @ centroids.T
    distances[np.arange(len(y)), y] *= np.square(counts / np.maximum(counts - 1, 1))[y]
    return float(np.mean(distances.argmin(axis=1) == y))


def _has_common_scale(frames: np.ndarray) -> bool:
    low, lower_quartile, upper_quartile, high = np.quantile(
        frames[:: -(-len(frames) // _MIN_STATISTICS_SAMPLES)], [0.01, 0.25, 0.75, 0.99], axis=0
    )
    ranges = (high - low)[upper_quartile > lower_quartile]
    # A pixel that is stuck on a marker value does not set the others' range.
    widest = np.quantile(ranges, 0.99) if ranges.size else 0
    return bool((ranges >= _MIN_RELATIVE_RANGE * widest).all())


def _measure_features(
    x: np.ndarray, frames: int = 1, channel_count: int | None = None
) -> _FeatureStatistics:
    """The statistics of each value of a frame or, with `channel_count`, of its whole channel."""
    rows = _sample_frames(x, frames).astype(np.float64)
    all_rows, value_count = x.reshape(len(x) * frames, -1), rows.shape[1]
    group_count = channel_count or value_count
    columns = rows.reshape(len(rows), group_count, -1).swapaxes(0, 1).reshape(group_count, -1)
    minimum = all_rows.min(axis=0).reshape(group_count, -1).min(axis=1).astype(np.float64)
    maximum = all_rows.max(axis=0).reshape(group_count, -1).max(axis=1).astype(np.float64)
    lower_quartile, center, upper_quartile = np.quantile(columns, [0.25, 0.5, 0.75], axis=1)
    deviation = (upper_quartile - lower_quartile) / _NORMAL_INTERQUARTILE_RANGE
    is_sparse = deviation == 0
    for index in np.flatnonzero(is_sparse):
        distances = np.abs(columns[index] - center[index])
        distances = distances[distances > 0]
        reach = max(maximum[index] - center[index], center[index] - minimum[index])
        deviation[index] = np.median(distances) if distances.size else reach
    arrays = (center, deviation, minimum, maximum, is_sparse)
    return _FeatureStatistics(*(array.repeat(value_count // group_count) for array in arrays))


def _measure_pipeline_input(pipeline: Pipeline, x: np.ndarray) -> _FeatureStatistics:
    """A convolution needs one scale per channel, where the channel's values can share one."""
    shape, frames = pipeline.sample_shape, pipeline.frames
    if len(shape) == 3 and min(shape[1:]) >= _MIN_IMAGE_SIDE:
        channels = np.split(_sample_frames(x, frames), shape[0], axis=1)
        if all(map(_has_common_location_and_scale, channels)):
            return _measure_features(x, frames, channel_count=shape[0])
    return _measure_features(x, frames)


def _has_common_location_and_scale(frames: np.ndarray) -> bool:
    low, center, high = np.quantile(frames, [0.01, 0.5, 0.99], axis=0)
    return _has_common_scale(frames) and bool(np.ptp(center) <= 2 * (high - low).max())


def _fit_image_pipeline(
    dataset: Dataset, steps: int, flat: bool, encoder: Encoder, fragmenter: Fragmenter | None
) -> Pipeline:
    if (white_level := find_white_level(dataset)) is None:
        raise HwgenError(
            f"{dataset.name} does not hold pixels, so it can be neither fragmented nor encoded as "
            "spikes; use the encoder bits:N, and a mitigation without fragment"
        )
    clips = any(
        x.min() < 0 or x.max() > get_white_level(x.dtype, white_level)
        for x in (dataset.x_train, dataset.x_test)
    )
    if fragmenter and fragmenter.rms_target is not None and not suits_rms_scaling(dataset):
        fragmenter = replace(fragmenter, rms_target=None)
        encoder = replace(encoder, full_scale=1.0)
    return Pipeline.for_images(
        dataset.x_train.shape[1:],
        steps,
        flat=flat,
        encoder=replace(encoder, white_level=white_level, clips=clips),
        decoder=Decoder(),
        fragmenter=fragmenter,
    ).to_integer_arithmetic()


def _fit_feature_pipeline(dataset: Dataset, flat: bool, bits: int) -> Pipeline:
    x = dataset.x_train
    frames, shape = (x.shape[1], x.shape[2:] or (1,)) if dataset.temporal else (1, x.shape[1:])
    size = math.prod(shape)
    is_table = not dataset.temporal and size == shape[-1]
    input_shape = (size,) if flat or len(shape) == 1 else (1,) * (3 - len(shape)) + shape
    pipeline = Pipeline(
        sample_shape=shape if len(shape) == 3 and not is_table else input_shape,
        input_shape=input_shape,
        frames=frames,
        encoder=Quantiser(low=0, high=1),
        decoder=Decoder(),
    )
    minimum, maximum = float(x.min()), float(x.max())
    reach, is_signed = max(maximum, -minimum, 1), minimum < 0
    max_count = 1 if is_table else (1 << bits - is_signed) - 1
    if reach <= max_count and bits > is_signed and (x.dtype.kind != "f" or not (x % 1).any()):
        # Spikes and event counts are the network's input as they are.
        return replace(pipeline, encoder=Quantiser(low=-int(reach) * is_signed, high=int(reach)))
    if bits < 2:
        raise HwgenError(f"{dataset.name} holds real values, so bits must be at least 2: {bits}")
    high = (1 << bits - 1) - 1
    scaler = _measure_pipeline_input(pipeline, x).create_scaler(linear=False)
    full_scale = _LINEAR_FULL_SCALE * (2 if bits >= _MIN_BITS_FOR_TAILS else 1)
    return replace(
        pipeline,
        scaler=replace(scaler, output_gain=_LINEAR_FULL_SCALE),
        encoder=Quantiser(low=-high, high=high, unit=full_scale / high),
    )


def _compute_peaks(pipeline: Pipeline, x: np.ndarray) -> np.ndarray:
    """The non-zero peak magnitudes of the samples, in the units of the limits."""
    rows = x.reshape(len(x), -1)
    peaks = np.maximum(rows.max(axis=1).astype(float), -rows.min(axis=1).astype(float))
    return peaks[peaks > 0] / pipeline.get_raw_unit(x.dtype)


def _fit_limits(pipeline: Pipeline, x: np.ndarray) -> InputLimits:
    unit, max_outlier_count = pipeline.get_raw_unit(x.dtype), None
    if pipeline.scaler:
        low, high = _measure_pipeline_input(pipeline, x).compute_limits()
    else:
        low, high = np.array([[min(float(x.min()) / unit, 0)], [max(float(x.max()) / unit, 0)]])
        if isinstance(pipeline.encoder, Encoder):
            low, high = np.minimum(low, -OUTLIER_MARGIN), np.maximum(high, 1 + OUTLIER_MARGIN)
            if pipeline.encoder.clips:
                max_outlier_count = 2 * math.ceil(np.quantile(count_outliers(x, unit), 0.99)) + 2
        else:
            quantiser = pipeline.encoder
            code_limits = quantiser.zero + quantiser.unit * np.array(pipeline.input_range)
            margin = (_SHARED_SCALE_MARGIN - 1) * (high - low) / (1 + ((low < 0) & (high > 0)))
            low = np.minimum(np.where(low < 0, low - margin, -margin / 8), code_limits[0])
            high = np.maximum(high + margin, code_limits[1])
    min_peak = 0.0
    if (peaks := _compute_peaks(pipeline, x)).size:
        low_peak, median_peak = np.quantile(peaks, [0.005, 0.5])
        # A sample of a few zero-mean features is sometimes near 0 in all of them.
        if x[0].size >= 16 or low_peak >= median_peak / 4:
            min_peak = float(low_peak) / _MIN_PEAK_MARGIN
    return InputLimits(low=low, high=high, min_peak=min_peak, max_outlier_count=max_outlier_count)


def _accept_test_split(pipeline: Pipeline, dataset: Dataset) -> Pipeline:
    """Widen the limits to the test split's outliers, but refuse a split on another scale."""
    x, limits = dataset.x_test, pipeline.limits
    assert limits is not None
    frames = x.reshape(len(x), pipeline.sample_frames, pipeline.frame_size)
    unit = pipeline.get_raw_unit(x.dtype)
    violations = limits.find_violations(frames, unit)
    if not violations.any():
        return pipeline
    if violations.mean() > _MAX_REFUSED_TEST_FRACTION:
        try:
            limits.check_frames(frames, unit, 0, pipeline.feature_names)
        except HwgenError as error:
            raise HwgenError(f"{dataset.name}: test {error}") from error
    outliers, axes = frames[violations], (0, 1) if limits.low.size > 1 else (0, 1, 2)
    max_outlier_count = limits.max_outlier_count
    if max_outlier_count is not None:
        max_outlier_count = max(max_outlier_count, int(count_outliers(outliers, unit).max()))
    # The factors keep the extreme sample inside the limits after rounding.
    low, high = (
        extreme.astype(float) / unit for extreme in (outliers.min(axes), outliers.max(axes))
    )
    widened = InputLimits(
        low=np.minimum(limits.low, low - 1e-9 * np.abs(low)),
        high=np.maximum(limits.high, high + 1e-9 * np.abs(high)),
        min_peak=float(_compute_peaks(pipeline, outliers).min(initial=2 * limits.min_peak)) / 2,
        max_outlier_count=max_outlier_count,
    )
    return replace(pipeline, limits=widened)

"""What a pipeline knows of its training data's scale: feature scaling, and the accepted range."""

from dataclasses import dataclass, field

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.pipeline.samples import get_value_range
from hwgen_host.pipeline.stage import Stage, store_as

# A pixel is an outlier if it lies this far outside [0, 1]. Resampling overshoots by less.
OUTLIER_MARGIN = 0.25

_REMEDY = "scale the samples as the training data was"


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureScaler(Stage):
    """u = (x − center) · gain, for each value of a frame.

    With `tail_gain`, a u outside [−1, 1] becomes ±(1 + tail_gain · ln |u|). Outliers and heavy
    tails then keep their order without taking the resolution of the other values. The result is
    multiplied by `output_gain`.
    """

    tag = "FeatureScaler"

    center: np.ndarray = field(metadata=store_as("center"))
    gain: np.ndarray = field(metadata=store_as("gain"))
    tail_gain: np.ndarray | None = field(default=None, metadata=store_as("tail_gain"))
    output_gain: float = field(default=1.0, metadata=store_as("output_gain"))

    def __post_init__(self) -> None:
        for name in ("center", "gain", "tail_gain"):
            self._freeze_array(name, np.float64)
        self._check_range("output_gain", 1e-20, 1e20)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array for array in (self.center, self.gain, self.tail_gain) if array is not None]

    def scale_features(self, frames: np.ndarray) -> np.ndarray:
        """[..., value] raw `frames` as float64 scaled values."""
        get_value_range(frames)
        values = (frames - self.center) * self.gain
        if self.tail_gain is not None:
            tails = np.nonzero(np.abs(values) > 1)
            compressed = 1 + self.tail_gain[tails[-1]] * np.log(np.abs(values[tails]))
            values[tails] = np.copysign(compressed, values[tails])
        return values * self.output_gain


@dataclass(frozen=True, eq=False, kw_only=True)
class InputLimits(Stage):
    """The samples that a pipeline accepts. Each sample is judged alone.

    Every value must lie from `low` to `high`, which have one entry, or one per value of a frame.
    A sample's peak magnitude must be 0 or at least `min_peak`. An image may have at most
    `max_outlier_count` outliers. For images, these are in units of the white level.
    """

    tag = "InputLimits"

    low: np.ndarray = field(metadata=store_as("low"))
    high: np.ndarray = field(metadata=store_as("high"))
    min_peak: float = field(default=0.0, metadata=store_as("min_peak"))
    max_outlier_count: int | None = field(default=None, metadata=store_as("max_outlier_count"))

    def __post_init__(self) -> None:
        self._freeze_array("low", np.float64)
        self._freeze_array("high", np.float64)
        self._check_range("min_peak", 0, np.finfo(float).max)

    def find_violations(self, frames: np.ndarray, unit: float) -> np.ndarray:
        """Boolean [sample]: which of the [sample, frame, value] `frames` are refused."""
        return self._find_violations(frames, unit)[0]

    def check_frames(
        self, frames: np.ndarray, unit: float, first_index: int, names: tuple[str, ...] | None
    ) -> None:
        """Refuse the first violating sample. `unit` is the raw value that the limits call 1."""
        violations, peaks = self._find_violations(frames, unit)
        if not violations.any():
            return
        index = int(violations.argmax())
        sample, sample_name = frames[index], f"sample {first_index + index}"
        low, high = (np.broadcast_to(limit * unit, sample.shape) for limit in (self.low, self.high))
        if (outside := np.argwhere((sample < low) | (sample > high))).size:
            position = tuple(outside[0])
            name = repr(names[position[1]]) if names else f"value {position[1]}"
            raise HwgenError(
                f"{sample_name} has {sample[position]:g} at {name}, far outside the training data: "
                f"the model takes {low[position]:g} to {high[position]:g}; {_REMEDY}"
            )
        if peaks[index] < self.min_peak * unit:
            raise HwgenError(
                f"{sample_name} reaches only {peaks[index]:g}, far below the training data: the "
                f"model takes samples that reach at least {self.min_peak * unit:g}; {_REMEDY}"
            )
        raise HwgenError(
            f"{sample_name} has {count_outliers(sample[None], unit)[0]} pixels outside "
            f"[0, {unit:g}], and the model takes at most {self.max_outlier_count}; {_REMEDY}"
        )

    def _find_violations(self, frames: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray]:
        maxima = frames.max(axis=(1, 2)).astype(np.float64)
        if frames.dtype.kind == "u" and self.low.size == 1 and self.low[0] <= 0:
            peaks, violations = maxima, maxima > self.high[0] * unit
        else:
            minima = frames.min(axis=(1, 2)).astype(np.float64)
            peaks = np.maximum(maxima, -minima)
            if self.low.size == 1:
                violations = (minima < self.low * unit) | (maxima > self.high * unit)
            else:
                outside = (frames < self.low * unit) | (frames > self.high * unit)
                violations = outside.any(axis=(1, 2))
        violations |= (peaks > 0) & (peaks < self.min_peak * unit)
        if self.max_outlier_count is not None:
            violations |= count_outliers(frames, unit) > self.max_outlier_count
        return violations, peaks


def count_outliers(frames: np.ndarray, white: float) -> np.ndarray:
    """The number of outlying pixels in each sample."""
    outliers = (frames < -OUTLIER_MARGIN * white) | (frames > (1 + OUTLIER_MARGIN) * white)
    return np.count_nonzero(outliers.reshape(len(frames), -1), axis=1)

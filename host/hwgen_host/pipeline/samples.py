"""The shapes and dtypes that raw samples may have, and their conversion to pixel levels."""

import math

import numpy as np

from hwgen_common.errors import HwgenError

# Float arithmetic holds an image as 16-bit levels. A byte and its float then have the same level,
# and sums of levels are exact in any order.
MAX_LEVEL = 65_535
LEVELS_PER_BYTE = MAX_LEVEL // 255

_CHANNEL_COUNTS = (1, 3)


def is_sample_shape(shape: tuple[int, ...], frames: int, frame_shape: tuple[int, ...]) -> bool:
    """Whether `shape` can only mean `frames` tensors of `frame_shape`, flattened or not."""
    axes, frame_axes = (tuple(s for s in sizes if s != 1) for sizes in (shape, frame_shape))
    if frames > 1:
        return axes[:1] == (frames,) and is_sample_shape(axes[1:], 1, frame_shape)
    same_size = math.prod(shape) == math.prod(frame_shape)
    return same_size and (axes == frame_axes or len(axes) <= 1 or len(frame_axes) <= 1)


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether one sample's `shape` is [height, width, channel], where no model says."""
    return len(shape) == 3 and shape[2] in _CHANNEL_COUNTS and shape[0] not in _CHANNEL_COUNTS


def move_channels(samples: np.ndarray, frames: int, frame_shape: tuple[int, ...]) -> np.ndarray:
    """A view of `samples` with the channel axis where `frame_shape` has it."""
    shape = samples.shape[1:]
    if len(frame_shape) == 1:
        return np.moveaxis(samples, 3, 1) if frames == 1 and is_channels_last(shape) else samples
    if len(frame_shape) != 3 or len(shape) < 3 or is_sample_shape(shape, frames, frame_shape):
        return samples
    views = (np.moveaxis(samples, -1, -3), np.moveaxis(samples, -3, -1))
    return next((view for view in views if view.shape[-3:] == frame_shape), samples)


def get_value_range(rows: np.ndarray) -> tuple[float, float]:
    """The minimum and maximum of 0 and `rows`, which must be finite real numbers."""
    if rows.dtype.kind not in "biuf":
        raise HwgenError(f"samples must be real numbers, not {rows.dtype}")
    low, high = float(rows.min(initial=0)), float(rows.max(initial=0))
    if not (math.isfinite(low) and math.isfinite(high)):
        raise HwgenError("the samples hold NaN or infinity; remove or replace those values")
    return low, high


def get_white_level(dtype: np.dtype, white_level: float) -> float:
    """The value of a white pixel. Where floats run from 0 to 1, integers run from 0 to 255."""
    return 255 if white_level == 1 and dtype.kind in "iu" else white_level


def check_pixel_range(rows: np.ndarray, white_level: float) -> None:
    if rows.dtype == np.uint8 and white_level in (1, 255):
        return
    low, high = get_value_range(rows)
    white = get_white_level(rows.dtype, white_level)
    if low < 0 or high > white:
        raise HwgenError(
            f"{rows.dtype} pixels must lie in [0, {white:g}], and these reach "
            f"{low if low < 0 else high:g}; scale them as the training data was"
        )


def quantize_pixels(rows: np.ndarray, white_level: float, dtype: type[np.integer]) -> np.ndarray:
    """Pixels as C-contiguous uint8 or uint16 levels, saturated at black and white."""
    white, max_level = get_white_level(rows.dtype, white_level), np.iinfo(dtype).max
    if rows.dtype == np.uint8 and white == 255:
        if dtype is np.uint8:
            return np.ascontiguousarray(rows)
        return np.multiply(rows, LEVELS_PER_BYTE, dtype=dtype, order="C")
    scaled = np.multiply(rows, max_level / white, dtype=np.float32, order="C")
    return np.rint(scaled, out=scaled).clip(0, max_level, out=scaled).astype(dtype)

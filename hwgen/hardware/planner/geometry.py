"""Integer arithmetic on tensor shapes and stream beats."""

import math

import numpy as np

from hwgen.network.ranges import TensorType


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def ceil_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


def list_powers_of_two(limit: int) -> list[int]:
    """1, 2, 4, ..., up to the first power of two that is at least `limit`."""
    return [1 << exponent for exponent in range(ceil_power_of_two(limit).bit_length())]


def count_pixels(tensor_type: TensorType) -> int:
    return math.prod(tensor_type.shape[1:])


def count_beat_pixels(tensor_type: TensorType, width: int) -> int:
    """Pixels per beat. It exceeds 1 where `width` is a multiple of an image's padded channels."""
    if count_pixels(tensor_type) == 1:
        return 1
    return max(1, width // ceil_power_of_two(tensor_type.shape[0]))


def count_pixel_slots(tensor_type: TensorType, width: int) -> int:
    """Values per pixel in a stream of `width` values per beat: the channels, then zeros."""
    pixel_width = width // count_beat_pixels(tensor_type, width)
    return ceil_div(tensor_type.shape[0], pixel_width) * pixel_width


def count_beats(tensor_type: TensorType, width: int) -> int:
    """Beats per step of a stream of `width` values per beat."""
    return count_pixels(tensor_type) * count_pixel_slots(tensor_type, width) // width


def split_axis(values: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Split `axis` into (group, `size`), padding the last group with zeros."""
    padding = [(0, -length % size * (index == axis)) for index, length in enumerate(values.shape)]
    padded = np.pad(values, padding) if padding[axis][1] else values
    return padded.reshape(*values.shape[:axis], -1, size, *values.shape[axis + 1 :])

"""The Gini angle and the stripes of equal sensitivity: sections 5.3 and 5.4 of the paper."""

from functools import lru_cache

import numpy as np

from hwgen_host.pipeline.stage import load_kernels

ANGLE_COUNT = 180  # integer degrees


def compute_gini_coefficients(sensitivity: np.ndarray) -> np.ndarray:
    """The Gini coefficient of the map's profile at each angle."""
    bins, lengths, rank_weights = _get_profile_tables(sensitivity.shape)
    profiles = load_kernels().project_profiles(sensitivity.ravel(), bins, rank_weights.shape[1])
    profiles.sort(axis=1)
    return np.einsum("ab,ab->a", profiles, rank_weights) / (lengths * sensitivity.sum())


def find_minimum_gini_angle(sensitivity: np.ndarray, reference_angle: int) -> int:
    """The angle θ of minimum Gini coefficient, or θ + 180 if that is closer to `reference_angle`.

    Both cut the same stripes, in opposite orders. MNIST's batches give 0 or 178, so without
    `reference_angle` half of them would reverse the order of the steps.
    """
    # Mirrored angles tie on a symmetric map; rounding gives the tie to the smaller one.
    angle = int(compute_gini_coefficients(sensitivity).round(12).argmin())
    return angle + 180 if 90 <= (angle - reference_angle) % 360 < 270 else angle


def assign_stripes(sensitivity: np.ndarray, angle: int, stripe_count: int) -> np.ndarray:
    """Each pixel's stripe. One ends when the cumulative load passes a multiple of the mean."""
    order = _get_scan_order(sensitivity.shape, angle)
    loads = sensitivity.ravel()[order]
    cumulative_loads = loads.cumsum()
    stripes = np.empty(order.size, np.int32)
    stripes[order] = np.minimum(
        (cumulative_loads - loads) * (stripe_count / cumulative_loads[-1]), stripe_count - 1
    )
    return stripes.reshape(sensitivity.shape)


def dilate_masks(masks: np.ndarray, radius: int) -> np.ndarray:
    """[stripe, height, width] masks, each dilated by `radius` pixels in every direction."""
    dilated = masks.copy()
    for view in (dilated, dilated.swapaxes(1, 2)):
        for _ in range(radius):
            view[:, 1:] |= view[:, :-1]
            view[:, :-1] |= view[:, 1:]
    return dilated


def _project_positions(shape: tuple[int, ...], angle: int) -> np.ndarray:
    """s = x·sin θ + y·cos θ less its minimum, rounded to be independent of libm's last bit."""
    y, x = np.indices(shape).reshape(2, -1)
    positions = x * np.sin(np.radians(angle)) + y * np.cos(np.radians(angle))
    return (positions - positions.min()).round(9)


@lru_cache(maxsize=32)
def _get_scan_order(shape: tuple[int, ...], angle: int) -> np.ndarray:
    return _project_positions(shape, angle).argsort(kind="stable")


@lru_cache(maxsize=4)
def _get_profile_tables(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[pixel, angle] bins, each angle's bin count L, and the weight of each sorted bin.

    Σᵢⱼ|pᵢ − pⱼ| = 2·Σₖ(2k − L − 1)·p₍ₖ₎. Unused bins are 0, and sort first.
    """
    columns = [
        (_project_positions(shape, angle) + 0.5).astype(np.uint16) for angle in range(ANGLE_COUNT)
    ]
    bins = np.stack(columns, axis=1)
    lengths = bins.max(axis=0) + 1.0
    ranks = np.arange(1, lengths.max() + 1) - (lengths.max() - lengths[:, None])
    return bins, lengths, 2 * ranks - lengths[:, None] - 1

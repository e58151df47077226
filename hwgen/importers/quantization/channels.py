"""Giving a channel its own unit when its range is far from those of the other channels.

A converted network's dead channel may have a gain of a million. Under a shared unit it would leave
the other channels no bits at all.
"""

import numpy as np

_OUTLIER_RATIO = 64
_TARGET_RATIO = 2


def get_channel_maxima(values: np.ndarray) -> np.ndarray:
    """The maximum of each channel, in a shape that broadcasts to `values`."""
    return values.max(axis=tuple(range(1, values.ndim)), keepdims=True)


def choose_channel_factors(peaks: np.ndarray, is_active: np.ndarray) -> np.ndarray:
    """The power of two by which each channel's unit differs from the shared one."""
    active_peaks = peaks[is_active & (peaks > 0)]
    if not active_peaks.size:
        return np.ones(())
    ratios = np.where(peaks > 0, peaks / np.quantile(active_peaks, 0.5, method="lower"), 1)
    is_outlier = (ratios > _OUTLIER_RATIO) | (is_active & (ratios < 1 / _OUTLIER_RATIO))
    if not is_outlier.any():
        return np.ones(())
    return np.where(is_outlier, 2 ** np.ceil(np.log2(ratios / _TARGET_RATIO)), 1)

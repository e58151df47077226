"""The sensitivity map: equation 1 of the input fragmentation paper."""

import numpy as np

from hwgen_host.pipeline.stage import load_kernels

_RADIUS = 4
_TAPS = np.arange(-_RADIUS, _RADIUS + 1)
_PERCENTILES = np.array([0.01, 0.99])


def _create_gaussian(sigma: float) -> np.ndarray:
    gaussian = np.exp(-(_TAPS**2) / (2 * sigma**2))
    return gaussian / gaussian.sum()


def _create_second_derivative(sigma: float) -> np.ndarray:
    """A Gaussian's second derivative, shifted so that the truncated kernel sums to 0."""
    gaussian = _create_gaussian(sigma)
    return gaussian * (_TAPS**2 - gaussian @ _TAPS**2) / sigma**4


_LOG_KERNELS = [
    (w, _create_gaussian(s), _create_second_derivative(s))
    for s, w in ((1, 0.5), (2, 0.3), (4, 0.2))
]
_VARIANCE_WINDOW = _create_gaussian(1.5)
_SOBEL_SMOOTH = np.pad([1.0, 2.0, 1.0], _RADIUS - 1)
_SOBEL_DERIVATIVE = np.pad([-1.0, 0.0, 1.0], _RADIUS - 1)


def compute_complexity(image: np.ndarray) -> np.ndarray:
    """LoG + Sobel + Var of a [height, width] image, padded by repeating its edge pixels."""
    correlate = load_kernels().correlate
    padded = image
    for axis, size in enumerate(image.shape):
        padded = padded.take(np.arange(-_RADIUS, size + _RADIUS), axis, mode="clip")
    total = np.hypot(
        correlate(padded, _SOBEL_SMOOTH, _SOBEL_DERIVATIVE),
        correlate(padded, _SOBEL_DERIVATIVE, _SOBEL_SMOOTH),
    )
    for weight, gaussian, derivative in _LOG_KERNELS:
        total += weight * np.abs(
            correlate(padded, gaussian, derivative) + correlate(padded, derivative, gaussian)
        )
    mean, square = (correlate(p, _VARIANCE_WINDOW, _VARIANCE_WINDOW) for p in (padded, padded**2))
    return total + np.maximum(square - mean**2, 0)


def normalise_percentiles(values: np.ndarray, *, tolerance: float = 0.0) -> np.ndarray:
    """The 1st to the 99th percentile as 0 to 1; all ones if they are within `tolerance`."""
    sorted_values = np.sort(values, axis=None)
    low, high = np.interp(
        _PERCENTILES * (sorted_values.size - 1), np.arange(sorted_values.size), sorted_values
    )
    if high - low <= tolerance:
        return np.ones(values.shape)
    return np.minimum(np.maximum((values - low) / (high - low), 0), 1)

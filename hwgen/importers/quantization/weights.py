"""Rounding weights, or recovering the grid that quantisation-aware training left them on."""

from dataclasses import dataclass

import numpy as np

from hwgen.network.nodes import get_integer_range
from hwgen.network.ranges import TensorType

_MAX_GRID_CODE = 255
_GRID_TOLERANCE = 2e-4  # of one code
_PROBED_WEIGHTS = 256
_MAX_INACTIVE_RATIO = 8


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """`codes` is [output, input], and `units` holds the real value of the code 1 per output."""

    codes: np.ndarray
    units: np.ndarray
    bits: int


def quantize_weights(weights: np.ndarray, bits: int, *, is_width_fixed: bool) -> QuantizedWeights:
    """Weights on a grid stay on it, at its own width unless `is_width_fixed`.

    Otherwise each output's largest weight gets the largest code.
    """
    peaks = np.abs(weights).max(axis=1)
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
    max_code = get_integer_range(bits)[1]
    for grid_peaks, rows in ((peaks.max(keepdims=True), weights.reshape(1, -1)), (peaks, weights)):
        if (peak_codes := _find_grid(rows / grid_peaks[:, None])) is None:
            continue
        if is_width_fixed:  # a stuck weight is less harmful if the others use the whole range
            peak_codes *= np.maximum(max_code // peak_codes, 1)
        units = np.broadcast_to(grid_peaks / peak_codes, peaks.shape)
        codes = np.rint(weights / units[:, None]).astype(np.int16)
        grid_bits = max(TensorType((), min(codes.min(), -1), max(codes.max(), 1)).bits, 2)
        if not is_width_fixed or grid_bits <= bits:
            return QuantizedWeights(codes, units, bits if is_width_fixed else grid_bits)
    units = peaks / max_code
    return QuantizedWeights(np.rint(weights / units[:, None]).astype(np.int16), units, bits)


def limit_inactive_weights(weights: np.ndarray, is_active: np.ndarray) -> np.ndarray:
    """Clip the weights of inputs that are always zero, where they dwarf an output's others."""
    if is_active.all():
        return weights
    limits = _MAX_INACTIVE_RATIO * np.abs(weights * is_active).max(axis=1, keepdims=True)
    is_outlier = (np.abs(weights) > limits) & (limits > 0)
    return np.where(is_outlier, np.sign(weights) * limits / _MAX_INACTIVE_RATIO, weights)


def _find_grid(rows: np.ndarray) -> np.ndarray | None:
    """For rows with a peak of 1, the smallest factor of each that makes all of it integers."""
    factors = np.arange(1, _MAX_GRID_CODE + 1)
    # A few weights rule out nearly every factor for weights that are on no grid.
    probe = rows[np.count_nonzero(rows, axis=1).argmax()]
    if not _are_integers(np.outer(factors, probe[probe != 0][:_PROBED_WEIGHTS])).any():
        return None
    row_factors = np.zeros(len(rows), int)
    for index, row in enumerate(rows):
        candidates = factors[_are_integers(np.outer(factors, row[row != 0][:_PROBED_WEIGHTS]))]
        row_factors[index] = next((k for k in candidates if _are_integers(row * k)), 0)
        if not row_factors[index]:
            return None
    return row_factors


def _are_integers(values: np.ndarray) -> np.ndarray:
    return np.all(np.abs(values - np.rint(values)) < _GRID_TOLERANCE, axis=-1)

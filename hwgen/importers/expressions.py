"""Affine expressions over a network's nodes, and the shapes of their parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hwgen.network.ranges import TensorShape

# Parameters that differ by less than this are equal but for float32 rounding.
_RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class AffineExpression:
    """Σ gain·node + offset. It defers biases, batch norms and divisors until a node needs them.

    Each gain and the offset is a [step, element] array in C order. Its step axis has length 1
    unless the value differs between steps.
    """

    terms: Mapping[str, np.ndarray]
    offset: np.ndarray

    @staticmethod
    def from_node(name: str, size: int) -> "AffineExpression":
        return AffineExpression({name: np.ones((1, size))}, np.zeros((1, size)))

    @property
    def size(self) -> int:
        return self.offset.shape[1]

    def apply_affine(self, gain: ArrayLike = 1, offset: ArrayLike = 0) -> "AffineExpression":
        terms = {name: merge_steps(term * gain) for name, term in self.terms.items()}
        return AffineExpression(terms, merge_steps(self.offset * gain + offset))

    def replace_offset(self, offset: ArrayLike) -> "AffineExpression":
        return AffineExpression(self.terms, merge_steps(np.add(np.zeros((1, self.size)), offset)))

    def clear_first_steps(self, step_count: int, steps: int) -> "AffineExpression":
        """The expression with an offset of 0 on the first `step_count` of `steps` steps."""
        if not step_count or not self.offset.any():
            return self
        return self.replace_offset(self.offset * (np.arange(steps) >= step_count)[:, None])


def merge_steps(values: np.ndarray) -> np.ndarray:
    """A [step, ...] array with a single step, if all of its steps are equal."""
    if len(values) == 1:
        return values
    # Offsets that cancel leave rounding errors, which are small only beside the other values.
    tolerance = _RELATIVE_TOLERANCE * min(np.abs(values).max(), 1) + 1e-12
    is_constant = np.allclose(values, values[-1], _RELATIVE_TOLERANCE, tolerance)
    return values[-1:] if is_constant else values


def compact_steps(values: np.ndarray, shape: TensorShape) -> np.ndarray:
    """A [step, element] array in the smallest parameter shape: shared, per channel or `shape`."""
    values = values.reshape(len(values), *shape)
    for axis_count in (0, 1):
        first = values[(slice(None),) * (1 + axis_count) + (slice(1),) * (len(shape) - axis_count)]
        tolerance = _RELATIVE_TOLERANCE if values.dtype.kind == "f" else 0
        if np.allclose(values, first, tolerance, 0):
            return first if axis_count else first.reshape(-1)
    return values


def compact_parameter(values: ArrayLike, shape: TensorShape) -> np.ndarray:
    """One value per element of `shape`, in the smallest parameter shape."""
    return np.asarray(compact_steps(np.reshape(values, (1, -1)), shape)[0])


def broadcast_parameter(values: ArrayLike, shape: TensorShape) -> np.ndarray:
    """The inverse of `compact_parameter`: one float64 value per element, flat."""
    return np.broadcast_to(np.asarray(values, np.float64), shape).reshape(-1)


def is_per_channel(values: np.ndarray, shape: TensorShape) -> bool:
    """Whether a [step, element] array is constant within each channel."""
    return math.prod(compact_steps(values, shape).shape[2:]) == 1


def normalize_shape(shape: TensorShape) -> TensorShape:
    """A framework's shape as (size,) or (channels, height, width). A sequence is one row."""
    while len(shape) > 3 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) == 2:
        return (shape[0], 1, shape[1])
    return tuple(shape) if len(shape) == 3 else (math.prod(shape),)

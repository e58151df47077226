"""The shape and value range of a tensor. Widths follow from the ranges, so sums are exact."""

import math
import operator
from dataclasses import dataclass

import numpy as np

# The reference computes in int64.
MAX_VALUE_BITS = 62
FLOAT_BITS = 32

Pair = tuple[int, int]
TensorShape = tuple[int, ...]


def get_integer_range(bits: int, *, signed: bool = True) -> Pair:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


def sign_extend(values: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` bits of `values`, read as two's complement."""
    sign = 1 << bits - 1
    return ((values & 2 * sign - 1) ^ sign) - sign


@dataclass(frozen=True)
class TensorType:
    """One step of a signal. The range always includes 0, which padding and delays produce.

    With `is_float` the values are float32, and `low` and `high` do not bound them.
    """

    shape: TensorShape
    low: int
    high: int
    is_float: bool = False

    def __post_init__(self) -> None:
        # NumPy's integers would overflow in the derivation of widths.
        object.__setattr__(self, "shape", tuple(map(operator.index, self.shape)))
        object.__setattr__(self, "low", operator.index(self.low))
        object.__setattr__(self, "high", operator.index(self.high))

    @staticmethod
    def create_float(shape: TensorShape) -> "TensorType":
        return TensorType(shape, *get_integer_range(FLOAT_BITS), is_float=True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def signed(self) -> bool:
        return self.low < 0

    @property
    def bits(self) -> int:
        if self.signed:
            return max((~self.low).bit_length(), self.high.bit_length()) + 1
        return max(1, self.high.bit_length())

    @property
    def is_spikes(self) -> bool:
        return self.low == 0 and self.high <= 1

"""Stateless nodes that act on each element alone."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.nodes.base import (
    BinaryNode,
    Node,
    Parameter,
    StepContext,
    declare_field,
    get_compute_dtype,
)
from hwgen.network.ranges import (
    FLOAT_BITS,
    MAX_VALUE_BITS,
    Pair,
    TensorShape,
    TensorType,
    get_integer_range,
)

MAX_SCALE_SHIFT = 31


@dataclass(frozen=True, eq=False, kw_only=True)
class AffineNode(Node):
    """The fields and the arithmetic that `Scale` and `StepScale` have in common."""

    gain: Parameter = declare_field("gain", 1, array=True)
    offset: Parameter = declare_field("offset", 0, array=True)
    shift: int = declare_field("shift", 0)
    gain_bits: int = declare_field("gain_bits", 16)
    offset_bits: int = declare_field("offset_bits", 32)

    def __post_init__(self) -> None:
        self._check_width("gain_bits", 2, 25)
        self._check_range("offset_bits", 2, 56)
        self._check_shift("shift", MAX_SCALE_SHIFT)
        self._freeze_parameters()

    @property
    def is_float(self) -> bool:
        return self.gain_bits == FLOAT_BITS

    def get_stored_bits(self) -> dict[str, int]:
        return {"gain": self.gain_bits, "offset": self.offset_bits}

    def infer_range(self, *inputs: TensorType, reloadable: bool) -> Pair:
        gains, offsets = (
            get_integer_range(bits)
            if reloadable
            else (int(getattr(self, field).min()), int(getattr(self, field).max()))
            for field, bits in self.get_stored_bits().items()
        )
        products = [value * gain for value in (inputs[0].low, inputs[0].high) for gain in gains]
        low, high = min(min(products) + offsets[0], 0), max(max(products) + offsets[1], 0)
        # A reloadable shift may be 0, and a sum that overflows the reference must be refused.
        if reloadable or TensorType((), low, high).bits > MAX_VALUE_BITS:
            return low, high
        return low >> self.shift, high >> self.shift

    def _apply_affine(self, values: np.ndarray, gain: np.ndarray, offset: np.ndarray) -> np.ndarray:
        total = values.astype(gain.dtype, copy=False) * gain + offset
        return total if self.is_float else total >> self.shift


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(AffineNode):
    """(x·gain + offset) >> shift, which rounds down. Bias and batch norm fold in here."""

    tag = "scale"

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        return self._apply_affine(inputs[0], self.gain, self.offset)


@dataclass(frozen=True, eq=False, kw_only=True)
class StepScale(AffineNode):
    """A `Scale` for each step: `gain` and `offset` have one shape, with a leading step axis."""

    tag = "step_scale"
    is_time_dependent = True

    def __post_init__(self) -> None:
        gain, offset = np.asarray(self.gain), np.asarray(self.offset)
        # Transposed, the step axis is last, where broadcasting aligns the two arrays.
        with suppress(ValueError):
            gain, offset = (values.T for values in np.broadcast_arrays(gain.T, offset.T))
        object.__setattr__(self, "gain", gain)
        object.__setattr__(self, "offset", offset)
        super().__post_init__()
        if not self.gain.ndim or self.gain.shape != self.offset.shape:
            raise HwgenError(
                f"{self.name}: gain and offset need one shape with a leading step axis, "
                f"not {self.gain.shape} and {self.offset.shape}"
            )

    @property
    def steps(self) -> int:
        return len(self.gain)

    def list_parameter_shapes(self, shape: TensorShape) -> list[TensorShape]:
        return [(self.steps, *per_step) for per_step in super().list_parameter_shapes(shape)]

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        step = context.step % self.steps
        return self._apply_affine(inputs[0], self.gain[step], self.offset[step])


@dataclass(frozen=True, eq=False, kw_only=True)
class Guard(Node):
    """x where low ≤ x ≤ high, and 0 elsewhere. Float bounds make it float32, as for a ReLU."""

    tag = "guard"

    low: Parameter = declare_field("low", array=True)
    high: Parameter = declare_field("high", array=True)

    def __post_init__(self) -> None:
        self._freeze_parameters()

    @property
    def is_float(self) -> bool:
        return np.result_type(np.asarray(self.low), np.asarray(self.high)).kind == "f"

    def get_stored_bits(self) -> dict[str, int]:
        return dict.fromkeys(("low", "high"), 32)

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        (values,) = inputs
        return np.where((self.low <= values) & (values <= self.high), values, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(BinaryNode):
    """The exact sum of two tensors of one shape."""

    tag = "add"

    def infer_range(self, *inputs: TensorType, reloadable: bool) -> Pair:
        return sum(operand.low for operand in inputs), sum(operand.high for operand in inputs)

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        return np.add(inputs[0], inputs[1], dtype=get_compute_dtype(context.types[self.name]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Multiply(BinaryNode):
    """The exact product of two tensors of one shape. On spikes it is their AND."""

    tag = "multiply"

    def infer_range(self, *inputs: TensorType, reloadable: bool) -> Pair:
        left, right = inputs
        products = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
        return min(products), max(products)

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        return np.multiply(inputs[0], inputs[1], dtype=get_compute_dtype(context.types[self.name]))

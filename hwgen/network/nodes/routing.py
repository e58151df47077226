"""Nodes that move values between channels, pixels or steps, and change none."""

from dataclasses import dataclass

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.nodes.base import BinaryNode, Node, StepContext, declare_field
from hwgen.network.ranges import TensorShape

MAX_DELAY_STEPS = 1024
MAX_REMAP_LENGTH = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(BinaryNode):
    """The channels of `source`, and then those of `other`."""

    tag = "concat"

    def infer_shape(self, *shapes: TensorShape) -> TensorShape:
        first, second = shapes
        if first[1:] != second[1:]:
            raise HwgenError(f"{self.name}: cannot concatenate shapes {first} and {second}")
        return (first[0] + second[0], *first[1:])

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Remap(Node):
    """Output pixel (y, x) is input pixel (rows[y], columns[x]), or 0 where either index is −1.

    This expresses every padding mode, nearest-neighbour upsampling and cropping.
    """

    tag = "remap"

    rows: tuple[int, ...] = declare_field("rows")
    columns: tuple[int, ...] = declare_field("columns")

    def __post_init__(self) -> None:
        for field in ("rows", "columns"):
            if not 1 <= (length := len(getattr(self, field))) <= MAX_REMAP_LENGTH:
                raise HwgenError(
                    f"{self.name}: {field} needs 1 to {MAX_REMAP_LENGTH} indices, not {length}"
                )
            self._check_range(field, -1, MAX_REMAP_LENGTH - 1)

    def infer_shape(self, *shapes: TensorShape) -> TensorShape:
        (shape,) = shapes
        if len(shape) != 3 or max(self.rows) >= shape[1] or max(self.columns) >= shape[2]:
            raise HwgenError(
                f"{self.name}: row {max(self.rows)} and column {max(self.columns)} are not both "
                f"inside an input of shape {shape}"
            )
        return shape[0], len(self.rows), len(self.columns)

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        # Index −1 selects the appended row or column of zeros.
        padded = np.pad(inputs[0], ((0, 0), (0, 0), (0, 1), (0, 1)))
        return padded.take(self.rows, axis=2).take(self.columns, axis=3)


@dataclass(frozen=True, eq=False, kw_only=True)
class Delay(Node):
    """The output of `source`, which has this `shape`, from `steps` steps earlier; zeros until then.

    It alone may name a source that comes later in the network, which closes a recurrent loop. In an
    integer network such a source is a `Neuron`, whose saturation bounds the loop's widths.
    """

    tag = "delay"
    is_time_dependent = True

    shape: TensorShape = declare_field("shape")
    steps: int = declare_field("steps", 1)

    def __post_init__(self) -> None:
        self._check_range("steps", 1, MAX_DELAY_STEPS)

    def infer_shape(self, *shapes: TensorShape) -> TensorShape:
        if shapes[0] != tuple(self.shape):
            raise HwgenError(
                f"{self.name}: shape={self.shape} must be the shape of {self.source}, {shapes[0]}"
            )
        return shapes[0]

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        """The reference keeps the source's history, and passes the delayed values."""
        return inputs[0]

"""What every node declares, and the checks on its fields."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.ranges import Pair, TensorShape, TensorType, get_integer_range

INPUT = "input"

# A number, a nested list or an array when a node is constructed, and an array from then on.
Parameter = Any

# Each node class by the tag that model files store. A class adds itself when it is defined.
NODE_CLASSES: dict[str, type["Node"]] = {}


def declare_field(key: str, default: object = dataclasses.MISSING, *, array: bool = False) -> Any:
    """A field that model files store under `key`: as a tensor with `array`, and else as JSON."""
    return dataclasses.field(default=default, metadata={"key": key, "array": array})


@dataclass(frozen=True)
class StepContext:
    """What a reference rule may use besides its inputs.

    `potentials` holds each neuron's stored potential by name, from one step to the next.
    `on_membrane` receives a neuron's name and charged potential, and returns the one to use.
    """

    step: int
    types: Mapping[str, TensorType]
    potentials: dict[str, np.ndarray]
    on_membrane: Callable[[str, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """`source` is another node's name, or INPUT."""

    tag: ClassVar[str]
    # Whether the output can differ between steps while the inputs do not.
    is_time_dependent: ClassVar[bool] = False

    name: str = declare_field("name")
    source: str = declare_field("source")

    def __init_subclass__(cls) -> None:
        if "tag" in vars(cls):
            NODE_CLASSES[cls.tag] = cls

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def is_float(self) -> bool | None:
        """None for a node that stores nothing, and so serves both arithmetics."""
        return None

    def replace_fields(self, fields: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **fields)

    def get_stored_bits(self) -> dict[str, int]:
        """The width of each array that hardware stores, by field."""
        return {}

    def is_signed(self, field: str) -> bool:
        """Whether a stored field is two's complement."""
        return True

    def list_parameter_shapes(self, shape: TensorShape) -> list[TensorShape]:
        """The shapes that a parameter may have: shared, per channel, and per element of `shape`."""
        return [(), shape[:1] + (1,) * (len(shape) - 1), shape]

    def infer_type(self, *inputs: TensorType, reloadable: bool = False) -> TensorType:
        """The output's type. With `reloadable`, for any values that fit the stored widths."""
        if self.is_float not in (None, inputs[0].is_float):
            arithmetic = "float32" if inputs[0].is_float else "integer"
            raise HwgenError(f"{self.name}: the node's widths do not match its {arithmetic} input")
        shape = self.infer_shape(*(operand.shape for operand in inputs))
        if inputs[0].is_float:
            return TensorType.create_float(shape)
        return TensorType(shape, *self.infer_range(*inputs, reloadable=reloadable))

    def infer_shape(self, *shapes: TensorShape) -> TensorShape:
        """The output's shape. The default is for a node that acts on each element alone."""
        if len(set(shapes)) > 1:
            raise HwgenError(f"{self.name}: the input shapes {shapes[0]} and {shapes[1]} differ")
        for field in self.get_stored_bits():
            if (shape := getattr(self, field).shape) not in self.list_parameter_shapes(shapes[0]):
                raise HwgenError(
                    f"{self.name}: {field} has shape {shape}, and the layer has {shapes[0]}"
                )
        return shapes[0]

    def infer_range(self, *inputs: TensorType, reloadable: bool) -> Pair:
        """The bounds of an integer output. The default is for a node that only selects values."""
        return min(operand.low for operand in inputs), max(operand.high for operand in inputs)

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        """The reference rule, on one step of [sample, *shape] values."""
        raise NotImplementedError(f"{type(self).__name__} declares no reference rule")

    def _check_range(self, field: str, low: int, high: int) -> None:
        """Check an integer or a tuple of them, and store it as Python integers."""
        value = np.asarray(getattr(self, field))
        if value.dtype.kind not in "iu" or not low <= value.min() <= value.max() <= high:
            raise HwgenError(f"{self.name}: {field} must be {low} to {high}, not {value.tolist()}")
        object.__setattr__(self, field, tuple(value.tolist()) if value.ndim else value.item())

    def _check_width(self, field: str, low: int, high: int) -> None:
        if not self.is_float:
            self._check_range(field, low, high)

    def _check_shift(self, field: str, high: int) -> None:
        self._check_range(field, 0, 0 if self.is_float else high)

    def _check_choice(self, field: str, choices: object) -> None:
        if (value := getattr(self, field)) not in get_args(choices):
            raise HwgenError(
                f"{self.name}: {field} must be one of {get_args(choices)}, not {value!r}"
            )

    def _freeze_parameters(self) -> None:
        for field, bits in self.get_stored_bits().items():
            self._freeze_array(field, get_integer_range(bits, signed=self.is_signed(field)))

    def _freeze_array(self, field: str, bounds: Pair, dtype: type = np.int64) -> None:
        """Make `field` a read-only array, and refuse values that the hardware cannot store."""
        values = np.asarray(getattr(self, field))
        if values.dtype.kind not in ("iubf" if self.is_float else "iub") or values.size == 0:
            expected = "numbers" if self.is_float else "integers"
            raise HwgenError(f"{self.name}: {field} must hold {expected}, not {values.dtype}")
        if not self.is_float and (values.min() < bounds[0] or values.max() > bounds[1]):
            raise HwgenError(
                f"{self.name}: {field} runs from {values.min()} to {values.max()}, "
                f"and the hardware holds {bounds[0]} to {bounds[1]}"
            )
        frozen: np.ndarray = values.astype(np.float32 if self.is_float else dtype)
        frozen.flags.writeable = False
        object.__setattr__(self, field, frozen)


@dataclass(frozen=True, eq=False, kw_only=True)
class BinaryNode(Node):
    other: str = declare_field("other")

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source, self.other)


def get_compute_dtype(tensor_type: TensorType) -> type:
    return np.float32 if tensor_type.is_float else np.int64

"""The records of a trace: what a module computed for one sample, one step at a time."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.ranges import TensorShape

_LINEAR_OPERATORS = ("add", "linear", "conv", "avg_pool", "adaptive_avg_pool", "reduce_sum")


class LayoutError(HwgenError):
    """The module failed, or did not treat the axes of its input as they were meant."""

    # How far the module ran, which shows the layout that came closest to being right.
    operation_count = 0


@dataclass(frozen=True, eq=False)
class TracedOperation:
    """`operator` is a name such as "add" or "conv", and `label` names the running module.

    `site` identifies the code that made the call. `options` holds the arguments that do not depend
    on the input. `step` is known only for an input frame. `order` increases
    as the module runs.
    """

    operator: str
    shape: TensorShape
    operands: tuple["Operand", ...] = ()
    label: str = ""
    site: Hashable = None
    options: Mapping[str, Any] = field(default_factory=dict)
    step: int | None = None
    order: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_linear(self) -> bool:
        if self.operator == "mul":
            return not all(operand.parts for operand in self.operands)
        return self.operator in _LINEAR_OPERATORS


@dataclass(frozen=True, eq=False)
class OperandPart:
    """Element i is element `indices[i]` of `operation`, unless that is -1. None selects all."""

    operation: TracedOperation
    indices: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Operand:
    """Disjoint `parts`, plus `constants`: one value, or one per element."""

    shape: TensorShape
    parts: tuple[OperandPart, ...] = ()
    constants: np.ndarray = field(default_factory=lambda: np.zeros(1))

    @staticmethod
    def from_operation(operation: TracedOperation) -> "Operand":
        return Operand(operation.shape, (OperandPart(operation),))

    def get_whole_operation(self) -> TracedOperation | None:
        """The operation whose unchanged result this is, if there is one."""
        is_whole = len(self.parts) == 1 and self.parts[0].indices is None
        return self.parts[0].operation if is_whole else None


def describe_module(label: str) -> str:
    """A submodule's name for an error message."""
    return f"submodule {label!r}" if label else "the module"

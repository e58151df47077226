"""Tracking which operation, element and sample each value of a tensor comes from.

A traced tensor has an int64 tensor of tags in the same shape. A tag is `address * batch_size +
sample`, where each operation owns a range of addresses, and tag 0 marks a constant. Applying a
view, slice, stack or padding to the tags therefore gives the tags of its result.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.pytorch.operations import (
    LayoutError,
    Operand,
    OperandPart,
    TracedOperation,
    describe_module,
)
from hwgen.network.ranges import TensorShape

_MAX_OPERAND_PARTS = 256


@dataclass(frozen=True, eq=False)
class TaggedArray:
    """The values of a tensor, and their tags. `tags` is None if all are constants."""

    values: np.ndarray
    tags: np.ndarray | None = None

    def broadcast(self, shape: TensorShape) -> "TaggedArray":
        tags = None if self.tags is None else np.broadcast_to(self.tags, shape)
        return TaggedArray(np.broadcast_to(self.values, shape), tags)

    def select(self, index: tuple[int, ...]) -> "TaggedArray":
        return TaggedArray(self.values[index], None if self.tags is None else self.tags[index])


class OperationTable:
    """Splits calls into rows, each one step of one sample, and records those of sample 0."""

    def __init__(self, batch_size: int, steps: int | None) -> None:
        self.batch_size, self._steps = batch_size, steps
        self.operations: list[TracedOperation] = []
        self.by_site: dict[Hashable, list[TracedOperation]] = defaultdict(list)
        self._addresses: list[int] = []
        self._next_address = 1

    def append(self, operation: TracedOperation) -> np.ndarray:
        """Record `operation`, and return its [sample, *shape] tags."""
        operation = replace(operation, order=len(self.operations))
        self.operations.append(operation)
        self.by_site[operation.site].append(operation)
        self._addresses.append(self._next_address)
        addresses = np.arange(self._next_address, self._next_address + operation.size)
        self._next_address += operation.size
        tags = addresses * self.batch_size + np.arange(self.batch_size)[:, None]
        return tags.reshape(self.batch_size, *operation.shape)

    def append_rows(
        self, template: TracedOperation, arrays: Sequence[TaggedArray], row_ndim: int
    ) -> np.ndarray:
        """Record `template` for each row of `arrays`, and return the tags of the result.

        A row is the last `row_ndim` axes of an array.
        """
        samples = self.find_row_samples(template.label, arrays, row_ndim)
        rows = [np.argwhere(samples == sample) for sample in range(self.batch_size)]
        tags = np.zeros((*samples.shape, *template.shape), np.int64)
        for indices in zip(*rows, strict=True):
            first_index = tuple(indices[0])
            operands = [self.create_operand(template.label, a.select(first_index)) for a in arrays]
            row_tags = self.append(replace(template, operands=tuple(operands)))
            for sample, index in enumerate(indices):
                tags[tuple(index)] = row_tags[sample]
        return tags

    def find_row_samples(
        self, label: str, arrays: Sequence[TaggedArray], row_ndim: int
    ) -> np.ndarray:
        """The sample of each row, or -1 for a row of constants."""
        bounds = [self._find_sample_range(a.tags, row_ndim) for a in arrays if a.tags is not None]
        lowest, highest = np.min([b[0] for b in bounds], 0), np.max([b[1] for b in bounds], 0)
        counts = np.bincount(np.ravel(highest) + 1, minlength=self.batch_size + 1)[1:]
        if (lowest < highest).any() or counts.min() != counts.max():
            raise LayoutError(f"{describe_module(label)} combines different samples of a batch")
        return np.asarray(highest)

    def infer_row_ndim(self, arrays: Sequence[TaggedArray]) -> int:
        """The number of last axes that hold features, and neither samples nor steps."""
        all_tags = [array.tags for array in arrays if array.tags is not None]
        ndim, leading_ndim = all_tags[0].ndim, 1
        for tags in all_tags:
            while leading_ndim < ndim:
                lowest, highest = self._find_sample_range(tags, ndim - leading_ndim)
                if (lowest >= highest).all():
                    break
                leading_ndim += 1
        has_samples_first = leading_ndim == 1 and len(all_tags[0]) == self.batch_size
        if has_samples_first and ndim > 2 and self.is_step_axis(all_tags[0], 1):
            leading_ndim = 2
        return ndim - leading_ndim

    def is_step_axis(self, tags: np.ndarray, axis: int) -> bool:
        """Whether `axis` runs over repeated calls of one operation, or repeats one result."""
        if tags.shape[axis] == 1 or self._steps not in (None, tags.shape[axis]):
            return False
        first, last = tags.take(0, axis), tags.take(-1, axis)
        if not last.any():
            return False
        if not first.any() or np.array_equal(first, last):
            return True
        earliest, latest = (self.get_operation(int(part.max())) for part in (first, last))
        is_repeated = earliest.site == latest.site or self._steps is not None
        return earliest is not latest and earliest.operator == latest.operator and is_repeated

    def create_operand(self, label: str, row: TaggedArray) -> Operand:
        shape, values = row.values.shape, row.values
        if row.tags is None or not row.tags.any():
            is_uniform = not any(values.strides) or values.min() == values.max()
            constants = np.array(values.flat[0] if is_uniform else values, np.float64)
            return Operand(shape, (), constants.reshape(-1))
        addresses = row.tags.reshape(-1) // self.batch_size
        if addresses[0]:
            first = self.get_operation(int(row.tags.flat[0]))
            start = self._addresses[first.order]
            if np.array_equal(addresses, np.arange(start, start + first.size)):
                return Operand(shape, (OperandPart(first),))
        orders = np.searchsorted(self._addresses, addresses, "right") - 1
        distinct_orders, first_positions = np.unique(orders, return_index=True)
        if len(distinct_orders) > _MAX_OPERAND_PARTS:
            raise HwgenError(
                f"{describe_module(label)} joins more than {_MAX_OPERAND_PARTS} tensors or steps"
            )
        parts = []
        for order in distinct_orders[first_positions.argsort()]:
            if order >= 0:
                indices = np.where(orders == order, addresses - self._addresses[order], -1)
                parts.append(OperandPart(self.operations[order], indices.astype(np.int32)))
        constants = np.where(addresses, 0, values.reshape(-1)).astype(np.float64)
        return Operand(shape, tuple(parts), constants if constants.any() else np.zeros(1))

    def get_operation(self, tag: int) -> TracedOperation:
        return self.operations[bisect.bisect_right(self._addresses, tag // self.batch_size) - 1]

    def _find_sample_range(self, tags: np.ndarray, row_ndim: int) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest sample in each row. Constants take no part."""
        leading_shape = tags.shape[: tags.ndim - row_ndim]
        rows = tags.reshape(*leading_shape, math.prod(tags.shape[len(leading_shape) :]))
        samples, is_traced = rows % self.batch_size, rows > 0
        return (
            samples.min(axis=-1, where=is_traced, initial=self.batch_size),
            samples.max(axis=-1, where=is_traced, initial=-1),
        )

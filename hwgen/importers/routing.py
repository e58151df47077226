"""Slicing, padding, upsampling and concatenation, from the index that each element comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.builder import GraphBuilder
from hwgen.importers.expressions import AffineExpression, merge_steps, normalize_shape
from hwgen.importers.layers import add_convolution, add_dense, add_remap
from hwgen.network.nodes import Concat
from hwgen.network.ranges import TensorShape

_MAX_SELECTION_WEIGHTS = 1 << 24


@dataclass(frozen=True, eq=False)
class Selection:
    """Element i of the result is element `indices[i]` of `source`, or 0 where that is -1.

    With `indices=None` the result is all of `source`.
    """

    source: AffineExpression
    indices: np.ndarray | None = None


def gather_selections(
    builder: GraphBuilder, label: str, selections: Sequence[Selection], shape: TensorShape
) -> AffineExpression:
    """The sum of disjoint `selections`, which are ordered by their first element."""
    if selections[0].indices is None:
        return selections[0].source
    result = _gather_channels(builder, label, selections, normalize_shape(shape))
    if result is None:
        identity = create_selection_matrix(label, math.prod(shape), math.prod(shape))
        np.fill_diagonal(identity, 1)
        result = add_dense_on_selections(builder, f"{label}.select", selections, identity)
    return result


def add_dense_on_selections(
    builder: GraphBuilder, label: str, selections: Sequence[Selection], weights: np.ndarray
) -> AffineExpression:
    """A dense layer whose weights absorb the routing, with one `Synapse` per source."""
    products = []
    for selection in selections:
        block = weights
        if selection.indices is not None:
            is_selected = selection.indices >= 0
            block = np.zeros((len(weights), selection.source.size))
            np.add.at(block.T, selection.indices[is_selected], weights.T[is_selected])
        products.append(add_dense(builder, label, selection.source, block))
    return reduce(partial(builder.add, label), products)


def match_shape(
    builder: GraphBuilder, label: str, source: AffineExpression, shape: TensorShape
) -> AffineExpression:
    """`source` as a node of `shape`. Flattening an image takes a dense layer of ones and zeros."""
    if len(shape) == 1 and len(builder.get_shape(source)) == 3 and builder.nodes:
        identity = create_selection_matrix(label, source.size, source.size)
        np.fill_diagonal(identity, 1)
        return add_dense(builder, f"{label}.flatten", source, identity)
    builder.require_shape(label, source, shape)
    return source


def create_selection_matrix(label: str, output_count: int, input_count: int) -> np.ndarray:
    if output_count * input_count > _MAX_SELECTION_WEIGHTS:
        raise HwgenError(
            f"{label} reorders {input_count:,} values in a way that needs a dense layer of more "
            f"than {_MAX_SELECTION_WEIGHTS:,} weights"
        )
    return np.zeros((output_count, input_count))


def concatenate_channels(
    builder: GraphBuilder, label: str, first: AffineExpression, second: AffineExpression
) -> AffineExpression:
    first, second = builder.merge_terms(label, first), builder.merge_terms(label, second)
    ((source, first_gain),), ((other, second_gain),) = first.terms.items(), second.terms.items()
    name = builder.reserve_name(f"{label}.concat", "x")
    result = builder.append_node(Concat(name=name, source=source, other=other))

    def join(*arrays: np.ndarray) -> np.ndarray:
        step_count = max(map(len, arrays))
        parts = [np.broadcast_to(array, (step_count, array.shape[1])) for array in arrays]
        return merge_steps(np.concatenate(parts, axis=1))

    return result.apply_affine(join(first_gain, second_gain), join(first.offset, second.offset))


def _gather_channels(
    builder: GraphBuilder, label: str, selections: Sequence[Selection], shape: TensorShape
) -> AffineExpression | None:
    """The selections as a concatenation, if each fills a range of channels of its own."""
    tables = [np.reshape(selection.indices, shape) for selection in selections]  # type: ignore[arg-type]
    is_filled = [(table.reshape(shape[0], -1) >= 0).any(axis=1) for table in tables]
    starts = [0, *(int(channels.argmax()) for channels in is_filled[1:]), shape[0]]
    parts = []
    for index, selection in enumerate(selections):
        table = tables[index][starts[index] : starts[index + 1]]
        if np.count_nonzero(table >= 0) != np.count_nonzero(tables[index] >= 0):
            return None
        part = _select_from_source(builder, label, selection.source, table)
        if part is None:
            return None
        parts.append(part)
    return reduce(partial(concatenate_channels, builder, label), parts)


def _select_from_source(
    builder: GraphBuilder, label: str, source: AffineExpression, table: np.ndarray
) -> AffineExpression | None:
    """The elements `table` of `source`, if they are a product of channels, rows and columns."""
    shape = builder.get_shape(source)
    if len(shape) != table.ndim:
        return None
    if table.ndim == 1:
        return source if np.array_equal(table, np.arange(source.size)) else None
    coordinates = np.where(table >= 0, np.unravel_index(table.clip(min=0), shape), -1)
    channels, rows, columns = (
        coordinates[axis].max(axis=tuple({0, 1, 2} - {axis})) for axis in range(3)
    )
    padded = np.pad(np.arange(source.size).reshape(shape), (0, 1), constant_values=-1)
    if not np.array_equal(padded[np.ix_(channels, rows, columns)], table):
        return None
    source = add_remap(builder, label, source, rows.tolist(), columns.tolist())
    copy_count, remainder = divmod(len(channels), shape[0])
    if not remainder and np.array_equal(channels, np.tile(np.arange(shape[0]), copy_count)):
        return reduce(partial(concatenate_channels, builder, label), [source] * copy_count)
    weights = np.equal.outer(channels, np.arange(shape[0]))[:, :, None, None].astype(float)
    return add_convolution(builder, f"{label}.select", source, weights)

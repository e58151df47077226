"""The frameworks' dense, convolution and pooling layers, on affine expressions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from hwgen.errors import HwgenError
from hwgen.importers.builder import GraphBuilder, check_finite
from hwgen.importers.expressions import AffineExpression, is_per_channel, merge_steps
from hwgen.network.graph import MAX_SYNAPSES
from hwgen.network.nodes import FLOAT_BITS, Pair, Pool, Remap, StepContext, Synapse
from hwgen.network.ranges import TensorShape, TensorType

Reduction = Literal["max", "sum", "average"]


def add_dense(
    builder: GraphBuilder,
    label: str,
    source: AffineExpression,
    weights: np.ndarray,
    bias: ArrayLike = 0,
) -> AffineExpression:
    if weights.ndim != 2 or weights.shape[1] != source.size:
        raise HwgenError(
            f"{label} has weights of shape {weights.shape}, and gets {source.size} inputs"
        )
    source = builder.merge_terms(label, source)
    if len(next(iter(source.terms.values()))) > 1:
        source = builder.materialize_terms(label, source)
    ((source_name, gain),) = source.terms.items()
    check_finite(label, weights, gain)
    name = builder.reserve_name(label, "dense")
    result = builder.append_node(
        Synapse(name=name, source=source_name, weights=weights * gain, weight_bits=FLOAT_BITS)
    )
    offset = source.offset @ weights.T if source.offset.any() else 0
    return result.apply_affine(1, offset + builder.expand_parameter(label, result, bias))


def add_convolution(
    builder: GraphBuilder,
    label: str,
    source: AffineExpression,
    weights: np.ndarray,
    bias: ArrayLike = 0,
    *,
    stride: ArrayLike = 1,
    padding: ArrayLike | str = 0,
    dilation: ArrayLike = 1,
    groups: int = 1,
) -> AffineExpression:
    """Takes the arguments of torch's conv1d or conv2d."""
    if weights.ndim not in (3, 4):
        raise HwgenError(f"{label} has weights of shape {weights.shape}, which is not a kernel")
    axis_count = weights.ndim - 2
    weights = weights[:, :, None] if axis_count == 1 else weights
    weights = _dilate_kernel(builder, label, weights, parse_pair(label, dilation, axis_count, 1))
    if isinstance(padding, str):
        source, margins = _apply_named_padding(builder, label, source, padding, weights.shape[2:])
    else:
        margins = parse_pair(label, padding, axis_count, 0)
    source = _reduce_to_channel_gains(builder, label, source, allow_steps=False)
    ((source_name, gain),) = source.terms.items()
    check_finite(label, weights, gain)
    shape = builder.get_shape(source)
    node = Synapse(
        name=builder.reserve_name(label, "conv"),
        source=source_name,
        weights=weights,
        weight_bits=FLOAT_BITS,
        stride=parse_pair(label, stride, axis_count, 1),
        padding=margins,
        groups=groups,
    )
    node.infer_shape(shape)
    offset = _transform_offset(node, source.offset, shape)
    channel_gains = gain.reshape(groups, shape[0] // groups, -1)[:, :, :1, None]
    node = replace(node, weights=weights * channel_gains.repeat(len(weights) // groups, axis=0))
    result = builder.append_node(_absorb_zero_padding(builder, node))
    return result.apply_affine(1, offset + builder.expand_parameter(label, result, bias))


def add_pool(
    builder: GraphBuilder,
    label: str,
    source: AffineExpression,
    reduction: Reduction,
    kernel: Pair,
    stride: Pair,
    padding: Pair = (0, 0),
) -> AffineExpression:
    """An average counts the padding, as torch's does by default."""
    source = _reduce_to_channel_gains(builder, label, source, allow_steps=True)
    shape = builder.get_shape(source)
    is_monotonic = next(iter(source.terms.values())).min() >= 0
    if reduction == "max" and not (is_monotonic and is_per_channel(source.offset, shape)):
        source = builder.materialize(label, source)
    ((source_name, gain),) = source.terms.items()
    node = Pool(
        name=builder.reserve_name(label, "pool"),
        source=source_name,
        kind="max" if reduction == "max" else "sum",
        kernel=kernel,
        stride=stride,
        padding=padding,
    )
    result = builder.append_node(node)
    gain = gain.reshape(len(gain), shape[0], -1)[:, :, 0].repeat(result.size // shape[0], axis=1)
    result = result.apply_affine(gain, _transform_offset(node, source.offset, shape))
    return result.apply_affine(1 / math.prod(kernel)) if reduction == "average" else result


def add_irregular_pool(
    builder: GraphBuilder,
    label: str,
    source: AffineExpression,
    reduction: Literal["max", "sum"],
    windows: Sequence[Sequence[Sequence[int]]],
) -> AffineExpression:
    """Pools over `windows`, which lists the input indices of each output row, then column."""
    kernel, indices = [], []
    for axis_windows in windows:
        size = max(map(len, axis_windows))
        kernel.append(size)
        # A repeated index does not change a maximum, and index -1 adds zero to a sum.
        indices.append(
            [
                index
                for window in axis_windows
                for index in [*window, *[window[0] if reduction == "max" else -1] * size][:size]
            ]
        )
    source = add_remap(builder, label, source, *indices)
    pair = (kernel[0], kernel[1])
    return source if pair == (1, 1) else add_pool(builder, label, source, reduction, pair, pair)


def add_remap(
    builder: GraphBuilder,
    label: str,
    source: AffineExpression,
    rows: Sequence[int],
    columns: Sequence[int],
) -> AffineExpression:
    """Selects rows and columns of an image. Index -1 gives zeros."""
    shape = _get_image_shape(builder, label, source)
    if [list(rows), list(columns)] == [list(range(size)) for size in shape[1:]]:
        return source
    source = builder.merge_terms(label, source)
    ((source_name, gain),) = source.terms.items()
    name = builder.reserve_name(f"{label}.remap", "x")
    node = Remap(name=name, source=source_name, rows=tuple(rows), columns=tuple(columns))
    result = builder.append_node(node)
    # The gain of a zero has no effect, so a wrapped index keeps the gain constant per channel.
    gain = gain.reshape(-1, *shape).take(rows, axis=2).take(columns, axis=3)
    offset = _transform_offset(node, source.offset, shape)
    return result.apply_affine(gain.reshape(len(gain), -1), offset)


def parse_pair(label: str, value: ArrayLike, axis_count: int, default: int) -> Pair:
    """A size for rows and columns. With one axis, the size for rows is `default`."""
    sizes = np.ravel(value)
    if sizes.size not in (1, axis_count) or sizes.dtype.kind not in "iuf" or (sizes % 1 != 0).any():
        raise HwgenError(f"{label}: {value!s} is not a size for {axis_count} axes")
    return (int(sizes[0]) if axis_count == 2 else default, int(sizes[-1]))


def _get_image_shape(builder: GraphBuilder, label: str, source: AffineExpression) -> TensorShape:
    if len(shape := builder.get_shape(source)) != 3:
        raise HwgenError(f"{label} needs (channels, height, width), and gets shape {shape}")
    return shape


def _reduce_to_channel_gains(
    builder: GraphBuilder, label: str, source: AffineExpression, *, allow_steps: bool
) -> AffineExpression:
    """`source` as one term with one gain per channel, which commutes with a sliding window."""
    shape = _get_image_shape(builder, label, source)
    gain, *other_gains = source.terms.values()
    if other_gains or not is_per_channel(gain, shape) or (len(gain) > 1 and not allow_steps):
        return builder.materialize_terms(label, source)
    return source


def _transform_offset(
    node: Synapse | Pool | Remap, offset: np.ndarray, shape: TensorShape
) -> np.ndarray | float:
    if not offset.any():
        return 0.0
    shapes = {node.source: shape, node.name: node.infer_shape(shape)}
    types = {name: TensorType.create_float(shape) for name, shape in shapes.items()}
    context = StepContext(0, types, {}, lambda _, potential: potential)
    result = node.evaluate(context, offset.reshape(-1, *shape))
    return merge_steps(result.reshape(len(offset), -1).astype(np.float64))


def _absorb_zero_padding(builder: GraphBuilder, node: Synapse) -> Synapse:
    """Replace a `Remap` that only pads evenly with zeros by the convolution's own padding."""
    remap = builder.nodes.get(node.source)
    if not isinstance(remap, Remap):
        return node
    margins = []
    shape = builder.get_shape(AffineExpression.from_node(remap.source, 1))
    for indices, size in zip((remap.rows, remap.columns), shape[1:], strict=True):
        margins.append(indices.count(-1) // 2)
        if indices != (*[-1] * margins[-1], *range(size), *[-1] * margins[-1]):
            return node
    padding = (node.padding[0] + margins[0], node.padding[1] + margins[1])
    return replace(node, source=remap.source, padding=padding)


def _apply_named_padding(
    builder: GraphBuilder, label: str, source: AffineExpression, padding: str, kernel: TensorShape
) -> tuple[AffineExpression, Pair]:
    if padding == "valid":
        return source, (0, 0)
    if padding != "same":
        raise HwgenError(f"{label} has padding={padding!r}; expected 'same' or 'valid'")
    # An even kernel has one more zero after the image than before it.
    sizes = _get_image_shape(builder, label, source)[1:]
    rows, columns = (
        [*range(size), *[-1] * (1 - side % 2)] for size, side in zip(sizes, kernel, strict=True)
    )
    source = add_remap(builder, label, source, rows, columns)
    return source, ((kernel[0] - 1) // 2, (kernel[1] - 1) // 2)


def _dilate_kernel(
    builder: GraphBuilder, label: str, weights: np.ndarray, dilation: Pair
) -> np.ndarray:
    if dilation == (1, 1):
        return weights
    sides = [(side - 1) * step + 1 for side, step in zip(weights.shape[2:], dilation, strict=True)]
    shape = (*weights.shape[:2], *sides)
    if min(dilation) < 1 or math.prod(shape) > MAX_SYNAPSES:
        raise HwgenError(f"{label} cannot have dilation={dilation}")
    builder.add_assumption(f"{label} is dilated, and became a larger kernel with zero weights.")
    dilated = np.zeros(shape)
    dilated[:, :, :: dilation[0], :: dilation[1]] = weights
    return dilated

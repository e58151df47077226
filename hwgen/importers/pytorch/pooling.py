"""Torch's pooling functions and its reductions over features."""

import math
from typing import Literal

import numpy as np
import torch
from torch.nn import functional

from hwgen.errors import HwgenError
from hwgen.importers.builder import GraphBuilder
from hwgen.importers.expressions import AffineExpression, normalize_shape
from hwgen.importers.layers import add_dense, add_irregular_pool, add_pool, parse_pair
from hwgen.importers.pytorch.operations import TracedOperation, describe_module
from hwgen.importers.routing import create_selection_matrix


def convert_pool(
    builder: GraphBuilder, label: str, source: AffineExpression, operation: TracedOperation
) -> AffineExpression:
    input_shape, options = operation.operands[0].shape, operation.options
    axis_count, is_max = len(input_shape) - 1, "max" in operation.operator
    if not is_max and builder.get_shape(source) == input_shape[1:] == (source.size,):
        # Averages of adjacent neurons of a dense layer, as in SpikingJelly's VotingLayer.
        identity = create_selection_matrix(label, source.size, source.size)
        np.fill_diagonal(identity, 1)
        return add_dense(builder, label, source, _apply_pool(operation, identity).T)
    builder.require_shape(label, source, normalize_shape(input_shape))
    sizes, counts = normalize_shape(input_shape)[1:], normalize_shape(operation.shape)[1:]
    if operation.operator.startswith("adaptive"):
        windows = [
            [
                range(index * size // count, -(-(index + 1) * size // count))
                for index in range(count)
            ]
            for size, count in zip(sizes, counts, strict=True)
        ]
        kernel = stride = (len(windows[0][0]), len(windows[1][0]))
        padding, is_regular = (0, 0), not np.mod(sizes, counts).any()
    else:
        kernel = parse_pair(label, options["kernel_size"], axis_count, 1)
        stride = parse_pair(label, options.get("stride") or options["kernel_size"], axis_count, 1)
        padding = parse_pair(label, options.get("padding", 0), axis_count, 0)
        dilation = parse_pair(label, options.get("dilation", 1), axis_count, 1)
        windows = [
            _list_windows(*axis)
            for axis in zip(sizes, counts, kernel, stride, padding, dilation, strict=True)
        ]
        floor_counts = (np.add(sizes, np.multiply(padding, 2)) - kernel) // stride + 1
        is_regular = dilation == (1, 1) and tuple(floor_counts) == counts
    reduction: Literal["max", "sum"] = "max" if is_max else "sum"
    if is_regular:
        result = add_pool(builder, label, source, reduction, kernel, stride, padding)
    else:
        result = add_irregular_pool(builder, label, source, reduction, windows)
    if is_max:
        return result
    # Pooling ones gives each window's size over its divisor, whatever torch's options make that.
    averages = _apply_pool(operation, np.ones(input_shape)).reshape(-1, *counts)
    window_sizes = np.outer(list(map(len, windows[0])), list(map(len, windows[1])))
    return result.apply_affine((averages / window_sizes).reshape(-1))


def convert_reduction(
    builder: GraphBuilder, label: str, source: AffineExpression, operation: TracedOperation
) -> AffineExpression:
    input_shape, shape = operation.operands[0].shape, builder.get_shape(source)
    is_max, gain = operation.operator == "reduce_max", operation.options["gain"]
    output_shape = normalize_shape(operation.shape)
    if len(shape) == 3 and shape == normalize_shape(input_shape) and shape[0] == output_shape[0]:
        kernel = (shape[1] // output_shape[1], shape[2] // output_shape[2])
        pooled = add_pool(builder, label, source, "max" if is_max else "sum", kernel, kernel)
        return pooled.apply_affine(gain)
    if is_max:
        raise HwgenError(
            f"{describe_module(operation.label)} takes an extremum over channels or neurons; "
            "the hardware takes one only over rows and columns"
        )
    outputs = np.arange(operation.size).reshape(operation.shape)
    weights = create_selection_matrix(label, operation.size, source.size)
    weights[np.broadcast_to(outputs, input_shape).ravel(), np.arange(math.prod(input_shape))] = gain
    return add_dense(builder, label, source, weights)


def _list_windows(
    size: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> list[range]:
    """The input indices of each window along one axis, without the padding."""
    starts = (index * stride - padding for index in range(count))
    return [
        range(
            start if start >= 0 else start % dilation,
            min(start + kernel * dilation, size),
            dilation,
        )
        for start in starts
    ]


def _apply_pool(operation: TracedOperation, values: np.ndarray) -> np.ndarray:
    function = getattr(functional, f"{operation.operator}{len(operation.shape) - 1}d")
    return function(torch.from_numpy(values), **operation.options).numpy()

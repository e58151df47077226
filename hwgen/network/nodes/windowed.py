"""Nodes that combine a window of their input: weighted sums and pooling."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hwgen.errors import HwgenError
from hwgen.network.nodes.base import (
    Node,
    Parameter,
    StepContext,
    declare_field,
    get_compute_dtype,
)
from hwgen.network.ranges import FLOAT_BITS, Pair, TensorShape, TensorType, get_integer_range

PoolKind = Literal["max", "sum"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Synapse(Node):
    """Σ x·w' − zero_point·Σ x, exactly, where w' is a weight as read through its fault mask.

    `weights` is [output, input] for a dense layer, which flattens its source in C order, or
    [output, channel, row, column] for a convolution. With `groups`, the channels and the outputs
    are split evenly, and each output reads only its own group. `zero_point` is () or (outputs,).

    The bits set in `stuck_mask` read as those of `stuck_value`; both have the shape of `weights`,
    or are None. A wholly stuck weight has mask −1. `read_bound`, () or (outputs,), then clips the
    weight's magnitude.
    """

    tag = "synapse"

    weights: np.ndarray = declare_field("weights", array=True)
    weight_bits: int = declare_field("weight_bits")
    zero_point: Parameter = declare_field("zero_point", 0, array=True)
    stuck_mask: np.ndarray | None = declare_field("stuck_mask", None, array=True)
    stuck_value: np.ndarray | None = declare_field("stuck_value", None, array=True)
    read_bound: np.ndarray | None = declare_field("read_bound", None, array=True)
    stride: Pair = declare_field("stride", (1, 1))
    padding: Pair = declare_field("padding", (0, 0))
    groups: int = declare_field("groups", 1)

    def __post_init__(self) -> None:
        self._check_width("weight_bits", 2, 16)
        self._check_range("stride", 1, 1024)
        self._check_range("padding", 0, 1024)
        bounds = get_integer_range(self.weight_bits)
        self._freeze_array("weights", bounds, np.int16)
        if self.weights.ndim not in (2, 4):
            raise HwgenError(f"{self.name}: weights need 2 or 4 axes, not {self.weights.ndim}")
        output_count = len(self.weights)
        self._check_range("groups", 1, 1 if self.is_dense else output_count)
        if output_count % self.groups:
            raise HwgenError(
                f"{self.name}: groups={self.groups} must divide {output_count} outputs"
            )
        self._freeze_array("zero_point", bounds)
        if self.read_bound is not None:
            self._freeze_array("read_bound", (0, bounds[1]))
        shapes = {array.shape for array in (self.zero_point, self.read_bound) if array is not None}
        if shapes - {(), (output_count,)}:
            raise HwgenError(f"{self.name}: zero_point and read_bound need one value per output")
        if self.stuck_mask is not None or self.stuck_value is not None:
            if self.is_float:
                raise HwgenError(f"{self.name}: float32 weights take no stuck_mask")
            for field in ("stuck_mask", "stuck_value"):
                self._freeze_array(field, bounds, np.int16)
                if getattr(self, field).shape != self.weights.shape:
                    raise HwgenError(f"{self.name}: {field} needs the shape of the weights")

    @property
    def is_float(self) -> bool:
        return self.weight_bits == FLOAT_BITS

    @property
    def is_dense(self) -> bool:
        return self.weights.ndim == 2

    @property
    def kernel(self) -> Pair:
        return self.weights.shape[2], self.weights.shape[3]

    @cached_property
    def read_weights(self) -> np.ndarray:
        """w', in the shape of `weights`."""
        weights = self.weights
        if self.stuck_mask is not None and self.stuck_value is not None:
            weights = weights & ~self.stuck_mask | self.stuck_value & self.stuck_mask
        if self.read_bound is not None:
            bound = self.read_bound.reshape(-1, *[1] * (weights.ndim - 1)).astype(weights.dtype)
            weights = np.clip(weights, -bound, bound)
        return weights

    def get_centred_weights(self) -> np.ndarray:
        """w' − zero_point, as [output, input]."""
        rows = self.read_weights.reshape(len(self.weights), -1)
        return rows - self.zero_point.reshape(-1, 1).astype(np.float32 if self.is_float else "i4")

    def get_stored_bits(self) -> dict[str, int]:
        return dict.fromkeys(("weights", "zero_point"), self.weight_bits)

    def list_parameter_shapes(self, shape: TensorShape) -> list[TensorShape]:
        return [(), shape[:1]]

    def infer_shape(self, *shapes: TensorShape) -> TensorShape:
        (shape,) = shapes
        output_count, input_count = len(self.weights), self.weights.shape[1] * self.groups
        if input_count != (math.prod(shape) if self.is_dense else shape[0]):
            raise HwgenError(f"{self.name} takes {input_count} inputs, and gets shape {shape}")
        return (output_count,) if self.is_dense else (output_count, *_count_windows(self, shape))

    def infer_range(self, *inputs: TensorType, reloadable: bool) -> Pair:
        (source,) = inputs
        if reloadable:
            largest_weight = 2**self.weight_bits - 1
            bound = self.weights[0].size * largest_weight * max(source.high, -source.low)
            return -bound, bound
        centred = self.get_centred_weights()
        positive = centred.clip(min=0).sum(axis=1).astype(object)
        negative = centred.clip(max=0).sum(axis=1).astype(object)
        low = (positive * source.low + negative * source.high).min()
        return low, (positive * source.high + negative * source.low).max()

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        source = context.types[self.source]
        matrix = self._float_matrix
        # BLAS has no integers, but floats add them exactly while partial sums fit the mantissa.
        if not self.is_float and (bound := self._max_norm * max(source.high, -source.low)) >= 2**24:
            matrix = matrix.astype(np.float64 if bound < 2**53 else np.int64)
        patches = self.extract_patches(inputs[0].astype(matrix.dtype, copy=False))
        if self.is_dense:
            sums = patches[:, 0, :, 0] @ matrix.T
        else:
            sums = matrix.reshape(self.groups, -1, matrix.shape[1]) @ patches
        sums = sums.reshape(len(patches), *context.types[self.name].shape)
        return sums.astype(get_compute_dtype(source), copy=False)

    def extract_patches(self, values: np.ndarray) -> np.ndarray:
        """The inputs of each sum, as [sample, group, input, output position]."""
        if not self.is_dense:
            values = extract_windows(self, values, 0).transpose(0, 1, 4, 5, 2, 3)
        return values.reshape(len(values), self.groups, self.weights[0].size, -1)

    @cached_property
    def _float_matrix(self) -> np.ndarray:
        return self.get_centred_weights().astype(np.float32)

    @cached_property
    def _max_norm(self) -> int:
        return int(np.abs(self.get_centred_weights()).sum(axis=1).max())


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Node):
    """The largest value or the sum of each window; padding takes no part.

    Average pooling is a sum whose divisor is folded into the next gain, so it loses nothing.
    """

    tag = "pool"

    kind: PoolKind = declare_field("kind")
    kernel: Pair = declare_field("kernel")
    stride: Pair = declare_field("stride")
    padding: Pair = declare_field("padding", (0, 0))

    def __post_init__(self) -> None:
        self._check_choice("kind", PoolKind)
        self._check_range("kernel", 1, 1024)
        self._check_range("stride", 1, 1024)
        self._check_range("padding", 0, 1024)
        if any(pad >= size for pad, size in zip(self.padding, self.kernel, strict=True)):
            raise HwgenError(
                f"{self.name}: padding={self.padding} must be smaller than kernel={self.kernel}"
            )

    def infer_shape(self, *shapes: TensorShape) -> TensorShape:
        return shapes[0][0], *_count_windows(self, shapes[0])

    def infer_range(self, *inputs: TensorType, reloadable: bool) -> Pair:
        term_count = math.prod(self.kernel) if self.kind == "sum" else 1
        return inputs[0].low * term_count, inputs[0].high * term_count

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        (values,) = inputs
        is_max = self.kind == "max"
        if not is_max:
            values = values.astype(get_compute_dtype(context.types[self.name]), copy=False)
        windows = extract_windows(self, values, values.min() if is_max else 0)
        taps = (windows[..., row, column] for row, column in np.ndindex(self.kernel))
        return reduce(np.maximum if is_max else np.add, taps)


def _count_windows(node: Synapse | Pool, shape: TensorShape) -> list[int]:
    """The number of window positions down and across an image of `shape`."""
    if len(shape) != 3:
        raise HwgenError(f"{node.name} needs (channels, height, width), and gets shape {shape}")
    axes = zip(shape[1:], node.kernel, node.stride, node.padding, strict=True)
    counts = [(size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in axes]
    if min(counts) < 1:
        raise HwgenError(f"{node.name}: a {node.kernel} kernel does not fit a {shape[1:]} image")
    return counts


def extract_windows(node: Synapse | Pool, images: np.ndarray, padding_value: int) -> np.ndarray:
    """A [sample, channel, y, x, kernel row, kernel column] view of the padded images."""
    margins = [(0, 0), (0, 0), *((pad, pad) for pad in node.padding)]
    padded = np.pad(images, margins, constant_values=padding_value)
    windows = sliding_window_view(padded, node.kernel, axis=(2, 3))
    return windows[:, :, :: node.stride[0], :: node.stride[1]]

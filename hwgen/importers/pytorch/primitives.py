"""The torch functions that a trace records as operations."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hwgen.errors import HwgenError
from hwgen.importers.pytorch.operations import TracedOperation, describe_module
from hwgen.importers.pytorch.provenance import OperationTable, TaggedArray

TensorLike = Tensor | float

_WINDOW = "kernel_size stride padding"
# The parameters after `input`, in torch's order.
_LAYER_PARAMETERS = {
    "linear": "weight bias",
    "conv": "weight bias stride padding dilation groups",
    "max_pool": f"{_WINDOW} dilation ceil_mode",
    "avg_pool": f"{_WINDOW} ceil_mode count_include_pad divisor_override",
    "adaptive_avg_pool": "output_size",
    "adaptive_max_pool": "output_size",
}


class PrimitiveRecorder:
    def __init__(
        self,
        table: OperationTable,
        get_array: Callable[[TensorLike], TaggedArray],
        create_template: Callable[[str], TracedOperation],
    ) -> None:
        self._table, self._get_array, self._create_template = table, get_array, create_template
        self._uniform_tensors = WeakIdKeyDictionary()
        self._weights: dict[Hashable, np.ndarray] = {}
        # The operands of the latest comparison, as (greater, lesser).
        self._comparison: tuple[TensorLike, TensorLike] | None = None
        self._comparison_tags: np.ndarray | None = None

    def mark_uniform(self, tensor: Tensor) -> None:
        """A comparison with these random numbers is a Poisson encoder."""
        self._uniform_tensors[tensor] = True

    def record(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Sequence[np.ndarray | HwgenError] | None:
        """The tags of the call's results, or None if it is not a primitive."""
        if name.removesuffix("1d").removesuffix("2d") in _LAYER_PARAMETERS:
            return [self._record_layer(func, name, args, kwargs)]
        has_other = "other" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor))
        match name:
            case "add":
                return [self._record_sum(*args, **kwargs)]
            case "mul" | "maximum" | "minimum" | "round" | "floor" | "bernoulli" if not kwargs:
                return [self._record_elementwise(name, args)]
            case "max" | "min" if has_other:
                return [self._record_elementwise(f"{name}imum", (*args, *kwargs.values()))]
            case "div":
                return [self._record_division(*args, **kwargs)]
            case "gt" | "ge":
                return [self._record_comparison(name, *args, **kwargs)]
            case "where" if (tags := self._record_clamp(*args, **kwargs)) is not None:
                return [tags]
            case "softmax" | "log_softmax":
                return [self._record_softmax(name, *args, **kwargs)]
            case "sum" | "mean" | "amax" | "max":
                label = describe_module(self._create_template(name).label)
                error = HwgenError(f"{label} uses argmax; return the scores instead")
                return [self._record_reduction(name, *args, **kwargs), error]
        return None

    def _record_elementwise(
        self, operator: str, operands: Sequence[TensorLike], **options: Any
    ) -> np.ndarray:
        arrays = [self._get_array(operand) for operand in operands]
        shape = np.broadcast_shapes(*(array.values.shape for array in arrays))
        arrays = [array.broadcast(shape) for array in arrays]
        return self._append(operator, arrays, self._table.infer_row_ndim(arrays), **options)

    def _append(
        self,
        operator: str,
        arrays: Sequence[TaggedArray],
        row_ndim: int,
        shape: tuple[int, ...] | None = None,
        **options: Any,
    ) -> np.ndarray:
        row_shape = arrays[0].values.shape[arrays[0].values.ndim - row_ndim :]
        template = replace(
            self._create_template(operator), shape=shape or row_shape, options=options
        )
        return self._table.append_rows(template, arrays, row_ndim)

    def _record_sum(self, input: Tensor, other: TensorLike, *, alpha: float = 1) -> np.ndarray:
        return self._record_elementwise("add", (input, other), coefficients=(1.0, float(alpha)))

    def _record_division(
        self, input: Tensor, other: TensorLike, *, rounding_mode: str | None = None
    ) -> np.ndarray:
        if rounding_mode is not None:
            raise NotImplementedError(f"rounding_mode={rounding_mode!r}")
        if self._get_array(other).tags is not None:
            raise NotImplementedError("a divisor that depends on the input")
        return self._record_elementwise(
            "mul", (input, 1 / torch.as_tensor(other, dtype=torch.float64))
        )

    def _record_comparison(self, operator: str, input: Tensor, other: TensorLike) -> np.ndarray:
        if isinstance(other, Tensor) and other in self._uniform_tensors:
            array = self._get_array(input).broadcast(np.broadcast_shapes(input.shape, other.shape))
            return self._append("bernoulli", [array], self._table.infer_row_ndim([array]))
        self._comparison = (input, other)
        self._comparison_tags = self._record_elementwise(operator, (input, other))
        return self._comparison_tags

    def _record_clamp(
        self, condition: Tensor, input: TensorLike, other: TensorLike
    ) -> np.ndarray | None:
        """where(a > b, b, a), as Brevitas clamps. None for any other selection."""
        tags = self._get_array(condition).tags
        if self._comparison is None or not np.array_equal(tags, self._comparison_tags):  # type: ignore[arg-type]
            return None
        for operator, operands in (("maximum", (input, other)), ("minimum", (other, input))):
            if all(map(self._is_same_value, operands, self._comparison)):
                return self._record_elementwise(operator, operands)
        return None

    def _is_same_value(self, first: TensorLike, second: TensorLike) -> bool:
        left, right = self._get_array(first), self._get_array(second)
        are_constant = left.tags is None and right.tags is None
        return first is second or (are_constant and np.array_equal(left.values, right.values))

    def _record_softmax(
        self, operator: str, input: Tensor, dim: int | None = None, **_: object
    ) -> np.ndarray:
        if dim not in (None, -1, input.ndim - 1):
            raise NotImplementedError(f"dim={dim}, which is not the last axis")
        return self._append(operator, [self._get_array(input)], 1)

    def _record_reduction(
        self,
        name: str,
        input: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        axis: int | Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> np.ndarray:
        """A reduction over steps has one operand per step; one over features has a single one."""
        dim = axis if dim is None else dim
        axes = list(range(input.ndim)) if dim is None else sorted(np.ravel(dim) % input.ndim)
        array, is_max = self._get_array(input), "max" in name
        assert array.tags is not None
        row_ndim = self._table.infer_row_ndim([array])
        first_feature_axis = input.ndim - row_ndim
        step_axes = [
            axis
            for axis in axes
            if axis < first_feature_axis or self._table.is_step_axis(array.tags, axis)
        ]
        tags = array.tags
        for step_axis in step_axes:
            count = input.shape[step_axis]
            slices = [
                TaggedArray(array.values.take([index], step_axis), tags.take([index], step_axis))
                for index in range(count)
            ]
            coefficients = (1 / count if name == "mean" else 1.0,) * count
            operator = "maximum" if is_max else "add"
            tags = self._append(operator, slices, row_ndim, coefficients=coefficients)
            array = TaggedArray(slices[0].values, tags)
        feature_axes = tuple(int(a) - input.ndim for a in axes if a not in step_axes)
        if not feature_axes:
            return tags
        shape = tuple(1 if a in feature_axes else tags.shape[a] for a in range(-row_ndim, 0))
        gain = 1 / math.prod(input.shape[a] for a in feature_axes) if name == "mean" else 1.0
        operator = "reduce_max" if is_max else "reduce_sum"
        return self._append(operator, [array], row_ndim, shape, axes=feature_axes, gain=gain)

    def _record_layer(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> np.ndarray:
        operator = name.removesuffix("1d").removesuffix("2d")
        parameters = ["input", *_LAYER_PARAMETERS[operator].split()]
        options = dict(zip(parameters, args, strict=False)) | kwargs
        if options.pop("return_indices", False):
            raise NotImplementedError("return_indices=True")
        array = self._get_array(options.pop("input"))
        for key in ("weight", "bias"):
            if options.get(key) is not None:
                options[key] = self._get_weights(key, options[key])
        if array.tags is None:
            raise NotImplementedError("weights that depend on the input")
        row_ndim = 1 if operator == "linear" else int(name[-2]) + 1
        shape = tuple(func(*args, **kwargs).shape[-row_ndim:])
        return self._append(operator, [array], row_ndim, shape, **options)

    def _get_weights(self, key: str, tensor: Tensor) -> np.ndarray:
        """A float64 copy, which is shared between steps even if the tensor is recomputed."""
        array, site = self._get_array(tensor), self._create_template(key).site
        if array.tags is not None:
            raise NotImplementedError("weights that depend on the input")
        if site not in self._weights or not np.array_equal(self._weights[site], array.values):
            self._weights[site] = array.values.astype(np.float64)
        return self._weights[site]

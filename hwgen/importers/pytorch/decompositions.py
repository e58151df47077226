"""Torch functions written in terms of the few that the tracer records.

Each has the parameter names of the torch function. It raises NotImplementedError, with the
unsupported arguments and any remedy, for a call that it cannot express.
"""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

TensorLike = Tensor | float


def _as_float(value: TensorLike) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor if tensor.is_floating_point() else tensor.float()


def _subtract(input: TensorLike, other: TensorLike, *, alpha: float = 1) -> Tensor:
    return torch.add(_as_float(input), _as_float(other), alpha=-alpha)


def _clamp(input: Tensor, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    if min is not None:
        input = torch.maximum(input, _as_float(min))
    return input if max is None else torch.minimum(input, _as_float(max))


def _select(condition: Tensor, input: TensorLike, other: TensorLike) -> Tensor:
    return _as_float(other) + _as_float(condition) * _subtract(input, other)


def _is_equal(input: Tensor, other: TensorLike) -> Tensor:
    return _subtract(input >= other, input > other)


def _compute_or(input: Tensor, other: Tensor) -> Tensor:
    return _as_float(_as_float(input) + _as_float(other) >= 0.5)


def _raise_to_power(input: Tensor, exponent: TensorLike) -> Tensor:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3):
        raise NotImplementedError(f"exponent={exponent}")
    return reduce(torch.mul, [input] * int(exponent))


def _rectify_leakily(
    input: Tensor, negative_slope: TensorLike = 0.01, inplace: bool = False
) -> Tensor:
    return torch.relu(input) * (1 - negative_slope) + input * negative_slope


def _accumulate(input: Tensor, dim: int) -> Tensor:
    return torch.stack(list(accumulate(input.unbind(dim), torch.add)), dim)


def _multiply_matrices(input: Tensor, other: Tensor) -> Tensor:
    if other.ndim != 2:
        raise NotImplementedError(f"a second operand of {other.ndim} axes")
    return functional.linear(input, other.T)


def _contract_last_axis(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """An einsum that is a dense layer, such as "btc,cd->btd"."""
    tensors = [
        item
        for operand in operands
        for item in ([operand] if isinstance(operand, Tensor) else operand)
    ]
    match = re.fullmatch(r"([\w.]*)(\w),(\w\w)->\1(\w)", equation.replace(" ", ""))
    if not match or match[2] == match[4] or set(match[3]) != {match[2], match[4]}:
        raise NotImplementedError(f"equation={equation!r}")
    input, weights = tensors
    return functional.linear(input, weights.T if match[3][0] == match[2] else weights)


def _normalize_batch(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or running_mean is None or running_var is None:
        raise NotImplementedError(
            "the statistics of each batch", "train with track_running_stats=True"
        )
    gain = (running_var.double() + eps).rsqrt() * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - gain * running_mean
    shape = (-1, *[1] * (input.ndim - 2))
    return input * gain.reshape(shape) + offset.reshape(shape)


def _drop_out(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if training and p:
        raise NotImplementedError("training=True", "pass training=self.training")
    return input


def _pool_power_sums(
    input: Tensor,
    norm_type: float,
    kernel_size: int | tuple[int, ...],
    stride: int | tuple[int, ...] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    if norm_type != 1:
        raise NotImplementedError(f"norm_type={norm_type}")
    stride = stride or kernel_size
    return functional.avg_pool2d(input, kernel_size, stride, 0, ceil_mode, divisor_override=1)


def _convolve_transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """A convolution with the flipped kernel, of the input with zeros between its pixels."""
    strides, paddings, extras, dilations = (
        torch.tensor(sizes).expand(2).tolist()
        for sizes in (stride, padding, output_padding, dilation)
    )
    height, width = (
        (size - 1) * step + 1 for size, step in zip(input.shape[-2:], strides, strict=True)
    )
    spread = input.new_zeros(*input.shape[:-2], height, width)
    spread[..., :: strides[0], :: strides[1]] = input
    top, left = (dilations[axis] * (weight.shape[2 + axis] - 1) - paddings[axis] for axis in (0, 1))
    spread = functional.pad(spread, (left, left + extras[1], top, top + extras[0]))
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    return functional.conv2d(spread, kernel, bias, 1, 0, dilations, groups)


def interpolate_linearly(input: Tensor, **options: object) -> Tensor:
    """Bilinear or linear upsampling, as a weighted sum of two neighbours along each axis."""
    for axis in range(2, input.ndim):
        # Interpolating an identity matrix gives each output's weights.
        shape = [1] * input.ndim
        shape[1] = shape[axis] = input.shape[axis]
        identity = torch.eye(input.shape[axis]).reshape(shape).expand(1, -1, *input.shape[2:])
        weights = functional.interpolate(identity, **options)[0].movedim(axis - 1, 0)  # type: ignore[arg-type]
        weights = weights.reshape(*weights.shape[:2], -1)[:, :, 0]
        if (weights != 0).sum(dim=1).max() > 2:
            raise NotImplementedError("antialias=True")
        gains, indices = weights.topk(min(2, weights.shape[1]))
        gain_shape = (-1, *[1] * (input.ndim - axis - 1))
        taps = zip(gains.T, indices.T, strict=True)
        terms = [input.index_select(axis, index) * gain.reshape(gain_shape) for gain, index in taps]
        input = reduce(torch.add, terms)
    return input


def _quantize(
    input: Tensor, scale: TensorLike, zero_point: TensorLike, quant_min: int, quant_max: int
) -> Tensor:
    codes = _clamp(torch.round(input / scale), quant_min - zero_point, quant_max - zero_point)
    return codes * scale


def _quantize_with_observer(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Tensor:
    if per_row_fake_quant:
        raise NotImplementedError("one scale per channel of an activation")
    return _quantize(input, scale, zero_point, quant_min, quant_max) if fake_quant_on else input


def _run_relu_rnn(
    input: Tensor,
    hx: Tensor,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor]:
    """nn.RNN with a ReLU, on which snnTorch's LeakyParallel is built."""
    if num_layers != 1 or bidirectional:
        raise NotImplementedError("several layers or both directions")
    input_weights, hidden_weights, *biases = params
    decay = hidden_weights.diagonal()
    is_diagonal = torch.equal(hidden_weights, decay.diag())
    currents = functional.linear(input, input_weights, biases[0] + biases[1] if biases else None)
    states = [hx[0]]
    for current in currents.unbind(int(batch_first)):
        previous = states[-1]
        feedback = previous * decay if is_diagonal else functional.linear(previous, hidden_weights)
        states.append(torch.relu(current + feedback))
    return torch.stack(states[1:], int(batch_first)), states[-1][None]


DECOMPOSITIONS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "sub": _subtract,
    "rsub": lambda input, other: _subtract(other, input),
    "neg": lambda input: input * -1,
    "addcmul": lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
    "lerp": lambda input, end, weight: input * (1 - weight) + end * weight,
    "square": lambda input: input * input,
    "pow": _raise_to_power,
    "cumsum": _accumulate,
    "amin": lambda input, *args, **kwargs: -torch.amax(-input, *args, **kwargs),
    "leaky_relu": _rectify_leakily,
    "prelu": lambda input, weight: _rectify_leakily(
        input, weight.reshape(-1, *[1] * (input.ndim - 2))
    ),
    "abs": lambda input: 2 * torch.relu(input) - input,
    "relu": lambda input, inplace=False: _clamp(input, 0),
    "relu6": lambda input, inplace=False: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "lt": lambda input, other: torch.gt(_as_float(other), input),
    "le": lambda input, other: torch.ge(_as_float(other), input),
    "eq": _is_equal,
    "ne": lambda input, other: 1 - _is_equal(input, other),
    "sign": lambda input: _subtract(input > 0, input < 0),
    "logical_not": lambda input: _subtract(1, input),
    "logical_and": lambda input, other: _as_float(input) * _as_float(other),
    "logical_or": _compute_or,
    "where": _select,
    "masked_fill": lambda input, mask, value: _select(mask, value, input),
    "matmul": _multiply_matrices,
    "addmm": lambda input, mat1, mat2: _multiply_matrices(mat1, mat2) + input,
    "einsum": _contract_last_axis,
    "batch_norm": _normalize_batch,
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _drop_out),
    "lp_pool2d": _pool_power_sums,
    "conv_transpose2d": _convolve_transposed,
    "fake_quantize_per_tensor_affine": _quantize,
    "fused_moving_avg_obs_fake_quant": _quantize_with_observer,
    "rnn_relu": _run_relu_rnn,
}

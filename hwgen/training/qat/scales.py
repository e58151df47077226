"""Differentiable `Scale`, `StepScale` and `Guard` nodes."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hwgen.network.nodes import Guard, Scale, StepScale, get_integer_range
from hwgen.network.nodes.elementwise import MAX_SCALE_SHIFT
from hwgen.network.ranges import TensorShape
from hwgen.training.qat.tensors import collapse_uniform, convert_to_tensor

# A node keeps its shift while its median gain is at least this, a resolution of about 1 %.
_MIN_MEDIAN_GAIN = 64


def _get_channel_shape(shape: TensorShape) -> TensorShape:
    return (shape[0], *[1] * (len(shape) - 1))


def _apply_affine(values: Tensor, gain: Tensor, offset: Tensor, quantize: bool) -> Tensor:
    scaled = (values * gain.to(values.dtype)).add_(offset.to(values.dtype))
    if quantize:
        scaled.detach().floor_()
    return scaled


class FixedScale(nn.Module):
    """A `Scale` that is not trained. Its buffers are float64, which holds a 53-bit offset."""

    gain: Tensor
    offset: Tensor

    def __init__(self, node: Scale, shape: TensorShape, *, quantize: bool) -> None:
        super().__init__()
        self.node, self.quantize = node, quantize
        step = np.full(_get_channel_shape(shape), 2.0**-node.shift)
        self.register_buffer("gain", convert_to_tensor(node.gain * step, np.float64))
        self.register_buffer("offset", convert_to_tensor(node.offset * step, np.float64))

    def forward(self, values: Tensor) -> Tensor:
        return _apply_affine(values, self.gain, self.offset, self.quantize)

    def fold_parameters(self) -> tuple[Tensor, Tensor]:
        return self.gain, self.offset

    def export_node(self) -> Scale:
        """The node, with zeros in the channels that a mitigation has disabled."""
        node = self.node
        is_enabled = (self.gain != 0).cpu().numpy() | (node.gain == 0)
        if is_enabled.all():
            return node
        gain, offset = (collapse_uniform(array * is_enabled) for array in (node.gain, node.offset))
        return replace(node, gain=gain, offset=offset)


class FixedStepScale(nn.Module):
    """A `StepScale` that is not trained."""

    gain: Tensor
    offset: Tensor

    def __init__(self, node: StepScale, shape: TensorShape, *, quantize: bool) -> None:
        super().__init__()
        self.node, self.quantize = node, quantize
        stored_shape = (node.steps, 1, *(node.gain.shape[1:] or [1] * len(shape)))
        for name, values in (("gain", node.gain), ("offset", node.offset)):
            real_values = values.reshape(stored_shape) / 2**node.shift
            self.register_buffer(name, convert_to_tensor(real_values, np.float64))

    def forward(self, values: Tensor, steps: range) -> Tensor:
        """The [step·sample, ...] result for the [step, sample, ...] `values` of `steps`."""
        rows = torch.arange(steps.start, steps.stop, device=values.device) % self.node.steps
        gain = self.gain[rows].expand(-1, values.shape[1], *self.gain.shape[2:])
        return _apply_affine(values, gain, self.offset[rows], self.quantize).flatten(0, 1)

    def export_node(self) -> StepScale:
        return self.node


class NormalisedScale(nn.Module):
    """unit·(γ·(x − mean)/deviation + β): batch norm, which folds into one gain and one offset.

    In training mode the statistics are the batch's, unless `is_frozen`. They are stored only while
    `momentum` is above 0.
    """

    mean: Tensor
    variance: Tensor
    unit: Tensor
    is_pinned: Tensor | None

    def __init__(self, node: Scale, shape: TensorShape, *, quantize: bool) -> None:
        super().__init__()
        self.node, self.quantize = node, quantize
        channel_shape = _get_channel_shape(shape)
        self.shape = np.broadcast_shapes(node.gain.shape, node.offset.shape, channel_shape)
        feature_count = math.prod(self.shape)
        self.gain = nn.Parameter(torch.ones(feature_count))
        self.offset = nn.Parameter(torch.zeros(feature_count))
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("variance", torch.ones(feature_count))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("is_pinned", None, persistent=False)
        self.fixed_scale: FixedScale | None = None
        self.is_frozen, self.momentum = False, 0.0
        self.epsilon = 1.0

    @torch.no_grad()
    def initialize_parameters(self, unit: float, gain: float, offset: float | Tensor) -> None:
        """Set the output's deviation to unit·|gain|, and its mean to unit·offset."""
        self.unit.fill_(unit)
        self.gain[:], self.offset[:] = gain, offset
        # This limits the gain for an almost constant input to 16 times the node's mean gain.
        mean_gain = max(float(np.abs(self.node.gain).mean()), 1) / 2**self.node.shift
        self.epsilon = (unit / mean_gain / 16) ** 2

    @torch.no_grad()
    def match_node(self, variance: Tensor, mean: Tensor) -> None:
        """Compute the same function as the node, for inputs with these statistics."""
        node = self.node
        gain, offset = (
            convert_to_tensor(np.broadcast_to(values / 2**node.shift, self.shape).ravel()).to(mean)
            for values in (node.gain, node.offset)
        )
        unit = max(float((gain**2 * variance).mean().sqrt()), 1.0)
        self.initialize_parameters(unit, 0.0, (gain * mean + offset - 0.5) / unit)
        self.gain[:] = gain * (variance + self.epsilon).sqrt() / unit
        self.mean, self.variance = mean, variance

    def pin_features(self, is_pinned: np.ndarray) -> None:
        """Keep the node's gain and offset for these features, and so its shift and widths too."""
        device = self.gain.device
        self.is_pinned = torch.tensor(np.broadcast_to(is_pinned, self.shape), device=device)
        self.fixed_scale = FixedScale(self.node, self.shape, quantize=self.quantize).to(device)

    def _view_features(self, values: Tensor) -> Tensor:
        """`values` with one feature at each index of axis 1."""
        return values if self.shape[0] == len(self.gain) else values.flatten(1)

    def compute_moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The variance and the mean of each feature in [sample, ...] `values`."""
        features = self._view_features(values).float()
        return torch.var_mean(features, (0, *range(2, features.dim())), correction=0)

    def forward(self, values: Tensor, mean_shift: Tensor | None = None) -> Tensor:
        """`mean_shift` is a part of the batch's mean that stored statistics cannot remove."""
        uses_batch = self.training and not self.is_frozen
        # Adding half of a step turns the floor below into rounding to nearest.
        gain, offset = self.gain * self.unit, self.offset * self.unit + 0.5 * self.quantize
        features = self._view_features(values)
        if uses_batch and mean_shift is not None:
            scaled = self._normalise_shifted(features, gain, offset, mean_shift)
        else:
            uses_stored = self.momentum or not uses_batch
            mean, variance = (self.mean, self.variance) if uses_stored else (None, None)
            scaled = functional.batch_norm(
                features, mean, variance, gain, offset, uses_batch, self.momentum, self.epsilon
            )
        if self.quantize:
            scaled.detach().floor_()
        scaled = scaled if features is values else scaled.view(values.shape)
        if self.is_pinned is None or self.fixed_scale is None:
            return scaled
        return torch.where(self.is_pinned, self.fixed_scale(values), scaled)

    def _normalise_shifted(
        self, features: Tensor, gain: Tensor, offset: Tensor, mean_shift: Tensor
    ) -> Tensor:
        variance, mean = self.compute_moments(features)
        mean = mean - mean_shift
        if self.momentum:
            self.mean.lerp_(mean.detach(), self.momentum)
            self.variance.lerp_(variance.detach(), self.momentum)
        gain = gain * (variance + self.epsilon).rsqrt()
        gain, offset = (
            parameter.view(self.shape).to(features.dtype)
            for parameter in (gain, offset - gain * mean)
        )
        return torch.addcmul(offset, features, gain)

    @torch.no_grad()
    def fold_parameters(self) -> tuple[Tensor, Tensor]:
        gain = self.unit * self.gain.double() / (self.variance.double() + self.epsilon).sqrt()
        offset = self.unit * self.offset + 0.5 * self.quantize - gain * self.mean
        return gain.view(self.shape), offset.view(self.shape)

    def export_node(self) -> Scale:
        node = self.node
        gain, offset = (values.cpu().numpy() for values in self.fold_parameters())
        shift = self._select_shift(np.abs(gain)) if self.is_pinned is None else node.shift
        integer_gain = np.rint(gain * 2**shift).clip(*get_integer_range(node.gain_bits))
        # The offset absorbs the gain's rounding error at the mean input.
        mean = self.mean.double().cpu().numpy().reshape(self.shape)
        rounding_error = (gain * 2**shift - integer_gain) * mean
        offset = np.rint(offset * 2**shift + rounding_error).astype(np.int64)
        if self.is_pinned is not None:
            is_pinned = self.is_pinned.cpu().numpy()
            integer_gain = np.where(is_pinned, node.gain, integer_gain)
            offset = np.where(
                is_pinned, node.offset, offset.clip(*get_integer_range(node.offset_bits))
            )
            return replace(node, gain=integer_gain.astype(np.int64), offset=offset)
        return replace(
            node,
            gain=integer_gain.astype(np.int64),
            offset=offset,
            shift=shift,
            offset_bits=max(node.offset_bits, int(np.abs(offset).max()).bit_length() + 1),
        )

    def _select_shift(self, magnitudes: np.ndarray) -> int:
        """The node's own shift if it is precise enough, since it keeps gains and offsets narrow."""
        shift = self.node.shift
        if not magnitudes.any():
            return shift
        max_gain = get_integer_range(self.node.gain_bits)[1]
        max_shift = math.floor(math.log2(max_gain / magnitudes.max()))
        if shift <= max_shift and np.median(magnitudes) * 2**shift >= _MIN_MEDIAN_GAIN:
            return shift
        return min(max(max_shift, 0), MAX_SCALE_SHIFT)


class QatGuard(nn.Module):
    bounds: Tensor

    def __init__(self, node: Guard) -> None:
        super().__init__()
        self.node = node
        bounds = np.stack(np.broadcast_arrays(node.low, node.high))
        self.register_buffer("bounds", convert_to_tensor(bounds, np.int64))

    def forward(self, values: Tensor) -> Tensor:
        low, high = self.bounds
        return values * ((values >= low) & (values <= high))

    def export_node(self) -> Guard:
        low, high = self.bounds.cpu().numpy()
        return replace(self.node, low=low, high=high)

"""A differentiable `Synapse`: quantised weights, read through their faults."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hwgen.faults import LayerFaults
from hwgen.faults.maps import WHOLE_WEIGHT
from hwgen.network.nodes import Synapse, get_integer_range
from hwgen.training.qat.resampling import NOMINAL_POSITION, FaultResampler
from hwgen.training.qat.tensors import collapse_uniform, convert_to_integers, convert_to_tensor


class QatSynapse(nn.Module):
    """Weights are floats in integer units, and gradients pass straight through their rounding.

    Each weight stays between its own `low` and `high`, which are equal where it is stuck. So one
    pass after each update both clips the weights and applies the faults.

    In training mode the products have `product_dtype`, and the sums are returned as `sum_dtype`.
    """

    low: Tensor
    high: Tensor
    read_bound: Tensor
    zero_point_bounds: Tensor
    stuck: Tensor
    stored_weight: Tensor  # the contents of the weight memory, which a stuck weight hides
    noise_deviation: Tensor | None
    bit_faults: Tensor | None  # rows of flat index, stuck mask, stuck value and flip mask

    def __init__(self, node: Synapse, *, quantize: bool) -> None:
        super().__init__()
        self.node, self.quantize = node, quantize
        self.product_dtype = self.sum_dtype = torch.float32
        self.resampler: FaultResampler | None = None
        self.full_scale = get_integer_range(node.weight_bits)[1]
        self._per_output_shape = (len(node.weights), *[1] * (node.weights.ndim - 1))
        self.weight = nn.Parameter(convert_to_tensor(node.weights))
        self.zero_point = nn.Parameter(self._broadcast_to_outputs(node.zero_point), False)
        read_bound = self.full_scale + 1 if node.read_bound is None else node.read_bound
        self.register_buffer("read_bound", self._broadcast_to_outputs(np.asarray(read_bound)))
        self.register_buffer("stored_weight", convert_to_tensor(node.weights))
        zero_point_range = torch.tensor(get_integer_range(node.weight_bits), dtype=torch.float32)
        bounds = zero_point_range.repeat(*self._per_output_shape, 1).movedim(-1, 0)
        self.register_buffer("zero_point_bounds", bounds, persistent=False)
        for name in ("low", "high", "noise_deviation", "stuck", "bit_faults"):
            self.register_buffer(name, None, persistent=False)

    def _broadcast_to_outputs(self, values: np.ndarray) -> Tensor:
        shape = self._per_output_shape
        return convert_to_tensor(np.broadcast_to(values, shape[:1]).reshape(shape))

    @torch.no_grad()
    def set_faults(self, faults: LayerFaults) -> None:
        """Replace the faults. A weight that is no longer stuck starts from its stuck value."""
        device, bound = self.weight.device, self.read_bound
        is_stuck = faults.stuck_mask == WHOLE_WEIGHT
        if self.low is not None:
            self.stored_weight = torch.where(self.stuck, self.stored_weight, self.weight)
        self.stuck = torch.from_numpy(is_stuck).to(device)
        stuck_value = convert_to_tensor(faults.stuck_value).to(device)
        minimum = self.stored_weight.clamp(max=-self.full_scale)
        self.low = torch.where(self.stuck, stuck_value, minimum).clamp(-bound, bound)
        self.high = torch.where(self.stuck, stuck_value, self.full_scale).clamp(-bound, bound)
        self.noise_deviation = self.bit_faults = None
        if faults.noisy is not None:
            deviation = faults.sigma * self.full_scale
            self.noise_deviation = convert_to_tensor(faults.noisy).to(device) * deviation
        flip_mask = np.zeros_like(is_stuck) if faults.flip_mask is None else faults.flip_mask
        if (indices := np.flatnonzero((faults.stuck_mask | flip_mask != 0) & ~is_stuck)).size:
            masks = (
                mask.flat[indices] for mask in (faults.stuck_mask, faults.stuck_value, flip_mask)
            )
            self.bit_faults = torch.from_numpy(np.stack([indices, *masks])).to(device)
        self.clamp_parameters()

    @torch.no_grad()
    def clamp_parameters(self) -> None:
        self.weight.clamp_(self.low, self.high)
        if self.zero_point.requires_grad:
            self.zero_point.clamp_(*self.zero_point_bounds)

    @torch.no_grad()
    def pin_zero_points(self, is_pinned: np.ndarray) -> None:
        """Keep the present zero points of these outputs."""
        mask = self._broadcast_to_outputs(is_pinned).to(self.weight.device, torch.bool)
        self.zero_point_bounds = torch.where(mask, self.zero_point, self.zero_point_bounds)

    @torch.no_grad()
    def compute_row_means(self) -> Tensor:
        """The mean of each output's weights as read, minus the zero point."""
        return self._average_rows(self.compute_centred_weights())

    def _average_rows(self, weights: Tensor) -> Tensor:
        return weights.flatten(1).mean(1).view(self._per_output_shape)

    def compute_centred_weights(self) -> Tensor:
        """w' − zero_point, with new noise on the noisy weights, or the mean of resampled maps."""
        weights: Tensor = self.weight
        if self.resampler is not None:
            nominal_ratio = self.resampler.interpolate_ratio(NOMINAL_POSITION)
            weights = self.resampler.compute_expected_weights(weights, nominal_ratio)
        elif self.noise_deviation is not None or self.bit_faults is not None:
            weights = weights.clone()
            self._apply_read_faults(weights.detach())
        return self._subtract_zero_point(weights, self.zero_point)

    def _subtract_zero_point(self, weights: Tensor, zero_point: Tensor) -> Tensor:
        negated = -zero_point
        if self.quantize:
            negated.detach().round_()
        centred = weights + negated
        if self.quantize:
            centred.detach().round_()
        return centred

    def _apply_read_faults(self, weights: Tensor) -> None:
        if self.noise_deviation is not None:
            weights.addcmul_(torch.randn_like(weights), self.noise_deviation)
            weights.clamp_(self.low, self.high)
        if self.bit_faults is not None:
            indices, mask, value, flip_mask = self.bit_faults
            flat = weights.view(-1)
            codes = flat[indices].round().long() ^ flip_mask
            flat[indices] = (codes & ~mask | value & mask).float()
            weights.clamp_(-self.read_bound, self.read_bound)

    def forward(self, values: Tensor) -> Tensor:
        return self.compute_sums(values, self.compute_centred_weights())

    def compute_resampled_sums(
        self, values: Tensor, position: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """The sums under a new map, and how far that map moves each output's mean.

        Over a range of ratios the zero point follows the ratio, as it does after `calibrate`.
        """
        resampler, zero_point = self.resampler, self.zero_point
        assert resampler is not None
        ratio = resampler.interpolate_ratio(position)
        weights = resampler.draw_weights(self.weight, ratio)
        expected = resampler.compute_expected_weights(self.weight.detach(), ratio)
        centre: Tensor = zero_point
        if isinstance(ratio, Tensor):
            nominal_ratio = resampler.interpolate_ratio(NOMINAL_POSITION)
            nominal = resampler.compute_expected_weights(self.weight.detach(), nominal_ratio)
            centre = zero_point + self._average_rows(expected - nominal)
        sums = self.compute_sums(values, self._subtract_zero_point(weights, centre))
        mean_input = values.mean(0, keepdim=True, dtype=torch.float32)
        shifts = self.compute_sums(mean_input, weights.detach() - expected)
        return sums, shifts.float().reshape(len(weights), -1).mean(1)

    def compute_sums(self, values: Tensor, weights: Tensor) -> Tensor:
        node = self.node
        dtype = self.product_dtype if self.training else values.dtype
        if node.is_dense:
            sums = functional.linear(values.flatten(1).to(dtype), weights.to(dtype))
        else:
            values = values.to(dtype).contiguous(memory_format=torch.channels_last)
            sums = functional.conv2d(
                values, weights.to(dtype), None, node.stride, node.padding, groups=node.groups
            ).contiguous(memory_format=torch.channels_last)
            if dtype == torch.float64:
                sums.detach().round_()  # cuDNN may choose an FFT, whose sums are not integers
        return sums.to(self.sum_dtype) if self.training else sums

    def export_node(self) -> Synapse:
        """The node without its faults."""
        read_bound = convert_to_integers(self.read_bound).ravel()
        is_bounded = (read_bound <= self.full_scale).any()
        return replace(
            self.node,
            weights=convert_to_integers(torch.where(self.stuck, self.stored_weight, self.weight)),
            zero_point=collapse_uniform(convert_to_integers(self.zero_point).ravel()),
            read_bound=read_bound.clip(max=self.full_scale) if is_bounded else None,
            stuck_mask=None,
            stuck_value=None,
        )

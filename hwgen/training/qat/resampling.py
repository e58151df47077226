"""A new random fault map for each batch, drawn on the training device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hwgen.network.nodes import get_integer_range

NOMINAL_POSITION = 0.5
# Flipping every bit would take infinitely many hits.
_MAX_FLIP_RATIO = 0.999
_POISSON_DEVIATIONS = 6


@dataclass(frozen=True, kw_only=True)
class FaultResampler:
    """One layer's fault model. Each weight, or each bit for `ber`, fails independently."""

    kind: str
    ratio_range: tuple[float, float]
    weight_bits: int
    sa0_fraction: float
    sigma: float

    @property
    def full_scale(self) -> int:
        return get_integer_range(self.weight_bits)[1]

    def interpolate_ratio(self, position: Tensor | float) -> Tensor | float:
        """The ratio at `position`, which runs from 0 to 1 over `ratio_range`."""
        low, high = self.ratio_range
        return low if low == high else low + (high - low) * position

    def compute_expected_weights(self, weights: Tensor, ratio: Tensor | float) -> Tensor:
        """The mean of `draw_weights` over all maps."""
        if self.kind == "ber":
            # The place values of a two's complement number sum to −1.
            return weights * (1 - 2 * ratio) - ratio
        if self.kind == "rwf":
            return weights
        stuck_mean = (1 - 2 * self.sa0_fraction) * self.full_scale if self.kind == "saf" else 0
        return weights * (1 - ratio) + ratio * stuck_mean

    def draw_weights(self, weights: Tensor, ratio: Tensor | float) -> Tensor:
        """`weights` as read through a new map. A stuck weight has no gradient."""
        if self.kind == "ber":
            codes = weights.detach().round().short()
            return weights + ((codes ^ self._draw_flip_masks(weights, ratio)).float() - codes)
        uniform, full_scale = torch.rand_like(weights), self.full_scale
        if self.kind == "saf":
            is_sa1 = torch.ge(uniform, ratio * self.sa0_fraction, out=torch.empty_like(uniform))
            faulty = is_sa1.mul_(2 * full_scale).sub_(full_scale)
        elif self.kind == "cef":
            faulty = (uniform * (2 * full_scale)).div_(ratio).sub_(full_scale)
        else:
            noise = torch.randn_like(weights).mul_(self.sigma * full_scale)
            faulty = (weights + noise).clamp(-full_scale, full_scale)
        return torch.where(uniform < ratio, faulty, weights)

    def _draw_flip_masks(self, weights: Tensor, ratio: Tensor | float) -> Tensor:
        """Sign-extended masks, so that an exclusive or with one gives a sign-extended weight.

        A Poisson number of hits on random bits flips each bit independently, and takes far fewer
        random numbers than one per bit. The number of draws is fixed, as a CUDA graph needs.
        """
        device, bit_count = weights.device, self.weight_bits * weights.numel()
        max_mean = -math.log1p(-min(self.ratio_range[1], _MAX_FLIP_RATIO)) * bit_count
        draw_count = math.ceil(max_mean + _POISSON_DEVIATIONS * (math.sqrt(max_mean) + 1))
        flip_ratio = (weights.new_zeros(()) + ratio).clamp(max=_MAX_FLIP_RATIO)
        hit_count = torch.poisson(-torch.log1p(-flip_ratio) * bit_count)
        indices = torch.randint(bit_count, (draw_count,), device=device)
        # The draws that are not hits go to one further element.
        indices = torch.where(torch.arange(draw_count, device=device) < hit_count, indices, -1)
        flips = torch.zeros(bit_count + 1, dtype=torch.int16, device=device)
        planes = flips.index_fill_(0, indices, 1)[:-1].view(self.weight_bits, *weights.shape)
        masks = -planes[-1]
        for bit in reversed(range(self.weight_bits - 1)):
            masks = torch.add(planes[bit], masks, alpha=2)
        return masks

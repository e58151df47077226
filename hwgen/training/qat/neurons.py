"""A differentiable `Neuron`: integer dynamics forward, SpikingJelly's ATan surrogate backward."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from spikingjelly.activation_based.surrogate import atan_backward
from torch import Tensor, nn
from torch.nn import functional

from hwgen.network.nodes import Neuron
from hwgen.training.qat.tensors import convert_to_integers, convert_to_tensor

# SpikingJelly's default, for potentials measured in thresholds.
SURROGATE_ALPHA = 2.0
_THRESHOLD_FACTOR_RANGE = (0.2, 3.0)

# A value that all neurons share is a Python float, because broadcasting slows CUDA kernels.
Operand = Tensor | float


class QatNeuron(nn.Module):
    """Takes and returns [step·sample, ...] values, with the steps in order.

    `threshold_factor` multiplies the node's thresholds, once a mitigation has created it.
    While `is_graded`, a single step outputs a ramp from 0 to 1 that is 0.5 at the threshold.
    """

    threshold_factor: nn.Parameter | None

    def __init__(self, node: Neuron, *, quantize: bool) -> None:
        super().__init__()
        self.node, self.quantize = node, quantize
        self.is_graded = False
        self.unit = max(1.0, float(np.abs(node.threshold).mean()))
        self.register_parameter("threshold_factor", None)
        self._shared_values: dict[str, float] = {}
        decay = node.decay / 2**node.decay_shift
        arrays = {"threshold": node.threshold, "decay": decay, "reset_value": node.reset_value}
        for name, values in arrays.items():
            self.register_buffer(name, convert_to_tensor(values))
            if values.min() == values.max():
                self._shared_values[name] = float(values.min())

    def get_operand(self, name: str, dtype: torch.dtype) -> Operand:
        if name in self._shared_values:
            return self._shared_values[name]
        return self.get_buffer(name).to(dtype)

    def add_threshold_factor(self, *, trainable: bool) -> nn.Parameter:
        if self.threshold_factor is None:
            self.threshold_factor = nn.Parameter(self.get_buffer("decay").new_ones(()), trainable)
        return self.threshold_factor

    def compute_threshold(self, dtype: torch.dtype) -> Operand:
        if self.threshold_factor is None:
            return self.get_operand("threshold", dtype)
        threshold = self.get_buffer("threshold") * self.threshold_factor
        if self.quantize:
            threshold.detach().round_().clamp_(*self.node.membrane_range)
        return threshold.to(dtype)

    @torch.no_grad()
    def clamp_parameters(self) -> None:
        if self.threshold_factor is not None:
            self.threshold_factor.clamp_(*_THRESHOLD_FACTOR_RANGE)

    @property
    def can_pool_potentials(self) -> bool:
        """Whether a window's largest spike is the spike of its largest potential."""
        return self.node.emits == "spikes" and self.node.threshold.shape[1:] in ((), (1, 1))

    def can_pool_currents(self, step_count: int, is_constant: bool) -> bool:
        """Whether each step's spike is monotonic in one current, so that pooling may come first."""
        node = self.node
        is_per_channel = all(
            getattr(node, field).shape[1:] in ((), (1, 1)) for field in node.get_stored_bits()
        )
        return (
            is_per_channel
            and (node.emits, node.late_reset, node.max_spikes) == ("spikes", False, 1)
            and node.threshold.min() > 0
            and node.reset_value.min() >= 0
            and step_count <= (2 if is_constant else 1)
        )

    def integrate_currents(
        self,
        currents: Tensor,
        potential: Tensor | None,
        step_count: int,
        *,
        is_constant: bool = False,
        returns_state: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Each step's charged potential and, with `returns_state`, the one stored after the last.

        With `is_constant`, `currents` holds one step, which all `step_count` steps receive.
        """
        return _Integration.apply(currents, potential, self, step_count, is_constant, returns_state)

    def forward(self, charged: Tensor) -> Tensor:
        """The node's output for charged potentials.

        They are not yet saturated, so that a neuron far from its threshold has no gradient.
        """
        if self.node.emits == "membrane":
            output = charged.clone()
            if self.quantize:
                output.detach().clamp_(*self.node.membrane_range)
            return output
        threshold = self.compute_threshold(charged.dtype)
        if self.is_graded and self.training:
            return functional.hardtanh(charged / (2 * threshold), 0, 1)
        return _Firing.apply(charged, threshold, self)

    def count_spikes(self, potential: Tensor, threshold: Operand) -> Tensor:
        node = self.node
        # Saturation changes the result only for several spikes, or for the lowest threshold.
        if self.quantize and (node.max_spikes > 1 or node.threshold.min() <= 0):
            potential = potential.clamp(*node.membrane_range)
        # Comparing into floats is vectorised; comparing into booleans and converting them is not.
        fired = torch.ge(potential, threshold, out=torch.empty_like(potential))
        if node.max_spikes == 1:
            return fired
        thresholds = torch.zeros_like(potential).add_(threshold)
        counts = potential.div(thresholds, rounding_mode="floor").clamp_(max=node.max_spikes)
        return counts.masked_fill_(thresholds <= 0, node.max_spikes).mul_(fired)

    def apply_reset(self, target: Tensor, potential: Tensor, threshold: Operand) -> Tensor | None:
        """Reset `target` in place where `potential` fires.

        Returns the derivative of the result with respect to `target`, or None where that is 1.
        """
        if self.node.reset == "subtract":
            target.sub_(self.count_spikes(potential, threshold).mul_(threshold))
        if self.node.reset != "value":
            return None
        silent = torch.lt(potential, threshold, out=torch.empty_like(potential))
        target.mul_(silent)
        if self.node.reset_value.any():
            target.add_((1 - silent).mul_(self.get_operand("reset_value", target.dtype)))
        return silent

    def export_node(self) -> Neuron:
        threshold = self.compute_threshold(torch.float32)
        if isinstance(threshold, float):
            return self.node
        return replace(self.node, threshold=convert_to_integers(threshold))


class _Integration(torch.autograd.Function):
    """All steps as one node of the autograd graph, in place, and with the reset detached."""

    @staticmethod
    def forward(
        ctx: Any,
        currents: Tensor,
        potential: Tensor | None,
        neuron: QatNeuron,
        step_count: int,
        is_constant: bool,
        returns_state: bool,
    ) -> tuple[Tensor, Tensor | None]:
        node, dtype = neuron.node, currents.dtype
        threshold, decay = neuron.compute_threshold(dtype), neuron.get_operand("decay", dtype)
        ctx.decay = None if isinstance(decay, float) and decay == 1 else decay
        step_currents = [currents] * step_count if is_constant else currents.chunk(step_count)
        output = _allocate_steps(step_currents[0], step_count)
        if potential is None and node.late_reset:
            potential = torch.zeros_like(step_currents[0])
        reset_masks = []
        for step, charged in enumerate(output.detach().chunk(step_count)):
            reset_mask = None
            if potential is None:
                charged.copy_(step_currents[step])
            else:
                leaked = potential
                if ctx.decay is not None:
                    leaked = torch.mul(potential, decay, out=charged)
                    if neuron.quantize:
                        leaked.floor_()
                torch.add(leaked, step_currents[step], out=charged)
                if node.late_reset:
                    reset_mask = neuron.apply_reset(charged, potential, threshold)
            if returns_state or step < step_count - 1:
                bounds = node.membrane_range
                potential = charged.clamp(*bounds) if neuron.quantize else charged.clone()
                if not node.late_reset:
                    reset_mask = neuron.apply_reset(potential, potential, threshold)
                    if neuron.quantize and node.reset == "subtract":
                        potential.clamp_(*bounds)
            reset_masks.append(reset_mask)
        ctx.save_for_backward(*reset_masks)
        ctx.node, ctx.is_constant = node, is_constant
        ctx.set_materialize_grads(False)
        return output, potential if returns_state else None

    @staticmethod
    def backward(
        ctx: Any, gradients: Tensor | None, state_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        reset_masks = ctx.saved_tensors
        if gradients is None:
            assert state_gradient is not None
            gradients = _allocate_steps(state_gradient, len(reset_masks)).zero_()
        elif ctx.node.emits == "membrane":
            # The surrogate returns a new tensor, but this one may be shared with another branch.
            gradients = gradients.clone()
        step_gradients = gradients.chunk(len(reset_masks))
        for step in reversed(range(len(reset_masks))):
            gradient, reset_mask = step_gradients[step], reset_masks[step]
            if state_gradient is not None:
                if reset_mask is None or ctx.node.late_reset:
                    gradient.add_(state_gradient)
                else:
                    gradient.addcmul_(state_gradient, reset_mask)
            if reset_mask is not None and ctx.node.late_reset:
                gradient.mul_(reset_mask)
            state_gradient = None
            if step or ctx.needs_input_grad[1]:
                state_gradient = gradient if ctx.decay is None else gradient * ctx.decay
        if ctx.is_constant:
            gradients = sum(step_gradients[1:], step_gradients[0])
        return gradients, state_gradient, None, None, None, None


class _Firing(torch.autograd.Function):
    """Spikes forward. Backward, the surrogate at the nearest multiple of the threshold."""

    @staticmethod
    def forward(ctx: Any, charged: Tensor, threshold: Operand, neuron: QatNeuron) -> Tensor:
        ctx.save_for_backward(charged)
        ctx.neuron = neuron
        ctx.threshold = threshold.detach() if isinstance(threshold, Tensor) else threshold
        return neuron.count_spikes(charged, threshold)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        (charged,), neuron, boundary = ctx.saved_tensors, ctx.neuron, ctx.threshold
        if (max_spikes := neuron.node.max_spikes) > 1:
            boundary = (charged / boundary).nan_to_num_().round_().clamp_(1, max_spikes) * boundary
        gradients = atan_backward(gradients, charged - boundary, SURROGATE_ALPHA / neuron.unit)[0]
        if ctx.needs_input_grad[1]:
            return gradients, -gradients.sum_to_size(ctx.threshold.shape), None
        return gradients, None, None


def _allocate_steps(values: Tensor, step_count: int) -> Tensor:
    layout = torch.channels_last if values.dim() == 4 else torch.contiguous_format
    shape = (step_count * len(values), *values.shape[1:])
    return torch.empty(shape, dtype=values.dtype, device=values.device, memory_format=layout)

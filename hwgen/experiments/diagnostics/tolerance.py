"""The fault ratio that a layer tolerates before its neurons leave the gradient corridor.

Weights are on [−1, 1], and potentials are in thresholds, as in the input fragmentation paper.
"""

import math

import numpy as np
import torch
from torch.nn import functional

from hwgen.faults.spec import FaultSpec
from hwgen.network.nodes import Synapse, get_integer_range
from hwgen.training.qat.neurons import SURROGATE_ALPHA

_STUCK_MEAN = 1 - 2 * FaultSpec.sa0_fraction


def compute_corridor_width(floor: float) -> float:
    """δ: within it of the threshold, the ATan surrogate is at least `floor` of its peak."""
    return 2 / (math.pi * SURROGATE_ALPHA) * math.sqrt(1 / floor - 1)


class ToleranceEstimator:
    """Collects a layer's inputs. A potential lies gain·(w·x) + `margin` from its threshold."""

    def __init__(self, node: Synapse, gain: np.ndarray, margin: np.ndarray) -> None:
        self._node, self._gain, self._margin = node, gain, margin
        self._is_fault_free = (
            np.ones(node.weights.shape) if node.stuck_mask is None else node.stuck_mask == 0
        )
        self._weights = node.weights / get_integer_range(node.weight_bits)[1]
        # The mean and the mean square of a stuck-at fault's change to each fault-free weight.
        change = self._is_fault_free * (_STUCK_MEAN - self._weights)
        square = self._is_fault_free * (1 - 2 * _STUCK_MEAN * self._weights + self._weights**2)
        self._change = torch.from_numpy(change).float()
        self._squared_changes = np.stack([square, change**2]).reshape(2, len(change), -1)
        self._energy = np.zeros(self._squared_changes.shape[1:])  # Σ x², by output and input
        self._shift = np.zeros(len(change))
        self._count = 0

    def add_inputs(self, inputs: torch.Tensor) -> None:
        """Accumulate the moments of [sample, *shape] inputs."""
        node, squares = self._node, inputs.square().sum(0, keepdim=True)
        if node.is_dense:
            shifts = functional.linear(inputs.flatten(1), self._change).square().sum(0)
            energy = squares.flatten()
        else:
            stride, padding = node.stride, node.padding
            sums = functional.conv2d(
                inputs, self._change, None, stride, padding, groups=node.groups
            )
            shifts = sums.square().sum(0).mean((1, 2))
            energy = functional.unfold(squares, node.kernel, padding=padding, stride=stride)[
                0
            ].mean(1)
        self._shift += shifts.numpy()
        by_group = energy.numpy().reshape(node.groups, -1)
        self._energy += by_group.repeat(len(self._energy) // node.groups, axis=0)
        self._count += len(inputs)

    def compute_bounds(self, width: float) -> dict[str, float]:
        """App. F's tolerable fault ratios for the median neuron, by equations 51 to 59.

        α is the inputs' measured RMS norm. `bound_worst` holds for faults at any positions.
        """
        is_fault_free = self._is_fault_free.reshape(len(self._gain), -1)
        size, squares = is_fault_free.shape[1], self._weights.reshape(is_fault_free.shape) ** 2
        # A stuck synapse has no original weight, so the fault-free ones represent it.
        norms = (
            size * (squares * is_fault_free).sum(axis=1) / np.maximum(is_fault_free.sum(axis=1), 1)
        )
        sensitivity = self._gain**2 * self._energy.sum(axis=1) / self._count
        slack = (
            np.maximum(width - abs(self._margin), 0) ** 2 / np.maximum(sensitivity, 1e-30) - norms
        )
        growths = {
            "bound_saf": size - norms,
            "bound_rwf": size * FaultSpec.sigma**2,
            "bound_cef": size / 3 - norms,
            "bound_worst": size,
        }
        return {
            name: float(np.median(np.clip(slack / np.maximum(growth, 1e-9), 0, 1)))
            for name, growth in growths.items()
        }

    def compute_drift_ratio(self, width: float) -> float:
        """The ratio ρ of new, random stuck-at faults that moves the potentials by `width` RMS.

        With d = ŵ − w at a stuck synapse, E[Δz²] = ρ·Σ E[d²]x² + ρ²·((Σ E[d]x)² − Σ E[d]²x²).
        """
        second_moments, diagonal = (self._squared_changes * self._energy).sum(axis=2)
        linear, quadratic = (
            float(np.mean(self._gain**2 * term)) / self._count
            for term in (second_moments, self._shift - diagonal)
        )
        roots = np.roots([quadratic, linear, -(width**2)])
        return float(min([1, *(root.real for root in roots if not root.imag and root.real > 0)]))

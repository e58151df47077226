"""A loss term that limits the input density of the hidden layers."""

import torch
from torch import Tensor, nn

from hwgen.errors import HwgenError
from hwgen.network.graph import Network
from hwgen.network.nodes import Neuron, Synapse
from hwgen.training.qat.model import Taps

# The limit falls from 3 times the target to the target over this fraction of the training.
_RAMP_FRACTION = 0.3
_INITIAL_SLACK = 2.0
# A proportional-integral controller sets the term's coefficient from the relative excess.
_PROPORTIONAL_GAIN = 0.1
_INTEGRAL_GAIN = 3.0


def list_spiking_synapses(network: Network) -> list[Synapse]:
    """The synapses whose inputs are spikes or counts of them, and so can be made sparse."""
    spiking: set[str] = set()
    for node in network.nodes:
        if network.types[node.name].low == 0 and (
            isinstance(node, Neuron) or node.is_time_dependent or spiking.intersection(node.sources)
        ):
            spiking.add(node.name)
    return [node for node in network.synapses if node.source in spiking]


class DensityConstraint(nn.Module):
    """Keeps the mean input density at or below `target`, with each layer weighted by operations."""

    multiplier: Tensor

    def __init__(self, network: Network, target: float) -> None:
        super().__init__()
        self.network, self.target = network, target
        operations: dict[str, int] = {}
        for node in list_spiking_synapses(network):
            count = network.types[node.name].size * node.weights[0].size
            operations[node.source] = operations.get(node.source, 0) + count
        if not operations:
            raise HwgenError(f"spike_density={target} needs a layer whose inputs are spikes")
        self.weights = {
            name: count / sum(operations.values()) for name, count in operations.items()
        }
        self.register_buffer("multiplier", torch.zeros(()))

    def forward(self, taps: Taps, progress: Tensor, step_count: int) -> Tensor:
        """The loss term at `progress`, from 0 to 1, of a run of `step_count` optimiser steps."""
        density = sum(
            weight * self._mark_nonzero(name, taps[name]).mean(dtype=torch.float32)
            for name, weight in self.weights.items()
        )
        limit = self.target * (1 + _INITIAL_SLACK * (1 - progress / _RAMP_FRACTION).clamp(min=0))
        ratio = density / limit
        excess = ratio.detach() - 1
        self.multiplier.add_(excess, alpha=_INTEGRAL_GAIN / step_count).clamp_(min=0)
        return (self.multiplier + _PROPORTIONAL_GAIN * excess).clamp(min=0) * ratio

    def _mark_nonzero(self, name: str, values: Tensor) -> Tensor:
        if self.network.types[name].is_spikes:
            return values
        return values + (values.clamp(max=1) - values).detach()

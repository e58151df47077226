"""The differentiable form of any integer network."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwgen.faults import FaultMap
from hwgen.network.graph import Network
from hwgen.network.nodes import (
    INPUT,
    BinaryNode,
    Delay,
    Guard,
    Neuron,
    Node,
    Pool,
    Remap,
    Scale,
    StepScale,
    Synapse,
)
from hwgen.training.qat.neurons import QatNeuron
from hwgen.training.qat.resampling import NOMINAL_POSITION
from hwgen.training.qat.routing import QatRemap, apply_binary, apply_pool
from hwgen.training.qat.scales import FixedScale, FixedStepScale, NormalisedScale, QatGuard
from hwgen.training.qat.synapses import QatSynapse

Taps = dict[str, Tensor]
NodeModule = (
    QatSynapse | QatNeuron | FixedScale | NormalisedScale | FixedStepScale | QatGuard | QatRemap
)
_Module = TypeVar("_Module", bound=nn.Module)

# Below this many weights, converting to bfloat16 costs more than it saves.
_MIN_BFLOAT16_WEIGHTS = 1 << 15
# Over more steps, the rounding errors of bfloat16 potentials would accumulate.
_MAX_BFLOAT16_STEPS = 8


@dataclass
class _ForwardState:
    """What one call of `QatModel.forward` carries from node to node, and from step to step."""

    sample_count: int
    fuses_pools: bool
    ratio_position: Tensor | float
    history: list[Taps] = field(default_factory=list)
    potentials: dict[str, Tensor | None] = field(default_factory=dict)
    mean_shifts: Taps = field(default_factory=dict)
    fused_pools: set[str] = field(default_factory=set)


class QatModel(nn.Module):
    """Computes in floating point what the reference does, in the same integer units.

    In evaluation mode it is exact while every value fits the mantissa of the input's dtype.
    Gradients pass straight through each rounding, and through spikes by a surrogate. The Scale
    nodes named in `normalised` become batch norm. Without `quantize` it is a float network, and
    without `spiking` each neuron is a ReLU.
    """

    def __init__(
        self,
        network: Network,
        *,
        normalised: Collection[str] = (),
        dropout: Mapping[str, float] | None = None,
        quantize: bool = True,
        spiking: bool = True,
    ) -> None:
        super().__init__()
        self.network, self.spiking, self.dropout = network, spiking, dict(dropout or {})
        self.is_stepwise = any(isinstance(node, Delay) for node in network.nodes)
        self.node_modules = {
            node.name: module
            for node in network.nodes
            if (module := _create_module(node, network, node.name in normalised, quantize))
        }
        # A ModuleDict would refuse the names with dots that imported networks have.
        self._module_list = nn.ModuleList(self.node_modules.values())
        self.synapses = self.select_modules(QatSynapse)
        self.neurons = self.select_modules(QatNeuron)
        self.normalised = self.select_modules(NormalisedScale)
        for scale in self.normalised.values():
            scale.is_frozen = self.is_stepwise  # one step's statistics are not those of all steps
        self.set_faults(FaultMap.from_network(network))

    def select_modules(self, module_class: type[_Module]) -> dict[str, _Module]:
        modules = self.node_modules.items()
        return {name: module for name, module in modules if isinstance(module, module_class)}

    def set_faults(self, faults: FaultMap) -> None:
        self.faults = faults
        for name, synapse in self.synapses.items():
            synapse.set_faults(faults.layers[name])

    def enable_bfloat16(self) -> None:
        """Train large layers in bfloat16, which is exact for 8-bit operands and rounds each sum."""
        synapses = self.synapses.values()
        large = [synapse for synapse in synapses if synapse.weight.numel() >= _MIN_BFLOAT16_WEIGHTS]
        for synapse in large:
            synapse.product_dtype = torch.bfloat16
        has_large_kernel = any(not synapse.node.is_dense for synapse in large)
        if has_large_kernel and self.network.steps <= _MAX_BFLOAT16_STEPS:
            # Feature maps dominate the memory traffic, so they stay in bfloat16 between layers.
            for synapse in synapses:
                if not synapse.node.is_dense:
                    synapse.product_dtype = synapse.sum_dtype = torch.bfloat16

    def clamp_parameters(self) -> None:
        for synapse in self.synapses.values():
            synapse.clamp_parameters()
        for neuron in self.neurons.values():
            neuron.clamp_parameters()

    def export_network(self) -> Network:
        """The integer network with the trained values and the faults."""
        nodes = (module.export_node() for module in self.node_modules.values())
        return self.faults.apply(self.network.with_nodes(*nodes))

    def forward(
        self,
        frames: Tensor,
        taps: Taps | None = None,
        step_count: int | None = None,
        tap_names: Sequence[str] | None = None,
    ) -> Tensor:
        """The [step, sample, ...] output for [sample, frame, ...] inputs.

        `taps` receives the [step, sample, ...] values of the nodes `tap_names`, or of all nodes. A
        node that is constant over time has one step. `step_count` ends the run early.
        """
        network = self.network
        step_count = (step_count or network.steps) if self.spiking else frames.shape[1]
        frames = frames[:, :step_count].transpose(0, 1)
        names = [] if taps is None else tap_names or [INPUT, *network.by_name]
        has_range = any(
            synapse.resampler and len(set(synapse.resampler.ratio_range)) > 1
            for synapse in self.synapses.values()
        )
        state = _ForwardState(
            sample_count=frames.shape[1],
            fuses_pools=not self.is_stepwise and (taps is None or tap_names is not None),
            ratio_position=torch.rand((), device=frames.device)
            if has_range and self.training
            else NOMINAL_POSITION,
        )
        if self.is_stepwise:
            for step in range(step_count):
                inputs = frames[step % len(frames)]
                state.history.append(self._run_nodes(inputs, range(step, step + 1), state))
            values = {
                name: torch.cat([outputs[name] for outputs in state.history])
                for name in (*names, network.output)
            }
        else:
            values = self._run_nodes(frames.flatten(0, 1), range(step_count), state)
        if taps is not None:
            taps.update({n: values[n].unflatten(0, (-1, state.sample_count)) for n in names})
        output = values[network.output].unflatten(0, (-1, state.sample_count)).to(frames.dtype)
        return output.expand(step_count, *output.shape[1:])

    def _run_nodes(self, inputs: Tensor, steps: range, state: _ForwardState) -> Taps:
        """Every node's [step·sample, ...] values, for all of `steps` at once."""
        values = {INPUT: self._apply_dropout(INPUT, inputs)}
        for node in self.network.nodes:
            if not isinstance(node, Delay):
                result = self._run_node(node, values, steps, state)
            elif node.steps <= steps.start:
                result = state.history[-node.steps][node.source]
            else:
                result = inputs.new_zeros(state.sample_count, *node.shape)
            values[node.name] = self._apply_dropout(node.name, result)
        return values

    def _run_node(self, node: Node, values: Taps, steps: range, state: _ForwardState) -> Tensor:
        source = values[node.source]
        if isinstance(node, Pool):
            return source if node.name in state.fused_pools else apply_pool(node, source)
        if isinstance(node, BinaryNode):
            return apply_binary(node, source, values[node.other])
        match module := self.node_modules[node.name]:
            case QatNeuron():
                return self._run_neuron(module, source, len(steps), state)
            case QatSynapse() if module.resampler is not None:
                sums, shift = module.compute_resampled_sums(source, state.ratio_position)
                state.mean_shifts[node.name] = shift
                return sums
            case NormalisedScale():
                return module(source, state.mean_shifts.get(node.source))
            case FixedStepScale():
                return module(source.unflatten(0, (-1, state.sample_count)), steps)
        return module(source)

    def _run_neuron(
        self, neuron: QatNeuron, currents: Tensor, step_count: int, state: _ForwardState
    ) -> Tensor:
        """Fire after a max pool that follows the neuron, where that gives the same spikes.

        The gradient then reaches the neuron nearest to firing, and not the first of several ties.
        """
        if not self.spiking:
            return currents.relu() / neuron.unit
        name, is_constant = neuron.node.name, len(currents) == state.sample_count
        pool = self._find_max_pool(name) if state.fuses_pools else None
        if pool and neuron.can_pool_currents(step_count, is_constant):
            currents = apply_pool(pool, currents)
            state.fused_pools.add(pool.name)
        charged, state.potentials[name] = neuron.integrate_currents(
            currents,
            state.potentials.get(name),
            step_count,
            is_constant=is_constant,
            returns_state=self.is_stepwise,
        )
        if pool and neuron.can_pool_potentials and pool.name not in state.fused_pools:
            charged = apply_pool(pool, charged)
            state.fused_pools.add(pool.name)
        return neuron(charged)

    def _find_max_pool(self, name: str) -> Pool | None:
        match self.network.consumers[name]:
            case [Pool(kind="max") as pool] if name not in (*self.dropout, self.network.output):
                return pool
        return None

    def _apply_dropout(self, name: str, values: Tensor) -> Tensor:
        probability = self.dropout.get(name)
        return functional.dropout(values, probability) if probability and self.training else values

    @torch.no_grad()
    def update_statistics(self, batches: Iterable[Tensor]) -> None:
        """Store batch norm's statistics of `batches`, and switch to evaluation mode."""
        self.eval()
        if not self.normalised:
            return
        if self.is_stepwise:
            frames = torch.cat(list(batches))
            for scale in self.normalised.values():
                taps: Taps = {}
                self(frames, taps, tap_names=[scale.node.source])
                currents = taps[scale.node.source].flatten(0, 1)
                scale.variance, scale.mean = scale.compute_moments(currents)
            return
        for batch_count, frames in enumerate(batches, 1):
            for scale in self.normalised.values():
                scale.train().momentum = 1 / batch_count
            self(frames)
        for scale in self.normalised.values():
            scale.eval().momentum = 0


def _create_module(
    node: Node, network: Network, is_normalised: bool, quantize: bool
) -> NodeModule | None:
    """The module that holds a node's tensors, or None for a node that has none."""
    shape = network.types[node.name].shape
    match node:
        case Synapse():
            return QatSynapse(node, quantize=quantize)
        case Scale():
            scale_class = NormalisedScale if is_normalised else FixedScale
            return scale_class(node, shape, quantize=quantize)
        case StepScale():
            return FixedStepScale(node, shape, quantize=quantize)
        case Neuron():
            return QatNeuron(node, quantize=quantize)
        case Guard():
            return QatGuard(node)
        case Remap():
            return QatRemap(node)
        case Pool() | BinaryNode() | Delay():
            return None
    raise TypeError(f"{node.name}: {type(node).__name__} has no differentiable form")

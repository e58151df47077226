"""From a layer list to an untrained integer network."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network import nodes
from hwgen.network.graph import MAX_SYNAPSES, Network
from hwgen.network.nodes import INPUT, get_integer_range
from hwgen.network.nodes.elementwise import MAX_SCALE_SHIFT
from hwgen.network.ranges import TensorType
from hwgen.training import layers as specs

# A membrane wider than 14 bits adds headroom, not resolution, so gains stay within 16 bits.
_MAX_THRESHOLD_BITS = 12
# A typical learned gain has this many bits, which leaves headroom for a factor of 64.
_TYPICAL_GAIN_BITS = 9


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """What the options and the mitigations decide about a network."""

    class_count: int
    output_count: int  # differs from class_count when the classes are recoded
    weight_bits: int
    membrane_bits: int
    is_compensated: bool
    has_spiking_output: bool
    has_guards: bool = False
    # Receives the network's weight count so far, and the new layer's output count and fan-in.
    check_size: Callable[[int, int, int], None] | None = None


@dataclass(frozen=True)
class InitialNetwork:
    """`unit` is the integer current that represents 1.0, and `output_unit` the output that does."""

    network: Network
    unit: int
    output_unit: float
    normalised: tuple[str, ...]  # the Scale nodes that batch norm trains
    dropout: dict[str, float]


@dataclass(frozen=True)
class _LayerOutput:
    node: str
    unit: float
    name_prefix: str  # the prefix of the name of a neuron that follows
    is_flat: bool = False


@dataclass
class _NetworkBuilder:
    config: NetworkConfig
    unit: int
    rng: np.random.Generator
    types: dict[str, TensorType]
    node_list: list[nodes.Node] = field(default_factory=list)
    normalised: list[str] = field(default_factory=list)
    dropout: dict[str, float] = field(default_factory=dict)
    labels: dict[str, _LayerOutput] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add_layer(self, layer: specs.LayerSpec, previous: _LayerOutput) -> _LayerOutput:
        if layer.source is not None:
            previous = self._find_label(layer.source)
        match layer:
            case specs.InputSpec() if layer.size != self.types[INPUT].size:
                raise HwgenError(
                    f"takes {layer.size} inputs, and the data has {self.types[INPUT].size}"
                )
            case specs.DenseSpec() | specs.ConvSpec():
                previous = self._add_synapse(layer, previous)
            case specs.NeuronSpec():
                previous = self._add_neuron(layer, self._convert_to_current(previous))
            case specs.PoolSpec():
                previous = self._add_pool(layer, previous)
            case specs.AddSpec():
                previous = self._add_residual(previous, self._find_label(layer.other))
            case specs.DropoutSpec():
                self.dropout[previous.node] = layer.probability
            case specs.FlattenSpec():
                previous = replace(previous, is_flat=True)
        if layer.name is not None:
            self.labels[layer.name] = previous
        return previous

    def _find_label(self, label: str) -> _LayerOutput:
        if label not in self.labels:
            raise HwgenError(f"no earlier line has name={label}")
        return self.labels[label]

    def _create_numbered_name(self, name_prefix: str) -> str:
        self.counts[name_prefix] += 1
        return f"{name_prefix}{self.counts[name_prefix]}"

    def _create_suffixed_name(self, name_prefix: str, suffix: str) -> str:
        name = f"{name_prefix}_{suffix}"
        return f"{name}{len(self.node_list)}" if name in self.types else name

    def _append_node(self, node: nodes.Node) -> str:
        self.types[node.name] = node.infer_type(*(self.types[name] for name in node.sources))
        self.node_list.append(node)
        return node.name

    def _get_image_shape(self, previous: _LayerOutput) -> tuple[int, ...]:
        shape = self.types[previous.node].shape
        if previous.is_flat or len(shape) != 3:
            raise HwgenError("this layer needs an image, and gets a flat input")
        return shape

    def _add_synapse(
        self, layer: specs.DenseSpec | specs.ConvSpec, previous: _LayerOutput
    ) -> _LayerOutput:
        config, source = self.config, self.types[previous.node]
        shape: tuple[int, ...]
        window: dict[str, Any]
        if isinstance(layer, specs.DenseSpec):
            name, window = self._create_numbered_name("dense"), {}
            shape = (layer.size or config.output_count, source.size)
        else:
            name = self._create_numbered_name("conv")
            window = {"stride": layer.stride, "padding": layer.padding}
            shape = (layer.channels, self._get_image_shape(previous)[0], *layer.kernel)
        self.counts["synapses"] += math.prod(shape)
        if self.counts["synapses"] > MAX_SYNAPSES:
            raise HwgenError(f"a network has at most {MAX_SYNAPSES:,} synapses")
        full_scale, fan_in = get_integer_range(config.weight_bits)[1], math.prod(shape[1:])
        if config.check_size:
            config.check_size(self.counts["synapses"], shape[0], fan_in)
        limit = max(1, round(full_scale * (0.3 if config.is_compensated else fan_in**-0.5)))
        weights = self.rng.integers(-limit, limit + 1, shape, np.int16)
        self._append_node(
            nodes.Synapse(
                name=name,
                source=previous.node,
                weights=weights,
                weight_bits=config.weight_bits,
                **window,
            )
        )
        scale = f"{name}_scale"
        if config.is_compensated or window:
            # An estimate of the sums' deviation, which sets the gain's precision.
            deviation = full_scale * max(source.high, -source.low) * math.sqrt(fan_in) / 4
            shift = min(
                max(round(math.log2(deviation / self.unit)) + _TYPICAL_GAIN_BITS, 0),
                MAX_SCALE_SHIFT,
            )
            gain = max(1, round(self.unit / deviation * 2**shift))
            self._append_node(nodes.Scale(name=scale, source=name, gain=gain, shift=shift))
            self.normalised.append(scale)
        else:
            # A weight of 1 adds half a threshold, as in SpikingJelly's LIF with tau = 2.
            power = round(math.log2(self.unit / (2 * full_scale * previous.unit)))
            self._append_node(_create_fixed_scale(scale, name, 2.0**power))
        if config.has_guards:
            low, high = get_integer_range(32)
            scale = self._append_node(
                nodes.Guard(name=f"{name}_guard", source=scale, low=low, high=high)
            )
        return _LayerOutput(scale, self.unit, name)

    def _convert_to_current(
        self, previous: _LayerOutput, name_prefix: str | None = None
    ) -> _LayerOutput:
        if previous.unit == self.unit:
            return previous
        name = self._create_suffixed_name(name_prefix or previous.name_prefix, "scale")
        self._append_node(_create_fixed_scale(name, previous.node, self.unit / previous.unit))
        return replace(previous, node=name, unit=self.unit)

    def _add_neuron(self, layer: specs.NeuronSpec, previous: _LayerOutput) -> _LayerOutput:
        if layer.kind == "if" and layer.decay not in (None, 1):
            raise HwgenError("an `if` neuron has no decay; use lif")
        default_decay = 0.5 if layer.kind == "lif" else 1
        decay, decay_shift = _quantize_decay(default_decay if layer.decay is None else layer.decay)
        threshold = round(layer.threshold * self.unit)
        if abs(threshold / (layer.threshold * self.unit) - 1) > 0.05:
            raise HwgenError(
                f"threshold={layer.threshold:g} needs more than "
                f"membrane_bits={self.config.membrane_bits}"
            )
        neuron = nodes.Neuron(
            name=self._create_suffixed_name(previous.name_prefix, "neuron"),
            source=previous.node,
            membrane_bits=self.config.membrane_bits,
            threshold=threshold,
            decay=decay,
            decay_shift=decay_shift,
            reset="value" if layer.reset == "zero" else layer.reset,
            late_reset=layer.late,
        )
        return replace(previous, node=self._append_node(neuron), unit=1)

    def _add_pool(self, layer: specs.PoolSpec, previous: _LayerOutput) -> _LayerOutput:
        _, height, width = self._get_image_shape(previous)
        kernel = (height, width) if layer.kernel == "all" else layer.kernel
        pool = nodes.Pool(
            name=self._create_numbered_name("pool"),
            source=previous.node,
            kind="max" if layer.kind == "maxpool" else "sum",
            kernel=kernel,
            stride=layer.stride or kernel,
            padding=layer.padding,
        )
        divisor = math.prod(kernel) if layer.kind == "avgpool" else 1
        return _LayerOutput(self._append_node(pool), previous.unit * divisor, pool.name)

    def _add_residual(self, first: _LayerOutput, second: _LayerOutput) -> _LayerOutput:
        name = self._create_numbered_name("add")
        if first.unit != second.unit:
            first, second = (
                self._convert_to_current(previous, name) for previous in (first, second)
            )
        self._append_node(nodes.Add(name=name, source=first.node, other=second.node))
        return replace(first, node=name, name_prefix=name)


def build_network(
    layers: specs.LayerList,
    config: NetworkConfig,
    *,
    input_type: TensorType,
    input_unit: float,
    steps: int,
    constant_input: bool,
    seed: int,
) -> InitialNetwork:
    """The network with random weights. `input_unit` is the real value of an input of 1."""
    thresholds = [x.threshold for x in layers.values() if isinstance(x, specs.NeuronSpec)]
    threshold_bits = math.ceil(math.log2(max([1, *thresholds])))
    unit = 1 << max(min(config.membrane_bits - 2 - threshold_bits, _MAX_THRESHOLD_BITS), 0)
    builder = _NetworkBuilder(config, unit, np.random.default_rng([seed, 1]), {INPUT: input_type})
    previous = builder.labels[INPUT] = _LayerOutput(INPUT, 1 / input_unit, INPUT)
    last_dense = [layer for layer in layers.values() if isinstance(layer, specs.DenseSpec)][-1:]
    for location, layer in layers.items():
        if last_dense and layer is last_dense[0] and last_dense[0].size == config.class_count:
            layer = layer.model_copy(update={"size": config.output_count})
        try:
            previous = builder.add_layer(layer, previous)
        except HwgenError as error:
            raise HwgenError(f"{location}: {error}") from error
    if (size := builder.types[previous.node].size) != config.output_count:
        raise HwgenError(
            f"{location}: the network ends in {size} outputs, and needs {config.output_count}; "
            f"end it with `dense {config.output_count}`"
        )
    if config.has_spiking_output and not builder.types[previous.node].is_spikes:
        previous = builder.add_layer(specs.NeuronSpec(kind="lif"), previous)
    network = Network(
        input=input_type,
        steps=steps,
        nodes=tuple(builder.node_list),
        output=previous.node,
        constant_input=constant_input,
    )
    return InitialNetwork(network, unit, previous.unit, tuple(builder.normalised), builder.dropout)


def _create_fixed_scale(name: str, source: str, factor: float) -> nodes.Scale:
    """`factor` to 12 significant bits; a power of two becomes a shift alone."""
    shift = min(max(11 - math.floor(math.log2(factor)), 0), MAX_SCALE_SHIFT)
    gain = max(1, round(factor * 2**shift))
    while shift and gain % 2 == 0:
        gain, shift = gain // 2, shift - 1
    return nodes.Scale(name=name, source=source, gain=gain, shift=shift)


def _quantize_decay(decay: float) -> tuple[int, int]:
    """The shortest numerator and shift that keep both the decay and the leak within 1 %."""
    for shift in range(17):
        numerator = round(decay * 2**shift)
        if abs(numerator / 2**shift - decay) <= 0.01 * min(decay, 1 - decay):
            return numerator, shift
    raise HwgenError(f"decay={decay} needs more than 16 bits")

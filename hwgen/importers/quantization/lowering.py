"""From a float network to an integer one of given widths."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hwgen.importers.builder import compact_affine
from hwgen.importers.expressions import broadcast_parameter, compact_parameter
from hwgen.importers.quantization.channels import choose_channel_factors, get_channel_maxima
from hwgen.importers.quantization.membranes import (
    QuantizedNeuron,
    compute_leak_loss,
    quantize_neuron,
)
from hwgen.importers.quantization.observation import Observations, is_partial_sum
from hwgen.importers.quantization.weights import limit_inactive_weights, quantize_weights
from hwgen.network.graph import Network
from hwgen.network.nodes import (
    INPUT,
    Add,
    Concat,
    Delay,
    Guard,
    Multiply,
    Neuron,
    Node,
    Pool,
    Remap,
    Scale,
    StepScale,
    Synapse,
    get_integer_range,
)
from hwgen.network.nodes.elementwise import MAX_SCALE_SHIFT
from hwgen.network.ranges import MAX_VALUE_BITS, TensorShape, TensorType

_GAIN_BITS = 18  # the narrow port of a DSP multiplier
_MAX_GAIN_BITS = 25
_MAX_MEMBRANE_BITS = 24
_MIN_SUM_BITS = 12
# For any stored values, as in a `ram` design, a `Scale` and a few sums must fit after an operand.
_MAX_OPERAND_BITS = MAX_VALUE_BITS - _GAIN_BITS - 2
_MAX_EXACT_GAIN = 1 << 8
_MAX_EXACT_VALUE = 1 << 24
# A membrane's range over the largest calibration potential, with and without enough real data.
_HEADROOM = 1.25
_UNCALIBRATED_HEADROOM = 4


@dataclass(frozen=True)
class Widths:
    """Unless `has_fixed_weights`, a layer that was trained on a grid keeps the grid's width."""

    weight_bits: int
    membrane_bits: int
    has_fixed_weights: bool


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """The integer node that stands for a float one, and the real value of its integer 1.

    `unit` is one value, or one per channel.
    """

    name: str
    unit: np.ndarray


class NetworkQuantizer:
    """Without `is_calibrated`, the observations are of too little data to trust their ranges."""

    def __init__(
        self, network: Network, observations: Observations, widths: Widths, *, is_calibrated: bool
    ) -> None:
        self._network, self._observations, self._widths = network, observations, widths
        self._is_calibrated = is_calibrated
        self._headroom = _HEADROOM if is_calibrated else _UNCALIBRATED_HEADROOM
        self._nodes: list[Node] = []
        self._reloadable_types: dict[str, TensorType] = {}
        self.tensors: dict[str, QuantizedTensor] = {}  # by float node
        self.units: dict[str, np.ndarray] = {}  # by integer node
        # A delay that closes a loop needs its neurons' unit before they are reached.
        self._neurons = self._quantize_neurons()

    def quantize(self, input_range: tuple[int, int], input_unit: float) -> Network:
        network = self._network
        self.tensors[INPUT] = QuantizedTensor(INPUT, np.asarray(input_unit))
        self._reloadable_types[INPUT] = TensorType(network.input.shape, *input_range)
        for node in network.nodes:
            if not is_partial_sum(network, node.name):
                self.tensors[node.name] = self._quantize_node(node)
        return replace(
            network,
            input=self._reloadable_types[INPUT],
            nodes=tuple(self._nodes),
            output=self.tensors[network.output].name,
        )

    def _quantize_neurons(self) -> dict[str, QuantizedNeuron]:
        """A layer that emits both spikes and potentials is two nodes, which must stay in step."""
        neurons = [node for node in self._network.nodes if isinstance(node, Neuron)]
        by_behaviour: dict[tuple[object, ...], QuantizedNeuron] = {}
        results = {}
        for node in sorted(neurons, key=lambda node: node.emits == "spikes"):
            potential_range = self._observations.potential_ranges[node.name]
            arrays = (potential_range, node.threshold, node.decay, node.reset_value)
            rules = (node.reset, node.late_reset, node.strict, node.max_spikes)
            key = (potential_range.shape, *rules, *(array.tobytes() for array in arrays))
            equivalent = by_behaviour.get(key)
            if equivalent is None or equivalent.node.reset == "none":
                equivalent = by_behaviour[key] = quantize_neuron(
                    node,
                    self._widths.membrane_bits,
                    self._widths.weight_bits + 1,
                    potential_range * self._headroom,
                    self._observations.currents[node.name] if self._is_calibrated else None,
                )
            results[node.name] = replace(
                equivalent, node=replace(equivalent.node, name=node.name, emits=node.emits)
            )
        return results

    def _quantize_node(self, node: Node) -> QuantizedTensor:
        match node:
            case Synapse():
                return self._quantize_synapse(node)
            case Neuron():
                neuron = self._neurons[node.name]
                current = self._append_sum(node.source, neuron.unit, compute_leak_loss(neuron.node))
                return self._append(replace(neuron.node, source=current), self._get_unit(node.name))
            case Scale() | StepScale() | Add():
                unit = self._choose_sum_unit(node.name)
                return QuantizedTensor(self._append_sum(node.name, unit, 0), unit)
            case Delay() if node.source in self._neurons:
                return self._append(node, self._get_unit(node.source))
            case Delay() | Pool() | Remap():
                source = self.tensors[node.source]
                return self._append(replace(node, source=source.name), source.unit)
            case Guard():
                source, high = self.tensors[node.source], get_integer_range(32)[1]
                return self._append(
                    replace(node, source=source.name, low=0, high=high), source.unit
                )
            case Multiply():
                spare_bits = _MAX_OPERAND_BITS - self._get_bits(self.tensors[node.other])
                left = self._limit_width(node.source, max(spare_bits, _MAX_OPERAND_BITS // 2))
                right = self._limit_width(node.other, _MAX_OPERAND_BITS - self._get_bits(left))
                product = replace(node, source=left.name, other=right.name)
                return self._append(product, left.unit * right.unit)
            case Concat():
                return self._quantize_concat(node)
        raise TypeError(f"cannot quantise a {type(node).__name__}")

    def _append(self, node: Node, unit: np.ndarray) -> QuantizedTensor:
        types = self._reloadable_types
        if isinstance(node, Delay) and node.source not in types:
            types[node.name] = TensorType(
                node.shape, *self._neurons[node.source].node.infer_range()
            )
        else:
            types[node.name] = node.infer_type(
                *map(types.__getitem__, node.sources), reloadable=True
            )
        self._nodes.append(node)
        self.units[node.name] = unit
        return QuantizedTensor(node.name, unit)

    def _get_bits(self, tensor: QuantizedTensor) -> int:
        return self._reloadable_types[tensor.name].bits

    def _limit_width(self, name: str, max_bits: int) -> QuantizedTensor:
        """The tensor `name`, rescaled and saturated if it can be wider than `max_bits`."""
        tensor = self.tensors[name]
        is_too_wide = self._get_bits(tensor) > max(max_bits, _MIN_SUM_BITS)
        if not is_too_wide or name not in self._observations.ranges:
            return tensor
        bits = min(max(max_bits, _MIN_SUM_BITS), _MAX_MEMBRANE_BITS)
        stem, source, unit = f"{name}.limit_{len(self._nodes)}", tensor.name, tensor.unit
        # Twice the usual headroom, because the source network does not saturate here.
        peak = 2 * self._headroom * (self._get_magnitudes(name) / unit).max()
        if (shift := int(peak).bit_length() - bits + 1) > 0:
            scale = Scale(
                name=f"{stem}.scale",
                source=source,
                offset=1 << shift - 1,
                shift=shift,
                gain_bits=2,
                offset_bits=shift + 1,
            )
            source, unit = self._append(scale, unit).name, unit * 2**shift
        threshold = get_integer_range(bits)[1]
        saturator = Neuron(
            name=stem,
            source=source,
            membrane_bits=bits,
            threshold=threshold,
            decay=0,
            reset="none",
            emits="membrane",
        )
        return self._append(saturator, unit)

    def _get_shape(self, name: str) -> TensorShape:
        return self._network.types[name].shape

    def _get_unit(self, neuron_name: str) -> np.ndarray:
        neuron = self._neurons[neuron_name]
        return np.ones(()) if neuron.node.emits == "spikes" else neuron.unit

    def _get_magnitudes(self, name: str) -> np.ndarray:
        return np.abs(self._observations.ranges[name]).max(axis=0)

    def _quantize_synapse(self, node: Synapse) -> QuantizedTensor:
        growth_bits = self._widths.weight_bits + 1 + node.weights[0].size.bit_length()
        source = self._limit_width(node.source, _MAX_OPERAND_BITS - growth_bits)
        shape = self._get_shape(node.source)

        def expand_to_weights(values: np.ndarray) -> np.ndarray:
            """A value per input element, as [output or 1, input of one output]."""
            values = np.broadcast_to(values, shape)
            if node.is_dense:
                return values.reshape(1, -1)
            by_group = get_channel_maxima(values).reshape(node.groups, -1)
            by_group = by_group.repeat(math.prod(node.kernel), axis=1)
            return by_group.repeat(len(node.weights) // node.groups, axis=0)

        rows = node.weights.reshape(len(node.weights), -1) * expand_to_weights(source.unit)
        if self._is_calibrated:
            is_active = expand_to_weights(self._get_magnitudes(node.source) > 0)
            rows = limit_inactive_weights(rows, is_active)
        weights = quantize_weights(
            rows, self._widths.weight_bits, is_width_fixed=self._widths.has_fixed_weights
        )
        synapse = replace(
            node,
            source=source.name,
            weights=weights.codes.reshape(node.weights.shape),
            weight_bits=weights.bits,
            zero_point=0,
        )
        return self._append(synapse, weights.units.reshape(-1, *[1] * (node.weights.ndim - 2)))

    def _quantize_concat(self, node: Concat) -> QuantizedTensor:
        """A coarse input, such as spikes, is shifted up to the range of a fine one.

        The weights of the next layer then have similar codes for both.
        """
        tensors = [self.tensors[name] for name in node.sources]
        peaks = [
            max((self._get_magnitudes(name) / tensor.unit).max(), 1)
            for name, tensor in zip(node.sources, tensors, strict=True)
        ]
        names, units = [], []
        for source, tensor, peak in zip(node.sources, tensors, peaks, strict=True):
            shape, factor = self._get_shape(source), 2 ** int(math.log2(max(peaks) / peak))
            if factor >= 16:
                gain = np.full((1, math.prod(shape)), float(min(factor, 1 << _MAX_GAIN_BITS - 2)))
                scale = _create_scale(f"{node.name}.shift", tensor.name, shape, gain, 0 * gain)
                tensor = self._append(scale, tensor.unit / gain.max())
            names.append(tensor.name)
            units.append(broadcast_parameter(tensor.unit, shape))
        unit = compact_parameter(np.concatenate(units), self._get_shape(node.name))
        return self._append(replace(node, source=names[0], other=names[1]), unit)

    def _list_terms(self, name: str) -> list[Scale | StepScale]:
        node = self._network.by_name[name]
        if isinstance(node, Scale | StepScale):
            return [node]
        return [term for source in node.sources for term in self._list_terms(source)]

    def _get_real_parameters(self, term: Scale | StepScale) -> tuple[np.ndarray, np.ndarray]:
        """[step, element] arrays: the real value of the source's integer 1, and the offset."""
        shape = self._get_shape(term.name)
        gain, offset = (
            np.stack([broadcast_parameter(step, shape) for step in steps])
            for steps in (
                (term.gain, term.offset)
                if type(term) is StepScale
                else ([term.gain], [term.offset])
            )
        )
        return gain * broadcast_parameter(self.tensors[term.source].unit, shape), offset

    def _choose_sum_unit(self, name: str) -> np.ndarray:
        """A unit that needs no rounding, if the gains allow one."""
        gains, offsets = zip(*map(self._get_real_parameters, self._list_terms(name)), strict=True)
        gain, magnitudes = np.abs(np.concatenate(gains)), self._get_magnitudes(name)
        if gain.any():
            unit = gain[gain > 0].min()
            is_small = gain.max() <= unit * _MAX_EXACT_GAIN
            is_small &= magnitudes.max() * self._headroom < unit * _MAX_EXACT_VALUE
            if is_small and all(_is_integral(part / unit) for part in (*gains, *offsets)):
                return np.asarray(unit)
        peaks, factors = get_channel_maxima(magnitudes), np.ones(())
        if name != self._network.output and self._is_calibrated:
            is_active = get_channel_maxima(self._observations.ranges[name][1]) > 0
            factors = choose_channel_factors(peaks, is_active)
        # Nothing saturates in a sum, so the unit only sets the precision.
        bits = max(self._widths.membrane_bits, _MIN_SUM_BITS)
        return factors * ((peaks / factors).max() or 1) * self._headroom / 2 ** (bits - 1)

    def _append_sum(self, name: str, unit: np.ndarray, bias: float) -> str:
        """Add the nodes that compute the float sum `name` in `unit`, and return the last."""
        node, shape = self._network.by_name[name], self._get_shape(name)
        if isinstance(node, Add):
            source = self._append_sum(node.source, unit, bias)
            other = self._append_sum(node.other, unit, 0)
            return self._append(replace(node, source=source, other=other), unit).name
        assert isinstance(node, Scale | StepScale)
        self.tensors[node.source] = self._limit_width(node.source, _MAX_OPERAND_BITS)
        units, source = broadcast_parameter(unit, shape), self.tensors[node.source].name
        gain, offset = (part / units for part in self._get_real_parameters(node))
        if np.allclose(gain, 1, 1e-6, 0) and np.abs(offset + bias).max() < 0.5:
            return source
        return self._append(_create_scale(name, source, shape, gain, offset + bias), unit).name


def _is_integral(values: np.ndarray) -> bool:
    return np.allclose(values, np.rint(values), 1e-6, 1e-6)


def _create_scale(
    name: str, source: str, shape: TensorShape, gain: np.ndarray, offset: np.ndarray
) -> Node:
    """A node that rounds x·gain + offset to the nearest integer."""
    node_class, gain, offset = compact_affine(gain, offset, shape)
    integer_bits = math.frexp(float(np.abs(gain).max()) * 1.001)[1]
    is_exact = np.abs(gain).max() <= _MAX_EXACT_GAIN and np.allclose(gain, np.rint(gain), 1e-6, 0)
    gain_bits = min(max(2 if is_exact else _GAIN_BITS, integer_bits + 1), _MAX_GAIN_BITS)
    shift = 0 if is_exact else min(max(gain_bits - 1 - integer_bits, 0), MAX_SCALE_SHIFT)
    # A gain or an offset that is clipped here exceeds any membrane's range either way.
    offset = (offset + 0.5).clip(*get_integer_range(_MAX_GAIN_BITS))
    offsets = np.floor(offset * 2**shift).astype(np.int64)
    offset_bits = int(np.abs(offsets).max()).bit_length() + 2
    return node_class(
        name=name,
        source=source,
        gain=np.rint(gain * 2**shift).clip(*get_integer_range(gain_bits)).astype(np.int64),
        offset=offsets,
        shift=shift,
        gain_bits=gain_bits,
        offset_bits=offset_bits if is_exact else min(max(32, offset_bits), 56),
    )

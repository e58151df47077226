"""From a trace's signals to the nodes of a float network."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.builder import Dynamics, GraphBuilder
from hwgen.importers.expressions import AffineExpression, compact_parameter, normalize_shape
from hwgen.importers.layers import add_convolution, add_dense
from hwgen.importers.neurons import NeuronLayer
from hwgen.importers.pytorch.neurons import LibraryNeuron, StepFilter
from hwgen.importers.pytorch.operations import describe_module
from hwgen.importers.pytorch.pooling import convert_pool, convert_reduction
from hwgen.importers.pytorch.signals import NEURON_OPERATORS, Signal, SignalEdge, SignalGraph
from hwgen.importers.routing import (
    Selection,
    add_dense_on_selections,
    gather_selections,
    match_shape,
)
from hwgen.network.nodes import INPUT
from hwgen.network.nodes.neuron import MAX_SPIKES

_ROUNDING_OFFSETS = {"round": 0.5, "floor": 0.0}


class SignalConverter:
    """`poisson_gain` is set if the module encodes its input: spike probability over input value."""

    def __init__(self, graph: SignalGraph, builder: GraphBuilder) -> None:
        self._graph, self._builder = graph, builder
        self.poisson_gain: float | None = None
        self._expressions: dict[tuple[Signal, int], AffineExpression] = {}
        self._layers: dict[Signal, NeuronLayer] = {}
        self._weight_labels: set[str] = set()
        self._names = {
            signal: builder.reserve_name(_get_neuron_label(signal), "neurons")
            for signal in graph.signals
            if signal.operation.operator in NEURON_OPERATORS or signal in graph.registers
        }

    def convert(self) -> AffineExpression:
        """Add the nodes, and return the output."""
        # This order keeps the recursion shallow, and reaches neurons that only feed later steps.
        for signal in self._names:
            self._convert_signal(signal, 0)
        if not self._graph.output.sources:
            raise HwgenError("the module's result does not depend on its input")
        return self._convert_edge("output", self._graph.output, 0)

    def _convert_signal(self, signal: Signal, delay: int) -> AffineExpression:
        """The signal from `delay` steps earlier. Its terms are zero until then."""
        if (signal, delay) in self._expressions:
            return self._expressions[signal, delay]
        builder, operation = self._builder, signal.operation
        if delay and signal in self._names:
            result = builder.delay_node(
                self._names[signal], normalize_shape(operation.shape), delay
            )
            if operation.operator == "neuron":
                result = self._scale_output(signal, result)
        elif delay and not operation.is_linear:
            result = builder.delay_terms(self._convert_signal(signal, 0), delay)
        elif signal in self._graph.registers:
            result = self._add_register(signal, self._convert_operation(signal, 0))
        else:
            result = self._convert_operation(signal, delay)
        self._expressions[signal, delay] = result
        return result

    def _list_selections(self, edge: SignalEdge, delay: int) -> list[Selection]:
        selections = []
        for source in edge.sources:
            expression = self._convert_signal(source.signal, delay + source.delay)
            if source.delay:  # the edge's constants hold the values of the first steps
                expression = expression.clear_first_steps(delay + source.delay, self._builder.steps)
            selections.append(Selection(expression, source.indices))
        return selections

    def _convert_edge(self, label: str, edge: SignalEdge, delay: int) -> AffineExpression:
        if not edge.sources:
            raise HwgenError(
                f"the input of {describe_module(label)} does not follow from the module's input "
                "through torch functions; values that pass through NumPy or Python are not traced"
            )
        selections = self._list_selections(edge, delay)
        result = gather_selections(self._builder, label, selections, edge.shape)
        return result.apply_affine(1, self._builder.shift_steps(edge.constants, delay))

    def _convert_operation(self, signal: Signal, delay: int) -> AffineExpression:
        builder, operation, edges = self._builder, signal.operation, signal.edges
        label, options = operation.label or operation.operator, dict(operation.options)
        match operation.operator:
            case "input":
                return builder.input
            case "add":
                return self._combine_edges(label, edges, options["coefficients"], delay)
            case "mul" if operation.is_linear:
                variable, constant = edges if edges[0].sources else edges[::-1]
                gain = builder.shift_steps(constant.constants, delay)
                return self._convert_edge(label, variable, delay).apply_affine(gain)
            case "mul":
                factors = [self._convert_edge(label, edge, 0) for edge in edges]
                return builder.multiply(label, *self._match_shapes(label, factors))
            case "gt" | "ge":
                difference = self._combine_edges(label, edges, (1, -1), 0)
                dynamics = Dynamics(decay=0, threshold=0, strict=operation.operator == "gt")
                name = self._names[signal]
                return builder.add_neurons(name, difference, dynamics, spiking=True)
            case "maximum" | "minimum" | "round" | "floor":
                return self._convert_clamp(label, signal)
            case "bernoulli":
                return self._convert_poisson_encoder(label, edges[0])
            case "neuron":
                return self._convert_neuron(signal, options["neuron"])
            case "state":
                neuron = edges[0].sources[0].signal
                self._convert_signal(neuron, 0)
                if options["part"] == "current":
                    return self._layers[neuron].current
                return self._layers[neuron].stored_potential
            case "linear":
                weights, bias = self._take_weights(label, options)
                selections = self._list_selections(edges[0], delay)
                result = add_dense_on_selections(builder, label, selections, weights)
                constants = builder.shift_steps(edges[0].constants, delay)
                if constants.any():
                    bias = bias + (constants * np.ones(weights.shape[1])) @ weights.T
                return result.apply_affine(1, bias)
            case "softmax" | "log_softmax":
                raise HwgenError(
                    f"{describe_module(operation.label)} uses {operation.operator} before the "
                    "end of the network; only the host's decoder can compute it"
                )
        source = self._convert_edge(label, edges[0], delay)
        if operation.operator.startswith("reduce"):
            return convert_reduction(builder, label, source, operation)
        if operation.operator != "conv":
            return convert_pool(builder, label, source, operation)
        builder.require_shape(label, source, normalize_shape(edges[0].shape))
        weights, bias = self._take_weights(label, options)
        return add_convolution(builder, label, source, weights, bias, **options)

    def _take_weights(self, label: str, options: dict) -> tuple[np.ndarray, np.ndarray]:
        if label in self._weight_labels:
            self._builder.add_assumption(
                f"{label} is used more than once, and each use has its own copy of the weights."
            )
        if label not in ("linear", "conv"):
            self._weight_labels.add(label)
        weights, bias = options.pop("weight"), options.pop("bias", None)
        return weights, np.zeros(1) if bias is None else bias

    def _match_shapes(
        self, label: str, expressions: Sequence[AffineExpression]
    ) -> list[AffineExpression]:
        shape = min(map(self._builder.get_shape, expressions), key=len)
        return [match_shape(self._builder, label, item, shape) for item in expressions]

    def _combine_edges(
        self, label: str, edges: Sequence[SignalEdge], coefficients: Sequence[float], delay: int
    ) -> AffineExpression:
        terms, offset = [], np.zeros((1, 1))
        for edge, coefficient in zip(edges, coefficients, strict=True):
            if edge.sources:
                terms.append(self._convert_edge(label, edge, delay).apply_affine(coefficient))
            else:
                offset = offset + coefficient * self._builder.shift_steps(edge.constants, delay)
        total = reduce(partial(self._builder.add, label), self._match_shapes(label, terms))
        return total.apply_affine(1, offset)

    def _add_register(self, signal: Signal, value: AffineExpression) -> AffineExpression:
        """A non-spiking neuron that stores `value`. Its decay takes over a linear recurrence."""
        builder, name = self._builder, self._names[signal]
        (previous,) = builder.delay_node(name, builder.get_shape(value)).terms
        terms, decay = dict(value.terms), np.zeros((1, 1))
        gain = terms.get(previous, decay)
        if len(gain) == 1 and len(terms) > 1 and ((gain >= 0) & (gain <= 1)).all():
            decay = terms.pop(previous, decay)
        current = AffineExpression(terms, value.offset)
        return builder.add_neurons(name, current, Dynamics(decay=decay), spiking=False)

    def _convert_clamp(self, label: str, signal: Signal) -> AffineExpression:
        builder = self._builder
        edge, low, high, rounding = self._merge_clamps(signal)
        if edge is None:
            return self._convert_extremum(label, signal)
        value = self._convert_edge(label, edge, 0)
        if rounding is not None:
            if not 0 < high - low < math.inf or low % 1 or high % 1:
                raise HwgenError(
                    f"{describe_module(signal.operation.label)} uses {rounding} without a clamp "
                    "between two integers next to it"
                )
            if high - low <= MAX_SPIKES:
                return self._add_quantizer(label, value, low, high, _ROUNDING_OFFSETS[rounding])
            builder.add_assumption(f"{label} has over 8 bits, and is clamped but not rounded.")
        result = value
        if low > -math.inf:
            result = builder.rectify(label, value.apply_affine(1, -low)).apply_affine(1, low)
        if high < math.inf:
            overshoot = builder.rectify(label, value.apply_affine(1, -high))
            result = builder.add(label, result, overshoot.apply_affine(-1))
        return result

    def _convert_extremum(self, label: str, signal: Signal) -> AffineExpression:
        """max(a, b) = a + relu(b - a), and min(a, b) = a - relu(a - b)."""
        builder, sign = self._builder, 1 if signal.operation.operator == "maximum" else -1
        first, *others = sorted(signal.edges, key=lambda edge: not edge.sources)
        result = self._convert_edge(label, first, 0)
        for edge in others:
            if edge.sources:
                other = self._convert_edge(label, edge, 0)
                difference = builder.add(label, other, result.apply_affine(-1))
            else:
                difference = result.apply_affine(-1, builder.shift_steps(edge.constants, 0))
            overshoot = builder.rectify(label, difference.apply_affine(sign))
            result = builder.add(label, result, overshoot.apply_affine(sign))
        return result

    def _merge_clamps(self, signal: Signal) -> tuple[SignalEdge | None, float, float, str | None]:
        """The input, bounds and rounding of a chain of constant clamps and a rounding."""
        edge, low, high, rounding = None, -math.inf, math.inf, None
        current: Signal | None = signal
        while current is not None and (current is signal or current not in self._graph.registers):
            operator = current.operation.operator
            variables = [item for item in current.edges if item.sources]
            bounds = [item.constants for item in current.edges if not item.sources]
            if operator in _ROUNDING_OFFSETS and rounding is None:
                rounding = operator
            elif operator in ("maximum", "minimum") and len(variables) == len(bounds) == 1:
                if bounds[0].size != 1:
                    break
                bound = float(np.clip(bounds[0].item(), low, high))
                low, high = (bound, high) if operator == "maximum" else (low, bound)
            else:
                break
            edge = variables[0]
            current = edge.get_whole_signal()
        return edge, low, high, rounding

    def _add_quantizer(
        self, label: str, value: AffineExpression, low: float, high: float, offset: float
    ) -> AffineExpression:
        """A neuron without memory counts the whole units of its input."""
        name = self._builder.reserve_name(label, "quantizer")
        dynamics = Dynamics(decay=0, threshold=1, max_spikes=int(high - low))
        current = value.apply_affine(1, offset - low)
        return self._builder.add_neurons(name, current, dynamics, spiking=True).apply_affine(1, low)

    def _convert_poisson_encoder(self, label: str, edge: SignalEdge) -> AffineExpression:
        if (signal := edge.get_whole_signal()) is not None:
            clamped_edge, low, high, rounding = self._merge_clamps(signal)
            if clamped_edge is not None and low <= 0 and high >= 1 and rounding is None:
                edge = clamped_edge
        probability = self._convert_edge(label, edge, 0)
        gain = probability.terms.get(INPUT, np.zeros((1, 1)))
        is_uniform = len(gain) == 1 and not compact_parameter(gain, (gain.size,)).ndim
        if (
            len(probability.terms) > 1
            or probability.offset.any()
            or not is_uniform
            or gain.min() <= 0
        ):
            raise HwgenError(
                f"{label} draws random spikes, which only the host's encoder can do: their "
                "probability must be the module's input, times one constant"
            )
        self.poisson_gain = float(gain.flat[0])
        return self._builder.input

    def _convert_neuron(self, signal: Signal, neuron: LibraryNeuron) -> AffineExpression:
        builder, name, label = self._builder, self._names[signal], signal.operation.label
        current = self._convert_edge(label, signal.edges[0], 0)
        if neuron.input_weights is not None:
            current = add_dense(builder, f"{label}.input", current, neuron.input_weights)
        if neuron.step_filter is not None:
            current = self._filter_steps(label, current, neuron.step_filter)
        if (feedback := neuron.feedback) is not None:
            label = f"{label}.recurrent"
            if feedback.weights.ndim == 2:
                current = match_shape(builder, label, current, (current.size,))
            spikes = self._scale_output(
                signal, builder.delay_node(name, builder.get_shape(current))
            )
            if feedback.weights.ndim == 2:
                spikes = add_dense(builder, label, spikes, feedback.weights, feedback.bias)
            elif feedback.weights.ndim == 4:
                spikes = add_convolution(
                    builder,
                    label,
                    spikes,
                    feedback.weights,
                    feedback.bias,
                    padding=feedback.padding,
                )
            else:
                spikes = spikes.apply_affine(
                    builder.expand_parameter(label, spikes, feedback.weights)
                )
            current = builder.add(label, current, spikes)
        layer = self._layers[signal] = NeuronLayer(builder, name, neuron.model, current)
        return self._scale_output(signal, layer.spikes) if neuron.is_spiking else layer.potential

    def _filter_steps(
        self, label: str, inputs: AffineExpression, step_filter: StepFilter
    ) -> AffineExpression:
        builder, steps = self._builder, self._builder.steps
        inputs = builder.merge_terms(label, inputs)
        terms = [
            builder.delay_terms(inputs, delay).clear_first_steps(delay, steps).apply_affine(gains)
            for delay, gains in enumerate(step_filter.gains[:steps, :steps, None])
            if gains.any() or not delay
        ]
        total = reduce(partial(builder.add, label), terms)
        return total.apply_affine(1, step_filter.bias[:steps, None])

    def _scale_output(self, signal: Signal, output: AffineExpression) -> AffineExpression:
        """What the module returns, from the output of the node that has the signal's name."""
        neuron: LibraryNeuron = signal.operation.options["neuron"]
        expand = partial(self._builder.expand_parameter, self._names[signal], output)
        if neuron.is_spiking:
            return output.apply_affine(expand(neuron.spike_size))
        return output.apply_affine(1, expand(neuron.model.initial_potential))


def _get_neuron_label(signal: Signal) -> str:
    label, operator = signal.operation.label, signal.operation.operator
    if operator == "neuron":
        return label
    suffix = "spikes" if operator in NEURON_OPERATORS else "state"
    return f"{label}.{suffix}" if label else suffix

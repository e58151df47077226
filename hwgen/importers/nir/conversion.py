"""From a NIR graph to a float network."""

import math
from collections import defaultdict
from functools import partial, reduce

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.builder import GraphBuilder, SourceInput
from hwgen.importers.expressions import AffineExpression, normalize_shape
from hwgen.importers.layers import add_convolution, add_dense, add_pool, parse_pair
from hwgen.importers.neurons import NeuronLayer
from hwgen.importers.nir.conventions import NEURON_TYPES, SPIKING_TYPES, Convention
from hwgen.importers.nir.files import NirGraph
from hwgen.importers.routing import match_shape
from hwgen.network.graph import MAX_TENSOR_SIZE, Network
from hwgen.network.nodes.routing import MAX_DELAY_STEPS
from hwgen.network.ranges import TensorShape

_DENSE_TYPES = ("Linear", "Affine")
_LAYER_TYPES = (*_DENSE_TYPES, "Scale", "Conv1d", "Conv2d", "SumPool2d", "AvgPool2d")
_ROUTING_TYPES = ("Input", "Output", "Identity", "Flatten", "Delay")


def get_input_shape(graph: NirGraph) -> TensorShape:
    """The shape of one frame. Norse and Rockpool write that of a whole batch."""
    for name, node in graph.nodes.items():
        if node["type"] not in NEURON_TYPES + _LAYER_TYPES + _ROUTING_TYPES:
            raise HwgenError(f"{name} has the type {node['type']}, which NIR 1.0 does not define")
    sizes = graph.get_numbers(graph.input, "shape").reshape(-1)
    if (sizes % 1 != 0).any() or sizes.min() < 1 or sizes.prod() > MAX_TENSOR_SIZE:
        raise HwgenError(f"{graph.input} has the shape {sizes.tolist()}")
    shape = tuple(map(int, sizes))
    for source, target in graph.edges:
        is_dense_input = source == graph.input and graph.nodes[target]["type"] in _DENSE_TYPES
        if is_dense_input and graph.get_numbers(target, "weight").shape[1:] == shape[-1:]:
            return shape[-1:]
    return normalize_shape(shape[-3:])


def convert_graph(
    graph: NirGraph, convention: Convention, source_input: SourceInput
) -> tuple[Network, list[str]]:
    """The network, and what was assumed on the way."""
    builder = GraphBuilder(source_input)
    try:
        with np.errstate(all="ignore"):  # the builder refuses what is not finite
            network = _NirConverter(graph, convention, builder).convert()
    except RecursionError:
        raise HwgenError("the graph is too deep, or has a loop with no neuron in it") from None
    return network, graph.assumptions + builder.assumptions


class _NirConverter:
    def __init__(self, graph: NirGraph, convention: Convention, builder: GraphBuilder) -> None:
        self._graph, self._convention, self._builder = graph, convention, builder
        self._sources, self._targets = defaultdict(list), defaultdict(list)
        for source, target in graph.edges:
            self._sources[target].append(source)
            self._targets[source].append(target)
        self._names = {
            name: builder.reserve_name(name, node["type"].lower())
            for name, node in graph.nodes.items()
            if node["type"] in NEURON_TYPES
        }
        self._expressions: dict[tuple[str, int], AffineExpression] = {}
        self._back_edges: set[tuple[str, str]] = set()
        self._postorder: dict[str, None] = {}

    def convert(self) -> Network:
        self._visit_targets([self._graph.input])
        if self._graph.output not in self._postorder:
            raise HwgenError("no path leads from the graph's input to its output")
        if self._back_edges:
            self._builder.add_assumption("A loop with no Delay node takes one step.")
        for name in reversed(self._postorder):
            if name in self._names:
                self._convert_node(name, 0)
        return self._builder.build_network(self._convert_node(self._graph.output, 0))

    def _visit_targets(self, path: list[str]) -> None:
        for target in self._targets[path[-1]]:
            if target in path:
                loop = path[path.index(target) :]
                if not any(self._get_delay_steps(name).min() for name in loop):
                    self._back_edges.add((path[-1], target))
            elif target not in self._postorder:
                self._visit_targets([*path, target])
        self._postorder[path[-1]] = None

    def _get_delay_steps(self, name: str) -> np.ndarray:
        if self._graph.nodes[name]["type"] != "Delay":
            return np.zeros(1, int)
        delays, dt = self._graph.get_numbers(name, "delay"), self._convention.dt
        steps = np.rint(delays / dt)
        is_valid = np.isclose(delays / dt, steps, 1e-5, 1e-3) & (steps >= 0)
        is_valid &= steps <= MAX_DELAY_STEPS
        if not is_valid.all():
            raise HwgenError(
                f"{name} has a delay of {delays[~is_valid].flat[0]:g}, which is not 0 to "
                f"{MAX_DELAY_STEPS} whole steps of dt={dt:g}"
            )
        return steps.astype(int)

    def _convert_node(self, name: str, delay: int) -> AffineExpression:
        """The output of `name` from `delay` steps earlier. Its terms are zero until then."""
        if (name, delay) not in self._expressions:
            self._expressions[name, delay] = self._create_expression(name, delay)
        return self._expressions[name, delay]

    def _create_expression(self, name: str, delay: int) -> AffineExpression:
        builder, node = self._builder, self._graph.nodes[name]
        if name == self._graph.input:
            return builder.delay_terms(builder.input, delay)
        if not self._sources[name]:
            raise HwgenError(f"{name} has no input")
        if name in self._names and delay:
            if (name, 0) in self._expressions:
                return builder.delay_terms(self._expressions[name, 0], delay)
            parameter = self._graph.get_numbers(name, "r" if "r" in node else "threshold")
            shape = normalize_shape(parameter.shape)
            if parameter.size == 1:  # the layer in front of a loop gives its shape
                shapes = [self._find_converted_shape(source) for source in self._sources[name]]
                shape = max(shapes, key=math.prod)
            return builder.delay_node(self._names[name], shape, delay)
        if node["type"] == "Delay":
            return self._convert_delay(name, delay)
        inputs = self._sum_inputs(name, delay)
        if name in self._names:
            return self._convert_neurons(name, inputs)
        return self._convert_layer(name, inputs) if node["type"] in _LAYER_TYPES else inputs

    def _find_converted_shape(self, name: str) -> TensorShape:
        expression = self._expressions.get((name, 0))
        return (1,) if expression is None else self._builder.get_shape(expression)

    def _sum_inputs(self, name: str, delay: int) -> AffineExpression:
        sources = sorted(self._sources[name], key=lambda source: (source, name) in self._back_edges)
        inputs = [self._convert_node(s, delay + ((s, name) in self._back_edges)) for s in sources]
        shape = min(map(self._builder.get_shape, inputs), key=len)
        inputs = [match_shape(self._builder, name, item, shape) for item in inputs]
        return reduce(partial(self._builder.add, name), inputs)

    def _convert_delay(self, name: str, delay: int) -> AffineExpression:
        """One delay line for each distinct delay, masked to the elements that have it."""
        builder, steps, parts = self._builder, self._get_delay_steps(name), []
        for step_count in np.unique(steps).tolist():
            delayed = self._sum_inputs(name, delay + step_count)
            if step_count:
                delayed = delayed.clear_first_steps(delay + step_count, builder.steps)
            parts.append(
                delayed.apply_affine(builder.expand_parameter(name, delayed, steps == step_count))
            )
        return reduce(partial(builder.add, name), parts)

    def _convert_layer(self, name: str, source: AffineExpression) -> AffineExpression:
        node, builder = self._graph.nodes[name], self._builder
        get = partial(self._graph.get_numbers, name)
        match node["type"]:
            case "Linear" | "Affine":
                return add_dense(builder, name, source, get("weight"), get("bias", 0))
            case "Scale":
                return source.apply_affine(builder.expand_parameter(name, source, get("scale")))
            case "SumPool2d" | "AvgPool2d":
                sizes = (get("kernel_size"), get("stride"), get("padding", 0))
                kernel, stride, padding = (parse_pair(name, size, 2, 0) for size in sizes)
                if node["type"] == "SumPool2d":
                    return add_pool(builder, name, source, "sum", kernel, stride, padding)
                return add_pool(builder, name, source, "average", kernel, stride, padding)
        groups = get("groups", 1)
        if groups.size != 1 or groups % 1 != 0 or not 1 <= groups.item() <= MAX_TENSOR_SIZE:
            raise HwgenError(f"{name} cannot have groups={groups}")
        return add_convolution(
            builder,
            name,
            source,
            get("weight"),
            get("bias", 0),
            stride=get("stride", 1),
            padding=node["padding"] if type(node.get("padding")) is str else get("padding", 0),
            dilation=get("dilation", 1),
            groups=int(groups.item()),
        )

    def _convert_neurons(self, name: str, inputs: AffineExpression) -> AffineExpression:
        node_type = self._graph.nodes[name]["type"]

        def get_parameter(key: str, default: float | None = None) -> np.ndarray:
            values = self._graph.get_numbers(name, key, default)
            return self._builder.expand_parameter(name, inputs, values)

        model = self._convention.create_model(name, node_type, get_parameter)
        layer = NeuronLayer(self._builder, self._names[name], model, inputs)
        return layer.spikes if node_type in SPIKING_TYPES else layer.potential

"""Assembling a float32 `Network` from affine expressions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hwgen.errors import HwgenError
from hwgen.importers.expressions import (
    AffineExpression,
    broadcast_parameter,
    compact_parameter,
    compact_steps,
    merge_steps,
    normalize_shape,
)
from hwgen.network.graph import MAX_NODES, MAX_TENSOR_SIZE, Network
from hwgen.network.nodes import (
    FLOAT_BITS,
    INPUT,
    Add,
    Delay,
    Guard,
    Multiply,
    Neuron,
    Node,
    Reset,
    Scale,
    StepScale,
    Synapse,
)
from hwgen.network.ranges import TensorShape, TensorType

MAX_MAGNITUDE = 1e18


@dataclass(frozen=True, eq=False, kw_only=True)
class SourceInput:
    """The source network receives `gain`·INPUT + `offset`, in frames of `shape`."""

    shape: TensorShape
    steps: int
    is_temporal: bool
    gain: ArrayLike = 1.0
    offset: ArrayLike = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Dynamics:
    """The fields of a float32 `Neuron`, with parameters in any shape that fits its input."""

    decay: ArrayLike = 1.0
    threshold: ArrayLike = math.inf
    strict: bool = False
    reset: Reset = "none"
    reset_value: ArrayLike = 0.0
    late_reset: bool = False
    max_spikes: int = 1


class GraphBuilder:
    """Collects nodes. Flattening is not an operation, because every tensor is in C order.

    Each sum is a chain of `Add` nodes over one `Scale` or `StepScale` per term, and a `Neuron` has
    a sum of its own. The quantiser relies on this to give a whole sum one unit.
    """

    def __init__(self, source_input: SourceInput) -> None:
        self.steps = source_input.steps
        self.nodes: dict[str, Node] = {}
        self.assumptions: list[str] = []
        self._is_temporal = source_input.is_temporal
        self._shapes: dict[str, TensorShape] = {}
        self._names = {INPUT}
        self._delays: dict[tuple[str, int], AffineExpression] = {}
        self._sums: dict[tuple[object, ...], str] = {}
        frame = self._register_shape(INPUT, normalize_shape(source_input.shape))
        self.input = frame.apply_affine(source_input.gain, source_input.offset)

    def get_shape(self, expression: AffineExpression) -> TensorShape:
        return self._shapes[next(iter(expression.terms))]

    def add_assumption(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)

    def reserve_name(self, label: str, prefix: str) -> str:
        """An unused node name. `prefix` keeps a numeric label apart from a layer's number."""
        stem = label if label and not label[0].isdigit() else f"{prefix}_{label}".rstrip("_")
        name, copy_count = stem, 1
        while name in self._names:
            copy_count += 1
            name = f"{stem}_{copy_count}"
        self._names.add(name)
        return name

    def expand_parameter(
        self, label: str, expression: AffineExpression, values: ArrayLike
    ) -> np.ndarray:
        """A framework's parameter, as one value per element of `expression`."""
        array, shape = np.asarray(values, np.float64), self.get_shape(expression)
        if array.size == expression.size:
            return array.reshape(-1)
        if array.size == 1:
            return broadcast_parameter(array.reshape(()), shape)
        if len(shape) == 3 and array.shape[-3:] in ((shape[0], 1, 1), (shape[0], 1), shape[:1]):
            return broadcast_parameter(array.reshape(-1, 1, 1), shape)
        raise HwgenError(
            f"{label} has a parameter of shape {array.shape}, and an input of shape {shape}"
        )

    def require_shape(self, label: str, expression: AffineExpression, shape: TensorShape) -> None:
        """Refuse an expression of another shape, unless it is the input, which can be reshaped."""
        if self.get_shape(expression) == shape:
            return
        if self.nodes or math.prod(shape) != expression.size:
            raise HwgenError(
                f"{label} takes shape {shape}, and gets {self.get_shape(expression)}; "
                "the hardware can flatten a tensor, but cannot otherwise reshape or transpose one"
            )
        self._shapes[INPUT] = shape

    def append_node(self, node: Node) -> AffineExpression:
        if len(self.nodes) >= MAX_NODES:
            raise HwgenError(f"the network needs more than the limit of {MAX_NODES} nodes")
        if isinstance(node, Delay):
            shape = node.shape
        else:
            shape = node.infer_shape(*(self._shapes[source] for source in node.sources))
        self.nodes[node.name] = node
        return self._register_shape(node.name, shape)

    def add(self, label: str, left: AffineExpression, right: AffineExpression) -> AffineExpression:
        if self.get_shape(left) != self.get_shape(right):
            raise HwgenError(
                f"{label} adds shapes {self.get_shape(left)} and {self.get_shape(right)}"
            )
        terms = dict(left.terms)
        for name, gain in right.terms.items():
            terms[name] = merge_steps(terms.get(name, 0) + gain)
        nonzero_terms = {name: gain for name, gain in terms.items() if gain.any()}
        return AffineExpression(nonzero_terms or terms, merge_steps(left.offset + right.offset))

    def multiply(
        self, label: str, left: AffineExpression, right: AffineExpression
    ) -> AffineExpression:
        factors = [
            self.merge_terms(label, factor)
            if not factor.offset.any()
            else self.materialize(label, factor)
            for factor in (left, right)
        ]
        (source, left_gain), (other, right_gain) = (next(iter(f.terms.items())) for f in factors)
        node = Multiply(name=self.reserve_name(f"{label}.product", "x"), source=source, other=other)
        return self.append_node(node).apply_affine(left_gain * right_gain)

    def rectify(self, label: str, expression: AffineExpression) -> AffineExpression:
        """max(expression, 0)."""
        name = self.reserve_name(f"{label}.relu", "x")
        source = self._append_sum(name, expression)
        return self.append_node(Guard(name=name, source=source, low=0.0, high=np.inf))

    def materialize(self, label: str, expression: AffineExpression) -> AffineExpression:
        """The expression as a single node, with gain 1 and offset 0."""
        (name, gain), *other_terms = expression.terms.items()
        if other_terms or (gain != 1).any() or expression.offset.any():
            arrays = (*expression.terms.values(), expression.offset)
            key = (*expression.terms, *(array.tobytes() for array in arrays))
            if key not in self._sums:
                self._sums[key] = self._append_sum(f"{label}.input", expression)
            name = self._sums[key]
        return AffineExpression.from_node(name, expression.size)

    def materialize_terms(self, label: str, expression: AffineExpression) -> AffineExpression:
        """The expression as a single node with gain 1, plus its offset."""
        node = self.materialize(label, expression.replace_offset(0))
        return node.replace_offset(expression.offset)

    def merge_terms(self, label: str, expression: AffineExpression) -> AffineExpression:
        """The expression with a single term."""
        has_one_term = len(expression.terms) == 1
        return expression if has_one_term else self.materialize_terms(label, expression)

    def add_neurons(
        self, name: str, current: AffineExpression, dynamics: Dynamics, *, spiking: bool
    ) -> AffineExpression:
        """`name` comes from `reserve_name`, so that `delay_node` can refer to it earlier."""
        decay, threshold, reset_value = (
            compact_parameter(self.expand_parameter(name, current, values), self.get_shape(current))
            for values in (dynamics.decay, dynamics.threshold, dynamics.reset_value)
        )
        check_finite(name, reset_value, threshold.clip(max=1))
        if not ((decay >= 0) & (decay <= 1)).all():
            raise HwgenError(
                f"{name} has a decay from {decay.min():g} to {decay.max():g}, outside 0 to 1; "
                "a time constant must be positive, and at least the time step"
            )
        node = Neuron(
            name=name,
            source=self._append_sum(name, current),
            membrane_bits=FLOAT_BITS,
            threshold=np.where(threshold < MAX_MAGNITUDE, threshold, np.inf),
            decay=decay,
            reset=dynamics.reset,
            reset_value=reset_value,
            late_reset=dynamics.late_reset,
            emits="spikes" if spiking else "membrane",
            max_spikes=dynamics.max_spikes,
            strict=dynamics.strict,
        )
        return self.append_node(node)

    def delay_node(self, source: str, shape: TensorShape, steps: int = 1) -> AffineExpression:
        """The output of `source` from `steps` steps earlier. A neuron may be added later."""
        if (source, steps) not in self._delays:
            name = self.reserve_name(f"{source}.previous", "delay")
            shape = self._shapes.get(source, shape)
            node = Delay(name=name, source=source, shape=shape, steps=steps)
            self._delays[source, steps] = self.append_node(node)
        return self._delays[source, steps]

    def delay_terms(self, expression: AffineExpression, steps: int) -> AffineExpression:
        """The expression from `steps` steps earlier. Until then it equals its first offset."""
        if not steps:
            return expression
        terms = {}
        for source, gain in expression.terms.items():
            (name,) = self.delay_node(source, self._shapes[source], steps).terms
            terms[name] = self.shift_steps(gain, steps)
        return AffineExpression(terms, self.shift_steps(expression.offset, steps))

    def shift_steps(self, values: np.ndarray, delay: int) -> np.ndarray:
        """A [step, ...] array that starts `delay` steps late, extended at both ends."""
        if len(values) == 1:
            return values
        return merge_steps(values[(np.arange(self.steps) - delay).clip(0, len(values) - 1)])

    def build_network(self, output: AffineExpression) -> Network:
        """The network of the nodes that `output` depends on."""
        output_name = self._append_sum(self.reserve_name("output", "output"), output)
        used_names = self._find_ancestors([output_name])
        nodes = self._sort_nodes(used_names)
        for node in nodes:
            if isinstance(node, Delay) and node.shape != self._shapes[node.source]:
                raise HwgenError(
                    f"{node.source} has shape {self._shapes[node.source]}, "
                    f"and is fed back with shape {node.shape}"
                )
        if not any(isinstance(node, Synapse | Neuron) for node in nodes):
            raise HwgenError("the network has neither weights nor neurons")
        input_shape = self._shapes[INPUT]
        readers = [node for node in nodes if INPUT in node.sources]
        if all(isinstance(node, Synapse) and node.is_dense for node in readers):
            input_shape = (self.input.size,)
        return Network(
            input=TensorType.create_float(input_shape),
            steps=self.steps,
            nodes=tuple(nodes),
            output=output_name,
            constant_input=not self._is_temporal,
        )

    def _find_ancestors(self, names: Iterable[str]) -> set[str]:
        ancestors, pending = {INPUT}, list(names)
        while pending:
            if (name := pending.pop()) not in ancestors:
                ancestors.add(name)
                pending += self.nodes[name].sources
        return ancestors

    def _sort_nodes(self, names: set[str]) -> list[Node]:
        """Creation order, except that a `Delay` follows its source unless it closes a loop."""
        ordered: dict[str, Node] = {}

        def visit(name: str) -> None:
            if name == INPUT or name in ordered:
                return
            node = self.nodes[name]
            if not isinstance(node, Delay) or name not in self._find_ancestors(node.sources):
                for source in node.sources:
                    visit(source)
            ordered[name] = node

        for name in self.nodes:
            if name in names:
                visit(name)
        return list(ordered.values())

    def _append_sum(self, label: str, expression: AffineExpression) -> str:
        check_finite(label, expression.offset, *expression.terms.values())
        shape, offset, total = self.get_shape(expression), expression.offset, ""
        for source, gain in expression.terms.items():
            name = self.reserve_name(f"{label}.scale", "x")
            self.append_node(_create_scale(name, source, shape, gain, offset))
            if total:
                node = Add(name=self.reserve_name(f"{label}.add", "x"), source=total, other=name)
                self.append_node(node)
                name = node.name
            total, offset = name, np.zeros((1, expression.size))
        return total

    def _register_shape(self, name: str, shape: TensorShape) -> AffineExpression:
        if min(shape) < 1 or math.prod(shape) > MAX_TENSOR_SIZE:
            raise HwgenError(f"{name} has shape {shape}; the limit is {MAX_TENSOR_SIZE:,} values")
        self._shapes[name] = shape
        return AffineExpression.from_node(name, math.prod(shape))


def check_finite(label: str, *arrays: ArrayLike) -> None:
    if not all((np.abs(array) < MAX_MAGNITUDE).all() for array in arrays):
        raise HwgenError(
            f"{label} has parameters that are NaN, infinite or above {MAX_MAGNITUDE:g}"
        )


def compact_affine(
    gain: np.ndarray, offset: np.ndarray, shape: TensorShape
) -> tuple[type[Scale | StepScale], np.ndarray, np.ndarray]:
    """The node class and the smallest parameters for a [step, element] gain and offset."""
    if len(gain) == len(offset) == 1:
        return Scale, compact_parameter(gain, shape), compact_parameter(offset, shape)
    both = compact_steps(np.concatenate(np.broadcast_arrays(gain, offset)), shape)
    return StepScale, both[: len(both) // 2], both[len(both) // 2 :]


def _create_scale(
    name: str, source: str, shape: TensorShape, gain: np.ndarray, offset: np.ndarray
) -> Node:
    node_class, gain, offset = compact_affine(gain, offset, shape)
    return node_class(name=name, source=source, gain=gain, offset=offset, gain_bits=FLOAT_BITS)

"""A network: nodes in order of evaluation, checked as a whole."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hwgen.errors import HwgenError
from hwgen.network.nodes import INPUT, Delay, Neuron, Node, StepScale, Synapse
from hwgen.network.ranges import MAX_VALUE_BITS, TensorType

MAX_STEPS = 65_536
MAX_NODES = 2_048
MAX_TENSOR_SIZE = 1 << 24
MAX_SYNAPSES = 1 << 28
MAX_INPUT_BITS = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Network:
    """Each node follows its sources, and `output` names the one whose steps are the result.

    With `constant_input` a sample is one frame, which every step sees. Only `as_streaming` sets
    `model_steps`, to the steps of the network that it was derived from.
    """

    input: TensorType
    steps: int
    nodes: tuple[Node, ...]
    output: str
    constant_input: bool = False
    model_steps: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_STEPS:
            raise HwgenError(f"steps must be 1 to {MAX_STEPS}, not {self.steps}")
        object.__setattr__(self, "steps", operator.index(self.steps))
        if not 1 <= len(self.nodes) <= MAX_NODES:
            raise HwgenError(f"a network has 1 to {MAX_NODES} nodes, not {len(self.nodes)}")
        if sum(node.weights.size for node in self.synapses) > MAX_SYNAPSES:
            raise HwgenError(f"a network has at most {MAX_SYNAPSES:,} synapses")
        if len(self.input.shape) not in (1, 3) or min(self.input.shape) < 1:
            raise HwgenError(f"an input is (size,) or (channels, height, width): {self.input}")
        is_too_wide = self.input.bits > MAX_INPUT_BITS and not self.is_float
        if not self.input.low <= 0 < self.input.high or is_too_wide:
            raise HwgenError(f"inputs must include 0 and fit {MAX_INPUT_BITS} bits: {self.input}")
        if len(self.by_name.keys() - {INPUT}) != len(self.nodes):
            raise HwgenError(f"nodes need distinct names, and none may be {INPUT!r}")
        if self.output not in self.by_name:
            raise HwgenError(f"the output {self.output!r} is not a node")
        for name in self.types:
            if name != self.output and not self.consumers[name]:
                raise HwgenError(f"nothing uses {name!r}; remove it")
        for node in self.nodes:
            if isinstance(node, StepScale) and node.steps != self.steps:
                raise HwgenError(f"{node.name} has {node.steps} steps, and steps={self.steps}")

    @property
    def streaming(self) -> bool:
        """Whether hardware keeps its state from one sample to the next."""
        return self.model_steps is not None

    @property
    def is_float(self) -> bool:
        return self.input.is_float

    @cached_property
    def by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        consumers: dict[str, list[Node]] = {name: [] for name in (INPUT, *self.by_name)}
        for node in self.nodes:
            for source in node.sources:
                consumers[source].append(node)
        return consumers

    @property
    def synapses(self) -> list[Synapse]:
        return [node for node in self.nodes if isinstance(node, Synapse)]

    @property
    def frames(self) -> int:
        """Input frames per sample."""
        return 1 if self.constant_input else self.steps

    @property
    def values_per_sample(self) -> int:
        """The number of values over all nodes and steps, by which batches are sized."""
        return self.steps * sum(tensor_type.size for tensor_type in self.types.values())

    @property
    def operations_per_sample(self) -> int:
        """Synapses × output positions × steps, counted densely."""
        sizes = (node.weights[0].size * self.types[node.name].size for node in self.synapses)
        return self.steps * sum(sizes)

    @cached_property
    def types(self) -> Mapping[str, TensorType]:
        """The type of INPUT and of each node, for the values that the network stores."""
        return self._infer_types(reloadable=False)

    @cached_property
    def reloadable_types(self) -> Mapping[str, TensorType]:
        """The same for any values that fit the stored widths, which `ram` hardware must hold."""
        return self._infer_types(reloadable=True)

    @cached_property
    def constant_names(self) -> frozenset[str]:
        """INPUT and the nodes that are the same on every step, and so are computed once."""
        names = {INPUT} if self.constant_input else set()
        for node in self.nodes:
            if not node.is_time_dependent and names.issuperset(node.sources):
                names.add(node.name)
        return frozenset(names)

    def as_streaming(self) -> "Network":
        """The network as a streaming design runs it: each step is a sample of its own."""
        for node in self.nodes:
            if isinstance(node, StepScale):
                raise HwgenError(
                    f"streaming=True needs the same arithmetic on every step, and {node.name} has "
                    "a gain and an offset for each"
                )
            if (
                isinstance(node, Synapse)
                and not node.is_dense
                and node.padding[0] >= node.kernel[0]
            ):
                raise HwgenError(
                    f"streaming=True needs every output row of {node.name} to read the image, and "
                    f"padding={node.padding} is not smaller than its kernel"
                )
        return replace(
            self, steps=1, constant_input=False, model_steps=self.model_steps or self.steps
        )

    def with_nodes(self, *changed: Node) -> "Network":
        """A copy in which each of `changed` replaces the node of the same name."""
        nodes = {**self.by_name, **{node.name: node for node in changed}}
        return replace(self, nodes=tuple(nodes.values()))

    def _infer_types(self, *, reloadable: bool) -> dict[str, TensorType]:
        types = {INPUT: self.input}
        for node in self.nodes:
            if isinstance(node, Delay) and node.source not in types:
                types[node.name] = self._infer_feedback_type(node)
            elif missing := [name for name in node.sources if name not in types]:
                raise HwgenError(f"{node.name} uses {missing[0]!r}, which does not come before it")
            else:
                inputs = (types[name] for name in node.sources)
                types[node.name] = node.infer_type(*inputs, reloadable=reloadable)
        for name, tensor_type in types.items():
            if (size := tensor_type.size) > MAX_TENSOR_SIZE:
                raise HwgenError(f"{name} has {size:,} values, above {MAX_TENSOR_SIZE:,}")
            if tensor_type.bits > MAX_VALUE_BITS:
                raise HwgenError(f"{name} needs {tensor_type.bits} bits, above {MAX_VALUE_BITS}")
        for node in self.nodes:
            if isinstance(node, Delay):
                node.infer_shape(types[node.source].shape)
        return types

    def _infer_feedback_type(self, delay: Delay) -> TensorType:
        source = self.by_name.get(delay.source)
        if self.is_float and source not in (None, delay):
            return TensorType.create_float(delay.shape)
        if not isinstance(source, Neuron):
            raise HwgenError(
                f"{delay.name} closes a loop, so it must delay a neuron, not {delay.source!r}"
            )
        return TensorType(delay.shape, *source.infer_range())

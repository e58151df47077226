"""The reference: runs each node's rule. For an integer network, hardware agrees bit for bit."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Delay, Neuron, Node, StepContext
from hwgen.network.nodes.base import get_compute_dtype

# A batch holds about this many values per tensor and step, which bounds the memory.
_BATCH_VALUES = 1 << 20

# Takes the step's index, and each node's [sample, *shape] output for one batch.
StepObserver = Callable[[int, Mapping[str, np.ndarray]], None]


class FaultHook:
    """The points at which a fault can enter a run. This base class changes nothing."""

    def intercept_node(self, node: Node, step: int) -> Node:
        """The node, with its stored values as they are on `step`."""
        return node

    def intercept_membrane(self, name: str, step: int, potential: np.ndarray) -> np.ndarray:
        """A neuron's saturated potential, before it is compared, reset and stored."""
        return potential

    def intercept_output(self, name: str, step: int, values: np.ndarray) -> np.ndarray:
        """A node's output. A changed spike does not change its neuron's reset."""
        return values


@dataclass(frozen=True)
class StepValues:
    """[sample, *shape] arrays by node. `potentials` are taken before any reset."""

    outputs: dict[str, np.ndarray]
    potentials: dict[str, np.ndarray]


def run(network: Network, inputs: np.ndarray, fault: FaultHook | None = None) -> np.ndarray:
    """The [sample, step, *shape] output for [sample, frame, *shape] inputs."""
    return trace(network, inputs, [network.output], fault)[network.output]


def trace(
    network: Network,
    inputs: np.ndarray,
    names: Collection[str] | None = None,
    fault: FaultHook | None = None,
    sequence: "NetworkState | None" = None,
) -> dict[str, np.ndarray]:
    """The [sample, step, *shape] outputs of the nodes `names`, or of all nodes.

    Spikes are uint8. Other values are int64, or float32 in a float network. With `sequence`, the
    network is a streaming one, and the samples are the next steps of that sequence.
    """
    check_inputs(network, inputs)
    traces: dict[str, np.ndarray] = {}
    for name in network.by_name if names is None else names:
        node, tensor_type = network.by_name.get(name), network.types[name]
        emits_spikes = isinstance(node, Neuron) and node.emits == "spikes"
        dtype = np.uint8 if emits_spikes else get_compute_dtype(tensor_type)
        traces[name] = np.empty((len(inputs), network.steps, *tensor_type.shape), dtype)
    for batch in split_batches(network, len(inputs), 1 if sequence else None):
        for step, values in enumerate(iterate_steps(network, inputs[batch], fault, sequence)):
            for name, recorded in traces.items():
                recorded[batch, step] = values.outputs[name]
    return traces


def split_batches(network: Network, sample_count: int, size: int | None = None) -> list[slice]:
    """Slices of the samples that `iterate_steps` can run in bounded memory."""
    size = size or max(1, _BATCH_VALUES // max(tensor.size for tensor in network.types.values()))
    return [slice(start, start + size) for start in range(0, sample_count, size)]


def check_inputs(network: Network, inputs: np.ndarray) -> None:
    expected = (network.frames, *network.input.shape)
    if inputs.shape[1:] != expected:
        raise HwgenError(f"the network takes samples of shape {expected}, not {inputs.shape[1:]}")
    if network.is_float:
        return
    low, high = network.input.low, network.input.high
    if inputs.dtype.kind not in "iub":
        raise HwgenError(f"the network takes integers from {low} to {high}, not {inputs.dtype}")
    if inputs.size and not low <= inputs.min() <= inputs.max() <= high:
        raise HwgenError(
            f"the network takes integers from {low} to {high}, not {inputs.min()} to {inputs.max()}"
        )


def iterate_steps(
    network: Network,
    inputs: np.ndarray,
    fault: FaultHook | None = None,
    state: "NetworkState | None" = None,
) -> Iterator[StepValues]:
    """Every node's values on each step, for one batch of [sample, frame, *shape] inputs."""
    state = state or NetworkState(network, len(inputs))
    for step in range(network.steps):
        yield state.advance_step(inputs[:, step % network.frames], fault)


def observe_steps(network: Network, inputs: np.ndarray, *observers: StepObserver) -> None:
    """Run `inputs` once, in batches, and call each observer after every step."""
    check_inputs(network, inputs)
    for batch in split_batches(network, len(inputs)):
        for step, values in enumerate(iterate_steps(network, inputs[batch])):
            for observe in observers:
                observe(step, values.outputs)


class NetworkState:
    """The membranes and delay lines of `batch_size` sequences, which may have any length."""

    def __init__(self, network: Network, batch_size: int = 1) -> None:
        self._network = network
        self._delay_lines = {
            node: deque([np.zeros((batch_size, *node.shape), np.uint8)] * node.steps, node.steps)
            for node in network.nodes
            if isinstance(node, Delay)
        }
        self._potentials: dict[str, np.ndarray] = {}
        self._step, self._outputs = 0, dict[str, np.ndarray]()

    def advance_step(self, frame: np.ndarray, fault: FaultHook | None = None) -> StepValues:
        """Run one step on a [sample, *shape] input."""
        network, step, hook = self._network, self._step, fault or FaultHook()
        constant_names = network.constant_names if fault is None else frozenset()
        # A fault can push a value past the range of the fault-free network.
        types = network.types if fault is None else network.reloadable_types
        outputs: dict[str, np.ndarray] = {
            INPUT: frame.astype(np.float32, copy=False) if network.is_float else frame
        }
        potentials = {}

        def record_membrane(name: str, potential: np.ndarray) -> np.ndarray:
            potentials[name] = hook.intercept_membrane(name, step, potential)
            return potentials[name]

        context = StepContext(step, types, self._potentials, record_membrane)
        for node in network.nodes:
            if step and node.name in constant_names:
                outputs[node.name] = self._outputs[node.name]
                continue
            if isinstance(node, Delay):
                operands = [self._delay_lines[node][0]]
            else:
                operands = [outputs[name] for name in node.sources]
            result = hook.intercept_node(node, step).evaluate(context, *operands)
            outputs[node.name] = hook.intercept_output(node.name, step, result)
        for delay, line in self._delay_lines.items():
            line.append(outputs[delay.source])
        self._step, self._outputs = (step + 1) % network.steps, outputs
        return StepValues(outputs, potentials)

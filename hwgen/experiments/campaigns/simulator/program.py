"""Lowering a network to the flat arrays that the kernels run on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.simulator import records
from hwgen.experiments.campaigns.simulator.arithmetic import Opcode
from hwgen.experiments.campaigns.simulator.vectors import LANES
from hwgen.experiments.campaigns.sites import broadcast_parameter
from hwgen.network import nodes
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Node, get_integer_range
from hwgen.network.ranges import TensorShape, TensorType

# Over all steps and tensors of one sample. The kernels hold 2 × LANES times as many: 4 GiB.
MAX_ACTIVITY_VALUES = 1 << 26

PARAMETER_SLOTS = {
    "gain": records.GAIN,
    "offset": records.OFFSET,
    "threshold": records.THRESHOLD,
    "decay": records.DECAY,
    "reset_value": records.RESET_POTENTIAL,
    "low": records.GUARD_LOW,
    "high": records.GUARD_HIGH,
}
_OPCODES: dict[type[Node], Opcode] = {
    nodes.Synapse: Opcode.SYNAPSE,
    nodes.Scale: Opcode.SCALE,
    nodes.StepScale: Opcode.SCALE,
    nodes.Guard: Opcode.GUARD,
    nodes.Neuron: Opcode.NEURON,
    nodes.Pool: Opcode.MAX_POOL,
    nodes.Add: Opcode.ADD,
    nodes.Multiply: Opcode.MULTIPLY,
    nodes.Concat: Opcode.CONCAT,
    nodes.Remap: Opcode.REMAP,
    nodes.Delay: Opcode.DELAY,
}
_CHANNELWISE_NODES = (
    nodes.Scale | nodes.StepScale | nodes.Guard | nodes.Neuron | nodes.Pool | nodes.Add
) | nodes.Multiply
_RESETS = {
    "none": records.RESET_NONE,
    "value": records.RESET_VALUE,
    "subtract": records.RESET_SUBTRACT,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelProgram:
    """`indices` gives each node's tensor. A scale that is fused into a neuron shares its tensor."""

    network: Network
    tensors: np.ndarray
    indices: Mapping[str, int]
    value_type: type
    weights: np.ndarray
    parameters: np.ndarray  # in 64 bits
    pixel_indices: np.ndarray

    @property
    def values_per_step(self) -> int:
        return int(self.tensors["pitch"] @ self.tensors["pixels"])

    @property
    def train_values(self) -> int:
        return int(self.tensors["channels"] @ self.tensors["pixels"]) * self.network.steps * LANES


def lower_network(
    network: Network, signal_types: Mapping[str, TensorType] | None = None
) -> KernelProgram:
    """With `signal_types`, a faulty value wraps at the width of its signal, as in hardware."""
    if unknown := [node for node in network.nodes if type(node) not in _OPCODES]:
        raise HwgenError(f"{unknown[0].name}: campaigns have no kernel for a {unknown[0].tag} node")
    shapes, indices = _order_tensors(network)
    tensors = _allocate_tensors(shapes, network.steps)
    value_type, magnitudes = _select_value_type(network)
    weights = _Arena(np.float32 if network.is_float else np.int32)
    parameters, pixel_indices = (
        _Arena(np.float64 if network.is_float else np.int64),
        _Arena(np.int64),
    )
    parameters.append(np.zeros(records.PARAMETER_BLOCK))  # for the tensors that have none
    fields: dict[int, dict[str, np.ndarray]] = {}
    for node in network.nodes:
        index = indices[node.name]
        tensor = tensors[index]
        # A fused scale is lowered first, and sets the source that its neuron keeps.
        if not tensor["has_scale"]:
            tensor["source"], tensor["other"] = indices[node.source], indices[node.sources[-1]]
        tensor["opcode"] = _OPCODES[type(node)]
        successor = find_path_successor(network, node)
        tensor["successor"] = indices[successor.name] if successor else 0
        tensor["feeds_only_synapses"] = node.name != network.output and all(
            isinstance(consumer, nodes.Synapse) for consumer in network.consumers[node.name]
        )
        if signal_types and not isinstance(node, nodes.Neuron):
            _set_wrapping(tensor, signal_types[node.name], value_type)
        for field in PARAMETER_SLOTS.keys() & node.get_stored_bits().keys():
            steps = network.steps if isinstance(node, nodes.StepScale) else 1
            values = broadcast_parameter(network, node, field).reshape(
                steps, tensor["channels"], -1
            )
            fields.setdefault(index, {})[field] = values
        match node:
            case nodes.Synapse():
                _lower_synapse(tensors, index, node, weights)
            case nodes.Scale() | nodes.StepScale():
                tensor["has_scale"], tensor["shift"] = True, node.shift
                tensor["is_narrow_scale"] = _is_narrow_scale(node, magnitudes)
            case nodes.Neuron():
                _lower_neuron(tensors, index, node)
            case nodes.Pool():
                tensor["opcode"] = Opcode.MAX_POOL if node.kind == "max" else Opcode.SUM_POOL
                _set_window(tensor, node.kernel, node.stride, node.padding)
            case nodes.Remap():
                tensor["first_index"] = pixel_indices.append(np.array(node.rows + node.columns))
            case nodes.Delay():
                chain = tensors[index : index + node.steps]
                sources = [*range(index + 1, index + node.steps), indices[node.source]]
                chain["opcode"], chain["source"], chain["other"] = Opcode.DELAY, sources, sources
    for index, tensor_fields in fields.items():
        _lower_parameters(tensors[index], tensor_fields, parameters)
    is_windowed = np.isin(tensors["opcode"], [Opcode.SYNAPSE, Opcode.MAX_POOL, Opcode.SUM_POOL])
    for index in np.flatnonzero(is_windowed & (tensors["is_dense"] == 0)).tolist():
        readers = _list_readers(tensors[index], tensors[tensors[index]["source"]])
        tensors[index]["first_index"] = pixel_indices.append(readers)
    return KernelProgram(
        network=network,
        tensors=tensors,
        indices=indices,
        value_type=value_type,
        weights=weights.concatenate(),
        parameters=parameters.concatenate(),
        pixel_indices=pixel_indices.concatenate(),
    )


def find_path_successor(network: Network, node: Node) -> Node | None:
    """The only consumer of `node`, if it keeps the channels apart."""
    consumers = network.consumers[node.name]
    if len(consumers) != 1 or node.name == network.output:
        return None
    return consumers[0] if isinstance(consumers[0], _CHANNELWISE_NODES) else None


class _Arena:
    def __init__(self, dtype: type) -> None:
        self._arrays: list[np.ndarray] = [np.zeros(0, dtype)]
        self._size = 0

    def append(self, values: np.ndarray) -> int:
        """Add `values` in C order, and return the index of the first."""
        self._arrays.append(values.astype(self._arrays[0].dtype, order="C").ravel())
        self._size += values.size
        return self._size - values.size

    def concatenate(self) -> np.ndarray:
        return np.concatenate(self._arrays)


def _order_tensors(network: Network) -> tuple[list[TensorShape], dict[str, int]]:
    """The tensors' shapes in order of evaluation, and each node's index among them."""

    def count_upstream_delays(node: Node | None) -> int:
        count = 0
        while isinstance(node, nodes.Delay) and count < len(network.nodes):
            node, count = network.by_name.get(node.source), count + 1
        return count

    shapes: list[TensorShape] = []
    indices = {}
    # A delay is a chain of one-step tensors. Each runs before its source, which then still holds
    # the previous step.
    for node in sorted(network.nodes, key=count_upstream_delays, reverse=True):
        if isinstance(node, nodes.Delay):
            indices[node.name] = len(shapes)
            shapes += [node.shape] * node.steps
    indices[INPUT] = len(shapes)
    shapes.append(network.input.shape)
    fused = {}
    for node in network.nodes:
        shape, successor = network.types[node.name].shape, find_path_successor(network, node)
        if isinstance(node, nodes.Scale | nodes.StepScale) and isinstance(successor, nodes.Neuron):
            fused[node.name] = successor.name
        elif not isinstance(node, nodes.Delay):
            # A synapse follows the sum of its inputs, and a neuron follows its stored potential.
            if isinstance(node, nodes.Synapse) and not node.is_float:
                shapes.append((node.groups, *shape[1:]))
            elif isinstance(node, nodes.Neuron):
                shapes.append(shape)
            indices[node.name] = len(shapes)
            shapes.append(shape)
    return shapes, indices | {scale: indices[neuron] for scale, neuron in fused.items()}


def _allocate_tensors(shapes: list[TensorShape], steps: int) -> np.ndarray:
    channels, height, width = np.array([(*shape, 1, 1)[:3] for shape in shapes]).T
    pixels, pitch = height * width, channels + -channels % LANES
    if (value_count := int(pitch @ pixels) * steps) > MAX_ACTIVITY_VALUES:
        raise HwgenError(
            f"one sample produces {value_count:,} values in this network, and a campaign holds "
            f"at most {MAX_ACTIVITY_VALUES:,}; use fewer steps"
        )
    tensors = np.zeros(len(shapes), records.TENSOR)
    tensors["channels"], tensors["height"], tensors["width"] = channels, height, width
    tensors["pixels"], tensors["pitch"], tensors["wrap_mask"] = pixels, pitch, -1
    sizes = {"value": pitch * pixels, "pixel": pixels, "train": channels * pixels * steps * LANES}
    for name, size in sizes.items():
        tensors[f"first_{name}"] = size.cumsum() - size
    return tensors


def _select_value_type(network: Network) -> tuple[type, Mapping[str, int]]:
    """The type, and each integer node's largest magnitude under any stored values.

    The type is int32, which fills twice the lanes, if no tensor can overflow it.
    """
    if network.is_float:
        return np.float64, {}
    magnitudes = {INPUT: max(network.input.high, -network.input.low)}
    for node in network.nodes:
        if isinstance(node, nodes.Neuron):  # a delay may refer to one before it is reached
            is_spiking = node.emits == "spikes"
            magnitudes[node.name] = 2 * node.max_spikes if is_spiking else 1 << node.membrane_bits
    largest = 0
    for node in network.nodes:
        first, last = magnitudes[node.source], magnitudes[node.sources[-1]]
        match node:
            case nodes.Synapse():
                magnitude = node.weights[0].size * first << node.weight_bits
            case nodes.Scale() | nodes.StepScale():
                total = (first << node.gain_bits - 1) + (1 << node.offset_bits - 1)
                magnitude = (total >> node.shift) + 1
            case nodes.Neuron():
                factor = (2 << node.decay_shift) + node.max_spikes + 1
                magnitude = first + (factor << node.membrane_bits - 1)
            case nodes.Pool(kind="sum"):
                magnitude = first * math.prod(node.kernel)
            case nodes.Add():
                magnitude = first + last
            case nodes.Multiply():
                magnitude = first * last
            case _:  # the other nodes only select values
                magnitude = max(first, last)
        magnitudes.setdefault(node.name, magnitude)
        largest = max(largest, magnitude)
    return np.int32 if largest < 1 << 31 else np.int64, magnitudes


def _is_narrow_scale(node: nodes.Scale | nodes.StepScale, magnitudes: Mapping[str, int]) -> bool:
    if node.source not in magnitudes:
        return False
    gain, offset = (max(int(v.max()), -int(v.min())) for v in (node.gain, node.offset))
    # Wrapping a negative value to an unsigned width can double its magnitude.
    return 2 * magnitudes[node.source] * gain + offset < 1 << 31


def _list_readers(tensor: np.void, source: np.void) -> np.ndarray:
    """The [input pixel, READER_COLUMNS] table, which spares the kernels five divisions a pixel."""
    y, x = np.divmod(np.arange(source["pixels"]), source["width"])
    columns = []
    for position, axis, size in ((y, "y", tensor["height"]), (x, "x", tensor["width"])):
        padded, stride = position + tensor[f"pad_{axis}"], tensor[f"stride_{axis}"]
        first = (padded - tensor[f"kernel_{axis}"] + stride).clip(min=0) // stride
        columns += [first, (padded // stride + 1).clip(max=size)]
    # Kernel columns are stored in reverse, so at stride 1 a row of outputs reads adjacent weights.
    taps = (y + tensor["pad_y"] + 1) * tensor["kernel_x"] - 1 - x - tensor["pad_x"]
    return np.column_stack([*columns, taps])


def _set_wrapping(tensor: np.void, signal_type: TensorType, value_type: type) -> None:
    if signal_type.bits < np.iinfo(value_type).bits:
        tensor["wrap_low"] = get_integer_range(signal_type.bits, signed=signal_type.signed)[0]
        tensor["wrap_mask"] = (1 << signal_type.bits) - 1


def _set_window(tensor: np.void, kernel: nodes.Pair, stride: nodes.Pair, pad: nodes.Pair) -> None:
    tensor["kernel_y"], tensor["kernel_x"] = kernel
    tensor["stride_y"], tensor["stride_x"] = stride
    tensor["pad_y"], tensor["pad_x"] = pad


def _pad_to_vectors(values: np.ndarray) -> np.ndarray:
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % LANES)])


def _lower_parameters(tensor: np.void, fields: Mapping[str, np.ndarray], arena: _Arena) -> None:
    """`fields` are [step, channel, pixel], with a length of 1 along the axes that they share."""
    steps, _, pixels = np.broadcast_shapes(*(values.shape for values in fields.values()))
    shape = (steps, pixels, tensor["pitch"] // LANES, records.PARAMETER_BLOCK)
    blocks = np.zeros(shape, np.result_type(*fields.values()))
    for field, values in fields.items():
        vectors = _pad_to_vectors(values.swapaxes(1, 2)).reshape(len(values), -1, shape[2], LANES)
        blocks[..., PARAMETER_SLOTS[field] : PARAMETER_SLOTS[field] + LANES] = vectors
    tensor["first_parameter"] = arena.append(blocks)
    tensor["step_stride"] = blocks[0].size if steps > 1 else 0
    tensor["pixel_stride"] = blocks[0, 0].size if pixels > 1 else 0


def _lower_synapse(tensors: np.ndarray, index: int, node: nodes.Synapse, weights: _Arena) -> None:
    source = tensors[tensors[index]["source"]]
    kernel = (source["height"], source["width"]) if node.is_dense else node.kernel
    window = (kernel, (1, 1), (0, 0)) if node.is_dense else (kernel, node.stride, node.padding)
    centred = node.get_centred_weights().reshape(len(node.weights), -1, *kernel)
    matrices = {index: centred}
    if not node.is_float:
        matrices[index - 1] = np.ones((node.groups, *centred.shape[1:]), np.int32)
        for field in ("opcode", "source", "other"):
            tensors[index - 1][field] = tensors[index][field]
        tensors[index - 1]["is_input_sum"] = True
    for target, matrix in matrices.items():
        # Groups become one block-diagonal matrix.
        blocks = matrix.reshape(node.groups, -1, *matrix.shape[1:])
        dense = np.zeros((*blocks.shape[:2], node.groups, *matrix.shape[1:]), matrix.dtype)
        dense[range(node.groups), :, range(node.groups)] = blocks
        by_input = dense.reshape(len(matrix), -1, *kernel).transpose(1, 2, 3, 0)
        by_input = by_input if node.is_dense else by_input[:, :, ::-1]
        tensors[target]["is_dense"] = node.is_dense
        tensors[target]["first_weight"] = weights.append(_pad_to_vectors(by_input))
        _set_window(tensors[target], *window)


def _lower_neuron(tensors: np.ndarray, index: int, node: nodes.Neuron) -> None:
    tensor = tensors[index]
    tensors[index - 1]["opcode"], tensor["other"] = Opcode.POTENTIAL, index - 1
    tensor["low"], tensor["high"] = node.membrane_range
    tensor["decay_shift"], tensor["reset"] = node.decay_shift, _RESETS[node.reset]
    tensor["late_reset"], tensor["strict"] = node.late_reset, node.strict
    tensor["max_spikes"], tensor["emits_spikes"] = node.max_spikes, node.emits == "spikes"

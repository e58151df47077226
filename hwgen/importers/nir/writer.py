"""An integer network as a NIR graph, in the network's own units.

NIR has neither rounding nor saturation. The average loss of each rounding becomes a bias.
"""

import json
from itertools import pairwise

import nir
import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from hwgen.errors import HwgenError
from hwgen.importers.expressions import is_per_channel
from hwgen.importers.nir.files import PIPELINE_KEY, PIPELINE_TENSORS_KEY
from hwgen.importers.quantization.membranes import compute_leak_loss
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import INPUT, Add, Delay, Neuron, Node, Pool, Scale, Synapse
from hwgen.network.ranges import TensorShape

_INEXPRESSIBLE_FEATURES = {
    "pool": "max pooling",
    "guard": "a guard or a ReLU",
    "concat": "a concatenation",
    "multiply": "a product of two tensors",
    "remap": "padding, cropping or upsampling",
    "step_scale": "gains or offsets that differ between steps",
}


def create_nir_graph(model: Model, dt: float) -> nir.NIRGraph:
    network = model.network
    if network.is_float:
        raise HwgenError("the model is float32; only an integer model can be exported to NIR")
    writer = _NirWriter(network, dt)
    for node in network.nodes:
        writer.write_node(node)
    output = writer.add_node("output", nir.Output(np.array(network.types[network.output].shape)))
    edges = [(writer.last_parts[source], target) for source, target in writer.input_edges]
    edges += [*writer.inner_edges, (writer.last_parts[network.output], output)]
    pipeline, tensors = model.pipeline.to_stored()
    metadata = {
        "dt": float(dt),
        "steps": network.steps,
        PIPELINE_KEY: json.dumps(pipeline),
        PIPELINE_TENSORS_KEY: np.frombuffer(safetensors.numpy.save(tensors), np.uint8),
    }
    return nir.NIRGraph(writer.nodes, edges, metadata=metadata)


class _NirWriter:
    """Each of the network's nodes becomes a chain of NIR nodes, its parts."""

    def __init__(self, network: Network, dt: float) -> None:
        self._network, self._dt = network, dt
        self.nodes: dict[str, nir.NIRNode] = {INPUT: nir.Input(np.array(network.input.shape))}
        self.inner_edges: list[tuple[str, str]] = []
        # These start at the network's own nodes, which in a loop are not written yet.
        self.input_edges: list[tuple[str, str]] = []
        self.last_parts = {INPUT: INPUT}
        self._implicit_delays: dict[str, str] = {}

    def add_node(self, name: str, node: nir.NIRNode) -> str:
        name = name.replace("/", "_")  # HDF5's separator
        while name in self.nodes:
            name += "_"
        self.nodes[name] = node
        return name

    def write_node(self, node: Node) -> None:
        if node.name in self.last_parts:
            return
        if isinstance(node, Delay) and node.steps == 1 and self._feeds(node.name, node.source):
            # NIR's readers give a loop one step themselves.
            self._implicit_delays[node.name] = node.source
            return
        parts = reversed(self._create_parts(node))
        names = [self.add_node(node.name, part) for part in parts][::-1]
        sources = dict.fromkeys(self._implicit_delays.get(name, name) for name in node.sources)
        self.input_edges += [(source, names[0]) for source in sources]
        self.inner_edges += pairwise(names)
        self.last_parts[node.name] = names[-1]
        if scale := self._get_folded_scale(node):
            self.last_parts[scale.name] = names[-1]

    def _feeds(self, source: str, target: str) -> bool:
        """Whether `target` depends on `source` within one step."""
        descendants = {source}
        for node in self._network.nodes:
            if not isinstance(node, Delay) and descendants.intersection(node.sources):
                descendants.add(node.name)
        return target in descendants

    def _get_folded_scale(self, node: Node) -> Scale | None:
        consumers = self._network.consumers[node.name]
        if (
            not isinstance(node, Synapse)
            or len(consumers) != 1
            or node.name == self._network.output
        ):
            return None
        return consumers[0] if isinstance(consumers[0], Scale) else None

    def _create_parts(self, node: Node) -> list[nir.NIRNode]:
        shape = self._network.types[node.name].shape
        match node:
            case Synapse():
                return self._create_synapse(node, shape)
            case Scale():
                gain, bias = _get_real_parameters(node, shape)
                if not bias.any():
                    return [nir.Scale(gain)]
                gain, bias = (_get_channel_values(node, part) for part in (gain, bias))
                if len(shape) == 1:
                    return [nir.Affine(np.diag(gain), bias)]
                return [nir.Conv2d(shape[1:], np.diag(gain)[:, :, None, None], 1, 0, 1, 1, bias)]
            case Neuron():
                return [self._create_neurons(node, shape)]
            case Pool(kind="sum"):
                return [nir.SumPool2d(*map(np.array, (node.kernel, node.stride, node.padding)))]
            case Add():
                return [nir.Scale(np.full(shape, 1.0 + (node.source == node.other)))]
            case Delay():
                return [nir.Delay(np.full(shape, node.steps * self._dt))]
        raise _create_unsupported_error(
            node, _INEXPRESSIBLE_FEATURES.get(node.tag, f"the type {node.tag}")
        )

    def _create_synapse(self, node: Synapse, shape: TensorShape) -> list[nir.NIRNode]:
        weights, bias = node.get_centred_weights().astype(np.float64), np.zeros(shape[0])
        if scale := self._get_folded_scale(node):
            gain, bias = (_get_channel_values(scale, p) for p in _get_real_parameters(scale, shape))
            weights *= gain[:, None]
        input_shape = self._network.types[node.source].shape
        if node.is_dense:
            flatten = nir.Flatten({"input": np.array(input_shape)}, 0)
            return [flatten] * (len(input_shape) > 1) + [nir.Affine(weights, bias)]
        # The `nir` package ignores `groups` in its type check, so the groups are written out.
        kernels = np.zeros((node.groups, shape[0] // node.groups, node.groups, weights.shape[1]))
        for group, block in enumerate(np.split(weights, node.groups)):
            kernels[group, :, group] = block
        kernels = kernels.reshape(shape[0], input_shape[0], *node.kernel)
        return [nir.Conv2d(input_shape[1:], kernels, node.stride, node.padding, 1, 1, bias)]

    def _create_neurons(self, node: Neuron, shape: TensorShape) -> nir.NIRNode:
        def expand(values: ArrayLike) -> np.ndarray:
            return np.full(shape, values, np.float64)

        is_spiking = node.emits == "spikes"
        if node.max_spikes > 1:
            raise _create_unsupported_error(node, f"up to {node.max_spikes} spikes per step")
        if is_spiking and not node.decay.any() and node.reset == "none":
            return nir.Threshold(expand(node.threshold - 0.5))
        if node.late_reset and node.reset != "none":
            raise _create_unsupported_error(node, "a reset on the next step")
        if node.reset != ("value" if is_spiking else "none"):
            raise _create_unsupported_error(
                node, f"the reset {node.reset!r} with an output of {node.emits}"
            )
        # NIR fires above its threshold, and an integer potential at it.
        firing = {"v_threshold": expand(node.threshold - 0.5), "v_reset": expand(node.reset_value)}
        leak = expand(1 - node.decay / 2**node.decay_shift)
        if not leak.any():
            r = expand(1 / self._dt)
            return nir.IF(r=r, **firing) if is_spiking else nir.I(r=r)
        if leak.min() <= 0:
            raise _create_unsupported_error(node, "a decay of 1 or more beside leaking neurons")
        leaking = {"tau": self._dt / leak, "r": 1 / leak, "v_leak": -compute_leak_loss(node) / leak}
        return nir.LIF(**leaking, **firing) if is_spiking else nir.LI(**leaking)


def _get_real_parameters(scale: Scale, shape: TensorShape) -> tuple[np.ndarray, np.ndarray]:
    divisor = 2**scale.shift
    bias = (scale.offset - (divisor - 1) / 2) / divisor
    # Half of the offset's own least significant bit is not a bias.
    bias = np.where(np.abs(bias) * divisor <= 0.5, 0, bias)
    return np.full(shape, scale.gain / divisor), np.full(shape, bias)


def _get_channel_values(node: Node, values: np.ndarray) -> np.ndarray:
    if values.ndim > 1 and not is_per_channel(values.reshape(1, -1), values.shape):
        raise _create_unsupported_error(node, "a gain or bias that varies within a channel")
    return values.reshape(len(values), -1)[:, 0]


def _create_unsupported_error(node: Node, feature: str) -> HwgenError:
    return HwgenError(
        f"{node.name} has {feature}, which NIR cannot express; export the weights to .npz instead"
    )

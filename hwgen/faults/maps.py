"""A fault map: which stored values are faulty, and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.graph import Network
from hwgen.network.nodes import Pair, Synapse, get_integer_range, sign_extend

WHOLE_WEIGHT = -1  # the mask of a value with every bit stuck

# A node's name, and one of its stored fields.
ParameterKey = tuple[str, str]


@dataclass(frozen=True)
class ParameterSite:
    """A stored array other than weights, in the shape that a `ram` design holds it."""

    node: str
    field: str
    shape: tuple[int, ...]
    bits: int
    signed: bool

    @property
    def key(self) -> ParameterKey:
        return self.node, self.field

    @property
    def value_range(self) -> Pair:
        return get_integer_range(self.bits, signed=self.signed)

    def broadcast_values(self, values: np.ndarray) -> np.ndarray:
        """A node's array in `shape`. The axes that it lacks are the last ones."""
        expanded = values.reshape(values.shape + (1,) * (len(self.shape) - values.ndim))
        return np.broadcast_to(expanded, self.shape)

    def decode_bits(self, patterns: np.ndarray) -> np.ndarray:
        """The values that the low `bits` bits of `patterns` represent."""
        return sign_extend(patterns, self.bits) if self.signed else patterns & self.value_range[1]


@dataclass(frozen=True)
class Layer:
    """What a fault map needs to know of a `Synapse` node.

    `parameters` are its zero points, and the arrays of the nodes between it and the next synapse.
    """

    name: str
    shape: tuple[int, ...]
    weight_bits: int
    parameters: tuple[ParameterSite, ...] = field(default=(), compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.shape[0], self.size // self.shape[0]

    @property
    def full_scale(self) -> int:
        """The code of the weight +1. SA1 reads as this, and SA0 as its negative."""
        return get_integer_range(self.weight_bits)[1]


def layers_of(network: Network) -> list[Layer]:
    """The layers to draw a map for, in the network's order."""
    if network.is_float:
        raise HwgenError("a fault map needs an integer network, and this one is float32")
    sites: dict[str, list[ParameterSite]] = {node.name: [] for node in network.synapses}
    layer_name = next(iter(sites), None)
    for node in network.nodes:
        layer_name = node.name if isinstance(node, Synapse) else layer_name
        channel_shape = node.list_parameter_shapes(network.types[node.name].shape)[1]
        for name, bits in node.get_stored_bits().items():
            if name != "weights" and layer_name is not None:
                shape = max(getattr(node, name).shape, channel_shape, key=_rank_shape)
                site = ParameterSite(node.name, name, shape, bits, node.is_signed(name))
                sites[layer_name].append(site)
    return [
        Layer(node.name, node.weights.shape, node.weight_bits, tuple(sites[node.name]))
        for node in network.synapses
    ]


def _rank_shape(shape: tuple[int, ...]) -> Pair:
    return math.prod(shape), len(shape)


def find_layer(layers: Sequence[Layer], key: str) -> Layer:
    """The layer with the name `key`, or with that number counted from 1."""
    by_key = {str(number): layer for number, layer in enumerate(layers, 1)}
    by_key |= {layer.name.casefold(): layer for layer in layers}
    by_key |= {layer.name: layer for layer in layers}
    if match := by_key.get(key) or by_key.get(key.casefold()):
        return match
    names = ", ".join(layer.name for layer in layers)
    raise HwgenError(f"there is no layer {key!r}; give 1 to {len(layers)}, or one of {names}")


@dataclass(frozen=True, eq=False)
class LayerFaults:
    """Arrays in the shape of the layer's weights.

    `stuck_mask` and `stuck_value` are int16, as in `Synapse`. The bits set in `flip_mask` read
    inverted. Where `noisy` is set, each read adds Gaussian noise of deviation `sigma`, on the scale
    on which weights span [−1, 1].
    """

    layer: Layer
    stuck_mask: np.ndarray
    stuck_value: np.ndarray
    noisy: np.ndarray | None = None
    sigma: float = 0.0
    flip_mask: np.ndarray | None = None

    @staticmethod
    def create_fault_free(layer: Layer) -> "LayerFaults":
        return LayerFaults(layer, np.zeros(layer.shape, np.int16), np.zeros(layer.shape, np.int16))

    @property
    def faulty(self) -> np.ndarray:
        faulty = self.stuck_mask != 0
        for more in (self.noisy, self.flip_mask):
            faulty = faulty if more is None else faulty | (more != 0)
        return faulty


@dataclass(frozen=True, eq=False)
class ParameterFaults:
    """int64 arrays in the shape of `site`, with the meaning that they have in `LayerFaults`."""

    site: ParameterSite
    stuck_mask: np.ndarray
    stuck_value: np.ndarray
    flip_mask: np.ndarray | None = None

    def read_values(self, stored: np.ndarray) -> np.ndarray:
        """What the faulty cells return after `stored` was written."""
        values = self.site.broadcast_values(stored)
        values = values if self.flip_mask is None else values ^ self.flip_mask
        return self.site.decode_bits(values & ~self.stuck_mask | self.stuck_value & self.stuck_mask)


@dataclass(frozen=True, eq=False)
class FaultMap:
    """`layers` has every synapse node by name. `parameters` has only the arrays with faults."""

    layers: Mapping[str, LayerFaults]
    seed: int = 0  # of the noise that `apply` freezes
    parameters: Mapping[ParameterKey, ParameterFaults] = field(default_factory=dict)

    @staticmethod
    def from_network(network: Network) -> "FaultMap":
        """The map that `network` carries."""
        layers = {}
        for layer, node in zip(layers_of(network), network.synapses, strict=True):
            if node.stuck_mask is None or node.stuck_value is None:
                layers[layer.name] = LayerFaults.create_fault_free(layer)
            else:
                value = node.stuck_value & node.stuck_mask
                layers[layer.name] = LayerFaults(layer, node.stuck_mask, value)
        return FaultMap(layers)

    @property
    def ratio(self) -> float:
        """The fraction of all synapses that are faulty."""
        faulty_count = sum(int(faults.faulty.sum()) for faults in self.layers.values())
        return faulty_count / max(1, sum(faults.layer.size for faults in self.layers.values()))

    def apply(self, network: Network, *, read: int = 0) -> Network:
        """`network` with these faults instead of any that it had. Its stored weights are kept.

        Bit-exact hardware has no noise, so noisy and flipped weights are frozen into the mask at
        the values of one read; `read` numbers the independent reads. Other parameters have no
        masks, and are replaced by the values that they read as.
        """
        layers = layers_of(network)
        sites = {site for layer in layers for site in layer.parameters}
        if {faults.layer for faults in self.layers.values()} != set(layers) or any(
            faults.site not in sites for faults in self.parameters.values()
        ):
            raise HwgenError("the fault map was made for other layers, shapes or weight widths")
        rng = np.random.default_rng([self.seed, read, 0x525746])
        nodes = dict(network.by_name)
        for node in network.synapses:
            nodes[node.name] = _apply_weight_faults(node, self.layers[node.name], rng)
        for (name, parameter), faults in self.parameters.items():
            values = faults.read_values(getattr(nodes[name], parameter))
            nodes[name] = nodes[name].replace_fields({parameter: values})
        return network.with_nodes(*nodes.values())


def _apply_weight_faults(node: Synapse, faults: LayerFaults, rng: np.random.Generator) -> Synapse:
    mask, value = faults.stuck_mask, faults.stuck_value
    if faults.flip_mask is not None:
        mask, value = mask | faults.flip_mask, value | ~node.weights & faults.flip_mask & ~mask
    if faults.noisy is not None:
        limit = faults.layer.full_scale
        noise = faults.sigma * limit * rng.standard_normal(int(faults.noisy.sum()))
        mask, value = mask.copy(), value.copy()
        mask[faults.noisy] = WHOLE_WEIGHT
        value[faults.noisy] = np.rint(node.weights[faults.noisy] + noise).clip(-limit, limit)
    if not mask.any():
        return replace(node, stuck_mask=None, stuck_value=None)
    return replace(node, stuck_mask=mask, stuck_value=value)

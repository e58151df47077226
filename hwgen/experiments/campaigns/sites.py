"""Fault sites: the arrays of bits that a campaign can strike."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from hwgen.network.graph import Network
from hwgen.network.nodes import Neuron, Node, Scale, StepScale, Synapse

# The stored field that each parameter target names.
PARAMETER_FIELDS = {
    "weight": "weights",
    "mask": "masks",
    "bias": "offset",
    "gain": "gain",
    "shift": "shift",
    "zero_point": "zero_point",
    "leak": "decay",
    "threshold": "threshold",
    "reset": "reset_value",
    "guard_low": "low",
    "guard_high": "high",
}
NEURON_TARGETS = ("membrane", "spike")
# Bits of a memory that hold no value of the network.
OVERHEAD_TARGETS = ("check", "padding")
# State that exists only in the RTL.
STATE_TARGETS = ("control", "pipeline", "buffer", "table")
TARGETS = (*PARAMETER_FIELDS, *NEURON_TARGETS, *OVERHEAD_TARGETS, *STATE_TARGETS)
FIELD_TARGETS = {field: target for target, field in PARAMETER_FIELDS.items()} | {
    "membrane": "membrane"
}

# From flat indices to the words that are stored there.
WordReader = Callable[[np.ndarray], np.ndarray]
# From flat indices and any words there to the values that the arithmetic then uses.
WordDecoder = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class FaultSite:
    """One target of one node: `copies` arrays of `shape`, whose words are `bits` wide.

    `read_words` is None where the contents change at run time. A check or padding
    site belongs to the memory of `field`. A site with `is_state` is struck in RTL; its
    `node` is an engine, and each of its words is one bit.
    """

    layer: str
    node: str
    target: str
    field: str | None = None
    shape: tuple[int, ...]
    bits: int
    copies: int = 1
    signed: bool = False
    read_words: WordReader | None = None
    decode_words: WordDecoder | None = None
    protection: str = "none"
    is_replicated: bool = False  # each copy serves only some reads; the fast path strikes them all
    is_state: bool = False

    @property
    def size(self) -> int:
        return self.copies * math.prod(self.shape)

    @property
    def bit_count(self) -> int:
        return self.size * self.bits

    @property
    def target_name(self) -> str:
        """The target as files spell it: a node has one check site for each of its memories."""
        if self.target in OVERHEAD_TARGETS:
            return f"{FIELD_TARGETS[str(self.field)]}_{self.target}"
        return self.target


def map_layers(network: Network) -> Mapping[str, str]:
    """Each node's layer: the nearest synapse at or before it."""
    layers: dict[str, str] = {}
    for node in network.nodes:
        is_synapse = isinstance(node, Synapse)
        layers[node.name] = node.name if is_synapse else layers.get(node.source, node.name)
    return layers


def list_nominal_sites(network: Network) -> tuple[FaultSite, ...]:
    """Every parameter at its declared width, and every neuron's membrane and spikes."""
    sites, layers = [], map_layers(network)
    for node in network.nodes:
        widths = get_nominal_widths(network, node)
        for target, field in PARAMETER_FIELDS.items():
            is_unused = isinstance(node, Neuron) and target == "reset" and node.reset != "value"
            if field not in widths or is_unused:
                continue
            words = broadcast_parameter(network, node, field)
            decode_words = None
            if isinstance(node, Synapse) and field == "weights" and not node.is_float:
                decode_words = partial(_read_weights, node)
            site = FaultSite(
                layer=layers[node.name],
                node=node.name,
                target=target,
                field=field,
                shape=words.shape,
                bits=widths[field],
                signed=node.is_signed(field),
                read_words=words.flat.__getitem__,
                decode_words=decode_words,
            )
            sites.append(site)
        if isinstance(node, Neuron):
            sites += list_neuron_sites(network, node, layers[node.name])
    return tuple(sites)


def list_neuron_sites(network: Network, node: Neuron, layer: str) -> list[FaultSite]:
    create = partial(FaultSite, layer=layer, node=node.name, shape=network.types[node.name].shape)
    membrane = create(target="membrane", bits=node.membrane_bits, signed=True)
    spike = create(target="spike", bits=node.max_spikes.bit_length())
    return [membrane, spike] if node.emits == "spikes" else [membrane]


def get_nominal_widths(network: Network, node: Node) -> dict[str, int]:
    """The width of each field that is a site. In float32 these are the thesis's parameters."""
    widths = node.get_stored_bits()
    if not network.is_float:
        return widths
    is_bias = isinstance(node, Scale) and isinstance(network.by_name.get(node.source), Synapse)
    fields = ("offset",) if is_bias else ("weights", "threshold", "decay")
    return {field: bits for field, bits in widths.items() if field in fields}


def broadcast_parameter(network: Network, node: Node, field: str) -> np.ndarray:
    """A stored field with at least one value per channel. A `StepScale` keeps its step axis."""
    values, shape = getattr(node, field), network.types[node.name].shape
    steps = (network.steps,) if isinstance(node, StepScale) else ()
    if field == "weights" or (field != "zero_point" and values.shape == (*steps, *shape)):
        return values
    return np.broadcast_to(values.reshape(*steps, -1), (*steps, shape[0]))


def _read_weights(synapse: Synapse, indices: np.ndarray, words: np.ndarray) -> np.ndarray:
    """The weights at `indices` as read through their masks and bounds, if they hold `words`."""

    def select(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values.reshape(-1, 1)[indices]

    bound = synapse.read_bound
    if bound is not None and bound.ndim:
        bound = bound[indices // synapse.weights[0].size]
    column = Synapse(
        name=synapse.name,
        source=synapse.source,
        weights=words[:, None],
        weight_bits=synapse.weight_bits,
        stuck_mask=select(synapse.stuck_mask),
        stuck_value=select(synapse.stuck_value),
        read_bound=bound,
    )
    return column.read_weights[:, 0]

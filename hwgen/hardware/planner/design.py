"""A network together with the form in which its values are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from hwgen.hardware.planner.masks import (
    MaskEncoding,
    select_narrowest_encoding,
    select_reloadable_encoding,
)
from hwgen.hardware.planner.memory_geometry import StateBuffer
from hwgen.network.graph import Network
from hwgen.network.nodes import Delay, Neuron, Node, Synapse
from hwgen.network.nodes.elementwise import AffineNode
from hwgen.network.ranges import TensorType
from hwgen_common.formats.manifest import FaultMasks, Manifest
from hwgen_common.formats.memory_records import Correction, Placement, Protection, WeightStorage

SHIFT_BITS = 5
# In `Design.corrections`, the key that stands for the control registers.
CONTROL_KEY = "control"


@dataclass(frozen=True)
class Storage:
    """How one per-neuron parameter is stored: as a `constant` in the logic, or in memory."""

    bits: int
    signed: bool
    constant: int | None = None
    per_position: bool = False  # else one value per channel


@dataclass(frozen=True, eq=False)
class Design:
    """`placements` and `corrections` are the planner's choices, from `weights` and `protection`.

    `placements` is by synapse name; a synapse without one uses the default RAM type. `corrections`
    is by `MemoryLayout.key`. `self_test` applies to `ram` designs, and is False only in version 1.
    """

    network: Network
    fault_masks: FaultMasks
    any_fault_map: bool = False
    family: str = "xcup"
    protection: Protection = "detect"
    weights: WeightStorage = "auto"
    self_test: bool = True
    placements: Mapping[str, Placement] = field(default_factory=dict)
    corrections: Mapping[str, Correction] = field(default_factory=dict)
    external_bus_bits: int = 512
    external_cycles_per_beat: float = 1.0
    logic_multipliers: bool = False  # gains and zero points take adder trees, and no DSPs

    @property
    def reloadable(self) -> bool:
        return self.fault_masks == "ram"

    @property
    def has_self_test(self) -> bool:
        return self.reloadable and self.self_test

    @property
    def is_protected(self) -> bool:
        return self.protection != "none"

    @property
    def requires_load(self) -> bool:
        """Whether the host fills any memory."""
        return self.reloadable or any(value != "block" for value in self.placements.values())

    @property
    def exposes_membranes(self) -> bool:
        """Whether the host can save and restore a sequence. The load bus cannot reach a delay."""
        has_delay = any(isinstance(node, Delay) for node in self.network.nodes)
        return self.network.streaming and not has_delay

    @property
    def has_load_bus(self) -> bool:
        return self.requires_load or self.exposes_membranes

    def is_sequence_state(self, buffer: StateBuffer) -> bool:
        return self.exposes_membranes and buffer.role == "membrane"

    @property
    def triplication(self) -> Literal["none", "control", "all"]:
        """Which registers are triplicated."""
        if self.protection == "full":
            return "all"
        return "control" if CONTROL_KEY in self.corrections else "none"

    @property
    def read_latency(self) -> int:
        """Cycles from a memory's address to its row: the RAM's register, and an output register."""
        return 2

    @cached_property
    def external_nodes(self) -> frozenset[str]:
        return frozenset(name for name, value in self.placements.items() if value == "external")

    @property
    def indexed_placements(self) -> dict[int, Placement]:
        """`placements` by synapse index, since a reloaded model may have other node names."""
        names = [node.name for node in self.network.synapses]
        return {n: self.placements[name] for n, name in enumerate(names) if name in self.placements}

    def describe_memory_structure(self) -> list[str]:
        """The memory options as text for the structure hash; empty for a version-1 design."""
        parts = [f"protection={self.protection}"] * self.is_protected
        parts += ["self_test"] * self.has_self_test
        parts += ["exposes_membranes"] * self.exposes_membranes
        parts += [f"bus_bits={self.external_bus_bits}"] * bool(self.external_nodes)
        options = [*self.indexed_placements.items(), *sorted(self.corrections.items())]
        return parts + [f"{key}={value}" for key, value in options]

    @property
    def types(self) -> Mapping[str, TensorType]:
        return self.network.reloadable_types if self.reloadable else self.network.types

    @cached_property
    def masks(self) -> Mapping[str, MaskEncoding | None]:
        """Each synapse's mask encoding; None where there is no mask memory."""
        return {node.name: self._select_mask_encoding(node) for node in self.network.synapses}

    @cached_property
    def parameters(self) -> Mapping[str, dict[str, Storage]]:
        """By node and field, every stored value but the weights."""
        return {
            node.name: {name: self._select_storage(node, name) for name in self._list_fields(node)}
            for node in self.network.nodes
        }

    def _list_fields(self, node: Node) -> list[str]:
        names = [name for name in node.get_stored_bits() if name != "weights"]
        if isinstance(node, AffineNode):
            names.append("shift")
        if isinstance(node, Neuron) and node.reset != "value" and not self.reloadable:
            names.remove("reset_value")
        return names

    def _select_storage(self, node: Node, name: str) -> Storage:
        values = np.asarray(getattr(node, name))
        per_position = values.ndim >= 3 and values.shape[-2:] != (1, 1)
        if self.reloadable:
            bits = node.get_stored_bits().get(name, SHIFT_BITS)
            return Storage(bits, name != "shift" and node.is_signed(name), None, per_position)
        low, high = int(values.min()), int(values.max())
        value_range = TensorType((), min(low, 0), max(high, 0))
        constant = low if low == high else None
        return Storage(value_range.bits, value_range.signed, constant, per_position)

    def _select_mask_encoding(self, node: Synapse) -> MaskEncoding | None:
        if self.reloadable:
            return select_reloadable_encoding(node, any_fault_map=self.any_fault_map)
        return select_narrowest_encoding(node) if self.fault_masks == "rom" else None


def restore_design(manifest: Manifest, network: Network) -> Design:
    """`network` with the storage options that `manifest` records."""
    record, synapses = manifest.memory, enumerate(network.synapses)
    return Design(
        network,
        manifest.fault_masks,
        manifest.any_fault_map,
        manifest.family,
        protection=record.protection,
        self_test=record.self_test,
        placements={
            node.name: record.placements[n] for n, node in synapses if n in record.placements
        },
        corrections=record.corrections,
        external_bus_bits=record.external.bus_bits if record.external else Design.external_bus_bits,
        external_cycles_per_beat=record.external.cycles_per_beat if record.external else 1.0,
    )

"""Lowering faults to the records that the kernels take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwgen.experiments.campaigns.faults import (
    BIT_KINDS,
    compute_masks,
    compute_values,
    group_by_site,
)
from hwgen.experiments.campaigns.simulator import records
from hwgen.experiments.campaigns.simulator.program import (
    PARAMETER_SLOTS,
    KernelProgram,
    find_path_successor,
)
from hwgen.experiments.campaigns.sites import NEURON_TARGETS, PARAMETER_FIELDS, FaultSite
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import Neuron, Node, Pool, StepScale, Synapse

NO_EFFECT = -1


@dataclass(frozen=True, eq=False)
class NodeFault(reference.FaultHook):
    """A fault in a value that all channels share. The reference runs it in full."""

    faulty_node: Node
    step: int

    def intercept_node(self, node: Node, step: int) -> Node:
        is_active = node.name == self.faulty_node.name and self.step in (-1, step)
        return self.faulty_node if is_active else node


@dataclass(frozen=True, eq=False)
class Injections:
    """The distinct effects of some faults: `records` for the kernels, and then `node_faults`.

    `effects` gives each fault's index among them, or NO_EFFECT.
    """

    records: np.ndarray
    node_faults: tuple[NodeFault, ...]
    effects: np.ndarray


def lower_faults(
    program: KernelProgram, sites: Sequence[FaultSite], faults: np.ndarray
) -> Injections:
    table = np.zeros(len(faults), records.define_injection_record(program.parameters.dtype))
    table["step"] = faults["step"]
    is_effective = np.zeros(len(faults), bool)
    node_faults: dict[tuple, NodeFault] = {}
    node_fault_keys = {}
    for site, members in group_by_site(sites, faults):
        if site.is_state or site.target not in (*PARAMETER_FIELDS, *NEURON_TARGETS):
            continue
        node = program.network.by_name[site.node]
        if _is_shared(program.network, node, site):
            for member, original, faulty in zip(
                members, *compute_values(site, faults[members]), strict=True
            ):
                index, step = (
                    faults["index"][member] % math.prod(site.shape),
                    faults["step"][member],
                )
                if faulty != original:
                    key = node_fault_keys[member] = site, index, faulty, step
                    node_faults[key] = NodeFault(_replace_value(node, site, index, faulty), step)
            continue
        rows = table[members]
        is_effective[members] = _fill_records(rows, program, node, site, faults[members])
        table[members] = rows
    # A flip equals one of the stuck-at faults, and a mask can hide a difference. Floats are
    # compared by their bits.
    columns = table.view(np.int64).reshape(len(table), len(table.dtype))[is_effective]
    order = np.lexsort(columns.T[::-1])
    is_first = np.diff(columns[order], axis=0, prepend=-1).any(axis=1)
    members = np.flatnonzero(is_effective)[order]
    effects = np.full(len(faults), NO_EFFECT)
    effects[members] = is_first.cumsum() - 1
    key_indices = {key: index for index, key in enumerate(node_faults, int(is_first.sum()))}
    for member, key in node_fault_keys.items():
        effects[member] = key_indices[key]
    return Injections(table[members[is_first]], tuple(node_faults.values()), effects)


def _is_shared(network: Network, node: Node, site: FaultSite) -> bool:
    """Whether one word of `site` serves more than one channel."""
    shape = site.shape[1:] if isinstance(node, StepScale) else site.shape
    return site.target == "shift" or math.prod(shape) < network.types[node.name].shape[0]


def _replace_value(node: Node, site: FaultSite, index: int, value: int) -> Node:
    values = np.array(getattr(node, str(site.field)))
    values.flat[index] = value
    return node.replace_fields({str(site.field): values if values.ndim else values.item()})


def _find_path_end(network: Network, node: Node, *, single_pixel: bool) -> Node:
    while successor := find_path_successor(network, node):
        if single_pixel and isinstance(successor, Pool):
            break
        node = successor
    return node


def _is_in_loop(network: Network, name: str) -> bool:
    reached: set[str] = set()
    pending = list(network.consumers[name])
    while pending:
        if (consumer := pending.pop().name) not in reached:
            reached.add(consumer)
            pending += network.consumers[consumer]
    return name in reached


def _fill_records(
    table: np.ndarray, program: KernelProgram, node: Node, site: FaultSite, faults: np.ndarray
) -> np.ndarray:
    """Describe one site's `faults` in `table`, and return which of them change a value."""
    network, head = program.network, program.indices[node.name]
    tensor, indices = program.tensors[head], faults["index"] % math.prod(site.shape)
    words_per_step = math.prod(site.shape[1:] if isinstance(node, StepScale) else site.shape)
    words_per_channel = words_per_step // tensor["channels"]
    steps, indices = np.divmod(indices, words_per_step)
    channels, positions = np.divmod(indices, words_per_channel)
    single_pixel = not isinstance(node, Synapse) and words_per_channel > 1
    end = _find_path_end(network, node, single_pixel=single_pixel)
    table["head"], table["end"], table["channel"] = head, program.indices[end.name], channels
    table["pixel"] = positions if single_pixel else -1
    table["is_looped"] = _is_in_loop(network, end.name)
    if site.target in NEURON_TARGETS:
        assert isinstance(node, Neuron)
        table["mode"] = records.ON_MEMBRANE if site.target == "membrane" else records.ON_SPIKE
        table["keep"], table["flip"] = compute_masks(site, faults)
        table["flip"][(faults["kind"] >= len(BIT_KINDS)) & (table["flip"] != 0)] = node.max_spikes
        return np.ones(len(faults), bool)
    original, faulty = compute_values(site, faults)
    if not isinstance(node, Synapse):
        table["mode"], table["value"] = records.ON_PARAMETER, faulty
        table["address"] = PARAMETER_SLOTS[str(site.field)]
        if isinstance(node, StepScale):  # its word is read on only one step
            table["step"] = steps
            return (original != faulty) & ((faults["step"] < 0) | (faults["step"] == steps))
        return original != faulty
    groups = channels // (tensor["channels"] // node.groups)
    table["mode"] = records.ON_SUM
    if site.target == "zero_point":
        table["value"], table["address"] = original - faulty, groups
        table["tap"], table["tap_stride_y"], table["tap_stride_x"] = head - 1, 1, 1
    else:
        with np.errstate(invalid="ignore"):
            table["value"] = faulty - original
        input_channels, taps = np.divmod(positions, tensor["kernel_y"] * tensor["kernel_x"])
        tap_y, tap_x = np.divmod(taps, tensor["kernel_x"])
        table["tap"] = tensor["source"]
        table["address"] = groups * node.weights.shape[1] + input_channels
        table["tap_y"], table["tap_x"] = tap_y - tensor["pad_y"], tap_x - tensor["pad_x"]
        table["tap_stride_y"], table["tap_stride_x"] = tensor["stride_y"], tensor["stride_x"]
    return table["value"] != 0

"""Choosing where each layer's weights are stored: block RAM, UltraRAM or external memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.masks import is_stuck_at_only
from hwgen.network.nodes import Neuron, Synapse
from hwgen_common.formats.memory_records import Placement

_BLOCK_BITS = 18 * 1024
_ULTRA_BITS = 288 * 1024
# The fractions of each RAM type to fill with weights, in the order in which they are tried. The
# rest is lost to buffers, and to memories whose depth or width is not that of a whole block.
_FILL_FRACTIONS = (0.8, 0.65, 0.5, 0.35, 0.2)


def list_placed_designs(design: Design, board: Board) -> Iterator[Design]:
    """`design` with each storage that may fit `board`, from the fastest and most general one."""
    if memory := board.external_memory:
        beats_per_second = memory.bytes_per_second / (memory.data_bits // 8)
        cycles_per_beat = max(1.0, board.clock_mhz * 1e6 / beats_per_second)
        design = replace(
            design, external_bus_bits=memory.data_bits, external_cycles_per_beat=cycles_per_beat
        )
    if design.weights == "external":
        if board.budget and not board.external_memory:
            raise HwgenError(f"weights='external' needs external memory, and {board.name} has none")
        placements: dict[str, Placement] = {
            node.name: "external" for node in design.network.synapses
        }
        yield replace(design, placements=placements)
        return
    if board.budget is None:
        yield design
        return

    # Masks for any map are twice as wide as the weights; those for stuck-at faults are two bits.
    designs = [design]
    if design.any_fault_map and all(map(is_stuck_at_only, design.network.synapses)):
        designs.append(replace(design, any_fault_map=False))
    capacities: dict[Placement, float] = {
        "block": board.budget.bram18 * _BLOCK_BITS,
        "ultra": board.budget.urams * _ULTRA_BITS,
    }
    # Shallow ROMs are built of LUTs, and may take a quarter of them at 64 bits each.
    default_capacity = (
        capacities["block"] + 16 * board.budget.luts + capacities["ultra"] * design.reloadable
    )
    allows_external = design.weights == "auto" and board.external_memory is not None
    for candidate in designs:
        total_bits = sum(count_weight_bits(candidate, node) for node in design.network.synapses)
        if total_bits <= default_capacity or (candidate is designs[-1] and not allows_external):
            yield candidate
        yield from (d for d in _list_fills(candidate, capacities) if not d.external_nodes)
    if allows_external:
        yield from (d for d in _list_fills(design, capacities) if d.external_nodes)


def fits_each_layer_in_slr(design: Design, board: Board) -> bool:
    """Whether the largest die has the block RAM for each layer that is placed in block RAM."""
    capacity = max(slr.budget.bram18 for slr in board.slrs) * _BLOCK_BITS
    return all(
        count_weight_bits(design, node) <= capacity
        for node in design.network.synapses
        if design.placements.get(node.name) == "block"
    )


def count_weight_bits(design: Design, node: Synapse) -> int:
    mask = design.masks[node.name]
    return node.weights.size * (node.weight_bits + (mask.bits if mask else 0))


def count_positions(design: Design, node: Synapse) -> int:
    """How often one step reads each weight."""
    return math.prod(design.types[node.name].shape[1:])


def _count_membrane_bits(design: Design) -> int:
    neurons = [node for node in design.network.nodes if isinstance(node, Neuron)]
    bits = sum(design.types[node.name].size * node.membrane_bits for node in neurons)
    return bits if design.network.steps > 1 else 0


def _list_fills(design: Design, capacities: dict[Placement, float]) -> Iterator[Design]:
    """The layers that read their weights most often stay on chip, the large ones first."""
    synapses = sorted(
        design.network.synapses, key=lambda n: (-count_positions(design, n), -n.weights.size)
    )
    # With all weights in block RAM, a design differs from the default only in its use of UltraRAM.
    state_bits = _count_membrane_bits(design)
    tried: list[dict[str, Placement]] = []
    has_ultra_weights = design.reloadable and design.family == "xcup"
    if not has_ultra_weights and not (capacities["ultra"] and state_bits > _ULTRA_BITS):
        tried.append({node.name: "block" for node in synapses})
    for fraction in _FILL_FRACTIONS:
        free = {placement: fraction * bits for placement, bits in capacities.items()}
        free["ultra" if capacities["ultra"] else "block"] -= state_bits
        placements: dict[str, Placement] = {}
        for node in synapses:
            bits = count_weight_bits(design, node)
            placement: Placement = next((key for key in free if bits <= free[key]), "external")
            if placement in free:
                free[placement] -= bits
            placements[node.name] = placement
        if placements not in tried:
            tried.append(placements)
            yield replace(design, placements=placements)

"""The cost of one lane of each elementwise node. `gateware.stages` has the matching logic."""

from functools import singledispatch

from hwgen.hardware.planner.design import Design, Storage
from hwgen.hardware.planner.geometry import ceil_div
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.network.nodes import Guard, Neuron, Node
from hwgen.network.nodes.elementwise import AffineNode


@singledispatch
def estimate_stage_resources(node: Node, design: Design) -> ResourceEstimate:
    raise TypeError(f"no hardware stage is registered for {type(node).__name__} {node.name!r}")


def has_stage(node: Node) -> bool:
    return estimate_stage_resources.dispatch(type(node)) is not estimate_stage_resources.dispatch(
        Node
    )


@estimate_stage_resources.register
def _estimate_scale(node: AffineNode, design: Design) -> ResourceEstimate:
    storage, output_bits = design.parameters[node.name], design.types[node.name].bits
    sum_bits = output_bits + (storage["shift"].constant or 0)
    shifter_luts = 3 * output_bits * design.reloadable
    adder_luts = min(sum_bits, storage["offset"].bits + 4) * (storage["offset"].constant is None)
    product = estimate_product_resources(
        design.types[node.source].bits, storage["gain"], in_logic=design.logic_multipliers
    )
    return product + ResourceEstimate(luts=shifter_luts + adder_luts, ffs=3 * sum_bits)


@estimate_stage_resources.register
def _estimate_guard(node: Guard, design: Design) -> ResourceEstimate:
    bits = design.types[node.name].bits
    return ResourceEstimate(luts=2 * bits, ffs=2 * bits)


@estimate_stage_resources.register
def _estimate_neuron(node: Neuron, design: Design) -> ResourceEstimate:
    bits, current_bits = node.membrane_bits, design.types[node.source].bits
    leak = estimate_product_resources(bits, design.parameters[node.name]["decay"])
    stage_count = node.max_spikes.bit_length() * (node.max_spikes > 1)
    divider = ResourceEstimate(luts=2, ffs=4) * (stage_count * (bits + stage_count))
    has_threshold_table = design.parameters[node.name]["threshold"].constant is None
    adder_count = 2 + has_threshold_table + 2 * (node.reset == "subtract") + node.late_reset
    luts = adder_count * bits + min(current_bits, 2 * bits + 6)
    return leak + divider + ResourceEstimate(luts=luts, ffs=10 * bits)


def estimate_product_resources(
    bits: int, factor: Storage, *, in_logic: bool = False
) -> ResourceEstimate:
    """The product of a `bits`-bit value and a stored factor. A power of two is only a shift."""
    if factor.constant is not None and abs(factor.constant).bit_count() <= 1:
        return ResourceEstimate()
    if in_logic:
        terms = factor.bits if factor.constant is None else abs(factor.constant).bit_count()
        return ResourceEstimate(luts=(terms - 1) * (bits + 2), ffs=2 * terms * (bits + 1))
    short_bits, long_bits = sorted((bits, factor.bits))
    dsps = ceil_div(long_bits, 26) * ceil_div(short_bits, 17)
    return ResourceEstimate(luts=(dsps - 1) * long_bits, dsps=dsps)

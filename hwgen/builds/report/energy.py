"""An estimate of the dynamic energy per sample, from the network's simulated activity."""

from dataclasses import dataclass

from markupsafe import Markup

from hwgen.html import render_section, render_table
from hwgen.network.activity import DEFAULT_DENSITY
from hwgen.network.model import Model
from hwgen.network.nodes import Neuron, Node, Synapse
from hwgen.network.nodes.elementwise import AffineNode

# Picojoules in a 45 nm ASIC (Horowitz, ISSCC 2014), scaled linearly with each operand's width.
_ADD_PJ_PER_BIT = 0.03 / 8
_MULTIPLY_PJ_PER_BIT_PAIR = 0.2 / (8 * 8)
_SRAM_PJ_PER_BIT = 5 / 32
# The dynamic power of an FPGA's logic relative to an ASIC's (Kuon and Rose, IEEE TCAD, 2007).
_FPGA_LOGIC_FACTOR = 14


@dataclass(frozen=True)
class EnergyEstimate:
    logic_pj: float = 0.0
    memory_pj: float = 0.0


def estimate_node_energy(model: Model, node: Node) -> EnergyEstimate:
    """The energy per sample of an event-driven implementation of `node`."""
    network = model.network
    source, output = network.types[node.source], network.types[node.name]
    value_count = output.size * (1 if node.name in network.constant_names else network.steps)
    logic_pj, memory_bits = output.bits * _ADD_PJ_PER_BIT, 0.0
    match node:
        case Synapse():
            event_count = node.weights[0].size * model.activity.get(node.source, DEFAULT_DENSITY)
            if not source.is_spikes:
                logic_pj += source.bits * node.weight_bits * _MULTIPLY_PJ_PER_BIT_PAIR
            logic_pj, memory_bits = logic_pj * event_count, node.weight_bits * event_count
        case AffineNode():
            logic_pj += source.bits * node.gain_bits * _MULTIPLY_PJ_PER_BIT_PAIR
            memory_bits = node.gain_bits + node.offset_bits
        case Neuron():
            # Leak, charge and comparison, and one read and one write of the membrane.
            logic_pj, memory_bits = 3 * node.membrane_bits * _ADD_PJ_PER_BIT, 2 * node.membrane_bits
    return EnergyEstimate(
        value_count * logic_pj * _FPGA_LOGIC_FACTOR, value_count * memory_bits * _SRAM_PJ_PER_BIT
    )


def render_energy_section(model: Model) -> Markup:
    estimates = {node.name: estimate_node_energy(model, node) for node in model.network.nodes}
    estimates["total"] = EnergyEstimate(
        sum(estimate.logic_pj for estimate in estimates.values()),
        sum(estimate.memory_pj for estimate in estimates.values()),
    )
    rows = [
        [
            name,
            *(pj / 1000 for pj in (each.logic_pj, each.memory_pj, each.logic_pj + each.memory_pj)),
        ]
        for name, each in estimates.items()
    ]
    return render_section(
        "Energy",
        "This estimate of the dynamic energy per sample uses the fraction of non-zero inputs that "
        "the reference simulated for each layer. It leaves out static power, clocks, fault masks, "
        "protection and links, so it is a lower bound that serves to compare networks.",
        render_table(["Node", "Logic, nJ", "Memory, nJ", "Total, nJ"], rows),
        "An 8-bit addition costs 0.03 pJ, an 8-bit product 0.2 pJ and a 32-bit SRAM access 5 pJ in "
        "a 45 nm ASIC (M. Horowitz, “Computing's energy problem”, ISSCC 2014). Logic is multiplied "
        "by 14 for an FPGA (I. Kuon and J. Rose, “Measuring the gap between FPGAs and ASICs”, IEEE "
        "TCAD 26(2), 2007).",
    )

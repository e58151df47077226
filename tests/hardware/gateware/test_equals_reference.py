"""Generated RTL against the integer reference, in every layer, under Verilator."""

import numpy as np
import pytest

from hwgen.builds.verification.verify import verify_inputs
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.planning import plan_model
from hwgen.network.nodes import INPUT, Add, Delay
from support.networks import FAMILIES, RandomNetworkBuilder, draw_inputs, wrap_as_model
from support.plans import draw_plan, write_plan


def check_rtl(directory, network, plan, stalls=0.0, seed=0):
    inputs = np.concatenate(
        [draw_inputs(network, 4, density, seed) for density in (0.3, 0, 1, 0.1)]
    )
    write_plan(directory / "design", wrap_as_model(network), plan)
    result = verify_inputs(directory / "design", inputs, stalls=stalls, seed=seed)
    assert (result.samples, result.mismatches) == (16, 0)


def plan_smallest(network, fault_masks="rom") -> Plan:
    return plan_model(wrap_as_model(network), load_board("generic"), fault_masks, 1e9)


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_with_random_parallelism(seed, tmp_path):
    """Shapes, widths, resets, fault maps and mask forms, with idles and back-pressure."""
    network = FAMILIES[seed % 4](seed // 4)
    plan = draw_plan(network, ("rom", "baked", "ram")[seed // 4 % 3], seed)
    check_rtl(tmp_path, network, plan, stalls=(0, 0.3, 0.9)[seed % 3], seed=seed)


@pytest.mark.parametrize("fault_masks", ["rom", "ram"])
def test_memories_of_several_banks(fault_masks, tmp_path):
    builder = RandomNetworkBuilder(0, (1, 70, 70), high=3, constant=True)
    builder.add_synapse(1, (1, 1), bits=4)
    builder.add_neuron()
    builder.add_synapse(2, bits=5, faults="stuck-values")
    network = builder.build_network()
    plan = plan_smallest(network, fault_masks)
    assert any(bank.first_row for bank in plan.banks)
    check_rtl(tmp_path, network, plan)


@pytest.mark.parametrize("fault_masks", ["rom", "ram"])
def test_a_stride_past_the_kernel_and_padding_past_it_too(fault_masks, tmp_path):
    builder = RandomNetworkBuilder(1, (3, 9, 8), low=-8, high=7)
    builder.add_synapse(3, (2, 1), stride=(4, 3), padding=(3, 2))
    builder.add_scale(4)
    builder.add_pool("max", (3, 2), (1, 3), (2, 1))
    builder.add_neuron()
    check_rtl(
        tmp_path,
        builder.build_network(),
        draw_plan(builder.build_network(), fault_masks, 1),
        stalls=0.3,
    )


def test_branches_that_meet_after_a_delay_and_at_the_input(tmp_path):
    builder = RandomNetworkBuilder(2, (40,), steps=4)
    builder.add_synapse(40)
    spikes = builder.add_neuron()
    builder.add_node(Delay, "delay", source=spikes, shape=(40,))
    builder.add_node(Add, "add", other=spikes)
    doubled = builder.add_node(Add, "add", other=builder.newest)
    builder.add_node(Add, "add", source=INPUT, other=doubled)
    check_rtl(tmp_path, builder.build_network(), plan_smallest(builder.build_network()), stalls=0.5)

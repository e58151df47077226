"""The nodes that imported networks add, in RTL against the reference."""

import numpy as np
import pytest

import hwgen
from hwgen.builds.verification.verify import verify_inputs
from hwgen.network.nodes import INPUT, Concat, Remap
from support.networks import (
    RandomNetworkBuilder,
    create_imported_network,
    draw_inputs,
    wrap_as_model,
)
from support.plans import draw_plan, write_plan


def check_rtl(directory, network, fault_masks="rom", seed=0, stalls=0.3):
    inputs = np.concatenate([draw_inputs(network, 4, density, seed) for density in (0.4, 1)])
    write_plan(directory / "design", wrap_as_model(network), draw_plan(network, fault_masks, seed))
    result = verify_inputs(directory / "design", inputs, stalls=stalls, seed=seed)
    assert (result.samples, result.mismatches) == (8, 0)


@pytest.mark.parametrize("seed", [*range(6), 13])
def test_random_networks_under_back_pressure(seed, tmp_path):
    fault_masks, stalls = ("rom", "ram", "baked")[seed % 3], (0, 0.3, 0.8)[seed // 2 % 3]
    check_rtl(tmp_path, create_imported_network(seed), fault_masks, seed, stalls)


def test_padding_upsampling_and_concatenation_of_a_fork(tmp_path):
    builder = RandomNetworkBuilder(0, (2, 12, 9), low=-4, high=3)
    reflected = {"rows": (1, *range(12), -1), "columns": (8, *range(9), 0)}
    builder.add_node(Remap, "padded", (2, 14, 11), **reflected)
    upsampled = {"rows": tuple(np.arange(2, 14) // 2), "columns": tuple(np.arange(9) // 3)}
    builder.add_node(Remap, "upsampled", (2, 12, 9), **upsampled)
    builder.add_node(Concat, "joined", (4, 12, 9), other=INPUT)
    check_rtl(tmp_path, builder.build_network())


def test_vhdl_is_exact(tmp_path):
    builder = RandomNetworkBuilder(1, (2, 2, 2), high=15)
    builder.add_remap()
    builder.add_step_scale()
    builder.add_multi_spike_neuron()
    hwgen.build(wrap_as_model(builder.build_network()), tmp_path / "design", hdl="vhdl")
    assert hwgen.verify(tmp_path / "design", density=0.8, samples=2).mismatches == 0

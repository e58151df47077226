import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import hwgen
from hwgen.builds.verification.verify import verify_inputs
from hwgen.hardware.boards.board import Board, load_board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.masks import select_narrowest_encoding
from hwgen.hardware.planner.memory_geometry import MemoryGeometry
from hwgen.hardware.planner.memory_planning import MemoryOptions
from hwgen.hardware.planner.planning import plan_model
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen.hardware.planner.search import choose_plan
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import INPUT, Synapse
from hwgen.network.ranges import TensorType
from hwgen_common.formats.records import Resources
from support.networks import RandomNetworkBuilder, create_spiking_mlp, draw_inputs, wrap_as_model
from support.plans import write_plan

GENERIC = load_board("generic")
UNPROTECTED = MemoryOptions(protection="none")
SMALL_MLP = wrap_as_model(create_spiking_mlp(784, 128, 10))


def simulate_cycles(tmp_path, model, plan, samples=60):
    write_plan(tmp_path / "design", model, plan)
    return hwgen.verify(tmp_path / "design", density=0.25, samples=samples).cycles_per_sample


@pytest.mark.parametrize(("target", "max_cycles"), [(None, 2 * 230), (120, 120), (3000, 3000)])
def test_784_128_10_meets_its_estimated_cycles(target, max_cycles, tmp_path):
    plan = plan_model(SMALL_MLP, GENERIC, "rom", target, density=0.25)
    cycles = simulate_cycles(tmp_path, SMALL_MLP, plan)
    assert cycles <= max_cycles
    assert plan.estimate_cycles() == pytest.approx(cycles, rel=0.1)


def test_a_residual_network_meets_its_estimated_cycles(tmp_path):
    builder = RandomNetworkBuilder(3, (2, 8, 8))
    builder.add_synapse(4, (3, 3), padding=(1, 1), bits=4)
    builder.add_neuron(bits=8)
    builder.add_residual_block(bits=4)
    builder.add_pool("max", (2, 2), (2, 2))
    builder.add_synapse(3, bits=4)
    model = wrap_as_model(builder.build_network())
    plan = plan_model(model, GENERIC, "baked", 2500, density=0.25)
    cycles = simulate_cycles(tmp_path, model, plan, samples=20)
    assert cycles <= 2500
    assert plan.estimate_cycles() == pytest.approx(cycles, rel=0.1)


def test_a_slower_target_gives_a_smaller_design():
    plans = [plan_model(SMALL_MLP, GENERIC, "rom", n, 0.25) for n in (60, 240, 1000, 30000)]
    luts = [estimate_plan_resources(plan).luts for plan in plans]
    assert luts == sorted(luts, reverse=True)
    assert luts[0] > 10 * luts[-1]


def test_the_fastest_target_that_an_error_names_is_met():
    with pytest.raises(hwgen.HwgenError, match="no design reaches") as error:
        plan_model(SMALL_MLP, GENERIC, "rom", 2, 0.25)
    suggested_cycles = int(re.search(r"needs target_cycles=(\d+)", str(error.value))[1])
    assert (
        plan_model(SMALL_MLP, GENERIC, "rom", suggested_cycles, 0.25).estimate_cycles()
        <= suggested_cycles
    )


def create_board(**resources):
    budget = Resources(**{"luts": 50_000, "ffs": 100_000, "bram18": 500, "dsps": 50} | resources)
    return Board(name="small", family="xcup", clock_mhz=100, budget=budget)


def test_a_small_board_gets_a_slower_design_that_fits():
    plan = plan_model(SMALL_MLP, create_board(luts=1800), density=0.25, memory=UNPROTECTED)
    assert estimate_plan_resources(plan).luts <= 1800
    assert 400 < plan.estimate_cycles() < 5000


def test_a_design_that_cannot_fit_is_refused_with_the_resource_and_the_amount():
    with pytest.raises(hwgen.HwgenError, match=r"needs \d+ 18 Kb block RAMs, \d+ more than the 8 "):
        plan_model(SMALL_MLP, create_board(luts=5000, bram18=8), density=0.25)


def test_ram_masks_narrow_to_stuck_at_only_where_the_board_needs_it():
    large, small = (create_board(bram18=blocks) for blocks in (500, 70))
    assert plan_model(SMALL_MLP, large, "ram").design.any_fault_map
    assert not plan_model(SMALL_MLP, small, "ram").design.any_fault_map


def test_a_constant_inputs_first_layer_is_computed_once_a_sample():
    builder = RandomNetworkBuilder(0, (30,), high=15, steps=8, constant=True)
    builder.add_synapse(12)
    builder.add_neuron()
    plan = choose_plan(Design(builder.build_network(), "rom"), None, GENERIC, None)
    assert [(e.operator, e.frames) for e in plan.engines] == [("dense", 1), ("repeat", 8)]


@pytest.mark.parametrize(
    ("masks", "values", "bits"),
    [
        ([0], [0], None),
        ([0, -1], [0, 127], 1),
        ([0, -1, -1], [5, 127, -127], 2),
        ([1, 2, 4, 8, 1], [0, 0, 0, 0, 1], 3),
        ([-1] * 100, range(100), 9),
        (range(100), [0] * 100, 16),
    ],
)
def test_the_mask_rom_is_as_narrow_as_its_map_allows(masks, values, bits):
    stuck = {"stuck_mask": np.array([masks]), "stuck_value": np.array([values])}
    node = Synapse(name="d", source="x", weights=0 * stuck["stuck_mask"], weight_bits=8, **stuck)
    encoding = select_narrowest_encoding(node)
    assert (encoding and encoding.bits) == bits


def test_a_deep_narrow_buffer_goes_in_block_ram():
    assert MemoryGeometry(4096, 1).select_style(4096, 1) == "block"
    assert MemoryGeometry(512, 1).select_style(512, 1) == "distributed"


def test_the_options_that_a_refusal_suggests_fit():
    plan = partial(
        plan_model, wrap_as_model(create_spiking_mlp(32, 32)), density=0.25, memory=UNPROTECTED
    )
    baked = estimate_plan_resources(plan(create_board(bram18=0, dsps=16), "baked", 16))
    board = create_board(luts=round(baked.luts) + 1, bram18=0, dsps=16)
    with pytest.raises(hwgen.HwgenError, match="it fits with target_cycles") as error:
        plan(board, "rom", 16)
    suggested_cycles = int(re.search(r"target_cycles=(\d+)", str(error.value))[1])
    assert plan(board, "rom", suggested_cycles).estimate_cycles() <= suggested_cycles < 100
    assert "fault_masks='baked'" in str(error.value)


def test_a_small_network_with_no_target_stays_small_on_a_large_board():
    plan = plan_model(SMALL_MLP, load_board("aws-f2"), density=0.25, memory=UNPROTECTED)
    usage = estimate_plan_resources(plan)
    assert usage.luts + 100 * usage.dsps <= 25_000
    assert plan.estimate_cycles() < 100


def test_a_latency_target_is_met_as_estimated(tmp_path):
    model = wrap_as_model(create_spiking_mlp(200, 32, 10))
    plan = plan_model(model, GENERIC, target_latency=400, density=0.25)
    assert 250 < plan.estimate_latency() <= 400
    write_plan(tmp_path / "design", model, plan)
    latency = hwgen.verify(tmp_path / "design", density=0.25, samples=2).latency_cycles
    assert plan.estimate_latency() == pytest.approx(latency, rel=0.15)
    with pytest.raises(hwgen.HwgenError, match=r"target_latency=5; the fastest needs"):
        plan_model(model, GENERIC, target_latency=5, density=0.25)


def test_the_estimate_follows_the_distribution_of_activity(tmp_path):
    """Half of the samples are nearly empty, and take as long as their input's beats."""
    network = create_spiking_mlp(512, 8, 2)
    inputs = np.concatenate([draw_inputs(network, 32, density) for density in (0.01, 0.25)])
    model = Model.create(network, wrap_as_model(network).pipeline, inputs, {})
    plan, plan_for_mean = (
        plan_model(candidate, GENERIC, target_cycles=160)
        for candidate in (model, replace(model, statistics={}))
    )
    cycles = [
        verify_inputs(write_plan(tmp_path / name, model, candidate), inputs).cycles_per_sample
        for name, candidate in (("measured", plan), ("mean", plan_for_mean))
    ]
    assert plan.estimate_cycles() == pytest.approx(cycles[0], rel=0.05)
    assert cycles[0] <= 160 < cycles[1]


def test_a_sparse_convolution_is_event_driven_and_meets_its_estimated_cycles(tmp_path):
    builder = RandomNetworkBuilder(0, (32, 6, 6))
    builder.add_synapse(8, (3, 3), padding=(1, 1), bits=4, faults="none")
    model = wrap_as_model(builder.build_network())
    plan = plan_model(model, GENERIC, "rom", 1500, density=0.05)
    assert plan.engines[0].implementation == "sparse_conv"
    write_plan(tmp_path / "design", model, plan)
    for density, estimate in ((0.05, {}), (1, {"worst_case": True})):
        cycles = hwgen.verify(tmp_path / "design", density=density, samples=30).cycles_per_sample
        assert plan.estimate_cycles(**estimate) == pytest.approx(cycles, rel=0.1)


def test_a_depthwise_convolution_stores_only_its_own_weights():
    weights = np.ones((32, 1, 3, 3), int)
    node = Synapse(name="conv", source=INPUT, weights=weights, weight_bits=8, groups=32)
    network = Network(input=TensorType((32, 8, 8), 0, 1), steps=1, nodes=(node,), output="conv")
    for target_cycles in (None, 100, 20_000):
        (engine,) = plan_model(wrap_as_model(network), GENERIC, "rom", target_cycles).engines
        assert engine.weight_rows * engine.weight_slots == weights.size


def test_a_board_that_is_short_of_luts_adds_in_dsp_slices():
    builder = RandomNetworkBuilder(0, (16, 8, 8))
    builder.add_synapse(16, (3, 3), padding=(1, 1), bits=8, faults="none")
    model = wrap_as_model(builder.build_network())
    large = plan_model(model, create_board(dsps=1000), "rom", 700, density=1)
    assert large.engines[0].folding.adders == "ternary"
    luts = int(0.8 * estimate_plan_resources(large).luts)
    small = plan_model(model, create_board(luts=luts, dsps=1000), "rom", 700, density=1)
    assert small.engines[0].folding.adders == "simd"


@pytest.mark.parametrize("fault_masks", ["rom", "baked"])
def test_a_target_below_the_pixel_count_is_met(fault_masks, tmp_path):
    builder = RandomNetworkBuilder(0, (2, 8, 16), steps=1)
    builder.add_synapse(3, (3, 3), padding=(1, 1), bits=3, faults="stuck-at")
    builder.add_neuron()
    model = wrap_as_model(builder.build_network())
    plan = plan_model(model, GENERIC, fault_masks, 50, density=0.25)
    assert plan.engines[0].folding.pixels == 4
    cycles = simulate_cycles(tmp_path, model, plan)
    assert cycles <= 50
    assert plan.estimate_cycles() == pytest.approx(cycles, rel=0.05)


def test_a_convolution_with_only_a_mean_density_meets_its_target_on_images(tmp_path):
    """One row of each image is full and the rest is empty, unlike independent inputs."""
    builder = RandomNetworkBuilder(0, (8, 8, 8), steps=1)
    builder.add_synapse(4, (1, 1), bits=4, faults="none")
    model = replace(wrap_as_model(builder.build_network()), activity={INPUT: 0.125})
    inputs = np.zeros((20, 1, 8, 8, 8), np.int32)
    inputs[..., 0, :] = 1
    plan = plan_model(model, GENERIC, target_cycles=110)
    result = verify_inputs(write_plan(tmp_path / "design", model, plan), inputs)
    assert result.cycles_per_sample <= 110


def test_a_refusal_suggests_a_target_that_fits_only_with_narrower_masks():
    model, board = wrap_as_model(create_spiking_mlp(2048, 16)), create_board(luts=6000, bram18=28)
    with pytest.raises(hwgen.HwgenError, match="it fits with target_cycles") as error:
        plan_model(model, board, "ram", 100)
    suggested_cycles = int(re.search(r"target_cycles=(\d+)", str(error.value))[1])
    assert not plan_model(model, board, "ram", suggested_cycles).design.any_fault_map


def test_an_amd_board_gets_no_dense_ports_of_16_inputs():
    model = wrap_as_model(create_spiking_mlp(4096, 8))
    for board, chunk in ((GENERIC, 16), (create_board(), 8)):
        (engine,) = plan_model(model, board, target_cycles=600, density=0.002).engines
        assert (engine.implementation, engine.chunk) == ("dense", chunk)

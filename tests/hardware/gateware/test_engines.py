"""Each engine implementation and arithmetic against the integer reference, under back-pressure."""
# ruff: noqa: C408

import shutil
from dataclasses import replace

import numpy as np
import pytest

import hwgen
from hwgen.builds.verification.verify import verify_inputs
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.planning import plan_model
from support.networks import RandomNetworkBuilder, draw_inputs, wrap_as_model
from support.plans import fold_plan, write_plan


def create_sparse_conv_plan():
    """Trees of 0 to 3 levels, several banks, ports and folds, strides, and multi-bit inputs."""
    builder = RandomNetworkBuilder(1, (3, 5, 4), low=-4, high=3)
    builder.add_synapse(13, (2, 3), stride=(1, 2), padding=(1, 2), bits=4, faults="stuck-at")
    builder.add_neuron()
    builder.add_synapse(5, (3, 3), padding=(1, 1), bits=5, faults="stuck-bits")
    builder.add_neuron()
    builder.add_synapse(3, (1, 1), bits=3)
    builder.add_neuron()
    builder.add_synapse(2, bits=6)
    return fold_plan(
        builder.build_network(),
        "rom",
        conv0=("sparse_conv", dict(in_width=4, out_width=4, lanes=8, ports=3, events=2)),
        conv3=(
            "sparse_conv",
            dict(
                in_width=16, out_width=2, lanes=5, ports=3, row_taps=3, events=5, adders="ternary"
            ),
        ),
        conv6=("sparse_conv", dict(in_width=8, out_width=1, lanes=1, banks=2)),
        dense9=("sparse_conv", dict(in_width=128, out_width=2, lanes=2, banks=3, events=2)),
    )


def create_arithmetic_plan():
    """Packed multipliers, DSP cascades of each length, ternary adders, and shared steps."""
    builder = RandomNetworkBuilder(2, (2, 4, 4), high=63)
    builder.add_synapse(5, (1, 3), padding=(0, 1), bits=4, faults="stuck-at")
    builder.add_neuron()
    builder.add_pool("sum", (2, 1), (1, 1))
    builder.add_synapse(6, (3, 3), padding=(1, 1), bits=8)
    builder.add_neuron()
    builder.add_synapse(5, bits=10, faults="stuck-values")
    return fold_plan(
        builder.build_network(),
        "rom",
        conv0=(
            "conv",
            dict(in_width=1, out_width=2, lanes=5, ports=3, products="packed", adders="ternary"),
        ),
        conv4=(
            "conv",
            dict(in_width=1, out_width=2, lanes=6, ports=3, row_taps=3, steps=2, adders="simd"),
        ),
        dense7=("dense", dict(in_width=16, out_width=1, lanes=5, ports=8, adders="simd")),
    )


def create_unrolled_plan():
    """Signed inputs, 1 to 3 folds, and two pixels per beat in the repeat, neuron and pool."""
    builder = RandomNetworkBuilder(3, (2, 4, 4), low=-2, high=1, constant=True)
    builder.add_synapse(3, (3, 3), padding=(1, 1), bits=8, faults="stuck-at")
    builder.add_neuron()
    builder.add_pool("max", (2, 2), (2, 2))
    builder.add_synapse(5, bits=5)
    builder.add_neuron()
    builder.add_synapse(3, bits=3)
    return fold_plan(
        builder.build_network(),
        "baked",
        conv0=(
            "unrolled",
            dict(in_width=2, out_width=2, lanes=2, ports=3, row_taps=3, adders="ternary"),
        ),
        **{"scale1 repeated": ("repeat", dict(in_width=8, out_width=8))},
        pool3=("pool", dict(in_width=8, out_width=4)),
        dense4=("unrolled", dict(in_width=16, out_width=2, lanes=2)),
        dense7=("unrolled", dict(in_width=8, out_width=4, lanes=3, adders="ternary")),
    )


def add_grouped_conv(builder, outputs, groups, **options):
    """Add a convolution whose weights are drawn for one group's channels."""
    source = builder.newest
    shape = builder.shapes[source]
    builder.shapes[source] = (shape[0] // groups, *shape[1:])
    builder.add_synapse(outputs, (3, 3), padding=(1, 1), bits=4, **options)
    builder.shapes[source] = shape
    builder.nodes[-1] = replace(builder.nodes[-1], groups=groups)


def create_grouped_plan():
    """Depthwise with a partial last beat, part of a group per beat, and all groups in one beat."""
    builder = RandomNetworkBuilder(4, (6, 3, 4), high=3)
    add_grouped_conv(builder, 12, 6, faults="stuck-at")
    builder.add_neuron()
    add_grouped_conv(builder, 6, 3)
    builder.add_neuron()
    add_grouped_conv(builder, 6, 2)
    return fold_plan(
        builder.build_network(),
        "rom",
        conv0=("conv", dict(in_width=4, out_width=4, lanes=8, steps=2)),
        conv3=("conv", dict(in_width=2, out_width=1, lanes=1, ports=3)),
        conv6=("conv", dict(in_width=8, out_width=4, lanes=6)),
    )


def create_multi_pixel_plan():
    """Different pixel counts per input beat, burst and output beat, with padding and strides."""
    builder = RandomNetworkBuilder(6, (3, 3, 16), high=3)
    builder.add_synapse(3, (3, 3), padding=(1, 1), bits=4, faults="stuck-at")
    builder.add_neuron()
    builder.add_synapse(5, (2, 3), stride=(1, 2), padding=(1, 1), bits=3)
    builder.add_neuron()
    builder.add_synapse(2, (1, 3), bits=3, faults="stuck-bits")
    builder.add_neuron()
    builder.add_synapse(3, (2, 2), stride=(1, 2), bits=3)
    return fold_plan(
        builder.build_network(),
        "rom",
        conv0=("conv", dict(in_width=16, out_width=8, lanes=3, ports=3, pixels=4)),
        conv3=("conv", dict(in_width=2, out_width=2, lanes=5, ports=3, row_taps=2, pixels=2)),
        conv6=("conv", dict(in_width=16, out_width=4, lanes=2, ports=3, pixels=2)),
        conv9=("conv", dict(in_width=4, out_width=1, lanes=3, ports=2)),
    )


PLANS = [
    create_sparse_conv_plan,
    create_arithmetic_plan,
    create_unrolled_plan,
    create_grouped_plan,
    create_multi_pixel_plan,
]


@pytest.mark.parametrize("create_plan", PLANS)
def test_engines_equal_the_reference_in_verilog(create_plan, tmp_path):
    plan = create_plan()
    network = plan.design.network
    write_plan(tmp_path / "design", wrap_as_model(network), plan)
    inputs = np.concatenate([draw_inputs(network, 4, density) for density in (0.3, 0, 1, 0.1)])
    for stalls in (0, 0.9):
        result = verify_inputs(tmp_path / "design", inputs, stalls=stalls)
        assert (result.samples, result.mismatches) == (16, 0)


@pytest.mark.parametrize("fault_masks", ["rom", "ram"])
def test_logic_multipliers_equal_the_reference(fault_masks, tmp_path):
    """Signed sums, with gains and zero points that are stored, and with negative constants."""
    builder = RandomNetworkBuilder(7, (6,), low=-8, high=7)
    builder.add_synapse(3, bits=5)
    builder.add_scale(3)
    builder.nodes[0] = replace(builder.nodes[0], zero_point=np.array([-3, 0, 7]))
    builder.nodes[1] = replace(builder.nodes[1], gain=np.array([-5, 3, 6]))
    builder.add_synapse(2, bits=4)
    builder.add_scale(3)
    builder.nodes[2] = replace(builder.nodes[2], zero_point=np.array([3, 3]))
    builder.nodes[3] = replace(builder.nodes[3], gain=np.array([-6, -6]))
    model = wrap_as_model(builder.build_network())
    board = Board(name="fast", family="ecp5", clock_mhz=150)
    plan = plan_model(model, board, fault_masks, target_cycles=1000)
    assert plan.design.logic_multipliers
    write_plan(tmp_path / "design", model, plan)
    result = verify_inputs(tmp_path / "design", draw_inputs(model.network, 32, 0.9), stalls=0.5)
    assert (result.samples, result.mismatches) == (32, 0)


@pytest.mark.skipif(not shutil.which("ghdl"), reason="needs GHDL")
def test_engines_equal_the_reference_in_vhdl(tmp_path):
    """One small engine of each type, since GHDL is slow. The bench adds its own back-pressure."""
    builder = RandomNetworkBuilder(5, (2, 1, 2), high=3, steps=1)
    builder.add_synapse(2, (1, 1), bits=3)
    builder.add_scale(3)
    builder.add_synapse(2, (1, 1), bits=3)
    builder.add_neuron(bits=4, threshold=0)
    add_grouped_conv(builder, 2, 2)
    builder.add_neuron(bits=4, threshold=0)
    builder.add_synapse(2, (3, 3), padding=(1, 1), bits=3)
    whole_window = dict(in_width=2, out_width=2, lanes=2, ports=3)
    plan = fold_plan(
        builder.build_network(),
        "baked",
        conv0=("conv", dict(in_width=4, out_width=2, lanes=2, pixels=2, products="packed")),
        conv2=("unrolled", dict(in_width=2, out_width=4, lanes=2, pixels=2, adders="ternary")),
        conv5=("conv", dict(whole_window, adders="simd")),
        conv8=("sparse_conv", dict(whole_window, row_taps=3, events=2, adders="ternary")),
    )
    write_plan(tmp_path / "design", wrap_as_model(plan.design.network), plan, hdl="vhdl")
    result = hwgen.verify(tmp_path / "design", density=0.6, samples=4)
    assert (result.simulator, result.mismatches) == ("ghdl", 0)

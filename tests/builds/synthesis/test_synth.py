import pytest

import hwgen
from hwgen.builds.synthesis.netlist import summarize_module
from hwgen_common.formats.manifest import read_manifest
from support.networks import RandomNetworkBuilder, create_spiking_mlp, wrap_as_model

OUTPUT_PORTS = ("O", "O5", "O6", "P", "Q", "CO", "DOA", "y")


def create_cell(cell_type, **nets):
    directions = {port: "output" if port in OUTPUT_PORTS else "input" for port in nets}
    return {"type": cell_type, "connections": nets, "port_directions": directions}


def create_module(*cells, **ports):
    directions = {name: "output" if name == "y" else "input" for name in ports}
    return {
        "cells": dict(enumerate(cells)),
        "ports": {
            name: {"direction": directions[name], "bits": bits} for name, bits in ports.items()
        },
    }


def test_luts_as_memory_count_and_carry_chains_add_no_level():
    summary = summarize_module(
        create_module(
            create_cell("FDRE", D=[6], Q=[2]),
            create_cell("LUT2", I0=[2], O=[3]),
            create_cell("CARRY4", S=[3], CO=[4]),
            create_cell("RAM32M16", ADDRA=[4], DIA=[6], DOA=[5]),
            create_cell("INV", I=[5], O=[6]),
            create_cell("SRL16E", D=[6], A0=["0"], Q=[7]),
            create_cell("RAMB36E2", ADDRARDADDR=[7], DOA=[8]),
        ),
        {},
    )
    assert summary.resources == {"luts": 11, "ffs": 1, "bram18": 2}
    assert summary.logic_levels == 3


def test_a_path_is_followed_through_a_module_that_was_synthesised_alone():
    inner = summarize_module(
        create_module(
            create_cell("LUT1", I0=[2], O=[3]), create_cell("LUT1", I0=[3], O=[4]), a=[2], y=[4]
        ),
        {},
    )
    outer = create_module(
        create_cell("FDRE", D=[5], Q=[2]),
        create_cell("inner", a=[2], y=[3]),
        create_cell("LUT1", I0=[3], O=[4]),
        create_cell("inner", a=[4], y=[5]),
    )
    summary = summarize_module(outer, {"inner": inner})
    assert (summary.resources["luts"], summary.logic_levels) == (5, 5)


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("synth") / "a 'b' $c"
    hwgen.build(wrap_as_model(create_spiking_mlp(300, 12)), path, density=0.25)
    return path


def test_yosys_agrees_with_the_planner_whole_and_by_layer(build_directory):
    estimate = read_manifest(build_directory).resources
    whole, by_layer = hwgen.synth(build_directory), hwgen.synth(build_directory, by_layer=True)
    assert whole.layers is None
    assert list(by_layer.layers) == ["dense0"]
    for result in (whole, by_layer):
        assert estimate.luts == pytest.approx(result.luts, rel=0.25)
        assert result.area == result.luts + 100 * result.dsps
        assert 0.5 < result.critical_path_ns < 10
        assert estimate.bram18 == result.bram18 > 0
        assert 2 <= result.logic_levels <= 8


def test_ecp5(build_directory):
    result = hwgen.synth(build_directory, family="ecp5")
    assert result.bram18 > 0
    assert result.critical_path_ns is None
    assert 2 <= result.logic_levels <= 8


@pytest.mark.parametrize("fault_masks", ["rom", "ram"])
def test_shallow_memories_cost_what_was_planned(tmp_path, fault_masks):
    builder = RandomNetworkBuilder(0, (11, 6, 6))
    builder.add_synapse(21, (3, 3), padding=(1, 1), bits=8, faults="none")
    model = wrap_as_model(builder.build_network())
    built = hwgen.build(model, tmp_path / "b", target_cycles=4800, fault_masks=fault_masks)
    result = hwgen.synth(built.path)
    assert built.luts == pytest.approx(result.luts, rel=0.25)
    assert built.bram18 == result.bram18


def test_a_dual_output_lut_chain_is_two_levels_deep():
    """O5 is the majority of I0 to I2, and O6 also reads the previous O5 on I3."""
    luts = [
        create_cell(
            "LUT6_2", I0=[2], I1=[2], I2=[2], I3=[10 + n], I5=["1"], O5=[11 + n], O6=[20 + n]
        )
        | {"parameters": {"INIT": f"{0x69966996_E8E8E8E8:064b}"}}
        for n in range(5)
    ]
    assert summarize_module(create_module(*luts, a=[2], y=[20, 24]), {}).logic_levels == 2


@pytest.mark.parametrize(("registered", "levels"), [("1", 1), ("0", 2)])
def test_a_dsp_ends_a_path_only_at_a_register(registered, levels):
    parameters = {"AREG": "0", "MREG": "0", "PREG": registered}
    module = create_module(
        create_cell("LUT1", I0=[2], O=[3]),
        create_cell("DSP48E1", A=[3], P=[4]) | {"parameters": parameters},
        create_cell("LUT1", I0=[4], O=[5]),
        a=[2],
        y=[5],
    )
    assert summarize_module(module, {}).logic_levels == levels

"""Designs that span dies: their assignment, their netlist, and their results."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from hwgen.builds.verification.verify import verify_inputs
from hwgen.hardware.boards.board import Board, Slr
from hwgen.hardware.planner.memory_planning import MemoryOptions
from hwgen.hardware.planner.planning import plan_model
from hwgen.hardware.planner.resources import estimate_engine_resources, estimate_plan_resources
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.records import Resources
from hwgen_common.tools import run_tool
from support.networks import RandomNetworkBuilder, create_spiking_mlp, draw_inputs, wrap_as_model
from support.plans import fold_plan, write_plan


def create_board(slr_luts):
    def create_budget(luts):
        return Resources(luts=luts, ffs=10**6, bram18=1000, dsps=100)

    slrs = tuple(Slr(budget=create_budget(slr_luts)) for _ in range(3))
    budget = create_budget(3 * slr_luts)
    return Board(name="dies", family="xcup", clock_mhz=250, budget=budget, slrs=slrs, shell_slr=1)


@pytest.fixture(scope="module")
def spanning_design(tmp_path_factory):
    """A residual block with fork and join on different dies, and edges over two boundaries."""
    builder = RandomNetworkBuilder(0, (2, 3, 3))
    builder.add_synapse(3, (1, 1), bits=4)
    builder.add_neuron()
    builder.add_residual_block(bits=4)
    builder.add_synapse(2, bits=4)
    network = builder.build_network()
    plan = fold_plan(network, "rom", conv0=("conv", {"in_width": 1, "out_width": 2, "lanes": 2}))
    slrs = (0, 2, 2, 0, 2)
    engines = tuple(replace(e, slr=slr) for e, slr in zip(plan.engines, slrs, strict=True))
    directory = tmp_path_factory.mktemp("dies") / "design"
    return network, write_plan(
        directory, wrap_as_model(network), replace(plan, engines=engines, shell_slr=1)
    )


def test_engines_are_assigned_within_each_dies_budget():
    model = wrap_as_model(create_spiking_mlp(256, 256, 256, 256, 10))
    roomy = plan_model(model, create_board(100_000), target_cycles=200)
    assert {engine.slr for engine in roomy.engines} == {1}
    luts = [estimate_engine_resources(engine).luts for engine in roomy.engines]
    budget = int(0.6 * sum(luts))
    plan = plan_model(model, create_board(budget), target_cycles=200)
    assert len({engine.slr for engine in plan.engines}) > 1
    for slr in range(3):
        assert (
            sum(estimate_engine_resources(e).luts for e in plan.engines if e.slr == slr) <= budget
        )


def test_an_engine_that_exceeds_every_die_is_left_unassigned_with_a_note():
    model = wrap_as_model(create_spiking_mlp(256, 256, 2))
    board = create_board(100_000)
    small = tuple(slr.model_copy(update={"budget": Resources(luts=1, ffs=1)}) for slr in board.slrs)
    plan = plan_model(model, board.model_copy(update={"slrs": small}), target_cycles=200)
    assert {engine.slr for engine in plan.engines} == {None}
    assert "Vivado is left to place them" in plan.notes[0]


def test_weights_that_exceed_the_block_ram_of_a_die_move_to_ultraram():
    model = wrap_as_model(create_spiking_mlp(1024, 256, 2))
    board = create_board(20_000)
    budget = Resources(luts=20_000, ffs=10**6, bram18=64, urams=16, dsps=100)
    total = budget.model_copy(update={"bram18": 3 * 64, "urams": 3 * 16})
    board = board.model_copy(update={"slrs": (Slr(budget=budget),) * 3, "budget": total})
    plan = plan_model(model, board, target_cycles=5000)
    assert plan.design.placements["dense0"] == "ultra"
    assert None not in {engine.slr for engine in plan.engines}


@pytest.mark.parametrize("protection", ["detect", "auto"])
def test_each_die_has_space_for_the_protection_of_its_engines(protection):
    model = wrap_as_model(create_spiking_mlp(256, 256, 256, 10))
    plan = partial(plan_model, model, target_cycles=200)
    unprotected = plan(create_board(100_000), memory=MemoryOptions("none"))
    budget = round(estimate_plan_resources(unprotected).luts) + 1
    protected = plan(create_board(budget), memory=MemoryOptions(protection))
    assert [e.folding for e in protected.engines] == [e.folding for e in unprotected.engines]
    assert len({engine.slr for engine in protected.engines}) == 2


@pytest.mark.parametrize("stalls", [0, 0.9])
def test_streams_cross_dies_without_loss(spanning_design, stalls):
    network, directory = spanning_design
    inputs = np.concatenate([draw_inputs(network, 12, density) for density in (0.3, 1)])
    result = verify_inputs(directory, inputs, stalls=stalls)
    assert (result.samples, result.mismatches) == (24, 0)


def test_every_net_between_dies_runs_from_a_register_to_a_register(spanning_design):
    _, directory = spanning_design
    manifest = read_manifest(directory)
    core = f"rtl/{manifest.top}.v"
    script = [f"read_verilog -lib {path}" for path in manifest.sources if "_rom" not in path]
    script.append(f"read_verilog {core}")
    netlist = run_tool(
        "yosys", ["-q", "-p", "; ".join([*script, "proc", "write_json"])], cwd=directory
    )
    cells = json.loads(netlist)["modules"][manifest.top]["cells"]
    slrs = {name: 1 for name, cell in cells.items() if not cell["type"].startswith("$")}
    slrs |= {e.module.removeprefix("hwgen_"): e.slr for e in manifest.engines}
    slrs |= {name: int(match[1]) for name in cells if (match := re.match(r"slr(\d)_", name))}

    def list_nets(name, direction):
        connections, directions = cells[name]["connections"], cells[name]["port_directions"]
        ports = (port for port in connections if directions[port] == direction and port != "clk")
        return [net for port in ports for net in connections[port]]

    drivers = {net: name for name in cells for net in list_nets(name, "output")}

    def find_sources(name, visited):
        """The instances that drive `name`, each with whether logic of the core lies between."""
        for driver in {drivers.get(net) for net in list_nets(name, "input")} - {None} - visited:
            if driver in slrs:
                yield driver, name not in slrs
            else:
                yield from find_sources(driver, visited | {driver})

    crossings = [
        (source, sink, has_logic)
        for sink in slrs
        for source, has_logic in find_sources(sink, set())
        if slrs[source] != slrs[sink]
    ]
    assert len(crossings) >= 16
    for source, sink, has_logic in crossings:
        assert abs(slrs[source] - slrs[sink]) == 1
        assert not has_logic
        assert all("crossing_register" in cells[name]["type"] for name in (source, sink))

"""Weights in UltraRAM and in external memory."""

from dataclasses import replace

import pytest

from hwgen.builds.options import BuildOptions
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.planner.search import DoesNotFit
from hwgen_common.errors import DeviceError
from hwgen_common.formats.contents import read_contents
from hwgen_host import core_access
from support.memories import create_small_cnn, is_exact, open_simulator, write_design
from support.networks import create_spiking_mlp, draw_inputs, wrap_as_model

NETWORK = create_small_cnn(0, "stuck-at")
NAMES = [node.name for node in NETWORK.synapses]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    options = {"placements": dict.fromkeys(NAMES, "external"), "external_bus_bits": 128}
    return write_design(tmp_path_factory.mktemp("external"), NETWORK, "rom", **options)


@pytest.mark.parametrize(("latency", "stalls"), [((0, 0), 0), ((0, 400), 0.5)])
def test_results_are_exact_at_any_latency_and_after_a_reset(directory, latency, stalls):
    with open_simulator(directory, stalls=stalls) as simulator:
        simulator.configure_external_memory(latency)
        assert is_exact(simulator, NETWORK)
        for delay in (0, 7, 150):
            simulator.send(simulator.manifest.wire.pack(draw_inputs(NETWORK, 1)))
            simulator.idle(delay)
            simulator.reset()
            assert is_exact(simulator, NETWORK, 2)
        assert not core_access.has_memory_error(simulator)


def test_a_failed_read_is_reported_until_a_reset_discards_its_data(directory):
    with open_simulator(directory) as simulator:
        simulator.configure_external_memory(error_rate=0.05)
        assert not is_exact(simulator, NETWORK)
        simulator.configure_external_memory()
        core_access.clear_errors(simulator)
        assert core_access.read_error_status(simulator)[:2] == (True, True)
        simulator.reset()
        core_access.clear_errors(simulator)
        assert is_exact(simulator, NETWORK) and not core_access.has_memory_error(simulator)


def test_a_corrupted_image_is_detected(directory):
    with open_simulator(directory) as simulator:
        image = read_contents(directory, simulator.manifest).external
        image[0] ^= 1
        simulator.write_external_memory(image)
        simulator.reset()
        is_exact(simulator, NETWORK)
        assert core_access.read_error_status(simulator)[:2] == (True, False)


def test_a_fixed_design_loads_only_its_ultra_ram(tmp_path):
    directory = write_design(tmp_path, NETWORK, "baked", placements={NAMES[1]: "ultra"})
    with open_simulator(directory) as simulator:
        manifest, contents = simulator.manifest, read_contents(directory, simulator.manifest)
        assert {b.memory.rstrip("0123456789") for b in manifest.banks if b.loadable} == {
            f"l1_{NAMES[1]}_weights"
        }
        assert is_exact(simulator, NETWORK) and not core_access.has_memory_error(simulator)
        with pytest.raises(DeviceError, match="was built for the weights"):
            core_access.load_contents(simulator, replace(contents, hash="1" * 16))


@pytest.mark.parametrize(
    ("board", "weights", "placements"),
    [
        ("kv260", "auto", {"ultra"}),
        ("nitefury", "auto", {"external"}),
        ("nitefury", "on-chip", None),
    ],
)
def test_weights_move_only_as_far_as_the_board_requires(board, weights, placements):
    model = wrap_as_model(create_spiking_mlp(1100, 1024, 10))
    options = BuildOptions(weights=weights, target_cycles=1e6)
    if placements is None:
        with pytest.raises(DoesNotFit, match="block RAMs"):
            options.create_plan(model, load_board(board))
        return
    design = options.create_plan(model, load_board(board)).design
    assert set(design.placements.values()) - {"block"} == placements

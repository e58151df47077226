"""`ram` designs: finding a stored value, and running another model with no new RTL."""

import numpy as np
import pytest

import hwgen
from hwgen.builds.contents import compute_model_contents
from hwgen.builds.sites import locate
from hwgen.builds.verification.verify import verify_inputs
from hwgen.network import reference
from hwgen.network.nodes import sign_extend
from hwgen_common.formats.contents import read_contents
from hwgen_common.formats.manifest import read_manifest
from hwgen_host import core_access
from hwgen_sim.verilator import Simulator
from support.memories import create_small_cnn, is_exact
from support.networks import draw_inputs, wrap_as_model
from support.plans import fold_plan, write_plan
from support.small_designs import create_recurrent_layer


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("ram") / "design"
    hwgen.build(wrap_as_model(create_small_cnn(0, "none")), path, fault_masks="ram")
    return path


def test_a_running_design_takes_other_weights_and_any_fault_map(directory):
    wire = read_manifest(directory).wire
    with Simulator(directory) as simulator:
        for seed, faults in enumerate(["none", "stuck-bits", "stuck-at"]):
            network = create_small_cnn(seed, faults)
            core_access.load_contents(
                simulator, compute_model_contents(directory, wrap_as_model(network))
            )
            inputs = draw_inputs(network, 4)
            results = wire.unpack(simulator.exchange(wire.pack(inputs)))
            assert np.array_equal(results, reference.run(network, inputs))


def test_a_large_design_is_preloaded_with_the_same_contents(directory, monkeypatch):
    monkeypatch.setattr("hwgen_sim.verilator._MAX_LOAD_CYCLES", 0)
    monkeypatch.setattr("hwgen_sim.verilator._REGISTER_LOADED_ROWS", 1)
    with Simulator(directory) as simulator:
        simulator.preload_contents(read_contents(directory, simulator.manifest))
        assert is_exact(simulator, create_small_cnn(0, "none"))


def test_a_recurrent_layers_first_step_uses_the_loaded_bias(tmp_path):
    network = create_recurrent_layer()
    path = write_plan(tmp_path / "design", wrap_as_model(network), fold_plan(network, "ram"))
    assert verify_inputs(path, draw_inputs(network, 4, 0.5)).mismatches == 0


def test_a_model_of_another_shape_is_refused(directory):
    with pytest.raises(hwgen.HwgenError, match="build it anew"):
        compute_model_contents(directory, wrap_as_model(create_small_cnn(0, "none", hidden=6)))


def test_locate_returns_the_cells_of_every_field(directory):
    banks = read_contents(directory, read_manifest(directory)).banks
    network, rng = create_small_cnn(0, "none"), np.random.default_rng(0)
    for node in network.nodes:
        for field, bits in node.get_stored_bits().items():
            values = getattr(node, field).ravel()
            for index in rng.integers(len(values), size=40).tolist():
                stored = 0
                for part in reversed(locate(directory, node.name, field, index)):
                    row = int.from_bytes(banks[part.bank][part.row].tobytes(), "little")
                    stored = stored << part.bits | row >> part.first_bit & (1 << part.bits) - 1
                assert sign_extend(stored, bits) == sign_extend(int(values[index]), bits)

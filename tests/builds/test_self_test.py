"""The March self-test of `ram` designs, and their repair."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import hwgen
from hwgen.builds.injection import draw_cell_faults
from hwgen.builds.self_repair import repair_device
from hwgen.cli.main import main
from hwgen.faults import layers_of, parse_faults
from hwgen.network.model import Model
from hwgen_common.errors import DeviceError
from hwgen_common.formats.cell_faults import CellFaults, join_stuck_cells
from hwgen_common.formats.contents import FIRST_EXTERNAL_TABLE, list_all_banks
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.registers import FIRST_FIFO_BANK
from hwgen_host import core_access
from hwgen_host.self_test import run_self_test
from hwgen_sim.upsets import UpsetSimulator, list_core_state
from hwgen_sim.verilator import Simulator
from support.memories import create_small_cnn, draw_stuck_cells, is_exact, write_design
from support.networks import draw_inputs, wrap_as_model

NETWORK = create_small_cnn(0, hidden=3, outputs=12)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_design(tmp_path_factory.mktemp("ram"), NETWORK, "ram")


@pytest.fixture(scope="module")
def model():
    return Model.create(NETWORK, wrap_as_model(NETWORK).pipeline, draw_inputs(NETWORK, 100), {})


def open_faulty(directory, faults):
    return Simulator(directory, samples_expected=1, inject_faults=faults)


def load_repaired(simulator, directory, model):
    repair = repair_device(simulator, directory, model)
    core_access.load_contents(simulator, repair.contents, check_all=True)
    assert is_exact(simulator, repair.model.network)
    core_access.wait_for_scan(simulator, simulator.manifest)
    assert not core_access.has_memory_error(simulator)
    return repair


@pytest.mark.parametrize("ratio", [0, 0.001, 0.4])
def test_every_stuck_cell_is_found_and_none_is_invented(directory, ratio):
    manifest = read_manifest(directory)
    injected = draw_stuck_cells(enumerate(list_all_banks(manifest)), ratio, seed=1)
    with open_faulty(directory, CellFaults(injected)) as simulator:
        cells, cycles = run_self_test(simulator, manifest)
    assert cells.keys() == injected.keys()
    assert all(np.array_equal(cells[number], injected[number]) for number in injected)
    assert cycles > 6 * sum(bank.rows for bank in list_all_banks(manifest))


@pytest.mark.parametrize("name", ["map.npz", "map.csv"])
def test_the_command_writes_the_map_that_was_injected(directory, tmp_path, name):
    arguments = [str(directory), "-o", str(tmp_path / name), "--inject-faults", "saf:0.2:seed=3"]
    result = CliRunner().invoke(main, ["selftest", *arguments, "--json"])
    layers = layers_of(NETWORK)
    expected = parse_faults("saf:0.2").draw(layers, 3).layers
    assert json.loads(result.stdout)["faults"] == sum(f.faulty.sum() for f in expected.values())
    for key, faults in parse_faults(tmp_path / name).draw(layers).layers.items():
        assert np.array_equal(faults.stuck_mask, expected[key].stuck_mask)
        assert np.array_equal(faults.stuck_value, expected[key].stuck_value)


def test_a_repaired_device_is_exact_and_reports_only_new_faults(directory, model):
    with open_faulty(directory, None) as simulator:
        assert load_repaired(simulator, directory, model).model is model
        for ratio in (0.1, 0.3):
            simulator.inject_faults(draw_cell_faults(directory, f"saf:{ratio}:targets=all"))
            core_access.wait_for_scan(simulator, simulator.manifest)
            assert core_access.has_memory_error(simulator)
            repair = load_repaired(simulator, directory, model)
            assert repair.fault_map.ratio == pytest.approx(ratio, abs=0.01)
            assert (
                sum(np.count_nonzero(f.stuck_mask) for f in repair.fault_map.parameters.values())
                < 3
            )


def test_stuck_mask_and_check_cells_are_repaired(directory, model):
    cells = draw_stuck_cells(enumerate(read_manifest(directory).banks), 0.1, seed=2)
    with open_faulty(directory, CellFaults(cells)) as simulator:
        assert load_repaired(simulator, directory, model).fault_count


def test_spare_rows_replace_faulty_state_until_they_run_out(directory, model):
    manifest = read_manifest(directory)
    with open_faulty(directory, None) as simulator:
        for number, bank in enumerate(manifest.memory.state_banks, len(manifest.banks)):
            # Three rows of each memory, and its first spare row.
            for row in [0] if bank.first_row else [0, bank.rows // 2, bank.rows - 1]:
                simulator.inject_faults(CellFaults.create_stuck_cell(number, row, 0, 1))
        assert load_repaired(simulator, directory, model).fault_count == 0
        simulator.inject_faults(draw_cell_faults(directory, "saf:0.9:targets=state"))
        with pytest.raises(DeviceError, match="fault-free spare rows"):
            repair_device(simulator, directory, model)


@pytest.fixture(scope="module")
def external_directory(tmp_path_factory):
    placements = {node.name: "external" for node in NETWORK.synapses}
    return write_design(tmp_path_factory.mktemp("ddr"), NETWORK, "ram", placements=placements)


@pytest.fixture
def simulator(external_directory):
    with UpsetSimulator(external_directory, samples_expected=1) as simulator:
        yield simulator


def test_a_stuck_cell_in_any_other_array_is_found_and_stops_the_repair(
    external_directory, simulator, model
):
    manifest, rng, expected = simulator.manifest, np.random.default_rng(0), []
    bank_names = {bank.name for bank in list_all_banks(manifest)}
    for index, element in enumerate(list_core_state(external_directory, manifest)):
        if element.depth and element.path[-1] not in bank_names:
            fault = rng.integers(element.depth), rng.integers(element.width), index % 2
            if "march_test" in element.path:
                log_fault = index, *fault
            else:
                simulator.stick_bit(index, *fault)
                expected.append((element.depth, element.width, *fault))
    cells, found = run_self_test(simulator, manifest).cells, []
    for number in cells:
        bank = manifest.memory.fifo_banks[number - FIRST_FIFO_BANK]
        mask, value = join_stuck_cells(cells, {number: bank})
        found += [(*mask.shape, row, bit, value[row, bit]) for row, bit in np.argwhere(mask)]
    assert sorted(found) == sorted(expected) and len(expected) >= 3
    with pytest.raises(DeviceError, match=r"_storage cannot be repaired"):
        repair_device(simulator, external_directory, model)
    simulator.stick_bit(*log_fault)
    with pytest.raises(DeviceError, match="log is faulty"):
        run_self_test(simulator, manifest)


def test_every_stuck_cell_in_external_memory_is_found(simulator):
    tables = simulator.manifest.memory.external_tables
    injected = draw_stuck_cells(enumerate(tables, FIRST_EXTERNAL_TABLE), 0.05, seed=3)
    simulator.inject_faults(CellFaults(injected))
    simulator.configure_external_memory((0, 300))
    cells, _ = run_self_test(simulator, simulator.manifest)
    assert cells.keys() == injected.keys() and len(cells) == 4
    assert all(np.array_equal(cells[number], injected[number]) for number in injected)


def test_stuck_external_weights_are_repaired(external_directory, simulator, model):
    simulator.inject_faults(draw_cell_faults(external_directory, "saf:0.2:targets=all"))
    repair = load_repaired(simulator, external_directory, model)
    assert repair.fault_map.ratio == pytest.approx(0.2, abs=0.01)


def test_a_faulty_address_line_or_read_fails_the_external_test(simulator, monkeypatch):
    write_image = simulator.write_external_memory

    def write_without_address_bit_1(image):
        beats = image.reshape(-1, simulator.manifest.memory.external.bus_bits // 8)
        write_image(beats[(np.arange(len(beats)) | 2).clip(max=len(beats) - 1)].ravel())

    monkeypatch.setattr(simulator, "write_external_memory", write_without_address_bit_1)
    with pytest.raises(DeviceError, match="address fault"):
        run_self_test(simulator, simulator.manifest)
    simulator.configure_external_memory(error_rate=0.01)
    with pytest.raises(DeviceError, match="read of the external memory failed"):
        run_self_test(simulator, simulator.manifest)


def test_a_design_without_a_self_test_is_refused(tmp_path):
    directory = write_design(tmp_path, NETWORK, "rom")
    with pytest.raises(hwgen.HwgenError, match="no self-test"):
        hwgen.selftest(directory, tmp_path / "map.npz")

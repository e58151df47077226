"""Upsets in the simulated memories of protected designs."""

import numpy as np
import pytest

import hwgen
from hwgen.builds.injection import draw_cell_faults
from hwgen.builds.options import BuildOptions
from hwgen.builds.sites import list_stored_fields, locate, read_plan
from hwgen.faults import layers_of, parse_faults
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.memory_layout import CHECKSUMS
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.protection import remove_protection
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen_common.formats.cell_faults import CellFaults
from hwgen_common.formats.contents import list_all_banks
from hwgen_common.formats.manifest import read_manifest
from hwgen_host import core_access
from hwgen_sim.verilator import Simulator
from support.memories import create_small_cnn, is_exact, open_simulator, write_design
from support.networks import create_spiking_mlp, wrap_as_model
from support.plans import draw_plan

NETWORK = create_small_cnn(0, "stuck-at")


def draw_cells(banks, first_number=0, per_bank=2):
    rng = np.random.default_rng(0)
    for number, bank in enumerate(banks, first_number):
        for _ in range(per_bank):
            yield number, int(rng.integers(bank.rows)), int(rng.integers(bank.width))


def scan(simulator):
    core_access.wait_for_scan(simulator, simulator.manifest)
    return core_access.read_error_status(simulator)


def has_wide_rows(engine):
    return engine.weight_ports == 0 or engine.weight_slots * 7 > 216


@pytest.fixture(scope="module")
def detecting(tmp_path_factory):
    return write_design(tmp_path_factory.mktemp("detect"), NETWORK, "rom", prefer=has_wide_rows)


def test_an_idle_core_detects_an_upset_in_any_table(detecting):
    with open_simulator(detecting, stalls=0.3) as simulator:
        assert is_exact(simulator, NETWORK)
        for cell in draw_cells(simulator.manifest.banks):
            assert not scan(simulator).memory_error
            simulator.inject_faults(CellFaults.create_upset(*cell))
            status = scan(simulator)
            assert status.memory_error and status.uncorrected and len(status.engines) == 1, cell
            simulator.inject_faults(CellFaults.create_upset(*cell))
            simulator.reset()
            assert core_access.has_memory_error(simulator)
            core_access.clear_errors(simulator)


def test_no_wrong_result_precedes_the_error_flag(detecting):
    banks, wrong_count = list_all_banks(read_manifest(detecting)), 0
    for number, cell in enumerate(draw_cells(banks, per_bank=4)):
        faults = CellFaults.create_stuck_cell(*cell, value=number % 2)
        with open_simulator(detecting, inject_faults=faults) as simulator:
            if not is_exact(simulator, NETWORK, 1):
                wrong_count += 1
                assert core_access.has_memory_error(simulator), cell
    assert wrong_count >= 3


def test_wide_weights_are_checked_through_their_sums(tmp_path):
    network = create_spiking_mlp(24, 131, 3)

    def is_wide(engine):
        return engine.supports_sum_check and engine.weight_ports * engine.weight_slots > 102

    directory = write_design(tmp_path, network, "rom", seed=1, prefer=is_wide)
    node = network.synapses[0]
    assert any(
        t.field == CHECKSUMS and t.node.name == node.name for t in read_plan(directory).tables
    )
    rng, detected_count = np.random.default_rng(0), 0
    with open_simulator(directory, stalls=0.3) as simulator:
        for index in rng.choice(np.flatnonzero(node.stuck_mask == 0), 12).tolist():
            assert is_exact(simulator, network, 12) and not core_access.has_memory_error(simulator)
            part = locate(directory, node.name, "weight", index)[0]
            upset = CellFaults.create_upset(part.bank, part.row, part.first_bit + index % part.bits)
            simulator.inject_faults(upset)
            is_exact(simulator, network, 12)
            detected_count += core_access.has_memory_error(simulator)
            simulator.inject_faults(upset)
            simulator.reset()
            core_access.clear_errors(simulator)
    assert detected_count == 12


def test_full_protection_corrects_and_scrubs_single_upsets(tmp_path):
    network = create_small_cnn(0, "stuck-at", hidden=1, outputs=2)
    directory = write_design(tmp_path, network, "ram", protection="full")
    with open_simulator(directory) as simulator:
        manifest = simulator.manifest
        for cell in draw_cells(manifest.banks, per_bank=1):
            simulator.inject_faults(CellFaults.create_upset(*cell))
            assert is_exact(simulator, network, 1), cell
            assert not scan(simulator).memory_error
            core_access.clear_errors(simulator)
            assert not scan(simulator).corrected, f"{cell} was not written back"
        for number in range(len(manifest.banks), len(list_all_banks(manifest))):
            simulator.inject_faults(CellFaults.create_stuck_cell(number, 0, 0, 1))
        assert is_exact(simulator, network)
        status = scan(simulator)
        assert status.corrected and not status.memory_error
        simulator.inject_faults(CellFaults(upsets={0: np.array([[3]], np.uint32)}))
        assert scan(simulator).memory_error


def test_the_scrubber_repairs_wide_weights_and_flags_reads_until_then(tmp_path):
    corrections = {"0/weights": "secded", "1/weights": "scrub", "control": "triplicate"}
    options = {"protection": "auto", "corrections": corrections, "prefer": has_wide_rows}
    directory = write_design(tmp_path, NETWORK, "rom", **options)
    with open_simulator(directory) as simulator:
        manifest = simulator.manifest
        scrubbed = {
            n
            for n, b in enumerate(manifest.banks)
            if manifest.memory.encodings[b.memory].code == "scrub"
        }
        assert any(manifest.banks[number].first_bit for number in scrubbed)
        for cell in (cell for cell in draw_cells(manifest.banks) if cell[0] in scrubbed):
            simulator.inject_faults(CellFaults.create_upset(*cell))
            assert is_exact(simulator, NETWORK) or core_access.has_memory_error(simulator)
            assert scan(simulator).corrected, cell
            core_access.clear_errors(simulator)
            assert is_exact(simulator, NETWORK)
            assert scan(simulator) == (False, False, 0, 0, ())


@pytest.mark.parametrize("fault_masks", ["rom", "baked"])
def test_injected_faults_are_those_of_the_drawn_map(tmp_path, fault_masks):
    network = create_small_cnn(1)
    directory = write_design(tmp_path, network, fault_masks, protection="none")
    for spec in ("saf:0.2", "ber:0.05"):
        faulty = parse_faults(spec).draw(layers_of(network), seed=5).apply(network)
        faults = draw_cell_faults(directory, spec, seed=5)
        with Simulator(directory, samples_expected=1, inject_faults=faults) as simulator:
            assert is_exact(simulator, faulty) and not is_exact(simulator, network)


@pytest.mark.parametrize(("fault_masks", "protection"), [("rom", "detect"), ("ram", "full")])
def test_stored_fields_account_for_every_bit(fault_masks, protection):
    design = Design(NETWORK, fault_masks, protection=protection)
    plan = draw_plan(NETWORK, fault_masks, 0, design=design)
    banks = [*plan.banks, *(b for b in MemoryMap(plan).state_banks if "membranes" in b.name)]
    bit_count = sum(
        np.prod(f.shape) * f.bits * f.copies * f.replicas + f.check_bits + f.padding_bits
        for f in list_stored_fields(plan)
    )
    assert bit_count == sum(bank.rows * bank.width for bank in banks)


def test_auto_corrects_the_memories_with_most_sdc_within_its_budget(tmp_path):
    model, board = wrap_as_model(create_spiking_mlp(256, 1024, 256, 10)), load_board("generic")
    tables = BuildOptions().create_plan(model, board).tables
    first, second, *_ = (table for table in tables if table.field == "offset")
    for table in (first, second):
        (tmp_path / "harden.csv").write_text(
            f"node,target,bits,sdc1\n{table.node.name},bias,9,0.1\n"
        )
        plan = BuildOptions(protect="auto", campaign=tmp_path).create_plan(model, board)
        assert plan.design.corrections == {table.key: "secded", "control": "triplicate"}
    plan = BuildOptions(protect="auto").create_plan(model, board)
    assert {"control", first.key, second.key} <= plan.design.corrections.keys()
    protected, plain = map(estimate_plan_resources, (plan, remove_protection(plan)))
    assert protected.luts + 100 * protected.dsps <= 1.2 * (plain.luts + 100 * plain.dsps)
    assert protected.bram18 <= 1.2 * plain.bram18
    (tmp_path / "harden.csv").write_text("node,target,bits,sdc1\nother,weight,900,0.1\n")
    with pytest.raises(hwgen.HwgenError, match="line 2: the model has no node 'other'"):
        BuildOptions(protect="auto", campaign=tmp_path).create_plan(model, board)


def test_a_fault_outside_its_bank_is_refused(detecting):
    with open_simulator(detecting) as simulator:
        bank = simulator.manifest.banks[0]
        for cell in ((0, bank.rows, 0), (0, 0, bank.width), (10_000, 0, 0)):
            with pytest.raises(hwgen.HwgenError, match=r"outside|no bank"):
                simulator.inject_faults(CellFaults.create_upset(*cell))

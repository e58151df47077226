import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hwgen
from hwgen.builds.results import read_result
from hwgen.builds.verification.stimulus import select_stimulus
from hwgen.builds.verification.verify import Mismatch, verify_inputs
from hwgen.cli.main import main
from hwgen.errors import HwgenError
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.registers import Register
from hwgen_sim.verilator import Simulator
from support.networks import create_spiking_mlp, draw_inputs, wrap_as_model
from support.small_designs import edit_file, flip_weight


def run_verify(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)])


def test_accuracy_is_that_of_the_simulated_outputs(build_copy, network, tmp_path):
    x = draw_inputs(network, 300)
    y = wrap_as_model(network).scores(x).argmax(axis=1)
    y[:75] = (y[:75] + 1) % 5
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    report = json.loads(run_verify(build_copy, "--data", tmp_path / "data.npz", "--json").stdout)
    assert (report["samples"], report["mismatches"], report["accuracy"]) == (300, 0, 0.75)
    assert report["cycles_per_step"] == pytest.approx(report["cycles_per_sample"] / 3)


def test_cycles_agree_with_the_cores_own_counter_across_batches(built, network):
    inputs = draw_inputs(network, 600)
    result = verify_inputs(built, inputs)
    with Simulator(built, samples_expected=1) as simulator:
        simulator.exchange(simulator.manifest.wire.pack(inputs))
        busy = simulator.read_register(Register.BUSY_CYCLES)
    assert result.latency_cycles + 599 * result.cycles_per_sample == pytest.approx(busy, abs=10)


def test_a_changed_memory_word_is_traced_to_its_sample_step_layer_and_neuron(build_copy, network):
    inputs = np.zeros((400, 3, 40), int)
    inputs[[300, 350], 1, 17] = 1
    assert verify_inputs(build_copy, inputs).mismatches == 0
    flip_weight(build_copy, "dense0", (9, 17))
    with pytest.raises(Mismatch, match="sample 300, step 1, layer neuron2, neuron 9") as caught:
        verify_inputs(build_copy, inputs)
    assert caught.value.verification.mismatches == 2


def test_a_mismatch_fails_the_command_and_keeps_the_waves(build_copy):
    flip_weight(build_copy, "dense0", (9, 17))
    result = run_verify(build_copy, "--density", 0.9, "--json", "--waves")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["mismatches"] > 0
    assert "neuron 9" in result.stderr and result.stderr.count("\n") == 1
    assert "m_axis_tvalid" in (build_copy / "waves.vcd").read_text()


def test_inline_rom_rows_are_simulated_from_the_verilog(network, tmp_path):
    build_copy = hwgen.build(wrap_as_model(network), tmp_path / "f2", board="aws-f2").path
    bank, before, after = flip_weight(build_copy, "dense0", (9, 17))
    assert hwgen.verify(build_copy, density=0.9, samples=4).mismatches == 0
    edit_file(next(build_copy.glob(f"rtl/*{Path(bank.file).stem}.v")), before, after)
    with pytest.raises(Mismatch, match="neuron 9"):
        hwgen.verify(build_copy, density=0.9, samples=4)


def test_a_ram_build_is_loaded_from_its_memory_files(network, tmp_path):
    build_copy = hwgen.build(wrap_as_model(network), tmp_path / "ram", fault_masks="ram").path
    assert hwgen.verify(build_copy, density=0.9, samples=4, stalls=0.5).mismatches == 0
    flip_weight(build_copy, "dense0", (9, 17))
    with pytest.raises(Mismatch, match="neuron 9"):
        hwgen.verify(build_copy, density=0.9, samples=4)


def test_edited_rtl_is_compiled_again_and_its_framing_checked(build_copy):
    edit_file(
        build_copy / "rtl/hwgen_core.v", r"assign m_axis_tlast = .*;", "assign m_axis_tlast = 0;"
    )
    with pytest.raises(HwgenError, match="tlast"):
        hwgen.verify(build_copy, samples=2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda build_copy, bank: bank.unlink(), "is missing"),
        (
            lambda build_copy, bank: bank.write_text(bank.read_text().split("\n", 1)[1]),
            "should hold",
        ),
        (lambda build_copy, bank: bank.write_text("not hexadecimal"), r"\.mem"),
        (lambda build_copy, bank: (build_copy / "rtl/hwgen_core.v").unlink(), "is missing"),
        (
            lambda build_copy, bank: (build_copy / "rtl/hwgen_core.v").write_text("module"),
            "syntax error",
        ),
        (lambda build_copy, bank: (build_copy / "manifest.json").unlink(), "not a build directory"),
        (
            lambda build_copy, bank: wrap_as_model(create_spiking_mlp(9, 4, 2)).save(
                build_copy / "model.safetensors"
            ),
            "not this design's model",
        ),
    ],
)
def test_a_damaged_build_is_refused(build_copy, damage, message):
    damage(build_copy, build_copy / read_manifest(build_copy).banks[0].file)
    with pytest.raises(HwgenError, match=message):
        hwgen.verify(build_copy, samples=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--density 25", "from 0 to 1"),
        ("--density nan", "from 0 to 1"),
        ("--density 0.5 --data sample", "not both"),
        ("--data sample", "shape"),
        ("--samples 0", "samples must be"),
        ("--sim ghdl", "hdl='verilog'"),
        ("--stalls 1", "stalls must be"),
        ("--sim cocotb --stalls 0.5", "its own stalls"),
        ("--seed -1", "negative"),
        ("--waves model.safetensors", ".vcd"),
    ],
)
def test_an_impossible_option_gets_a_one_line_error(built, options, message):
    result = run_verify(built, *options.split())
    assert result.exit_code == 1
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_random_input_has_the_requested_density_in_any_batch(built, network):
    stimulus = select_stimulus(
        wrap_as_model(network), read_manifest(built).wire, density=0.25, samples=200
    )
    inputs = stimulus.get_inputs(range(200))
    assert inputs.mean() == pytest.approx(0.25, abs=0.01)
    assert np.array_equal(stimulus.get_inputs(range(50, 60)), inputs[50:60])


def test_the_result_is_stored_for_the_report_until_the_design_changes(build_copy, network):
    result = hwgen.verify(build_copy, samples=2)
    stored = read_result(build_copy, read_manifest(build_copy), "verify")
    assert stored["latency_cycles"] == result.latency_cycles
    assert "latency cycles" in (build_copy / "report.html").read_text()
    hwgen.build(wrap_as_model(network), build_copy, fault_masks="baked")
    assert read_result(build_copy, read_manifest(build_copy), "verify") is None

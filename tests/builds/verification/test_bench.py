"""The cocotb testbench under Verilator, and the Verilog testbench under Icarus."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hwgen
from hwgen.builds.verification.stimulus import create_corner_cases
from hwgen.builds.verification.verify import Mismatch
from hwgen.errors import HwgenError
from hwgen.network import reference
from hwgen_common.formats.manifest import read_manifest
from support.networks import wrap_as_model
from support.small_designs import (
    AWKWARD_NAME,
    create_recurrent_layer,
    create_saturating_mlp,
    create_small_conv,
    edit_file,
    flip_weight,
)

needs_icarus = pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")


def test_the_corner_cases_saturate_a_membrane_at_both_ends(built):
    network = create_saturating_mlp()
    cases = create_corner_cases(wrap_as_model(network), read_manifest(built).wire)
    currents = reference.trace(network, np.stack(list(cases.values())))["dense0"]
    assert currents.min() < -8 * 4 and currents.max() > 7 * 4


def test_odd_sizes_pass_and_a_changed_word_does_not(tmp_path):
    network = create_saturating_mlp()
    directory = hwgen.build(wrap_as_model(network), tmp_path / AWKWARD_NAME, fault_masks="ram").path
    result = hwgen.verify(directory, sim="cocotb", density=0.5, waves=tmp_path / "waves.vcd")
    assert (result.samples, result.mismatches, result.sites) == (4, 0, 4)
    assert "s_axil_awaddr" in (tmp_path / "waves.vcd").read_text()
    fault_free = np.argwhere(network.synapses[1].stuck_mask == 0)
    for index in fault_free[fault_free[:, 0] == 2]:
        flip_weight(directory, "dense2", tuple(index))
    with pytest.raises(Mismatch, match="layer dense2, neuron 2"):
        hwgen.verify(directory, sim="cocotb", density=0.5)


def test_the_stored_cocotb_bench_needs_no_hwgen_and_models_external_memory(tmp_path):
    model = wrap_as_model(create_saturating_mlp(2, 2, 1))
    directory = hwgen.build(model, tmp_path / AWKWARD_NAME, weights="external").path
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for package in ("hwgen", "hwgen_host", "hwgen_sim", "numpy"):
        (blocked / f"{package}.py").write_text("raise ImportError")
    files_before = set(directory.rglob("*"))
    make = subprocess.run(
        ["make", f"PYTHON={sys.executable}"],
        cwd=directory / "tb",
        env=os.environ | {"PYTHONPATH": str(blocked)},
        capture_output=True,
        text=True,
    )
    assert make.returncode == 0, make.stdout + make.stderr
    assert "TESTS=8 PASS=8" in make.stdout
    assert set(directory.rglob("*")) == files_before


@needs_icarus
@pytest.mark.parametrize(
    "options", [{"fault_masks": "ram"}, {"protect": "full"}, {"weights": "external"}], ids=str
)
def test_icarus_matches_the_reference_under_stalls(options, tmp_path):
    directory = hwgen.build(wrap_as_model(create_small_conv()), tmp_path / "b", **options).path
    result = hwgen.verify(directory, sim="icarus", density=0.5, samples=2, stalls=0.3)
    assert (result.simulator, result.samples, result.mismatches) == ("icarus", 2, 0)


@needs_icarus
def test_a_recurrent_layer_restarts_after_the_testbench_has_loaded_it(tmp_path):
    model = wrap_as_model(create_recurrent_layer())
    directory = hwgen.build(model, tmp_path / "b", fault_masks="ram").path
    assert hwgen.verify(directory, sim="icarus", density=0.5, samples=1).mismatches == 0


@needs_icarus
def test_icarus_has_the_cycle_counts_of_verilator(build_copy):
    icarus, verilator = (
        hwgen.verify(build_copy, sim=sim, samples=3) for sim in ("icarus", "verilator")
    )
    assert icarus.cycles_per_sample == verilator.cycles_per_sample
    assert icarus.latency_cycles == verilator.latency_cycles


@needs_icarus
def test_a_changed_word_fails_icarus_and_the_stored_verilog_bench(build_copy):
    def run_make():
        command = ["make", "icarus"]
        return subprocess.run(command, cwd=build_copy / "tb", capture_output=True, text=True)

    assert "PASS" in run_make().stdout
    for source in range(12):
        flip_weight(build_copy, "dense3", (1, source))
    with pytest.raises(Mismatch, match="neuron 1"):
        hwgen.verify(build_copy, sim="icarus", density=0.9, waves=build_copy / "waves.vcd")
    assert "m_axis_tvalid" in (build_copy / "waves.vcd").read_text()
    make = run_make()
    assert make.returncode != 0 and "FAIL: a result differs" in make.stdout


@needs_icarus
def test_icarus_reports_unknown_result_bits(build_copy):
    pattern, replacement = r"assign m_axis_tlast = .*;", "assign m_axis_tlast = 1'bx;"
    edit_file(build_copy / "rtl/hwgen_core.v", pattern, replacement)
    with pytest.raises(HwgenError, match="iverilog -g2005, tlast is misplaced"):
        hwgen.verify(build_copy, sim="icarus", samples=1)

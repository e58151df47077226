"""Complete VHDL cores under GHDL."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hwgen
from hwgen.builds.verification.verify import Mismatch
from hwgen.errors import HwgenError
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.tools import run_tool
from support.networks import wrap_as_model
from support.small_designs import (
    AWKWARD_NAME,
    create_saturating_mlp,
    create_small_conv,
    edit_file,
    flip_weight,
)

pytestmark = pytest.mark.skipif(not shutil.which("ghdl"), reason="needs GHDL")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("vhdl") / "design"
    return hwgen.build(
        wrap_as_model(create_saturating_mlp()), out, hdl="vhdl", prefix="Entity"
    ).path


@pytest.fixture
def build_copy(built, tmp_path):
    return shutil.copytree(built, tmp_path / AWKWARD_NAME)


@pytest.mark.parametrize("fault_masks", ["rom", "ram", "baked"])
def test_convolution_pooling_and_dense_layers_pass_the_bench(fault_masks, tmp_path):
    out = tmp_path / AWKWARD_NAME
    hwgen.build(wrap_as_model(create_small_conv()), out, hdl="vhdl", fault_masks=fault_masks)
    result = hwgen.verify(out, density=0.5, samples=2)
    assert (result.hdl, result.simulator, result.mismatches) == ("vhdl", "ghdl", 0)
    sources = read_manifest(out).sources
    assert "entity hwgen_core" in run_tool(
        "ghdl", ["--synth", "--std=08", *sources, "-e", "hwgen_core"], cwd=out
    )


def test_the_vhdl_has_the_same_cycle_counts_as_the_verilog(build_copy):
    vhdl, verilog = (hwgen.verify(build_copy, sim=sim, samples=4) for sim in ("ghdl", "verilator"))
    assert (vhdl.hdl, verilog.hdl) == ("vhdl", "verilog")
    assert vhdl.cycles_per_sample == verilog.cycles_per_sample


def test_every_module_keeps_its_name_and_ports(built):
    modules = {path.stem for path in built.glob("verilog/*.v")} - {"Entity_rom"}
    assert modules <= {path.stem for path in built.glob("rtl/*.vhd")}
    assert {path.suffix for path in built.glob("rtl/*")} == {".vhd"}
    assert "s_axis_tvalid : in std_logic;" in (built / "rtl/Entity_core.vhd").read_text()


def test_the_same_inputs_give_the_same_bytes(built, tmp_path):
    rebuilt = hwgen.build(
        wrap_as_model(create_saturating_mlp()), tmp_path / "b", hdl="vhdl", prefix="Entity"
    ).path
    for name in read_manifest(built).files:
        assert (rebuilt / name).read_bytes() == (built / name).read_bytes(), name


def test_a_changed_word_in_the_vhdl_fails_both_benches(build_copy):
    bank, before, after = flip_weight(build_copy, "dense2", (0, 0))
    edit_file(
        next(build_copy.glob(f"rtl/*{Path(bank.file).stem}.vhd")),
        f'0 => (\\d+)x"{before}"',
        f'0 => \\1x"{after}"',
    )
    with pytest.raises(Mismatch, match="layer dense2, neuron 0"):
        hwgen.verify(build_copy, density=0.5)
    make = subprocess.run(
        ["make", f"PYTHON={sys.executable}"], cwd=build_copy / "tb", capture_output=True, text=True
    )
    assert make.returncode != 0 and " gave " in make.stdout


def test_the_bench_catches_a_core_that_ignores_back_pressure(build_copy):
    edit_file(build_copy / "rtl/Entity_core.vhd", r"=> m_axis_tready\b", "=> '1'")
    with pytest.raises(HwgenError, match="random_stalls"):
        hwgen.verify(build_copy, samples=2)

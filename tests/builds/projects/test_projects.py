"""The vendors' flows, as far as they go without the vendors' tools."""

import ast
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import hwgen
from hwgen import HwgenError
from hwgen.cli.main import main
from hwgen.hardware.boards.board import read_board
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.tools import find_tool, run_tool
from hwgen_sim.design import list_verilog_sources
from support.devices import f2, xdma, zynq

SPECIAL_NAME = """a b "c" 'd' $e [f] {g"""

# Only what the generated scripts rely on in the HDK's own.
HDK_STUBS = {
    "aws_build_dcp_from_cl.py": """
import glob, os, sys
assert sys.argv[1:4] == ["--cl", os.path.basename(os.environ["CL_DIR"]), "--mode"]
os.environ["SHELL_MODE"] = sys.argv[4]
os.system("vivado -mode batch -source build_all.tcl")
assert glob.glob("../checkpoints/*.post_route.*dcp")
if glob.glob("../checkpoints/*.post_route.dcp") + glob.glob("../checkpoints/*.VIOLATED.dcp"):
    open("../checkpoints/tag.Developer_CL.tar", "w")
""",
    "build_all.tcl": """
lassign {BuildAll tag part} BUILD_FLOW TAG DEVICE_TYPE
set HDK_SHELL_DIR $::env(HDK_SHELL_DIR)
set HDK_IP_SRC_DIR $HDK_SHELL_DIR
set CL [file tail $::env(CL_DIR)]
set design_dir $::env(CL_DIR)/design
foreach name {constraints checkpoints reports src_post_enc} {
    file mkdir [set ${name}_dir $::env(CL_DIR)/build/$name]
}
foreach script [list encrypt synth_$CL build_level_1_cl] {source $script.tcl}
""",
    "encrypt.tcl": "file copy {*}[glob $design_dir/*.{v,sv,vh}] $src_post_enc_dir",
    "synth_cl_header.tcl": "",
    "synth_cl_footer.tcl": "",
    "build_level_1_cl.tcl": """
read_xdc $constraints_dir/$::env(SHELL_MODE)_cl_pnr_user.xdc
set violated [expr {[get_slack SETUP_SLACK] < 0 ? ".VIOLATED" : ""}]
write_checkpoint $checkpoints_dir/$CL.$TAG.post_route$violated.dcp
""",
}


@pytest.fixture
def copy_design(build_design, tmp_path):
    def copy(name, directory_name="design", **options):
        return shutil.copytree(build_design(name, **options), tmp_path / directory_name)

    return copy


def find_real_hdk():
    if "AWS_FPGA_REPO_DIR" not in os.environ:
        pytest.skip("needs AWS_FPGA_REPO_DIR, a checkout of aws-fpga")
    return Path(os.environ["AWS_FPGA_REPO_DIR"]) / "hdk" / "common" / "shell_stable"


@pytest.fixture(params=["small", "real"])
def hdk(request, tmp_path, monkeypatch):
    shell = find_real_hdk() if request.param == "real" else tmp_path / "hdk"
    if request.param == "small":
        (shell / "build" / "scripts").mkdir(parents=True)
        for name, text in HDK_STUBS.items():
            (shell / "build" / "scripts" / name).write_text(text)
    unused = ("HDK_COMMON_DIR", "HDK_IP_SRC_DIR", "HDK_BD_SRC_DIR", "HDK_BD_GEN_DIR")
    for name in ("HDK_SHELL_DIR", *unused):
        monkeypatch.setenv(name, str(shell))
    monkeypatch.setenv("HDK_SHELL_DESIGN_DIR", str(shell / "design"))
    monkeypatch.setenv("VIVADO_TOOL_VERSION", "2025.1")


def write_primitives(temporary_directory):
    """The vendors' primitives with all their ports, as Yosys lists them."""
    share = find_tool("yosys").path.resolve().parents[1] / "share" / "yosys"
    if not share.is_dir():
        pytest.skip("needs Yosys's cell libraries")
    files = [*share.glob("xilinx/cells_[sx]*.v"), *share.glob("*/cells_bb*.v")]
    text = "".join(file.read_text() for file in files)
    names = ("BUFG", "IBUFDS_GTE2", "IBUFDS_GTE4", "MMCME2_BASE", "MMCME4_BASE", "EHXPLLL")
    modules = [re.search(rf"^module {name}\b.*?^endmodule\n", text, re.M | re.S) for name in names]
    (temporary_directory / "primitives.v").write_text("".join(module[0] for module in modules))
    return temporary_directory / "primitives.v"


def check_elaboration(build_directory, top, sources, temporary_directory, includes=None):
    """Every port must exist and have the right width, and every wire must be driven."""
    core = list_verilog_sources(build_directory, read_manifest(build_directory))
    script = [
        f"read_verilog -lib {write_primitives(temporary_directory)} {core[-1]}",
        f"read_verilog -sv -I{includes or temporary_directory} {' '.join(map(str, sources))}",
        f"hierarchy -check -top {top}",
        f"proc {top}",
        f"check -assert {top}",
    ]
    assert "Resizing" not in run_tool("yosys", ["-p", "; ".join(script)])


@pytest.mark.parametrize("name", ["alveo", "nitefury"])
def test_xdma_top_elaborates(build_design, name, tmp_path):
    build_directory = build_design(name)
    (tmp_path / "ip.sv").write_text(
        "(* blackbox *) " + xdma.format_ip_stub("hwgen", read_board(build_directory))
    )
    check_elaboration(
        build_directory,
        "hwgen_top",
        [tmp_path / "ip.sv", *build_directory.glob("xdma/*.v")],
        tmp_path,
    )


def test_ecp5_top_elaborates(build_design, tmp_path):
    check_elaboration(
        build_design("serial"), "hwgen_top", build_design("serial").glob("ecp5/*.v"), tmp_path
    )


def test_zynq_top_elaborates(build_design, tmp_path):
    (tmp_path / "ip.sv").write_text("(* blackbox *) " + zynq.format_system_stub("hwgen", False))
    sources = [tmp_path / "ip.sv", *build_design("kv260").glob("zynq/*.v")]
    check_elaboration(build_design("kv260"), "hwgen_top", sources, tmp_path)


@pytest.mark.parametrize("design_name", ["slow-f2", "f2-xdma"])
def test_f2_top_elaborates_and_drives_every_output(build_design, design_name, tmp_path):
    assert len(f2.CL_PORTS) == 217
    for name, text in f2.HDK_INCLUDES.items():
        (tmp_path / name).write_text(text)
    files = build_design(design_name) / "cl_hwgen" / "design"
    sources = [files / name for name in ("hwgen_shell.v", "hwgen_clock.v", "cl_hwgen.sv")]
    check_elaboration(build_design(design_name), "cl_hwgen", sources, tmp_path)


@pytest.mark.parametrize("options", [{}, {"weights": "external", "target_cycles": 1000}])
def test_f2_top_elaborates_with_the_real_hdk(build_design, options):
    shell, files = find_real_hdk() / "design", build_design("f2", **options) / "cl_snn" / "design"
    sources = [*files.glob("*.v"), files / "cl_snn.sv", shell / "sh_ddr" / "sh_ddr.stub.sv"]
    options = ["--lint-only", "-Wno-fatal", "-Wall", "--top-module", "cl_snn"]
    process = subprocess.run(
        [find_tool("verilator").path, *options, f"-I{shell}/interfaces", f"-I{files}", *sources],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not re.findall(
        r"%Warning-(UNDRIVEN|WIDTH\w*|IMPLICIT).*cl_(snn.sv|ports)", process.stderr
    )
    text = re.sub(r"//.*", "", (shell / "interfaces" / "cl_ports.vh").read_text())
    declarations = re.findall(
        r"(input|output|inout)\s+(?:logic|wire)?\s*(?:\[\s*(\d+) ?: ?0\])?\s*(\w+)", text
    )
    assert {
        name: (direction, int(top or 0) + 1) for direction, top, name in declarations
    } == f2.CL_PORTS


def test_f2_design_directory_needs_no_other_file(build_design):
    build_directory = build_design("f2")
    files = list((build_directory / "cl_snn" / "design").iterdir())
    assert {file.suffix for file in files} == {".v", ".sv", ".vh"}
    assert {Path(source).name for source in read_manifest(build_directory).sources} < {
        f.name for f in files
    }
    assert not any("$readmem" in file.read_text() for file in files)


def test_xdma_flow_runs_from_an_directory_with_special_characters(copy_design, vivado):
    build_directory = copy_design("alveo", SPECIAL_NAME)
    result = CliRunner().invoke(main, ["bitstream", str(build_directory), "--json"])
    assert json.loads(result.stdout) == {
        "path": str(build_directory / "xdma" / "out" / "hwgen_top.bit"),
        "fmax_mhz": 266.67,
        "clock_mhz": 250,
        **{"luts": 61234, "ffs": 70001, "bram18": 161, "dsps": 3, "urams": 0},
    }
    assert (build_directory / "xdma" / "out" / "hwgen_top.bit").is_file()
    commands = vivado()
    manifest = read_manifest(build_directory)
    read_files = {command[-1] for command in commands if command[0].startswith("read_")}
    assert read_files >= {f"../{n}" for n in (*manifest.sources, *(b.file for b in manifest.banks))}
    assert read_files >= {path.name for path in build_directory.glob("xdma/*.v")}
    [settings] = [command[2].split() for command in commands if command[-1:] == ["hwgen_xdma"]
                  and command[:2] == ["set_property", "-dict"]]  # fmt: skip
    settings = dict(zip(settings[::2], settings[1::2], strict=True))
    assert settings["CONFIG.xdma_axi_intf_mm"] == "AXI_Stream"
    assert settings["CONFIG.axi_data_width"] == "512_bit"
    assert ["set_property", "PACKAGE_PIN", "AM11", "pcie_refclk_p"] in commands
    assert ["set_property", "BITSTREAM.CONFIG.UNUSEDPIN", "PULLUP", "design"] in commands
    assert ["set_operating_conditions", "-design_power_budget", "160"] in commands
    assert commands[-1][0] == "write_cfgmem" and "up 0x01002000 out/hwgen_top.bit" in commands[-1]
    steps = ["synth_design", "place_design", "route_design", "get_timing_paths", "write_bitstream"]
    assert list(dict.fromkeys(command[0] for command in commands if command[0] in steps)) == steps


def test_nitefury_flow_moves_the_lanes_and_bounds_the_crossing(copy_design, vivado):
    hwgen.bitstream(copy_design("nitefury"))
    loc_commands = [command for command in vivado() if command[1:2] == ["LOC"]]
    assert [command[0] for command in loc_commands] == ["reset_property"] * 4 + ["set_property"] * 4
    for lane, site in enumerate((6, 4, 5, 7)):
        assert loc_commands[4 + lane][2] == f"GTPE2_CHANNEL_X0Y{site}"
        assert f"pipe_lane[{lane}]" in loc_commands[4 + lane][3]
    assert [command[-1] for command in vivado() if command[0] == "set_max_delay"] == ["8.000"] * 2


@pytest.mark.parametrize(
    ("variable", "slack"), [("SETUP", "-0.01"), ("HOLD", "-0.2"), ("SETUP", "")]
)
def test_xdma_flow_fails_on_negative_slack(copy_design, vivado, monkeypatch, variable, slack):
    monkeypatch.setenv(f"{variable}_SLACK", slack)
    with pytest.raises(HwgenError, match=f"worst {variable.lower()} slack is {slack} ns"):
        hwgen.bitstream(copy_design("alveo"))
    assert "write_bitstream" not in [command[0] for command in vivado()]


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_text("")])
def test_xdma_script_itself_fails_on_a_bad_memory_file(copy_design, vivado, corrupt, tmp_path):
    build_directory = copy_design("alveo", SPECIAL_NAME)
    bank = read_manifest(build_directory).banks[-1]
    corrupt(build_directory / bank.file)
    command = ["vivado", "-mode", "batch", "-source", build_directory / "xdma" / "build.tcl"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1 and f"the memory file ../{bank.file}" in process.stdout
    assert vivado() == []


def test_f2_flow_writes_the_archive(copy_design, vivado, hdk):
    result = hwgen.bitstream(copy_design("slow-f2"))
    assert result.path.name.endswith(".Developer_CL.tar") and result.path.is_file()
    read_files = {Path(command[-1]).name for command in vivado() if command[0] == "read_verilog"}
    assert read_files >= {path.name for path in result.path.parents[2].glob("design/*.*v")}
    assert ["get_pins", "WRAPPER/CL/clock/mmcm/CLKOUT0"] in vivado()


@pytest.mark.parametrize("name", ["alveo", "f2"])
def test_pblocks_name_cells_of_the_design(build_design, name, tmp_path):
    build_directory = build_design(name)
    manifest, board = read_manifest(build_directory), read_board(build_directory)
    project = build_directory / board.get_project_directory(manifest.prefix)
    constraints = "".join(path.read_text() for path in project.rglob("*.xdc"))
    pblocks = dict(re.findall(r"add_cells_to_pblock (\w+) \[get_cells (\S+)\]", constraints)[::-1])
    assert list(pblocks) == [f"{manifest.prefix}_slr{board.shell_slr}"]
    sources = [*list_verilog_sources(build_directory, manifest), *project.rglob("*_shell.v")]
    script = (
        f"read_verilog -defer {' '.join(map(str, sources))}; hierarchy -top {manifest.prefix}_shell"
    )
    for cell in re.findall(r"\[get_cells (?:WRAPPER/CL/)?shell/(\S+)\]", constraints):
        *parents, instance = cell.split("/")
        script += f"; cd; cd {manifest.prefix}_shell" + "".join(f"; cd {name}" for name in parents)
        script += f"; select -assert-count 1 c:{instance}"
    assert script.count("assert-count") > len(manifest.engines)
    run_tool("yosys", ["-p", script], cwd=build_directory / "mem")


def test_the_crossing_constraints_name_the_synchronisers(build_design):
    text = (build_design("nitefury") / "xdma" / "hwgen_shell.v").read_text()
    assert re.search(r"\w+ \w+_cdc \(", text) and re.search(r"\breg\b.* stage1\b", text)


def test_f2_flow_selects_the_xdma_shell(copy_design, vivado, hdk):
    project = hwgen.bitstream(copy_design("f2-xdma")).path.parents[2]
    assert any(command[-1].endswith("/xdma_shell_cl_pnr_user.xdc") for command in vivado())
    assert "32'hF001_1D0F" in (project / "design" / "cl_id_defines.vh").read_text()


def test_zynq_flow_writes_an_overlay(copy_design, vivado):
    result = hwgen.bitstream(copy_design("kv260", SPECIAL_NAME))
    assert result.path.is_file() and result.path.with_suffix(".hwh").is_file()
    settings = " ".join(command[2] for command in vivado() if command[1:2] == ["-dict"])
    assert "CONFIG.c_sg_length_width 26" in settings and "FREQMHZ 250" in settings
    ast.parse((result.path.parents[1] / "agent.py").read_text(), feature_version=(3, 10))


def test_f2_flow_packages_nothing_that_misses_timing(copy_design, vivado, hdk, monkeypatch):
    monkeypatch.setenv("SETUP_SLACK", "-0.1")
    build_directory = copy_design("f2")
    with pytest.raises(HwgenError, match="timing is not met"):
        hwgen.bitstream(build_directory)
    assert not list(build_directory.rglob("*.tar"))


def test_f2_flow_rejects_a_path_with_special_characters(copy_design, vivado, monkeypatch):
    monkeypatch.setenv("HDK_SHELL_DIR", "hdk")
    with pytest.raises(HwgenError, match="do not quote paths; copy cl_snn"):
        hwgen.bitstream(copy_design("f2", SPECIAL_NAME))


@pytest.mark.parametrize("name", ["alveo", "f2"])
def test_vivado_reads_a_vhdl_core(copy_design, vivado, name, tmp_path, monkeypatch):
    (tmp_path / "build" / "scripts").mkdir(parents=True)
    for script, text in HDK_STUBS.items():
        (tmp_path / "build" / "scripts" / script).write_text(text)
    monkeypatch.setenv("HDK_SHELL_DIR", str(tmp_path))
    build_directory = copy_design(name, hdl="vhdl")
    hwgen.bitstream(build_directory)
    read_files = [Path(c[-1]).name for c in vivado() if c[:2] == ["read_vhdl", "-vhdl2008"]]
    assert read_files == [Path(source).name for source in read_manifest(build_directory).sources]


def test_without_vivado_the_message_is_a_command_that_works(copy_design, vivado, monkeypatch):
    build_directory = copy_design("alveo", SPECIAL_NAME)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        with pytest.raises(HwgenError, match=r"hdk_setup\.sh && sh .*cl_snn/build\.sh"):
            hwgen.bitstream(copy_design("f2"))
        with pytest.raises(HwgenError, match="Vivado is not on PATH") as error:
            hwgen.bitstream(build_directory)
    subprocess.run(str(error.value).split("run: ")[1], shell=True, check=True)
    assert (build_directory / "xdma" / "out" / "hwgen_top.bit").is_file()


def test_a_bare_core_has_no_bitstream(model, tmp_path):
    with pytest.raises(HwgenError, match="build again for a board"):
        hwgen.bitstream(hwgen.build(model, tmp_path / "core", target_cycles=500).path)


def test_ecp5_flow_writes_a_bitstream(model, tmp_path):
    # The smallest part is the quickest to route.
    (tmp_path / "board.toml").write_text('extends = "ulx3s"\ndevice = "25k"')
    options = {"board": tmp_path / "board.toml", "target_cycles": 900}
    result = hwgen.bitstream(hwgen.build(model, tmp_path / SPECIAL_NAME, **options).path, seed=2)
    assert b"Part: LFE5U-25F-6CABGA381" in result.path.read_bytes()[:64]
    assert result.fmax_mhz >= result.clock_mhz == 100
    assert result.luts > 500 and result.bram18 >= 1
    log = (tmp_path / SPECIAL_NAME / "ecp5" / "build.log").read_text()
    assert (
        'LOCATE COMP "pin_wifi_gpio0" SITE "L2"'
        in (result.path.parents[1] / "pins.lpf").read_text()
    )
    assert "Derived frequency constraint of 100.0 MHz" in log


def test_ecp5_flow_packs_nothing_that_misses_timing(copy_design, tmp_path, monkeypatch):
    message = "ERROR: Max frequency for clock 'clk': 93.20 MHz (FAIL at 100.00 MHz)"
    (tmp_path / "nextpnr").write_text(f'#!/bin/sh\necho "{message}"\necho 1 error\nexit 1\n')
    (tmp_path / "nextpnr").chmod(0o755)
    monkeypatch.setenv("NEXTPNR_ECP5", str(tmp_path / "nextpnr"))
    monkeypatch.setenv("YOSYS", "true")
    build_directory = copy_design("serial")
    with pytest.raises(HwgenError, match=r"93\.20 MHz.*another seed.*build\.log"):
        hwgen.bitstream(build_directory)
    assert not list(build_directory.rglob("*.bit"))

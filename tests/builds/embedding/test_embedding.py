"""The C driver on a Verilated core, the FuseSoC core file, and the IP packaging script."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hwgen
from hwgen.builds.embedding.c_driver import _escape_c_string
from hwgen.data import load_test_split
from hwgen.network import reference
from hwgen.network.evaluation import predict
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.tools import get_tool_environment, run_tool
from hwgen_sim.compiler import compile_library
from hwgen_sim.design import list_verilog_sources
from support.networks import RandomNetworkBuilder, draw_inputs, wrap_as_model
from support.small_designs import AWKWARD_NAME, create_saturating_mlp, edit_file, flip_weight

TEST_DIRECTORY = Path(__file__).parent
C_OPTIONS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror", "-Iinclude"]


def run_application(directory, inputs, *defines, optimise=False):
    """Link application.c with the driver and the core, and return the lines that it prints."""
    manifest = read_manifest(directory)
    sources, bus = list_verilog_sources(directory, manifest), TEST_DIRECTORY / "verilated_bus.cpp"
    core = compile_library(sources, manifest.top, bus, optimise=optimise)._name
    c_files = [TEST_DIRECTORY / "application.c", *directory.glob("driver/*.c")]
    options = [*C_OPTIONS, "-fsanitize=undefined", *(f"-D{name}" for name in defines)]
    run_tool("gcc", [*options, *c_files, core, "-o", "application"], cwd=directory)
    data = inputs.astype(manifest.wire.input.dtype).tobytes()
    command = [directory / "application"]
    process = subprocess.run(command, cwd=directory / "mem", input=data, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    return process.stdout.decode().splitlines()


def parse_outputs(lines):
    return np.array([line.split() for line in lines], np.int64)


def create_image_network():
    """Signed 4-bit inputs and 3 channels, so that both records have padding and a pixel order."""
    builder = RandomNetworkBuilder(3, (3, 2, 3), low=-5, high=6, steps=2)
    builder.add_synapse(3, (1, 2), bits=4, faults="stuck-at")
    return builder.build_network()


def test_c_program_classifies_raw_images_as_eval_does(tmp_path):
    path = tmp_path / "model.safetensors"
    hwgen.train(path, model="mlp:784-8-10", faults="saf:0.3", epochs=1)
    directory = hwgen.build(path, tmp_path / "b", pipeline="on-chip").path
    images, labels = load_test_split("sample")
    classes = parse_outputs(run_application(directory, images, "CLASSIFY", optimise=True))[:, 0]
    assert len(classes) == 1000
    assert np.array_equal(classes, predict(hwgen.Model.load(path), images))
    assert np.mean(classes == labels) == hwgen.evaluate(path).accuracy


def test_c_driver_tests_loads_and_monitors_a_ram_core(tmp_path):
    network = create_image_network()
    directory = hwgen.build(wrap_as_model(network), tmp_path / AWKWARD_NAME, fault_masks="ram").path
    inputs = draw_inputs(network, 6, density=0.8)
    outputs = parse_outputs(run_application(directory, inputs, "LOADED"))
    assert np.array_equal(outputs, reference.run(network, inputs).reshape(6, -1))
    symbols = run_tool("nm", ["--undefined-only", "application"], cwd=directory)
    assert "alloc" not in symbols

    stuck_at_one = "rows[write_address] <= write_data | (write_address == 1 ? 1 : 0);"
    edit_file(directory / "rtl/hwgen_ram.v", r"rows\[write_address\] <= write_data;", stuck_at_one)
    faults = {line.split(maxsplit=2)[2] for line in run_application(directory, inputs, "LOADED")}
    assert faults == {"1 1 1"}  # row, stuck value, cells


def test_c_driver_steps_through_sequences(tmp_path):
    builder = RandomNetworkBuilder(0, (9,), steps=5)
    builder.add_synapse(4, bits=6)
    builder.add_neuron(bits=8, emits="membrane")
    network = builder.build_network()
    model, inputs = wrap_as_model(network), draw_inputs(network, 3, density=0.5)
    directory = hwgen.build(model, tmp_path / "b", streaming=True, pipeline="on-chip").path
    expected = reference.run(network, inputs).reshape(15, -1)
    outputs = parse_outputs(run_application(directory, inputs, "STREAMING"))
    classes = parse_outputs(run_application(directory, inputs, "STREAMING", "CLASSIFY"))
    assert np.array_equal(outputs, expected)
    assert np.array_equal(classes[:, 0], expected.argmax(axis=1))


def test_a_label_stays_text_in_c():
    assert _escape_c_string('a "é"\\??/\n1') == r"a \042\303\251\042\134\077\077\057\0121"


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
def test_fusesoc_lints_and_simulates_the_core(tmp_path):
    directory = hwgen.build(wrap_as_model(create_saturating_mlp()), tmp_path / "b").path

    def run_fusesoc(target, *parameters):
        command = [sys.executable, "-m", "fusesoc.main", "--cores-root", "b", "run", "--clean"]
        return subprocess.run(
            [*command, f"--target={target}", "hwgen_core", *parameters],
            cwd=tmp_path,
            env=get_tool_environment() | {"XDG_CACHE_HOME": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )

    lint, simulation = run_fusesoc("lint"), run_fusesoc("sim", "--stalls=300")
    assert lint.returncode == 0, lint.stderr
    assert simulation.returncode == 0 and "PASS" in simulation.stdout
    for source in range(7):
        flip_weight(directory, "dense2", (1, source))
    assert run_fusesoc("sim").returncode != 0


@pytest.mark.skipif(not shutil.which("tclsh"), reason="needs tclsh")
@pytest.mark.parametrize("hdl", ["verilog", "vhdl"])
def test_ip_script_packages_every_source(hdl, tmp_path):
    """Tcl's `unknown` stands in for Vivado, and prints each command."""
    model = wrap_as_model(create_saturating_mlp())
    directory = hwgen.build(model, tmp_path / AWKWARD_NAME, hdl=hdl).path
    (tmp_path / "vivado.tcl").write_text(
        "proc unknown args {puts $args; return object}\n"
        "set script [lindex $argv 0]; set argv [lrange $argv 1 end]; source $script\n"
    )
    arguments = ["vivado.tcl", directory / "ip/package_ip.tcl", "xc7z020clg400-1"]
    commands = [line.split() for line in run_tool("tclsh", arguments, cwd=tmp_path).splitlines()]
    manifest = read_manifest(directory)
    expected = {
        *list_verilog_sources(directory, manifest),
        *(directory / b.file for b in manifest.banks),
    }
    read = {(directory / "ip" / c[1]).resolve() for c in commands if c[0].startswith("read_")}
    assert read == expected
    assert commands[0][:4] == ["create_project", "-force", "-part", "xc7z020clg400-1"]
    assert {c[2] for c in commands if "-busif" in c} == {"s_axis", "m_axis", "s_axil"}
    assert commands[-2] == ["ipx::save_core", "object"]

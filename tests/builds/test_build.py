import json
import shutil
import subprocess
from dataclasses import replace

import pytest
from click.testing import CliRunner

import hwgen
from hwgen.cli.main import main
from hwgen.network.nodes import INPUT
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.registers import Register
from support.networks import create_spiking_mlp, wrap_as_model

MODEL = wrap_as_model(create_spiking_mlp(20, 6, 3))


def read_files(directory):
    paths = (file for file in directory.rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in paths}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("built")
    MODEL.save(directory / "model.safetensors")
    hwgen.build(MODEL, directory / "design")
    return directory


def test_the_command_gives_the_same_bytes_in_another_directory(built, tmp_path):
    out = tmp_path / "a b" / "$x[1]"
    arguments = ["build", str(built / "model.safetensors"), "-o", str(out), "--json"]
    result = json.loads(CliRunner().invoke(main, arguments).stdout)
    manifest = read_manifest(out)
    assert (result["luts"], result["cycles_per_sample"]) == (
        manifest.resources.luts,
        manifest.cycles_per_sample,
    )
    assert read_files(out) == read_files(built / "design")
    assert set(manifest.files) == set(read_files(out))


def test_a_rebuild_replaces_its_own_files_and_keeps_the_users(built, tmp_path):
    directory = shutil.copytree(built / "design", tmp_path / "design")
    (directory / "rtl" / "mine.v").write_text("// mine")
    hwgen.build(MODEL, directory, prefix="snn", fault_masks="baked")
    assert set(read_files(directory)) == {*read_manifest(directory).files, "rtl/mine.v"}
    assert not list(directory.glob("rtl/hwgen_*")) + list(directory.glob("mem/*masks*"))


def test_rebuild_keeps_an_edited_file_unless_forced(built, tmp_path):
    directory = shutil.copytree(built / "design", tmp_path / "design")
    (directory / "rtl" / "hwgen_core.v").write_text("// edited")
    before = read_files(directory)
    with pytest.raises(hwgen.HwgenError, match=r"edited: rtl/hwgen_core\.v"):
        hwgen.build(MODEL, directory, fault_masks="baked")
    assert read_files(directory) == before
    hwgen.build(MODEL, directory, force=True)
    assert read_files(directory) == read_files(built / "design")


def test_a_file_that_is_not_hwgens_is_never_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(hwgen.HwgenError, match="not listed as hwgen's"):
        hwgen.build(MODEL, tmp_path)
    assert read_files(tmp_path) == {"report.html": b"mine"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--target-cycles", "1"], "no design reaches target_cycles=1"),
        (["--target-cycles", "nan"], "target_cycles=nan"),
        (["--density", "1.5"], "density=1.5"),
        (["--prefix", "a; rm"], "prefix='a; rm'"),
        (["--board", "zedboard"], "board='zedboard'"),
        (["--hdl", "chisel"], "'chisel' is not one of"),
    ],
)
def test_an_impossible_option_gets_one_line_and_changes_nothing(built, options, cause):
    before = read_files(built)
    arguments = ["build", str(built / "model.safetensors"), "-o", str(built / "design")]
    result = CliRunner().invoke(main, arguments + options)
    assert result.exit_code != 0
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
    assert read_files(built) == before


def test_layer_names_stay_text(tmp_path):
    names = ['module "x" */ $finish;', "endmodule\n`define", "wire", "层", "a__b_", "[0]"]
    renamed = {INPUT: INPUT} | dict(zip(MODEL.network.by_name, names, strict=False))
    nodes = [
        replace(n, name=renamed[n.name], source=renamed[n.source]) for n in MODEL.network.nodes
    ]
    network = replace(MODEL.network, nodes=tuple(nodes), output=nodes[-1].name)
    hwgen.build(wrap_as_model(network), tmp_path / "design")
    assert hwgen.verify(tmp_path / "design", density=0.3, samples=4).mismatches == 0
    assert not any(b"$finish;" in text for text in read_files(tmp_path / "design" / "rtl").values())


def test_the_c_header_compiles_and_matches_the_register_map(built):
    checks = [f"static_assert(HWGEN_REG_{r.name} == {r.value});" for r in Register]
    structure = read_manifest(built / "design").structure_hash
    checks.append(f"static_assert(HWGEN_STRUCTURE_HASH == 0x{structure}ull);")
    header = built / "design" / "include" / "hwgen_registers.h"
    command = ["g++", "-fsyntax-only", "-std=c++17", "-include", header, "-x", "c++", "-"]
    assert subprocess.run(command, input="\n".join(checks), text=True, check=False).returncode == 0

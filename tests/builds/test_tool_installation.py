import json

import pytest
from click.testing import CliRunner

from hwgen.builds import tool_installation
from hwgen.cli.main import main
from hwgen.errors import HwgenError
from hwgen_common.tools import find_tool, get_links_directory, run_tool

BANNERS = {
    "verilator": "Verilator 5.052 2026-09-05",
    "yosys": "Yosys 0.69 (git sha1 1234)",
    "g++": "g++ (Debian 12.2.0-14) 12.2.0",
    "make": "GNU Make 4.3",
}


def create_program(directory, name, script):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)


@pytest.fixture
def path_directory(tmp_path, monkeypatch):
    """The only directory on PATH. It has stubs of the required programs."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, banner in BANNERS.items():
        create_program(tmp_path / "bin", name, f"echo '{banner}'")
    return tmp_path / "bin"


def test_an_old_verilator_is_superseded_by_the_installed_one(path_directory):
    create_program(
        path_directory, "verilator", "echo 'Verilator 5.006 2023-01-22 rev (Debian 5.006-3)'"
    )
    with pytest.raises(HwgenError, match=r"version 5\.006, which is too old; run `hwgen tools`"):
        find_tool("verilator")
    create_program(get_links_directory(), "verilator", "echo 'Verilator 5.052'")
    assert find_tool("verilator").version == "5.052"


def test_optional_programs_are_named_with_their_install_command(path_directory):
    create_program(path_directory, "apt-get", "exit 1")
    report = json.loads(CliRunner().invoke(main, ["tools", "--check", "--json"]).stdout)
    assert [tool["name"] for tool in report["found"]] == list(BANNERS)
    assert report["missing"]["tclsh"] == "run `sudo apt-get install -y tcl`"


def test_a_compiler_that_cannot_be_installed_is_an_error(path_directory):
    (path_directory / "g++").unlink()
    create_program(path_directory, "dnf", "exit 1")
    with pytest.raises(HwgenError, match=r"sudo dnf install -y gcc-c\+\+"):
        tool_installation.install_tools()


@pytest.fixture
def call_log(path_directory):
    """Only GHDL and Icarus are missing. The stubs of apt-get and sudo append their arguments."""
    create_program(path_directory, "tclsh", "")
    for name in ("apt-get", "sudo"):
        create_program(path_directory, name, f'echo "{name} $@" >> "{path_directory}/calls"')
    (path_directory / "calls").touch()
    return path_directory / "calls"


COMMANDS = ["apt-get update", "apt-get install -y iverilog", "apt-get install -y ghdl"]


def test_root_installs_only_missing_packages_and_sees_each_command(call_log, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    result = CliRunner().invoke(main, ["tools", "--json"])
    assert call_log.read_text().splitlines() == json.loads(result.stdout)["commands"] == COMMANDS
    assert result.stderr.splitlines() == [f"$ {command}" for command in COMMANDS]


@pytest.mark.parametrize(
    ("has_terminal", "options", "answer", "uses_sudo"),
    [
        (False, [], "y", False),
        (False, ["--yes"], "", True),
        (True, [], "", False),
        (True, [], "y", True),
    ],
)
def test_sudo_needs_consent(call_log, monkeypatch, has_terminal, options, answer, uses_sudo):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr("hwgen.cli.tools._has_terminal", lambda: has_terminal)
    result = CliRunner().invoke(main, ["tools", *options], input=f"{answer}\n")
    assert result.exit_code == 0
    assert call_log.read_text().splitlines() == [f"sudo {c}" for c in COMMANDS if uses_sudo]
    assert ("sudo apt-get update" in result.stderr) == (has_terminal or uses_sudo)


def test_the_python_function_does_not_use_sudo_by_default(call_log, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert list(tool_installation.install_tools().missing) == ["iverilog", "ghdl"]
    assert call_log.read_text() == ""


def test_a_failure_reports_the_first_error(path_directory):
    create_program(
        path_directory,
        "make",
        "echo 'a warning'; echo 'x.v:3: Error: first'; echo 'error 2'; exit 2",
    )
    with pytest.raises(HwgenError, match=r"^make failed: x\.v:3: Error: first$"):
        run_tool("make", [])

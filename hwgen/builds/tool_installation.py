"""Installation of the external programs that hwgen runs."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import filelock

from hwgen.errors import HwgenError
from hwgen_common.tools import (
    Tool,
    find_first_error,
    find_tool,
    get_cache_directory,
    get_links_directory,
)

CONDA_SPECS = {"verilator": "verilator ==5.052", "yosys": "yosys ==0.69"}
# Only `verify --sim icarus`, VHDL simulation and the tests of the Tcl scripts need these.
OPTIONAL_PROGRAMS = ("iverilog", "ghdl", "tclsh")
_COMMON_PACKAGES = {"make": "make", "iverilog": "iverilog", "ghdl": "ghdl", "tclsh": "tcl"}
# For each package manager, the package that provides each program.
SYSTEM_PACKAGES = {
    "apt-get": _COMMON_PACKAGES | {"g++": "g++"},
    "dnf": _COMMON_PACKAGES | {"g++": "gcc-c++"},
}
PROGRAMS = (*CONDA_SPECS, "g++", "make", *OPTIONAL_PROGRAMS)

MessageCallback = Callable[[str], object]
SudoConfirmation = Callable[[list[str]], bool]


@dataclass(frozen=True)
class ToolsReport:
    found: list[Tool]
    missing: dict[str, str]  # each absent optional program, and how to install it
    commands: list[str]  # the system commands that were run


def install_tools(
    *,
    check: bool = False,
    confirm_sudo: SudoConfirmation | None = None,
    on_message: MessageCallback = lambda message: None,
) -> ToolsReport:
    """Install each program that is missing or too old. With `check`, only report.

    Unless the user is root, system packages are installed only if `confirm_sudo` returns true for
    the list of `sudo` commands. `on_message` gets each command before it runs, and each failure.
    """
    commands: list[str] = []
    if not check:
        absent = [name for name in PROGRAMS if not _find_usable_tool(name)]
        if conda_names := [name for name in absent if name in CONDA_SPECS]:
            _install_from_conda(conda_names, on_message)
        system_names = [name for name in absent if name not in CONDA_SPECS]
        commands = _install_system_packages(system_names, confirm_sudo, on_message)
    tools = {name: _find_usable_tool(name) for name in PROGRAMS}
    missing = {name: _get_install_hint(name) for name, tool in tools.items() if tool is None}
    if required := [f"{n} ({hint})" for n, hint in missing.items() if n not in OPTIONAL_PROGRAMS]:
        raise HwgenError(f"missing or too old: {', '.join(required)}")
    return ToolsReport([tool for tool in tools.values() if tool], missing, commands)


def _find_usable_tool(name: str) -> Tool | None:
    try:
        return find_tool(name)
    except HwgenError:
        return None


def _install_from_conda(names: list[str], on_message: MessageCallback) -> None:
    import rattler

    prefix = get_cache_directory() / "conda"

    async def install() -> None:
        # The prefix ends up with exactly these packages, so they include those already in it.
        specs = [s for n, s in CONDA_SPECS.items() if n in names or (prefix / "bin" / n).exists()]
        platform = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=platform)
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

    on_message(f"Downloading {' and '.join(names)} from conda-forge into {prefix}")
    get_links_directory().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(get_cache_directory() / "conda.lock"):
        try:
            asyncio.run(install())
        except Exception as error:  # rattler's exceptions share no base class
            raise HwgenError(
                f"could not download {' and '.join(names)} from conda-forge ({error}); "
                "check the network, or put your own build on PATH"
            ) from error
        for name in names:
            (get_links_directory() / name).unlink(missing_ok=True)
            (get_links_directory() / name).symlink_to(prefix / "bin" / name)


def _get_install_command(name: str) -> list[str] | None:
    manager = next(filter(shutil.which, SYSTEM_PACKAGES), None)
    return [manager, "install", "-y", SYSTEM_PACKAGES[manager][name]] if manager else None


def _install_system_packages(
    names: list[str], confirm_sudo: SudoConfirmation | None, on_message: MessageCallback
) -> list[str]:
    """Return the commands that were run."""
    # One package per command, so that a distribution without GHDL still installs g++.
    commands = [command for name in names if (command := _get_install_command(name))]
    if commands and commands[0][0] == "apt-get":
        commands.insert(0, ["apt-get", "update"])
    if commands and os.geteuid() != 0:
        commands = [["sudo", *command] for command in commands]
        if not (
            shutil.which("sudo") and confirm_sudo and confirm_sudo([*map(shlex.join, commands)])
        ):
            return []
    for command in commands:
        on_message(f"$ {shlex.join(command)}")
        # sudo reads a password from the terminal itself, and fails if there is none.
        process = subprocess.run(
            command,
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            on_message(f"  failed: {find_first_error(process.stderr or process.stdout)}")
    return [*map(shlex.join, commands)]


def _get_install_hint(name: str) -> str:
    if name in CONDA_SPECS:
        return "run `hwgen tools`"
    command = _get_install_command(name)
    return (
        f"run `sudo {shlex.join(command)}`" if command else "install it with your package manager"
    )

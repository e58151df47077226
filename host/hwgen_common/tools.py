"""Finding and running the external programs that `hwgen tools` installs."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from hwgen_common.errors import HwgenError

# Older releases lack options that hwgen passes, or do not compile against cocotb.
MINIMUM_VERSIONS = {"verilator": (5, 36), "yosys": (0, 50), "ghdl": (2, 0), "g++": (9, 0)}


@dataclass(frozen=True)
class Tool:
    name: str
    path: Path
    version: str


def get_cache_directory() -> Path:
    """Return the directory of installed programs and compiled simulators."""
    return platformdirs.user_cache_path("hwgen")


def get_links_directory() -> Path:
    """Links to the installed programs. Conda's own `bin` would put its Python on PATH too."""
    return get_cache_directory() / "bin"


def get_tool_environment() -> dict[str, str]:
    """Return the environment, with the programs that `hwgen tools` installed on PATH."""
    path = os.pathsep.join([str(get_links_directory()), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path}


def find_tool(name: str) -> Tool:
    """Return the program `name`, and raise `HwgenError` if it is missing or too old."""
    path = shutil.which(name, path=get_tool_environment()["PATH"])
    if path is None:
        raise HwgenError(f"{name} is not installed; run `hwgen tools`")
    if name not in MINIMUM_VERSIONS:
        return Tool(name, Path(path), "")
    version = _read_version(path)
    if tuple(map(int, version.split("."))) < MINIMUM_VERSIONS[name]:
        raise HwgenError(f"{path} is version {version}, which is too old; run `hwgen tools`")
    return Tool(name, Path(path), version)


def run_tool(name: str, arguments: Sequence[str | Path], *, cwd: Path | None = None) -> str:
    """Run a program and return its standard output. A failure raises with its first error."""
    process = subprocess.run(
        [find_tool(name).path, *arguments],
        cwd=cwd,
        env=get_tool_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        raise HwgenError(f"{name} failed: {find_first_error(process.stderr + process.stdout)}")
    return process.stdout


def find_first_error(log: str) -> str:
    """Return the first line of a program's output that reports an error, or else its last line."""
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["no message"]
    return next((line for line in lines if re.search(r"(?i)\berror\b", line)), lines[-1])


@functools.cache
def _read_version(path: str) -> str:
    banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"\b\d+\.\d+", banner)
    return match[0] if match else "0"

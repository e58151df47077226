"""Checks of generated RTL by external tools."""

import subprocess

from hwgen_common.tools import find_tool


def write_sources(directory, texts, suffix=".v"):
    paths = [directory / f"{name}{suffix}" for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text)
    return paths


def lint_verilog(paths, top):
    """Return the messages of `verilator -Wall`, other than those for unused bits."""
    options = ["--lint-only", "-Wall", "-Wno-UNUSEDSIGNAL", "--top-module", top]
    command = [find_tool("verilator").path, *options, *(path.name for path in paths)]
    process = subprocess.run(command, cwd=paths[0].parent, capture_output=True, text=True)
    messages = [line for line in process.stderr.splitlines() if line.startswith("%")]
    assert bool(messages) == bool(process.returncode)
    return messages

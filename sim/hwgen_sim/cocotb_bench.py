"""Writing the cocotb testbench of a design, and running it with every layer tapped."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.registers import (
    MAGIC,
    PROTOCOL_VERSION,
    Control,
    MemoryCommand,
    Register,
    Status,
)
from hwgen_common.tools import find_first_error, find_tool, get_tool_environment
from hwgen_host.core_access import requires_load
from hwgen_sim.bench_files import (
    RECORDING_MARKER,
    RESET_CYCLES,
    BenchObservation,
    BenchVectors,
    read_observation,
    write_vectors,
)
from hwgen_sim.design import get_loadable_banks, get_timeout_cycles, list_memory_files

FORMAT_VERSION = 2
_PACKAGE_DIRECTORY = Path(__file__).parent

ProgressCallback = Callable[[int, int], object]


def select_cocotb_simulator(manifest: Manifest) -> str:
    return "ghdl" if manifest.hdl == "vhdl" else "verilator"


def write_cocotb_bench(
    directory: Path, manifest: Manifest, vectors: BenchVectors, **overrides: object
) -> None:
    """Create `directory` with the testbench. `overrides` replace entries of bench.json."""
    directory.mkdir()
    for name in ("core_tests.py", "run.py"):
        shutil.copyfile(_PACKAGE_DIRECTORY / "bench" / name, directory / name)
    write_vectors(directory, vectors)
    identity = {"MAGIC": MAGIC, "VERSION": PROTOCOL_VERSION}
    hashes = {"STRUCTURE": manifest.structure_hash, "CONTENTS": manifest.contents_hash}
    for name, digits in hashes.items():
        identity[f"{name}_HIGH"], identity[f"{name}_LOW"] = divmod(int(digits, 16), 2**32)
    external = manifest.memory.external
    description = {
        "format_version": FORMAT_VERSION,
        "simulator": select_cocotb_simulator(manifest),
        "top": manifest.top,
        "design": "..",
        "sources": manifest.sources,
        "verilator_options": [],
        "memories": list_memory_files(manifest),
        "requires_load": requires_load(manifest),
        "loadable_banks": {n: Path(b.file).name for n, b in get_loadable_banks(manifest).items()},
        "external_image": Path(external.file).name if external else None,
        "samples": vectors.names,
        "seed": 0,
        "recording_marker": RECORDING_MARKER,
        "reset_cycles": RESET_CYCLES,
        "cycles_per_sample": max(1, round(manifest.cycles_per_sample)),
        "timeout_cycles": get_timeout_cycles(manifest),
        "registers": {register.name: register.value for register in Register},
        "commands": {c.name: c.value for enum in (Control, Status, MemoryCommand) for c in enum},
        "identity": identity,
    }
    (directory / "bench.json").write_text(json.dumps(description | overrides, indent=1) + "\n")


def run_cocotb_bench(
    build_directory: Path,
    manifest: Manifest,
    vectors: BenchVectors,
    *,
    vhdl_probes: Mapping[str, str],
    seed: int,
    waves: Path | None,
    on_test: ProgressCallback,
) -> BenchObservation:
    """`vhdl_probes` has the recording probes that replace a VHDL design's own, by file name.

    `on_test` is called as each test starts, with the numbers of finished tests and of all tests.
    """
    for tool in ("ghdl",) if manifest.hdl == "vhdl" else ("verilator", "g++", "make"):
        find_tool(tool)
    with tempfile.TemporaryDirectory(prefix="hwgen-") as temporary_directory:
        work_directory = Path(temporary_directory)
        bench_directory = work_directory / "tb"
        sources = [
            str(bench_directory / Path(name).name) if Path(name).name in vhdl_probes else name
            for name in manifest.sources
        ]
        write_cocotb_bench(
            bench_directory,
            manifest,
            vectors,
            design=str(build_directory.resolve()),
            sources=sources,
            verilator_options=["-DHWGEN_SIM", "bench_taps.cpp"],
            seed=seed,
        )
        for name, text in vhdl_probes.items():
            (bench_directory / name).write_text(text)
        shutil.copy(_PACKAGE_DIRECTORY / "bench_taps.cpp", work_directory)
        command = [sys.executable, str(bench_directory / "run.py"), "--work", str(work_directory)]
        log = _run_bench_process(command + (["--waves", str(waves)] if waves else []), on_test)
        failure = None if log is None else _describe_failure(work_directory, log)
        return read_observation(work_directory, manifest, len(vectors.names), failure)


def _run_bench_process(command: Sequence[str], on_test: ProgressCallback) -> str | None:
    """Return the log if the testbench failed."""
    environment = get_tool_environment() | {"COCOTB_MAX_FAILURES": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("PYTEST_CURRENT_TEST", None)  # cocotb's runner would exit on a failure
    lines = []
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if started := re.search(r"running.* \((\d+)/(\d+)\)", line):
                on_test(int(started[1]) - 1, int(started[2]))
    return "".join(lines) if process.returncode else None


def _describe_failure(work_directory: Path, log: str) -> str:
    if (work_directory / "results.xml").is_file():
        for test in ElementTree.parse(work_directory / "results.xml").iter("testcase"):
            for failure in (*test.iter("failure"), *test.iter("error")):
                reason = (failure.get("message") or "it timed out").splitlines()[0]
                return f"the cocotb test {test.get('name')} failed: {reason}"
    return f"the cocotb testbench did not run: {find_first_error(log)}"

"""Running the Verilog testbench under Icarus Verilog, with every layer tapped."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hwgen_common.errors import HwgenError
from hwgen_common.formats.manifest import Manifest
from hwgen_common.tools import find_first_error, find_tool, run_tool
from hwgen_sim.bench_files import BenchObservation, BenchVectors, read_observation, write_vectors
from hwgen_sim.design import list_memory_files, list_verilog_sources

# The two differ at time zero: SystemVerilog initialises variables before any process starts.
LANGUAGE_MODES = ("2005", "2012")


def run_icarus_bench(
    build_directory: Path,
    manifest: Manifest,
    vectors: BenchVectors,
    *,
    extra_sources: Mapping[str, str],
    language_mode: str,
    stalls: float,
    seed: int,
    waves: Path | None,
) -> BenchObservation:
    """`extra_sources` has the testbench and the recording probes, which replace files by name."""
    with tempfile.TemporaryDirectory(prefix="hwgen-") as temporary_directory:
        directory = Path(temporary_directory)
        sources = list_verilog_sources(build_directory, manifest)
        for path in (*sources, *(build_directory / name for name in list_memory_files(manifest))):
            shutil.copyfile(path, directory / path.name)
        for name, text in extra_sources.items():
            (directory / name).write_text(text)
        write_vectors(directory, vectors)
        names = dict.fromkeys([*(path.name for path in sources), *extra_sources])
        options = [f"-g{language_mode}", "-s", f"{manifest.prefix}_tb", "-o", "bench.vvp"]
        run_tool("iverilog", [*options, *names], cwd=directory)
        plusargs = [f"+stalls={round(1000 * stalls)}", f"+seed={seed % 2**31}"]
        process = subprocess.run(
            [find_tool("vvp").path, "-n", "bench.vvp", *plusargs, *(["+waves"] if waves else [])],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if waves and (directory / "dump.vcd").is_file():
            shutil.move(directory / "dump.vcd", waves)
        lines = process.stdout.splitlines()
        verdict = next((line for line in lines if line.startswith(("PASS", "FAIL: "))), None)
        if verdict is None:
            raise HwgenError(f"vvp failed: {find_first_error(process.stderr + process.stdout)}")
        reason = f"under iverilog -g{language_mode}, {verdict.removeprefix('FAIL: ')}"
        failure = None if verdict == "PASS" else reason
        return read_observation(directory, manifest, len(vectors.names), failure)

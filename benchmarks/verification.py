"""How long a build directory takes to compile and to verify, beside Verilator's own build.

python benchmarks/verification.py DESIGN [--data DATA] [--samples N] [--no-baseline]
"""

import argparse
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

import hwgen
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.tools import run_tool
from hwgen_sim import verilator
from hwgen_sim.design import list_verilog_sources


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of this process and its children."""
    before = sum(os.times()[:4])
    function()
    return sum(os.times()[:4]) - before


def build_with_verilator(sources: list[Path], top: str, temporary_directory: Path) -> None:
    """The same harness through `verilator --build`, with its default optimisation."""
    harness = Path(verilator.__file__).with_name("harness.cpp")
    options = ["--cc", "--exe", "--build", "--prefix", "Vtop", "--top-module", top, "-DHWGEN_SIM"]
    options += ["-Wno-fatal", "-Wno-lint", "-MAKEFLAGS", "CXX=g++ LINK=g++ AR=ar"]
    options += ["-CFLAGS", "-fPIC -DHWGEN_WAVES=0", "-LDFLAGS", "-shared"]
    run_tool("verilator", [*options, harness, *sources], cwd=temporary_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", type=Path)
    parser.add_argument("--data")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        build_directory = shutil.copytree(options.design, Path(temporary_directory) / "design")
        manifest = read_manifest(build_directory)
        sources = list_verilog_sources(build_directory, manifest)
        # A new comment makes the design new to the cache.
        with sources[-1].open("a") as source:
            source.write(f"// {uuid.uuid4()}\n")
        if not options.no_baseline:
            seconds = measure_cpu_seconds(
                lambda: build_with_verilator(sources, manifest.top, Path(temporary_directory))
            )
            print(f"verilator --build        {seconds:6.1f} CPU s")
        for label, samples in (("compile for a short run", 1), ("compile for a long run", None)):
            seconds = measure_cpu_seconds(
                lambda count=samples: verilator.Simulator(
                    build_directory, samples_expected=count
                ).close()
            )
            print(f"{label:<24} {seconds:6.1f} CPU s")
        runs = []
        seconds = measure_cpu_seconds(
            lambda: runs.append(
                hwgen.verify(
                    build_directory, data=options.data, samples=options.samples, sim="verilator"
                )
            )
        )
    rate = runs[0].samples / seconds
    cycles = rate * runs[0].cycles_per_sample
    print(f"verify, every layer      {rate:6.1f} samples, {cycles:,.0f} cycles per CPU s")


if __name__ == "__main__":
    main()

"""Run core_tests.py on the design that bench.json describes: `python run.py [--waves FILE]`."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

DIRECTORY = Path(__file__).resolve().parent
PUBLIC_PORT_RULE = '`verilator_config\npublic_flat_rw -module "{top}" -var "{port}"\n'


def run_tests(work_directory: Path, waves: Path | None) -> bool:
    """Build and test in the empty `work_directory`, and return whether every test passed."""
    bench = json.loads((DIRECTORY / "bench.json").read_text())
    top, design = bench["top"], DIRECTORY / bench["design"]
    # The simulator reads memory files from its working directory, and make needs plain paths.
    for name in bench["memories"]:
        shutil.copy(design / name, work_directory)
    sources = [Path(shutil.copy(design / name, work_directory)) for name in bench["sources"]]
    if bench["simulator"] == "ghdl":
        build_options, test_options = ["--std=08"], ["--std=08"]
        run_options = ["--ieee-asserts=disable-at-0", "--max-stack-alloc=0"]
        run_options += ["--vcd=dump.vcd"] if waves else []
    else:
        # cocotb would make every signal visible, which multiplies the time to compile and to run.
        ports = (PUBLIC_PORT_RULE.format(top=top, port=port) for port in ("clk", "rst", "?_axi*"))
        (work_directory / "ports.vlt").write_text("".join(ports))
        build_options = ["--no-public-flat-rw", "ports.vlt", "--no-timing", "-Wno-fatal"]
        build_options += ["-Wno-lint", "-Wno-style", *bench["verilator_options"]]
        test_options, run_options = [], ["+hwgen_mem=."]
        # A Verilator from conda would call conda's compiler, whose libraries Python cannot load.
        os.environ["MAKEFLAGS"] = "CXX=g++ LINK=g++ AR=ar OPT_GLOBAL=-O0 OPT_FAST=-O1"
        os.environ["OBJCACHE"] = "ccache" if shutil.which("ccache") else ""
    runner = get_runner(bench["simulator"])
    common_options = {"hdl_toplevel": top, "build_dir": work_directory, "timescale": ("1ns", "1ns")}
    common_options["waves"] = bool(waves) and bench["simulator"] == "verilator"
    runner.build(sources=sources, build_args=build_options, **common_options)
    results = runner.test(
        "core_tests",
        test_args=test_options,
        plusargs=run_options,
        seed=bench["seed"],
        results_xml=str(work_directory / "results.xml"),
        **common_options,
    )
    if waves:
        shutil.move(work_directory / "dump.vcd", waves)
    test_count, failure_count = get_results(results)
    return test_count > 0 and failure_count == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waves", type=Path, help="write this VCD file")
    parser.add_argument("--work", type=Path, help="build in this empty directory, and keep it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        passed = run_tests((options.work or Path(temporary_directory)).resolve(), options.waves)
    print("PASS" if passed else "FAIL")
    sys.exit(not passed)

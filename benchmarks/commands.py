"""Each command's CPU time and peak memory, at a usual size and at ten times it (docs/speed.md).

    python benchmarks/commands.py [COMMAND...] [--baseline PYTHON] [--scales 1 10]

Every case is a new process, so its time includes Python's start and the tools that it runs.
Synthesis and compilation start from an empty cache, except where a row says that the design is
compiled already. `--baseline` is the interpreter of another version of hwgen, which runs each case
at the usual size in turn with this one, on the same data and models.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from hwgen.data import load_dataset
from hwgen_common.tools import get_links_directory

# The command, and what grows. {n} is 1 or 10: data{n} has n x 1,000 test samples and n x 5,000
# for training, and net{n} has n x 128 hidden neurons.
CASES = (
    ("--help", "nothing"),
    ("train -o t.safetensors --model mlp:784-128-10 --faults saf:0.3 --data data{n}.npz", "data"),
    ("train -o t.safetensors --model mlp:784-{hidden}-10 --faults saf:0.3", "network"),
    ("repair net1 -o r.safetensors --faults saf:0.4 --data data{n}.npz", "data"),
    ("eval net1 --data data{n}.npz", "data"),
    ("calibrate net{n} -o c.safetensors --faults saf:0.4", "network"),
    ("export net{n} -o net{n}.nir", "network"),
    ("import net{n}.nir -o i.safetensors --steps 2", "network"),
    ("explore net{n} -o front{n}", "network"),
    ("build net{n} -o design{n}", "network"),
    ("build net{n} -o vhdl{n} --hdl vhdl", "network"),
    ("verify design{n} --samples 20", "network"),
    ("verify design1 --data data{n}.npz", "data"),
    ("run design1 data{n}.npz", "data; compiled"),
    ("load ram{n} --device verilator", "network"),
    ("selftest ram{n} -o map{n}.npz --device verilator", "network; compiled"),
    ("synth design{n}", "network"),
    ("diagnose net{n} -o diagnosis{n}", "network"),
    ("campaign net1 -o by-data{n} --data data{n}.npz", "data"),
    ("campaign net{n} -o by-network{n}", "network"),
    ("sweep -o sweep{n} --model mlp:784-128-10 --epochs 1 --seeds {runs}", "runs"),
)
TRAINING = "train -o net{n} --model mlp:784-{hidden}-10 --faults saf:0.3 --epochs 1"
# The command whose cases need it, and what creates their input.
PREPARATIONS = (
    ({"import"}, "export net{n} -o net{n}.nir"),
    ({"verify", "run", "synth"}, "build net{n} -o design{n}"),
    ({"load", "selftest"}, "build net{n} -o ram{n} --fault-masks ram"),
)
# These compile Numba's kernels and Verilator's runtime.
WARM_UPS = (
    ({"campaign"}, "campaign net1 -o warm --samples 10 --margin 0.2 --jobs 1"),
    ({"verify", "run", "load", "selftest"}, "build net1 -o slow --target-cycles 100000"),
    ({"verify", "run", "load", "selftest"}, "verify slow --samples 2"),
)


def write_data(directory, scales):
    sample = load_dataset("sample")
    for n in scales:
        arrays = {}
        for name, count in (("train", 5000 * n), ("test", 1000 * n)):
            for axis in "xy":
                values = getattr(sample, f"{axis}_{name}")
                arrays[f"{axis}_{name}"] = values[np.arange(count) % len(values)]
        np.savez(directory / f"data{n}.npz", **arrays)


def measure_command(python, directory, line, n):
    """Run one command line at the scale `n`, with `directory`'s own cache."""
    arguments = line.format(n=n, hidden=128 * n, runs=2 * n).split()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [python, "-m", "hwgen", *arguments],
            cwd=directory,
            env=os.environ | {"XDG_CACHE_HOME": str(directory / "cache")},
            stdout=subprocess.DEVNULL,
            stderr=errors,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            return f"failed: {errors.read().decode().splitlines()[-1]}"
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB"


def prepare_directory(python, directory, commands, scales):
    (directory / "cache/hwgen").mkdir(parents=True)
    (directory / "cache/hwgen/bin").symlink_to(get_links_directory())
    for steps, step_scales in ((PREPARATIONS, scales), (WARM_UPS, [1])):
        for users, line in steps:
            for n in step_scales if users & commands else ():
                measure_command(python, directory, line, n)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=[line.split()[0] for line, _ in CASES])
    parser.add_argument("--baseline", type=os.path.abspath)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    options = parser.parse_args()
    commands, scales = set(options.commands), sorted({1, *options.scales})
    with tempfile.TemporaryDirectory() as temporary_directory:
        current, baseline = (Path(temporary_directory, name) for name in ("current", "baseline"))
        current.mkdir()
        # A child's peak memory starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as executor:
            executor.submit(write_data, current, scales).result()
        columns = [(sys.executable, current, n) for n in options.scales]
        # An older version cannot read a newer one's models, so it trains those of the usual size.
        for n in scales:
            python = options.baseline if options.baseline and n == 1 else sys.executable
            measure_command(python, current, TRAINING, n)
        if options.baseline:
            shutil.copytree(current, baseline)
            prepare_directory(options.baseline, baseline, commands, [1])
            columns.insert(0, (options.baseline, baseline, 1))
        prepare_directory(sys.executable, current, commands, scales)
        for line, scaled_input in CASES:
            if line.split()[0] in commands:
                cells = (measure_command(python, cwd, line, n) for python, cwd, n in columns)
                print(f"| `{line}` | {scaled_input}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()

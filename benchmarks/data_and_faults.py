"""CPU time to load data sets, and to draw, write and read fault maps."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from hwgen.data import load_dataset
from hwgen.faults import Layer, parse_faults, write_fault_map

TABLE_SHAPE = (100_000, 20)


def time_call(label, function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    print(f"{label}: {time.process_time() - start:.2f} s", flush=True)
    return result


def time_feature_table(directory):
    random = np.random.default_rng(0)
    rows = np.c_[random.normal(size=TABLE_SHAPE), random.integers(0, 10, TABLE_SHAPE[0])]
    header = ",".join([*(f"feature{index}" for index in range(TABLE_SHAPE[1])), "label"])
    np.savetxt(path := directory / "table.csv", rows, "%.6g", ",", header=header, comments="")
    time_call(f"a CSV file of {TABLE_SHAPE[0]:,} rows of {TABLE_SHAPE[1]}", load_dataset, path)


def time_fault_maps(directory):
    for millions in (1, 10):
        print(f"{millions} million synapses, 30 % stuck")
        layers = [Layer("dense", (1000 * millions, 1000), 6)]
        time_call("  draw clustered", parse_faults("saf:0.3:cluster=8").draw, layers)
        fault_map = time_call("  draw uniform", parse_faults("saf:0.3").draw, layers)
        for path in (directory / "map.csv", directory / "map.npz"):
            time_call(f"  write {path.suffix}", write_fault_map, path, fault_map)
            time_call(f"  read {path.suffix}", parse_faults(path).draw, layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=["sample"], help="The data sets to load.")
    parser.add_argument("--no-faults", action="store_true", help="Skip the fault maps.")
    arguments = parser.parse_args()
    for source in arguments.data:
        time_call(source, load_dataset, source)
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_feature_table(Path(temporary_directory))
        if not arguments.no_faults:
            time_fault_maps(Path(temporary_directory))


if __name__ == "__main__":
    main()

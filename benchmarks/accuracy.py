"""Accuracy under faults: every `hwgen train` run behind docs/accuracy.md, and its figure.

    python benchmarks/accuracy.py defaults --data fashion-mnist=DIR --data mnist=DIR
    python benchmarks/accuracy.py --plot docs/images/accuracy.svg

Results are added to accuracy.csv, and a run that is there for this version is skipped. A study
runs on the data sets that --data names. The `unseen` rows come from benchmarks/calibration.py.
"""

import argparse
import csv
import importlib.metadata
import shlex
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from packaging.version import Version

import hwgen
from hwgen.cli.train import command
from hwgen.data import load_dataset
from hwgen.plots import create_figure, render_svg
from hwgen.training.devices import select_device


class Case(NamedTuple):
    data: str
    faults: str
    options: str = ""
    seed_count: int = 1


COLUMNS = ("study", "data", "faults", "options", "seed", "accuracy", "seconds", "device", "version")
FASHION = "fashion-mnist"
DEEP_MODELS = ("vgg7", "vgg11", "vgg15", "resnet18")
SHORT_VGG7 = (
    "--model vgg7 --mitigation compensate --encoder bits:6 --epochs 14 --quick-epochs 9 "
    "--learning-rate 0.03 --flip --shift 1"
)
SMALL_MLP = "--model mlp:784-256-128-10"
ABLATIONS = (
    "fragment --steps 4",
    "fragment --steps 8",
    "fragment --no-normalise",
    "fragment --no-rms",
    "fragment --angle 0",
    "fragment --saliency-weight 0 --projection-weight 0",
    "fragment --saliency-weight 1",
    "fragment --projection-weight 1",
    "fragment --overlap 7",
    "none --normalise",
    "none",
)
STUDIES = {
    "defaults": [
        *(Case(FASHION, f"saf:{ratio}") for ratio in (0.3, 0.9, 0.5, 0)),
        *(Case("mnist", f"saf:{ratio}") for ratio in (0.9, 0.3, 0.5, 0)),
        *(Case("cifar10", "saf:0.5", f"--model {name}") for name in DEEP_MODELS),
    ],
    "resampled": [
        Case(FASHION, "saf:0.3", "--resample-faults"),
        Case(FASHION, "ber:0.05", "--resample-faults --epochs 10"),
        Case("cifar10", "ber:0.01", "--model vgg7 --resample-faults"),
        Case("cifar10", "none", "--model vgg7"),
    ],
    "short-vgg7": [Case("cifar10", "saf:0.5", SHORT_VGG7)],
    "paper": [
        Case(data, "saf:0.3", f"--mitigation {method} --epochs 50")
        for data, method in ((FASHION, "fragment"), ("mnist", "fragment"), (FASHION, "none"))
    ],
    "ablations": [
        Case(FASHION, "saf:0.3", "--epochs 12 --mitigation fragment", 3),
        *(Case(FASHION, "saf:0.3", f"--epochs 12 --mitigation {change}") for change in ABLATIONS),
        Case(FASHION, "saf:0.3:onset=0", "--epochs 12 --mitigation fragment"),
        Case(FASHION, "saf:0.3:sa=9.04/1.75", "--epochs 12 --mitigation fragment"),
    ],
    "fault-models": [
        Case(FASHION, faults, f"{SMALL_MLP} --samples 10000 --epochs 5")
        for faults in ("none", "saf:0.5", "saf:0.5:cluster=8", "rwf:0.5", "cef:0.5")
    ],
}

# Tables 13 and 14 of the input fragmentation paper: Fashion-MNIST on its FPGA, by % stuck.
PAPER_BASELINE: dict[float, float] = {0: 84.2, 30: 10, 50: 10, 90: 10}
PAPER_FRAGMENTS: dict[float, float] = {0: 87.0, 30: 81.7, 50: 10, 90: 10}

Row = dict[str, str]


def read_results(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def append_result(path: Path, row: Row) -> None:
    rows = sorted([*read_results(path), row], key=lambda one: [one[name] for name in COLUMNS])
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def run_study(
    study: str, name: str, source: str, results_path: Path, model_directory: Path
) -> None:
    dataset, device = load_dataset(source), select_device("auto").type
    version = importlib.metadata.version("hwgen")
    read_clock = time.process_time if device == "cpu" else time.perf_counter
    for index, case in enumerate(STUDIES[study]):
        for seed in range(case.seed_count if case.data == name else 0):
            key = dict(
                zip(COLUMNS, (study, name, case.faults, case.options, str(seed)), strict=False)
            )
            if any(
                (key | {"version": version}).items() <= row.items()
                for row in read_results(results_path)
            ):
                continue
            path = model_directory / f"{study}-{index}-{seed}.safetensors"
            arguments = ["-o", str(path), "--faults", case.faults, "--seed", str(seed)]
            options = command.make_context("train", arguments + shlex.split(case.options)).params
            del options["as_json"]
            start_time = read_clock()
            accuracy = hwgen.train(**options | {"data": dataset}).accuracy
            seconds = read_clock() - start_time
            row = key | {
                "accuracy": f"{accuracy:.4f}",
                "seconds": f"{seconds:.0f}",
                "device": device,
                "version": version,
            }
            append_result(results_path, row)
            print(*row.values(), sep=" | ", flush=True)


def collect_curve(rows: list[Row], study: str, data: str, options: str) -> dict[float, float]:
    """The latest version's accuracy by stuck ratio, both in percent."""
    curve = {
        100 * float(row["faults"].split(":")[1]): 100 * float(row["accuracy"])
        for row in sorted(rows, key=lambda row: Version(row["version"]))
        if (row["study"], row["data"], row["options"]) == (study, data, options)
    }
    return dict(sorted(curve.items()))


def draw_curve(axes: Axes, curve: dict[float, float], style: str, label: str, color: str) -> None:
    axes.plot(list(curve), list(curve.values()), style, label=label, color=color)
    if style == "o-":
        for ratio, accuracy in curve.items():
            axes.text(ratio, accuracy + 3, f"{accuracy:.1f}", ha="center", fontsize=9)


def plot_accuracy(rows: list[Row], path: Path) -> None:
    with create_figure(9, 4) as figure:
        known, unknown = figure.subplots(1, 2, sharey=True)
        draw_curve(known, collect_curve(rows, "defaults", FASHION, ""), "o-", "hwgen", "C0")
        draw_curve(known, PAPER_FRAGMENTS, "s--", "Input fragmentation, as published", "C1")
        draw_curve(known, PAPER_BASELINE, "^:", "No mitigation, as published", "grey")
        for options, style, label, color in (
            ("saf:0.3 fixed, calibrated", "o-", "Trained for another map, calibrated", "C0"),
            ("saf:0.3 resampled, as stored", "s", "Trained over random maps, as stored", "C2"),
            ("saf:0.3 fixed, as stored", "^:", "Trained for another map, as stored", "grey"),
        ):
            draw_curve(
                unknown, collect_curve(rows, "unseen", FASHION, options), style, label, color
            )
        known.set(title="Known map: trained for each chip", xticks=list(PAPER_BASELINE))
        unknown.set(title="Unknown map: no retraining, no labels", xticks=[0, 30, 50])
        known.set(ylabel="Fashion-MNIST test accuracy, %", ylim=(0, 102))
        for axes in (known, unknown):
            axes.set_xlabel("Stuck synapses, %")
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))
        path.write_text(render_svg(figure))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", nargs="?", choices=STUDIES, help="the runs to add")
    parser.add_argument(
        "--data", action="append", default=[], metavar="NAME=PATH", help="a data set"
    )
    parser.add_argument("--models", type=Path, help="a directory that keeps the models")
    parser.add_argument("--plot", type=Path, help="write the README's figure to this SVG file")
    arguments, results_path = parser.parse_args(), Path(__file__).with_suffix(".csv")
    sources = dict(pair.split("=", 1) for pair in arguments.data)
    if arguments.study:
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = arguments.models or Path(temporary_directory)
            for name, source in sources.items():
                run_study(arguments.study, name, source, results_path, model_directory)
    if arguments.plot:
        plot_accuracy(read_results(results_path), arguments.plot)


if __name__ == "__main__":
    main()

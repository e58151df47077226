"""The thesis's comparison: which faults matter, in spiking networks and in their twins.

Each network of examples/thesis is trained three ways (integer, float32 spiking, float32 twin) and
struck with permanent stuck-at faults. Prints SDC-1 in percent, as Markdown.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import hwgen
from hwgen.data import load_dataset
from hwgen.experiments.campaigns.sites import list_nominal_sites
from hwgen.training.floats import train_float

EXAMPLES = Path(__file__).parents[1] / "examples" / "thesis"
COLUMNS = ("stuck-at-0", "stuck-at-1", "weight", "bias", "leak", "threshold", "membrane", "spike")
# The training of each data set, and the campaign of each network.
TRAINING = {
    "MNIST": {"steps": 8, "epochs": 2, "samples": 10_000},
    "N-MNIST": {"steps": 10, "epochs": 8},
}
CAMPAIGNS = {"dense": {"margin": 0.01, "samples": 1000}, "conv": {"margin": 0.02, "samples": 400}}


def train_model(form, directory, **options):
    if form != "integer":
        return train_float(spiking=form == "float32", **options)
    hwgen.train(directory / "model", mitigation="compensate", **options)
    return directory / "model"


def list_targets(model):
    """Every nominal target, whether or not a build would store it, so that the forms compare."""
    return {site.target for site in list_nominal_sites(hwgen.Model.load(model).network)}


def format_row(result, directory):
    with (directory / "summary.csv").open() as file:
        groups = list(csv.DictReader(file))
    rates = {g[g["by"]]: g["sdc1"] for g in groups if g["by"] in ("kind", "target")}
    weights = {g["layer"]: g["sdc1"] for g in groups if g["target"] == "weight" and g["layer"]}

    def format_percent(fraction):
        return "–" if fraction is None else f"{100 * float(fraction):.2g}"

    low, high = map(format_percent, result.intervals["sdc1"])
    return [
        f"{100 * result.accuracy:.1f}",
        f"{100 * result.sdc:.1f}",
        f"{format_percent(result.sdc1)} ({low} to {high})",
        *(format_percent(rates.get(column)) for column in COLUMNS),
        " / ".join(map(format_percent, weights.values())),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist")
    parser.add_argument("--nmnist")
    sources = parser.parse_args()
    print(
        "| Data | Network | Form | Accuracy | SDC | SDC-1 |", *(f"{c} |" for c in COLUMNS), end=""
    )
    print(" weights by layer |")
    for name, source in {"MNIST": sources.mnist, "N-MNIST": sources.nmnist}.items():
        if source is None:
            continue
        data = load_dataset(source, frames=TRAINING[name]["steps"])
        for network, options in CAMPAIGNS.items():
            layers = EXAMPLES / f"spiking-{network}-nmnist.txt"
            for form in ("integer", "float32", "twin"):
                with tempfile.TemporaryDirectory() as temporary_directory:
                    directory = Path(temporary_directory)
                    model = train_model(form, directory, data=data, model=layers, **TRAINING[name])
                    result = hwgen.campaign(
                        model,
                        directory,
                        data=data,
                        targets=list_targets(model),
                        kind="sa0,sa1",
                        jobs=1,
                        **options,
                    )
                    print(
                        "|",
                        " | ".join([name, network, form, *format_row(result, directory)]),
                        "|",
                        flush=True,
                    )


if __name__ == "__main__":
    main()

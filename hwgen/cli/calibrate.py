"""`hwgen calibrate`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result


@click.command("calibrate")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(path_type=Path), help="The model file to write."
)
@click.option(
    "--faults", required=True, help="A measured map (.csv or .npz), or a model such as saf:0.3."
)
@click.option(
    "--data",
    help="Samples to measure the inputs on; labels are not used.  [default: stored statistics]",
)
@click.option("--seed", default=0, show_default=True, help="Seed that draws the map of --faults.")
@json_option
def command(model: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Adapt a model to a fault map in seconds, with no labels and no retraining."""
    result = hwgen.calibrate(model, out, **options)
    text = f"Wrote {result.path}, with {result.fault_ratio:.1%} of its synapses faulty"
    print_result(result, as_json, text)

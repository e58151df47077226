"""`hwgen eval`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result


@click.command("eval")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--data", help="A data set's name, directory, .csv or .npz.  [default: sample]")
@click.option("--samples", type=int, help="Score only this many test samples, from every class.")
@click.option("--faults", help="Replace the model's fault map, e.g. with saf:0.3 or map.csv.")
@click.option("--calibrate", is_flag=True, help="Adapt the model to --faults before scoring.")
@click.option("--seed", default=0, show_default=True, help="Seed that draws the map of --faults.")
@click.option(
    "--streaming", is_flag=True, help="Follow the data as one recording, and score every step."
)
@json_option
def command(model: Path, as_json: bool, **options: Any) -> None:
    """Measure the integer network's accuracy, or its regression error, on a test set."""
    result = hwgen.evaluate(model, **options)
    if result.accuracy is None:
        metric = f"RMSE {result.rmse:.4g}, MAE {result.mae:.4g}"
    else:
        metric = f"Accuracy {result.accuracy:.2%}"
    unit = "steps" if options["streaming"] else "test samples"
    text = f"{metric} on {result.samples:,} {unit} of {result.data}"
    if result.trained_on not in (None, Path(result.data).name):
        text += f" (the model was made from {result.trained_on})"
    print_result(result, as_json, text)

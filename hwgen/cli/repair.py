"""`hwgen repair`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result
from hwgen.cli.train import FAULTS_HELP, describe_metric, describe_training, fit_options


@click.command("repair")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(path_type=Path), help="The new model file."
)
@click.option("--faults", required=True, help=FAULTS_HELP)
@click.option("--data", help="The data to retrain on.  [default: sample, for a model made from it]")
@click.option(
    "--epochs", type=int, help="Passes over the training data; 0 changes no weight.  [default: 2]"
)
@fit_options
@json_option
def command(model: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Retrain a model briefly for new faults, which replace its old ones."""
    result = hwgen.repair(model, out, **options)
    before = describe_metric(result.accuracy_before, result.rmse_before)
    print_result(result, as_json, f"{describe_training(result)}\n{before} before the repair")

"""`hwgen run`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli import device
from hwgen.cli.output import json_option, print_result


@click.command("run")
@device.build_directory_argument
@click.argument("inputs", nargs=-1, required=True, type=click.Path(path_type=Path))
@device.device_options()
@device.model_option
@device.cut_option
@click.option("--scores", type=click.Path(path_type=Path), help="Write the scores to this .npy.")
@device.inject_faults_option
@json_option
def command(build_directory: Path, inputs: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Run .npy, .npz, CSV or image files on a device, or under Verilator."""
    result = hwgen.run(build_directory, inputs, **options)
    lines = list(map(_format_prediction, result.predictions))
    if result.files:
        lines = [f"{line}\t{file}" for line, file in zip(lines, result.files, strict=True)]
    print_result(result, as_json, "\n".join(lines))
    if result.accuracy is not None and not as_json:
        click.echo(f"Accuracy {result.accuracy:.2%} on {len(lines):,} samples", err=True)
    if result.rmse is not None and not as_json:
        click.echo(f"RMSE {result.rmse:.6g} on {len(lines):,} samples", err=True)


def _format_prediction(prediction: int | str | list[float]) -> str:
    if isinstance(prediction, list):
        return "\t".join(f"{value:.9g}" for value in prediction)
    # A label with a line break or a tab would shift the lines and columns after it.
    return str(prediction) if str(prediction).isprintable() else repr(prediction)

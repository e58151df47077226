"""`hwgen load`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli import device
from hwgen.cli.output import json_option, print_result


@click.command("load")
@device.build_directory_argument
@click.argument("model", required=False, type=click.Path(path_type=Path))
@device.device_options(required=True)
@click.option("--quick", is_flag=True, help="Read back only a few rows of each memory bank.")
@device.inject_faults_option
@json_option
def command(build_directory: Path, model: Path | None, as_json: bool, **options: Any) -> None:
    """Write a model to the device's memories, and read it back."""
    result = hwgen.load(build_directory, model, **options)
    text = (
        f"Loaded {result.contents_hash}: {result.rows:,} rows written, "
        f"{result.rows_checked:,} read back"
    )
    if result.faults:
        text += f"; adapted to {result.faults:,} faulty values"
    print_result(result, as_json, text)

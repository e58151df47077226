"""`hwgen export`."""

from pathlib import Path

import click

import hwgen
from hwgen.cli.output import json_option, print_result


@click.command("export")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(path_type=Path), help="The file to write."
)
@click.option(
    "--part",
    type=click.Choice(["graph", "weights", "faults"], case_sensitive=False),
    help="What to export.  [default: graph for .nir, weights for .npz, faults for .csv]",
)
@click.option(
    "--dt",
    type=float,
    default=1e-4,
    show_default=True,
    help="The time step that NIR's time constants refer to.",
)
@json_option
def command(model: Path, out: Path, part: str | None, dt: float, as_json: bool) -> None:
    """Write a model's graph (NIR), integer weights or fault map."""
    result = hwgen.export(model, out, part=part, dt=dt)
    print_result(result, as_json, f"Wrote the {result.part} to {result.path}")

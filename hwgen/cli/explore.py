"""`hwgen explore`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.build import board_option, fault_masks_option, protect_option
from hwgen.cli.output import json_option, print_result


@click.command("explore")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(path_type=Path), help="The output directory."
)
@board_option
@fault_masks_option
@protect_option
@json_option
def command(model: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Plot the Pareto front of a model's area, memory, throughput and latency."""
    result = hwgen.explore(model, out, **options)
    row = "{:>14} {:>18} {:>15} {:>10} {:>12}".format
    lines = [row("target cycles", "cycles per sample", "latency cycles", "area", "memory kbit")]
    for point in result.points:
        area, memory_kbit, cycles, latency = point.costs
        values = (point.target_cycles, cycles, latency, area, memory_kbit)
        lines.append(row(*(f"{value:,.0f}" for value in values)))
    lines.append(f"These are estimates for {result.board}. The plots are in {result.path}.")
    print_result(result, as_json, "\n".join(lines))

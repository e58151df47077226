"""`hwgen sweep`."""

import os
import re
from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli import train
from hwgen.cli.output import json_option, print_result

_RATIO = r"[0-9.%]+"
_SCALAR_OPTIONS = ("out", "as_json", "seed")


def split_list(text: str) -> list[str]:
    """The values between commas. `saf:0.1,0.3` is short for `saf:0.1,saf:0.3`."""
    if os.path.exists(text):  # noqa: PTH110 (Path raises on a name that is too long)
        return [text]
    values: list[str] = []
    # A comma before `name=` is part of a value, as in `events:frames=30,ms=300`.
    for value in filter(None, map(str.strip, re.split(r",(?!\s*\w+=)", text))):
        prefix = values and re.fullmatch(
            f"(saf:|rwf:|cef:|ber:){_RATIO}", values[-1], re.IGNORECASE
        )
        values.append(prefix[1] + value if prefix and re.fullmatch(_RATIO, value) else value)
    return values


def _split_lists(context: click.Context, option: click.Parameter, texts: tuple[str]) -> object:
    return [value for text in texts for value in split_list(text)] if texts else None


def _create_list_option(option: click.Option) -> click.Option:
    """One of `train`'s options, taking a list."""
    metavar = "true,false" if option.is_flag else "LIST"
    return click.Option(
        option.opts, multiple=True, metavar=metavar, help=option.help, callback=_split_lists
    )


def _format_metric(row: dict, prefix: str) -> str:
    name, style = ("rmse", ".4g") if "rmse" in row else ("accuracy", ".2%")
    interval = row[f"{prefix}interval"]
    return f"{row[prefix + name]:7{style}}" + ("" if interval is None else f" ± {interval:{style}}")


@click.command("sweep")
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="The directory for the tables, the plot and the models.",
)
@click.option("--seeds", default=3, show_default=True, help="The number of runs per combination.")
@click.option("--seed", default=0, show_default=True, help="The seed of the first run.")
@click.option(
    "--unseen-maps",
    type=int,
    help="Also score each model on this many new fault maps, as stored and calibrated.  "
    "[default: 5 with --unseen-faults, else none]",
)
@click.option(
    "--unseen-faults",
    multiple=True,
    metavar="LIST",
    callback=_split_lists,
    help="The faults of the new maps.  [default: those that the model is trained for]",
)
@click.option("--jobs", type=int, help="The number of processes.  [default: one per core]")
@click.option("--cluster", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
@json_option
def command(out: Path, as_json: bool, **options: Any) -> None:
    """Train every combination of train's options, and plot accuracy against faults.

    Separate an option's values with commas, or repeat the option. Finished runs are kept, so the
    same directory resumes or extends a sweep.
    """
    result = hwgen.sweep(out, **options)
    widths = {name: max(len(f"{row[name]}") for row in result.rows) for name in result.varied}
    lines = []
    for row in result.rows:
        cells = [f"{name} {row[name]!s:{width}}" for name, width in widths.items()]
        cells.append("RMSE " * ("rmse" in row) + _format_metric(row, ""))
        if "unseen_faults" in row:
            cells += [
                f"{name} {_format_metric(row, f'{name}_')}" for name in ("unseen", "calibrated")
            ]
        lines.append("  ".join(cells))
    lines.append(f"Trained {result.trained} new runs; wrote {result.table} and {result.plot}")
    print_result(result, as_json, "\n".join(lines))


command.params += [
    _create_list_option(option)
    for option in train.command.params
    if isinstance(option, click.Option) and option.name not in _SCALAR_OPTIONS
]

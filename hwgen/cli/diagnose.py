"""`hwgen diagnose`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result
from hwgen.cli.train import describe_metric

_COLUMNS = {
    "faulty": ".1%",
    "pre_activation": ".3g",
    "corridor": ".1%",
    "gradient_norm": ".3g",
    "spike_rate": ".1%",
    "saturation": ".1%",
    "bound_saf": ".1%",
    "drift_ratio": ".1%",
}


@click.command("diagnose", context_settings={"show_default": True})
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="The directory for the page and the table.",
)
@click.option("--data", help="The test data: a name, a directory or a file.  [default: sample]")
@click.option("--samples", default=500, help="The number of test samples to measure on.")
@click.option(
    "--floor",
    default=0.2,
    help="The surrogate gradient at the corridor's edge, as a fraction of its peak.",
)
@json_option
def command(model: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Show for each layer how faults affect its potentials, spikes and gradients."""
    result = hwgen.diagnose(model, out, **options)
    width = max((len(layer.name) for layer in result.layers), default=0)
    lines = ["  ".join([" " * width, *_COLUMNS])]
    for layer in result.layers:
        cells = (
            ("-" if (value := getattr(layer, name)) is None else f"{value:{style}}").rjust(
                len(name)
            )
            for name, style in _COLUMNS.items()
        )
        lines.append("  ".join([layer.name.ljust(width), *cells]))
    metric = describe_metric(result.accuracy, result.rmse)
    lines.append(f"{metric} on {result.samples:,} samples; see {result.report}")
    print_result(result, as_json, "\n".join(lines))

"""`hwgen synth`."""

from pathlib import Path

import click

import hwgen
from hwgen.cli.output import json_option, print_result

_METRICS_LINE = (
    "  {name}: area {area:,} ({luts:,} LUTs, {dsps:,} DSPs), {ffs:,} flip-flops, "
    "{bram18:,} RAMB18, {urams:,} UltraRAMs, {logic_levels} LUT levels"
)


@click.command("synth")
@click.argument("build_directory", type=click.Path(path_type=Path))
@click.option(
    "--family",
    type=click.Choice(["xcup", "xc7", "ecp5"], case_sensitive=False),
    help="Synthesise for UltraScale+, 7-series or ECP5.  [default: the board's family]",
)
@click.option(
    "--by-layer/--whole",
    default=None,
    help="Synthesise each layer separately, or the flattened core.  "
    "[default: by layer above 20,000 estimated LUTs]",
)
@click.option(
    "--jobs", type=int, help="Run this many Yosys processes at once.  [default: one per CPU core]"
)
@json_option
def command(
    build_directory: Path,
    family: str | None,
    by_layer: bool | None,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Synthesise a build's core with Yosys, and report its resources and logic depth."""
    result = hwgen.synth(build_directory, family=family, by_layer=by_layer, jobs=jobs)
    lines = [f"Synthesised by Yosys for {result.family}; not placed or routed, so no wire delay:"]
    for name, metrics in {**(result.layers or {}), "core": vars(result)}.items():
        delay = metrics["critical_path_ns"]
        suffix = f", {delay:.2f} ns" if delay else ""
        lines.append(_METRICS_LINE.format(name=name, **metrics) + suffix)
    print_result(result, as_json, "\n".join(lines))

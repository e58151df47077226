"""`hwgen bitstream`."""

from pathlib import Path

import click

import hwgen
from hwgen.cli.output import json_option, print_result

RESOURCE_NAMES = {
    "luts": "LUTs",
    "ffs": "flip-flops",
    "bram18": "18 Kb RAMs",
    "urams": "UltraRAMs",
    "dsps": "DSPs",
}


@click.command()
@click.argument("build_directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--seed", type=click.IntRange(1, 2**31 - 1), help="Seed of nextpnr's placer, for ECP5 boards."
)
@json_option
def command(build_directory: Path, seed: int | None, as_json: bool) -> None:
    """Build a bitstream for the board that DIR was built for."""
    result = hwgen.bitstream(build_directory, seed=seed)
    counts = {unit: getattr(result, name) for name, unit in RESOURCE_NAMES.items()}
    utilization = ", ".join(
        f"{count:,} {unit}" for unit, count in counts.items() if count is not None
    )
    print_result(
        result,
        as_json,
        f"Wrote {result.path}\n"
        f"Routed: runs at {result.clock_mhz:g} MHz and closes at {result.fmax_mhz:g} MHz; "
        f"{utilization}",
    )

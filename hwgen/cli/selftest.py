"""`hwgen selftest`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli import device
from hwgen.cli.output import json_option, print_result


@click.command("selftest")
@device.build_directory_argument
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="The fault map to write, a .npz or .csv file.",
)
@device.device_options()
@device.inject_faults_option
@json_option
def command(build_directory: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Find the stuck bits in the memories of a `ram` design, which erases them."""
    result = hwgen.selftest(build_directory, out, **options)
    text = (
        f"Wrote {result.path}: {result.faults:,} faulty values, {result.ratio:.2%} of the weights\n"
        f"  {result.stuck_cells:,} stuck cells, {result.state_cells:,} of them in state memories; "
        f"the test took {result.cycles:,} cycles"
    )
    print_result(result, as_json, text)

"""`hwgen build`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result

board_option = click.option(
    "--board",
    default="generic",
    show_default=True,
    help="The target: aws-f2, aws-f2-xdma, alveo-u200, alveo-u250, vcu118, kv260, nitefury, ulx3s, "
    "or a TOML file.",
)
fault_masks_option = click.option(
    "--fault-masks",
    type=click.Choice(["rom", "ram", "baked"], case_sensitive=False),
    default="rom",
    show_default=True,
    help="Where faults are stored: in a mask ROM, in RAMs that the host loads, or in the weights.",
)

protect_option = click.option(
    "--protect",
    type=click.Choice(["none", "detect", "auto", "full"], case_sensitive=False),
    default="detect",
    show_default=True,
    help="Protection against upsets: none, detection, correction where it matters most, or "
    "correction everywhere.",
)


@click.command("build")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(path_type=Path), help="The build directory."
)
@board_option
@click.option(
    "--hdl",
    type=click.Choice(["verilog", "vhdl"], case_sensitive=False),
    default="verilog",
    show_default=True,
    help="The language of the generated RTL.",
)
@fault_masks_option
@protect_option
@click.option(
    "--campaign",
    type=click.Path(path_type=Path),
    help="A campaign directory whose ranking tells --protect auto what to correct first.",
)
@click.option(
    "--weights",
    type=click.Choice(["auto", "on-chip", "external"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="Where weights are stored. With auto, only those that do not fit on chip are in DDR.",
)
@click.option("--target-cycles", type=float, help="The maximum mean number of cycles per sample.")
@click.option(
    "--target-latency", type=float, help="The maximum number of cycles from a sample to its result."
)
@click.option(
    "--density",
    type=float,
    help="The fraction of non-zero inputs to plan for.  [default: measured]",
)
@click.option(
    "--pipeline",
    type=click.Choice(["host", "on-chip"], case_sensitive=False),
    default="host",
    show_default=True,
    help="Where samples are encoded and outputs decoded. With on-chip, the core takes raw samples "
    "and outputs scores and the class.",
)
@click.option(
    "--streaming",
    is_flag=True,
    help="Keep the membranes from step to step until a start-of-sequence flag. A sample is then "
    "one step.",
)
@click.option("--prefix", default="hwgen", show_default=True, help="The start of each module name.")
@click.option("--force", is_flag=True, help="Overwrite generated files that were edited by hand.")
@json_option
def command(model: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Generate a model's hardware: RTL, memories, a test bench, a project and a report."""
    result = hwgen.build(model, out, **options)
    urams = f"{result.urams:,} UltraRAMs, " if result.urams else ""
    lines = [
        f"Built {result.path} for {result.board}. Estimated:",
        f"  {result.luts:,} LUTs, {result.bram18:,} RAMB18, {urams}{result.dsps:,} DSPs",
        f"  {result.cycles_per_sample:,.0f} cycles per sample "
        f"({result.worst_cycles_per_sample:,.0f} in the worst case), "
        f"{result.samples_per_second:,.0f} samples per second",
        f"  {result.latency_cycles:,.0f} cycles of latency",
        f"  the slowest layer is {result.bottleneck}",
        *result.notes,
    ]
    print_result(result, as_json, "\n".join(lines))

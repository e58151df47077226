"""`hwgen import`."""

from pathlib import Path
from typing import Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(path_type=Path), help="The model file to write."
)
@click.option("--data", help="The data set on whose training split the network is calibrated.")
@click.option("--steps", type=int, help="Time steps per sample.  [default: the data's, or 100]")
@click.option(
    "--framework",
    help="The exporter whose equations to use: nir, snntorch, spikingjelly, norse, sinabs, "
    "sinabs-unnormalized or rockpool.  [default: recognised from the file]",
)
@click.option(
    "--dt", type=float, help="The time step, in the graph's units.  [default: the framework's]"
)
@click.option(
    "--reset",
    help="The reset after a spike: zero, subtract, zero-late, subtract-late or none.  "
    "[default: the framework's]",
)
@click.option(
    "--max-spikes",
    type=int,
    help="The most spikes per neuron and step, 1 to 255.  [default: the framework's]",
)
@click.option(
    "--min-potential", type=float, help="A lower bound on potentials, such as Sinabs's min_v_mem."
)
@click.option(
    "--readout", help="Reduce the output's steps by sum, mean, max or last.  [default: sum]"
)
@click.option(
    "--population",
    type=int,
    help="The number of adjacent outputs per class.  [default: inferred from the labels, or 1]",
)
@click.option("--task", help="classification or regression.  [default: inferred from the data]")
@click.option("--encoder", help="Encode images as spikes on the host: poisson or threshold.")
@click.option("--samples", type=int, help="Calibration samples.  [default: up to 2,000]")
@click.option(
    "--weight-bits",
    type=int,
    help="The width of weights, 2 to 16.  [default: the narrowest that keeps the results]",
)
@click.option(
    "--membrane-bits",
    type=int,
    help="The width of potentials, 4 to 24.  [default: the narrowest that keeps the results]",
)
@click.option(
    "--faults",
    help="Faults to apply after quantisation, such as saf:0.3, or a map file.  [default: none]",
)
@click.option("--seed", type=int, default=0, show_default=True, help="The fault map's seed.")
@json_option
def command(file: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Quantise a trained network in NIR format to a model."""
    result = hwgen.import_network(file, out, **options)
    print_result(result, as_json, str(result))

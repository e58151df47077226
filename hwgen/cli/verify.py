"""`hwgen verify`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from hwgen.cli.output import json_option, print_result

if TYPE_CHECKING:
    from hwgen.builds.verification.formal.proofs import FormalVerification
    from hwgen.builds.verification.verify import Verification


@click.command("verify")
@click.argument("build_directory", type=click.Path(path_type=Path))
@click.option("--data", help="Simulate the test split of this data set: a name or a path.")
@click.option(
    "--density", type=float, help="Simulate random input, with this fraction of it non-zero."
)
@click.option(
    "--samples",
    type=int,
    help="Simulate this many samples.  [default: the whole test split, or 100 random ones; 4 with "
    "--waves or with a simulator other than verilator]",
)
@click.option(
    "--sim",
    type=click.Choice(["verilator", "icarus", "cocotb", "ghdl"]),
    help="Choose the simulator. icarus runs as Verilog-2005 and as SystemVerilog; cocotb and ghdl "
    "also test stalls, resets and registers.  [default: verilator, or ghdl for VHDL]",
)
@click.option(
    "--waves",
    is_flag=False,
    flag_value="",
    metavar="[FILE.vcd]",
    help="Write waveforms to this file.  [default name: BUILD_DIRECTORY/waves.vcd]",
)
@click.option("--stalls", default=0.0, help="Stall each stream on this fraction of cycles.")
@click.option("--seed", default=0, help="Seed the random input and the stalls.")
@click.option(
    "--formal",
    is_flag=True,
    help="Do not simulate; prove the AXI handshakes, FIFOs, width converters and ECC.",
)
@json_option
def command(
    build_directory: Path, waves: str | Path | None, as_json: bool, **options: object
) -> None:
    """Simulate a build's RTL, and compare every layer with the integer reference.

    Without --data or --density, a Fashion-MNIST model is run on the embedded sample, and any other
    model on random input.
    """
    from hwgen.builds.verification.formal.proofs import FormalVerification, ProofFailure
    from hwgen.builds.verification.verify import Mismatch, verify

    if waves == "":
        waves = build_directory / "waves.vcd"
    try:
        result = verify(build_directory, waves=waves, **options)  # type: ignore[call-overload]
    except (Mismatch, ProofFailure) as error:
        if as_json:
            print_result(error.verification, as_json, "")
        raise
    if isinstance(result, FormalVerification):
        lines = _describe_proofs(result)
    else:
        lines = _describe_simulation(result) + ([f"waves       {waves}"] if waves else [])
    print_result(result, as_json, "\n".join(lines))


def _describe_proofs(result: "FormalVerification") -> list[str]:
    lines = [f"  {p.block:<16}{p.module}, by {p.method}" for p in result.proofs]
    return [f"Proved {result.proved} blocks for every reachable state:", *lines]


def _describe_simulation(result: "Verification") -> list[str]:
    language = {"verilog": "Verilog", "vhdl": "VHDL"}[result.hdl]
    lines = [
        f"samples     {result.samples:,} ({result.stimulus})",
        f"simulated   the {language}, with --sim {result.simulator}",
        f"mismatches  {result.mismatches}, over {result.sites} tensors per sample",
    ]
    if result.accuracy is not None:
        lines.append(f"accuracy    {result.accuracy:.2%}")
    if result.cycles_per_sample is not None:
        lines.append(
            f"interval    {result.cycles_per_sample:,.1f} cycles per sample, "
            f"{result.cycles_per_step:,.1f} per step"
        )
    return [*lines, f"latency     {result.latency_cycles:,} cycles"]

"""`hwgen campaign`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result

if TYPE_CHECKING:
    from hwgen.experiments.campaigns.campaign import Campaign

_RATE_LABELS = {"masked": "Masked", "sdc": "Non-critical SDC", "sdc1": "SDC-1", "hang": "Hangs"}


@click.command("campaign")
@click.argument("model", metavar="MODEL|BUILD_DIRECTORY")
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="The directory for the report, the tables and the journal.",
)
@click.option("--data", help="The test data: a name, a directory or a file.  [default: sample]")
@click.option("--samples", type=int, help="Use a class-balanced subset of this many test samples.")
@click.option(
    "--targets",
    help="Strike only these, joined by commas: weight, mask, bias, gain, shift, zero_point, leak, "
    "threshold, reset, guard_low, guard_high, membrane, spike, check, padding, control, pipeline, "
    "buffer.  [default: every stored bit]",
)
@click.option(
    "--kind",
    help="The fault kinds, joined by commas: stuck-at-0, stuck-at-1, flip, dead, saturated.  "
    "[default: the first three]",
)
@click.option("--step", type=int, help="Make each fault last only for this step; the first is 0.")
@click.option(
    "--margin", type=float, help="The margin of error that sets the sample size.  [default: 0.01]"
)
@click.option(
    "--confidence",
    default=0.99,
    show_default=True,
    help="The confidence level of the margin and of the intervals.",
)
@click.option("--exhaustive", is_flag=True, help="Run every fault instead of a sample.")
@click.option(
    "--fault-list", type=click.Path(path_type=Path), help="Run the faults that this CSV file lists."
)
@click.option("--seed", default=0, show_default=True, help="The seed of the fault sample.")
@click.option(
    "--fit-per-mbit",
    type=float,
    help="The upset rate behind FIT and MTBF, per 10^9 hours and 10^6 bits.  [default: 20]",
)
@click.option(
    "--tolerance",
    type=float,
    help="For regression, the largest change of a prediction that is not an SDC-1.  "
    "[default: the model's RMSE]",
)
@click.option(
    "--rtl",
    default=0,
    metavar="N",
    help="Replay N of the faults in Verilator, and fail if the RTL differs.",
)
@click.option(
    "--float32",
    metavar="spiking|twin",
    help="Train the layer list MODEL in float32, with spikes or with ReLUs, and strike that.",
)
@click.option("--steps", type=int, help="With --float32, the time steps per sample.")
@click.option("--epochs", type=int, help="With --float32, the epochs of training.")
@click.option("--jobs", type=int, help="The number of processes.  [default: one per core]")
@click.option("--cluster", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
@json_option
def command(model: str, out: Path, as_json: bool, **options: Any) -> None:
    """Inject faults one at a time, measure failure rates, and rank what to harden.

    A model stands for its default build. In a build directory the flip-flops, FIFOs and line
    buffers are struck too, in Verilator. After an interrupt, the same command resumes.
    """
    result = hwgen.campaign(model, out, **{k: v for k, v in options.items() if v is not None})
    print_result(result, as_json, "\n".join(_format_result(result)))


def _format_result(result: "Campaign") -> list[str]:
    from hwgen.experiments.campaigns.report import format_mtbf

    lines = [
        f"Struck {result.bits:,} bits of {result.design}",
        f"Simulated {result.faults:,} of {result.population:,} {result.arithmetic} faults on "
        f"{result.samples:,} samples in {result.seconds:.1f} s",
    ]
    for name, label in _RATE_LABELS.items():
        low, high = result.intervals[name]
        interval = f"  ({low:.4%} to {high:.4%})" if low < high else ""
        lines.append(f"  {label:<17}{getattr(result, name):>9.4%}{interval}")
    if result.protection != "none":
        lines.append(f"Faults detected: {result.detected:.2%}, corrected: {result.corrected:.2%}")
    for rates in filter(None, (result, result.unprotected)):
        if rates.fit is not None:
            area = "" if rates.area is None else f", estimated area {rates.area:,}"
            lines.append(
                f"Protection {rates.protection}: {rates.fit:.3g} FIT ({rates.silent_fit:.3g} "
                f"undetected) at {result.fit_per_mbit:g} FIT/Mbit, "
                f"MTBF {format_mtbf(rates.mtbf_hours)}{area}"
            )
    if result.harden:
        sites = (f"{row['layer']} {row['target']} ({row['sdc1']:.2%})" for row in result.harden[:3])
        lines.append(f"Most critical without protection (SDC-1 per fault): {', '.join(sites)}")
    if result.rtl_faults is not None:
        lines.append(f"Replayed {result.rtl_faults:,} faults in RTL, with no mismatch")
    return [*lines, f"Wrote {result.report}"]

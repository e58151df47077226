"""What a protection mode gains against single upsets, and what it costs.

Builds the model, strikes the build with bit flips, and prints its rates beside those of the same
design without protection, as Markdown. With `--ranked`, a campaign on the default build first
ranks the bits and the state for `auto`.
"""

import argparse
import tempfile
from pathlib import Path

import hwgen


def format_row(rates):
    cells = (
        rates.protection,
        f"{rates.bits:,}",
        f"{rates.area:,}",
        rates.bram18,
        *(f"{1e6 * rate:.3g}" for rate in (rates.sdc, rates.sdc1, rates.intervals["sdc1"][1])),
        f"{1e6 * rates.hang:.3g}",
        *(f"{fit:.3g}" for fit in (rates.fit, rates.intervals["fit"][1], rates.silent_fit)),
    )
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--protect", choices=("detect", "auto", "full"), required=True)
    parser.add_argument("--ranked", action="store_true")
    parser.add_argument("--data", default="sample")
    parser.add_argument("--samples", type=int, help="test samples; default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--margin", type=float)
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--rtl", type=int, default=100, help="parameter faults to replay in RTL")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, help="a directory that keeps the build and the reports")
    options = vars(parser.parse_args())
    model, protect, rtl = options.pop("model"), options.pop("protect"), options.pop("rtl")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, ranking = options.pop("out") or Path(temporary_directory), None
        if options.pop("ranked"):
            ranking = directory / "ranking"
            hwgen.build(model, directory / "default")
            hwgen.campaign(directory / "default", ranking, kind="flip", **options)
        hwgen.build(model, directory / "design", protect=protect, campaign=ranking)
        result = hwgen.campaign(
            directory / "design", directory / "faults", kind="flip", rtl=rtl, **options
        )
    print(
        "| Protection | Bits | Area | Block RAMs | SDC, ppm | SDC-1, ppm | Its upper limit "
        "| Hangs, ppm | FIT | Its upper limit | Undetected FIT |"
    )
    print(format_row(result.unprotected), format_row(result), sep="\n")
    print(
        f"{result.faults:,} flips on {result.samples:,} samples in {result.seconds:.0f} s; "
        f"{result.rtl_faults} replayed in RTL, of which {result.rtl_faults_with_effect} have an "
        f"effect without protection and {result.rtl_faults_reported} were reported"
    )


if __name__ == "__main__":
    main()

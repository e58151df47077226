"""A campaign's CSV files."""

from collections.abc import Iterator
from pathlib import Path

from hwgen.data.csv_tables import write_table
from hwgen.experiments.campaigns.faults import KINDS, PERMANENT
from hwgen.experiments.campaigns.results import CampaignResults
from hwgen.experiments.campaigns.statistics import FaultGroup

FAULTS_FILE, SUMMARY_FILE, HARDEN_FILE = "faults.csv", "summary.csv", "harden.csv"
REPORT_FILE = "report.html"
OUTPUT_FILES = (FAULTS_FILE, SUMMARY_FILE, HARDEN_FILE, REPORT_FILE)

_GROUP_KEYS = ("layer", "target", "bit", "kind")
_GROUPINGS = (
    (),
    ("layer",),
    ("target",),
    ("bit",),
    ("kind",),
    ("layer", "target"),
    ("target", "bit"),
    ("target", "kind"),
)
_BLOCK_ROWS = 1 << 16


def write_tables(output_directory: Path, results: CampaignResults) -> None:
    metric_column = "squared_error" if results.model.is_regression else "right"
    fault_header = (
        *("layer", "node", "target", "index", "bit", "kind", "step", "stands_for"),
        *("masked", "sdc", "sdc1", metric_column, "hang", "detected", "corrected", "signal"),
    )
    write_table(output_directory / FAULTS_FILE, fault_header, _list_fault_rows(results))
    group_header = (
        *("faults", "population"),
        *(f"{rate}{end}" for rate in ("masked", "sdc", "sdc1") for end in ("", "_low", "_high")),
        *(results.metric_name, "hang", "hang_low", "hang_high", "detected", "corrected"),
    )
    summary_rows = [
        [
            " and ".join(keys) or "all",
            *map(group.key.get, _GROUP_KEYS),
            *_list_rates(results, group),
        ]
        for keys in _GROUPINGS
        for group in results.shipped.statistics.group_by(*keys)
    ]
    write_table(output_directory / SUMMARY_FILE, ["by", *_GROUP_KEYS, *group_header], summary_rows)
    harden_header = (
        *("layer", "node", "target", "bit", "bits", "cumulative_bits", "cumulative_sdc1"),
        *(*group_header[:-2], "field"),
    )
    harden_rows = [
        [
            *(row.site.layer, row.site.node, row.site.target, row.bit, row.bit_count),
            *map(_round_fraction, (row.cumulative_bits, row.cumulative_sdc1)),
            *_list_rates(results, row.group)[:-2],
            row.site.field,
        ]
        for row in results.unprotected.statistics.ranking
    ]
    write_table(output_directory / HARDEN_FILE, harden_header, harden_rows)


def _list_rates(results: CampaignResults, group: FaultGroup) -> list[float]:
    rates = [*group.masked, *group.sdc, *group.sdc1, results.convert_metric(group.metric)]
    rates += (*group.hang, group.detected, group.corrected)
    return [group.fault_count, round(group.population), *map(_round_fraction, rates)]


def _round_fraction(fraction: float) -> float:
    return float(f"{fraction:.7g}")


def _list_fault_rows(results: CampaignResults) -> Iterator[tuple]:
    statistics = results.shipped.statistics
    outcomes, counts = statistics.outcomes, statistics.sample_counts
    metric_sums = statistics.metric * outcomes["samples"] + outcomes["metric_change"]
    if not results.model.is_regression:
        metric_sums = metric_sums.round().clip(0, outcomes["samples"]).astype(int)
    arrays = (
        *(statistics.fault_list.weights.round(4), counts["masked"], counts["sdc"], counts["sdc1"]),
        *(
            metric_sums,
            counts["hang"],
            *(outcomes[n].view("u1") for n in ("detected", "corrected")),
        ),
    )
    names = [(site.layer, site.node, site.target_name) for site in statistics.sites]
    for start in range(0, len(outcomes), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        faults = statistics.fault_list.faults[block]
        signals = results.shipped.design.name_signals(faults)
        rows = zip(
            faults.tolist(), *(array[block].tolist() for array in arrays), signals, strict=True
        )
        for (site, index, bit, kind, step), *cells in rows:
            yield *names[site], index, bit, KINDS[kind], None if step == PERMANENT else step, *cells

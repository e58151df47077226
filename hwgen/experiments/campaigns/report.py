"""A campaign's report: the design, its failure rates, where they come from, and what to harden."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from markupsafe import Markup

from hwgen.experiments.campaigns.plots import (
    plot_hardening_curve,
    plot_rates_by_bit,
    plot_rates_by_target,
)
from hwgen.experiments.campaigns.results import CampaignResults, DesignResult
from hwgen.experiments.campaigns.statistics import (
    MIN_RANKED_FAULTS,
    CampaignStatistics,
    FailureRates,
    Rate,
)
from hwgen.experiments.campaigns.tables import FAULTS_FILE, HARDEN_FILE, SUMMARY_FILE
from hwgen.html import render_bar, render_headlines, render_page, render_section, render_table
from hwgen_common.files import write_atomically

_MAX_RANKING_ROWS = 25
_HOURS_PER_YEAR = 8766

Section = list[Markup | str]


def write_report(path: Path, results: CampaignResults) -> None:
    statistics, rates = results.shipped.statistics, results.shipped.failure_rates
    total = statistics.total
    headlines: dict[str, object] = {
        "SDC-1: critical errors": _format_percent(total.sdc1.value),
        "Non-critical SDC": _format_percent(total.sdc.value),
        "Hangs": _format_percent(total.hang.value),
        "Masked": _format_percent(total.masked.value),
    }
    if rates:
        headlines |= {"FIT": rates.fit.value, "MTBF": format_mtbf(rates.mtbf_hours)}
    sections = [
        render_headlines(headlines),
        render_section("Design", *_describe_design(results)),
        render_section("Method", *_describe_method(results)),
        render_section("What to harden", *_describe_ranking(results.unprotected.statistics)),
        render_section(
            "By target", plot_rates_by_target(statistics), _tabulate_groups(statistics, "target")
        ),
    ]
    if bit_plot := plot_rates_by_bit(results.unprotected.statistics):
        caption = "SDC-1 of each bit without protection. Bit 0 is the lowest; lines are intervals."
        sections.append(render_section("By bit", caption, bit_plot))
    for keys in (["kind"], ["layer"], ["layer", "target"]):
        sections.append(
            render_section(f"By {' and '.join(keys)}", _tabulate_groups(statistics, *keys))
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(render_page("Fault-injection campaign", *sections), "utf-8")


def format_mtbf(hours: float | None) -> str:
    if hours is None:
        return "no failure observed"
    years = hours / _HOURS_PER_YEAR
    return f"{hours:,.1f} hours" if years < 1 else f"{years:,.{1 if years < 100 else 0}f} years"


def _describe_design(results: CampaignResults) -> Section:
    shipped, design = results.shipped, results.shipped.design
    text = f"The campaign struck {design.description}."
    if design.plan is None:
        text += (
            " These are not the bits of a build, which folds constant parameters into logic, "
            "narrows the others and adds masks and check bits."
        )
    elif not any(site.is_state for site in design.sites):
        text += (
            " Its flip-flops, FIFOs and line buffers were not struck: a campaign on a build "
            "directory, with the kind flip and no step, strikes those too."
        )
    columns = {f"protect={design.protection}" if design.plan else "Design": shipped}
    if results.unprotected is not shipped:
        columns["protect=none"] = results.unprotected

    def describe_rates(format_rates: Callable[[FailureRates], object]) -> Callable:
        return lambda result: result.failure_rates and format_rates(result.failure_rates)

    def describe_resource(name: str) -> Callable:
        return lambda result: getattr(result.design.resources, name, None)

    rows: dict[str, Callable[[DesignResult], object]] = {
        "Bits at the struck sites": lambda result: result.statistics.bit_count,
        "Area (LUTs + 100 × DSPs), estimated": lambda result: result.design.area,
        "Flip-flops, estimated": describe_resource("ffs"),
        "18-kbit block RAMs, estimated": describe_resource("bram18"),
        "UltraRAMs, estimated": describe_resource("urams"),
        "SDC-1": lambda result: _format_percent(result.statistics.total.sdc1.value),
        "Hangs": lambda result: _format_percent(result.statistics.total.hang.value),
        "Faults detected": lambda result: _format_percent(result.statistics.total.detected),
        "Faults corrected": lambda result: _format_percent(result.statistics.total.corrected),
        "FIT": describe_rates(lambda rates: rates.fit.value),
        "FIT, upper confidence limit": describe_rates(lambda rates: rates.fit.high),
        "FIT of undetected failures": describe_rates(lambda rates: rates.silent_fit),
        "MTBF": describe_rates(lambda rates: format_mtbf(rates.mtbf_hours)),
    }
    cells = [[label, *map(describe, columns.values())] for label, describe in rows.items()]
    section: Section = [
        text,
        render_table(["", *columns], [row for row in cells if row[1] is not None]),
    ]
    if shipped.failure_rates:
        section.append(
            f"FIT is the number of failures per 10⁹ hours at {results.fit_per_mbit:g} upsets per "
            "10⁹ hours and Mbit. A failure is a flipped bit that gives any test sample an SDC-1, "
            "or hangs the core. Upsets in an FPGA's configuration memory are not included."
        )
    return section


def _describe_method(results: CampaignResults) -> Section:
    statistics, selection = results.shipped.statistics, results.selection
    total, tolerance = statistics.total, results.model.tolerance
    if selection.fault_list is not None:
        sampling = f"They are those of {selection.fault_list.name}, so the rates are exact."
    elif total.fault_count == round(total.population):
        sampling = "Every fault was run, so the rates are exact for these samples."
    else:
        sampling = (
            f"They were drawn from {total.population:,.0f} with seed {selection.seed}, and the "
            f"rates are weighted to represent them all. SDC-1 lies within "
            f"{_format_interval(total.sdc1)} at {100 * statistics.confidence:g} % confidence, for "
            "these samples."
        )
    if selection.step is not None:
        sampling += f" Each fault lasts only for step {selection.step}."
    fault_free, faulty = map(results.convert_metric, (statistics.metric, total.metric))
    if tolerance is None:
        outcomes = (
            "A fault is masked if the class and its score are unchanged, a non-critical SDC if "
            f"only the score changes, and an SDC-1 if the class changes. Accuracy is "
            f"{fault_free:.2%} without a fault, and {faulty:.2%} on average with one."
        )
    else:
        outcomes = (
            f"A fault is masked if the predictions are unchanged, and an SDC-1 if one moves by "
            f"more than {tolerance:.4g}. The RMSE is {fault_free:.4g} without a fault, and "
            f"{faulty:.4g} on average with one."
        )
    section: Section = [
        f"{total.fault_count:,} faults were simulated one at a time, on {results.sample_count:,} "
        f"samples. {sampling}",
        f"A rate is a fraction of (fault, sample) pairs. {outcomes} The data is in {SUMMARY_FILE}, "
        f"{HARDEN_FILE} and {FAULTS_FILE}.",
    ]
    is_state = np.array([site.is_state for site in statistics.sites])
    if len(upsets := statistics.outcomes[is_state[statistics.fault_list.faults["site"]]]):
        section.append(
            f"{len(upsets):,} of the faults are single upsets of state in the RTL under Verilator, "
            "each on a random cycle of a short stream. One that corrupts more than one result or "
            "hangs the core is taken to affect all the remaining samples too."
        )
    if replay := results.replay:
        section.append(
            f"{replay.fault_count:,} faults were replayed in the RTL, and all gave the predicted "
            f"outputs and error reports. {replay.with_effect:,} of them change an output without "
            f"protection, and the hardware reported {replay.reported:,}."
        )
    return section


def _describe_ranking(statistics: CampaignStatistics) -> Section:
    ranking = [candidate for candidate in statistics.ranking if candidate.group.critical]
    rule = f"A row is one bit of every word, and needs at least {MIN_RANKED_FAULTS} faults."
    if not ranking:
        return [f"No row had an SDC-1 or a hang. {rule}"]
    rows = [
        [
            *(candidate.site.node, candidate.site.target, candidate.bit, candidate.bit_count),
            candidate.group.fault_count,
            _format_percent(candidate.group.sdc1.value),
            _format_interval(candidate.group.sdc1),
            _format_percent(candidate.group.hang.value),
            _format_percent(candidate.cumulative_bits),
            render_bar(candidate.cumulative_sdc1, _format_percent(candidate.cumulative_sdc1)),
        ]
        for candidate in ranking[:_MAX_RANKING_ROWS]
    ]
    header = ["Node", "Target", "Bit", "Stored bits", "Faults", "SDC-1", "Interval", "Hangs"]
    half = next(
        (candidate for candidate in ranking if candidate.cumulative_sdc1 >= 0.5), ranking[-1]
    )
    return [
        f"Without protection, the most critical {_format_percent(half.cumulative_bits)} of the "
        f"bits cause an estimated {_format_percent(half.cumulative_sdc1)} of SDC-1. {rule} The "
        "order of rows whose intervals overlap is uncertain; an exhaustive campaign on their "
        "targets settles it.",
        plot_hardening_curve(ranking),
        render_table([*header, "Cumulative bits", "Cumulative SDC-1"], rows),
    ]


def _tabulate_groups(statistics: CampaignStatistics, *keys: str) -> Markup:
    total_sdc1 = statistics.total.sdc1.value * statistics.total.population or 1
    rows = []
    for group in statistics.group_by(*keys):
        rates = (group.masked.value, group.sdc.value, group.sdc1.value)
        reports = (group.hang.value, group.detected, group.corrected)
        fraction = group.sdc1.value * group.population / total_sdc1
        rows.append(
            [
                *(*group.key.values(), group.fault_count, *map(_format_percent, rates)),
                *(_format_interval(group.sdc1), *map(_format_percent, reports)),
                render_bar(fraction, _format_percent(fraction)),
            ]
        )
    header = ["Faults", "Masked", "SDC", "SDC-1", "Interval", "Hangs", "Detected", "Corrected"]
    return render_table([*map(str.capitalize, keys), *header, "Fraction of all SDC-1"], rows)


def _format_percent(fraction: float) -> str:
    return f"{_format_digits(fraction)}\N{NO-BREAK SPACE}%"


def _format_interval(rate: Rate) -> str:
    if rate.low == rate.high:
        return "exact"
    low = rate.low if rate.low > rate.high / 1000 else 0
    return f"{_format_digits(low)} to {_format_percent(rate.high)}"


def _format_digits(fraction: float) -> str:
    if fraction > 0.1:
        return f"{100 * fraction:.{2 if 0.999 < fraction < 0.99995 else 1}f}"
    return np.format_float_positional(round(100 * fraction, 6), 2, fractional=False, trim="-")

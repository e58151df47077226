"""The plots of a campaign's report."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hwgen.experiments.campaigns.sites import OVERHEAD_TARGETS
from hwgen.experiments.campaigns.statistics import (
    CampaignStatistics,
    FaultGroup,
    HardeningCandidate,
)
from hwgen.plots import create_figure, render_inline_svg

_PERCENT_FORMATTER = FuncFormatter(lambda fraction, _: f"{100 * fraction:g} %")


def plot_hardening_curve(ranking: Sequence[HardeningCandidate]) -> Markup:
    with create_figure(8, 3) as figure:
        figure.set_layout_engine(None)  # fitting the layout takes longer than a small campaign
        figure.subplots_adjust(0.1, 0.17, 0.98, 0.97)
        axes = figure.subplots()
        axes.plot(*np.transpose([(c.cumulative_bits, c.cumulative_sdc1) for c in ranking]), ".-")
        axes.set(xscale="log", ylim=(0, 1.03), xlabel="Bits protected", ylabel="SDC-1 removed")
        axes.xaxis.set_major_formatter(_PERCENT_FORMATTER)
        axes.yaxis.set_major_formatter(_PERCENT_FORMATTER)
        axes.minorticks_off()
        return render_inline_svg(figure)


def plot_rates_by_target(statistics: CampaignStatistics) -> Markup:
    groups = statistics.group_by("target", "kind")
    targets = list(dict.fromkeys(group.key["target"] for group in groups))
    kinds = list(dict.fromkeys(group.key["kind"] for group in groups))
    with create_figure(9, 3.4) as figure:
        figure.set_layout_engine(None)
        figure.subplots_adjust(0.09, 0.1, 0.99, 0.88)
        axes, width = figure.subplots(), 0.8 / len(kinds)
        for number, kind in enumerate(kinds):
            members = [group for group in groups if group.key["kind"] == kind]
            columns = np.array([targets.index(group.key["target"]) for group in members])
            _draw_bars(axes, columns + (number + 0.5) * width - 0.4, members, width, str(kind))
        axes.set_xticks(range(len(targets)), list(map(str, targets)))
        axes.set_ylabel("SDC-1")
        figure.legend(loc="upper center", ncols=len(kinds))
        return render_inline_svg(figure)


def plot_rates_by_bit(statistics: CampaignStatistics) -> Markup | None:
    """None if no target that was struck has words of more than one bit."""
    wide_targets = {site.target for site in statistics.sites if site.bits > 1}
    by_target: dict[str | int, list[FaultGroup]] = {}
    for group in statistics.group_by("target", "bit"):
        if group.key["target"] in wide_targets.difference(OVERHEAD_TARGETS):
            by_target.setdefault(group.key["target"], []).append(group)
    if not by_target:
        return None
    column_count = min(len(by_target), 4 if len(by_target) > 6 else 3)
    row_count = -(-len(by_target) // column_count)
    with create_figure(9, 2.1 * row_count) as figure:
        figure.set_layout_engine(None)
        bottom, top = 0.12 / row_count, 1 - 0.14 / row_count
        figure.subplots_adjust(0.08, bottom, 0.99, top, wspace=0.42, hspace=0.45)
        for number, (target, groups) in enumerate(by_target.items(), 1):
            axes = figure.add_subplot(row_count, column_count, number, title=target)
            _draw_bars(axes, np.array([group.key["bit"] for group in groups]), groups)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        return render_inline_svg(figure)


def _draw_bars(
    axes: Axes, positions: np.ndarray, groups: list[FaultGroup], width: float = 0.8, label: str = ""
) -> None:
    """Intervals are clipped at the top, where one from few faults would flatten every bar."""
    values, lows, highs = np.transpose([group.sdc1 for group in groups])
    axes.bar(positions, values, width, label=label)
    axes.vlines(positions, lows, highs * (values > 0), color="#555", linewidth=0.7)
    tallest = max(bar.get_height() for bars in axes.containers for bar in bars)
    axes.set_ylim(0, min(1.5 * tallest, 1) or 0.01)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_PERCENT_FORMATTER)
    axes.grid(visible=False, axis="x")

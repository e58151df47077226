"""A sweep's plot of the test metric against the fault ratio."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer

from hwgen.experiments.sweeps.results import Row
from hwgen.faults import parse_faults
from hwgen.html import PALETTE
from hwgen.plots import create_figure, render_svg
from hwgen_common.files import write_atomically

_MARKERS = "os^Dv<>PX"  # one more than the colours, so that no two of 72 lines look alike
_LEGEND_ROWS = 24
_UNSEEN_SERIES = {"unseen_": "unseen maps", "calibrated_": "unseen maps, calibrated"}


class PlotPoint(NamedTuple):
    fault_ratio: float
    value: float
    interval: float | None


def write_plot(path: Path, rows: list[Row], varied: list[str]) -> None:
    panel_rows = defaultdict(list)
    for row in rows:
        panel_rows[row["data"], _get_metric(row)].append(row)
    panels = {key: group_lines(members, varied) for key, members in panel_rows.items()}
    line_count = max(map(len, panels.values()))
    column_count = math.ceil(line_count / _LEGEND_ROWS)
    label_width = 0.8 + 0.08 * max(len(label) for lines in panels.values() for label in lines)
    height, seeds = max(4, 0.25 * line_count / column_count), rows[0]["seeds"]
    subtitle = f"mean of {seeds} seeds, with 95 % intervals" if seeds > 1 else "one seed"
    with create_figure(6 + column_count * label_width, height * len(panels)) as figure:
        grid = figure.subplots(len(panels), squeeze=False).flat
        for axes, ((name, metric), lines) in zip(grid, panels.items(), strict=True):
            scale = 100 if metric == "accuracy" else 1
            handles = [_draw_line(axes, *entry, scale) for entry in enumerate(lines.values())]
            axes.set(xlabel="Fault ratio, %", ylabel="Integer test RMSE", ylim=(0, None))
            if metric == "accuracy":
                axes.set(ylabel="Integer test accuracy, %", ylim=(0, 100))
            axes.set_title(f"{Path(name).name}: {subtitle}", fontsize=11)
            axes.legend(handles, lines, loc="upper left", bbox_to_anchor=(1, 1), ncols=column_count)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(render_svg(figure), encoding="utf-8")


def group_lines(rows: Iterable[Row], varied: list[str]) -> dict[str, list[PlotPoint]]:
    """The points that differ only in their fault ratio, by label. Each starts at no faults."""
    methods: dict[str, dict[str, list[PlotPoint]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        metric = _get_metric(row)
        settings = [
            str(row[name]) if name in ("mitigation", "model", "encoder") else f"{name} {row[name]}"
            for name in varied
            if name not in ("data", "faults", "unseen_faults")
        ]
        point = PlotPoint(row["fault_ratio"], row[metric], row["interval"])
        methods[", ".join(settings)][_get_fault_family(row["faults"])].append(point)
        # Against other ratios than its own, each trained model has a line to itself.
        origin = [f"trained for {row['faults']}"] * ({"faults", "unseen_faults"} <= set(varied))
        for prefix, label in _UNSEEN_SERIES.items() if "unseen_faults" in row else ():
            point = PlotPoint(row["unseen_ratio"], row[prefix + metric], row[f"{prefix}interval"])
            method = ", ".join([*settings, *origin, label])
            methods[method][_get_fault_family(row["unseen_faults"])].append(point)
    lines = {}
    for method, families in methods.items():
        fault_free = families.pop("none") if len(families) > 1 and "none" in families else []
        for family, points in families.items():
            label = ", ".join(filter(None, [method, family * (len(families) > 1 or not method)]))
            lines[label] = sorted(dict.fromkeys(fault_free + points), key=lambda p: p.fault_ratio)
    return lines


def _get_metric(row: Row) -> str:
    return "rmse" if "rmse" in row else "accuracy"


def _get_fault_family(faults: str) -> str:
    """The specification without its ratio."""
    spec = parse_faults(faults)
    if spec.path or spec.ratio_range or len(spec.ratios) > 1:
        return faults
    return ":".join([spec.kind, *faults.split(":")[2:]])


def _draw_line(axes: Axes, number: int, line: list[PlotPoint], scale: float) -> ErrorbarContainer:
    ratios, values, intervals = np.array(line, float).T
    return axes.errorbar(
        100 * ratios,
        scale * values,
        scale * intervals,
        color=PALETTE[number % len(PALETTE)],
        marker=_MARKERS[number % len(_MARKERS)],
        linestyle="-" if number < len(PALETTE) else "--",
        markersize=4,
        capsize=3,
    )

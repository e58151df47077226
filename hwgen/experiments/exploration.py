"""`hwgen.explore`: the Pareto front of a model's area, memory, throughput and latency."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from hwgen.builds.options import BuildOptions
from hwgen.data.csv_tables import write_table
from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board, load_board
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen.html import render_page, render_section, render_table
from hwgen.network.model import Model
from hwgen.plots import create_figure, render_inline_svg
from hwgen.progress import progress
from hwgen_common.files import (
    HTML_FILE_TYPE,
    check_output_file,
    create_csv_file_type,
    write_bytes_atomically,
)
from hwgen_common.formats.manifest import FaultMasks
from hwgen_common.formats.memory_records import Protection

TABLE_FILE, PAGE_FILE = "designs.csv", "designs.html"
_SLOWEST_TARGET = 1e12
_REFINEMENT_COUNT = 3
_BRAM18_KBIT, _URAM_KBIT = 18, 288


@dataclass(frozen=True)
class DesignPoint:
    """The planner's estimates for the design that `build` makes with `target_cycles`."""

    target_cycles: int
    cycles_per_sample: float
    samples_per_second: float
    latency_cycles: float
    area: int
    memory_kbit: int
    luts: int
    dsps: int
    bram18: int
    urams: int

    @property
    def costs(self) -> tuple[float, ...]:
        return self.area, self.memory_kbit, self.cycles_per_sample, self.latency_cycles

    def dominates(self, other: "DesignPoint") -> bool:
        pairs = zip(self.costs, other.costs, strict=True)
        return self.costs != other.costs and all(own <= cost for own, cost in pairs)


@dataclass(frozen=True)
class Exploration:
    """`points` is the Pareto front, from the slowest design to the fastest."""

    path: Path
    board: str
    points: list[DesignPoint]


def explore(
    model: Model | str | Path,
    out: str | Path,
    *,
    board: str | Path | Board = "generic",
    fault_masks: FaultMasks = "rom",
    protect: Protection = "detect",
) -> Exploration:
    """Plan `model` at every rate that fits `board`, and write a table and plots to `out`."""
    out, header = Path(out), [field.name for field in fields(DesignPoint)]
    check_output_file(out / TABLE_FILE, create_csv_file_type("a table of designs", header), [model])
    check_output_file(out / PAGE_FILE, HTML_FILE_TYPE, [model])
    model, board = Model.load(model), load_board(board)
    plans = progress(_search_targets(model, board, fault_masks, protect), "planning")
    summaries = (_summarize(target, plan, board) for target, plan in plans)
    candidates = {point.costs: point for point in summaries}
    points = [
        point
        for point in candidates.values()
        if not any(other.dominates(point) for other in candidates.values())
    ]
    points.sort(key=lambda point: -point.cycles_per_sample)
    write_table(out / TABLE_FILE, header, map(astuple, points))
    write_bytes_atomically(out / PAGE_FILE, _render_front(points, header, board).encode())
    return Exploration(out, board.name, points)


def _search_targets(
    model: Model, board: Board, fault_masks: FaultMasks, protect: Protection
) -> Iterator[tuple[int, Plan]]:
    """Halve the target until no design fits, and then bisect towards the fastest one."""

    def plan_target(target: float) -> Plan:
        options = BuildOptions(fault_masks=fault_masks, protect=protect, target_cycles=target)
        return options.create_plan(model, board)

    cycles = plan_target(_SLOWEST_TARGET).estimate_cycles()
    # The search aims below its target, so the smallest design needs some slack.
    feasible, infeasible, refinements = 4 * cycles, None, 0
    while refinements <= _REFINEMENT_COUNT:
        target = math.floor(math.sqrt(feasible * infeasible) if infeasible else feasible / 2)
        try:
            plan = plan_target(target)
        except HwgenError:
            infeasible = max(target, 1)
        else:
            feasible = target
            yield target, plan
        refinements += infeasible is not None


def _summarize(target: int, plan: Plan, board: Board) -> DesignPoint:
    resources = estimate_plan_resources(plan).to_resources(board.family)
    cycles = plan.estimate_cycles()
    return DesignPoint(
        target_cycles=target,
        cycles_per_sample=round(cycles, 1),
        samples_per_second=round(board.clock_mhz * 1e6 / cycles, 1),
        latency_cycles=round(plan.estimate_latency(), 1),
        area=resources.area,
        memory_kbit=_BRAM18_KBIT * resources.bram18 + _URAM_KBIT * resources.urams,
        luts=resources.luts,
        dsps=resources.dsps,
        bram18=resources.bram18,
        urams=resources.urams,
    )


def _render_front(points: list[DesignPoint], header: list[str], board: Board) -> str:
    rates = [point.samples_per_second for point in points]
    series: dict[str, list[float]] = {
        "Area: LUTs + 100 × DSPs": [point.area for point in points],
        "Block RAM and UltraRAM, kbit": [point.memory_kbit for point in points],
        "Latency, cycles": [point.latency_cycles for point in points],
    }
    with create_figure(11, 3.6) as figure:
        for axes, (label, values) in zip(figure.subplots(1, 3), series.items(), strict=True):
            axes.plot(rates, values, "o-")
            axes.set(xscale="log", yscale="log" if min(values) else "linear", title=label)
            axes.set_xlabel(f"Samples per second at {board.clock_mhz:g} MHz")
        plot = render_inline_svg(figure)
    section = render_section(
        "Pareto front",
        "No other planned design is as good as one of these in area, memory, throughput and "
        "latency at once. Every value is the planner's estimate. To build a design, give its "
        "target cycles to “hwgen build”, with the same board, fault masks and protection.",
        plot,
        render_table([name.replace("_", " ") for name in header], map(astuple, points)),
    )
    return render_page(f"Designs for {board.name}", section)

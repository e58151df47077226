"""`hwgen synth`: the FPGA resources and logic depth of a build's core, from Yosys."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict

from hwgen.builds.report.build_report import refresh_build_report
from hwgen.builds.results import store_result
from hwgen.builds.synthesis.hierarchy import (
    Modules,
    find_repeated_modules,
    schedule_rounds,
    share_memory_banks,
)
from hwgen.builds.synthesis.netlist import ModuleSummary
from hwgen.builds.synthesis.yosys import FAMILIES, synthesize_module
from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.records import Resources
from hwgen_sim.design import check_files, list_verilog_sources
from hwgen_sim.sources import read_modules

# Yosys's time is superlinear, so a design estimated above this is synthesised layer by layer.
MAX_WHOLE_DESIGN_LUTS = 20_000


class SynthesisMetrics(TypedDict):
    area: int
    luts: int
    ffs: int
    bram18: int
    urams: int
    dsps: int
    logic_levels: int
    critical_path_ns: float | None


@dataclass(frozen=True)
class Synthesis:
    """Synthesised by Yosys, not placed or routed. `layers` is set by a layer-by-layer run."""

    family: str
    area: int  # as `Resources.area`
    luts: int
    ffs: int
    bram18: int
    urams: int
    dsps: int
    logic_levels: int
    critical_path_ns: float | None  # cell delays from Yosys's `sta`; None for ECP5
    layers: dict[str, SynthesisMetrics] | None


def synth(
    build_directory: str | Path,
    *,
    family: str | None = None,
    by_layer: bool | None = None,
    jobs: int | None = None,
) -> Synthesis:
    """Synthesise the core in `build_directory`.

    `family` defaults to the board's, `by_layer` to true for a large design, and `jobs`, the number
    of Yosys processes, to the number of CPU cores.
    """
    build_directory = Path(build_directory)
    manifest = read_manifest(build_directory)
    family = family or manifest.family
    if family not in FAMILIES:
        raise HwgenError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}")
    if jobs is not None and jobs < 1:
        raise HwgenError(f"jobs must be at least 1, not {jobs}")
    if by_layer is None:
        by_layer = manifest.resources.luts > MAX_WHOLE_DESIGN_LUTS
    check_files(build_directory, manifest)
    modules: Modules = read_modules(list_verilog_sources(build_directory, manifest))
    names = {manifest.top, *(engine.module for engine in manifest.engines if by_layer)}
    if missing := sorted(names - modules.keys()):
        raise HwgenError(f"{build_directory} has no Verilog module {missing[0]}; build again")
    if by_layer:
        modules, banks = share_memory_banks(manifest.top, modules)
        names.update(banks, find_repeated_modules(manifest.top, modules))

    finished: dict[str, ModuleSummary] = {}
    with (
        ThreadPoolExecutor(jobs or os.cpu_count()) as pool,
        progress(None, "synthesising", total=len(names)) as bar,
    ):
        for batch in schedule_rounds(names, modules):
            run = partial(
                synthesize_module,
                modules=modules,
                memory_directory=build_directory / "mem",
                family=family,
                finished={**finished},
            )
            for name, summary in zip(batch, pool.map(run, batch), strict=True):
                finished[name] = summary
                bar.update()
    layers = {e.name: _get_metrics(finished[e.module]) for e in manifest.engines if by_layer}
    result = Synthesis(family, **_get_metrics(finished[manifest.top]), layers=layers or None)
    if store_result(build_directory, manifest, "synth", result):
        refresh_build_report(build_directory)
    return result


def _get_metrics(summary: ModuleSummary) -> SynthesisMetrics:
    luts, ffs, bram18, urams, dsps = (
        summary.resources.get(name, 0) for name in ("luts", "ffs", "bram18", "urams", "dsps")
    )
    return SynthesisMetrics(
        area=Resources(luts=luts, dsps=dsps).area,
        luts=luts,
        ffs=ffs,
        bram18=bram18,
        urams=urams,
        dsps=dsps,
        logic_levels=summary.logic_levels,
        critical_path_ns=summary.critical_path_ps / 1000 or None,
    )

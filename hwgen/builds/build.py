"""`hwgen build`: from a model to a build directory."""

import re
from dataclasses import dataclass
from pathlib import Path

from hwgen.builds.embedding.writer import write_embedding
from hwgen.builds.options import BuildOptions, PipelineLocation, check_choice
from hwgen.builds.project import write_project
from hwgen.builds.report.build_report import write_build_report
from hwgen.builds.verification.testbench import write_testbench
from hwgen.builds.writer import read_generated_files, write_core, write_manifest
from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board, load_board
from hwgen.network.model import Model
from hwgen_common.files import write_directory_atomically
from hwgen_common.formats.manifest import FaultMasks, Hdl
from hwgen_common.formats.memory_records import Protection, WeightStorage

# Legal in Verilog and in VHDL, which allows no doubled or trailing underscore.
_PREFIX = re.compile(r"[A-Za-z](_?[A-Za-z0-9]){0,31}")


@dataclass(frozen=True)
class Build:
    """Every value is the planner's estimate."""

    path: Path
    board: str
    luts: int
    ffs: int
    bram18: int
    urams: int
    dsps: int
    cycles_per_sample: float
    worst_cycles_per_sample: float
    samples_per_second: float
    latency_cycles: float
    operations_per_sample: int
    bottleneck: str
    notes: tuple[str, ...]


def build(
    model: Model | str | Path,
    out: str | Path,
    *,
    board: str | Path | Board = "generic",
    hdl: Hdl = "verilog",
    fault_masks: FaultMasks = "rom",
    protect: Protection = "detect",
    campaign: str | Path | None = None,
    weights: WeightStorage = "auto",
    target_cycles: float | None = None,
    target_latency: float | None = None,
    density: float | None = None,
    pipeline: PipelineLocation = "host",
    streaming: bool = False,
    prefix: str = "hwgen",
    force: bool = False,
) -> Build:
    """Generate the hardware of `model` into the directory `out`.

    `target_cycles` is the longest mean interval between results. `density` is the fraction of
    non-zero inputs to plan for, instead of the one that the model recorded. `force` overwrites
    generated files that were edited. With `pipeline="on-chip"` the core takes raw samples, and
    outputs scores and the class. With `streaming` it keeps its state from step to step, and the
    targets and estimates are per step. `campaign` is a campaign directory that guides
    `protect="auto"`, and `weights` says whether weights may or must be in external memory.
    """
    options = BuildOptions(
        fault_masks=fault_masks,
        protect=protect,
        campaign=campaign,
        weights=weights,
        target_cycles=target_cycles,
        target_latency=target_latency,
        density=density,
        pipeline=pipeline,
        streaming=streaming,
    )
    check_choice("hdl", hdl, Hdl)
    if not _PREFIX.fullmatch(prefix):
        raise HwgenError(
            f"prefix={prefix!r} must be up to 32 letters and digits, joined by single _"
        )
    model, board, out = Model.load(model), load_board(board), Path(out)
    plan, core_model = options.create_plan(model, board), options.adapt_model(model)

    with write_directory_atomically(
        out, read_generated_files=read_generated_files, force=force
    ) as directory:
        manifest = write_core(directory, model, plan, board, prefix, hdl)
        write_project(directory, manifest, board)
        write_testbench(directory, manifest, core_model)
        write_embedding(directory, manifest, core_model)
        write_build_report(directory, manifest, model)
        write_manifest(directory, manifest)

    slowest = max(manifest.engines, key=lambda engine: engine.cycles_per_sample)
    return Build(
        path=out,
        board=board.name,
        **manifest.resources.model_dump(),
        cycles_per_sample=manifest.cycles_per_sample,
        worst_cycles_per_sample=manifest.worst_cycles_per_sample,
        samples_per_second=round(board.clock_mhz * 1e6 / manifest.cycles_per_sample, 1),
        operations_per_sample=core_model.network.operations_per_sample,
        latency_cycles=round(plan.estimate_latency(), 1),
        bottleneck=slowest.name,
        notes=plan.notes,
    )

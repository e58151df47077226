"""Writing a plan as a build directory."""

from contextlib import suppress
from pathlib import Path

from hwgen.builds.contents import compute_contents
from hwgen.builds.hashes import compute_structure_hash
from hwgen.builds.restore import record_engines
from hwgen.builds.rtl_files import write_rtl_files
from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.gateware.core import generate_core
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen.network.model import Model
from hwgen.templates import render_template
from hwgen_common.files import GeneratedFiles, compute_file_hash
from hwgen_common.formats import registers
from hwgen_common.formats.contents import format_bank
from hwgen_common.formats.manifest import (
    MANIFEST_FILE,
    MODEL_FILE,
    Hdl,
    Manifest,
    read_manifest,
    save_manifest,
)


def write_core(
    directory: Path, model: Model, plan: Plan, board: Board, prefix: str, hdl: Hdl
) -> Manifest:
    """Write the model, mem/, rtl/ and the C header, and describe them."""
    contents, structure = compute_contents(plan), compute_structure_hash(plan)
    inline = board.inline_memories and hdl == "verilog"
    library = generate_core(plan, prefix, structure, contents, inline=inline)
    for part in ("mem", "include"):
        (directory / part).mkdir()
    for bank, words in zip(plan.banks, contents.banks, strict=True):
        (directory / bank.file).write_bytes(format_bank(words, bank.width))
    model.save(directory / MODEL_FILE)
    manifest = Manifest(
        prefix=prefix,
        top=f"{prefix}_core",
        hdl=hdl,
        board=board.name,
        clock_mhz=board.clock_mhz,
        fault_masks=plan.design.fault_masks,
        any_fault_map=plan.design.any_fault_map,
        structure_hash=structure,
        contents_hash=contents.hash,
        model_hash=compute_file_hash(directory / MODEL_FILE),
        record_alignment=board.record_alignment,
        wire=plan.wire,
        sources=write_rtl_files(directory, library, hdl),
        engines=record_engines(plan, prefix),
        probes=plan.probes,
        banks=plan.banks,
        memory=MemoryMap(plan).create_record(library.fifo_banks[f"{prefix}_core"]),
        cycles_per_sample=round(plan.estimate_cycles(), 1),
        worst_cycles_per_sample=round(plan.estimate_cycles(worst_case=True), 1),
        resources=estimate_plan_resources(plan).to_resources(board.family),
        latency_cycles=round(plan.estimate_latency(), 1),
        operations_per_sample=plan.design.network.operations_per_sample,
        family=board.family,
        baud=board.serial_baud,
    )
    if (image := manifest.memory.external) and contents.external is not None:
        contents.external.tofile(directory / image.file)
    header = render_template("core/registers.h", manifest=manifest, registers=registers)
    (directory / "include" / f"{prefix}_registers.h").write_text(header)
    return manifest


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Complete a build: list its files, so that a rebuild can tell them from the user's."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    hashes = {path.relative_to(directory).as_posix(): compute_file_hash(path) for path in paths}
    files = dict(sorted({**hashes, MANIFEST_FILE: None}.items()))
    save_manifest(directory, manifest.model_copy(update={"files": files}))


def read_generated_files(directory: Path) -> GeneratedFiles:
    with suppress(HwgenError):
        return read_manifest(directory).files
    return {}

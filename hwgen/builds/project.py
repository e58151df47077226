"""The board's project in a build directory: shell, wrapper, constraints and scripts."""

import re
from collections.abc import Mapping
from pathlib import Path

from amaranth import Shape
from amaranth.lib import wiring

from hwgen.hardware.boards.board import (
    Board,
    Ecp5Board,
    F2Board,
    VivadoBoard,
    XdmaBoard,
    ZynqBoard,
    write_board,
)
from hwgen.hardware.boards.clocks import find_ecp5_pll_dividers, find_mmcm_dividers
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.shells import dma, f2
from hwgen.hardware.shells.uart import UartShell
from hwgen.templates import render_template
from hwgen_common.formats import registers
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports import shells
from hwgen_sim.design import VERILOG_DIRECTORY

Files = dict[str, str]  # each file's text, by its relative path

# In the address range of the Zynq processor's master port HPM0.
ZYNQ_DMA_ADDRESS = 0xA000_0000
ZYNQ_REGISTER_ADDRESS = 0xA001_0000
_PCIE_LINK_SPEEDS = {1: "2.5_GT/s", 2: "5.0_GT/s", 3: "8.0_GT/s"}


def write_project(build_directory: Path, manifest: Manifest, board: Board) -> None:
    write_board(build_directory, board)
    match board:
        case XdmaBoard():
            files = _render_xdma_project(manifest, board)
        case ZynqBoard():
            files = _render_zynq_project(manifest, board)
        case F2Board():
            files = _render_f2_project(build_directory, manifest, board)
        case Ecp5Board():
            files = _render_ecp5_project(build_directory, manifest, board)
        case _:
            return
    for name, text in files.items():
        path = build_directory / board.get_project_directory(manifest.prefix) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


class _Project:
    """The shell's Verilog in `sources`, and the variables that a project's templates share."""

    def __init__(
        self, manifest: Manifest, board: Board, shell: wiring.Component, **variables: object
    ) -> None:
        self.prefix = prefix = manifest.prefix
        library = Library(prefix)
        library.define("shell", shell, f"Connects {manifest.top} to the board's link.")
        self.sources: Files = {f"{prefix}_shell.v": "\n".join(library.verilog().values())}
        self._variables = {
            "manifest": manifest,
            "prefix": prefix,
            "board": board,
            "shell_sources": self.sources,
            "memory_ports": _get_port_widths(shell, "memory"),
            **variables,
        }
        if isinstance(board, VivadoBoard):
            self._variables["slr_cells"] = _list_slr_cells(manifest, board, shell)
            dividers = find_mmcm_dividers(board.link_mhz, board.clock_mhz)
            self.sources[f"{prefix}_clock.v"] = self.render("vivado/clock.v", dividers=dividers)

    def render(self, template: str, **variables: object) -> str:
        return render_template(template, **self._variables, **variables)

    def render_all(self, directory: str, *names: str, **variables: object) -> Files:
        return {name: self.render(f"{directory}/{name}", **variables) for name in names}


def _create_dma_project(manifest: Manifest, board: VivadoBoard, **variables: object) -> _Project:
    shell = dma.StreamDmaShell(manifest, board)
    register_ports = {
        name.removeprefix("registers_"): 32 if name.endswith("addr") else width
        for name, width in _get_port_widths(shell, "registers").items()
    }
    reads_memory_files = manifest.hdl == "verilog" and manifest.fault_masks != "ram"
    project = _Project(
        manifest,
        board,
        shell,
        scope="",
        parent_pblock=None,
        bar_bits=dma.BAR_BITS,
        register_ports=register_ports,
        roms=manifest.banks if reads_memory_files else (),
        **variables,
    )
    project.sources[f"{project.prefix}_top.v"] = project.render(f"{board.kind}/top.v")
    return project


def _render_xdma_project(manifest: Manifest, board: XdmaBoard) -> Files:
    project = _create_dma_project(manifest, board, link_clock="xdma/axi_aclk")
    # For two flash chips, `write_cfgmem` writes one image for each.
    is_dual = board.flash is not None and board.flash.interface == "SPIx8"
    suffixes = ("_primary", "_secondary") if is_dual else ("",)
    files = project.render_all(
        "xdma",
        *("pins.xdc", "build.tcl", "program.sh", "program.tcl"),
        ip=_get_xdma_settings(board),
        flash_files=[f"out/{manifest.prefix}_top{suffix}" for suffix in suffixes],
        device_name=re.sub(r"(-|(?<=\dt)[a-z]{3}\d).*", "", board.part),  # without the package
    )
    return project.sources | files | project.render_all("vivado", "crossing.xdc", "pblocks.xdc")


def _get_xdma_settings(board: XdmaBoard) -> dict[str, object]:
    # The device ID keeps its default, since the driver binds only to the default IDs.
    return {
        "xdma_axi_intf_mm": "AXI_Stream",
        "pl_link_cap_max_link_width": f"X{board.lanes}",
        "pl_link_cap_max_link_speed": _PCIE_LINK_SPEEDS[board.generation],
        "axi_data_width": f"{board.link_bits}_bit",
        "axisten_freq": board.link_mhz,
        "xdma_rnum_chnl": 1,
        "xdma_wnum_chnl": 1,
        "axilite_master_en": "true",
        "axilite_master_scale": "Kilobytes",
        "axilite_master_size": (1 << dma.BAR_BITS) // 1024,
        "cfg_mgmt_if": "false",
        **board.ip,
    }


def _render_zynq_project(manifest: Manifest, board: ZynqBoard) -> Files:
    project = _create_dma_project(
        manifest,
        board,
        link_clock="system/processor/pl_clk0",
        dma_address=ZYNQ_DMA_ADDRESS,
        register_address=ZYNQ_REGISTER_ADDRESS,
    )
    external = manifest.memory.external
    files = project.render_all(
        "zynq",
        *("build.tcl", "system.tcl", "agent.py"),
        shells=shells,
        registers=registers,
        external_bytes=external.size_bytes if external else 0,
    )
    return project.sources | files | project.render_all("vivado", "crossing.xdc", "pblocks.xdc")


def _render_f2_project(build_directory: Path, manifest: Manifest, board: F2Board) -> Files:
    shell_class = f2.F2SmallShell if board.shell == "small" else dma.F2DmaShell
    project = _Project(
        manifest,
        board,
        shell_class(manifest, board),
        scope="WRAPPER/CL/",
        link_clock="clk_main_a0",
        parent_pblock="pblock_CL",
    )
    name = board.get_project_directory(manifest.prefix)
    # AWS's scripts copy only the files directly in design/.
    core = {Path(path).name: (build_directory / path).read_text() for path in manifest.sources}
    wrapper = {
        f"{name}.sv": project.render("f2/cl.sv", bar0_bits=f2.BAR0_BITS, bar4_bits=f2.BAR4_BITS),
        **project.render_all("f2", "cl_id_defines.vh"),
    }
    placement = project.render_all("vivado", "crossing.xdc", "pblocks.xdc")
    constraints = {
        "cl_synth_user.xdc": "# The design needs no synthesis constraints.\n",
        "cl_timing_user.xdc": "# The design needs no timing constraints before placement.\n",
        f"{board.shell}_shell_cl_pnr_user.xdc": "\n".join(placement.values()),
    }
    scripts = {
        f"synth_{name}.tcl": project.render("f2/synth.tcl", core_sources=core),
        **project.render_all("f2", "build_all.tcl"),
        **{
            script: project.render("f2/forward.tcl", script=script)
            for script in ("encrypt.tcl", "build_level_1_cl.tcl")
        },
    }
    return (
        _add_directory("design", core | project.sources | wrapper)
        | _add_directory("build/constraints", constraints)
        | _add_directory("build/scripts", scripts)
        | project.render_all("f2", "build.sh")
    )


def _render_ecp5_project(build_directory: Path, manifest: Manifest, board: Ecp5Board) -> Files:
    project = _Project(manifest, board, UartShell(manifest, board))
    dividers = find_ecp5_pll_dividers(board.oscillator_mhz, board.clock_mhz)
    project.sources[f"{project.prefix}_top.v"] = project.render("ecp5/top.v", dividers=dividers)
    core_sources = list(manifest.sources)
    if manifest.hdl == "vhdl":  # Yosys cannot read VHDL
        paths = sorted((build_directory / VERILOG_DIRECTORY).glob("*.v"))
        core_sources = [f"{VERILOG_DIRECTORY}/{path.name}" for path in paths]
    names = ("pins.lpf", "synth.ys", "build.sh")
    return project.sources | project.render_all("ecp5", *names, core_sources=core_sources)


def _list_slr_cells(
    manifest: Manifest, board: VivadoBoard, shell: wiring.Component
) -> list[list[str]]:
    """Return the hierarchical names of the cells in each die's pblock."""
    if all(engine.slr is None for engine in manifest.engines):
        return []
    # The registers and FIFOs of the crossings have their die's number as a prefix.
    instances = [[f"slr{index}_*"] for index in range(len(board.slrs))]
    instances[board.shell_slr].append("control")
    for engine in manifest.engines:
        instances[engine.slr or 0].append(engine.module.removeprefix(f"{manifest.prefix}_"))
    cells = [[f"shell/link/core/{name}" for name in names] for names in instances]
    if isinstance(board, F2Board):
        cells[board.shell_slr].append("shell/pcis_slice")
        if board.external_memory and "memory" in shell.signature.members:
            cells[board.external_memory.slr] += ["SH_DDR", "shell/controller_slice"]
    return cells


def _get_port_widths(shell: wiring.Component, prefix: str) -> dict[str, int]:
    """Return the widths of the shell's Verilog ports whose names start with `prefix`."""
    return {
        "_".join(path): Shape.cast(member.shape).width
        for path, member, _ in shell.signature.flatten(shell)
        if path[0].startswith(prefix)
    }


def _add_directory(directory: str, files: Mapping[str, str]) -> Files:
    return {f"{directory}/{name}": text for name, text in files.items()}

"""Writing a design's modules to a build directory."""

from pathlib import Path

from hwgen.hardware.gateware.library import Library
from hwgen_common.formats.manifest import Hdl
from hwgen_sim.design import VERILOG_DIRECTORY


def write_rtl_files(build_directory: Path, library: Library, hdl: Hdl) -> tuple[str, ...]:
    """Write one file per module to `rtl/`, and return their paths in order of compilation.

    VHDL embeds the memory contents, so `mem/` must be complete. It is accompanied by the same
    modules in Verilog, for Verilator and Yosys.
    """
    verilog_directory = "rtl" if hdl == "verilog" else VERILOG_DIRECTORY
    files = {f"{verilog_directory}/{name}.v": text for name, text in library.verilog().items()}
    if hdl == "vhdl":
        units = library.vhdl(lambda name: (build_directory / "mem" / name).read_text())
        files |= {f"rtl/{name}.vhd": text for name, text in units.items()}
    for name, text in files.items():
        (build_directory / name).parent.mkdir(exist_ok=True)
        (build_directory / name).write_text(text)
    return tuple(name for name in files if name.startswith("rtl/"))

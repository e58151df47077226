"""Writing the FuseSoC core file, the Vivado IP packaging script and the C driver."""

from pathlib import Path

from hwgen.builds.embedding.c_driver import generate_driver_files
from hwgen.network.model import Model
from hwgen.templates import render_template
from hwgen_common.formats.manifest import Manifest
from hwgen_sim.design import get_loadable_banks, list_memory_files, list_verilog_sources


def write_embedding(build_directory: Path, manifest: Manifest, model: Model) -> None:
    """`rtl/` and `mem/` must be complete."""
    paths = list_verilog_sources(build_directory, manifest)
    verilog_sources = tuple(path.relative_to(build_directory).as_posix() for path in paths)
    loadable_banks = get_loadable_banks(manifest)
    files = generate_driver_files(build_directory, manifest, model)
    files[f"{manifest.top}.core"] = render_template(
        "embedding/fusesoc.core",
        manifest=manifest,
        verilog_sources=verilog_sources,
        memory_files=list_memory_files(manifest),
    )
    # The packager may refuse a VHDL-2008 top level, so a VHDL build is packaged as Verilog.
    files["ip/package_ip.tcl"] = render_template(
        "embedding/package_ip.tcl",
        manifest=manifest,
        verilog_sources=verilog_sources,
        roms=[bank for number, bank in enumerate(manifest.banks) if number not in loadable_banks],
    )
    for name, text in files.items():
        (build_directory / name).parent.mkdir(exist_ok=True)
        (build_directory / name).write_text(text)

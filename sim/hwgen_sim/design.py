"""What the simulators need to know about a build directory."""

from pathlib import Path

from hwgen_common.errors import HwgenError
from hwgen_common.formats.contents import list_fixed_banks, read_bank
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.memory_records import Bank

# A VHDL build has the same modules in Verilog here.
VERILOG_DIRECTORY = "verilog"


def list_verilog_sources(build_directory: Path, manifest: Manifest) -> list[Path]:
    """Return the core in Verilog, also for a VHDL build."""
    if manifest.hdl == "verilog":
        return [build_directory / source for source in manifest.sources]
    return sorted((build_directory / VERILOG_DIRECTORY).glob("*.v"))


def list_memory_files(manifest: Manifest) -> list[str]:
    external = manifest.memory.external
    return [bank.file for bank in manifest.banks] + ([external.file] if external else [])


def get_loadable_banks(manifest: Manifest) -> dict[int, Bank]:
    """Return the banks that the host must load, by number."""
    fixed_banks = list_fixed_banks(manifest.banks, manifest.fault_masks)
    return {number: bank for number, bank in enumerate(manifest.banks) if number not in fixed_banks}


def check_files(build_directory: Path, manifest: Manifest) -> None:
    """Refuse a damaged build. A simulator would only warn of a short memory file."""
    for name in (*manifest.sources, *list_memory_files(manifest)):
        if not (build_directory / name).is_file():
            raise HwgenError(f"{build_directory / name} is missing; build again")
    for bank in manifest.banks:
        read_bank(build_directory, bank)


def get_timeout_cycles(manifest: Manifest) -> int:
    """Return the cycles without a transfer on either stream after which the core has hung."""
    pipeline_cycles = 200 * manifest.wire.steps * len(manifest.engines)
    engine_cycles = sum(engine.worst_cycles_per_sample for engine in manifest.engines)
    return int(1000 + pipeline_cycles + 4 * (engine_cycles + manifest.worst_cycles_per_sample))

"""`hwgen selftest`: measuring a device's stuck bits, and writing them as a fault map."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from hwgen.builds.devices import FaultSpecs, open_transport
from hwgen.builds.self_repair import count_faults, create_fault_map
from hwgen.builds.sites import read_plan
from hwgen.faults.map_files import get_map_file_type, write_fault_map
from hwgen.progress import progress
from hwgen_common.files import check_output_file
from hwgen_common.formats.cell_faults import count_stuck_cells
from hwgen_common.formats.contents import FIRST_EXTERNAL_TABLE
from hwgen_common.formats.manifest import read_manifest
from hwgen_host import core_access
from hwgen_host.self_test import check_self_test, count_tested_rows, run_self_test
from hwgen_host.transports import DeviceAddress


@dataclass(frozen=True)
class SelfTestReport:
    path: Path
    faults: int  # weights and parameters in the map
    ratio: float  # the fraction of the weights that are faulty
    stuck_cells: int  # in all memories, including those that redundancy replaces
    state_cells: int  # the stuck cells of the state memories and the FIFOs
    cycles: int


def selftest(
    build_directory: str | Path,
    out: str | Path,
    *,
    device: str = "verilator",
    path: str | Path | None = None,
    slot: int | str | None = None,
    inject_faults: FaultSpecs = (),
) -> SelfTestReport:
    """Test every memory cell of a `ram` design, and write the fault map `out`, a .npz or .csv file.

    The test erases the device's memories; the next `run`, `load` or `serve` fills them again.
    """
    build_directory, out, address = (
        Path(build_directory),
        Path(out),
        DeviceAddress(device, path, slot),
    )
    manifest = read_manifest(build_directory)
    check_self_test(manifest)
    specs = [inject_faults] if isinstance(inject_faults, str | Path) else inject_faults or ()
    check_output_file(out, get_map_file_type(out), specs)
    plan = read_plan(build_directory)
    with (
        closing(open_transport(build_directory, address, inject_faults, sample_count=0)) as link,
        progress(None, "testing", total=count_tested_rows(manifest)) as bar,
    ):
        core_access.check_identity(link, manifest)
        cells, cycles = run_self_test(link, manifest, bar.update)
    fault_map = create_fault_map(plan, cells)
    write_fault_map(out, fault_map)
    state_cells = {
        number: bits
        for number, bits in cells.items()
        if len(manifest.banks) <= number < FIRST_EXTERNAL_TABLE
    }
    return SelfTestReport(
        path=out,
        faults=count_faults(fault_map),
        ratio=fault_map.ratio,
        stuck_cells=count_stuck_cells(cells),
        state_cells=count_stuck_cells(state_cells),
        cycles=cycles,
    )

"""Connecting a build directory and a model to a real or a simulated device."""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hwgen.errors import HwgenError
from hwgen.network.model import Model
from hwgen_common.formats.manifest import Manifest, get_model_path, read_manifest
from hwgen_host import core_access
from hwgen_host.driver import DeviceProgram, RepairResult, read_own_program
from hwgen_host.transports import DeviceAddress
from hwgen_host.transports.base import Transport

FaultSpecs = str | Path | Sequence[str | Path]


def read_program(
    build_directory: Path, manifest: Manifest, model: Model | str | Path | None = None
) -> DeviceProgram:
    """Return `model`, or the build directory's own, as the design runs it."""
    if model is None:
        program = read_own_program(build_directory)
        if not manifest.memory.self_test:
            return program
        model = Model.load(get_model_path(build_directory, manifest))
    else:
        from hwgen.builds.contents import compute_model_contents  # imports the planner

        core_access.check_loadable(manifest)
        _check_not_rebuilt(build_directory, manifest)
        model = Model.load(model)
        model.pipeline.check_wire(manifest.wire)
        program = DeviceProgram(model.pipeline, compute_model_contents(build_directory, model))
    if not manifest.memory.self_test:
        return program
    return replace(program, repair=functools.partial(_repair, build_directory, manifest, model))


def open_transport(
    build_directory: Path,
    address: DeviceAddress,
    inject_faults: FaultSpecs = (),
    sample_count: int | None = None,
) -> Transport:
    """`sample_count` lets a short simulation skip the C++ optimiser."""
    specs = [inject_faults] if isinstance(inject_faults, str | Path) else list(inject_faults or ())
    if address.device != "verilator":
        if specs:
            raise HwgenError(
                f"inject_faults='{specs[0]}' is for the device verilator, not {address.device}"
            )
        return address.open_transport(read_manifest(build_directory))
    if importlib.util.find_spec("hwgen_sim") is None:
        raise HwgenError(
            "device='verilator' needs the full hwgen distribution; select a real device, such as "
            "xdma, f2, zynq or uart"
        )
    from hwgen.builds.simulated_device import SimulatedDevice

    return SimulatedDevice(build_directory, specs, sample_count)


def _repair(
    build_directory: Path, manifest: Manifest, model: Model, link: Transport
) -> RepairResult:
    from hwgen.builds.self_repair import repair_device  # imports the planner

    _check_not_rebuilt(build_directory, manifest)
    repair = repair_device(link, build_directory, model)
    return RepairResult(
        contents=repair.contents,
        fault_count=repair.fault_count,
        stuck_cell_count=repair.stuck_cell_count,
        is_calibrated=repair.model is not model,
        test_seconds=repair.test_seconds,
        calibration_seconds=repair.calibration_seconds,
    )


def _check_not_rebuilt(build_directory: Path, manifest: Manifest) -> None:
    if read_manifest(build_directory).structure_hash != manifest.structure_hash:
        raise HwgenError(
            f"{build_directory} was rebuilt as another design; program the device and restart"
        )

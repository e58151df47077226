"""From a device's stuck cells to a fault map, a calibrated model and the contents to reload."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hwgen.builds.contents import (
    compute_contents,
    compute_stored_values,
    pack_values,
    restore_model_plan,
)
from hwgen.builds.sites import list_value_indices
from hwgen.faults.calibration import RESAMPLED_FAULTS, calibrate_model
from hwgen.faults.maps import FaultMap, LayerFaults, ParameterFaults, layers_of
from hwgen.hardware.planner.memory_layout import MASKS, MemoryTable
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import sign_extend
from hwgen_common.errors import DeviceError
from hwgen_common.formats.cell_faults import (
    StuckBits,
    StuckCells,
    count_stuck_cells,
    join_stuck_cells,
)
from hwgen_common.formats.contents import Contents
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.formats.repair import adapt_contents, find_residual_faults
from hwgen_host.self_test import run_self_test
from hwgen_host.transports.base import Transport


@dataclass(frozen=True)
class DeviceRepair:
    """Once it is loaded with `contents`, the device computes exactly `model`."""

    model: Model
    contents: Contents
    fault_map: FaultMap
    fault_count: int  # weights and parameters in `fault_map`
    stuck_cell_count: int
    test_cycles: int
    test_seconds: float
    calibration_seconds: float


def repair_device(link: Transport, build_directory: str | Path, model: Model) -> DeviceRepair:
    """Run the self-test, which erases the device, and adapt `model` to the faults that it finds.

    `model` is the original, never an earlier repair. Raises DeviceError if no repair is possible.
    """
    plan = restore_model_plan(build_directory, model)
    start = time.perf_counter()
    cells, cycles = run_self_test(link, read_manifest(Path(build_directory)))
    test_end = time.perf_counter()
    fault_map = create_fault_map(plan, cells)
    model, contents = repair_model(build_directory, model, fault_map, cells)
    return DeviceRepair(
        model=model,
        contents=contents,
        fault_map=fault_map,
        fault_count=count_faults(fault_map),
        stuck_cell_count=count_stuck_cells(cells),
        test_cycles=cycles,
        test_seconds=test_end - start,
        calibration_seconds=time.perf_counter() - test_end,
    )


def repair_model(
    build_directory: str | Path, model: Model, fault_map: FaultMap, cells: StuckCells
) -> tuple[Model, Contents]:
    """`model`, calibrated if the faults change it, and its contents for a device with `cells`."""
    if RESAMPLED_FAULTS in model.provenance or not _is_unaffected(model.network, fault_map):
        model = calibrate_model(model, fault_map)
    # The cells themselves hold the faults, so the masks need not emulate them.
    stored = replace(model, network=_remove_masks(model.network)) if cells else model
    plan = restore_model_plan(build_directory, stored)
    for table, stuck in _find_table_faults(plan, cells).items():
        if table.field == "shift" and (compute_stored_values(table) ^ stuck.value) & stuck.mask:
            raise DeviceError(f"{table.name} cannot be repaired: all of its copies are stuck")
    manifest = read_manifest(Path(build_directory))
    return model, adapt_contents(compute_contents(plan), manifest, cells)


def create_fault_map(plan: Plan, cells: StuckCells) -> FaultMap:
    """The stuck bits of the model's values: those that no redundant copy makes up for."""
    by_field: dict[tuple[str, str], StuckBits] = {}
    for table, stuck in _find_table_faults(plan, cells).items():
        # The tables of an engine's ports hold different values, or replicas of the same ones.
        if earlier := by_field.get(key := (table.node.name, table.field)):
            stuck = _override_bits(stuck, earlier)
        by_field[key] = stuck
    layers, parameters = {}, {}
    for layer in layers_of(plan.design.network):
        zeros = np.zeros(layer.shape, np.int64)
        stuck = by_field.get((layer.name, "weights"), StuckBits(zeros, zeros))
        # A mask cell that is stuck at one turns the code 0 into that of a fault.
        if (codes := by_field.get((layer.name, MASKS))) and (
            encoding := plan.design.masks[layer.name]
        ):
            stuck = _override_bits(stuck, StuckBits(*encoding.decode(codes.value)))
        mask, value = (sign_extend(bits, layer.weight_bits).astype(np.int16) for bits in stuck)
        layers[layer.name] = LayerFaults(layer, mask, value)
        for site in layer.parameters:
            if residual := by_field.get(site.key):
                mask, value = (bits.reshape(site.shape) for bits in residual)
                parameters[site.key] = ParameterFaults(
                    site, sign_extend(mask, site.bits), site.decode_bits(value)
                )
    return FaultMap(layers, parameters=parameters)


def count_faults(fault_map: FaultMap) -> int:
    masks = [faults.stuck_mask for faults in fault_map.layers.values()]
    masks += [faults.stuck_mask for faults in fault_map.parameters.values()]
    return int(sum(map(np.count_nonzero, masks)))


def _find_table_faults(plan: Plan, cells: StuckCells) -> dict[MemoryTable, StuckBits]:
    """For each table that has any, the residual faults of its values, in `value_shape`."""
    memory_banks, faults = MemoryMap(plan).memory_banks, {}
    for table in plan.tables:
        banks = memory_banks[table.name]
        if banks.keys() & cells.keys():
            indices = list_value_indices(table)
            arrays = np.zeros((2, *table.value_shape), np.int64)
            residual = find_residual_faults(table.form.encoding, join_stuck_cells(cells, banks))
            for array, bits in zip(arrays.reshape(2, -1), residual, strict=True):
                array[indices[indices >= 0]] = pack_values(bits, table.bits)[indices >= 0]
            if arrays[0].any():
                faults[table] = StuckBits(*arrays)
    return faults


def _override_bits(stuck: StuckBits, override: StuckBits) -> StuckBits:
    return StuckBits(stuck.mask | override.mask, stuck.value & ~override.mask | override.value)


def _is_unaffected(network: Network, fault_map: FaultMap) -> bool:
    """Whether every stuck bit already has the value that `network` reads there."""
    for node in network.synapses:
        weights = fault_map.layers[node.name]
        if ((node.read_weights ^ weights.stuck_value) & weights.stuck_mask).any():
            return False
    for (name, field), faults in fault_map.parameters.items():
        values = getattr(network.by_name[name], field)
        if (faults.read_values(values) != values).any():
            return False
    return True


def _remove_masks(network: Network) -> Network:
    return network.with_nodes(
        *(
            replace(node, weights=node.read_weights, stuck_mask=None, stuck_value=None)
            for node in network.synapses
        )
    )

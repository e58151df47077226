"""The contents of a plan's memories."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hwgen.builds.hashes import compute_contents_hash, compute_structure_hash
from hwgen.builds.restore import restore_plan
from hwgen.errors import HwgenError
from hwgen.hardware.planner.memory_layout import CHECKSUMS, MASKS, MemoryTable
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen.network.model import Model
from hwgen.network.nodes import StepScale, Synapse
from hwgen_common.formats.contents import (
    Contents,
    group_banks,
    list_fixed_banks,
    pack_bits,
    split_cells,
)
from hwgen_common.formats.manifest import read_manifest


def compute_contents(plan: Plan) -> Contents:
    memory_banks, memory_map = group_banks(plan.banks), MemoryMap(plan)
    banks: list[np.ndarray] = []
    for table, cells in _encode_tables([table for table in plan.tables if not table.is_external]):
        banks += split_cells(cells, memory_banks[table.name]).values()
    image = np.zeros(memory_map.external_bytes, np.uint8)
    for region in memory_map.external_regions.values():
        rows = np.hstack([cells for _, cells in _encode_tables(region.tables)])
        beats = pack_bits(rows, plan.design.external_bus_bits).view(np.uint8).ravel()
        image[region.address : region.address + len(beats)] = beats
    return Contents(
        compute_contents_hash(plan, [*banks, image]),
        tuple(banks),
        list_fixed_banks(plan.banks, plan.design.fault_masks),
        image if image.size else None,
    )


def compute_model_contents(build_directory: str | Path, model: Model | str | Path) -> Contents:
    """What the `ram` design in `build_directory` must hold to compute `model`."""
    return compute_contents(restore_model_plan(build_directory, Model.load(model)))


def restore_model_plan(build_directory: str | Path, model: Model) -> Plan:
    """The plan of the `ram` design in `build_directory`, with the values of `model`."""
    manifest = read_manifest(Path(build_directory))
    if manifest.fault_masks != "ram":
        raise HwgenError(f"{build_directory} has fixed memories; build it with fault_masks='ram'")
    check_buildable(model, "ram")
    plan = restore_plan(manifest, model.network)
    if plan is None or compute_structure_hash(plan) != manifest.structure_hash:
        raise HwgenError(
            f"the model's layers, widths, steps or resets are not those of {build_directory}; "
            "build it anew"
        )
    return plan


def check_buildable(model: Model, fault_masks: str) -> None:
    for node in model.network.synapses:
        if node.read_bound is not None and fault_masks != "baked":
            raise HwgenError(
                f"{node.name} bounds its weights as they are read, which the mask logic does not; "
                "build with fault_masks='baked'"
            )


def compute_stored_values(table: MemoryTable) -> np.ndarray:
    """The values that `table.arrange` takes. Each is stored as its low `table.bits` bits."""
    node, design = table.node, table.engine.design
    if isinstance(node, Synapse):
        if table.field == MASKS and (encoding := design.masks[node.name]):
            return encoding.encode(node)
        if table.field == CHECKSUMS:
            return node.read_weights - np.reshape(node.zero_point, (-1, 1)).astype(np.int32)
        if table.field == "weights" and design.fault_masks == "baked":
            return node.read_weights.view(np.uint16) ^ np.uint16(1 << node.weight_bits - 1)
    values = np.asarray(getattr(node, table.field))
    if isinstance(node, StepScale):  # its step axis comes first, where broadcasting puts it last
        return values.reshape(values.shape + (1,) * (len(table.value_shape) - values.ndim))
    return values


def unpack_values(values: np.ndarray, bits: int) -> np.ndarray:
    """[row, slot] integers as [row, bit] cells, with `bits` cells for each."""
    as_bytes = np.ascontiguousarray(values, f"<u{1 << ((bits - 1) // 8).bit_length()}")[..., None]
    cells = np.unpackbits(as_bytes.view(np.uint8), axis=2, count=bits, bitorder="little")
    return cells.reshape(len(values), -1)


def pack_values(cells: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpack_values`, as unsigned values in int64."""
    words = pack_bits(cells.reshape(-1, bits), 64 if bits > 32 else 32)
    return words.view("<i8" if bits > 32 else "<u4").astype(np.int64).reshape(len(cells), -1)


def _encode_tables(tables: list[MemoryTable]) -> Iterator[tuple[MemoryTable, np.ndarray]]:
    values, source = np.empty(0), None
    for table in tables:
        # The tables of an engine's ports are adjacent, and hold parts of the same values.
        if source != (source := (table.node, table.field)):
            values = compute_stored_values(table)
        yield table, table.form.encoding.encode(unpack_values(table.arrange(values), table.bits))

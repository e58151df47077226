"""Translating a fault specification into faults in the memory cells of a simulated build."""

import re
from pathlib import Path

import numpy as np

from hwgen.builds.contents import unpack_values
from hwgen.builds.sites import read_plan
from hwgen.errors import HwgenError
from hwgen.faults.maps import WHOLE_WEIGHT, FaultMap, layers_of
from hwgen.faults.spec import FaultSpec, parse_faults
from hwgen.hardware.planner.memory_layout import CHECKSUMS, MASKS, MemoryTable
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen.network.nodes import Node, Synapse, get_integer_range
from hwgen_common.formats.cell_faults import CellFaults, StuckBits
from hwgen_common.formats.contents import split_cells
from hwgen_common.formats.row_encoding import RowEncoding

_STATE_TARGET = re.compile(r"[:,]\s*targets\s*=\s*state\s*(?=[:,]|$)", re.IGNORECASE)
# Separates the random streams of cells that no fault map describes from those of the map.
_CELL_STREAM = 0x43454C4C

# One memory's [3, row, bit] cells: its stuck mask, its stuck values and its upsets.
FaultPlanes = np.ndarray


def draw_cell_faults(
    build_directory: str | Path, spec: FaultSpec | str | Path, seed: int = 0
) -> CellFaults:
    """The cells that hold the faults of `parse_faults(spec).draw(layers, seed)`.

    With `targets=all`, the redundant copies and check cells have faults at the same ratio. With
    `targets=state`, only the state memories have.
    """
    plan = read_plan(build_directory)
    text, is_state = _STATE_TARGET.subn("", spec) if isinstance(spec, str) else (spec, 0)
    spec = parse_faults(text)
    seed = seed if spec.seed is None else spec.seed
    planes = (
        _draw_state_faults(plan, spec, seed) if is_state else _draw_table_faults(plan, spec, seed)
    )
    memory_banks = MemoryMap(plan).memory_banks
    stuck: dict[int, StuckBits] = {}
    upsets: dict[int, np.ndarray] = {}
    for name, memory_planes in planes.items():
        masks, values, flips = (split_cells(cells, memory_banks[name]) for cells in memory_planes)
        stuck |= {n: StuckBits(mask, values[n] & mask) for n, mask in masks.items() if mask.any()}
        upsets |= {n: words for n, words in flips.items() if words.any()}
    return CellFaults(stuck, upsets)


def _draw_table_faults(plan: Plan, spec: FaultSpec, seed: int) -> dict[str, FaultPlanes]:
    network = plan.design.network
    layers = layers_of(network)
    fault_map = spec.draw(layers, seed)
    stored_nodes = {table.node.name for table in plan.tables if table.field == "weights"}
    for name, faults in fault_map.layers.items():
        if name not in stored_nodes and faults.faulty.any():
            raise HwgenError(
                f"inject_faults={spec.text!r} has faults in {name}, whose weights are constants "
                "in logic; select other layers, or build with other options"
            )
    ratios: dict[str, float] = {}
    if spec.targets == "all":
        for layer, ratio in zip(layers, spec.list_ratios(layers), strict=True):
            ratios |= dict.fromkeys([layer.name, *(site.node for site in layer.parameters)], ratio)
    frozen = fault_map.apply(network)
    planes = {}
    for number, table in enumerate(plan.tables):
        encoding = table.form.encoding
        rng, ratio = (
            np.random.default_rng([seed, _CELL_STREAM, number]),
            ratios.get(table.node.name, 0),
        )
        values = _get_value_faults(table, fault_map, frozen.by_name[table.node.name])
        if values is None and not ratio:
            continue
        cells = _draw_memory_faults(spec, ratio, table.rows, encoding, table.bits, rng)
        first_copy = encoding.list_payload_cells()[: table.width]
        if values is not None:
            cells[:, :, first_copy] = [unpack_values(table.arrange(v), table.bits) for v in values]
        elif table.field == MASKS:
            # The masks emulate a faulty weight array; they are not values of the model.
            cells[:, :, first_copy] = 0
        planes[table.name] = cells
    return planes


def _get_value_faults(
    table: MemoryTable, fault_map: FaultMap, frozen: Node
) -> list[np.ndarray] | None:
    """The stuck mask, stuck value and flips of each value of `table`, in its stored form."""
    design, no_faults = table.engine.design, np.zeros((), np.int16)
    if table.field == "weights":
        assert isinstance(frozen, Synapse)
        faults = fault_map.layers[frozen.name]
        mask, value = faults.stuck_mask, faults.stuck_value
        if (
            faults.noisy is not None
            and frozen.stuck_mask is not None
            and frozen.stuck_value is not None
        ):
            mask, value = frozen.stuck_mask, frozen.stuck_value
        sign_inversion = (design.fault_masks == "baked") << table.bits - 1
        flips = no_faults if faults.flip_mask is None else faults.flip_mask
        return [mask, value.astype(np.int32) ^ sign_inversion, flips]
    parameter = fault_map.parameters.get((table.node.name, table.field))
    if parameter is None or table.field in (MASKS, CHECKSUMS):
        return None
    # A design with fixed values stores only the bits that they need, so its extremes are nearer.
    limits = get_integer_range(
        table.bits, signed=design.parameters[table.node.name][table.field].signed
    )
    is_whole = parameter.stuck_mask == WHOLE_WEIGHT
    value = np.where(is_whole, parameter.stuck_value.clip(*limits), parameter.stuck_value)
    flips = value * 0 if parameter.flip_mask is None else parameter.flip_mask
    return [array.reshape(table.value_shape) for array in (parameter.stuck_mask, value, flips)]


def _draw_state_faults(plan: Plan, spec: FaultSpec, seed: int) -> dict[str, FaultPlanes]:
    if (
        spec.kind not in ("saf", "cef", "ber")
        or spec.layers
        or spec.ratio_range
        or len(spec.ratios) > 1
    ):
        raise HwgenError(
            f"targets=state takes saf, cef or ber with one ratio for all layers, not {spec.text!r}"
        )
    return {
        layout.name: _draw_memory_faults(
            spec,
            spec.ratios[0],
            layout.form.rows + layout.form.spare_rows,
            layout.form.encoding,
            layout.buffer.value_bits,
            np.random.default_rng([seed, _CELL_STREAM, len(plan.tables) + number]),
        )
        for number, layout in enumerate(MemoryMap(plan).state_layouts)
    }


def _draw_memory_faults(
    spec: FaultSpec,
    ratio: float,
    rows: int,
    encoding: RowEncoding,
    value_bits: int,
    rng: np.random.Generator,
) -> FaultPlanes:
    """Whole values and single check cells that are stuck at random values, or else upsets.

    With one `rng` state, a higher `ratio` only adds faults.
    """
    planes = np.zeros((3, rows, encoding.width), np.uint8)
    if not ratio:
        return planes
    uniform = rng.random(planes.shape[1:], np.float32)
    if spec.kind == "ber":
        planes[2] = uniform < ratio
        return planes
    data_cells = encoding.list_payload_cells()[: encoding.data_bits * encoding.copies]
    uniform[:, data_cells] = uniform[
        :, data_cells[np.arange(len(data_cells)) // value_bits * value_bits]
    ]
    planes[0], planes[1] = uniform < ratio, rng.integers(2, size=uniform.shape, dtype=np.uint8)
    return planes

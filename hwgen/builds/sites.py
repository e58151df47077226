"""The bits that a build stores, and where each is in its memories."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from hwgen.builds.contents import compute_stored_values
from hwgen.builds.restore import restore_plan
from hwgen.errors import HwgenError
from hwgen.hardware.planner.memory_layout import (
    CHECKSUMS,
    MASKS,
    MemoryForm,
    MemoryTable,
    get_state_layout,
)
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen.network.model import Model
from hwgen.network.nodes import Neuron, Synapse, sign_extend
from hwgen_common.formats.manifest import MANIFEST_FILE, get_model_path, read_manifest
from hwgen_common.formats.registers import ROW_BITS
from hwgen_common.formats.row_encoding import Code

FieldProtection = Literal["none", "detect", "scrub", "correct"]
Part = Literal["value", "check", "padding"]

# The fields that a campaign's target names stand for, where the two differ.
TARGET_FIELDS = {
    "weight": "weights",
    "mask": MASKS,
    "bias": "offset",
    "leak": "decay",
    "reset": "reset_value",
    "guard_low": "low",
    "guard_high": "high",
}
_PROTECTIONS: dict[Code, FieldProtection] = {
    "none": "none",
    "parity": "detect",
    "sums": "detect",
    "scrub": "scrub",
    "secded": "correct",
}


class Location(NamedTuple):
    bank: int
    row: int
    first_bit: int
    bits: int


@dataclass(frozen=True, eq=False)
class StoredField:
    """The memory bits of one field of a node, or of a neuron's "membrane".

    A value is the XOR of its `copies`, and each of its `replicas` serves some of the reads. `codes`
    has the unsigned stored words, with a leading copy axis if there are several copies.
    """

    node: str
    field: str
    shape: tuple[int, ...]
    bits: int
    signed: bool
    protection: FieldProtection
    codes: np.ndarray | None
    check_bits: int
    padding_bits: int  # unused slots and spare rows
    copies: int = 1
    replicas: int = 1


def list_stored_fields(plan: Plan) -> list[StoredField]:
    fields, design = [], plan.design
    for (name, field), tables in _group_tables(plan).items():
        if field == CHECKSUMS:
            continue
        table, encoding = tables[0], tables[0].form.encoding
        shape, copies = table.value_shape, encoding.copies
        codes = (
            np.broadcast_to(compute_stored_values(table), shape).astype(np.int64) % 2**table.bits
        )
        used_slots = sum(np.count_nonzero(t.arrange(np.ones(shape, bool))) for t in tables)
        unused_slots = sum(t.rows * t.slots for t in tables) - used_slots
        is_signed = field == "weights" and design.fault_masks != "baked"
        fields.append(
            StoredField(
                node=name,
                field=field,
                shape=shape,
                bits=table.bits,
                signed=is_signed if table.is_synaptic else design.parameters[name][field].signed,
                protection=_PROTECTIONS[encoding.code],
                codes=np.stack([codes, *[codes * 0] * (copies - 1)]) if copies > 1 else codes,
                check_bits=sum(
                    t.rows * len(cells) for t, cells in _list_check_cells(plan, name, field)
                ),
                padding_bits=int(unused_slots) * table.bits * copies,
                copies=copies,
                replicas=int(used_slots) // math.prod(shape),
            )
        )
    for engine in plan.engines:
        for node in engine.chain if engine.stores_membranes else ():
            if isinstance(node, Neuron):
                form = get_state_layout(engine, engine.get_membrane_buffer(node)).form
                fields.append(_describe_membranes(node, design.types[node.name].shape, form))
    return fields


def decode_weights(
    plan: Plan, node_name: str, weight_codes: np.ndarray, mask_codes: np.ndarray | None
) -> np.ndarray:
    """The weights that hardware reads from any unsigned codes."""
    node = plan.design.network.by_name[node_name]
    assert isinstance(node, Synapse)
    codes = np.asarray(weight_codes, np.int64)
    if plan.design.fault_masks == "baked":
        codes = codes ^ 1 << node.weight_bits - 1
    if (encoding := plan.design.masks[node_name]) and mask_codes is not None:
        masks, values = encoding.decode(np.asarray(mask_codes, np.int64))
        codes = codes & ~masks | values
    return sign_extend(codes, node.weight_bits)


def locate_stored_bits(
    plan: Plan, node: str, field: str, part: Part, indices: np.ndarray, bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bank numbers, rows and bit positions of bits of a `StoredField` that is in tables.

    For the part "value", `indices` are flat, and those of each further copy or replica follow. For
    the other parts they count that part's bits, and `bits` is ignored.
    """
    tables, indices = _group_tables(plan)[node, field], np.asarray(indices, np.int64)
    if part == "check":
        pairs = _list_check_cells(plan, node, field)
        starts = np.cumsum([0, *(table.rows * len(cells) for table, cells in pairs)])
        tables, numbers = (
            [table for table, _ in pairs],
            np.searchsorted(starts, indices, "right") - 1,
        )
        rows, cells = np.zeros((2, len(indices)), np.int64)
        for number, (_, check_cells) in enumerate(pairs):
            selected = numbers == number
            rows[selected], offsets = np.divmod(
                indices[selected] - starts[number], len(check_cells)
            )
            cells[selected] = check_cells[offsets]
    else:
        table, encoding = tables[0], tables[0].form.encoding
        slots = _sort_slots(tuple(tables))[part == "padding"]
        if part == "padding":
            indices, bits = np.divmod(indices, table.bits)
        copies, indices = np.divmod(indices, len(slots))
        numbers, rows, columns = np.unravel_index(
            slots[indices], (len(tables), table.rows, table.slots)
        )
        cells = encoding.list_payload_cells()[copies * table.width + columns * table.bits + bits]
    memory_banks, layouts = MemoryMap(plan).memory_banks, []
    for table in tables:
        number, bank = next(iter(memory_banks[table.name].items()))
        layouts.append((number, bank.rows, bank.width, -(-table.form.encoding.width // bank.width)))
    first_bank, bank_rows, bank_width, column_count = np.array(layouts)[numbers].T
    banks = first_bank + rows // bank_rows * column_count + cells // bank_width
    return banks, rows % bank_rows, cells % bank_width


def locate(
    build_directory: str | Path, node: str, field: str, index: int | Sequence[int]
) -> list[Location]:
    """Where a value is stored, low bits first; it has two parts if it straddles two banks.

    `field` is one of the node's, "masks", "membrane", or a campaign's name for one of these.
    `index` is flat, or has a number for each axis. Of several copies, this is the first.
    """
    plan, field = read_plan(build_directory), TARGET_FIELDS.get(field, field)
    if field == "membrane" and (locations := _locate_membrane(plan, node, index)):
        return locations
    if field == CHECKSUMS or not (tables := _group_tables(plan).get((node, field))):
        raise HwgenError(
            f"{build_directory} does not store {field} of {node} in a memory; "
            "a `ram` build stores every value"
        )
    bits = np.arange(tables[0].bits)
    indices = np.full_like(bits, _flatten_index(index, tables[0].value_shape))
    return _merge_cells(*locate_stored_bits(plan, node, field, "value", indices, bits))


def read_plan(build_directory: str | Path) -> Plan:
    """The plan of a build, with the values of its own model."""
    path = Path(build_directory).resolve()
    manifest_path = path / MANIFEST_FILE
    return _read_plan(path, manifest_path.stat().st_mtime_ns if manifest_path.is_file() else 0)


def list_value_indices(table: MemoryTable) -> np.ndarray:
    """For each [row, slot], the flat index of its value, or -1 in an unused slot."""
    shape = table.value_shape
    return table.arrange(np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)) - 1


@lru_cache(maxsize=1)
def _read_plan(build_directory: Path, modification_time: int) -> Plan:
    manifest = read_manifest(build_directory)
    plan = restore_plan(manifest, Model.load(get_model_path(build_directory, manifest)).network)
    if plan is None:
        raise HwgenError(
            f"{build_directory}: the manifest's engines are not its model's; build again"
        )
    return plan


def _group_tables(plan: Plan) -> dict[tuple[str, str], list[MemoryTable]]:
    groups = defaultdict(list)
    for table in plan.tables:
        groups[table.node.name, table.field].append(table)
    return dict(groups)


@lru_cache(maxsize=4)
def _sort_slots(tables: tuple[MemoryTable, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Flat [table, row, slot] indices: of the values, by replica and index, and of unused slots."""
    indices = np.concatenate([list_value_indices(table).ravel() for table in tables])
    order, unused_count = np.argsort(indices, kind="stable"), np.count_nonzero(indices < 0)
    used = order[unused_count:].reshape(math.prod(tables[0].value_shape), -1)
    return used.T.ravel(), order[:unused_count]


def _list_check_cells(plan: Plan, node: str, field: str) -> list[tuple[MemoryTable, np.ndarray]]:
    """Each table that has check bits of the field, with their cell indices in a row."""
    groups, pairs = _group_tables(plan), []
    for table in groups[node, field]:
        encoding = table.form.encoding
        data_cells = encoding.list_payload_cells()[: encoding.data_bits * encoding.copies]
        pairs.append((table, np.setdiff1d(np.arange(encoding.width), data_cells)))
    checksums = groups.get((node, CHECKSUMS), []) if field == "weights" else []
    pairs += [(table, np.arange(table.width)) for table in checksums]
    return [(table, cells) for table, cells in pairs if len(cells)]


def _describe_membranes(node: Neuron, shape: tuple[int, ...], form: MemoryForm) -> StoredField:
    encoding, bits = form.encoding, node.membrane_bits
    check_bits = form.rows * (encoding.width - encoding.data_bits)
    padding_bits = (
        (form.rows + form.spare_rows) * encoding.width - check_bits - math.prod(shape) * bits
    )
    protection = _PROTECTIONS[encoding.code]
    return StoredField(
        node.name, "membrane", shape, bits, True, protection, None, check_bits, padding_bits
    )


def _locate_membrane(plan: Plan, name: str, index: int | Sequence[int]) -> list[Location]:
    for engine in plan.engines:
        for node in engine.chain if engine.stores_membranes else ():
            if isinstance(node, Neuron) and node.name == name:
                layout = get_state_layout(engine, engine.get_membrane_buffer(node))
                is_selected = np.zeros(engine.output.shape, bool)
                is_selected.flat[_flatten_index(index, is_selected.shape)] = True
                ((row, slot),) = np.argwhere(engine.arrange_parameter(is_selected))
                bits, geometry = np.arange(node.membrane_bits), layout.form.geometry
                cells = layout.form.encoding.list_payload_cells()[slot * len(bits) + bits]
                page, row = divmod(row, geometry.bank_rows)
                first_bank = MemoryMap(plan).first_banks[layout.name] + page * geometry.column_count
                return _merge_cells(
                    first_bank + cells // ROW_BITS, np.full_like(bits, row), cells % ROW_BITS
                )
    return []


def _flatten_index(index: int | Sequence[int], shape: tuple[int, ...]) -> int:
    key = np.atleast_1d(index)
    sizes = (math.prod(shape),) if np.ndim(index) == 0 else shape
    # A value that positions share may be named by its channel alone.
    key = (
        np.pad(key, (0, max(0, len(sizes) - len(key))))
        if math.prod(sizes[len(key) :]) == 1
        else key
    )
    if len(key) != len(sizes) or not all(
        -size <= n < size for n, size in zip(key, sizes, strict=True)
    ):
        raise HwgenError(f"index={index} is outside the stored values, whose shape is {shape}")
    return int(np.ravel_multi_index(tuple(key), sizes, mode="wrap")) if len(sizes) else 0


def _merge_cells(banks: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> list[Location]:
    _, starts, counts = np.unique(banks, return_index=True, return_counts=True)
    return [
        Location(int(banks[start]), int(rows[start]), int(positions[start]), int(count))
        for start, count in zip(starts, counts, strict=True)
    ]

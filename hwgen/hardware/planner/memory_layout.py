"""The memories of an engine: which values each holds, in which encoding and in which banks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.memory_geometry import BankSlice, MemoryGeometry, StateBuffer
from hwgen.network.nodes import Node, StepScale
from hwgen_common.formats.memory_records import Bank, StateBank
from hwgen_common.formats.registers import ROW_BITS
from hwgen_common.formats.row_encoding import MAX_PARITY_BITS, Code, RowEncoding

MASKS = "masks"
CHECKSUMS = "checksums"

SPARE_ROWS = 8
# A prefetch FIFO is ready while it holds this many rows, which covers an engine's issue latency.
PREFETCH_READY_ROWS = 12
_PREFETCH_BEATS = 112  # one burst, and the beats that pass during a DDR read's latency

# From this many weight and mask bits per cycle, checking the sums is smaller than a parity tree.
_MIN_SUM_CHECK_BITS = 1024


@dataclass(frozen=True, slots=True)
class MemoryForm:
    """All that determines a memory's logic and cost.

    `is_state`: the engine writes it. `is_loadable`: it has a port on the load bus.
    `is_prefetch`: it is a FIFO of rows that arrive from external memory already encoded.
    """

    rows: int
    encoding: RowEncoding
    family: str
    is_state: bool = False
    is_loadable: bool = False
    is_prefetch: bool = False
    allow_ultra: bool = False
    has_spare_rows: bool = False

    @property
    def spare_rows(self) -> int:
        return min(SPARE_ROWS, self.rows) * self.has_spare_rows

    @property
    def geometry(self) -> MemoryGeometry:
        writable = self.is_state or self.is_loadable or self.encoding.is_secded
        return MemoryGeometry(
            self.rows, self.encoding.width, writable, self.allow_ultra, self.family
        )

    def list_banks(self) -> list[BankSlice]:
        """The banks of the rows, then those of the spare rows."""
        spares = replace(self.geometry, rows=self.spare_rows).list_banks()
        return self.geometry.list_banks() + [bank._replace(first_row=self.rows) for bank in spares]


@dataclass(frozen=True)
class StateLayout:
    """`key` identifies the memory in `Design.corrections`."""

    name: str
    key: str
    buffer: StateBuffer
    form: MemoryForm


@dataclass(frozen=True, eq=False)
class MemoryTable:
    """A memory of `rows` rows of `slots` values, the first in the low bits.

    `field` is one of the node's, MASKS or CHECKSUMS. `port` distinguishes the weight memories.
    The table of a `StepScale` has all rows of one step, and then those of the next.
    """

    engine: Engine
    node: Node
    field: str
    rows: int
    slots: int
    bits: int
    port: int = 0

    @property
    def width(self) -> int:
        """The data bits of a row."""
        return self.slots * self.bits

    @property
    def is_synaptic(self) -> bool:
        """Whether it has a value for each synapse."""
        return self.field in ("weights", MASKS)

    @property
    def is_external(self) -> bool:
        return self.is_synaptic and self.node.name in self.engine.design.external_nodes

    @property
    def name(self) -> str:
        engine = self.engine
        if self.is_synaptic or self.field == CHECKSUMS:
            return f"{engine.label}_{self.field}{self.port if engine.weight_ports > 1 else ''}"
        return f"{engine.label}_{self.field}{engine.nodes.index(self.node)}"

    @property
    def key(self) -> str:
        """Identifies the table in `Design.corrections`. Weights and masks share a key."""
        if self.is_synaptic or self.field == CHECKSUMS:
            return _get_weights_key(self.engine)
        return f"{self.engine.index}/{self.field}{self.engine.nodes.index(self.node)}"

    @cached_property
    def form(self) -> MemoryForm:
        """For an external table, that of the rows in the external memory."""
        design = self.engine.design
        placement = design.placements.get(self.node.name) if self.is_synaptic else None
        code = _select_code(design, self.key)
        if (self.is_synaptic or self.field == CHECKSUMS) and uses_sum_check(self.engine):
            code = "sums"
        is_repairable = design.has_self_test
        copies = self._count_copies() if is_repairable and not self.is_synaptic else 1
        has_default_ultra = design.reloadable and design.family == "xcup" and not design.placements
        return MemoryForm(
            self.rows,
            _limit_parity(RowEncoding(self.width, code, copies, is_repairable), self.bits),
            design.family,
            is_loadable=design.reloadable or placement == "ultra",
            allow_ultra=placement == "ultra" or has_default_ultra,
        )

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of the stored values, with a shared value repeated for each channel."""
        shape = self.engine.output.shape
        if self.is_synaptic or self.field == CHECKSUMS:
            return self.engine.synapse.weights.shape
        if self.field == "shift":
            return ()
        if self.field == "zero_point":
            return shape[:1]
        if not self.engine.design.parameters[self.node.name][self.field].per_position:
            shape = shape[:1] + (1,) * (len(shape) - 1)
        return (self.node.steps, *shape) if isinstance(self.node, StepScale) else shape

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """`values`, which broadcast to `value_shape`, as [row, slot]. Unused slots hold 0."""
        shape = self.value_shape
        values = np.broadcast_to(values, shape)
        if isinstance(self.node, StepScale) and shape:
            return np.concatenate([self.engine.arrange_parameter(step) for step in values])
        if self.field == CHECKSUMS:
            return self.engine.arrange_weights(values, self.port).sum(axis=1, keepdims=True)
        if self.is_synaptic:
            return self.engine.arrange_weights(values, self.port)
        return self.engine.arrange_parameter(values) if shape else values[None, None]

    def _count_copies(self) -> int:
        """A value is lost only if every copy is faulty, and each matters more in a small table."""
        value_count = math.prod(self.value_shape)
        return 16 if value_count == 1 else 8 if value_count <= 32 else 4


def list_engine_tables(design: Design, engine: Engine) -> list[MemoryTable]:
    tables = []
    if engine.weight_ports:
        node, mask = engine.synapse, design.masks[engine.synapse.name]
        shapes = {"weights": (engine.weight_slots, node.weight_bits)}
        if mask:
            shapes[MASKS] = (engine.weight_slots, mask.bits)
        if uses_sum_check(engine):
            # A weight's error times a non-zero input is not 0 modulo 2^bits.
            bits = min(node.weight_bits + engine.inputs[0].bits - 1, design.types[node.name].bits)
            shapes[CHECKSUMS] = (1, bits)
        tables += [
            MemoryTable(engine, node, field, engine.weight_rows, *shape, port)
            for field, shape in shapes.items()
            for port in range(engine.weight_ports)
        ]
    for member in engine.nodes:
        for field, storage in design.parameters[member.name].items():
            # An engine without weight memories has its zero points in its logic too.
            if storage.constant is None and (field != "zero_point" or engine.weight_ports):
                rows, slots = engine.get_parameter_shape(per_position=storage.per_position)
                rows *= member.steps if isinstance(member, StepScale) else 1
                rows, slots = (1, 1) if field == "shift" else (rows, slots)
                tables.append(MemoryTable(engine, member, field, rows, slots, storage.bits))
    return tables


def uses_sum_check(engine: Engine) -> bool:
    """Whether errors in the weights are detected in the weighted sums, and not by check bits.

    A loadable memory has no need to, since its read-back tree computes the parity.
    """
    design, node = engine.design, engine.synapse
    is_fixed = not design.reloadable and design.placements.get(node.name, "block") == "block"
    mask = design.masks[node.name]
    bits = (
        engine.weight_ports * engine.weight_slots * (node.weight_bits + (mask.bits if mask else 0))
    )
    is_detected = _select_code(design, _get_weights_key(engine)) == "parity"
    return engine.supports_sum_check and is_fixed and is_detected and bits >= _MIN_SUM_CHECK_BITS


def get_state_layout(engine: Engine, buffer: StateBuffer) -> StateLayout:
    design, key = engine.design, f"{engine.index}/{buffer.name}"
    # One parity bit per byte fills the ninth bits of a RAM block.
    encoding = _limit_parity(
        RowEncoding(buffer.width, _select_code(design, key)), -(-buffer.width // 8)
    )
    form = MemoryForm(
        buffer.rows,
        encoding,
        design.family,
        is_state=True,
        is_loadable=design.has_self_test or design.is_sequence_state(buffer),
        has_spare_rows=design.has_self_test,
        # State needs no initial contents, so it moves to UltraRAM as soon as block RAM is short.
        allow_ultra=design.family == "xcup" and bool(design.placements),
    )
    return StateLayout(f"{engine.label}_{buffer.name}", key, buffer, form)


def list_prefetch_layouts(tables: Iterable[MemoryTable]) -> list[StateLayout]:
    """The FIFO memories of one engine's external `tables`."""
    external = [table for table in tables if table.is_external]
    layouts = []
    for table in external:
        design = table.engine.design
        minimum_rows = PREFETCH_READY_ROWS + math.ceil(_PREFETCH_BEATS / count_row_beats(external))
        rows = max(32, 1 << (minimum_rows - 1).bit_length())
        buffer = StateBuffer(f"{table.field}_prefetch", "prefetch", rows, table.width, table.bits)
        form = MemoryForm(
            rows,
            table.form.encoding,
            design.family,
            is_state=True,
            is_loadable=design.has_self_test,
            is_prefetch=True,
            has_spare_rows=design.has_self_test,
        )
        layouts.append(StateLayout(f"{table.name}_prefetch", table.key, buffer, form))
    return layouts


def list_state_layouts(engine: Engine) -> list[StateLayout]:
    layouts = [get_state_layout(engine, buffer) for buffer in engine.list_buffers(engine.design)]
    return layouts + list_prefetch_layouts(list_engine_tables(engine.design, engine))


def count_row_beats(external_tables: list[MemoryTable]) -> int:
    """The bus beats of one row of an engine's external tables, which lie side by side."""
    width = sum(table.form.encoding.width for table in external_tables)
    return -(-width // external_tables[0].engine.design.external_bus_bits)


def list_banks(tables: Iterable[MemoryTable]) -> tuple[Bank, ...]:
    return tuple(
        Bank(
            file=f"mem/{table.name}_{index}.mem",
            memory=table.name,
            loadable=table.form.is_loadable,
            **bank._asdict(),
        )
        for table in tables
        if not table.is_external
        for index, bank in enumerate(table.form.list_banks())
    )


def list_state_banks(layouts: Iterable[StateLayout]) -> tuple[StateBank, ...]:
    return tuple(
        StateBank(name=f"{layout.name}_{index}", memory=layout.name, **bank._asdict())
        for layout in layouts
        for index, bank in enumerate(layout.form.list_banks())
    )


def _select_code(design: Design, key: str) -> Code:
    correction = design.corrections.get(key)
    if design.protection == "full" or correction == "secded":
        return "secded"
    return "scrub" if correction == "scrub" else "parity" if design.is_protected else "none"


def _limit_parity(encoding: RowEncoding, parity_bits: int) -> RowEncoding:
    """A narrow row has only `parity_bits`, which detect any error in that many adjacent bits."""
    if encoding.code != "parity" or parity_bits >= MAX_PARITY_BITS:
        return encoding
    narrow = replace(encoding, parity_bits=parity_bits)
    return narrow if narrow.width <= ROW_BITS else encoding


def _get_weights_key(engine: Engine) -> str:
    return f"{engine.index}/weights"

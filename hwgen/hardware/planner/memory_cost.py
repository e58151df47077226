"""The resources and the read rate of a design's memories."""

import functools
import itertools
import math

from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.memory_geometry import (
    LUT_RAM_BITS,
    LUT_ROWS,
    MemoryGeometry,
    StateBuffer,
)
from hwgen.hardware.planner.memory_layout import (
    CHECKSUMS,
    MemoryForm,
    count_row_beats,
    get_state_layout,
    list_engine_tables,
    list_prefetch_layouts,
)
from hwgen.hardware.planner.memory_placement import count_positions, count_weight_bits
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.network.nodes import Synapse
from hwgen_common.formats.registers import ROW_BITS

# The rows, bits and 18 Kb blocks of each block RAM configuration.
_BLOCK_SHAPES = ((512, 36, 1), (1024, 18, 1), (2048, 9, 1), (4096, 4, 1), (4096, 9, 2))
# Yosys adds a block to save this many two-way multiplexers between blocks.
_MULTIPLEXERS_PER_BLOCK = 258

# LUTs per bit. A 6-input LUT in a reduction tree removes five bits.
_TREE_LUTS = 0.2
_SYNDROME_LUTS = 1.0
_CORRECTION_LUTS = 1.2
_VOTER_LUTS = 1.5
# The fraction of a large module's flip-flops that have a reset.
_CONTROL_FRACTION = 0.005


def estimate_table_resources(design: Design, engine: Engine) -> ResourceEstimate:
    """All tables of `engine`, with their checks, their load ports and any prefetch FIFO."""
    tables = list_engine_tables(design, engine)
    # The tables of all weight ports have the form of the first port's.
    on_chip = [table for table in tables if not table.port and not table.is_external]
    total = ResourceEstimate()
    for table in on_chip:
        count = engine.weight_ports if table.is_synaptic or table.field == CHECKSUMS else 1
        total += (estimate_memory_resources(table.form) + ResourceEstimate(luts=6)) * count
    if prefetch := list_prefetch_layouts(tables):
        width = sum(layout.form.encoding.width for layout in prefetch)
        total += ResourceEstimate(luts=110, ffs=100 + width + design.external_bus_bits)
        total = sum((estimate_memory_resources(layout.form) for layout in prefetch), total)
    if checksums := [table for table in tables if table.field == CHECKSUMS]:
        terms = len(checksums) * (1 + engine.inputs[0].bits) + engine.folding.out_width + 4
        total += ResourceEstimate(luts=50, ffs=50) + ResourceEstimate(1, 2) * (
            terms * checksums[0].bits
        )
    if design.has_self_test:
        # The test port of the FIFOs, which are about as wide as the engine's streams.
        bits = engine.output.bits * engine.folding.out_width
        bits += engine.inputs[0].bits * engine.folding.in_width * bool(tables)
        total += ResourceEstimate(luts=40 + 1.5 * bits, ffs=60 + bits)
    if any(table.form.is_loadable for table in on_chip):
        total += ResourceEstimate(luts=ROW_BITS * _TREE_LUTS, ffs=2 * ROW_BITS)
    return total


def estimate_buffer_resources(engine: Engine, buffer: StateBuffer) -> ResourceEstimate:
    return estimate_memory_resources(get_state_layout(engine, buffer).form)


def add_triplication(design: Design, usage: ResourceEstimate) -> ResourceEstimate:
    """The `usage` of one module, with the copies and voters of its triplicated registers."""
    control_ffs = min(usage.ffs, 150 + _CONTROL_FRACTION * usage.ffs)
    ffs = {"none": 0, "control": control_ffs, "all": usage.ffs}[design.triplication]
    return usage + ResourceEstimate(luts=_VOTER_LUTS * ffs, ffs=2 * ffs) if ffs else usage


def estimate_fifo_storage(rows: int, width: int) -> ResourceEstimate:
    return _estimate_storage(MemoryGeometry(rows, width))


def estimate_control_resources(design: Design) -> ResourceEstimate:
    """The control registers, and the logic between them and the engines."""
    return (
        ResourceEstimate(luts=160, ffs=300)
        + ResourceEstimate(luts=500, ffs=5 * ROW_BITS) * design.has_load_bus
        + ResourceEstimate(luts=120, ffs=130) * design.is_protected
        + ResourceEstimate(luts=800, ffs=3 * ROW_BITS) * design.has_self_test
        + ResourceEstimate(luts=90, ffs=80 + design.external_bus_bits) * bool(design.external_nodes)
    )


def get_cycles_per_weight_row(design: Design, engine: Engine) -> float:
    """External engines share the bus, each in proportion to the weights that it reads."""
    if not isinstance(engine.head, Synapse) or engine.head.name not in design.external_nodes:
        return 1.0
    tables = [table for table in list_engine_tables(design, engine) if table.is_external]
    traffic = _count_external_traffic(design)
    bus_fraction = traffic[engine.head.name] / sum(traffic.values())
    return count_row_beats(tables) * design.external_cycles_per_beat / bus_fraction


@functools.lru_cache(maxsize=1)
def _count_external_traffic(design: Design) -> dict[str, int]:
    """The bits that each external layer reads per step."""
    return {
        node.name: count_weight_bits(design, node) * count_positions(design, node)
        for node in design.network.synapses
        if node.name in design.external_nodes
    }


@functools.lru_cache(maxsize=1 << 14)
def estimate_memory_resources(form: MemoryForm) -> ResourceEstimate:
    encoding, width = form.encoding, form.encoding.width
    address_bits, bank_width = form.rows.bit_length(), min(width, ROW_BITS)
    luts: float = encoding.data_bits * math.ceil((encoding.copies - 1) / 5)
    ffs = 0.0
    if form.is_loadable or encoding.code == "scrub":
        luts += (width - bank_width + 5 * bank_width * form.is_loadable / 4) * _TREE_LUTS
        luts += (5 * len(form.list_banks()) + address_bits) * form.is_loadable
        ffs += 1.25 * width
    if encoding.has_check_bits:
        luts += 4 + address_bits * (1 if form.is_state else 2.5)
        ffs += 12 + 2 * address_bits
    is_encoded_on_write = form.is_state and not form.is_prefetch
    if encoding.code == "parity":
        luts += _TREE_LUTS * (
            (bank_width if form.is_loadable else width) + width * is_encoded_on_write
        )
        ffs += _TREE_LUTS * (width - bank_width)
    elif encoding.code == "scrub":
        luts += 40 + bank_width * (_SYNDROME_LUTS + _CORRECTION_LUTS + form.is_loadable)
        ffs += 2 * bank_width + 6 * address_bits
    elif encoding.code == "secded":
        luts += width * (_SYNDROME_LUTS * (1 + is_encoded_on_write) + _CORRECTION_LUTS)
        luts += width * (form.is_loadable and not form.is_state)
        ffs += width * (not form.is_state)
    total = _estimate_storage(form.geometry) + ResourceEstimate(luts, ffs)
    if spare_rows := form.spare_rows:
        total += estimate_fifo_storage(spare_rows, width)
        total += ResourceEstimate(
            2 * width + spare_rows * (4 + address_bits), spare_rows * address_bits
        )
    return total


def _estimate_storage(geometry: MemoryGeometry) -> ResourceEstimate:
    rows, width = geometry.rows, geometry.width
    depth = min(rows, geometry.bank_rows)
    page_count = math.ceil(rows / depth)
    style = geometry.select_style(depth, min(width, ROW_BITS))
    output = ResourceEstimate(luts=_count_multiplexer_luts(page_count, width), ffs=width)
    if style == "ultra":
        return output + ResourceEstimate(urams=page_count * math.ceil(width / 72))
    if style == "block":
        banks = itertools.product(
            ((depth, rows // depth), (rows % depth, 1)),
            ((ROW_BITS, width // ROW_BITS), (width % ROW_BITS, 1)),
        )
        return sum((_estimate_block_bank(r, b) * (m * n) for (r, m), (b, n) in banks), output)
    if geometry.writable:
        cell_width = LUT_RAM_BITS * (2 if rows <= 32 else 1)
        cell_count = math.ceil(width / cell_width) * math.ceil(rows / LUT_ROWS)
        return output + ResourceEstimate(luts=8 * cell_count * (rows > 1), ffs=width)
    # A shallow bank has few distinct columns, and synthesis merges equal ones.
    load_factor = min(width, ROW_BITS) / 2 ** min(rows, 24)
    columns = page_count * width * -math.expm1(-load_factor) / load_factor * (rows > 2)
    return output + ResourceEstimate(luts=columns, ffs=columns)


def _count_multiplexer_luts(inputs: int, width: int) -> int:
    return width * math.ceil(max(0, inputs - 1) / 3)


@functools.lru_cache(maxsize=1 << 12)
def _estimate_block_bank(rows: int, width: int) -> ResourceEstimate:
    """A bank that is deeper than its blocks selects among their outputs in LUTs."""
    options = [
        (-(-rows // depth), -(-rows // depth) * -(-width // bits) * size)
        for depth, bits, size in _BLOCK_SHAPES
    ]
    levels, blocks = min(options, key=lambda o: o[1] + o[0] * width / _MULTIPLEXERS_PER_BLOCK)
    return ResourceEstimate(luts=_count_multiplexer_luts(levels, width), bram18=blocks)

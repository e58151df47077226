"""The design under test of a plan or of a build directory: exactly the bits that it stores."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from hwgen.builds.contents import compute_contents
from hwgen.builds.options import BuildOptions
from hwgen.builds.sites import (
    Part,
    StoredField,
    decode_weights,
    list_stored_fields,
    locate_stored_bits,
)
from hwgen.builds.writer import write_core, write_manifest
from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.fingerprints import hash_text
from hwgen.experiments.campaigns.sample_records import count_sample_records
from hwgen.experiments.campaigns.sites import (
    FIELD_TARGETS,
    FaultSite,
    list_neuron_sites,
    map_layers,
)
from hwgen.experiments.campaigns.state_sites import read_core_state
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.planner.memory_map import MemoryMap
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen.network.model import Model
from hwgen.network.nodes import Neuron, sign_extend
from hwgen_common.formats.contents import FIRST_EXTERNAL_TABLE, Contents, read_external_table
from hwgen_common.formats.manifest import FaultMasks, read_manifest

_DEFAULT_BOARD = "generic"


def plan_default_build(model: Model, fault_masks: FaultMasks = "rom") -> Plan:
    """Weights that are bounded as they are read can be built only with baked masks."""
    is_bounded = any(node.read_bound is not None for node in model.network.synapses)
    options = BuildOptions(fault_masks="baked" if is_bounded else fault_masks)
    return options.create_plan(model, load_board(_DEFAULT_BOARD))


def create_plan_design(plan: Plan, name: str) -> DesignUnderTest:
    design, sites = plan.design, tuple(_list_stored_sites(plan))
    description = f"{name} (fault_masks={design.fault_masks}, protect={design.protection})"
    stored_weights = {site.node for site in sites if site.target == "weight"}
    if absent := [n.name for n in design.network.synapses if n.name not in stored_weights]:
        description += f", with the weights of {', '.join(absent)} in lookup tables"
    layout = [(s.node, s.target_name, s.size, s.bits, s.protection) for s in sites]
    return DesignUnderTest(
        description=description,
        identity=f"{design.fault_masks}, protect {design.protection}, {hash_text(layout)}",
        network=design.network,
        sites=sites,
        plan=plan,
        protection=design.protection,
        resources=estimate_plan_resources(plan).to_resources(design.family),
    )


def write_rtl(directory: Path, model: Model, plan: Plan) -> Path:
    """Write as much of a build as a simulator needs."""
    directory.mkdir()
    board = load_board(_DEFAULT_BOARD)
    write_manifest(directory, write_core(directory, model, plan, board, "hwgen", "verilog"))
    return directory


def add_state_sites(design: DesignUnderTest) -> DesignUnderTest:
    """`design` with the state of its RTL, whose membrane memories replace the fast path's."""
    assert design.build_directory is not None
    manifest = read_manifest(design.build_directory)
    state = read_core_state(design.build_directory, design.network)
    stored = (site for site in design.sites if "membrane" not in (site.target, site.field))
    layout = [(e.path, e.name, e.width, e.depth) for e in state.elements]
    return replace(
        design,
        identity=f"{design.identity}, state {hash_text(layout)}",
        sites=(*stored, *state.members),
        state=state,
        cycle_count=math.ceil(manifest.cycles_per_sample * count_sample_records(manifest.wire)),
    )


def _list_stored_sites(plan: Plan) -> Iterator[FaultSite]:
    network, layers = plan.design.network, map_layers(plan.design.network)
    fields = {(stored.node, stored.field): stored for stored in list_stored_fields(plan)}
    get_contents = cache(partial(compute_contents, plan))
    for node in network.nodes:
        for field, target in FIELD_TARGETS.items():
            if (stored := fields.get((node.name, field))) is None:
                continue
            site = FaultSite(
                layer=layers[node.name],
                node=node.name,
                target=target,
                field=field,
                shape=stored.shape,
                bits=stored.bits,
                copies=stored.copies * stored.replicas,
                protection=stored.protection,
                is_replicated=stored.replicas > 1,
            )
            if stored.codes is None:
                yield replace(site, signed=True)
            else:
                read_words = partial(_read_codes, stored)
                decode_words = partial(_decode_codes, plan, fields, stored)
                yield replace(site, read_words=read_words, decode_words=decode_words)
            overheads: dict[Part, int] = {
                "check": stored.check_bits,
                "padding": stored.padding_bits,
            }
            for part, count in overheads.items():
                read_cells = partial(_read_cells, plan, get_contents, stored, part)
                overhead = replace(
                    site, target=part, shape=(count,), bits=1, copies=1, is_replicated=False
                )
                if count:
                    yield (
                        overhead
                        if stored.codes is None
                        else replace(overhead, read_words=read_cells)
                    )
        if isinstance(node, Neuron):
            yield from list_neuron_sites(network, node, layers[node.name])[1:]


def _read_codes(stored: StoredField, indices: np.ndarray) -> np.ndarray:
    assert stored.codes is not None
    return stored.codes.flat[indices % stored.codes.size]  # every replica holds the same codes


def _combine_copies(stored: StoredField, indices: np.ndarray) -> np.ndarray:
    """The code that the hardware reads, which is the XOR of the copies."""
    assert stored.codes is not None
    by_copy = stored.codes.reshape(stored.copies, -1)
    return np.bitwise_xor.reduce(by_copy[:, indices % by_copy.shape[1]])


def _decode_codes(
    plan: Plan,
    fields: dict[tuple[str, str], StoredField],
    stored: StoredField,
    indices: np.ndarray,
    words: np.ndarray,
) -> np.ndarray:
    codes = _combine_copies(stored, indices) ^ _read_codes(stored, indices) ^ words
    if stored.field not in ("weights", "masks"):
        return sign_extend(codes, stored.bits) if stored.signed else codes
    operands = {
        field: _combine_copies(fields[stored.node, field], indices)
        for field in ("weights", "masks")
        if (stored.node, field) in fields
    } | {stored.field: codes}
    return decode_weights(plan, stored.node, operands["weights"], operands.get("masks"))


def _read_cells(
    plan: Plan,
    get_contents: Callable[[], Contents],
    stored: StoredField,
    part: Part,
    indices: np.ndarray,
) -> np.ndarray:
    banks, rows, bits = locate_stored_bits(
        plan, stored.node, stored.field, part, indices, indices * 0
    )
    contents = get_contents()
    bank_words = dict(enumerate(contents.banks))
    for number, table in enumerate(MemoryMap(plan).external_tables, FIRST_EXTERNAL_TABLE):
        if number in banks and contents.external is not None:
            bank_words[number] = read_external_table(contents.external, table)
    words = [
        bank_words[bank][row, bit // 32] for bank, row, bit in zip(banks, rows, bits, strict=True)
    ]
    return np.array(words, np.int64) >> bits % 32 & 1

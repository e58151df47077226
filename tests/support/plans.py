"""Plans that no search would choose, and their build directories."""

from dataclasses import replace

import numpy as np

from hwgen.builds.writer import write_core, write_manifest
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import INGRESS
from hwgen.hardware.planner.engines import list_implementations
from hwgen.hardware.planner.partition import get_input_type, partition_network
from hwgen.hardware.planner.plan import create_plan
from hwgen.hardware.planner.ports import Ingress
from hwgen.hardware.planner.resources import estimate_engine_resources
from hwgen_common.formats.engine_records import Folding

# Larger engines are drawn only where there is no other, which keeps simulators quick to compile.
MAX_ENGINE_LUTS = 2500


def draw_plan(network, fault_masks, seed, *, design=None, prefer=lambda engine: True):
    """A plan of random implementations and foldings; where possible, ones that `prefer` accepts."""
    generator = np.random.default_rng(seed)

    def pick(choices):
        return choices[generator.integers(len(choices))]

    def draw_engine(engine):
        option = pick(list_implementations(engine))
        target_cycles = option.frames * option.output.size * pick([0.01, 0.3, 1, 3, 30, 1e6])
        candidate = pick(list(option.list_candidates(target_cycles)) or [None])
        return candidate and pick(list(candidate.list_arithmetic_variants(use_primitives=True)))

    design = design or Design(network, fault_masks, any_fault_map=fault_masks == "ram")
    ingress = Ingress(get_input_type(design), network.frames, pick([32, 32, 64, 512]), 4)
    engines, result = partition_network(design)
    widths = {INGRESS: ingress.width}
    for index, engine in enumerate(engines):
        engine = replace(engine, source_width=widths.get(engine.sources[0], 1))
        drawn = filter(None, (draw_engine(engine) for _ in range(12)))
        engines[index] = min(
            drawn,
            key=lambda e: (not prefer(e), max(estimate_engine_resources(e).luts, MAX_ENGINE_LUTS)),
        )
        widths[index] = engines[index].folding.out_width
    return create_plan(design, ingress, engines, result)


def fold_plan(network, fault_masks, **choices):
    """A plan with an (implementation, folding) for the named engines. The others are serial."""
    design = Design(network, fault_masks, any_fault_map=fault_masks == "ram")
    engines, result = partition_network(design)
    for engine in list(engines):
        if engine.name in choices:
            implementation, folding = choices.pop(engine.name)
            (option,) = (
                e for e in list_implementations(engine) if e.implementation == implementation
            )
            engines[engine.index] = replace(option, folding=Folding(**folding))
    assert not choices, f"expected names among {[engine.name for engine in engines]}"
    return create_plan(
        design, Ingress(get_input_type(design), network.frames, 32, 4), engines, result
    )


def write_plan(directory, model, plan, hdl="verilog"):
    """Write the core alone, without the project, the test bench and the report."""
    directory.mkdir(parents=True)
    manifest = write_core(directory, model, plan, load_board("generic"), "hwgen", hdl)
    write_manifest(directory, manifest)
    return directory

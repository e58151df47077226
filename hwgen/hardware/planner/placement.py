"""Assigning engines to the dies (SLRs) of a device that has several."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.buffers import EGRESS
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.resources import (
    estimate_edge_resources,
    estimate_engine_resources,
    estimate_port_resources,
)
from hwgen_common.formats.registers import ROW_BITS

# The partial assignments that are kept after each engine.
_BEAM_WIDTH = 192
# A stream's wires besides its payload: valid and ready.
_HANDSHAKE_WIRES = 2
# An upper bound on the wires between the control registers and one engine's memories.
_MEMORY_WIRES = 2 * ROW_BITS + 48


class _Assignment(NamedTuple):
    slrs: tuple[int, ...]
    usage: np.ndarray  # [SLR, resource]
    wires: np.ndarray  # by boundary


def assign_slrs(plan: Plan, board: Board) -> Plan | None:
    """`plan` with each engine on a die, or None if no assignment fits every die and boundary.

    An assignment that `plan` already has is kept if it fits.
    """
    if not board.slrs:
        return plan
    if has_slrs(plan) and (placed := _search_slrs(plan, board, keep=True)):
        return placed
    return _search_slrs(plan, board, keep=False)


def has_slrs(plan: Plan) -> bool:
    return plan.engines[0].slr is not None


def _search_slrs(plan: Plan, board: Board, *, keep: bool) -> Plan | None:
    """A beam search, over the assignments with the fewest crossing wires and the most balanced."""
    shell, design = board.shell_slr, plan.design
    budgets = np.array([list(slr.budget.model_dump().values()) for slr in board.slrs]).clip(0.5)

    def to_vector(estimate: ResourceEstimate) -> np.ndarray:
        return np.array(list(estimate.to_resources(board.family).model_dump().values()))

    def count_wires(first: int, second: int, wires: int) -> np.ndarray:
        boundaries = np.arange(len(board.slrs) - 1)
        return wires * ((min(first, second) <= boundaries) & (boundaries < max(first, second)))

    initial = np.zeros(budgets.shape)
    initial[shell] = to_vector(estimate_port_resources(plan))
    beam = [_Assignment((), initial, count_wires(0, 0, 0))]
    for engine in plan.engines:
        outputs = (edge for edge in plan.edges if edge.source == engine.index)
        fifos = (estimate_edge_resources(plan, edge) for edge in outputs)
        resources = to_vector(sum(fifos, estimate_engine_resources(engine)))
        # An edge is counted with the later of its engines. The ports have negative indices.
        links = []
        for edge in plan.edges:
            if max(edge.source, edge.sink) == engine.index:
                tensor_type, width = plan.get_stream(edge.source)
                other = EGRESS if edge.source == edge.sink else min(edge.source, edge.sink)
                links.append((other, width * tensor_type.bits + _HANDSHAKE_WIRES))
        if engine.head and engine.head.name in design.external_nodes:
            links.append((EGRESS, design.external_bus_bits))
        if design.reloadable and any(table.engine is engine for table in plan.tables):
            links.append((EGRESS, _MEMORY_WIRES))

        choices = [plan.get_slr(engine.index)] if keep else list(range(len(board.slrs)))
        # The sequence flags of a streaming core have no crossing registers.
        choices = [shell] if engine.needs_sequence_flags else choices
        extended = []
        for slrs, usage, wires in beam:
            for slr in choices:
                new_usage = usage.copy()
                new_usage[slr] += resources
                ends = ((shell if other < 0 else slrs[other], count) for other, count in links)
                new_wires = sum((count_wires(end, slr, count) for end, count in ends), wires)
                if (new_usage <= budgets).all() and (new_wires <= board.slr_crossing_wires).all():
                    extended.append(_Assignment((*slrs, slr), new_usage, new_wires))
        extended.sort(key=lambda a: (a.wires.sum(), sum(slr != shell for slr in a.slrs)))
        remainder = sorted(extended[_BEAM_WIDTH // 2 :], key=lambda a: (a.usage / budgets).max())
        beam = extended[: _BEAM_WIDTH // 2] + remainder[: _BEAM_WIDTH // 2]
        if not beam:
            return None
    engines = (replace(e, slr=slr) for e, slr in zip(plan.engines, beam[0].slrs, strict=True))
    return replace(plan, engines=tuple(engines), shell_slr=shell)

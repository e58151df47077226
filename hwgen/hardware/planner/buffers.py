"""The edges between engines, and the FIFO depths that keep branches from deadlocking."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hwgen.hardware.planner.engine import INGRESS, Engine

# As an `Edge.sink`, the core's output.
EGRESS = -2

MIN_DEPTH = 16


class Edge(NamedTuple):
    source: int
    sink: int
    operand: int = 0

    @property
    def name(self) -> str:
        return "result" if self.sink == EGRESS else f"l{self.sink}_i{self.operand}"


def list_edges(engines: Sequence[Engine], result: int) -> list[Edge]:
    inner = [
        Edge(source, engine.index, operand)
        for engine in engines
        for operand, source in enumerate(engine.sources)
    ]
    return [*inner, Edge(result, EGRESS)]


def compute_fifo_depths(
    engines: Sequence[Engine], edges: list[Edge], frame_beats: dict[int, int], step_cycles: float
) -> dict[Edge, int]:
    """The FIFO depth, in beats, of each edge that needs one. `frame_beats` is by source.

    Where two branches meet again, each must hold all that the other consumes before it produces
    any output.
    """
    lags = [engine.lag_frames + engine.pipeline_cycles / step_cycles for engine in engines]
    depths = {}
    for source, beats in frame_beats.items():
        branches = [edge for edge in edges if edge.source == source]
        paths = {edge: _find_longest_lags(edge, edges, lags) for edge in branches if branches[1:]}
        for edge in branches:
            waits = (_compute_wait(paths[edge], lag) for e, lag in paths.items() if e != edge)
            frames = max(waits, default=0)
            frames += engines[edge.sink].input_fifo_frames if edge.sink != EGRESS else 0
            if frames or paths:
                depths[edge] = max(MIN_DEPTH, 1 << math.ceil(math.log2(frames * beats + 1)))
    return depths


def list_loops(engines: Sequence[Engine], edges: list[Edge]) -> list[list[Engine]]:
    """For each engine that closes a recurrent loop, the engines on that loop."""
    loops = []
    zero_lags = [0.0] * len(engines)
    for delay in (engine for engine in engines if engine.closes_loop):
        start = Edge(delay.sources[0], delay.index)
        descendants = {edge.sink for edge in _find_longest_lags(start, edges, zero_lags)} - {EGRESS}
        if start.source in descendants:
            ancestors = {start.source}
            for _ in engines:
                ancestors |= {edge.source for edge in edges if edge.sink in ancestors & descendants}
            loops.append([engines[index] for index in sorted(descendants & ancestors)])
    return loops


def _find_longest_lags(start: Edge, edges: list[Edge], lags: list[float]) -> dict[Edge, float]:
    """The longest lag from `start` to each edge after it, up to any loop back to its source."""
    edge_lags = {start: 0.0}
    onward = sorted(edge for edge in edges if edge.source not in (start.source, INGRESS))
    input_lags = {start.sink: 0.0}
    # Engines are in topological order except for the edges into delays. Each needs one more pass.
    pass_count = 1 + sum(0 <= edge.sink < edge.source for edge in edges)
    for edge in itertools.chain(*[onward] * pass_count):
        if edge.source in input_lags and edge not in edge_lags:
            edge_lags[edge] = input_lags[edge.source] + lags[edge.source]
            input_lags[edge.sink] = max(input_lags.get(edge.sink, 0), edge_lags[edge])
    return edge_lags


def _compute_wait(own: dict[Edge, float], other: dict[Edge, float]) -> float:
    """The frames that a branch waits for `other`, at the engines where they first meet."""
    waits = [0.0]
    for edge in own:
        for opposite, lag in other.items():
            meets = opposite.sink == edge.sink and opposite.operand != edge.operand
            if meets and (edge not in other or opposite not in own):
                waits.append(lag)
    return max(waits)

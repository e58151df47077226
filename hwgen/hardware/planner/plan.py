"""A plan: everything that the generator needs, and the estimates that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from hwgen.hardware.planner.buffers import Edge, compute_fifo_depths, list_edges, list_loops
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import INGRESS, Engine, StreamTimes
from hwgen.hardware.planner.geometry import count_beats
from hwgen.hardware.planner.memory_layout import MemoryTable, list_banks, list_engine_tables
from hwgen.hardware.planner.ports import (
    Ingress,
    build_wire_format,
    count_result_words,
    get_stream_layout,
)
from hwgen.network.nodes import Neuron, Node
from hwgen.network.ranges import TensorType
from hwgen_common.formats.engine_records import Probe
from hwgen_common.formats.memory_records import Bank
from hwgen_common.formats.wire import WireFormat

# The register stages of the core's input, and of its output.
_PORT_CYCLES = 2


@dataclass(frozen=True, eq=False)
class Plan:
    design: Design
    ingress: Ingress
    engines: tuple[Engine, ...]
    result: int  # the index of the engine whose output leaves the core
    notes: tuple[str, ...] = ()  # decisions of the planner that the user should know of
    shell_slr: int = 0  # the die of the core's ports and control registers

    @cached_property
    def wire(self) -> WireFormat:
        return build_wire_format(self.ingress, self.engines[self.result])

    def get_stream(self, source: int) -> tuple[TensorType, int]:
        """The type and beat width of an engine's output, or of INGRESS."""
        if source == INGRESS:
            return self.ingress.tensor_type, self.ingress.width
        return self.engines[source].output, self.engines[source].folding.out_width

    def get_slr(self, index: int) -> int:
        """The die of an engine, of INGRESS or of EGRESS."""
        slr = self.engines[index].slr if index >= 0 else None
        return self.shell_slr if slr is None else slr

    @cached_property
    def edges(self) -> list[Edge]:
        return list_edges(self.engines, self.result)

    @cached_property
    def fifo_depths(self) -> dict[Edge, int]:
        beats = {edge.source: count_beats(*self.get_stream(edge.source)) for edge in self.edges}
        step_cycles = self.estimate_cycles() / self.design.network.steps
        return compute_fifo_depths(self.engines, self.edges, beats, step_cycles)

    @cached_property
    def _loops(self) -> list[list[Engine]]:
        return list_loops(self.engines, self.edges)

    def estimate_cycles(self, *, worst_case: bool = False) -> float:
        """The mean initiation interval per sample. With `worst_case`, every input is non-zero."""
        steps = self.design.network.steps
        cycles = max(
            self.ingress.cycles + self.wire.header_bytes * 8 // self.wire.bus_bits,
            count_result_words(self.wire),
            *(engine.estimate_cycles(worst_case=worst_case) for engine in self.engines),
            *(_estimate_loop_cycles(loop, worst_case) * steps for loop in self._loops),
        )
        if worst_case:
            return cycles
        # A sample takes as long as its slowest engine, and which one that is varies with the data.
        by_quantile = reduce(np.maximum, (engine.list_sample_cycles() for engine in self.engines))
        port_cycles = max(self.ingress.cycles, count_result_words(self.wire))
        return max(cycles, float(np.maximum(by_quantile, port_cycles).mean()))

    def estimate_latency(self) -> float:
        """Cycles from a sample's first input word to its last result word, in an idle core."""
        frame_cycles = self.ingress.cycles / self.ingress.frames
        times = {INGRESS: StreamTimes(0, frame_cycles, self.ingress.cycles)}
        for engine in self.engines:
            arrivals = [times.get(source, StreamTimes(0, 0, 0)) for source in engine.sources]
            arrival = StreamTimes(*(max(cycles) for cycles in zip(*arrivals, strict=True)))
            times[engine.index] = engine.estimate_output_times(arrival)
        result, later_steps = times[self.result], self.design.network.steps - 1
        pipeline_cycles = self.ingress.on_chip.estimate_latency() if self.ingress.on_chip else 0
        return (
            2 * _PORT_CYCLES
            + pipeline_cycles
            + max(
                result.last_frame,
                result.first_beat + count_result_words(self.wire),
                *(
                    result.first_frame + later_steps * _estimate_loop_cycles(loop, False)
                    for loop in self._loops
                ),
            )
        )

    @cached_property
    def tables(self) -> list[MemoryTable]:
        return [
            table for engine in self.engines for table in list_engine_tables(self.design, engine)
        ]

    @cached_property
    def banks(self) -> tuple[Bank, ...]:
        return list_banks(self.tables)

    @cached_property
    def probes(self) -> tuple[Probe, ...]:
        """Each neuron's membrane and output, and the output of each engine."""
        probes = []
        for engine in self.engines:
            for node in engine.nodes:
                output_type = self.design.types[node.name]
                if isinstance(node, Neuron):
                    membrane_type = TensorType(output_type.shape, *node.membrane_range)
                    probes.append(_create_probe(engine, node, "membrane", membrane_type))
                if isinstance(node, Neuron) or node is engine.nodes[-1]:
                    probes.append(_create_probe(engine, node, "output", output_type))
        return tuple(probes)


def create_plan(design: Design, ingress: Ingress, engines: Sequence[Engine], result: int) -> Plan:
    """A plan of folded `engines`, each of which is given the beat width of its first source."""
    pixels = min((e.in_pixels for e in engines if INGRESS in e.sources), default=1)
    ingress = replace(ingress, pixels=pixels)
    widths = {INGRESS: ingress.width} | {e.index: e.folding.out_width for e in engines}
    connected = tuple(replace(e, source_width=widths[e.sources[0]]) for e in engines)
    return Plan(design, ingress, connected, result)


def _create_probe(
    engine: Engine, node: Node, site: Literal["output", "membrane"], tensor_type: TensorType
) -> Probe:
    width = engine.folding.out_width
    return Probe(
        node=node.name,
        site=site,
        layout=get_stream_layout(tensor_type, width),
        width=width,
        bits=tensor_type.bits,
        frames=engine.frames,
    )


def _estimate_loop_cycles(loop: list[Engine], worst_case: bool) -> float:
    """A step of a recurrent loop cannot start until the previous one has gone around it."""
    cycles = {engine: engine.estimate_step_cycles(worst_case=worst_case) for engine in loop}
    streaming = max(n for engine, n in cycles.items() if not engine.consumes_whole_frame)
    blocking = sum(n for engine, n in cycles.items() if engine.consumes_whole_frame)
    # The first blocking engine overlaps with the stream that feeds it.
    return sum(engine.pipeline_cycles for engine in loop) + max(streaming, blocking)

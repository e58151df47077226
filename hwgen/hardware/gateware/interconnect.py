"""The engines of a plan, and the streams and resets between them."""

from functools import cache

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring

from hwgen.hardware.gateware.engines import get_component_class
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.memory.inferred import DieLink
from hwgen.hardware.gateware.memory.system import MemorySystem
from hwgen.hardware.gateware.pipeline import register_signal
from hwgen.hardware.gateware.slr_crossing import CrossingReceiver, CrossingRegister
from hwgen.hardware.gateware.streams import (
    Fifo,
    WidthConverter,
    create_beat_layout,
    fork_stream,
    is_transfer,
)
from hwgen.hardware.planner.buffers import EGRESS, Edge
from hwgen.hardware.planner.engine import INGRESS
from hwgen.hardware.planner.plan import Plan


class Interconnect:
    """Adds the engines to `top`, with the blocks between them.

    The blocks on the die of the core's ports go in `network`. Any other block of SLR n is an
    instance in `top` whose name starts with `slr<n>_`, which is how pblocks select it.
    """

    def __init__(
        self, library: Library, plan: Plan, top: Module, network: Module, reset: Value
    ) -> None:
        self._library, self._plan, self._top, self._network = library, plan, top, network
        self.components: list[wiring.Component] = []
        self._resets = {plan.shell_slr: reset}
        self._define_register = cache(
            lambda bits: library.define(f"crossing_register{bits}", CrossingRegister(bits))
        )

    def connect_engines(
        self, memory_system: MemorySystem, samples: stream.Interface
    ) -> stream.Interface:
        """Feed `samples` through the engines, and return the stream of results."""
        plan, top = self._plan, self._top
        components = self.components
        for engine in plan.engines:
            component = get_component_class(engine)(self._library, memory_system, plan, engine)
            reset = self._get_reset(plan.get_slr(engine.index))
            top.submodules[engine.label] = self._library.add(
                engine.label,
                component,
                engine.describe(),
                rst=register_signal(top, reset, f"{engine.label}_reset"),
                die_link=self._create_link(engine.label, plan.get_slr(engine.index)),
            )
            components.append(component)
        memory_system.connect_engines(top, components, self._transfer)

        ends: dict[Edge, stream.Interface] = {}
        for source, port in [(INGRESS, samples), *enumerate(c.o for c in components)]:
            for edge, branch in self._add_branches(source, port).items():
                ends[edge] = self._cross_dies(edge, branch)
        for edge, end in ends.items():
            if edge.sink != EGRESS:
                sink = components[edge.sink].inputs[edge.operand]
                wiring.connect(top, self._convert_width(edge, end), sink)
        return ends[Edge(plan.result, EGRESS)]

    def _get_reset(self, slr: int) -> Value:
        if slr not in self._resets:
            shell = self._plan.shell_slr
            self._resets[slr] = self._transfer(f"reset{slr}", self._resets[shell], shell, slr)
        return self._resets[slr]

    def _add_block(self, name: str, block: wiring.Component, slr: int) -> None:
        if slr == self._plan.shell_slr:
            self._network.submodules[name] = block
        else:
            instance = self._library.add(
                name, block, rst=self._get_reset(slr), die_link=self._create_link(name, slr)
            )
            self._top.submodules[f"slr{slr}_{name}"] = instance

    def _create_link(self, name: str, slr: int) -> DieLink:
        shell = self._plan.shell_slr
        return DieLink(
            send=lambda signal: self._transfer(f"{name}_{signal.name}", signal, shell, slr),
            receive=lambda signal: self._transfer(f"{name}_{signal.name}", signal, slr, shell),
        )

    def _transfer(self, name: str, value: Value, source: int, sink: int) -> Value:
        """`value` on the die `sink`, through a register on each side of every boundary."""
        direction = 1 if sink > source else -1
        for slr in range(source, sink, direction):
            for side, suffix in ((slr, "tx"), (slr + direction, "rx")):
                label = f"slr{side}_{name}_{suffix}"
                output = Signal(len(value), name=f"{label}_data")
                self._top.submodules[label] = self._define_register(len(value))(i=value, o=output)
                value = output
        return value

    def _add_branches(self, source: int, port: stream.Interface) -> dict[Edge, stream.Interface]:
        plan = self._plan
        edges = [edge for edge in plan.edges if edge.source == source]
        if edges[0] not in plan.fifo_depths:
            return {edges[0]: port}
        layout = create_beat_layout(*plan.get_stream(source))
        fifos = {edge: Fifo(layout, plan.fifo_depths[edge]) for edge in edges}
        for edge, fifo in fifos.items():
            self._add_block(f"{edge.name}_fifo", fifo, plan.get_slr(source))
        fork_stream(self._top, port, [fifo.i for fifo in fifos.values()])
        return {edge: fifo.o for edge, fifo in fifos.items()}

    def _cross_dies(self, edge: Edge, port: stream.Interface) -> stream.Interface:
        source, sink = self._plan.get_slr(edge.source), self._plan.get_slr(edge.sink)
        if source == sink:
            return port
        layout = create_beat_layout(*self._plan.get_stream(edge.source))
        receiver = CrossingReceiver(layout, 2 * abs(sink - source))
        self._add_block(f"{edge.name}_receiver", receiver, sink)
        beat = self._transfer(
            f"{edge.name}_beat", Cat(is_transfer(port), port.payload), source, sink
        )
        ready = self._transfer(f"{edge.name}_ready", receiver.not_almost_full, sink, source)
        self._top.d.comb += [Cat(receiver.valid, receiver.payload).eq(beat), port.ready.eq(ready)]
        return receiver.o

    def _convert_width(self, edge: Edge, source: stream.Interface) -> stream.Interface:
        """The stream in beats of the width that its sink takes."""
        tensor_type, width = self._plan.get_stream(edge.source)
        conversions = self._plan.engines[edge.sink].list_width_conversions(edge.operand, width)
        for next_width, record_beats in conversions:
            before, after = (create_beat_layout(tensor_type, n) for n in (width, next_width))
            converter = WidthConverter(before, after, record_beats)
            name = f"{edge.name}_width{next_width}"
            self._add_block(name, converter, self._plan.get_slr(edge.sink))
            wiring.connect(self._top, source, converter.i)
            source, width = converter.o, next_width
        return source

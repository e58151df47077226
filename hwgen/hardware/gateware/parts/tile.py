"""A tile of accumulator lanes: the unit that a layer's array repeats."""

from collections.abc import Callable

from amaranth import Cat, Instance, Module, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.pipeline import register_signal
from hwgen.hardware.planner.engines.synapse import SynapseEngine


class Tile(wiring.Component):
    """Registers the signals that its accumulator lanes share, which limits their fan-out.

    `inputs`, `capture` and `clear` therefore come one cycle earlier than a lane takes them.
    `weights` and `masks` hold the tile's part of each weight memory's row in turn.
    """

    def __init__(
        self,
        engine: SynapseEngine,
        channels: int,
        define_lane: Callable[[int], Callable[..., Instance]],
    ) -> None:
        self._engine, self._channels, self._define_lane = engine, channels, define_lane
        shape, replicas = engine.lane_shape, engine.replicas
        mask = engine.design.masks[engine.synapse.name]
        self._field_bits = {"weights": shape.weight_bits} | ({"masks": mask.bits} if mask else {})
        ports = {
            "inputs": In(replicas * shape.terms * shape.source.bits),
            **{name: In(channels * shape.terms * bits) for name, bits in self._field_bits.items()},
            "capture": In(1),
            "clear": In(1),
            "totals": Out(channels * replicas * shape.total_bits),
        }
        if shape.is_pregated:
            del ports["inputs"]
        super().__init__(ports)

    def elaborate(self, platform: object) -> Module:
        m, engine = Module(), self._engine
        shape = engine.lane_shape
        shared = {
            name: register_signal(m, getattr(self, name), f"lane_{name}")
            for name in ("inputs", "capture", "clear")
            if name in self.signature.members
        }
        totals = []
        for first in range(0, self._channels, shape.shared_lanes):
            channels = range(first, min(first + shape.shared_lanes, self._channels))
            stored = {name: self._select_channels(name, channels) for name in self._field_bits}
            width = len(channels) * engine.replicas * shape.total_bits
            totals.append(Signal(width, name=f"lane{first}_totals"))
            instantiate = self._define_lane(len(channels))
            m.submodules[f"lane{first}"] = instantiate(**shared, **stored, totals=totals[-1])
        m.d.comb += self.totals.eq(Cat(totals))
        return m

    def _select_channels(self, name: str, channels: range) -> Value:
        ports, word = self._engine.weight_ports, getattr(self, name)
        bits = self._field_bits[name] * self._engine.terms // ports
        return Cat(
            word.word_select(port * self._channels + channel, bits)
            for channel in channels
            for port in range(ports)
        )

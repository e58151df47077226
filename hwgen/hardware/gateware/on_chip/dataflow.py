"""The building blocks of the on-chip pipeline: stalling register stages, reductions and tables."""

from collections.abc import Callable, Sequence

from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.pipeline import Values, cast, split_word
from hwgen.hardware.gateware.streams import Fifo, fork_stream, is_transfer

Operator = Callable[[Value, Value], Value]


def add_values(first: Value, second: Value) -> Value:
    return first + second


def select_maximum(first: Value, second: Value) -> Value:
    return Mux(first > second, first, second)


def clip_value(value: Value, maximum: int) -> Value:
    """min(`value`, `maximum`) of an unsigned `value`, in the width of the result."""
    bits = max(1, maximum.bit_length())
    if maximum >= (1 << len(value)) - 1:
        return value
    overflows = value[bits:].any() if maximum == (1 << bits) - 1 else value > maximum
    return Mux(overflows, Const(maximum, bits), value[:bits])


def get_lanes(port: stream.Interface, shape: Shape) -> Values:
    return split_word(Value.cast(port.payload), shape)


class LookupTable(wiring.Component):
    """`data` is the constant at `address`. Combinational."""

    def __init__(self, entries: Sequence[int]) -> None:
        self._entries = entries
        low, high = min(0, *entries), max(1, *entries)
        self._shape = Shape(max(high, ~low).bit_length() + (low < 0), signed=low < 0)
        super().__init__({"address": In(range(max(2, len(entries)))), "data": Out(self._shape)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        depth = 1 << len(self.address)
        m.submodules.entries = rom = memory.Memory(
            shape=self._shape, depth=depth, init=self._entries
        )
        port = rom.read_port(domain="comb")
        m.d.comb += [port.addr.eq(self.address), self.data.eq(port.data)]
        return m


class StallingPipeline:
    """Register stages after the stream `source`, which all advance when the last one can.

    Build it one stage at a time, and end it with `finish`. Its names begin with `name`.
    """

    def __init__(self, m: Module, name: str, source: stream.Interface) -> None:
        self.m, self.name, self.latency = m, name, 0
        self.valid: Value = source.valid
        self.enable = Signal(name=f"{name}_enable")
        m.d.comb += source.ready.eq(self.enable)

    def count_beats(self, name: str, size: int) -> Counter:
        """A counter of the beats that leave the current stage."""
        return Counter(self.m, f"{self.name}_{name}", size, self.enable & self.valid)

    def register(self, *, keep: Value | None = None, **groups: Values) -> list[Values]:
        """Add a stage, and return each group of values as registers. `keep` filters the beats."""
        self.latency += 1
        valid = Signal(name=f"{self.name}_valid{self.latency}")
        registers = [
            [
                Signal(value.shape(), name=f"{self.name}_{name}{lane}", reset_less=True)
                for lane, value in enumerate(values)
            ]
            for name, values in groups.items()
        ]
        with self.m.If(self.enable):
            self.m.d.sync += valid.eq(self.valid if keep is None else self.valid & keep)
            for targets, values in zip(registers, groups.values(), strict=True):
                self.m.d.sync += [t.eq(value) for t, value in zip(targets, values, strict=True)]
        self.valid = valid
        return registers

    def look_up(self, name: str, entries: Sequence[int], addresses: Values) -> Values:
        """`entries` at each lane's address, within the current stage."""
        tables = [LookupTable(entries) for _ in addresses]
        for lane, (table, address) in enumerate(zip(tables, addresses, strict=True)):
            self.m.submodules[f"{self.name}_{name}{lane}"] = table
            self.m.d.comb += table.address.eq(address)
        return [table.data for table in tables]

    def reduce_record(
        self, name: str, operator: Operator, lanes: Values, beat_count: int, shape: Shape
    ) -> Value:
        """Reduce `lanes` over each `beat_count` beats. Later stages see one beat per record."""
        while len(lanes) > 1:
            pairs = [operator(*lanes[index : index + 2]) for index in range(0, len(lanes), 2)]
            (lanes,) = self.register(**{f"{name}_level{self.latency}_": pairs})
        beat = self.count_beats(f"{name}_beat", beat_count)
        result = Signal(shape, name=f"{self.name}_{name}", reset_less=True)
        is_first = Signal(name=f"{self.name}_{name}_first", init=1)
        with self.m.If(self.enable & self.valid):
            self.m.d.sync += [
                result.eq(Mux(is_first, lanes[0], operator(result, lanes[0]))),
                is_first.eq(beat.last),
            ]
        self.register(keep=beat.last)
        return result

    def finish(self, values: Values) -> stream.Interface:
        """The stream of the last stage's `values`."""
        output = stream.Signature(len(Cat(values))).create(path=(f"{self.name}_out",))
        self.m.d.comb += [
            output.payload.eq(Cat(values)),
            output.valid.eq(self.valid),
            self.enable.eq(~self.valid | output.ready),
        ]
        return output


def add_fifo(m: Module, name: str, source: stream.Interface, depth: int) -> stream.Interface:
    m.submodules[name] = fifo = Fifo(len(Value.cast(source.payload)), depth)
    wiring.connect(m, source, fifo.i)
    return fifo.o


def fork_with_fifo(
    m: Module, name: str, source: stream.Interface, depth: int
) -> tuple[stream.Interface, stream.Interface]:
    """Two copies of `source`: a direct one, and one through a FIFO of `depth` beats."""
    bits = len(Value.cast(source.payload))
    m.submodules[f"{name}_fifo"] = fifo = Fifo(bits, depth)
    direct = stream.Signature(bits).create(path=(f"{name}_in",))
    fork_stream(m, source, [direct, fifo.i])
    return direct, fifo.o


def broadcast_over_record(
    m: Module,
    name: str,
    records: stream.Interface,
    summaries: stream.Interface,
    beat_count: int,
    shape: Shape,
) -> tuple[StallingPipeline, Value]:
    """A pipeline over the beats of `records`, and the one summary of each `beat_count` beats."""
    summaries = add_fifo(m, f"{name}_summaries", summaries, 2)
    joined = stream.Signature(0).create(path=(f"{name}_joined",))
    beat = Counter(m, f"{name}_joined_beat", beat_count, is_transfer(joined))
    m.d.comb += [
        joined.valid.eq(records.valid & summaries.valid),
        records.ready.eq(joined.ready & summaries.valid),
        summaries.ready.eq(beat.wraps),
    ]
    return StallingPipeline(m, name, joined), cast(summaries.payload, shape)


def replace_padding(
    pipeline: StallingPipeline, name: str, lanes: Values, value_count: int, filler: int
) -> Values:
    """`lanes`, with `filler` in those that only pad a record of `value_count` values."""
    if not (used_lanes := value_count % len(lanes)):
        return lanes
    beat = pipeline.count_beats(f"{name}_beat", value_count // len(lanes) + 1)
    padding = [Mux(beat.last, Const(filler, lane.shape()), lane) for lane in lanes[used_lanes:]]
    return lanes[:used_lanes] + padding

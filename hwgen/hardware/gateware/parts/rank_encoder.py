"""Finding the non-zero values of wide words, several per cycle, by their rank."""

from collections.abc import Callable
from functools import partial

from amaranth import Cat, Instance, Module, Mux, Signal, Value, unsigned
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.parts.output_fifo import add_credit_fifo
from hwgen.hardware.gateware.parts.rank_tree import RankSelector, RankTree
from hwgen.hardware.gateware.parts.sparse_encoder import create_event_layout
from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    delay_data,
    delay_signal,
    register_signal,
)
from hwgen.hardware.planner.engines.sparse_conv import SparseConvEngine
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS


class RankEncoder(wiring.Component):
    """Queues each `valid` read of a line buffer, and turns its non-zero `values` into events.

    On the t-th cycle of a read, port e of each bank takes the bank's non-zero value of rank
    t × ports + e, which is in `events` `latency` cycles later. The last cycle of a window waits for
    `issue_enable`, and raises `burst_last`. While `not_almost_full` is high, the queues have space
    for a read that arrives `read_latency` cycles later.
    """

    def __init__(self, library: Library, engine: SparseConvEngine, read_latency: int) -> None:
        self._engine, self._read_latency = engine, read_latency
        self._event = create_event_layout(engine.weight_rows, engine.tree.value_bits)
        self._rank_bits = (engine.tree.size + engine.folding.events).bit_length()
        self.latency = engine.tree.select_latency
        self._instantiate_tree: Callable[..., Instance] = library.define(
            f"{engine.label}_rank_tree",
            RankTree(engine.tree),
            f"{engine.label}: counts the non-zero values among {engine.tree.size}",
        )
        self._instantiate_selector: Callable[..., Instance] = library.define(
            f"{engine.label}_rank_selector",
            RankSelector(engine.tree, self._rank_bits, self._event),
            f"{engine.label}: finds one non-zero value among {engine.tree.size}",
        )
        super().__init__(
            {
                "valid": In(1),
                "values": In(data.ArrayLayout(engine.tree.value_bits, engine.read_values)),
                "not_almost_full": Out(1),
                "issue_enable": In(1),
                "burst_last": Out(1),
                "events": Out(data.ArrayLayout(self._event, engine.terms)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m, engine = Module(), self._engine
        tree, banks, ports = engine.tree, engine.folding.banks, engine.folding.events
        advance = Signal()
        read_done = Signal()
        ranks = [Signal(self._rank_bits, init=port, name=f"rank{port}") for port in range(ports)]
        rank_limit = Signal(self._rank_bits, init=ports)
        for rank in (*ranks, rank_limit):
            with m.If(read_done):
                m.d.sync += rank.eq(rank.init)
            with m.Elif(advance):
                m.d.sync += rank.eq(rank + ports)
        read = Counter(m, "read", engine.folds * engine.window.burst_reads, read_done)
        first_row = read.add_scaled(tree.size, self._event["row"].shape)
        first_row = delay_data(m, first_row, self.latency - 1, "first_row")

        counts = []
        root_bits, subtree_bits = RankTree.get_output_bits(tree)
        for bank in range(banks):
            root = Signal(root_bits, name=f"bank{bank}_root")
            subtrees = Signal(subtree_bits, name=f"bank{bank}_subtrees")
            counts.append(Signal(range(tree.size + 1), name=f"bank{bank}_count"))
            values = Cat(list(self.values)[bank::banks])
            m.submodules[f"bank{bank}"] = self._instantiate_tree(
                valid=self.valid,
                values=cast(values, unsigned(tree.size * tree.value_bits)),
                pop=read_done,
                count=counts[-1],
                root=root,
                subtrees=subtrees,
            )
            select = partial(
                self._instantiate_selector, valid=advance, root=root, subtrees=subtrees
            )
            for port, rank in enumerate(ranks):
                event = Signal(self._event.size, name=f"bank{bank}_event{port}")
                m.submodules[f"bank{bank}_port{port}"] = select(
                    rank=rank,
                    first_row=cast(first_row, unsigned(self._event["row"].width)),
                    event=event,
                )
                m.d.comb += self.events[bank * ports + port].eq(event)

        has_read, max_count, ends_window = self._queue_counts(m, counts, read_done)
        is_last_cycle = Signal()
        m.d.comb += [
            is_last_cycle.eq(max_count <= rank_limit),
            advance.eq(has_read & (self.issue_enable | ~(is_last_cycle & ends_window))),
            read_done.eq(advance & is_last_cycle),
            self.burst_last.eq(read_done & ends_window),
        ]
        return m

    def _queue_counts(self, m: Module, counts: Values, pop: Value) -> tuple[Value, Value, Value]:
        """Whether a read is queued, the count of its busiest bank, and whether it ends a window."""
        latency = self._engine.tree.count_latency
        while len(counts) > 1:
            latency += 1
            pairs = [counts[start : start + 2] for start in range(0, len(counts), 2)]
            counts = [
                register_signal(
                    m, Mux(p[0] > p[-1], p[0], p[-1]) if p[1:] else p[0], f"max{latency}_{n}"
                )
                for n, p in enumerate(pairs)
            ]
        valid = delay_signal(m, self.valid, latency, "counted")
        ends_window = Counter(m, "window_read", self._engine.window.burst_reads, valid).last
        # The trees' lower levels leave their FIFOs one cycle after this entry does.
        in_flight = self._read_latency + latency + 1
        assert in_flight + 4 < SHALLOW_FIFO_ROWS
        entry = Cat(ends_window, counts[0])
        queue, has_space = add_credit_fifo(m, "counts", SHALLOW_FIFO_ROWS, in_flight, valid, entry)
        m.d.comb += [self.not_almost_full.eq(has_space), queue.ready.eq(pop)]
        return queue.valid, queue.payload[1:], queue.payload[0]

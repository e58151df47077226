"""The counting tree of `planner.rank_tree`, and the pipeline that searches it."""

import itertools
from collections.abc import Callable

from amaranth import Cat, Const, Module, Mux, Value, unsigned
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    delay_data,
    delay_signal,
    name_signal,
    register_signal,
    select,
    split_word,
)
from hwgen.hardware.gateware.streams import create_fifo
from hwgen.hardware.planner.rank_tree import RADIX, RankTreeShape
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS


class RankTree(wiring.Component):
    """Counts the non-zero `values` under each node, and queues the values with their counts.

    `count` is the total, `latency` cycles after `valid`. `root` holds the oldest entry's total and
    the root's prefix counts, and `pop` removes that entry. `subtrees` holds its lower levels and
    its values, and changes one cycle later than `root`. Each level has its own FIFO, which is
    written as soon as the level is counted, so no level needs delay registers.
    """

    def __init__(self, shape: RankTreeShape) -> None:
        self._shape, self.latency = shape, shape.count_latency
        root_bits, subtree_bits = self.get_output_bits(shape)
        super().__init__(
            {
                "valid": In(1),
                "values": In(data.ArrayLayout(shape.value_bits, shape.size)),
                "count": Out(range(shape.size + 1)),
                "pop": In(1),
                "root": Out(root_bits),
                "subtrees": Out(subtree_bits),
            }
        )

    @staticmethod
    def get_output_bits(shape: RankTreeShape) -> tuple[int, int]:
        words = shape.list_word_bits()
        prefix_bits = words[0] if shape.levels else 0
        return shape.size.bit_length() + prefix_bits, sum(words) - prefix_bits

    def elaborate(self, platform: object) -> Module:
        m, shape = Module(), self._shape
        delayed_pop = delay_signal(m, self.pop, 1, "delayed_pop")

        def add_queue(name: str, word: Value, valid: Value, pop: Value) -> Value:
            m.submodules[name] = queue = create_fifo(len(word), SHALLOW_FIFO_ROWS)
            m.d.comb += [queue.w_data.eq(word), queue.w_en.eq(valid), queue.r_en.eq(pop)]
            return queue.r_data

        # In this order of the leaves, the children of any node are consecutive quarters.
        leaves = [list(self.values)]
        for _ in range(shape.levels):
            leaves = [node[digit::RADIX] for node in leaves for digit in range(RADIX)]
        leaf_shape = unsigned(shape.leaf_size * shape.value_bits)
        values = Cat(cast(Cat(leaf), leaf_shape) for leaf in leaves)
        words = [add_queue("values_fifo", values, self.valid, delayed_pop)]

        counts = []
        for index, leaf in enumerate(leaves):
            flags = Cat(value.any() if len(value) > 1 else value for value in leaf)
            flags = (register_signal if shape.value_bits > 1 else name_signal)(
                m, flags, f"leaf{index}"
            )
            count = _look_up(int.bit_count, flags, len(leaf).bit_length())
            counts.append(register_signal(m, count, f"leaf{index}_count"))
        valid = delay_signal(m, self.valid, 1 + (shape.value_bits > 1), "leaf_valid")
        prefixes: Value = Cat()
        for level in reversed(range(shape.levels)):
            nodes = [
                self._add_node(m, level, start // RADIX, counts[start : start + RADIX])
                for start in range(0, len(counts), RADIX)
            ]
            counts, prefixes = [count for count, _ in nodes], Cat(word for _, word in nodes)
            valid = delay_signal(m, valid, 2, f"level{level}_valid")
            if level:
                words.insert(0, add_queue(f"level{level}_fifo", prefixes, valid, delayed_pop))
        m.d.comb += [
            self.count.eq(counts[0]),
            self.root.eq(add_queue("root_fifo", Cat(self.count, prefixes), valid, self.pop)),
            self.subtrees.eq(Cat(words)),
        ]
        return m

    def _add_node(self, m: Module, level: int, index: int, counts: Values) -> tuple[Value, Value]:
        """A node's count and its prefix counts, two cycles after its children's counts."""
        name, widths = f"level{level}_node{index}", self._shape.list_prefix_bits(level)

        def add_register(label: str, value: Value, bits: int) -> Value:
            return register_signal(m, cast(value, unsigned(bits)), f"{name}_{label}")

        low_half = add_register("low_half", counts[0] + counts[1], widths[1])
        high_half = add_register("high_half", counts[2] + counts[3], widths[1])
        first, third = (add_register(f"child{n}", counts[n], widths[0]) for n in (0, 2))
        sums = enumerate(zip((first, low_half, low_half + third), widths, strict=True), start=1)
        prefixes = Cat(add_register(f"prefix{n}", value, bits) for n, (value, bits) in sums)
        count_bits = self._shape.get_node_size(level).bit_length()
        return add_register("count", low_half + high_half, count_bits), prefixes


class RankSelector(wiring.Component):
    """Descends a `RankTree` to the non-zero value of `rank`, if it has that many.

    `valid`, `rank` and `root` come together, `subtrees` one cycle later, and `first_row` one cycle
    before `event`. The event's row is `first_row` plus the value's index.
    """

    def __init__(self, shape: RankTreeShape, rank_bits: int, event: data.StructLayout) -> None:
        self._shape, self.latency = shape, shape.select_latency
        root_bits, subtree_bits = RankTree.get_output_bits(shape)
        super().__init__(
            {
                "valid": In(1),
                "rank": In(rank_bits),
                "root": In(root_bits),
                "subtrees": In(subtree_bits),
                "first_row": In(event["row"].shape),
                "event": Out(event),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m, shape = Module(), self._shape
        count_bits = shape.size.bit_length()
        exists = self.valid & (self.rank < self.root[:count_bits])
        is_active = delay_signal(m, exists, self.latency - 1, "is_active")
        word_bits = shape.list_word_bits()[bool(shape.levels) :]
        ends = list(itertools.accumulate(word_bits, initial=0))
        words = [self.subtrees[start:end] for start, end in itertools.pairwise(ends)]
        rank, prefixes, path = self.rank, self.root[count_bits:], Cat()
        for level in range(shape.levels):
            digit, rank = self._select_child(m, level, rank, prefixes)
            if level:
                words = [
                    register_signal(m, w, f"level{level}_word{n}") for n, w in enumerate(words)
                ]
                path = register_signal(m, path, f"level{level}_parent_path")
            words = [
                register_signal(
                    m,
                    select(split_word(w, unsigned(len(w) // RADIX)), digit),
                    f"level{level}_child{n}",
                )
                for n, w in enumerate(words)
            ]
            path = register_signal(m, Cat(path, digit), f"level{level}_path")
            if level + 1 < shape.levels:
                prefixes, *words = words

        values = split_word(words[0], unsigned(shape.value_bits))
        if shape.levels:
            offset = register_signal(m, self._find_in_leaf(m, values, rank), "leaf_offset")
            values = [register_signal(m, v, f"leaf_value{n}") for n, v in enumerate(values)]
            path = register_signal(m, path, "leaf_path")
        else:
            rank = delay_data(m, rank, 1, "leaf_rank")
            offset = name_signal(m, self._find_in_leaf(m, values, rank), "leaf_offset")
        value = is_active if shape.value_bits == 1 else Mux(is_active, select(values, offset), 0)
        row = cast(self.first_row + Cat(path, offset), self.first_row.shape())
        m.d.comb += [
            self.event.valid.eq(delay_signal(m, is_active, 1, "event_valid")),
            self.event.row.eq(register_signal(m, row, "event_row")),
            self.event.value.eq(register_signal(m, value, "event_value")),
        ]
        return m

    def _select_child(
        self, m: Module, level: int, rank: Value, prefixes: Value
    ) -> tuple[Value, Value]:
        """The child that holds `rank`, after one cycle, and the rank within it, after two."""
        ends = list(itertools.accumulate(self._shape.list_prefix_bits(level), initial=0))
        differences = [
            name_signal(m, rank - prefixes[start:end], f"level{level}_difference{n}")
            for n, (start, end) in enumerate(itertools.pairwise(ends))
        ]
        first, second, third = (~difference[-1] for difference in differences)
        digit = register_signal(m, Cat(third | first & ~second, second), f"level{level}_digit")
        rank_shape = unsigned(max(1, (self._shape.get_node_size(level + 1) - 1).bit_length()))
        options = [
            register_signal(m, cast(option, rank_shape), f"level{level}_rank_option{n}")
            for n, option in enumerate([rank, *differences])
        ]
        return digit, register_signal(m, select(options, digit), f"level{level}_rank")

    def _find_in_leaf(self, m: Module, values: Values, rank: Value) -> Value:
        """The index of the non-zero value of `rank` among `values`."""
        flags = name_signal(m, Cat(v.any() if len(v) > 1 else v for v in values), "leaf_flags")

        def find_set_bit(skipped: int) -> Callable[[int], int]:
            last = len(values) - 1
            return lambda word: ([n for n in range(last) if word >> n & 1][skipped:] or [last])[0]

        bits = max(1, (len(values) - 1).bit_length())
        return select([_look_up(find_set_bit(n), flags, bits) for n in range(len(values))], rank)


def _look_up(function: Callable[[int], int], index: Value, bits: int) -> Value:
    """`function` of a value of up to 6 bits, as one truth table per output bit."""
    results = [function(word) for word in range(1 << len(index))]
    tables = (sum((r >> bit & 1) << n for n, r in enumerate(results)) for bit in range(bits))
    return Cat(Const(table, len(results)).bit_select(index, 1) for table in tables)

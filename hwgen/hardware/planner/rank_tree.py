"""The counting tree in which an event-driven convolution finds the input of a given rank."""

from dataclasses import dataclass
from functools import cache, cached_property

from hwgen.hardware.planner.geometry import ceil_div
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS, estimate_fifo_resources

# A four-way multiplexer is one LUT per bit, and so is any function of a leaf's flags.
RADIX = 4
MAX_LEAF_SIZE = 6


@dataclass(frozen=True)
class RankTreeShape:
    """A tree over `size` values. Each node stores the prefix counts of its children's non-zeros.

    Child d of a node holds every fourth of its values, from the d-th. The digits of the path to a
    value, with the root's lowest, therefore form the value's index.
    """

    size: int
    value_bits: int

    @cached_property
    def levels(self) -> int:
        """The levels of inner nodes."""
        return ceil_div((ceil_div(self.size, MAX_LEAF_SIZE) - 1).bit_length(), 2)

    @property
    def leaf_size(self) -> int:
        return self.get_node_size(self.levels)

    def get_node_size(self, level: int) -> int:
        """The most values under a node of `level`. The root's level is 0."""
        return ceil_div(self.size, RADIX**level)

    def list_prefix_bits(self, level: int) -> list[int]:
        """The widths of the counts of a node's first one, two and three children."""
        return [(count * self.get_node_size(level + 1)).bit_length() for count in range(1, RADIX)]

    def list_word_bits(self) -> list[int]:
        """The width of each level's prefix counts, and last, of the values."""
        prefixes = [RADIX**n * sum(self.list_prefix_bits(n)) for n in range(self.levels)]
        return [*prefixes, RADIX**self.levels * self.leaf_size * self.value_bits]

    @property
    def count_latency(self) -> int:
        return (self.value_bits > 1) + 1 + 2 * self.levels

    @property
    def select_latency(self) -> int:
        return 2 * self.levels + 2


@cache
def estimate_rank_tree(shape: RankTreeShape, selectors: int) -> ResourceEstimate:
    """One tree with its FIFOs, and `selectors` pipelines that search it."""
    words, leaf_size = shape.list_word_bits(), shape.leaf_size
    leaf_luts = leaf_size.bit_length() + leaf_size * (shape.value_bits > 1)
    usage = ResourceEstimate(leaf_luts, leaf_luts) * RADIX**shape.levels
    selector = ResourceEstimate(luts=30 + 2 * shape.value_bits * (shape.value_bits > 1), ffs=50)
    for level in range(shape.levels):
        rank_bits = shape.get_node_size(level).bit_length()
        usage += ResourceEstimate(luts=4 * rank_bits - 7, ffs=8 * rank_bits) * RADIX**level
        child_bits = sum(words[level + 1 :]) / RADIX ** (level + 1)
        selector += ResourceEstimate(child_bits + 4 * rank_bits, 2 * child_bits + 5 * rank_bits)
    fifos = (estimate_fifo_resources(SHALLOW_FIFO_ROWS, bits) for bits in words)
    return sum(fifos, usage + selector * selectors)

"""The arithmetic of an accumulator array: how products are formed and added, and what it costs.

The cost model and the gateware both follow the adder tree that is planned here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from hwgen.hardware.planner.geometry import ceil_div
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.network.ranges import TensorType
from hwgen_common.formats.engine_records import Adders, Products

# With `products="auto"`, an input of up to this many bits gates shifted copies of the weight.
MAX_AUTO_GATED_BITS = 4

SIMD_LANES = 4
SIMD_LANE_BITS = 12
# Slice k of a cascade takes its weights k cycles late. Longer delays would be mapped to LUTs.
MAX_CASCADE_SLICES = 3

# The widest unsigned operand of one hardware multiplier.
MULTIPLIER_BITS = {"xcup": 26, "xc7": 24, "ecp5": 17}


class TermRange(NamedTuple):
    """The range of a term that stands for value << `shift`, or with `negative`, its negation."""

    low: int
    high: int
    shift: int = 0
    negative: bool = False

    @property
    def bits(self) -> int:
        return TensorType((), min(self.low, 0), max(self.high, 0)).bits


def group_terms(count: int, radix: int) -> list[range]:
    """The indices of the terms of each adder in one tree level. A single term is only delayed."""
    added = count - count % radix
    adders = [range(start, start + radix) for start in range(0, added, radix)]
    return adders + [range(index, index + 1) for index in range(added, count)]


def is_level_registered(level: int, radix: int) -> bool:
    """Ternary adders take few LUTs per flip-flop, so two levels of them share a pipeline stage."""
    return radix == 2 or level % 2 == 0


def add_ranges(terms: Sequence[TermRange]) -> TermRange:
    """The range of a sum. It is `negative` only if every term is."""
    shift, negative = min(term.shift for term in terms), all(term.negative for term in terms)
    low = high = 0
    for term in terms:
        bounds = (term.low, term.high) if term.negative == negative else (-term.high, -term.low)
        low, high = (
            a + (b << term.shift - shift) for a, b in zip((low, high), bounds, strict=True)
        )
    return TermRange(low, high, shift, negative)


def count_adder_luts(terms: Sequence[TermRange], bits: int) -> int:
    """An adder takes one LUT for each bit position below `bits` where two operands may overlap."""
    if len(terms) == 1:
        return 0
    start = sorted(term.shift for term in terms)[1]
    ends = sorted(term.shift + term.bits for term in terms)
    is_signed = any(term.low < 0 or term.negative for term in terms)
    end = ends[-1] + 1 if is_signed else ends[-2] + (len(terms) == 3 and ends[-1] > ends[-2])
    return max(0, min(end, bits) - start)


@cache
def plan_adder_tree(
    terms: tuple[TermRange, ...], radix: int, bits: int, output_count: int = 1
) -> tuple[tuple[TermRange, ...], int, int, int]:
    """Reduce `terms` to at most `output_count`. Returns (terms, latency, LUTs, flip-flops)."""
    level = latency = luts = ffs = 0
    while len(terms) > output_count:
        groups = [terms[g.start : g.stop] for g in group_terms(len(terms), min(radix, len(terms)))]
        terms = tuple(map(add_ranges, groups))
        level += 1
        luts += sum(count_adder_luts(group, bits) for group in groups)
        if is_level_registered(level, radix):
            latency += 1
            ffs += sum(min(term.bits, bits) for term in terms)
    return terms, latency, luts, ffs


@dataclass(frozen=True)
class LaneShape:
    """One accumulator, which adds `terms` products per cycle modulo 2^`total_bits`."""

    terms: int
    source: TensorType
    weight_bits: int
    total_bits: int
    products: Products
    adders: Adders
    family: str
    # Whether the weight memories output zeros for a zero input, so that the lane needs no gates.
    is_pregated: bool = False

    @property
    def is_gated(self) -> bool:
        """Whether each input bit gates a copy of the weight, in place of a multiplier."""
        if self.products == "auto":
            return self.source.bits <= MAX_AUTO_GATED_BITS
        return self.products == "gated"

    @property
    def radix(self) -> int:
        return 2 if self.adders == "binary" else 3

    @property
    def product_bits(self) -> int:
        return self.weight_bits + self.source.bits

    @property
    def shared_lanes(self) -> int:
        """The lanes that share a DSP slice."""
        if self.products == "packed":
            return 1 + (MULTIPLIER_BITS[self.family] - self.weight_bits) // self.product_bits
        return SIMD_LANES if self.adders == "simd" else 1

    @property
    def cascade_slices(self) -> int:
        """The length of the longest cascade whose sum fits a SIMD lane. A slice adds two terms."""
        fitting = (2**SIMD_LANE_BITS - 1) // (2**self.weight_bits - 1) // 2
        return min(fitting, MAX_CASCADE_SLICES, ceil_div(self.terms, 2))

    @property
    def product_latency(self) -> int:
        if self.adders == "simd":
            return 1 + self.cascade_slices
        return 0 if self.is_pregated else 1 if self.is_gated else 2

    def list_products(self) -> tuple[TermRange, ...]:
        """The inputs of the adder tree, by bit plane and then by term."""
        source, largest = self.source, 2**self.weight_bits - 1
        if not self.is_gated:
            return (TermRange(source.low * largest, source.high * largest),) * self.terms
        size = 2 * self.cascade_slices if self.adders == "simd" else 1
        counts = [min(size, self.terms - start) for start in range(0, self.terms, size)]
        return tuple(
            TermRange(0, count * largest, plane, source.signed and plane == source.bits - 1)
            for plane in range(source.bits)
            for count in counts
        )

    @property
    def latency(self) -> int:
        """Cycles from the weights to the accumulator's input."""
        return _measure_lane(self)[0]

    def estimate_resources(self) -> ResourceEstimate:
        return _measure_lane(self)[1]


@cache
def _measure_lane(shape: LaneShape) -> tuple[int, ResourceEstimate]:
    products, bits = shape.list_products(), shape.total_bits
    addends, tree_latency, luts, ffs = plan_adder_tree(products, shape.radix, bits, shape.radix - 1)
    luts += count_adder_luts([TermRange(0, 2**bits - 1), *addends], bits)
    usage = ResourceEstimate(luts=luts, ffs=ffs + 2 * bits)
    planes = shape.source.bits
    if shape.adders == "simd":
        delay_ffs = shape.terms * shape.weight_bits * (shape.cascade_slices - 1) / 2
        usage += ResourceEstimate(
            ffs=delay_ffs, dsps=planes * ceil_div(shape.terms, 2) / SIMD_LANES
        )
    elif shape.is_gated:
        usage += ResourceEstimate(
            ffs=planes * shape.terms * shape.weight_bits * (not shape.is_pregated)
        )
    else:
        dsps = ceil_div(planes, 24) / shape.shared_lanes
        usage += ResourceEstimate(ffs=2 * shape.product_bits, dsps=dsps) * shape.terms
    return shape.product_latency + tree_latency, usage

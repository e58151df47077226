"""A layer whose weights are constants in its logic."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from hwgen.hardware.planner.arithmetic import TermRange, plan_adder_tree
from hwgen.hardware.planner.engines.windowed import WindowedEngine
from hwgen.hardware.planner.geometry import ceil_div, ceil_power_of_two, split_axis
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.window import WindowShape
from hwgen_common.formats.engine_records import Folding

TABLE_INPUTS = 6
MAX_FOLDS = 4
MAX_TABLES = 8192

# The cost of this many lanes stands for that of all.
_SAMPLED_LANES = 8


class UnrolledEngine(WindowedEngine):
    """Computes `out_width` whole sums per cycle by distributed arithmetic, with no accumulators.

    A lookup table maps the fold's index and one bit of each of a few inputs to the sum of their
    weights, less the zero point. An adder tree sums the tables of every bit plane.
    """

    implementation = "unrolled"

    @property
    def is_applicable(self) -> bool:
        is_constant = self.design.fault_masks == "baked" and super().is_applicable
        # Weights in LUTs have no check bits, and "full" corrects every stored bit.
        is_allowed = self.design.family != "ecp5" and self.design.protection != "full"
        return is_constant and is_allowed and self.synapse.groups == 1

    def _describe_head(self) -> list[str]:
        return [
            "weights are constants in logic",
            f"inputs per cycle: {self.terms * self.folding.pixels}",
        ]

    @property
    def terms(self) -> int:
        return self.read_values

    @property
    def weight_ports(self) -> int:
        return 0

    @property
    def window(self) -> WindowShape | None:  # type: ignore[override]
        return None if self.synapse.is_dense and self.folds == 1 else super().window

    @property
    def table_inputs(self) -> int:
        """The inputs of one table, besides the fold's index."""
        return TABLE_INPUTS - (self.folds - 1).bit_length()

    @cached_property
    def _table_weights(self) -> np.ndarray:
        """[lane, table, fold, input of the table]."""
        weights = self.arrange_by_read(self.synapse.get_centred_weights())[:, 0]
        by_fold = split_axis(split_axis(weights, 1, self.table_inputs), 0, self.folding.lanes)
        return by_fold.transpose(1, 2, 0, 3)

    def compute_tables(self, lane: int) -> tuple[list[tuple[np.ndarray, TermRange]], int]:
        """The entries and range of each table, by bit plane, and a constant to add to their sum.

        Each table is offset so that its entries are not negative.
        """
        source, size = self.inputs[0], self.table_inputs
        bits = np.arange(2**size)[None, :] >> np.arange(size)[:, None] & 1
        sums = (self._table_weights[lane] @ bits).reshape(-1, self.folds << size)
        tables, constant = [], 0
        for plane in range(source.bits):
            for entries in -sums if source.signed and plane == source.bits - 1 else sums:
                lowest = int(entries.min())
                tables.append((entries - lowest, TermRange(0, int(entries.max()) - lowest, plane)))
                constant += lowest << plane
        return tables, constant

    def list_candidates(self, target_cycles: float) -> Iterator[Self]:
        (rows, columns), channels = self.kernel, self.output.shape[0]
        in_width = ceil_power_of_two(self.input_shape[0])
        foldings = [
            Folding(
                in_width=in_width,
                out_width=width,
                lanes=min(width, channels),
                ports=columns,
                row_taps=rows,
            )
            for width in self.list_output_widths()
            if ceil_div(channels, width) <= MAX_FOLDS
        ]
        for folding in (*foldings, *self.list_pixel_foldings(target_cycles)):
            candidate = replace(self, folding=folding)
            reads_whole_window = folding.in_width >= in_width and folding.row_taps == rows
            is_legal = reads_whole_window and candidate.burst_beats == 1
            if is_legal and candidate._count_tables() <= MAX_TABLES:
                yield candidate

    def _count_tables(self) -> int:
        planes = self.folding.lanes * self.folding.pixels * self.inputs[0].bits
        return planes * ceil_div(self.terms, self.table_inputs)

    def list_arithmetic_variants(self, *, use_primitives: bool) -> Iterator[Self]:
        yield self
        if use_primitives:
            yield replace(self, folding=self.folding.model_copy(update={"adders": "ternary"}))

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        if self.window is None:
            return self.burst_interval
        return max(self._estimate_window_cycles(self.window), self.in_beats)

    @cached_property
    def _lane_cost(self) -> tuple[int, ResourceEstimate]:
        """The adder tree's latency, and the mean resources of a lane."""
        shape, usage = self.lane_shape, ResourceEstimate()
        lanes = range(0, self.folding.lanes, ceil_div(self.folding.lanes, _SAMPLED_LANES))
        for lane in lanes:
            ranges = tuple(term for _, term in self.compute_tables(lane)[0])
            _, latency, luts, ffs = plan_adder_tree(ranges, shape.radix, shape.total_bits)
            table_bits = sum(term.bits for term in ranges)
            usage += ResourceEstimate(luts + shape.total_bits / 2, ffs + shape.total_bits)
            usage += ResourceEstimate(table_bits, table_bits)
        return latency, usage * (1 / len(lanes))

    @property
    def head_cycles(self) -> int:
        return 3 + self._lane_cost[0]

    def estimate_head_resources(self) -> ResourceEstimate:
        inputs = ResourceEstimate(ffs=self.terms * self.inputs[0].bits)
        return (inputs + self._lane_cost[1] * self.folding.lanes) * self.folding.pixels

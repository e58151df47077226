"""Padding, upsampling and cropping: each output pixel is one input pixel, or zero."""

import itertools
from functools import cached_property
from typing import NamedTuple

from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.geometry import ceil_power_of_two
from hwgen.hardware.planner.memory_geometry import StateBuffer
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.network.nodes import Remap

# After each output row, the next row's schedule is looked up and compared with the stored rows.
ROW_IDLE_CYCLES = 2


class RowStep(NamedTuple):
    """One output row. `source` counts from the oldest stored input row, and is −1 for zeros."""

    source: int
    required_rows: int
    released_rows: int


class RemapEngine(Engine):
    """A ring buffer holds the input rows that later output rows still read."""

    implementation = "remap"
    head_type = Remap

    @property
    def remap(self) -> Remap:
        assert isinstance(self.head, Remap)
        return self.head

    @cached_property
    def schedule(self) -> list[RowStep]:
        height, rows = self.inputs[0].shape[1], self.remap.rows
        # The last input row stays until the last output row, so no output precedes its frame.
        read_rows = (row if row >= 0 else height - 1 for row in reversed(rows[1:]))
        oldest = [0, *reversed(list(itertools.accumulate(read_rows, min))), height]
        return [
            RowStep(
                row - start if row >= 0 else -1, max(row + 1, end, start + 1) - start, end - start
            )
            for row, (start, end) in zip(rows, itertools.pairwise(oldest), strict=True)
        ]

    @property
    def ring_rows(self) -> int:
        """One row more than any step requires, so that input and output overlap."""
        return ceil_power_of_two(max(step.required_rows for step in self.schedule) + 1)

    @property
    def row_beats(self) -> int:
        return self.inputs[0].shape[2] * self.groups

    @property
    def row_buffer(self) -> StateBuffer:
        bits, rows = self.inputs[0].bits, self.ring_rows * ceil_power_of_two(self.row_beats)
        return StateBuffer("rows", "line", rows, self.folding.in_width * bits, bits)

    def _list_head_buffers(self) -> list[StateBuffer]:
        return [self.row_buffer]

    @property
    def lag_frames(self) -> float:
        return super().lag_frames + self.ring_rows / self.inputs[0].shape[1]

    @property
    def pipeline_cycles(self) -> int:
        return super().pipeline_cycles + 5

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        output_cycles = self.out_beats * self.burst_interval + ROW_IDLE_CYCLES * len(self.schedule)
        # Input rows that do not fit beside those being read arrive while the output waits.
        following = self.schedule[1:] + self.schedule[:1]
        waiting_rows = sum(
            max(0, step.released_rows + after.required_rows - self.ring_rows)
            for step, after in zip(self.schedule, following, strict=True)
        )
        return max(output_cycles + waiting_rows * self.row_beats, self.in_beats)

    def estimate_head_resources(self) -> ResourceEstimate:
        address_bits, buffer = self.row_buffer.rows.bit_length(), self.row_buffer
        return ResourceEstimate(luts=30 + 6 * address_bits, ffs=8 * address_bits + 3 * buffer.width)

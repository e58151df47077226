"""A convolution that spends the same cycles on every input."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from hwgen.hardware.planner.engine import DEFAULT_STREAM_WIDTH, StreamTimes
from hwgen.hardware.planner.engines.windowed import WindowedEngine
from hwgen.hardware.planner.geometry import ceil_div, ceil_power_of_two, count_pixels
from hwgen.hardware.planner.memory_cost import get_cycles_per_weight_row
from hwgen.hardware.planner.memory_geometry import StateBuffer
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stream_cost import estimate_fifo_resources
from hwgen.hardware.planner.window import WindowShape, create_replay_window
from hwgen.network.nodes import Delay
from hwgen_common.formats.engine_records import Folding

MAX_SHARED_STEPS = 8
DEFAULT_INPUT_WIDTH = 8


class ConvEngine(WindowedEngine):
    """Multiplies each read of the line buffer by the next row of one weight memory.

    With `folding.steps` above 1, all steps of a sample share each read of a weight and its mask
    logic, and so do `folding.pixels` adjacent output pixels. A grouped convolution stores and
    multiplies only the weights within its groups.
    """

    implementation = "conv"
    supports_external_weights = True

    def _describe_head(self) -> list[str]:
        shared = [f"{self.folding.steps} steps at once"] if self.reordering else []
        shared += [f"{self.folding.pixels} pixels at once"] * (self.folding.pixels > 1)
        return [*super()._describe_head(), *shared]

    @property
    def terms(self) -> int:
        return self.read_values

    @cached_property
    def reordering(self) -> WindowShape | None:
        """Where steps are summed together, the buffer that outputs them in sequence again."""
        steps, bits = self.folding.steps, self.design.types[self.synapse.name].bits
        if steps == 1:
            return None
        beat_bits = self.folding.out_width * steps * bits
        return create_replay_window(self.out_beats, steps, beat_bits, bits, "reordering")

    def _list_head_buffers(self) -> list[StateBuffer]:
        reordered = self.reordering.list_buffers() if self.reordering else []
        return super()._list_head_buffers() + reordered

    @property
    def weight_ports(self) -> int:
        return 1

    @property
    def weight_rows(self) -> int:
        return self.folds * self.window.burst_reads

    def arrange_weights(self, values: np.ndarray, port: int) -> np.ndarray:
        return self._fold_weights(self.arrange_by_read(values))

    def list_input_foldings(self) -> Iterator[Folding]:
        for folding in super().list_input_foldings():
            yield folding
            if self._can_share_steps:
                yield folding.model_copy(update={"steps": self.frames})

    def list_candidates(self, target_cycles: float) -> Iterator[Self]:
        yield from super().list_candidates(target_cycles)
        for folding in self.list_pixel_foldings(target_cycles):
            yield replace(self, folding=folding)

    @cached_property
    def _can_share_steps(self) -> bool:
        # Sharing delays the output by whole samples. A parallel branch would have to buffer
        # those, and a loop cannot wait for them.
        nodes = self.design.network.nodes
        is_chain = not any(len(node.sources) > 1 or isinstance(node, Delay) for node in nodes)
        has_no_hazard = count_pixels(self.output) >= self.membrane_loop_cycles
        return is_chain and has_no_hazard and 1 < self.frames <= MAX_SHARED_STEPS

    def apply_folds(self, folding: Folding, out_width: int, folds: int) -> Self | None:
        groups = self.synapse.groups
        if groups == 1:
            return super().apply_folds(folding, out_width, folds)
        # A fold is several whole groups or an equal part of one, and fills its output beats.
        group_outputs, sets = (
            self.output.shape[0] // groups,
            replace(self, folding=folding).input_sets,
        )
        if sets > 1:
            lane_counts = [sets * group_outputs] if sets * group_outputs >= out_width / 2 else []
        else:
            minimum = min(group_outputs, ceil_div(self.output.shape[0], folds))
            lane_counts = [n for n in range(minimum, group_outputs + 1) if not group_outputs % n]
        for lanes in lane_counts:
            if sets == groups or not lanes % out_width:
                update = {"out_width": out_width, "lanes": lanes}
                return replace(self, folding=folding.model_copy(update=update))
        return None

    def get_default_folding(self) -> Folding:
        lanes = min(self.output.shape[0], DEFAULT_STREAM_WIDTH)
        if self.synapse.groups > 1:
            # The candidate that is nearest in size to the default of an ungrouped layer.
            size = lanes * DEFAULT_INPUT_WIDTH
            candidates = self.list_candidates(
                self.synapse.weights[0].size * self.output.size * self.frames / size
            )
            return min(candidates, key=lambda c: abs(c.folding.lanes * c.terms - size)).folding
        in_width = min(ceil_power_of_two(self.input_shape[0]), DEFAULT_INPUT_WIDTH)
        return Folding(in_width=in_width, out_width=ceil_power_of_two(lanes), lanes=lanes)

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        window = self.window
        read_cycles = self._estimate_window_cycles(window)
        if self.has_external_weights:
            row_cycles = get_cycles_per_weight_row(self.design, self)
            read_cycles = max(read_cycles, self.bursts * window.burst_reads * row_cycles)
        reorder_cycles = self.out_beats + 1 / self.frames if self.reordering else 0
        return max(read_cycles / window.planes, self.in_beats, reorder_cycles)

    def estimate_output_times(self, arrival: StreamTimes) -> StreamTimes:
        if not self.reordering:
            return super().estimate_output_times(arrival)
        # The sums start after the last input frame, and their replay after the last sum.
        summed = arrival.last_frame + self._estimate_window_cycles(self.window)
        start = summed + self.pipeline_cycles
        return StreamTimes(start, start + self.out_beats, start + self.frames * self.out_beats)

    def estimate_head_resources(self) -> ResourceEstimate:
        usage = super().estimate_head_resources()
        if self.reordering:
            bits = self.reordering.beat_bits
            usage += estimate_fifo_resources(self.get_output_fifo_depth(self.pipeline_cycles), bits)
            usage += self.reordering.estimate_logic() + ResourceEstimate(luts=bits / 2, ffs=bits)
        return usage

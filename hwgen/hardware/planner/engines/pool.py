"""Max and sum pooling."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

from hwgen.hardware.planner.engine import MAX_STREAM_WIDTH, Engine
from hwgen.hardware.planner.geometry import ceil_power_of_two
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.window import WindowShape
from hwgen.network.nodes import Pool
from hwgen_common.formats.engine_records import Folding


class PoolEngine(Engine):
    """Reads one pixel of a window per cycle, or one row if the windows tile the image's rows."""

    implementation = "pool"
    head_type = Pool

    @property
    def pool(self) -> Pool:
        assert isinstance(self.head, Pool)
        return self.head

    @cached_property
    def window(self) -> WindowShape:
        source, pool, pixels = self.inputs[0], self.pool, self.in_pixels
        return WindowShape(
            source.shape[1],
            source.shape[2] // pixels,
            self.groups,
            self.folding.in_width * source.bits,
            source.bits,
            (pool.kernel[0], pool.kernel[1] // pixels),
            (pool.stride[0], pool.stride[1] // pixels),
            pool.padding,
            partitions=self.groups,
        )

    def list_candidates(self, target_cycles: float) -> Iterator[Self]:
        yield from super().list_candidates(target_cycles)
        pool, (channels, _, width) = self.pool, self.inputs[0].shape
        columns, slots = pool.kernel[1], ceil_power_of_two(channels)
        tiles_rows = pool.stride[1] == columns and not pool.padding[1] and not width % columns
        if tiles_rows and columns in (2, 4) and columns * slots <= MAX_STREAM_WIDTH:
            yield replace(self, folding=Folding(in_width=columns * slots, out_width=slots))

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        return max(self._estimate_window_cycles(self.window), self.in_beats)

    def estimate_head_resources(self) -> ResourceEstimate:
        bits = self.design.types[self.pool.name].bits
        luts = 1 if self.output.is_spikes else 2 * bits * self.in_pixels
        return ResourceEstimate(luts=luts, ffs=2 * bits * self.in_pixels) * self.active_lanes

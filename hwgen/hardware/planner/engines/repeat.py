"""The replay, on every step, of a tensor that is computed once per sample."""

from functools import cached_property

from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.window import WindowShape, create_replay_window


class RepeatEngine(Engine):
    implementation = "repeat"
    supports_multiple_pixels = True

    @cached_property
    def window(self) -> WindowShape:
        bits = self.inputs[0].bits
        return create_replay_window(self.in_beats, self.frames, self.folding.in_width * bits, bits)

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        # The buffer idles for one cycle per sample.
        return self.out_beats * self.burst_interval + (self.burst_interval == 1) / self.frames

"""A delay of some steps."""

from hwgen.hardware.planner.engine import Engine
from hwgen.network.nodes import Delay


class DelayEngine(Engine):
    """Outputs zeros and then its input. The FIFO in front of it stores the delayed frames."""

    implementation = "delay"
    head_type = Delay
    closes_loop = True

    @property
    def delay_frames(self) -> int:
        assert isinstance(self.head, Delay)
        return self.head.steps if self.is_streaming else min(self.head.steps, self.frames)

    @property
    def has_earlier_source(self) -> bool:
        """Whether the source's first step is computed without this delay's first step."""
        names = list(self.design.types)
        return self.head is not None and names.index(self.head.source) < names.index(self.name)

    @property
    def needs_sequence_flags(self) -> bool:
        return self.is_streaming

    @property
    def input_fifo_frames(self) -> float:
        return self.delay_frames

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        # Discarding the last steps of a sample takes time too.
        discarded_frames = 0 if self.is_streaming else self.delay_frames
        return self.out_beats * (self.burst_interval + discarded_frames / self.frames)

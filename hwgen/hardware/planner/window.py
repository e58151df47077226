"""The order in which a line buffer is read, and the storage that this order needs."""

from dataclasses import dataclass, replace
from functools import cached_property

from hwgen.hardware.planner.geometry import ceil_div
from hwgen.hardware.planner.memory_geometry import StateBuffer
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.network.nodes import Pair


@dataclass(frozen=True)
class WindowShape:
    """A window that slides over frames of `height` × `width` pixels, each of `groups` beats.

    The groups are split into `partitions` consecutive ranges, for pooling and grouped convolution.
    At each position, each range is read `repeats` times. One such pass is a burst: it runs by
    kernel row, kernel column and group, and reads `row_taps` rows and `taps` columns at once.
    With `is_replay`, every read is a burst of its own.
    `planes` consecutive frames, the steps of one sample, are stored whole and read at once.
    """

    height: int
    width: int
    groups: int
    beat_bits: int
    value_bits: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    repeats: int = 1
    taps: int = 1
    row_taps: int = 1
    partitions: int = 1
    planes: int = 1
    is_replay: bool = False
    name: str = "window"

    @cached_property
    def out_size(self) -> Pair:
        axes = zip((self.height, self.width), self.kernel, self.stride, self.padding, strict=True)
        rows, columns = ((size + 2 * p - k) // s + 1 for size, k, s, p in axes)
        return rows, columns

    @property
    def row_beats(self) -> int:
        return self.width * self.groups

    @property
    def unit_beats(self) -> int:
        """The size of the rows that `schedule` counts: with several planes, a whole frame."""
        return self.row_beats * (self.height if self.planes > 1 else 1)

    @property
    def read_ports(self) -> int:
        return self.planes * self.row_taps * self.taps

    @property
    def burst_reads(self) -> int:
        positions = self.kernel[0] // self.row_taps * (self.kernel[1] // self.taps)
        return 1 if self.is_replay else positions * (self.groups // self.partitions)

    @cached_property
    def schedule(self) -> list[Pair]:
        """For each output row: the stored rows that it needs, and the rows that it then frees."""
        if self.planes > 1:
            return [(1, 0)] * (self.out_size[0] - 1) + [(1, 1)]
        tops = [row * self.stride[0] - self.padding[0] for row in range(self.out_size[0])]
        starts = [min(max(top, 0), self.height) for top in tops] + [self.height]
        # Even a row that reads only padding waits for its frame, or it would be computed early,
        # with the parameters from before a load.
        return [
            (max(min(top + self.kernel[0], self.height), end, 1) - start, end - start)
            for top, start, end in zip(tops, starts, starts[1:], strict=False)
        ]

    @cached_property
    def rows(self) -> int:
        """Enough rows to receive those of the next output row while the current one is read."""
        pairs = zip(self.schedule, self.schedule[1:] + self.schedule[:1], strict=True)
        return max(max(needed, freed + following) for (needed, freed), (following, _) in pairs)

    @property
    def address_bits(self) -> int:
        """The buffer is a ring whose size is a power of two, so addresses wrap with no logic."""
        return max(1, (self.rows * self.unit_beats - 1).bit_length())

    def group_columns(self, out_pixels: int, in_pixels: int) -> "WindowShape":
        """The window that covers `out_pixels` adjacent positions, over beats of `in_pixels` pixels.

        Its columns are beats, and it reads all of them at once.
        """
        if out_pixels == in_pixels == 1:
            return self
        width, stride = self.width // in_pixels, out_pixels * self.stride[1] // in_pixels
        padding = ceil_div(self.padding[1], in_pixels)
        span = -self.padding[1] % in_pixels + (out_pixels - 1) * self.stride[1] + self.kernel[1]
        # Padding in whole beats could leave room for one more position, which a wider kernel fills.
        remainder = width + 2 * padding - self.out_size[1] // out_pixels * stride
        columns = max(ceil_div(span, in_pixels), remainder + 1)
        return replace(
            self,
            width=width,
            kernel=(self.kernel[0], columns),
            stride=(self.stride[0], stride),
            padding=(self.padding[0], padding),
            taps=columns,
        )

    def get_overlap(self) -> tuple[float, float]:
        """The fraction of a frame that precedes the first read, and of the reads that follow it."""
        if self.planes > 1:
            return 1.0, 1.0
        last_rows = (
            row * self.stride[0] - self.padding[0] + self.kernel[0]
            for row in range(self.out_size[0])
        )
        waiting_rows = sum(row >= self.height for row in last_rows)
        return self.schedule[0][0] / self.height, waiting_rows / self.out_size[0]

    def list_buffers(self) -> list[StateBuffer]:
        """One RAM per read port, by plane, kernel row and kernel column."""
        rows = 1 << self.address_bits
        return [
            StateBuffer(f"{self.name}_lines{port}", "line", rows, self.beat_bits, self.value_bits)
            for port in range(self.read_ports)
        ]

    def estimate_logic(self) -> ResourceEstimate:
        """The address counters and tap registers."""
        control = ResourceEstimate(luts=10 + 3 * self.address_bits, ffs=100 + 2 * self.beat_bits)
        return control + ResourceEstimate(luts=10, ffs=2 * self.beat_bits) * self.read_ports


def create_replay_window(
    beats: int, repeats: int, beat_bits: int, value_bits: int, name: str = "window"
) -> WindowShape:
    """A buffer that outputs each frame of `beats` beats `repeats` times, one beat per burst."""
    return WindowShape(
        1, 1, beats, beat_bits, value_bits, repeats=repeats, is_replay=True, name=name
    )

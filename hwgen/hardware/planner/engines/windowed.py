"""What the engines that read a convolution's windows from a line buffer have in common."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from hwgen.hardware.planner.engine import MAX_STREAM_WIDTH
from hwgen.hardware.planner.engines.synapse import SynapseEngine
from hwgen.hardware.planner.geometry import (
    ceil_div,
    ceil_power_of_two,
    count_beats,
    count_pixels,
    list_powers_of_two,
    split_axis,
)
from hwgen.hardware.planner.window import WindowShape
from hwgen.network.nodes import Pair
from hwgen_common.formats.engine_records import Folding

MAX_BEAT_PIXELS = 8
# Up to this many pixels may share their weights only to save mask logic and memory ports.
_MAX_SHARING_PIXELS = 4


class WindowedEngine(SynapseEngine):
    """Reads `in_width` channels of `row_taps` × `ports` kernel positions at once.

    A dense layer is a 1 × 1 convolution over a single pixel. With several pixels per burst or per
    input beat, there is one fold, and a read covers whole kernel rows of all those output pixels.
    """

    @property
    def kernel(self) -> Pair:
        return (1, 1) if self.synapse.is_dense else self.synapse.kernel

    @property
    def group_channels(self) -> int:
        """The input channels that each output channel reads."""
        return self.input_shape[0] // self.synapse.groups

    @property
    def read_channels(self) -> int:
        """The input channels that each output channel takes from one tap of a read."""
        return min(self.folding.in_width, self.group_channels)

    @property
    def read_values(self) -> int:
        """The inputs that each output channel takes from one read."""
        return self.folding.row_taps * self.folding.ports * self.read_channels

    @property
    def input_sets(self) -> int:
        """The convolution groups that one input beat holds."""
        return max(1, min(self.folding.in_width, self.input_shape[0]) // self.group_channels)

    @cached_property
    def window(self) -> WindowShape:
        node, folding, bits = self.synapse, self.folding, self.inputs[0].bits
        channels, height, width = self.input_shape
        partitions = ceil_div(node.groups, self.input_sets)
        window = WindowShape(
            height,
            width,
            ceil_div(channels, folding.in_width),
            folding.in_width * bits,
            bits,
            self.kernel,
            (1, 1) if node.is_dense else node.stride,
            (0, 0) if node.is_dense else node.padding,
            repeats=self.folds // partitions,
            taps=folding.ports,
            row_taps=folding.row_taps,
            partitions=partitions,
            planes=folding.steps,
        )
        return window.group_columns(folding.pixels, self.in_pixels)

    def list_read_offsets(self, input_set: int) -> list[tuple[int, int]]:
        """The (tap, first value) of each run of `read_channels` inputs of a read, by replica."""
        folding, pixels = self.folding, self.in_pixels
        stride, padding = (
            (1, 0) if self.synapse.is_dense else (self.synapse.stride[1], self.synapse.padding[1])
        )
        rows = range(folding.steps * folding.row_taps)
        offsets = []
        for pixel, row, port in itertools.product(
            range(folding.pixels), rows, range(folding.ports)
        ):
            tap, index = divmod(-padding % pixels + pixel * stride + port, pixels)
            first_value = index * folding.in_width // pixels + input_set * self.read_channels
            offsets.append((row * self.window.taps + tap, first_value))
        return offsets

    def arrange_by_read(self, values: np.ndarray) -> np.ndarray:
        """Rows in the order of a weight's inputs, as [row, read, value within the read]."""
        grouped = split_axis(self.reshape_as_kernels(values), 1, self.read_channels)
        # [row, group, channel, row step, row tap, column step, column tap]
        tapped = split_axis(split_axis(grouped, 4, self.folding.ports), 3, self.folding.row_taps)
        return tapped.transpose(0, 3, 5, 1, 4, 6, 2).reshape(len(values), -1, self.read_values)

    def list_input_foldings(self) -> Iterator[Folding]:
        channels, (rows, columns) = self.input_shape[0], self.kernel
        widths = list_powers_of_two(min(channels, MAX_STREAM_WIDTH))
        if self.synapse.groups > 1:
            # A beat must hold whole groups, or part of a single one.
            size = self.group_channels
            widths = [w for w in widths if w >= channels or not max(w, size) % min(w, size)]
        tap_shapes = sorted({(1, 1), (1, columns), (rows, columns)})
        for width, (row_taps, taps) in itertools.product(widths, tap_shapes):
            yield Folding(in_width=width, out_width=1, ports=taps, row_taps=row_taps)

    def list_pixel_foldings(self, target_cycles: float) -> Iterator[Folding]:
        """The foldings with several pixels per burst or per input beat, and all output channels."""
        if self.synapse.is_dense or self.synapse.groups > 1:
            return
        (channels, height, width), (rows, columns) = self.input_shape, self.kernel
        slots, frame_cycles = ceil_power_of_two(channels), target_cycles / self.frames
        # The line buffer idles once per row, so twice the mean rate may be needed.
        in_rate, out_rate = (
            min(2 * count / frame_cycles, MAX_BEAT_PIXELS)
            for count in (height * width, count_pixels(self.output))
        )
        for pixels in list_powers_of_two(max(math.ceil(out_rate), _MAX_SHARING_PIXELS)):
            if self.output.shape[2] % pixels:
                break
            in_widths = list_powers_of_two(min(channels, MAX_STREAM_WIDTH)) if pixels > 1 else []
            divisor = math.gcd(width, pixels * self.synapse.stride[1])
            in_widths += [
                n * slots
                for n in list_powers_of_two(math.ceil(in_rate))[1:]
                if not divisor % n and n * slots <= MAX_STREAM_WIDTH
            ]
            out_widths = self.list_output_widths() + [
                n * ceil_power_of_two(self.output.shape[0]) for n in list_powers_of_two(pixels)[1:]
            ]
            out_widths = [w for w in out_widths if w <= MAX_STREAM_WIDTH]
            fast_widths = [w for w in out_widths if count_beats(self.output, w) <= frame_cycles]
            for in_width, row_taps, out_width in itertools.product(
                in_widths, sorted({1, rows}), fast_widths[:2] or out_widths[-1:]
            ):
                yield Folding(
                    in_width=in_width,
                    out_width=out_width,
                    lanes=self.output.shape[0],
                    ports=columns,
                    pixels=pixels,
                    row_taps=row_taps,
                )

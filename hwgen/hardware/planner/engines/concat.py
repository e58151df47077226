"""The channels of one stream, followed by those of another."""

from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.geometry import ceil_power_of_two, count_pixels
from hwgen.network.nodes import Concat
from hwgen_common.formats.engine_records import Folding


class ConcatEngine(Engine):
    """A beat holds a whole output pixel, or else channels of only one input."""

    implementation = "concat"
    head_type = Concat

    @property
    def input_fifo_frames(self) -> float:
        # One input waits while a pixel of the other is consumed.
        return (self.groups > 1) / count_pixels(self.output)

    def get_input_width(self, operand: int) -> int:
        return min(self.folding.in_width, ceil_power_of_two(self.inputs[operand].shape[0]))

    def list_output_widths(self) -> list[int]:
        first_channels, channels = self.inputs[0].shape[0], self.output.shape[0]
        widths = super().list_output_widths()
        return [width for width in widths if not first_channels % width or width >= channels]

    def get_default_folding(self) -> Folding:
        width = self.list_output_widths()[-1]
        return Folding(in_width=width, out_width=width)

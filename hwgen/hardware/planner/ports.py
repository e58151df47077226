"""The core's two streams: the bus width, and the layout of tensors on it."""

from dataclasses import dataclass

from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.geometry import (
    ceil_div,
    ceil_power_of_two,
    count_beats,
    count_pixel_slots,
    count_pixels,
)
from hwgen.hardware.planner.on_chip import OnChipPlan
from hwgen.network.ranges import TensorType
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.wire import Layout, SequenceFormat, WireFormat

MIN_BUS_BITS = 32


def get_stream_layout(tensor_type: TensorType, width: int) -> Layout:
    slots = count_pixel_slots(tensor_type, width)
    return Layout(tensor_type.shape, slots, ceil_power_of_two(tensor_type.bits), tensor_type.signed)


def count_record_bytes(bits: int, bus_bits: int, alignment: int) -> int:
    """`bits`, padded to a multiple of the bus width and of `alignment` bytes."""
    unit = max(bus_bits // 8, alignment)
    return ceil_div(bits, 8 * unit) * unit


@dataclass(frozen=True)
class Ingress:
    """The network's input, as a stream of `width` values per beat.

    It comes from a bus of `bus_bits`, unless `on_chip` has an encoder that produces the same beats.
    """

    tensor_type: TensorType
    frames: int
    bus_bits: int
    alignment: int  # bytes
    on_chip: OnChipPlan | None = None
    pixels: int = 1  # the most pixels per beat; an on-chip pipeline supplies only one

    @property
    def width(self) -> int:
        values_per_word = self.bus_bits // ceil_power_of_two(self.tensor_type.bits)
        if count_pixels(self.tensor_type) == 1:
            return values_per_word
        pixels = 1 if self.on_chip else self.pixels
        return min(values_per_word, pixels * ceil_power_of_two(self.tensor_type.shape[0]))

    @property
    def layout(self) -> Layout:
        return get_stream_layout(self.tensor_type, self.width)

    @property
    def frame_bytes(self) -> int:
        bits = self.layout.values * self.layout.value_bits
        return count_record_bytes(bits, self.bus_bits, self.alignment)

    @property
    def bus_cycles(self) -> int:
        return self.frames * self.frame_bytes * 8 // self.bus_bits

    @property
    def cycles(self) -> int:
        """Cycles per sample: its stream beats, and the bus words that only pad it."""
        if self.on_chip and self.on_chip.encoder:
            return self.on_chip.estimate_cycles()
        used_words = ceil_div(self.layout.values * self.layout.value_bits, self.bus_bits)
        beat_count = count_beats(self.tensor_type, self.width)
        cycles = self.bus_cycles + self.frames * (beat_count - used_words)
        return max(cycles, self.on_chip.estimate_cycles()) if self.on_chip else cycles


def restore_ingress(tensor_type: TensorType, frames: int, manifest: Manifest) -> Ingress:
    """The ingress of a built design. Its `on_chip` has the wire format, and no logic."""
    wire = manifest.wire
    if wire.on_chip is None:
        return Ingress(tensor_type, frames, wire.bus_bits, manifest.record_alignment)
    bus_bits = wire.on_chip.network_bus_bits
    return Ingress(tensor_type, frames, bus_bits, manifest.record_alignment, OnChipPlan(wire))


def build_wire_format(ingress: Ingress, result: Engine) -> WireFormat:
    if ingress.on_chip:
        return ingress.on_chip.wire
    output = get_stream_layout(result.output, result.folding.out_width)
    result_bits = result.frames * output.values * output.value_bits
    model_steps = result.design.network.model_steps
    header_bytes = count_record_bytes(1, ingress.bus_bits, ingress.alignment)
    return WireFormat(
        bus_bits=ingress.bus_bits,
        steps=result.frames,
        frames=ingress.frames,
        input=ingress.layout,
        frame_bytes=ingress.frame_bytes,
        output=output,
        result_bytes=count_record_bytes(result_bits, ingress.bus_bits, ingress.alignment),
        sequence=SequenceFormat(header_bytes, model_steps) if model_steps else None,
    )


def count_result_words(wire: WireFormat) -> int:
    return wire.result_bytes * 8 // wire.bus_bits

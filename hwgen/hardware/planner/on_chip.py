"""Sizing the on-chip pipeline: its lanes, buffers, cycles and resources."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwgen.hardware.planner.geometry import ceil_div, count_beats, count_pixels
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stream_cost import estimate_fifo_resources
from hwgen.network.ranges import TensorType
from hwgen_common.formats.wire import Layout, WireFormat
from hwgen_host.pipeline.decoder import DecoderKind
from hwgen_host.pipeline.fixed_point import (
    MAX_PIXEL,
    PIXEL_BITS,
    WEIGHT_FRACTION_BITS,
    EntropyArithmetic,
    RmsArithmetic,
)

# The register stages and FIFO latencies around one reduction, apart from its tree.
_REDUCTION_CYCLES = 10
# The stages of the two softmax blocks of entropy decoding, apart from their reductions.
_ENTROPY_CYCLES = 20


def count_reduction_beats(beat_count: int, lanes: int) -> int:
    """The beats that arrive from the start of a record until its reduction is known."""
    return beat_count + lanes.bit_length() + _REDUCTION_CYCLES


@dataclass(frozen=True, eq=False)
class EncoderPlan:
    """Encodes `lanes` pixels per cycle into `frames` frames of `output`, `out_width` per beat.

    `masks`, `rms` and `code_table` are those of `OnChipPipeline`.
    """

    output: TensorType
    frames: int
    out_width: int
    lanes: int
    masks: np.ndarray | None
    rms: RmsArithmetic | None
    code_table: tuple[int, ...] | None

    @property
    def repeats(self) -> int:
        """The number of frames that one raw frame gives."""
        return 1 if self.masks is None else self.frames

    @property
    def counts_steps(self) -> bool:
        """Whether each raw frame gives one step of a sequence, whose index selects the mask."""
        return self.masks is not None and len(self.masks) > self.frames

    @property
    def pixel_beats(self) -> int:
        return ceil_div(self.output.shape[0], self.lanes)

    @property
    def beat_count(self) -> int:
        """The beats of one frame."""
        return self.pixel_beats * count_pixels(self.output)

    @property
    def layout(self) -> Layout:
        return Layout(self.output.shape, self.pixel_beats * self.lanes, PIXEL_BITS, signed=False)

    @property
    def max_energy(self) -> int:
        return self.output.size * MAX_PIXEL**2

    @cached_property
    def mask_rows(self) -> list[int]:
        """One bit per lane for each beat, repeating. They also clear the padding slots."""
        if self.masks is not None:
            masks = self.masks.reshape(len(self.masks), self.output.shape[0], -1).swapaxes(1, 2)
        elif self.output.shape[0] % self.lanes:
            masks = np.ones((1, 1, self.output.shape[0]), bool)
        else:
            return []
        padded = np.pad(masks, [(0, 0), (0, 0), (0, self.layout.slots - masks.shape[2])])
        rows = np.packbits(padded.reshape(-1, self.lanes), axis=1, bitorder="little")
        return [int.from_bytes(row.tobytes(), "little") for row in rows]

    @property
    def gain_cycles(self) -> int:
        return self.rms.max_gain.bit_length() + 2 if self.rms else 0

    @property
    def frame_fifo_depth(self) -> int:
        return count_reduction_beats(self.beat_count, self.lanes) + self.gain_cycles

    @property
    def output_fifo_depth(self) -> int:
        return count_beats(self.output, self.out_width) if count_pixels(self.output) == 1 else 2

    def estimate_cycles(self, used_words: int = 0, padding_words: int = 0) -> int:
        """Cycles per sample, if a raw frame takes that many bus words."""
        frame_cycles = max(self.beat_count, self.gain_cycles)
        stall_cycles = max(0, used_words - frame_cycles) + padding_words
        return self.frames * frame_cycles + stall_cycles * (self.frames // self.repeats)

    def estimate_latency(self) -> int:
        return 10 + self.counts_steps + (self.frame_fifo_depth if self.rms else 0)

    def estimate_resources(self) -> ResourceEstimate:
        bits, code_bits = self.lanes * PIXEL_BITS, self.lanes * self.output.bits
        usage = ResourceEstimate(luts=20 + code_bits, ffs=20 + 2 * bits + 2 * code_bits)
        usage += estimate_fifo_resources(2, bits) * min(self.repeats, 2)
        usage += ResourceEstimate(luts=self.lanes * ceil_div(len(self.mask_rows), 64))
        usage += ResourceEstimate(luts=60, ffs=50 + bits) * self.counts_steps
        if self.repeats > 1:
            usage += estimate_fifo_resources(self.beat_count + 2, bits) + ResourceEstimate(bits)
        if self.lanes < self.out_width:
            out_bits = self.out_width * self.output.bits
            usage += estimate_fifo_resources(self.output_fifo_depth, out_bits)
        if self.rms is None:
            return usage + ResourceEstimate(luts=4 * code_bits)
        solver_bits = self.max_energy.bit_length() + 2 * self.rms.max_gain.bit_length()
        usage += ResourceEstimate(luts=80 + 6 * solver_bits, ffs=100 + 3 * solver_bits)
        usage += ResourceEstimate(luts=70, ffs=45, dsps=1) * self.lanes
        return usage + estimate_fifo_resources(self.frame_fifo_depth, bits)


@dataclass(frozen=True, eq=False)
class DecoderPlan:
    """Decodes `steps` steps of `input`, which come `in_width` per beat, `lanes` per cycle.

    `reduction`, `entropy` and `population` are those of `OnChipPipeline`. With one step, entropy
    decoding gives it the weight 1, and `entropy` is None.
    """

    input: TensorType
    steps: int
    in_width: int
    lanes: int
    reduction: DecoderKind
    entropy: EntropyArithmetic | None
    population: int

    @property
    def output_count(self) -> int:
        return self.input.size

    @property
    def beat_count(self) -> int:
        """The beats of one step."""
        return ceil_div(self.output_count, self.lanes)

    @property
    def class_count(self) -> int:
        return self.output_count // self.population

    @property
    def score_lanes(self) -> int:
        return self.lanes if self.population == 1 else 1

    @property
    def score_beats(self) -> int:
        return ceil_div(self.class_count, self.score_lanes)

    @property
    def score_bits(self) -> int:
        """The width of a signed score. Rounded entropy weights sum to less than 2."""
        factors = {"sum": self.steps, "entropy": 2 << WEIGHT_FRACTION_BITS}
        factor = factors.get(self.reduction, 1) * self.population
        return (max(self.input.high, -self.input.low) * factor).bit_length() + 1

    @property
    def slot_bits(self) -> int:
        return 32 if self.score_bits <= 32 else 64

    @property
    def class_slot(self) -> int:
        return self.score_beats * self.score_lanes

    @property
    def layout(self) -> Layout:
        slots = self.class_slot + self.score_lanes
        return Layout((self.class_count,), slots, self.slot_bits, signed=True)

    @property
    def input_fifo_depth(self) -> int:
        return max(2, count_beats(self.input, self.in_width))

    @property
    def logit_fifo_depth(self) -> int:
        """Each logit waits until the entropy of every step is known, and then for its weight."""
        class_beats = 2 * count_reduction_beats(self.beat_count, self.lanes)
        step_beats = 2 * count_reduction_beats(self.steps, 1)
        return self.steps * self.beat_count + class_beats + step_beats + _ENTROPY_CYCLES

    def estimate_cycles(self) -> int:
        return max(self.steps * self.beat_count, self.score_beats + 1)

    def estimate_latency(self) -> int:
        """Cycles from the last input beat to the last output beat."""
        argmax_cycles = count_reduction_beats(self.beat_count, self.lanes)
        return argmax_cycles + (self.logit_fifo_depth if self.entropy else 0)

    def estimate_resources(self) -> ResourceEstimate:
        input_bits, score_bits = self.lanes * self.input.bits, self.lanes * self.score_bits
        usage = ResourceEstimate(luts=80 + 5 * score_bits, ffs=80 + 5 * score_bits)
        usage += ResourceEstimate(luts=score_bits * math.ceil(self.beat_count / 32))
        usage += estimate_fifo_resources(count_reduction_beats(self.score_beats, 1), score_bits)
        if self.lanes < self.in_width:
            usage += estimate_fifo_resources(self.input_fifo_depth, self.in_width * self.input.bits)
        if self.entropy is None:
            return usage
        usage += estimate_fifo_resources(self.logit_fifo_depth, input_bits)
        usage += estimate_fifo_resources(count_reduction_beats(self.beat_count, 1), input_bits) * 2
        usage += ResourceEstimate(luts=200, ffs=150, dsps=2) * self.lanes
        return usage + ResourceEstimate(luts=450, ffs=400)


@dataclass(frozen=True, eq=False)
class OnChipPlan:
    """The logic between the core's ports, whose records are `wire`, and its engines."""

    wire: WireFormat
    encoder: EncoderPlan | None = None
    decoder: DecoderPlan | None = None

    def estimate_cycles(self) -> int:
        wire = self.wire
        word_count = wire.frame_bytes * 8 // wire.bus_bits
        used_words = ceil_div(wire.input.values * wire.input.value_bits, wire.bus_bits)
        return max(
            self.encoder.estimate_cycles(used_words, word_count - used_words)
            if self.encoder
            else 0,
            self.decoder.estimate_cycles() if self.decoder else 0,
        )

    def estimate_latency(self) -> int:
        return sum(part.estimate_latency() for part in (self.encoder, self.decoder) if part)

    def estimate_resources(self) -> ResourceEstimate:
        parts = (part.estimate_resources() for part in (self.encoder, self.decoder) if part)
        return sum(parts, ResourceEstimate())

"""The layout of sample and result records on the core's streams.

Records have fixed lengths and no header, so neither side relies on `tlast`.
"""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """One step of a tensor on a stream.

    Pixels are in row-major order, and each has `slots` values: its channels, then zeros. A flat
    tensor is one pixel. Values are `value_bits` wide (1, 2, 4, 8, 16, 32 or 64), the first in the
    least significant bits.
    """

    shape: tuple[int, ...]
    slots: int
    value_bits: int
    signed: bool

    @property
    def values(self) -> int:
        """The number of slots in one step."""
        return math.prod(self.shape[1:]) * self.slots

    @property
    def dtype(self) -> np.dtype:
        """The narrowest dtype that holds a value."""
        return np.dtype(f"<{'i' if self.signed else 'u'}{max(1, self.value_bits // 8)}")

    def pack(self, tensors: np.ndarray, record_bytes: int) -> np.ndarray:
        """[record, step, *shape] integers as [record, record_bytes] bytes, which may be a view."""
        record_count, steps = tensors.shape[:2]
        channels, pixels = self.shape[0], math.prod(self.shape[1:])
        slot_count = record_bytes * 8 // self.value_bits
        values = tensors.reshape(record_count, steps, channels, pixels).swapaxes(2, 3)
        if slot_count == steps * pixels * channels:
            slots = np.ascontiguousarray(values, self.dtype).reshape(record_count, slot_count)
        else:
            slots = np.zeros((record_count, slot_count), self.dtype)
            used = slots[:, : steps * self.values].reshape(record_count, steps, pixels, self.slots)
            used[..., :channels] = values
        packed: np.ndarray = slots.view(np.uint8)
        if self.value_bits == 1:
            return np.packbits(packed, axis=1, bitorder="little")
        for bits in (2, 4):
            if self.value_bits <= bits:
                # Each pair of bytes as one word is several times faster than two strided views.
                pairs = packed.view("<u2") & 0x0101 * ((1 << bits) - 1)
                pairs |= pairs >> 8 - bits
                packed = pairs.astype(np.uint8)
        return packed

    def unpack(self, records: np.ndarray, steps: int) -> np.ndarray:
        """[record, bytes] as [record, step, *shape] integers."""
        if self.value_bits < 8:
            # Shifting each field to the top of a byte lets the right shift extend its sign.
            shifts = np.arange(8 - self.value_bits, -1, -self.value_bits, dtype=np.uint8)
            slots = (records[..., None] << shifts).view(self.dtype) >> 8 - self.value_bits
            slots = slots.reshape(len(records), records.shape[1] * len(shifts))
        else:
            slots = np.ascontiguousarray(records).view(self.dtype)
        pixels = math.prod(self.shape[1:])
        used = slots[:, : steps * self.values].reshape(len(records), steps, pixels, self.slots)
        return used[..., : self.shape[0]].swapaxes(2, 3).reshape(-1, steps, *self.shape)


@dataclass(frozen=True)
class OnChipFormat:
    """The records of a core that contains the pipeline.

    If `raw_pixels`, a sample is one frame of 8-bit pixels; otherwise it is the network's integer
    frames. A result is one step of integer scores, with the index of the first largest score in
    slot `class_slot`. `pipeline_hash` identifies the constants in the logic. `network_steps` and
    `network_bus_bits` are the `steps` and `bus_bits` of the same design with a host pipeline.
    """

    pipeline_hash: str
    raw_pixels: bool
    class_slot: int
    network_steps: int
    network_bus_bits: int


@dataclass(frozen=True)
class SequenceFormat:
    """The records of a streaming core, whose sample is one step.

    A header precedes each frame, and its lowest bit starts a new sequence. `model_steps` is the
    number of steps per sample with which the model was trained.
    """

    header_bytes: int
    model_steps: int


@dataclass(frozen=True)
class WireFormat:
    """A sample is `frames` records of `frame_bytes`; its result is one record of `result_bytes`.

    There is one frame per step, or one in total if the input is constant. A result holds `steps`
    steps. Both lengths are multiples of the bus width and of the link's transfer unit.
    """

    bus_bits: int
    steps: int
    frames: int
    input: Layout
    frame_bytes: int
    output: Layout
    result_bytes: int
    on_chip: OnChipFormat | None = None
    sequence: SequenceFormat | None = None

    @property
    def header_bytes(self) -> int:
        return self.sequence.header_bytes if self.sequence else 0

    @property
    def sample_bytes(self) -> int:
        return self.header_bytes + self.frames * self.frame_bytes

    @property
    def takes_raw_pixels(self) -> bool:
        return self.on_chip is not None and self.on_chip.raw_pixels

    def pack(self, inputs: np.ndarray, starts_sequence: np.ndarray | bool = True) -> np.ndarray:
        """[sample, frame, *shape] integers as [sample, sample_bytes] bytes.

        `starts_sequence`, for all samples or for each, matters only to a streaming core.
        """
        frames = inputs.reshape(-1, 1, *self.input.shape)
        records = self.input.pack(frames, self.frame_bytes)
        if self.sequence:
            records = np.pad(records, ((0, 0), (self.header_bytes, 0)))
            records[:, 0] = starts_sequence
        return records.reshape(-1, self.sample_bytes)

    def unpack(self, results: np.ndarray) -> np.ndarray:
        """The bytes of complete results as [sample, step, *shape] integers."""
        return self.output.unpack(results.reshape(-1, self.result_bytes), self.steps)

    def pack_results(self, outputs: np.ndarray) -> np.ndarray:
        """The inverse of `unpack`: the [sample, result_bytes] records that the core outputs."""
        records = self.output.pack(outputs, self.result_bytes)
        if self.on_chip:
            records.view(self.output.dtype)[:, self.on_chip.class_slot] = outputs[:, 0].argmax(1)
        return records

    def compute_result_mask(self) -> np.ndarray:
        """A result record with every bit set that is not padding."""
        mask = self.output.pack(np.full((1, self.steps, *self.output.shape), -1), self.result_bytes)
        if self.on_chip:
            mask.view(self.output.dtype)[:, self.on_chip.class_slot] = -1
        return mask[0]

    def unpack_classes(self, results: np.ndarray) -> np.ndarray:
        """The class index in each result of an on-chip pipeline."""
        if self.on_chip is None:
            raise ValueError("only the results of an on-chip pipeline hold a class")
        records = np.ascontiguousarray(results).reshape(-1, self.result_bytes)
        return records.view(self.output.dtype)[:, self.on_chip.class_slot]

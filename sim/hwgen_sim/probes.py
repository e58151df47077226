"""Conversion between a probe's 32-bit words and its tensors."""

import math

import numpy as np

from hwgen_common.formats.engine_records import Probe
from hwgen_common.formats.wire import Layout


def count_sample_words(probe: Probe) -> int:
    return probe.frames * probe.layout.values // probe.width * _count_beat_bytes(probe) // 4


def unpack_words(probe: Probe, words: np.ndarray) -> np.ndarray:
    """The words of whole samples as [sample, frame, *shape] integers."""
    shape = probe.layout.shape
    fields = _get_beat_layout(probe).unpack(
        words.view(np.uint8).reshape(-1, _count_beat_bytes(probe)), 1
    )
    spare_bits = 8 * fields.itemsize - probe.bits
    pixels = (fields << spare_bits >> spare_bits).reshape(
        -1, probe.frames, math.prod(shape[1:]), probe.layout.slots
    )
    return pixels[..., : shape[0]].swapaxes(2, 3).reshape(-1, probe.frames, *shape)


def pack_words(probe: Probe, values: np.ndarray) -> np.ndarray:
    """Integers that broadcast to [frame, *shape], as the words of one sample."""
    shape = probe.layout.shape
    channels = np.broadcast_to(values, (probe.frames, *shape)).reshape(probe.frames, shape[0], -1)
    slots = np.pad(channels, ((0, 0), (0, probe.layout.slots - shape[0]), (0, 0)))
    beats = slots.swapaxes(1, 2).reshape(-1, 1, probe.width) & (1 << probe.bits) - 1
    return _get_beat_layout(probe).pack(beats, _count_beat_bytes(probe)).ravel().view(np.uint32)


def _get_beat_layout(probe: Probe) -> Layout:
    return Layout((probe.width,), probe.width, probe.layout.value_bits, probe.layout.signed)


def _count_beat_bytes(probe: Probe) -> int:
    return -(-probe.width * probe.layout.value_bits // 32) * 4

"""The pipeline's inner loops. Each sample is computed alone, in a fixed order of operations."""

import math

import numpy as np
from numba import njit

from hwgen_host.pipeline.fixed_point import (
    ENTROPY_TABLE,
    LOG_FRACTION_BITS,
    LOG_MANTISSA_BITS,
    LOG_TABLE,
    MAX_LOG,
    POWER_FRACTION_BITS,
    POWER_TABLE,
    WEIGHT_FRACTION_BITS,
)
from hwgen_host.pipeline.samples import MAX_LEVEL

compile_kernel = njit(cache=True, nogil=True, error_model="numpy")

_GOLDEN_RATIO = 0x9E37_79B9
_DRAW_BITS = 24  # the precision of a float32
_POWERS = np.concatenate(
    [POWER_TABLE >> shift for shift in range(MAX_LOG + 1 >> LOG_FRACTION_BITS)]
)


@compile_kernel
def correlate(padded: np.ndarray, column_kernel: np.ndarray, row_kernel: np.ndarray) -> np.ndarray:
    """The valid part of an image's correlation with the outer product of two kernels."""
    height, width = padded.shape[0] - len(column_kernel) + 1, padded.shape[1] - len(row_kernel) + 1
    result = np.zeros((height, width))
    line = np.empty(padded.shape[1])
    for y in range(height):
        line[:] = 0
        for tap in range(len(column_kernel)):
            for x in range(len(line)):
                line[x] += column_kernel[tap] * padded[y + tap, x]
        for tap in range(len(row_kernel)):
            for x in range(width):
                result[y, x] += row_kernel[tap] * line[np.uint32(x + tap)]
    return result


@compile_kernel
def project_profiles(values: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """[angle, bin] sums of the pixels' `values`, by their [pixel, angle] `bins`."""
    profiles = np.zeros((bins.shape[1], bin_count))
    for pixel in range(len(values)):
        value = values[pixel]
        # With the angles innermost, consecutive additions are independent.
        for angle in range(bins.shape[1]):
            profiles[angle, bins[pixel, angle]] += value
    return profiles


@compile_kernel
def compute_rms_gains(
    levels: np.ndarray, masks: np.ndarray, target: float, max_gain: float
) -> np.ndarray:
    """[sample, frame] gains that bring each stripe's RMS to `target`."""
    gains = np.full((len(levels), len(masks)), max_gain)
    for frame in range(len(masks)):
        mask = masks[frame]
        area = np.count_nonzero(mask)
        for sample in range(len(levels)):
            row = levels[sample]
            energy = np.uint64(0)
            for index in range(len(row)):
                level = np.uint32(row[index] & mask[index])
                energy += np.uint32(level * level)
            if energy:
                gains[sample, frame] = min(target * MAX_LEVEL / math.sqrt(energy / area), max_gain)
    return gains


@compile_kernel
def round_fragments(
    levels: np.ndarray,
    masks: np.ndarray,
    gains: np.ndarray,
    bias: float,
    max_code: int,
    output: np.ndarray,
) -> None:
    """output = min(floor(gain · masked value + bias), max_code)."""
    for sample in range(len(levels)):
        for frame in range(len(masks)):
            row, mask, result = levels[sample], masks[frame], output[sample, frame]
            gain = np.float32(gains[sample, frame] / MAX_LEVEL)
            for index in range(len(row)):
                value = np.float32(np.int32(row[index] & mask[index])) * gain + np.float32(bias)
                result[index] = np.int32(min(value, np.float32(max_code)))


@compile_kernel
def _mix_bits(word: int | np.integer) -> np.uint32:
    """MurmurHash3's 32-bit finaliser."""
    mixed = np.uint32(word)
    mixed = np.uint32(np.uint32(mixed ^ mixed >> np.uint32(16)) * np.uint32(0x85EB_CA6B))
    mixed = np.uint32(np.uint32(mixed ^ mixed >> np.uint32(13)) * np.uint32(0xC2B2_AE35))
    return np.uint32(mixed ^ mixed >> np.uint32(16))


@compile_kernel
def draw_spikes(
    levels: np.ndarray, masks: np.ndarray, gains: np.ndarray, seed: int, output: np.ndarray
) -> None:
    """Spikes with probability gain · masked value, from a generator keyed by the sample."""
    size = levels.shape[1]
    salts = np.empty(size, np.uint32)
    for index in range(size):
        salts[index] = _mix_bits((index + 1) * _GOLDEN_RATIO) | np.uint32(1)
    for sample in range(len(levels)):
        row = levels[sample]
        digest = _mix_bits(seed)
        for index in range(size):
            digest = np.uint32(digest + np.uint32(np.uint32(row[index]) * salts[index]))
        for frame in range(len(masks)):
            mask, result = masks[frame], output[sample, frame]
            key = _mix_bits(_mix_bits(digest) + frame * _GOLDEN_RATIO)
            gain = np.float32(gains[sample, frame] * (1 << _DRAW_BITS) / MAX_LEVEL)
            for index in range(size):
                draw = np.int32(_mix_bits(key + salts[index]) >> np.uint32(32 - _DRAW_BITS))
                probability = np.float32(np.int32(row[index] & mask[index])) * gain
                result[index] = np.float32(draw) < probability


@compile_kernel
def weigh_by_entropy(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Equation 4 on [sample, step, class] logits."""
    sample_count, steps, class_count = logits.shape
    scores = np.zeros((sample_count, class_count))
    entropies = np.empty(steps)
    for sample in range(sample_count):
        for step in range(steps):
            row = logits[sample, step]
            peak, total, moment = row.max(), 0.0, 0.0
            for logit in row:
                power = math.exp(logit - peak)
                total += power
                moment += power * (logit - peak)
            entropies[step] = math.log(total) - moment / total
        min_entropy, total = entropies.min(), 0.0
        for step in range(steps):
            weight = math.exp(temperature * (min_entropy - entropies[step]))
            total += weight
            for index in range(class_count):
                scores[sample, index] += weight * logits[sample, step, index]
        for index in range(class_count):
            scores[sample, index] /= total
    return scores


@compile_kernel
def encode_integer_fragments(
    pixels: np.ndarray,
    masks: np.ndarray,
    energy_limits: np.ndarray,
    max_gain: int,
    bias: int,
    shift: int,
    max_code: int,
    output: np.ndarray,
) -> None:
    """`RmsArithmetic` on [sample, value] `pixels`; `masks` is 255 where a frame shows a value."""
    for sample in range(len(pixels)):
        for frame in range(len(masks)):
            row, mask, result = pixels[sample], masks[frame], output[sample, frame]
            energy = 0
            # 32-bit partial sums vectorise twice as wide as one 64-bit sum.
            for start in range(0, len(row), 1 << 15):
                block, block_mask = row[start : start + (1 << 15)], mask[start:]
                partial = np.int32(0)
                for index in range(len(block)):
                    pixel = np.int32(block[index] & block_mask[index])
                    partial = np.int32(partial + np.int32(pixel * pixel))
                energy += int(partial)
            quotient = min(energy_limits[frame] // max(energy, 1), max_gain * max_gain)
            gain = int(math.sqrt(quotient))
            if gain < 1 << 23 and shift < 31:
                for index in range(len(row)):
                    product = np.uint32(np.uint32(row[index] & mask[index]) * np.uint32(gain))
                    code = np.uint32(np.uint32(product + np.uint32(bias)) >> np.uint32(shift & 31))
                    result[index] = min(code, np.uint32(max_code))
            else:
                for index in range(len(row)):
                    result[index] = min((row[index] & mask[index]) * gain + bias >> shift, max_code)


@compile_kernel
def _compute_surprisals(values: np.ndarray, scale: tuple[int, ...]) -> np.ndarray:
    """The surprisals of each row of [row, value] `values`."""
    multiplier, bias, shift, max_difference = scale
    row_count, value_count = values.shape
    logs = np.empty((row_count, value_count), np.uint16)
    for row in range(row_count):
        peak, total = np.int64(values[row, 0]), 0
        for index in range(1, value_count):
            peak = max(peak, np.int64(values[row, index]))
        for index in range(value_count):
            difference = min(peak - np.int64(values[row, index]), np.int64(max_difference))
            log = np.uint16(min(difference * multiplier + bias >> shift, np.int64(MAX_LOG)))
            logs[row, index] = log
            total += _POWERS[log]
        exponent = 0
        while total >> POWER_FRACTION_BITS + exponent + 1:
            exponent += 1
        mantissa = total >> POWER_FRACTION_BITS + exponent - LOG_MANTISSA_BITS
        log_total = (exponent << LOG_FRACTION_BITS) + LOG_TABLE[mantissa - len(LOG_TABLE)]
        for index in range(value_count):
            logs[row, index] = min(logs[row, index] + log_total, MAX_LOG)
    return logs


@compile_kernel
def weigh_by_integer_entropy(
    logits: np.ndarray, logit_scale: tuple[int, ...], entropy_scale: tuple[int, ...]
) -> np.ndarray:
    """`EntropyArithmetic` on C-contiguous [sample, step, class] integer logits."""
    sample_count, steps, class_count = logits.shape
    surprisals = _compute_surprisals(logits.reshape(-1, class_count), logit_scale)
    negative_entropies = np.empty(len(surprisals), np.int64)
    for row in range(len(surprisals)):
        entropy = 0
        for index in range(class_count):
            entropy += ENTROPY_TABLE[surprisals[row, index]]
        negative_entropies[row] = -entropy
    surprisals = _compute_surprisals(negative_entropies.reshape(-1, steps), entropy_scale)
    scores = np.zeros((sample_count, class_count), np.int64)
    for sample in range(sample_count):
        for step in range(steps):
            weight = _POWERS[surprisals[sample, step]] >> POWER_FRACTION_BITS - WEIGHT_FRACTION_BITS
            for index in range(class_count):
                scores[sample, index] += weight * logits[sample, step, index]
    return scores

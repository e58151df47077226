"""The integer definitions of RMS scaling and entropy decoding.

The host kernels and the on-chip gateware both take their constants and tables from here. Stored
models' results depend on every value in this module, so it is part of the model format.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

PIXEL_BITS = 8
MAX_PIXEL = 255

# Base-2 logarithms have LOG_FRACTION_BITS fraction bits, and saturate at MAX_LOG.
LOG_FRACTION_BITS = 5
MAX_LOG = 511
# POWER_TABLE[0] is 1 with POWER_FRACTION_BITS fraction bits.
POWER_FRACTION_BITS = 15
LOG_MANTISSA_BITS = 6
ENTROPY_FRACTION_BITS = 10
WEIGHT_FRACTION_BITS = 8

_LOG_ONE = 1 << LOG_FRACTION_BITS
_MULTIPLIER_BITS = 8
# The smallest RMS gain, that of a white fragment, still has this many bits.
_MIN_GAIN_BITS = 7

_LOGS = np.arange(MAX_LOG + 1)
# 2^(−n) for the fraction bits of n. The integer bits shift it right.
POWER_TABLE = np.rint(2 ** (POWER_FRACTION_BITS - _LOGS[:_LOG_ONE] / _LOG_ONE)).astype(np.int64)
# log2(1.m), at the middle of the interval that the leading mantissa bits m select.
LOG_TABLE = np.rint(
    _LOG_ONE * np.log2(1 + (_LOGS[: 1 << LOG_MANTISSA_BITS] + 0.5) / (1 << LOG_MANTISSA_BITS))
).astype(np.int64)
# −p·log2 p, indexed by −log2 p.
ENTROPY_TABLE = np.rint(2 ** (ENTROPY_FRACTION_BITS - _LOGS / _LOG_ONE) * _LOGS / _LOG_ONE).astype(
    np.int64
)


@dataclass(frozen=True)
class RmsArithmetic:
    """RMS scaling and encoding of one frame, whose masked 8-bit pixels are p:

    gain = the largest integer up to `max_gain` with gain² · Σp² ≤ `energy_limits[frame]`
    code = min((p · gain + `bias`) >> `shift`, `max_code`)
    """

    energy_limits: tuple[int, ...]
    max_gain: int
    bias: int
    shift: int
    max_code: int


def create_rms_arithmetic(
    areas: list[int], target: float, max_gain: float, code_unit: float, max_code: int, rounds: bool
) -> RmsArithmetic:
    """For frames that show `areas` pixels, and codes whose real value is `code_unit` each."""
    gain_bits = _MIN_GAIN_BITS + max(1, math.ceil(math.log2(max_gain / target)))
    max_multiplier = max_gain / (MAX_PIXEL * code_unit)
    shift = max(1, gain_bits - math.frexp(max_multiplier)[1])
    # Above this gain every non-zero pixel saturates.
    max_integer_gain = min(int(math.ldexp(max_multiplier, shift)), max_code << shift)
    numerator = min(
        Fraction(target) * (1 << shift) / Fraction(code_unit),
        Fraction(max_integer_gain * MAX_PIXEL),
    )
    return RmsArithmetic(
        energy_limits=tuple(int(numerator * numerator * area) for area in areas),
        max_gain=max_integer_gain,
        bias=1 << shift - 1 if rounds else 0,
        shift=shift,
        max_code=max_code,
    )


@dataclass(frozen=True)
class LogScale:
    """Converts a difference d ≥ 0 to a logarithm:

    min((min(d, `max_difference`) · `multiplier` + `bias`) >> `shift`, MAX_LOG)
    """

    multiplier: int
    bias: int
    shift: int
    max_difference: int


def create_log_scale(bits_per_unit: float) -> LogScale:
    """The scale at which a difference of 1 multiplies a probability by 2^−`bits_per_unit`."""
    scale = min(bits_per_unit * _LOG_ONE, MAX_LOG)
    shift = min(max(1, _MULTIPLIER_BITS - math.frexp(scale)[1]), 48)
    multiplier = round(math.ldexp(scale, shift))
    max_difference = -(-(MAX_LOG << shift) // multiplier) if multiplier else 0
    return LogScale(multiplier, 1 << shift - 1, shift, max_difference)


@dataclass(frozen=True)
class EntropyArithmetic:
    """Entropy decoding of integer logits x[step, class].

    With power(n) = POWER_TABLE[fraction bits of n] >> (integer bits of n), the surprisal
    −log2 softmax of a vector v is min(z + log2(Σ power(z)), MAX_LOG), where z = scale(max v − v)
    and log2 uses LOG_TABLE. Then:

    entropy[step] = Σ ENTROPY_TABLE[surprisal(x[step]) at `logit_scale`]
    weight[step] = power(surprisal(−entropy) at `entropy_scale`), cut to WEIGHT_FRACTION_BITS
    score[class] = Σ weight[step] · x[step, class]
    """

    logit_scale: LogScale
    entropy_scale: LogScale


def create_entropy_arithmetic(unit: float, temperature: float) -> EntropyArithmetic:
    return EntropyArithmetic(
        create_log_scale(unit / math.log(2)),
        create_log_scale(temperature / (1 << ENTROPY_FRACTION_BITS)),
    )

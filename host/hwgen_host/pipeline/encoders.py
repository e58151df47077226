"""The encoders: real values to the integers that a network takes."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.pipeline.decoder import Arithmetic
from hwgen_host.pipeline.fixed_point import PIXEL_BITS, RmsArithmetic, create_rms_arithmetic
from hwgen_host.pipeline.samples import (
    LEVELS_PER_BYTE,
    check_pixel_range,
    get_value_range,
    quantize_pixels,
)
from hwgen_host.pipeline.stage import Stage, load_kernels, store_as

MAX_BITS = 16
# Where a pipeline stores no `InputLimits`, a value this many ranges away has the wrong scale.
_SATURATION_LIMIT = 16

EncoderKind = Literal["poisson", "threshold", "bits"]


def get_integer_dtype(low: int, high: int) -> np.dtype:
    return np.min_scalar_type(min(low, ~high) if low < 0 else high)


@dataclass(frozen=True, eq=False)
class Encoder(Stage):
    """Encodes a pixel's value x, which is 1 for white, and which RMS scaling may raise above 1.

    `poisson` spikes with probability x / full_scale, and `threshold` where x ≥ threshold.
    `bits` rounds 0 to `full_scale` to an unsigned integer, and saturates above.

    A raw pixel runs from 0 to `white_level`; where that is 1, integer samples run to 255. A pixel
    outside that range is refused, or clipped if `clips` is set. Integer `arithmetic` rounds pixels
    to 8 bits, and computes RMS scaling as `RmsArithmetic` defines it.
    """

    tag = "Encoder"

    kind: EncoderKind = field(metadata=store_as("kind"))
    bits: int = field(default=1, metadata=store_as("bits"))
    threshold: float = field(default=0.5, metadata=store_as("threshold"))
    full_scale: float = field(default=1.0, metadata=store_as("full_scale"))
    white_level: float = field(default=1.0, metadata=store_as("white_level", optional=True))
    clips: bool = field(default=False, metadata=store_as("clips", optional=True))
    arithmetic: Arithmetic = field(default="float", metadata=store_as("arithmetic", optional=True))

    def __post_init__(self) -> None:
        self._check_choice("kind", EncoderKind)
        self._check_choice("arithmetic", Arithmetic)
        self._check_range("bits", 1, MAX_BITS if self.kind == "bits" else 1)
        self._check_range("threshold", 0.0001, 1000)
        self._check_range("full_scale", 0.0001, 1000)
        self._check_range("white_level", 1e-20, 1e20)
        if self.arithmetic == "integer" and not self.supports_integer_arithmetic:
            raise HwgenError(f"integer arithmetic needs threshold, or bits up to {PIXEL_BITS}")

    @staticmethod
    def parse(text: str, *, threshold: float = 0.5, full_scale: float = 1.0) -> "Encoder":
        """`poisson`, `threshold` or `bits:N`."""
        match [part.strip() for part in text.lower().split(":")]:
            case ["poisson"]:
                return Encoder("poisson", full_scale=full_scale)
            case ["threshold"]:
                return Encoder("threshold", threshold=threshold)
            case ["bits", bits] if bits.isdecimal() and len(bits) < 10:
                return Encoder("bits", int(bits), full_scale=full_scale)
        raise HwgenError(f"unknown encoder {text!r}; use poisson, threshold or bits:N")

    @property
    def low(self) -> int:
        return 0

    @property
    def high(self) -> int:
        return (1 << self.bits) - 1

    @property
    def unit(self) -> float:
        """The real value of the integer 1."""
        return self.full_scale / self.high if self.kind == "bits" else 1.0

    @property
    def supports_integer_arithmetic(self) -> bool:
        return self.kind != "poisson" and self.bits <= PIXEL_BITS

    def check_values(self, rows: np.ndarray) -> None:
        if not self.clips:
            check_pixel_range(rows, self.white_level)
        elif rows.dtype.kind not in "iu":
            get_value_range(rows)

    def to_bytes(self, rows: np.ndarray) -> np.ndarray:
        """Raw pixels as uint8."""
        self.check_values(rows)
        return quantize_pixels(rows, self.white_level, np.uint8)

    def to_levels(self, rows: np.ndarray) -> np.ndarray:
        """Raw pixels as uint16 levels."""
        if self.arithmetic == "integer":
            return np.multiply(self.to_bytes(rows), LEVELS_PER_BYTE, dtype=np.uint16)
        self.check_values(rows)
        return quantize_pixels(rows, self.white_level, np.uint16)

    def create_rms_arithmetic(
        self, masks: np.ndarray, target: float, max_gain: float
    ) -> RmsArithmetic:
        rounds = self.kind == "bits"
        code_unit = self.unit if rounds else self.threshold
        areas = np.count_nonzero(masks, axis=1).tolist()
        return create_rms_arithmetic(areas, target, max_gain, code_unit, self.high, rounds)

    def encode(
        self, levels: np.ndarray, masks: np.ndarray, gains: np.ndarray, seed: int
    ) -> np.ndarray:
        """[sample, frame, value] codes for `levels & masks`, times [sample, frame] `gains`."""
        codes = np.empty((len(levels), *masks.shape), get_integer_dtype(0, self.high))
        kernels = load_kernels()
        if self.kind == "poisson":
            kernels.draw_spikes(levels, masks, gains / self.full_scale, seed % 2**32, codes)
        elif self.kind == "threshold":
            # The bias keeps a value that equals the threshold from rounding to just below it.
            kernels.round_fragments(levels, masks, gains / self.threshold, 2.0**-22, 1, codes)
        else:
            kernels.round_fragments(levels, masks, gains / self.unit, 0.5, self.high, codes)
        return codes


@dataclass(frozen=True, eq=False, kw_only=True)
class Normaliser(Stage):
    """A frozen x·gain + offset for each input, then ±`full_scale` as a signed integer.

    x is the real value of the encoder's output. `gain` and `offset` are [value] or [frame, value].
    """

    tag = "Normaliser"

    gain: np.ndarray = field(metadata=store_as("gain"))
    offset: np.ndarray = field(metadata=store_as("offset"))
    bits: int = field(default=8, metadata=store_as("bits"))
    full_scale: float = field(default=4.0, metadata=store_as("full_scale"))

    def __post_init__(self) -> None:
        self._check_range("bits", 2, MAX_BITS)
        self._check_range("full_scale", 0.0001, 1e6)
        self._freeze_array("gain", np.float32)
        self._freeze_array("offset", np.float32)

    @property
    def low(self) -> int:
        return -self.high

    @property
    def high(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def unit(self) -> float:
        return self.full_scale / self.high

    def normalise_codes(self, codes: np.ndarray, code_unit: float) -> np.ndarray:
        values = codes * (self.gain * np.float32(code_unit / self.unit))
        values += self.offset / np.float32(self.unit)
        return _round_and_saturate(values, self.low, self.high)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantiser(Stage):
    """round((x − zero) / unit), saturated, for samples that are the network's own input.

    With `pixels`, an integer sample stands for its value / 255. With `exact`, a sample that would
    be rounded or saturated is refused.
    """

    tag = "Quantiser"

    low: int = field(metadata=store_as("low"))
    high: int = field(metadata=store_as("high"))
    unit: float = field(default=1.0, metadata=store_as("unit"))
    zero: float = field(default=0.0, metadata=store_as("zero"))
    pixels: bool = field(default=False, metadata=store_as("pixels"))
    exact: bool = field(default=False, metadata=store_as("exact"))

    def __post_init__(self) -> None:
        self._check_range("low", -(1 << MAX_BITS - 1), 0)
        self._check_range("high", 1, (1 << MAX_BITS) - 1)
        self._check_range("unit", 1e-20, 1e20)
        self._check_range("zero", -1e20, 1e20)

    @property
    def is_identity(self) -> bool:
        """Whether integer samples in range are their own codes."""
        return (self.unit, self.zero, self.pixels) == (1, 0, False)

    def check_values(self, rows: np.ndarray) -> None:
        if self.pixels and rows.dtype.kind in "iu":
            check_pixel_range(rows, 1)
            if not self.exact:
                return
        rows = self._to_real(rows)
        minimum, maximum = get_value_range(rows)
        low, high = (self.zero + self.unit * code for code in (self.low, self.high))
        margin = 0 if self.exact else (_SATURATION_LIMIT - 1) * (high - low)
        if minimum < min(low - margin, 0) or maximum > max(high + margin, 0):
            raise HwgenError(
                f"the model takes values from {low:g} to {high:g}, and these samples reach "
                f"{maximum if maximum > high + margin else minimum:g}; scale them as its data was"
            )
        may_round = rows.dtype.kind == "f" or not self.is_identity
        if self.exact and may_round and (self._to_code_scale(rows) % 1).any():
            raise HwgenError(
                f"the model takes integer multiples of {self.unit:g} from {low:g} to "
                f"{high:g}, and these samples lie between them"
            )

    def encode(self, rows: np.ndarray) -> np.ndarray:
        self.check_values(rows)
        if rows.dtype.kind != "f" and self.is_identity:
            in_range = self.low <= rows.min(initial=0) and rows.max(initial=0) <= self.high
            codes = rows if in_range else rows.astype(np.int32).clip(self.low, self.high)
            return codes.astype(get_integer_dtype(self.low, self.high))
        return self.quantize(self._to_real(rows))

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """The saturated codes of real `values`, with no range check."""
        return _round_and_saturate(self._to_code_scale(values), self.low, self.high)

    def _to_real(self, rows: np.ndarray) -> np.ndarray:
        if self.pixels and rows.dtype.kind in "iu":
            return np.divide(rows, 255, dtype=np.float32)
        return rows

    def _to_code_scale(self, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float32) - np.float32(self.zero)) / np.float32(self.unit)


def _round_and_saturate(values: np.ndarray, low: int, high: int) -> np.ndarray:
    rounded = np.rint(values, out=values).clip(low, high, out=values)
    return rounded.astype(get_integer_dtype(low, high))

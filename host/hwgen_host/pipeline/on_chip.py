"""A pipeline as the integers that a core implements, and the check that it has such a form."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.pipeline.decoder import DecoderKind
from hwgen_host.pipeline.encoders import Encoder, Quantiser
from hwgen_host.pipeline.fixed_point import MAX_PIXEL, EntropyArithmetic, RmsArithmetic
from hwgen_host.pipeline.samples import LEVELS_PER_BYTE, MAX_LEVEL

if TYPE_CHECKING:
    from hwgen_host.pipeline.pipeline import Pipeline

_PIXEL_VALUES = np.arange(MAX_PIXEL + 1, dtype=np.uint8)


@dataclass(frozen=True, eq=False)
class OnChipPipeline:
    """Each 8-bit pixel is masked, and then encoded by `rms` or by `code_table`.

    `masks` is boolean [frame, value], or None for one unmasked frame. With neither `rms` nor
    `code_table` there is no encoder, and a sample is the network's integer frames.
    """

    masks: np.ndarray | None
    rms: RmsArithmetic | None
    code_table: tuple[int, ...] | None
    reduction: DecoderKind
    entropy: EntropyArithmetic | None
    population: int

    @property
    def has_encoder(self) -> bool:
        return self.rms is not None or self.code_table is not None

    @cached_property
    def hash(self) -> str:
        """Builds store this, so the hashed text is a stored format."""
        constants: list[object] = [self.code_table, self.reduction, self.population]
        if rms := self.rms:
            constants.append([rms.energy_limits, rms.max_gain, rms.bias, rms.shift, rms.max_code])
        if self.entropy:
            for scale in (self.entropy.logit_scale, self.entropy.entropy_scale):
                constants.append([scale.multiplier, scale.bias, scale.shift, scale.max_difference])
        digest = hashlib.sha256(json.dumps(constants).encode())
        if self.masks is not None:
            digest.update(np.packbits(self.masks).tobytes())
        return digest.hexdigest()[:16]


def lower_pipeline(pipeline: "Pipeline") -> OnChipPipeline:
    """The on-chip form of `pipeline`, or a refusal if it would not give the host's results."""
    encoder, decoder, fragmenter = pipeline.encoder, pipeline.decoder, pipeline.fragmenter
    if pipeline.normaliser:
        _refuse("it has a float normaliser", "train with compensate, and without normalise")
    if decoder.codewords is not None:
        _refuse("it decodes float codewords", "train without ecoc")
    if decoder.kind == "softmax":
        _refuse("its decoder averages a float softmax", "import it with the decoder mean or sum")
    rms, code_table = None, None
    if isinstance(encoder, Encoder):
        if encoder.kind == "poisson":
            _refuse("it draws Poisson spikes", "train with the encoder bits:N or threshold")
        scales_rms = fragmenter is not None and fragmenter.rms_target is not None
        if scales_rms and not encoder.supports_integer_arithmetic:
            _refuse("it scales pixels to over 8 bits", "train with the encoder bits:8 or less")
        if scales_rms and (rms := pipeline.rms_arithmetic) is None:
            _refuse_float_arithmetic("RMS scaling")
        code_table = None if scales_rms else _tabulate_encoder(encoder)
    elif encoder.pixels and not pipeline.scaler:
        code_table = _tabulate_quantiser(encoder)
    elif pipeline.scaler or not encoder.is_identity:
        _refuse("it takes real values", "use a model of 8-bit pixels, spikes or event counts")
    if not decoder.has_integer_scores:
        _refuse_float_arithmetic("entropy decoding")
    return OnChipPipeline(
        masks=pipeline.stored_masks != 0 if fragmenter else None,
        rms=rms,
        code_table=code_table,
        reduction="sum" if decoder.kind == "mean" else decoder.kind,
        entropy=decoder.entropy_arithmetic if decoder.kind == "entropy" else None,
        population=decoder.population,
    )


def _tabulate_encoder(encoder: Encoder) -> tuple[int, ...]:
    levels = np.multiply(_PIXEL_VALUES, LEVELS_PER_BYTE, dtype=np.uint16)[None]
    codes = encoder.encode(levels, np.full_like(levels, MAX_LEVEL), np.ones((1, 1)), seed=0)
    return tuple(codes.ravel().tolist())


def _tabulate_quantiser(quantiser: Quantiser) -> tuple[int, ...] | None:
    """The code of each pixel value, or None if each is its own code."""
    codes = tuple(replace(quantiser, exact=False).encode(_PIXEL_VALUES).tolist())
    is_identity = codes == tuple(_PIXEL_VALUES) and (quantiser.low, quantiser.high) == (0, 255)
    return None if is_identity else codes


def _refuse_float_arithmetic(stage: str) -> NoReturn:
    _refuse(
        f"its {stage} is in floating point, as in models of format version 1",
        "convert it with `hwgen repair`, for the faults that it has and 0 epochs",
    )


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise HwgenError(
        f"this model's pipeline cannot run on the chip with the same results: {cause}; "
        f"{remedy}, or keep the pipeline on the host"
    )

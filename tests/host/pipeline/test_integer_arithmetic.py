import hashlib
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from hwgen.data import load_test_split
from hwgen_common.errors import HwgenError
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Normaliser, Pipeline, Quantiser
from support import plain_pipeline as plain

IMAGES = load_test_split("sample")[0][:60] // np.arange(1, 61, dtype=np.uint8)[:, None, None, None]


def create_pipeline(encoder, **options):
    fragmenter, decoder = Fragmenter(**options), Decoder("entropy", 1 / 64)
    pipeline = Pipeline.for_images(
        (1, 28, 28), 3, flat=True, encoder=encoder, decoder=decoder, fragmenter=fragmenter
    )
    return pipeline.with_cut(IMAGES)


@pytest.mark.parametrize(
    ("encoder", "options"),
    [
        (Encoder("bits", 4, full_scale=3), {"overlap": 7}),
        (Encoder("bits", 8), {"max_gain": 1000}),
        (Encoder("bits", 8, full_scale=1000), {"rms_target": 0.001}),
        (Encoder("threshold"), {"rms_target": 2, "max_gain": 1}),
    ],
)
def test_integer_rms_scaling_is_its_definition_and_close_to_the_float_one(encoder, options):
    float_pipeline = create_pipeline(encoder, **options)
    pipeline = float_pipeline.to_integer_arithmetic()
    rms, codes = pipeline.rms_arithmetic, pipeline.encode(IMAGES)
    for image, frames in zip(IMAGES.reshape(60, -1).astype(int), codes, strict=True):
        for mask, limit, frame in zip(
            pipeline.stored_masks, rms.energy_limits, frames, strict=True
        ):
            pixels = image * (mask != 0)
            quotient = Fraction(limit, max(1, int(pixels @ pixels)))
            gain = min(math.isqrt(int(quotient)), rms.max_gain)
            expected = np.minimum((pixels * gain + rms.bias) >> rms.shift, rms.max_code)
            np.testing.assert_array_equal(frame, expected)
    float_codes = float_pipeline.encode(IMAGES).astype(int)
    assert (abs(codes - float_codes) <= 1 + float_codes / 100).all()
    np.testing.assert_array_equal(pipeline.encode(IMAGES / 255), codes)


@pytest.mark.parametrize(("steps", "class_count"), [(1, 3), (2, 10), (8, 2), (4, 300)])
@pytest.mark.parametrize("unit", [1e-6, 1 / 64, 50.0])
def test_integer_entropy_decoding_is_close_to_equation_4(steps, class_count, unit):
    outputs = np.random.default_rng(0).integers(-300, 300, (200, steps, class_count))
    scores = Decoder("entropy", unit, arithmetic="integer").decode(outputs)
    assert abs(scores - plain.decode_by_entropy(outputs * unit)).max() < 0.08 * 300 * unit


def test_integer_results_stay_the_same_between_releases():
    # Stored models and built designs depend on these values, so they are part of the format.
    pipeline = create_pipeline(Encoder("bits", 4, full_scale=3), angle=0).to_integer_arithmetic()
    codes = pipeline.encode(IMAGES)
    scores = pipeline.decoder.reduce_integers(codes[:, :, 400:410].astype(int) * 37 - 99)
    digest = hashlib.sha256(codes.tobytes() + scores.astype("<i8").tobytes()).hexdigest()[:16]
    assert (digest, pipeline.on_chip.hash) == ("547b0f56c29062f0", "c49bb60a580076e3")


def test_scores_that_tie_in_float32_keep_the_integer_argmax():
    outputs = np.array([[[1 << 30, (1 << 30) + 1, 0]], [[-900, -800, 900]]])
    for activation in ("none", "softmax"):
        decoder = Decoder("sum", 1e-12, activation=activation)
        assert decoder.predict(decoder.decode(outputs)).tolist() == [1, 2]


def test_population_softmax_and_regression_readouts():
    outputs = np.random.default_rng(0).integers(-9, 9, (5, 3, 6))
    real = outputs / 4
    softmax = np.exp(real) / np.exp(real).sum(axis=2, keepdims=True)
    regression = {"task": "regression", "target_scale": [2, 3], "target_offset": [10, -10]}
    for decoder, expected in [
        (Decoder("sum", 0.25, population=2), (real[..., ::2] + real[..., 1::2]).sum(axis=1) / 2),
        (Decoder("softmax", 0.25), softmax.mean(axis=1)),
        (Decoder("last", 0.25, activation="softmax"), softmax[:, -1]),
        (Decoder("last", 0.25, activation="log_softmax"), np.log(softmax[:, -1])),
        (
            Decoder("mean", 0.25, population=3, **regression),
            real.reshape(5, 3, 2, 3).mean(axis=(1, 3)) * [2, 3] + [10, -10],
        ),
    ]:
        for values in (outputs, outputs.astype(np.float32)):
            np.testing.assert_allclose(decoder.decode(values), expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(HwgenError, match="population=4 must divide 6"):
        Decoder(population=4).decode(outputs)


def test_a_pipeline_with_no_exact_on_chip_form_is_refused_with_a_remedy():
    float_pipeline = create_pipeline(Encoder("bits", 4))
    pipeline = float_pipeline.to_integer_arithmetic()
    normaliser = Normaliser(gain=np.ones(784), offset=np.zeros(784))
    real_values = Pipeline.for_real_values((3,), 1, Quantiser(low=0, high=9, unit=0.1), Decoder())
    for refused, cause in [
        (float_pipeline, "RMS scaling is in floating point.*hwgen repair"),
        (replace(pipeline, decoder=float_pipeline.decoder), "entropy decoding is in floating"),
        (replace(pipeline, encoder=Encoder("poisson")), "Poisson.*bits:N"),
        (replace(pipeline, encoder=Encoder("bits", 9)), "bits:8"),
        (replace(pipeline, normaliser=normaliser), "normaliser"),
        (replace(pipeline, decoder=Decoder(codewords=np.eye(3))), "ecoc"),
        (replace(pipeline, decoder=Decoder("softmax")), "softmax"),
        (real_values, "real values"),
    ]:
        with pytest.raises(HwgenError, match=cause):
            _ = refused.on_chip

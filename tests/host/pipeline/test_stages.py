import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from hwgen.data import load_test_split
from hwgen_common.errors import HwgenError, wrap_validation_errors
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Normaliser, Pipeline, Quantiser
from hwgen_host.pipeline.stripes import assign_stripes, compute_gini_coefficients
from support import plain_pipeline as plain

IMAGES = load_test_split("sample")[0][:100]
ENCODERS = ["poisson", "threshold", "bits:4", "bits:12"]


def create_uncut_pipeline(images, encoder="poisson", steps=2, flat=True, **fragmenter):
    return Pipeline.for_images(
        images.shape[1:],
        steps,
        flat=flat,
        encoder=Encoder.parse(encoder),
        decoder=Decoder("entropy"),
        fragmenter=Fragmenter(**fragmenter),
    )


def create_pipeline(images, *settings, **options):
    return create_uncut_pipeline(images, *settings, **options).with_cut(images)


def create_unfragmented_pipeline(encoder, shape=(1, 28, 28), steps=2):
    return Pipeline.for_images(shape, steps, flat=True, encoder=encoder, decoder=Decoder())


def create_colour_images():
    noise = np.random.default_rng(0).random((7, 3, 13, 22))
    return (ndimage.gaussian_filter(noise, (0, 0, 1, 2)) ** 3 * 255).astype(np.uint8)


@pytest.mark.parametrize("steps", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "images", [IMAGES, IMAGES[:1], create_colour_images()], ids=["100", "1", "rgb"]
)
def test_fragments_follow_the_equations(images, steps):
    rng = np.random.default_rng(steps)
    raw = rng.normal(size=(2, *images.shape[1:]))
    maps = [plain.normalise_percentiles(np.abs(values).mean(axis=0)) for values in raw]
    pipeline = create_uncut_pipeline(images, steps=steps).with_influence(*raw).with_cut(images)
    cut = pipeline.fragmenter.cut

    sensitivity = plain.compute_sensitivity((images / 255).mean(axis=(0, 1)), *maps)
    np.testing.assert_allclose(cut.sensitivity, sensitivity, atol=1e-6)
    assert cut.angle == plain.find_minimum_gini_angle(sensitivity)
    np.testing.assert_array_equal(cut.stripes, plain.assign_stripes(sensitivity, cut.angle, steps))
    expected = plain.compute_batch_fragments(images / 255, steps, *maps)
    np.testing.assert_allclose(pipeline.fragments(images), expected, atol=1e-9)


@pytest.mark.parametrize("shape", [(28, 28), (5, 17), (1, 9), (9, 1)])
def test_gini_coefficients_are_the_pairwise_sums(shape):
    sensitivity = np.random.default_rng(1).random(shape) ** 4
    expected = [plain.compute_gini_coefficient(sensitivity, degrees) for degrees in range(180)]
    np.testing.assert_allclose(compute_gini_coefficients(sensitivity), expected, atol=1e-12)


@given(
    arrays(np.float64, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 1000)),
    st.integers(0, 179),
    st.integers(1, 9),
)
def test_lemma_3_bounds_each_contiguous_stripe(sensitivity, angle, steps):
    sensitivity[0, 0] += 1
    stripes = assign_stripes(sensitivity, angle, steps)
    loads = np.bincount(stripes.ravel(), sensitivity.ravel(), steps)
    assert len(loads) == steps
    assert loads.max() <= sensitivity.sum() / steps + sensitivity.max() + 1e-9
    scanned_stripes = stripes.ravel()[
        np.argsort(plain.project_positions(sensitivity.shape, angle), kind="stable")
    ]
    assert (np.diff(scanned_stripes) >= 0).all()


@pytest.mark.parametrize("level", [0, 77, 255])
def test_a_featureless_batch_is_cut_into_equal_areas(level):
    cut = create_pipeline(np.full((3, 1, 6, 8), level, np.uint8), steps=4).fragmenter.cut
    assert np.bincount(cut.stripes.ravel()).tolist() == [12] * 4


def test_ablation_options_follow_the_equations():
    horizontal = create_pipeline(IMAGES, angle=0, steps=4).fragmenter.cut
    assert (np.diff(horizontal.stripes.ravel()) >= 0).all()

    raw = np.random.default_rng(0).random((2, 784))
    maps = [plain.normalise_percentiles(values.reshape(28, 28)) for values in raw]
    for weights in ((0, 0), (3, 0), (0, 3)):
        pipeline = create_pipeline(IMAGES, saliency_weight=weights[0], projection_weight=weights[1])
        cut = pipeline.with_influence(*raw).with_cut(IMAGES).fragmenter.cut
        expected = plain.compute_sensitivity((IMAGES / 255).mean(axis=(0, 1)), *maps, *weights)
        np.testing.assert_allclose(cut.sensitivity, expected, atol=1e-6)

    unscaled = create_pipeline(IMAGES, rms_target=None).fragments(IMAGES)
    np.testing.assert_allclose(unscaled.sum(axis=1), IMAGES / 255)

    overlapping = create_pipeline(IMAGES, overlap=2)
    stripes = overlapping.fragmenter.cut.stripes
    masks = np.stack([ndimage.binary_dilation(stripes == s, np.ones((5, 5))) for s in (0, 1)])
    expected = plain.scale_fragments(IMAGES / 255, masks)
    np.testing.assert_allclose(overlapping.fragments(IMAGES), expected, atol=1e-9)


def test_the_deterministic_encoders_round_the_fragments():
    pipeline = create_pipeline(IMAGES, flat=False)
    values = plain.compute_batch_fragments(IMAGES / 255, 2)
    spikes = replace(pipeline, encoder=Encoder("threshold", threshold=0.7)).encode(IMAGES)
    assert ((spikes == (values >= 0.7)) | (abs(values - 0.7) < 1e-6)).all()
    levels = replace(pipeline, encoder=Encoder("bits", 4, full_scale=2)).encode(IMAGES)
    assert levels.shape == (100, 2, 1, 28, 28)
    assert abs(levels - np.minimum(values, 2) * 7.5).max() <= 0.5 + 1e-5


def test_whole_images_make_one_constant_frame_unless_spikes_are_drawn():
    encoded = create_unfragmented_pipeline(Encoder("bits", 8)).encode(IMAGES)
    np.testing.assert_array_equal(encoded, IMAGES.reshape(100, 1, 784))
    assert create_unfragmented_pipeline(Encoder("poisson"), steps=5).encode(IMAGES).shape == (
        100,
        5,
        784,
    )


def test_a_value_that_equals_the_threshold_spikes():
    ramp = np.arange(256, dtype=np.uint8)[None]
    for level in range(1, 256):
        pipeline = create_unfragmented_pipeline(Encoder("threshold", threshold=level / 255), (256,))
        np.testing.assert_array_equal(pipeline.encode(ramp)[:, 0], ramp >= level)


def test_poisson_spikes_have_the_right_rate_and_are_independent():
    steps, ramp = 4000, np.arange(256, dtype=np.uint8)[None]
    pipeline, rate = (
        create_unfragmented_pipeline(Encoder("poisson"), (256,), steps),
        np.arange(256) / 255,
    )
    spikes = pipeline.encode(ramp)[0]
    assert (abs(spikes.mean(axis=0) - rate) <= 4.5 * np.sqrt(rate * (1 - rate) / steps)).all()

    def get_residuals(drawn):
        return (drawn - rate)[:, 64:192]

    perturbed = ramp.copy()
    perturbed[0, 0] = 1
    others = [
        np.roll(get_residuals(spikes), 1, axis=0),
        np.roll(get_residuals(spikes), 1, axis=1),
        get_residuals(pipeline.encode(perturbed)[0]),
        get_residuals(pipeline.encode(ramp, seed=1)[0]),
    ]
    for other in others:
        assert abs(np.corrcoef(get_residuals(spikes).ravel(), other.ravel())[0, 1]) < 0.006


def test_poisson_spikes_stay_the_same_between_releases():
    # A stored model's results depend on these exact draws, so they are part of the file format.
    def mix_bits(word):
        word &= 0xFFFF_FFFF
        word = (word ^ word >> 16) * 0x85EB_CA6B & 0xFFFF_FFFF
        word = (word ^ word >> 13) * 0xC2B2_AE35 & 0xFFFF_FFFF
        return word ^ word >> 16

    pixels, golden = list(range(0, 256, 5)), 0x9E37_79B9
    salts = [mix_bits((index + 1) * golden) | 1 for index in range(len(pixels))]
    digest = mix_bits(sum(257 * pixel * salt for pixel, salt in zip(pixels, salts, strict=True)))
    expected = [
        [
            (mix_bits(mix_bits(digest + step * golden) + salt) >> 8) / 2**24 < pixel / 255
            for pixel, salt in zip(pixels, salts, strict=True)
        ]
        for step in range(3)
    ]
    pipeline = create_unfragmented_pipeline(Encoder("poisson"), (len(pixels),), 3)
    np.testing.assert_array_equal(pipeline.encode(np.array([pixels], np.uint8))[0], expected)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_result_depends_only_on_its_sample(encoder):
    pipeline = create_pipeline(IMAGES, encoder)
    batch_codes = pipeline.encode(IMAGES)
    for size in (1, 7):
        parts = [pipeline.encode(IMAGES[start : start + size]) for start in range(0, 100, size)]
        np.testing.assert_array_equal(np.concatenate(parts), batch_codes)
    np.testing.assert_array_equal(pipeline.encode(IMAGES[::-1]), batch_codes[::-1])
    assert pipeline.encode(IMAGES[:0], "batch").shape == (0, 2, 784)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_form_of_a_sample_gives_the_same_result(encoder):
    pipeline = create_pipeline(IMAGES, encoder)
    forms = [
        IMAGES[:, 0],
        IMAGES.reshape(100, 784),
        np.asfortranarray(IMAGES),
        IMAGES / 255,
        IMAGES.astype(np.int64),
        IMAGES.transpose(0, 2, 3, 1),
        IMAGES * np.float32(1 / 255),
        (IMAGES / 255).astype(">f4"),
    ]
    for form in forms:
        np.testing.assert_array_equal(pipeline.encode(form, "batch"), pipeline.encode(IMAGES))


def test_every_batch_shows_its_stripes_in_the_stored_order():
    for images in (IMAGES, IMAGES.swapaxes(2, 3), IMAGES[..., ::-1, :]):
        pipeline = create_pipeline(images)
        stored = pipeline.fragmenter.cut.angle
        angles = [pipeline.with_cut(image[None]).fragmenter.cut.angle for image in images]
        assert len(set(angles)) > 5
        assert np.cos(np.radians(np.array(angles) - stored)).min() > -1e-9


def test_the_batch_cut_follows_the_batch():
    pipeline, transposed = create_pipeline(IMAGES), IMAGES.swapaxes(2, 3)[:9]
    searched = pipeline.encode(transposed, "batch")
    np.testing.assert_array_equal(searched, pipeline.with_cut(transposed).encode(transposed))
    assert not np.array_equal(searched, pipeline.encode(transposed))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (IMAGES.astype(np.int64) * 2, "reach 510"),
        (IMAGES.astype(np.float32), "reach 255"),
        (IMAGES / 255 - 0.5, "reach -0.5"),
        (np.full((1, 784), np.nan), "NaN"),
        (np.full((1, 784), "1"), "real numbers"),
        (IMAGES[0, 0], r"\[N, 1, 28, 28\], not \[28, 28\]"),
        (IMAGES.reshape(100, 14, 56), "shape"),
        (np.uint8(3), "shape"),
    ],
)
def test_other_samples_are_refused(samples, cause):
    pipeline = create_pipeline(IMAGES)
    for call in (pipeline.encode, pipeline.prepare_samples):
        with pytest.raises(HwgenError, match=cause):
            call(samples)


def create_full_pipeline():
    rng = np.random.default_rng(0)
    normaliser = Normaliser(
        gain=rng.uniform(1, 3, 784), offset=rng.normal(size=(2, 784)), bits=6, full_scale=3
    )
    return replace(
        create_pipeline(IMAGES, overlap=1).with_influence(*rng.random((2, 784))),
        normaliser=normaliser,
        decoder=Decoder("mean", codewords=rng.integers(2, size=(10, 7))),
    )


def test_spikes_are_normalised():
    pipeline = create_full_pipeline()
    spikes = replace(pipeline, normaliser=None).encode(IMAGES)
    real = np.clip(spikes * pipeline.normaliser.gain + pipeline.normaliser.offset, -3, 3)
    encoded = pipeline.encode(IMAGES)
    assert (encoded.min(), encoded.max()) == pipeline.input_range == (-31, 31)
    error = encoded - real / pipeline.input_unit
    assert abs(error).max() <= 0.5 + 1e-4


def test_decoders_follow_the_equations():
    outputs = np.random.default_rng(0).integers(-300, 300, (50, 4, 7))
    real, codewords = outputs / 64, np.random.default_rng(1).integers(2, size=(10, 7))
    cases = [
        (Decoder("entropy", 1 / 64), plain.decode_by_entropy(real)),
        (Decoder("entropy", 1000.0, 5), plain.decode_by_entropy(outputs * 1000.0, 5)),
        (Decoder("sum", 1 / 64), real.sum(axis=1)),
        (Decoder("max", 1 / 64), real.max(axis=1)),
        (Decoder("last", 1 / 64), real[:, -1]),
        (
            Decoder("mean", 1 / 64, codewords=codewords),
            -((real.mean(axis=1)[:, None] - codewords) ** 2).sum(axis=2),
        ),
    ]
    for decoder, expected in cases:
        scores = decoder.decode(outputs)
        assert scores.dtype == np.float32
        np.testing.assert_allclose(scores, expected, rtol=1e-6, atol=1e-6)
        single_scores = [decoder.decode(sample[None].astype(np.int16))[0] for sample in outputs]
        np.testing.assert_array_equal(single_scores, scores)


def test_the_quantiser_rounds_and_saturates():
    quantiser = Quantiser(low=-8, high=7, unit=0.25, zero=1)
    pipeline = Pipeline.for_real_values((2,), 3, quantiser, Decoder())
    samples = np.array([[[1, 1.3], [0.1, 2.7], [-5, 9]]])
    for form in (samples, samples[:, None]):
        assert pipeline.encode(form).tolist() == [[[0, 1], [-4, 7], [-8, 7]]]
    with pytest.raises(HwgenError, match="reach 900"):
        pipeline.encode(samples * 100)
    with pytest.raises(HwgenError, match="3 steps"):
        pipeline.encode(samples.swapaxes(1, 2))


def test_bytes_are_pixels_or_counts_by_the_pixels_flag():
    samples = np.array([[0, 17, 200]], np.uint8)
    pixels = Pipeline.for_real_values(
        (3,), 1, Quantiser(low=0, high=15, unit=1 / 15, pixels=True), Decoder()
    )
    assert (
        pixels.encode(samples).tolist() == pixels.encode(samples / 255).tolist() == [[[0, 1, 12]]]
    )
    counts = Pipeline.for_real_values((3,), 1, Quantiser(low=0, high=31), Decoder())
    assert counts.encode(samples).tolist() == [[[0, 17, 31]]]


@pytest.mark.parametrize("value", [0.5, 2, -1, np.inf])
def test_an_integer_frame_pipeline_never_rounds(value):
    with pytest.raises(HwgenError):
        Pipeline.for_integer_frames((1,), 1, 0, 1).encode(np.array([[value]]))


@pytest.mark.parametrize(
    "create",
    [
        lambda: Encoder.parse("bits:17"),
        lambda: Encoder.parse("bits:x"),
        lambda: Fragmenter(overlap=-1),
        lambda: Fragmenter(saliency_weight=float("nan")),
        lambda: Decoder("vote"),
        lambda: create_pipeline(IMAGES, steps=785),
        lambda: create_pipeline(IMAGES).encode(IMAGES, "each"),
        lambda: replace(create_full_pipeline(), frames=1),
    ],
)
def test_invalid_settings_are_refused(create):
    with pytest.raises(HwgenError):
        create()


def test_a_stored_pipeline_round_trips():
    pipeline, outputs = create_full_pipeline(), np.arange(28).reshape(2, 2, 7)
    stored, tensors = pipeline.to_stored()
    assert all(name.startswith("pipeline/") for name in tensors)
    restored = Pipeline.from_stored(json.loads(json.dumps(stored)), tensors)
    for cut in ("stored", "batch"):
        np.testing.assert_array_equal(restored.encode(IMAGES, cut), pipeline.encode(IMAGES, cut))
    np.testing.assert_array_equal(restored.decode(outputs), pipeline.decode(outputs))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_stored_pipeline_works_or_is_refused(data):
    stored, tensors = create_full_pipeline().to_stored()
    if data.draw(st.booleans()):
        stages = [stored, *(value for value in stored.values() if isinstance(value, dict))]
        stage = data.draw(st.sampled_from(stages))
        stage[data.draw(st.sampled_from(sorted(stage)))] = data.draw(JSON)
    else:
        shapes = array_shapes(min_dims=0, min_side=0, max_side=3)
        tensors[data.draw(st.sampled_from(sorted(tensors)))] = data.draw(arrays(np.int8, shapes))
    try:
        with wrap_validation_errors("the file"):
            pipeline = Pipeline.from_stored(stored, tensors)
        encoded = pipeline.encode(IMAGES[:2])
    except HwgenError as error:
        assert "\n" not in str(error)
    else:
        assert pipeline.input_range[0] <= encoded.min() <= encoded.max() <= pipeline.input_range[1]

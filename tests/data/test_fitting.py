from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwgen import HwgenError
from hwgen.data import load_dataset
from hwgen.data.fitting import (
    attach_data,
    fit_feature_scaler,
    fit_pipeline,
    holds_images,
    suits_rms_scaling,
)
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Pipeline, Quantiser

SAMPLE = load_dataset("sample:samples=300")


def create_table(count=600, seed=0):
    """Normal, log-normal, rare binary and constant features, and one with missing-value markers."""
    random = np.random.default_rng(seed)
    y = random.integers(0, 2, count)
    marked = np.where(random.random(count) < 0.05, -9999, y + random.normal(0, 0.2, count))
    columns = [random.normal(50, 5, count), random.lognormal(0, 2, count), marked]
    return np.stack([*columns, random.random(count) < 0.03, np.full(count, 7)], axis=1), y


def fit_default_pipeline(train, test=None):
    test = train if test is None else test
    dataset = load_dataset(((train, np.arange(len(train)) % 2), (test, np.arange(len(test)) % 2)))
    encoder = Encoder("bits", 4) if holds_images(dataset) else None
    return fit_pipeline(dataset, steps=2, flat=True, encoder=encoder)


@settings(max_examples=30)
@given(st.integers(0, 4), st.integers(-12, 12), st.floats(-1e6, 1e6), st.integers(0, 9))
def test_codes_depend_on_neither_a_columns_scale_nor_its_offset_nor_the_order(
    column, exponent, offset, seed
):
    x, _ = create_table()
    changed = x.copy()
    changed[:, column] = (x[:, column] + offset) * 10.0**exponent
    pipeline = fit_default_pipeline(np.random.default_rng(seed).permutation(changed))
    difference = pipeline.encode(changed).astype(int) - fit_default_pipeline(x).encode(x)
    assert abs(difference).max() <= 1 and np.mean(difference != 0) < 0.01


def test_outliers_and_heavy_tails_neither_erase_a_feature_nor_saturate():
    x, _ = create_table()
    pipeline = fit_default_pipeline(x)
    restored = Pipeline.from_stored(*pipeline.to_stored())
    new_x, new_y = create_table(seed=1)
    codes = restored.encode(restored.prepare_samples(new_x))[:, 0].astype(int)
    is_marked = new_x[:, 2] == -9999
    means = [codes[~is_marked & (new_y == label), 2].mean() for label in (0, 1)]
    assert means[1] - means[0] > 15 and abs(codes).max() < 127
    assert (np.diff(codes[np.argsort(new_x[:, 1]), 1]) >= 0).all()
    assert len(set(codes[:, 1])) > 60 and len(set(codes[:, 3])) == 2


def test_a_linear_scaler_can_be_inverted():
    x = create_table()[0][:, :1]
    scaler = fit_feature_scaler(x, linear=True)
    scaled = scaler.scale_features(x)
    assert abs(scaled).max() < 1
    np.testing.assert_allclose(scaled / scaler.gain + scaler.center, x)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int64),
        lambda x: x / 255,
        lambda x: x * 1.0,
        lambda x: x.astype(np.uint16) * 257,
    ],
)
@pytest.mark.parametrize("marker", [None, 9999, -9999])
def test_images_on_any_usual_scale_give_the_same_codes_despite_outliers(convert, marker):
    x = convert(SAMPLE.x_train)
    train = x.astype(np.result_type(x, np.int32) if marker else x.dtype)
    if marker:
        train[::3, 0, 0, 0] = marker * 100
    pipeline = fit_default_pipeline(train, x)
    expected = fit_default_pipeline(SAMPLE.x_train).encode(SAMPLE.x_train)
    np.testing.assert_array_equal(pipeline.encode(pipeline.prepare_samples(x)), expected)
    for wrong_scale in (
        x / 255 / pipeline.get_raw_unit(x.dtype) * pipeline.encoder.white_level,
        x * 255.0,
    ):
        with pytest.raises(HwgenError, match="as the training data was"):
            pipeline.prepare_samples(wrong_scale[:1])
    assert len(pipeline.prepare_samples(x[:1] * 0)) == 1


def test_features_on_another_scale_are_refused_by_sample_and_name():
    x, _ = create_table()
    pipeline = replace(fit_default_pipeline(x), feature_names=tuple("abcde"))
    changed = x[:9].copy()
    changed[7, 0] /= 10
    with pytest.raises(HwgenError, match=r"sample 7 has [\d.]+ at 'a', far outside"):
        pipeline.prepare_samples(changed)
    assert len(fit_default_pipeline(x, changed).prepare_samples(changed)) == 9
    with pytest.raises(HwgenError, match="arrays: test sample 0"):
        fit_default_pipeline(x, (x - x.mean(axis=0)) / 1000)


def test_only_pixels_with_a_common_scale_are_images():
    random = np.random.default_rng(0)
    sensors = random.random((99, 20, 8)) * np.array([1] * 7 + [0.001])
    cases = [(SAMPLE.x_train, True), (SAMPLE.x_train > 99, False), (sensors, False)]
    cases += [(random.random((99, 64)), False), (SAMPLE.x_train / 99 - 1, False)]
    for x, is_image in cases:
        assert holds_images(load_dataset((x, np.arange(len(x)) % 2))) == is_image
    assert fit_default_pipeline(sensors).encode(sensors).std(axis=0).min() > 20
    assert len(set(fit_default_pipeline(SAMPLE.x_train / 99 - 1).scaler.gain)) == 1


@pytest.mark.parametrize("shape", [(4,), (8, 8)])
def test_fragments_keep_a_level_that_tells_the_class(shape):
    assert suits_rms_scaling(SAMPLE)
    x = np.stack([np.full(shape, 0.3), np.full(shape, 0.7)] * 9)
    dataset = load_dataset((x, np.arange(18) % 2))
    encoder = Encoder("bits", 4, full_scale=3)
    pipeline = fit_pipeline(dataset, steps=2, flat=True, encoder=encoder, fragmenter=Fragmenter())
    assert pipeline.with_cut(x).encode(x[:2]).max(axis=(1, 2)).tolist() == [4, 10]


def test_event_counts_stay_exact_and_channels_may_come_last():
    counts = np.random.default_rng(0).poisson(0.3, (20, 3, 2, 4, 5))
    pipeline = fit_default_pipeline(counts)
    for x in (counts, np.moveaxis(counts, 2, 4)):
        np.testing.assert_array_equal(pipeline.encode(x), counts.reshape(20, 3, -1))
    with pytest.raises(HwgenError, match="far outside"):
        pipeline.prepare_samples(counts * 8)


def test_an_imported_pipeline_gets_labels_and_limits():
    quantiser = Quantiser(low=0, high=255, unit=1 / 255, pixels=True)
    pipeline = Pipeline.for_real_values((784,), 1, quantiser, Decoder())
    pipeline = attach_data(pipeline, SAMPLE.x_train, SAMPLE.y_train + 1, class_count=10)
    assert pipeline.decoder.labels == tuple(range(1, 11))
    assert len(pipeline.prepare_samples(SAMPLE.x_test / 255)) == 300
    for x in (SAMPLE.x_test > 0, SAMPLE.x_test.astype(int)):
        pipeline.prepare_samples(x)
    for x in (SAMPLE.x_test // 200, SAMPLE.x_test / 30):
        with pytest.raises(HwgenError, match="as the training data was"):
            pipeline.prepare_samples(x)

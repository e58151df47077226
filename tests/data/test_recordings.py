import contextlib
import io

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

from hwgen import HwgenError
from hwgen.data import load_dataset, load_test_split, motion_features, speech_features

SIGNALS = np.random.default_rng(0).normal(0, 0.3, (400, 6)).round(6)


def test_hapt_and_har_give_the_features_of_the_same_window(tmp_path):
    hapt, har = tmp_path / "hapt", tmp_path / "har"
    hapt.mkdir(), har.mkdir()
    for suffix in ("exp01_user01", "exp03_user02"):
        np.savetxt(hapt / f"acc_{suffix}.txt", SIGNALS[:, :3])
        np.savetxt(hapt / f"gyro_{suffix}.txt", SIGNALS[:, 3:])
    (hapt / "labels.txt").write_text("1 1 5 11 202\n1 1 7 203 400\n3 2 1 11 201\n")
    for split in ("train", "test"):
        (har / f"y_{split}.txt").write_text("1\n")
        names = [f"{sensor}_{axis}" for sensor in ("total_acc", "body_gyro") for axis in "xyz"]
        for name, signal in zip(names, SIGNALS[10:138].T, strict=True):
            np.savetxt(har / f"{name}_{split}.txt", signal[None])
    data = load_dataset(hapt)
    assert data.y_train.tolist() == [4, 4] and data.y_test.tolist() == [0]
    for x in (data.x_test, load_dataset(har).x_test):
        np.testing.assert_array_equal(x, motion_features(SIGNALS[None, 10:138]))


def test_motion_features_show_posture_and_rhythm():
    window = np.zeros((1, 128, 6))
    window[..., 0] = 0.75
    window[..., 4] = 0.1 * np.sin(2 * np.pi * 5 * np.arange(128) / 128)
    rows = motion_features(window)[0, 0]
    np.testing.assert_allclose(rows[0, :8], [1, 1, 1, 1, 1, 1, 0.5, 0], atol=1e-6)
    assert rows[4, 12:].argmax() == 4 and rows[4, 16] == pytest.approx(2 / 3, abs=0.01)


def create_chirp(rate):
    time = np.arange(rate // 2) / rate
    return np.sin(2 * np.pi * (300 + 2500 * time) * time)


def test_speech_features_depend_on_neither_rate_nor_volume_nor_silence():
    baseline = speech_features(create_chirp(8000), 8000)
    other = speech_features(np.pad(create_chirp(48_000) / 50, 9984), 48_000)
    assert np.abs(baseline - other).mean() < 0.03
    assert (np.diff(baseline[0, 0].argmax(axis=0)) >= 0).all()


def encode_wav():
    wavfile.write(content := io.BytesIO(), 8000, (create_chirp(8000) * 9000).astype(np.int16))
    return content.getvalue()


@pytest.mark.parametrize(
    "names", [["3_theo_5.wav", "7_theo_4.wav"], ["01/3_01_0.wav", "05/7_05_49.wav"]]
)
def test_spoken_digits_split_by_take_or_by_speaker(names, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encode_wav())
    data = load_dataset(tmp_path)
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([3], [7])
    (tmp_path / names[0]).write_bytes(encode_wav()[:3000])
    with pytest.raises(HwgenError, match="shorter than its header"):
        load_dataset(tmp_path)


@given(st.integers(0, 44), st.binary(min_size=1, max_size=4))
def test_a_damaged_recording_is_read_or_refused(tmp_path_factory, offset, noise):
    directory, original = tmp_path_factory.mktemp("speech"), encode_wav()
    (directory / "1_a_0.wav").write_bytes(
        original[:offset] + noise + original[offset + len(noise) :]
    )
    with contextlib.suppress(HwgenError):
        assert np.isfinite(load_test_split(directory)[0]).all()


def encode_event(x, y, polarity, microseconds):
    return bytes([x, y]) + (polarity << 23 | microseconds).to_bytes(3, "big")


def test_nmnist_events_are_counted_by_frame_polarity_row_and_column(tmp_path):
    file = tmp_path / "Test" / "7" / "00001.bin"
    file.parent.mkdir(parents=True)
    times = (100_000, 199_999, 200_000, 300_000)
    file.write_bytes(
        encode_event(0, 33, 0, 0) + b"".join(encode_event(5, 9, 1, time) for time in times)
    )
    x, y = load_test_split(tmp_path, frames=3)
    assert np.argwhere(x[0]).tolist() == [[0, 0, 33, 0], [1, 1, 9, 5], [2, 1, 9, 5]]
    assert x[0, 1, 1, 9, 5] == 2 and y.tolist() == [7]
    x = load_test_split(f"{tmp_path}:frames=2,ms=400,clip=1", frames=3)[0]
    assert x.shape == (1, 2, 2, 34, 34) and x[0, :, 1, 9, 5].tolist() == [1, 1]
    for content, cause in (
        (encode_event(34, 0, 0, 0), "damaged"),
        (b"123", "5-byte events"),
        (encode_event(0, 0, 0, 0) * 256, "over 255 events"),
    ):
        file.write_bytes(content)
        with pytest.raises(HwgenError, match=cause):
            load_test_split(tmp_path)


def test_shd_spikes_are_counted_by_frame_and_channel(tmp_path):
    for split in ("train", "test"):
        with h5py.File(tmp_path / f"shd_{split}.h5", "w") as file:
            file["labels"] = np.array([19, 2], np.uint16)
            times = file.create_dataset("spikes/times", (2,), h5py.vlen_dtype(np.float16))
            units = file.create_dataset("spikes/units", (2,), h5py.vlen_dtype(np.uint16))
            times[0], units[0] = [0.0, 0.75, 0.76], [699, 4, 4]
    data = load_dataset(tmp_path, frames=14)
    assert data.temporal and data.classes == 20 and data.x_test.shape == (2, 14, 700)
    assert data.x_test[0, 0, 699] == 1 and data.x_test[0, 7, 4] == 2 and data.x_test.sum() == 3


@pytest.mark.parametrize(
    ("directory", "sizes", "min_accuracy"),
    [("uci-hapt", (7415, 2996), 0.88), ("fsdd", (2700, 300), 0.85)],
)
def test_four_bit_features_of_real_recordings_separate_the_classes(
    directory, sizes, min_accuracy, shared_data
):
    data = load_dataset(shared_data / directory)
    assert (len(data.x_train), len(data.x_test)) == sizes
    train, test = (np.rint(x.reshape(len(x), -1) * 15.0) for x in (data.x_train, data.x_test))
    gram = train.T @ train + 100 * np.eye(train.shape[1])
    weights = np.linalg.solve(gram, train.T @ np.eye(data.classes)[data.y_train])
    assert np.mean((test @ weights).argmax(axis=1) == data.y_test) > min_accuracy

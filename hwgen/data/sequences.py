"""Readers for activity recordings and spoken digits."""

import io
import re
import struct
import warnings

import numpy as np

from hwgen.data.dataset import LabelledSamples
from hwgen.data.features import MOTION_WINDOW, motion_features, speech_features
from hwgen.data.files import FileIndex
from hwgen.data.request import SplitRequest
from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_host.inputs.checks import wrap_read_errors

HAPT_FILE = r"acc_exp\d+_user\d+\.txt"
HAR_FILE = r"total_acc_x_(?:train|test)\.txt"
FSDD_FILE = r"(\d)_([a-z][^/_]*)_(\d+)\.wav"
AUDIO_MNIST_FILE = r"(\d)_(\d+)_(\d+)\.wav"

_ACTIVITY_COUNT = 6  # HAPT's higher labels are transitions between postures
_HAPT_TEST_SUBJECTS = {2, 4, 9, 10, 12, 13, 18, 20, 24}
_FSDD_TEST_TAKES = 5


def read_hapt(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """Half-overlapping windows that lie entirely inside one of the six activities."""
    segments = _read_numbers(files, "labels.txt", 5).astype(int).tolist()
    recordings: dict[str, np.ndarray] = {}
    windows, labels = [], []
    for experiment, subject, activity, first, last in progress(segments, "Reading recordings"):
        if activity > _ACTIVITY_COUNT or (subject in _HAPT_TEST_SUBJECTS) != (
            request.split == "test"
        ):
            continue
        suffix = f"exp{experiment:02}_user{subject:02}.txt"
        names = [f"{sensor}_{suffix}" for sensor in ("acc", "gyro")]
        if names[0] not in recordings:
            recordings = {name: _read_numbers(files, name, 3) for name in names}
        if not 1 <= first <= last <= min(map(len, recordings.values())):
            raise HwgenError(f"{files.root}: {suffix} lacks the samples {first} to {last}")
        segment = np.hstack([recordings[name][first - 1 : last] for name in names])
        for start in range(0, len(segment) - MOTION_WINDOW + 1, MOTION_WINDOW // 2):
            windows.append(segment[start : start + MOTION_WINDOW])
            labels.append(activity - 1)
    x, y = request.select_samples(np.reshape(windows, (-1, MOTION_WINDOW, 6)), np.array(labels))
    return motion_features(x), y


def read_har(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """UCI-HAR's own windows, from its `Inertial Signals`."""
    names = [f"{sensor}_{axis}" for sensor in ("total_acc", "body_gyro") for axis in "xyz"]
    signals = [_read_numbers(files, f"{name}_{request.split}.txt", MOTION_WINDOW) for name in names]
    labels = _read_numbers(files, f"y_{request.split}.txt", 1)[:, 0].astype(int) - 1
    if {len(signal) for signal in signals} != {len(labels)}:
        raise HwgenError(f"{files.root}: the {request.split} signals and labels differ in length")
    x, y = request.select_samples(np.stack(signals, axis=2), labels)
    return motion_features(x), y


def read_fsdd(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    is_test = request.split == "test"
    matches = [
        m for m in files.find_matches(FSDD_FILE) if (int(m[3]) < _FSDD_TEST_TAKES) == is_test
    ]
    return _read_spoken_digits(
        files, request.select_items(matches, [match[1] for match in matches])
    )


def read_audio_mnist(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """Every fifth speaker is held out for testing."""
    is_test = request.split == "test"
    matches = [m for m in files.find_matches(AUDIO_MNIST_FILE) if (int(m[2]) % 5 == 0) == is_test]
    return _read_spoken_digits(
        files, request.select_items(matches, [match[1] for match in matches])
    )


def _read_spoken_digits(files: FileIndex, recordings: list[re.Match[str]]) -> LabelledSamples:
    x = [
        _read_speech_features(files, match.string)
        for match in progress(recordings, "Reading recordings")
    ]
    return np.array(x), np.array([int(match[1]) for match in recordings])


def _read_speech_features(files: FileIndex, path: str) -> np.ndarray:
    from scipy.io import wavfile

    content = files.read_bytes(path)
    with wrap_read_errors(path), warnings.catch_warnings(action="ignore"):
        # SciPy only warns of a truncated file.
        if len(content) < int.from_bytes(content[4:8], "little"):
            raise EOFError("it is shorter than its header says")
        try:
            rate, wave = wavfile.read(io.BytesIO(content))
            return speech_features(wave, rate)[0]
        except (HwgenError, struct.error, ArithmeticError, NameError, TypeError) as error:
            raise ValueError(error) from error


def _read_numbers(files: FileIndex, name: str, column_count: int) -> np.ndarray:
    path = files.find_file(name)
    with wrap_read_errors(path), warnings.catch_warnings(action="ignore"):
        values = np.loadtxt(io.BytesIO(files.read_bytes(path)), ndmin=2)
    if values.shape[1] != column_count or not np.isfinite(values).all():
        raise HwgenError(f"{path} must hold rows of {column_count} finite numbers")
    return values

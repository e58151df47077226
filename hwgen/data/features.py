"""Features of recorded signals, as float32 [sample, 1, row, column] in [0, 1].

Every scale is fixed in physical units or by the recording itself. Nothing is fitted to a data set,
so these functions give a deployed model the features that it was trained on.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hwgen.errors import HwgenError

MOTION_WINDOW = 128

_MOTION_BANDS = np.array([*range(1, 13), 14, 16, 19, 22, 26, 32, 40, 50])  # first FFT bin of each
_LEVEL_STEPS = np.linspace(-1.2, 1.2, 9)
_NEXT_AXIS = [1, 2, 0, 4, 5, 3, 7, 6]
_OTHER_SENSOR = [4, 5, 3, 0, 1, 2, 0, 3]

_SPEECH_SIDE = 24
_SPEECH_HZ = (100, 4000)
_SPEECH_RANGE_DB = 60
_SILENCE_DB = 30
_MAX_SPEECH_SECONDS = 60


def motion_features(windows: np.ndarray) -> np.ndarray:
    """8 × 32 features of [sample, 128, 6] windows at 50 Hz: x, y, z in g, then in rad/s.

    The rows are the six axes and the two magnitudes. A row holds the mean as eight ramps, which
    few bits still resolve; the deviation, skew and two correlations; and 20 bands of the spectrum.
    """
    windows = np.asarray(windows, np.float64)
    if windows.shape[1:] != (MOTION_WINDOW, 6) or not np.isfinite(windows).all():
        raise HwgenError(
            f"windows must be finite and [sample, {MOTION_WINDOW}, 6], not {windows.shape}"
        )
    axes = windows.transpose(0, 2, 1)
    magnitudes = np.linalg.norm(axes.reshape(-1, 2, 3, MOTION_WINDOW), axis=2)
    signals = np.concatenate([axes, magnitudes], axis=1)
    mean, deviation = signals.mean(axis=2, keepdims=True), signals.std(axis=2, keepdims=True)
    standardised = (signals - mean) / (deviation + 1e-6)
    factors = (
        standardised * standardised / 2,
        standardised[:, _NEXT_AXIS],
        standardised[:, _OTHER_SENSOR],
    )
    moments = [(standardised * factor).mean(axis=2, keepdims=True) for factor in factors]
    power = np.abs(np.fft.rfft((signals - mean) * np.hanning(MOTION_WINDOW))) ** 2
    bands = np.sqrt(np.add.reduceat(power, _MOTION_BANDS, axis=2)) * 4 / MOTION_WINDOW
    columns = [
        _scale_to_unit_range(mean, _LEVEL_STEPS[:-1], _LEVEL_STEPS[1:]),
        _scale_to_unit_range(np.log10(deviation + 1e-9), -3, 0),
        *(_scale_to_unit_range(moment, -1, 1) for moment in moments),
        _scale_to_unit_range(np.log10(bands + 1e-9), -3, 0),
    ]
    return np.concatenate(columns, axis=2)[:, None].astype(np.float32)


def speech_features(wave: np.ndarray, rate: int) -> np.ndarray:
    """One word as a [1, 1, 24, 24] mel spectrogram, [band, time], of the 60 dB below its peak.

    Leading and trailing silence is trimmed, and the rest is resampled to 24 columns.
    """
    wave = np.asarray(wave, np.float64)
    if not 2 * _SPEECH_HZ[1] <= rate <= 192_000:
        raise HwgenError(f"speech needs a sample rate of 8 to 192 kHz, not {rate} Hz")
    if not np.isfinite(wave).all() or not 0 < len(wave) <= _MAX_SPEECH_SECONDS * rate:
        raise HwgenError(f"a recording must be finite, and last up to {_MAX_SPEECH_SECONDS} s")
    wave = wave.reshape(len(wave), -1).mean(axis=1)
    window_size = round(0.032 * rate)
    frames = sliding_window_view(np.pad(wave - wave.mean(), window_size // 2 + 1), window_size)[
        :: window_size // 4
    ]
    power = np.abs(np.fft.rfft(frames * np.hanning(window_size))) ** 2 @ _create_mel_filters(
        window_size, rate
    )
    frame_power = power.sum(axis=1)
    voiced = np.flatnonzero(frame_power >= frame_power.max() * 10 ** (-_SILENCE_DB / 10))
    word = power[voiced[0] : voiced[-1] + 1].repeat(_SPEECH_SIDE, axis=0)
    stretched = word.reshape(_SPEECH_SIDE, -1, _SPEECH_SIDE).mean(axis=1).T
    decibels = 10 * np.log10(stretched / (stretched.max() or 1) + 1e-12)
    return _scale_to_unit_range(decibels, -_SPEECH_RANGE_DB, 0)[None, None].astype(np.float32)


def _scale_to_unit_range(
    values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float
) -> np.ndarray:
    return ((values - low) / (high - low)).clip(0, 1)


@cache
def _create_mel_filters(window_size: int, rate: int) -> np.ndarray:
    """[FFT bin, band] triangles, evenly spaced in mel."""
    low, high = np.log1p(np.array(_SPEECH_HZ) / 700)
    centres, spacing = np.linspace(low, high, _SPEECH_SIDE + 2, retstep=True)
    mels = np.log1p(np.fft.rfftfreq(window_size, 1 / rate) / 700)
    return (1 - np.abs(mels[:, None] - centres[1:-1]) / spacing).clip(min=0)

"""Readers for event recordings. Each returns uint8 counts as [sample, frame, ...]."""

import io
import math

import numpy as np

from hwgen.data.dataset import LabelledSamples
from hwgen.data.files import FileIndex
from hwgen.data.request import SplitRequest
from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_host.inputs.checks import check_size, wrap_read_errors

NMNIST_FILE = r"(train|test)/(\d)/\d+\.bin"
SHD_FILE = r"shd_(?:train|test)\.h5"

_NMNIST_SHAPE = (2, 34, 34)
_SHD_SHAPE = (700,)
_MAX_COUNT = 255


class _EventBinner:
    """Equal bins over the first `ms` of each recording; later events are dropped."""

    def __init__(
        self,
        request: SplitRequest,
        sample_count: int,
        shape: tuple[int, ...],
        frames: int,
        ms: float,
    ) -> None:
        self._frames = request.frames or frames
        self._microseconds = (request.ms or ms) * 1000
        self._clip = request.clip
        shape = (sample_count, self._frames, *shape)
        check_size(f"the {request.split} split", math.prod(shape), "add :frames=N or :samples=N")
        self.counts = np.zeros(shape, np.uint8)

    def add_events(self, sample: int, microseconds: np.ndarray, *coordinates: np.ndarray) -> None:
        counts = self.counts[sample]
        frames = np.floor(microseconds * self._frames / self._microseconds)
        in_window = frames < self._frames
        index = [axis[in_window].astype(np.int64) for axis in (frames, *coordinates)]
        bins, event_counts = np.unique(
            np.ravel_multi_index(index, counts.shape), return_counts=True
        )
        event_counts = np.minimum(event_counts, self._clip) if self._clip else event_counts
        if event_counts.max(initial=0) > _MAX_COUNT:
            raise HwgenError(f"a bin holds over {_MAX_COUNT} events; use more frames, or :clip=N")
        counts.reshape(-1)[bins] = event_counts


def read_nmnist(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """Frames of [polarity, y, x]; 30 over 300 ms by default."""
    matches = [m for m in files.find_matches(NMNIST_FILE) if m[1].lower() == request.split]
    matches = request.select_items(matches, [match[2] for match in matches])
    binner = _EventBinner(request, len(matches), _NMNIST_SHAPE, frames=30, ms=300)
    for sample, match in enumerate(progress(matches, "Binning events")):
        content = np.frombuffer(files.read_bytes(match.string), np.uint8)
        if len(content) % 5:
            raise HwgenError(
                f"{match.string} is not a sequence of 5-byte events; download it again"
            )
        x, y, high, middle, low = content.reshape(-1, 5).T.astype(np.int64)
        with wrap_read_errors(match.string):
            binner.add_events(sample, (high & 0x7F) << 16 | middle << 8 | low, high >> 7, y, x)
    return binner.counts, np.array([int(match[2]) for match in matches])


def read_shd(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """Frames of 700 channels; 100 over 1.4 s by default."""
    import h5py

    path = files.find_file(f"shd_{request.split}.h5")
    with wrap_read_errors(path), h5py.File(io.BytesIO(files.read_bytes(path))) as file:
        names = ("labels", "spikes/times", "spikes/units")
        if not all(isinstance(file.get(name), h5py.Dataset) for name in names):
            raise ValueError(f"it must hold {', '.join(names)}")
        labels, times, units = (file[name] for name in names)
        if not labels.shape == times.shape == units.shape or labels.ndim != 1:
            raise ValueError("its labels, times and units differ in length")
        indices = request.select_indices(labels[:])
        binner = _EventBinner(request, len(indices), _SHD_SHAPE, frames=100, ms=1400)
        for sample, index in enumerate(progress(indices, "Binning events")):
            seconds, channels = times[index].astype(np.float64), units[index]
            if seconds.shape != channels.shape or not np.isfinite(seconds).all():
                raise ValueError(f"recording {index} needs a finite time for each spike")
            binner.add_events(sample, seconds * 1e6, channels)
        return binner.counts, labels[:][indices]

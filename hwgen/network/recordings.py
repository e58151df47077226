"""Following one recording of any length, with membranes that persist from frame to frame."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwgen.data import DataSource
from hwgen.errors import HwgenError
from hwgen.network import reference
from hwgen.network.evaluation import count_classes, load_test_data
from hwgen.network.model import Model
from hwgen.progress import progress
from hwgen_common.formats.wire import WireFormat
from hwgen_host.inputs.arrays import list_array_names, read_arrays
from hwgen_host.sequences import encode_recording

_RECORDING_ARRAY, _LABEL_ARRAY = "recording", "labels"
_CHUNK_STEPS = 1024


@dataclass(frozen=True)
class Recording:
    """Encoded [step, *shape] inputs, and each step's class index or regression targets."""

    inputs: np.ndarray
    labels: np.ndarray | None


def load_recording(
    model: Model,
    data: DataSource | None,
    samples: int | None = None,
    wire: WireFormat | None = None,
) -> Recording:
    """The array `recording` of an .npz, or else the test samples of `data` one after another.

    It is encoded for the network, or for a core with `wire`.
    """
    pipeline = model.pipeline
    is_npz = isinstance(data, str | Path) and Path(data).suffix.lower() == ".npz"
    if is_npz and _RECORDING_ARRAY in (names := list_array_names(path := Path(str(data)))):
        frames, labels = read_arrays(path, [_RECORDING_ARRAY])[0], None
        if _LABEL_ARRAY in names:
            (labels,) = read_arrays(path, [_LABEL_ARRAY])
            if len(labels) != len(frames):
                raise HwgenError(f"{path} has {len(frames)} frames, and {len(labels)} labels")
            labels = pipeline.decoder.index_labels(labels[:samples], count_classes(model))
        frames = frames[:samples]
    else:
        x, labels = load_test_data(model, data, samples=samples)
        frames = x.reshape(-1, *pipeline.sample_shape)
    model_steps = model.network.model_steps or model.network.steps
    inputs = encode_recording(pipeline, frames, model_steps, wire)
    step_labels = None if labels is None else labels.repeat(len(inputs) // len(labels), axis=0)
    return Recording(inputs, step_labels)


def score_recording(model: Model, inputs: np.ndarray) -> np.ndarray:
    """Float32 [step, class] scores for encoded [step, *shape] `inputs`."""
    network = model.network.as_streaming()
    sequence, scores = reference.NetworkState(network), []
    for start in progress(range(0, len(inputs), _CHUNK_STEPS), "following"):
        chunk = inputs[start : start + _CHUNK_STEPS, None]
        traces = reference.trace(network, chunk, [network.output], sequence=sequence)
        scores.append(model.pipeline.decode(traces[network.output]))
    return np.concatenate(scores)

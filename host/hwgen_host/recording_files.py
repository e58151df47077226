"""The inputs of `run` on a streaming design: recordings of any length."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.inputs import Inputs, read_inputs
from hwgen_host.inputs.arrays import list_array_names, read_arrays
from hwgen_host.pipeline import Pipeline

InputSource = np.ndarray | str | Path | Sequence[str | Path]


def read_recordings(inputs: InputSource, pipeline: Pipeline, class_count: int) -> list[Inputs]:
    """Return the frames, and any label per frame, of each array, file or directory."""
    sources = [inputs] if isinstance(inputs, np.ndarray | str | Path) else inputs
    if not sources:
        raise HwgenError("inputs is empty; give at least one recording")
    return [_read_recording(source, pipeline, class_count) for source in sources]


def _read_recording(
    source: np.ndarray | str | Path, pipeline: Pipeline, class_count: int
) -> Inputs:
    sample_frames = pipeline.sample_frames
    frame_pipeline = replace(pipeline, frames=1, normaliser=None) if sample_frames > 1 else pipeline
    path = None if isinstance(source, np.ndarray) else Path(source)
    if path and path.suffix.lower() == ".npz" and "recording" in (names := list_array_names(path)):
        frames, *labels = read_arrays(path, [n for n in ("recording", "labels") if n in names])
        frames = read_inputs(frames, frame_pipeline).samples
        indices = pipeline.decoder.index_labels(labels[0], class_count) if labels else None
        if indices is not None and len(indices) != len(frames):
            raise HwgenError(f"{path} has {len(frames)} frames, but {len(indices)} labels")
        return Inputs(frames, indices, [path])
    try:
        return read_inputs(source, frame_pipeline, class_count)
    except HwgenError as error:
        try:
            batch = read_inputs(source, pipeline, class_count)
        except HwgenError:
            raise error from None
    # As in `eval`, a data set's samples follow one another.
    frame_labels = None if batch.labels is None else batch.labels.repeat(sample_frames, axis=0)
    return Inputs(batch.samples.reshape(-1, *pipeline.sample_shape), frame_labels, batch.paths)

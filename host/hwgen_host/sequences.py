"""Recordings of any length, for a streaming design, which takes and gives one record per step."""

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_common.formats.wire import WireFormat
from hwgen_host.pipeline import Pipeline


def encode_recording(
    pipeline: Pipeline, recording: np.ndarray, model_steps: int, wire: WireFormat | None = None
) -> np.ndarray:
    """A [frame, ...] recording as [step, *shape] inputs of the network, or of a core with `wire`.

    A model of sequences takes one step per frame. A model of still samples shows each frame for
    `model_steps` steps, as it was trained.
    """

    def encode_samples(samples: np.ndarray) -> np.ndarray:
        samples = pipeline.prepare_samples(samples)
        return pipeline.compute_core_inputs(samples, wire) if wire else pipeline.encode(samples)

    recording, sample_frames = np.asarray(recording), pipeline.sample_frames
    if recording.ndim < 2 or not len(recording):
        raise HwgenError(f"a recording is [frame, ...], not of shape {list(recording.shape)}")
    if sample_frames == 1:
        frames = encode_samples(recording)
        steps = frames.repeat(model_steps // frames.shape[1], axis=1)
        return steps.reshape(-1, *frames.shape[2:])
    if recording[0].size != pipeline.frame_size:
        axes = ", ".join(map(str, pipeline.sample_shape))
        raise HwgenError(
            f"the model takes a recording of shape [N, {axes}], not {list(recording.shape)}"
        )
    # Each frame is encoded alone, so the frames that fill the last sample change nothing.
    padding = [(0, -len(recording) % sample_frames)] + [(0, 0)] * (recording.ndim - 1)
    samples = np.pad(recording, padding, "edge").reshape(-1, sample_frames, *recording.shape[1:])
    frames = encode_samples(samples)
    return frames.reshape(-1, *frames.shape[2:])[: len(recording)]

"""Raw samples to a core's sample records, and its result records to scores."""

from typing import TYPE_CHECKING

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_common.formats.wire import WireFormat
from hwgen_host.pipeline.encoders import Encoder
from hwgen_host.pipeline.samples import check_pixel_range, quantize_pixels

if TYPE_CHECKING:
    from hwgen_host.pipeline.pipeline import Pipeline


def check_wire(pipeline: "Pipeline", wire: WireFormat) -> None:
    if wire.on_chip:
        if pipeline.on_chip.hash != wire.on_chip.pipeline_hash:
            raise HwgenError(
                "the model's cut, encoder or decoder differs from the design's on-chip pipeline; "
                "build the design from this model"
            )
        if wire.on_chip.raw_pixels:
            return
    frames = pipeline.frames if wire.sequence else wire.frames
    shape, wire_shape = (pipeline.frames, *pipeline.input_shape), (frames, *wire.input.shape)
    low, high = pipeline.input_range
    wire_low = -(1 << wire.input.value_bits - 1) if wire.input.signed else 0
    in_range = wire_low <= low and high < wire_low + (1 << wire.input.value_bits)
    # A design that begins with dense layers takes an image as one flat vector.
    if wire_shape not in (shape, (pipeline.frames, pipeline.frame_size)) or not in_range:
        raise HwgenError(
            f"the model's input ({shape}, from {low} to {high}) does not fit the design's "
            f"({wire_shape}, {wire.input.value_bits}-bit); build the design from this model"
        )


def compute_core_inputs(
    pipeline: "Pipeline", samples: np.ndarray, wire: WireFormat, cut: str
) -> np.ndarray:
    """`samples` is [sample, *raw_shape]."""
    if not wire.on_chip:
        return pipeline.encode(samples, cut)
    if cut != "stored" and pipeline.fragmenter:
        raise HwgenError(f"cut={cut!r} needs the pipeline on the host; the chip has the stored cut")
    if wire.on_chip.raw_pixels:
        shape = (len(samples), pipeline.sample_frames, *wire.input.shape)
        return _to_pixels(pipeline, samples).reshape(shape)
    if pipeline.takes_pixels and samples.dtype == np.uint8:
        return samples.reshape(len(samples), pipeline.frames, *pipeline.input_shape)
    return pipeline.encode(samples)


def compute_network_inputs(
    pipeline: "Pipeline", core_inputs: np.ndarray, wire: WireFormat, step: np.ndarray | int = 0
) -> np.ndarray:
    """For a streaming core, `step` is each input's index in its sequence."""
    if not wire.takes_raw_pixels:
        return core_inputs
    pixels = core_inputs.astype(np.uint8)
    if not wire.sequence:
        return _encode_pixels(pipeline, pixels)
    frames = _encode_pixels(pipeline, pixels.repeat(pipeline.sample_frames, axis=1))
    return frames[np.arange(len(frames)), step % pipeline.frames][:, None]


def decode_records(pipeline: "Pipeline", results: np.ndarray, wire: WireFormat) -> np.ndarray:
    outputs = wire.unpack(results)
    if not wire.on_chip:
        return pipeline.decode(outputs)
    return pipeline.decoder.scale_scores(outputs[:, 0], wire.on_chip.network_steps)


def compute_core_outputs(pipeline: "Pipeline", outputs: np.ndarray, wire: WireFormat) -> np.ndarray:
    if not wire.on_chip:
        return outputs
    flat_outputs = outputs.reshape(*outputs.shape[:2], -1)
    return pipeline.decoder.reduce_integers(flat_outputs)[:, None]


def _encode_pixels(pipeline: "Pipeline", pixels: np.ndarray) -> np.ndarray:
    """Encode uint8 `pixels`, whatever the white level of the pipeline's own samples."""
    if (white_level := pipeline.get_raw_unit(pixels.dtype)) != 255:
        pixels = pixels * (white_level / 255)
    return pipeline.encode(pixels.reshape(len(pixels), *pipeline.raw_shape))


def _to_pixels(pipeline: "Pipeline", samples: np.ndarray) -> np.ndarray:
    """uint8 pixels that give the same results as `samples`."""
    encoder = pipeline.encoder
    if isinstance(encoder, Encoder):
        pixels = encoder.to_bytes(samples)
        if encoder.arithmetic == "integer" or (samples.dtype, encoder.white_level) == (np.uint8, 1):
            return pixels
    else:
        check_pixel_range(samples, 1)
        pixels = quantize_pixels(samples, 1, np.uint8)
        if samples.dtype.kind != "f":
            return pixels
    if not np.array_equal(_encode_pixels(pipeline, pixels), pipeline.encode(samples)):
        raise HwgenError(
            "the on-chip pipeline takes 8-bit pixels, and this model would encode these finer "
            "samples differently; round them to 8 bits, or keep the pipeline on the host"
        )
    return pixels

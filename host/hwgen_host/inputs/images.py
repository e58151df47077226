"""Image files as [channel, row, column] arrays."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from hwgen_common.errors import HwgenError
from hwgen_host.inputs.checks import wrap_read_errors

IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP")
IMAGE_NAME_PATTERN = r"[^./][^/]*\.(?:png|jpe?g|bmp|gif|tiff?|p[bgp]m|webp)"


@contextmanager
def open_image(file: Path | BinaryIO, name: object) -> Iterator[Image.Image]:
    """Open an image without decoding its pixels, since a small file can hold a huge image."""
    try:
        with wrap_read_errors(name), warnings.catch_warnings(action="ignore"):
            with Image.open(file, formats=IMAGE_FORMATS) as image:
                yield image
    except Image.DecompressionBombError as error:
        raise HwgenError(f"{name} is damaged or too large: {error}") from error


def count_channels(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def decode_pixels(
    image: Image.Image, name: object, channel_count: int, size: tuple[int, int] | None = None
) -> np.ndarray:
    """uint8 pixels, or uint16 for a 16-bit image, rotated as the EXIF orientation says.

    With a (height, width) `size`, the image is cropped to that aspect ratio and resized.
    """
    # A phone's JPEG opens as MPO, whose further frames are previews.
    if (getattr(image, "n_frames", 1) > 1 and image.format != "MPO") or image.mode == "F":
        raise HwgenError(f"{name} has several frames, or float pixels; save it as PNG or .npy")
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise HwgenError(f"{name} has transparent pixels; composite it onto a background")
    is_16_bit = image.mode.startswith("I")
    image = image.convert("I" if is_16_bit else "RGB" if channel_count == 3 else "L")
    if size is not None:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    if is_16_bit:
        return np.stack([np.asarray(image).clip(0, 65_535).astype(np.uint16)] * channel_count)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def stack_images(images: list[np.ndarray]) -> np.ndarray:
    """A batch of uint8 images, or of floats in [0, 1] if any has 16 bits."""
    if all(image.dtype == np.uint8 for image in images):
        return np.stack(images)
    return np.stack([image / np.float32(np.iinfo(image.dtype).max) for image in images])

"""A directory of image files, with one subdirectory per class."""

import io
import re

import numpy as np

from hwgen.data.dataset import LabelledSamples
from hwgen.data.files import FileIndex
from hwgen.data.request import SplitRequest
from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_host.inputs.checks import check_size
from hwgen_host.inputs.images import (
    IMAGE_NAME_PATTERN,
    count_channels,
    decode_pixels,
    open_image,
    stack_images,
)

# The directory above the class, the class, and the file.
CLASS_IMAGE_PATTERN = rf"(?:([^/]+)/)?([^./][^/]*)/{IMAGE_NAME_PATTERN}"

_TRAIN_DIRECTORIES = ("train", "training")
_TEST_DIRECTORIES = ("test", "testing", "val", "valid", "validation")  # the first one present


def read_image_directory(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """`CLASS/*.png`, or `train/CLASS/*.png` beside `test/CLASS/*.png`. Labels are the names."""
    all_images = files.find_matches(CLASS_IMAGE_PATTERN)
    images = _select_split(files, all_images, request)
    labels = _get_labels(images, all_images)
    indices = request.select_indices(labels)
    channel_count = request.channel_count or _count_channels(files, all_images)
    arrays: list[np.ndarray] = []
    for name in progress([images[index].string for index in indices], "Reading images"):
        with open_image(io.BytesIO(files.read_bytes(name)), name) as image:
            height, width = request.image_size or image.size
            check_size(files.root, len(indices) * channel_count * height * width, "add :size=N")
            arrays.append(decode_pixels(image, name, channel_count, request.image_size))
        if arrays[-1].shape != arrays[0].shape:
            sizes = ["x".join(map(str, array.shape[1:])) for array in (arrays[0], arrays[-1])]
            raise HwgenError(
                f"{name} is {sizes[1]}, and {images[indices[0]].string} is {sizes[0]}; "
                f"resize them all, as in {files.root.name}:size=32x32"
            )
    return stack_images(arrays) if arrays else np.empty(0), labels[indices]


def _select_split(
    files: FileIndex, images: list[re.Match[str]], request: SplitRequest
) -> list[re.Match[str]]:
    parents = {(image[1] or "").lower() for image in images}
    if len(parents) > 1 and parents <= {*_TRAIN_DIRECTORIES, *_TEST_DIRECTORIES}:
        candidates = _TRAIN_DIRECTORIES if request.split == "train" else _TEST_DIRECTORIES
        parent = next((name for name in candidates if name in parents), None)
        return [image for image in images if image[1].lower() == parent]
    depths = {image.string.count("/") for image in images}
    classes = {image[2].lower() for image in images}
    is_unlabelled = classes <= {*_TRAIN_DIRECTORIES, *_TEST_DIRECTORIES, files.root.name.lower()}
    if len(parents) > 1 or len(depths) > 1 or is_unlabelled:
        raise HwgenError(
            f"{files.root} must hold every image as CLASS/FILE, or as train/CLASS/FILE and "
            f"test/CLASS/FILE; it has {images[0].string} and {images[-1].string}"
        )
    in_split = request.select_split(np.arange(len(images))[:, None], _get_labels(images, images))
    return [images[index] for index in np.flatnonzero(in_split)]


def _get_labels(images: list[re.Match[str]], all_images: list[re.Match[str]]) -> np.ndarray:
    """The names of the class directories, as integers if all of them are."""
    are_integers = all(re.fullmatch("0|[1-9][0-9]{0,17}", image[2]) for image in all_images)
    return np.array([image[2] for image in images], str).astype(np.int64 if are_integers else str)


def _count_channels(files: FileIndex, images: list[re.Match[str]]) -> int:
    """3 if any image of either split has colour, and otherwise 1."""
    for name in (image.string for image in images):
        with open_image(io.BytesIO(files.read_bytes(name)), name) as image:
            if count_channels(image) == 3:
                return 3
    return 1

"""Readers for image data sets. Each returns uint8 [sample, channel, row, column]."""

import io
import math

import numpy as np

from hwgen.data.dataset import LabelledSamples
from hwgen.data.files import FileIndex
from hwgen.data.request import SplitRequest
from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_host.inputs.checks import wrap_read_errors

IDX_FILE = r"(?:train|t10k)-images[-.]idx3-ubyte"
CIFAR10_FILE = r"(?:data_batch_\d|test_batch)\.bin"
CIFAR100_FILE = r"(?:train|test)\.bin"
PICKLED_CIFAR_FILE = r"data_batch_1|cifar-100-python/train"
TINY_IMAGENET_FILE = r"wnids\.txt"

_CIFAR_SHAPE = (3, 32, 32)
_TINY_IMAGENET_SIZE = (64, 64)


def read_idx(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """MNIST, Fashion-MNIST and other IDX data sets."""
    prefix = "train" if request.split == "train" else "t10k"
    images = _read_idx_array(files, f"{prefix}-images", 3)
    labels = _read_idx_array(files, f"{prefix}-labels", 1)
    if len(images) != len(labels):
        raise HwgenError(f"{files.root} has {len(images)} {prefix} images and {len(labels)} labels")
    return request.select_samples(images[:, None].copy(), labels)


def read_cifar10(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    batches = [f"data_batch_{n}" for n in range(1, 6)]
    return _read_cifar_batches(
        files, request, batches if request.split == "train" else ["test_batch"], 1
    )


def read_cifar100(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """With the 100 fine labels."""
    return _read_cifar_batches(files, request, [request.split], 2)


def read_tiny_imagenet(files: FileIndex, request: SplitRequest) -> LabelledSamples:
    """Classes are numbered in sorted order. `val` is the test split, as `test` has no labels."""
    classes = sorted(_read_text(files, "wnids.txt").split())
    class_indices = {name: index for index, name in enumerate(classes)}
    if request.split == "train":
        labelled_paths = [
            (m.string, m[1]) for m in files.find_matches(r"train/([^/]+)/images/[^/]+\.jpe?g")
        ]
    else:
        rows = (line.split() for line in _read_text(files, "val_annotations.txt").splitlines())
        annotations = {row[0]: row[1] for row in rows if len(row) > 1}
        images = files.find_matches(r"val/images/([^/]+\.jpe?g)")
        labelled_paths = [(match.string, annotations.get(match[1], "")) for match in images]
    labelled_paths = request.select_items(labelled_paths, [name for _, name in labelled_paths])
    for path, name in labelled_paths:
        if name not in class_indices:
            raise HwgenError(f"{path} has no class that wnids.txt lists")
    x = np.empty((len(labelled_paths), 3, *_TINY_IMAGENET_SIZE), np.uint8)
    for index, (path, _) in enumerate(progress(labelled_paths, "Reading images")):
        x[index] = _read_jpeg(files, path)
    return x, np.array([class_indices[name] for _, name in labelled_paths], np.int64)


def _read_idx_array(files: FileIndex, stem: str, axes: int) -> np.ndarray:
    path = files.find_file(f"{stem}-idx{axes}-ubyte", f"{stem}[-.]idx{axes}-ubyte")
    content = files.read_bytes(path)
    start = 4 + 4 * axes
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) < start:
        raise HwgenError(f"{path} is not an IDX file of bytes with {axes} axes")
    shape = np.frombuffer(content, ">u4", axes, 4).tolist()
    if len(content) - start != math.prod(shape) or 0 in shape:
        raise HwgenError(
            f"{path} holds {len(content) - start:,} values, not {shape}; download it again"
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _read_cifar_batches(
    files: FileIndex, request: SplitRequest, batches: list[str], label_bytes: int
) -> LabelledSamples:
    size = label_bytes + math.prod(_CIFAR_SHAPE)
    parts = []
    for path in [files.find_file(f"{batch}.bin") for batch in batches]:
        content = np.frombuffer(files.read_bytes(path), np.uint8)
        if len(content) % size or not len(content):
            raise HwgenError(f"{path} is not a sequence of {size}-byte records; download it again")
        parts.append(content.reshape(-1, size))
    x = np.concatenate([part[:, label_bytes:] for part in parts]).reshape(-1, *_CIFAR_SHAPE)
    return request.select_samples(x, np.concatenate([part[:, label_bytes - 1] for part in parts]))


def _read_text(files: FileIndex, name: str) -> str:
    with wrap_read_errors(name):
        return files.read_bytes(files.find_file(name)).decode("utf-8-sig")


def _read_jpeg(files: FileIndex, path: str) -> np.ndarray:
    from PIL import Image

    with (
        wrap_read_errors(path),
        Image.open(io.BytesIO(files.read_bytes(path)), formats=["JPEG"]) as image,
    ):
        if image.size != _TINY_IMAGENET_SIZE:
            raise HwgenError(f"{path} has size {image.size}, not {_TINY_IMAGENET_SIZE}")
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)

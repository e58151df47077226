"""The inputs of `run`: arrays, and .npy, .npz, CSV and image files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from hwgen_common.errors import HwgenError
from hwgen_host.inputs.arrays import list_array_names, read_arrays
from hwgen_host.inputs.checks import wrap_read_errors
from hwgen_host.inputs.feature_tables import TABLE_SUFFIXES, read_feature_table
from hwgen_host.inputs.images import IMAGE_NAME_PATTERN, decode_pixels, open_image, stack_images
from hwgen_host.pipeline import Encoder, Pipeline

_BATCH_SUFFIXES = (".npy", ".npz", *TABLE_SUFFIXES)
_LABEL_ARRAY_NAMES = {"x_test": "y_test", "x": "y"}


@dataclass(frozen=True, eq=False)
class Inputs:
    """Prepared `samples`. `labels` are class indices, or [sample, target] regression targets."""

    samples: np.ndarray
    labels: np.ndarray | None = None
    paths: list[Path] = field(default_factory=list)

    @property
    def image_names(self) -> list[str] | None:
        """Each sample's file, if each came from an image."""
        if any(path.suffix.lower() in _BATCH_SUFFIXES for path in self.paths):
            return None
        return list(map(str, self.paths)) or None


def read_inputs(
    inputs: np.ndarray | str | Path | Sequence[str | Path],
    pipeline: Pipeline,
    class_count: int | None = None,
) -> Inputs:
    """Samples for `pipeline`. A directory stands for its images, in order of name.

    `class_count` lets a model that stores no labels recognise labels counted from 1.
    """
    if isinstance(inputs, np.ndarray):
        return Inputs(_prepare_batch("the input", inputs, pipeline))
    entries = [inputs] if isinstance(inputs, str | Path) else inputs
    paths = [path for entry in entries for path in _list_files(Path(entry))]
    if not paths:
        raise HwgenError("give at least one .npy, .npz, CSV or image file")
    batches, labels = zip(*(_read_file(path, pipeline) for path in paths), strict=True)
    samples = batches[0] if len(batches) == 1 else _concatenate(batches, pipeline)
    if any(part is None for part in labels):
        return Inputs(samples, None, paths)
    try:
        indices = pipeline.decoder.index_labels(np.concatenate(labels), class_count)
    except (HwgenError, ValueError) as error:
        raise HwgenError(f"{paths[0]}: {error}") from error
    return Inputs(samples, indices, paths)


def _concatenate(batches: Sequence[np.ndarray], pipeline: Pipeline) -> np.ndarray:
    """Join batches, even where white is 255 in one dtype and 1 in another."""
    units = [pipeline.get_raw_unit(batch.dtype) for batch in batches]
    if len(set(units)) == 1:
        return np.concatenate(batches)
    pairs = zip(batches, units, strict=True)
    return np.concatenate([np.divide(batch, unit, dtype=np.float32) for batch, unit in pairs])


def _list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise HwgenError(f"{path}: no such file; give an .npy, .npz, CSV or image file")
    pattern = re.compile(IMAGE_NAME_PATTERN, re.IGNORECASE)
    if not (images := sorted(file for file in path.iterdir() if pattern.fullmatch(file.name))):
        raise HwgenError(f"{path} holds no image files")
    return images


def _read_file(path: Path, pipeline: Pipeline) -> tuple[np.ndarray, np.ndarray | None]:
    labels, suffix = None, path.suffix.lower()
    if suffix == ".npy":
        with wrap_read_errors(path):
            values = np.asarray(open_memmap(path, "r"))
    elif suffix == ".npz":
        values, labels = _read_npz(path)
    elif suffix in TABLE_SUFFIXES:
        table = read_feature_table(
            path,
            feature_names=pipeline.feature_names,
            default_label_names=pipeline.label_names or (),
            needs_labels=False,
        )
        values, labels = narrow_samples(table.features), table.labels
    else:
        values = _read_image(path, pipeline)
    batch = _prepare_batch(path, values, pipeline)
    if labels is not None and len(labels := np.atleast_1d(labels)) != len(batch):
        raise HwgenError(f"{path} has {len(batch)} samples, and labels of shape {labels.shape}")
    return batch, labels


def narrow_samples(values: np.ndarray) -> np.ndarray:
    """A table's float64 `values` as uint8 if they are bytes, since text has no dtype."""
    is_bytes = values.min() >= 0 and 1 < values.max() <= 255 and not (values % 1).any()
    return values.astype(np.uint8) if is_bytes else values


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    names = list_array_names(path)
    matches = names if len(names) == 1 else [name for name in _LABEL_ARRAY_NAMES if name in names]
    if len(matches) != 1:
        raise HwgenError(
            f"{path} holds {', '.join(names) or 'nothing'}; keep one array, or name the samples "
            "either x or x_test"
        )
    values, label_name = read_arrays(path, matches)[0], _LABEL_ARRAY_NAMES.get(matches[0], "")
    if label_name not in names:
        return values, None
    return values, read_arrays(path, [label_name], allow_strings=True)[0]


def _read_image(path: Path, pipeline: Pipeline) -> np.ndarray:
    """One image as a batch, on the scale of the model's training data."""
    if not pipeline.takes_pixels:
        raise HwgenError(f"{path}: this model does not take images; give an .npy or .npz file")
    with open_image(path, path) as image:
        if pipeline.resizes_images:
            channel_count, height, width = pipeline.sample_shape
            pixels = decode_pixels(image, path, channel_count, (height, width))
        else:
            shapes = [(c, *size) for c in (1, 3) for size in (image.size, image.size[::-1])]
            if not (matches := list(filter(pipeline.accepts_shape, shapes))):
                raise HwgenError(
                    f"{path} is {image.width} wide and {image.height} high, and the model takes "
                    f"{list(pipeline.raw_shape)}; resize it as the training images were"
                )
            pixels = decode_pixels(image, path, matches[0][0])
    white_level = pipeline.encoder.white_level if isinstance(pipeline.encoder, Encoder) else 1
    if white_level > 255:
        return pixels[None]
    batch = stack_images([pixels])
    return batch if batch.dtype == np.uint8 else batch * np.float32(white_level)


def _prepare_batch(source: object, values: np.ndarray, pipeline: Pipeline) -> np.ndarray:
    """One sample or many, as a prepared batch."""
    is_batch = values.ndim > 1 and pipeline.accepts_shape(values.shape[1:])
    if not is_batch and pipeline.accepts_shape(values.shape):
        values = values[None]
    try:
        batch = pipeline.prepare_samples(values)
    except HwgenError as error:
        raise HwgenError(f"{source}: {error}") from error
    if not len(batch):
        raise HwgenError(f"{source} holds no samples")
    return batch

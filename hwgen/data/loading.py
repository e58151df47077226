"""The one reader of every command's `data` argument."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from hwgen.data.arrays import to_array, to_dataset_layout
from hwgen.data.dataset import (
    Dataset,
    DataSource,
    LabelledSamples,
    Split,
    infer_task,
    number_classes,
)
from hwgen.data.request import DEFAULT_TEST_FRACTION, SplitRequest
from hwgen.data.sources import OpenSource, open_source
from hwgen.data.subsets import select_unlabelled_subset
from hwgen.errors import HwgenError
from hwgen_host.inputs.arrays import list_array_names, read_arrays
from hwgen_host.inputs.checks import wrap_read_errors
from hwgen_host.pipeline import Pipeline
from hwgen_host.pipeline.decoder import Task, to_class_labels
from hwgen_host.pipeline.samples import get_value_range


def load_dataset(
    source: DataSource,
    *,
    frames: int | None = None,
    task: Task | None = None,
    pipeline: Pipeline | None = None,
) -> Dataset:
    """Read both splits of `source`.

    `frames` bins event data, unless `source` ends in `:frames=N`. Without `task`, labels with
    fractions mean regression. With a model's `pipeline`, the data set is read for that model: its
    frames, columns, image size, task and class indices.
    """
    if isinstance(source, Dataset):
        dataset = source
    else:
        request = (
            create_request("train", pipeline) if pipeline else SplitRequest("train", None, frames)
        )
        with open_source(source, request) as opened:
            x_train, y_train, temporal = _read_split(opened, opened.request)
            x_test, y_test, _ = _read_split(opened, replace(opened.request, split="test"))
        _check_splits_agree(opened.name, x_train, x_test)
        dataset = Dataset(
            opened.name,
            x_train,
            y_train,
            x_test,
            y_test,
            classes=0,
            temporal=temporal,
            feature_names=opened.feature_names,
            label_names=opened.label_names,
            test_fraction=opened.request.test_fraction,
            resized=opened.request.image_size is not None,
        )
    try:
        if pipeline:
            return _index_for_model(dataset, pipeline)
        if dataset is source and task in (None, dataset.task):
            return dataset
        y_train, y_test = dataset.to_labels(dataset.y_train), dataset.to_labels(dataset.y_test)
        return number_classes(replace(dataset, y_train=y_train, y_test=y_test, labels=None), task)
    except HwgenError as error:
        raise HwgenError(f"{dataset.name}: {error}") from error


def load_test_split(
    source: DataSource,
    *,
    samples: int | None = None,
    frames: int | None = None,
    stratify: bool = True,
) -> LabelledSamples:
    """The test split alone, or a stratified subset of `samples`, with the source's labels."""
    return load_split(source, SplitRequest("test", samples, frames, stratify=stratify))


def load_train_split(
    source: DataSource, *, samples: int | None = None, frames: int | None = None
) -> LabelledSamples:
    """The training split alone, or a stratified subset of `samples`, with the source's labels."""
    return load_split(source, SplitRequest("train", samples, frames))


def load_split(source: DataSource, request: SplitRequest) -> LabelledSamples:
    if isinstance(source, Dataset):
        return request.select_samples(*source.get_split(request.split))
    with open_source(source, request) as opened:
        x, y, _ = _read_split(opened, opened.request)
    return x, _to_compact_labels(y)


def load_calibration_samples(
    source: DataSource | np.ndarray,
    *,
    samples: int | None = None,
    frames: int | None = None,
    pipeline: Pipeline | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Up to `samples` training samples, and their labels if the source has any.

    It also takes `x` alone: an array, a tensor, or an .npz with `x_train` or `x`. Arrays in Python
    keep their axes and values. Test samples are never read.
    """
    if (x := _read_unlabelled_samples(source)) is not None:
        if x.ndim < 2 or not x.size:
            raise HwgenError(f"calibration data must be [sample, ...], not of shape {x.shape}")
        x = x[select_unlabelled_subset(len(x), samples)]
        get_value_range(x)
        return x, None
    assert not isinstance(source, np.ndarray)
    request = create_request("train", pipeline) if pipeline else SplitRequest("train", None, frames)
    request = replace(request, samples=samples)
    if isinstance(source, tuple):
        with open_source(source, replace(request, holds_out=False)) as opened:
            x, y = opened.read_split(opened.request)
        return x, _to_compact_labels(y)
    x, y = load_split(source, request)
    return x, source.to_labels(y) if isinstance(source, Dataset) else y


def create_request(split: Split, pipeline: Pipeline) -> SplitRequest:
    """The request that reads samples as the model with `pipeline` takes them."""
    shape = pipeline.sample_shape
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    return SplitRequest(
        split,
        frames=pipeline.sample_frames,
        temporal=pipeline.sample_frames > 1,
        feature_names=pipeline.feature_names,
        default_test_fraction=pipeline.test_fraction or DEFAULT_TEST_FRACTION,
        default_label_names=pipeline.label_names or (),
        image_size=(shape[1], shape[2]) if pipeline.resizes_images else None,
        channel_count=shape[0] if is_image else None,
    )


def _read_split(opened: OpenSource, request: SplitRequest) -> tuple[np.ndarray, np.ndarray, bool]:
    """Samples in `Dataset`'s layout, the source's labels, and whether axis 1 is time."""
    x, y = opened.read_split(request)
    temporal = (request.temporal or x.ndim == 5) if opened.temporal is None else opened.temporal
    return to_dataset_layout(x, temporal), y, temporal


def _check_splits_agree(name: str, x_train: np.ndarray, x_test: np.ndarray) -> None:
    if x_train.shape[1:] != x_test.shape[1:]:
        raise HwgenError(
            f"{name}: training samples have shape {x_train.shape[1:]}, "
            f"and test samples {x_test.shape[1:]}"
        )


def _to_compact_labels(y: np.ndarray) -> np.ndarray:
    return y if infer_task(y) == "regression" else to_class_labels(y)


def _index_for_model(dataset: Dataset, pipeline: Pipeline) -> Dataset:
    decoder, train_count = pipeline.decoder, len(dataset.y_train)
    labels = dataset.to_labels(np.concatenate([dataset.y_train, dataset.y_test]))
    y = decoder.index_labels(labels)
    index_count = y.shape[1] if decoder.is_regression else int(y.max()) + 1
    return replace(
        dataset,
        y_train=y[:train_count],
        y_test=y[train_count:],
        classes=len(decoder.labels or ()) or index_count,
        labels=decoder.labels,
        task=decoder.task,
    )


def _read_unlabelled_samples(source: object) -> np.ndarray | None:
    if isinstance(source, tuple):
        return to_array(source[0]) if len(source) == 1 else None
    if not isinstance(source, Dataset | str | Path):
        return to_array(source)
    if isinstance(source, Dataset) or not (path := Path(source)).is_file():
        return None
    if path.suffix.lower() == ".npy":
        with wrap_read_errors(path):
            return np.asarray(open_memmap(path, "r"))
    names = list_array_names(path) if path.suffix.lower() == ".npz" else []
    x_names = [name for name in ("x_train", "x") if name in names]
    if not x_names or f"y{x_names[0][1:]}" in names:
        return None
    return read_arrays(path, x_names[:1])[0]

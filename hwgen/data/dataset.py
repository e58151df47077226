"""A loaded data set, and the numbering of its classes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from hwgen.errors import HwgenError
from hwgen_host.pipeline.decoder import Decoder, Labels, Task, is_one_hot, to_class_labels

MAX_CLASSES = 65_536

LabelledSamples = tuple[np.ndarray, np.ndarray]
Split = Literal["train", "test"]


@dataclass(frozen=True, eq=False)
class Dataset:
    """`x` is [sample, channel, row, column] or, if `temporal`, [sample, step, ...].

    `y` holds int64 class indices below `classes`, and `labels` names them unless the indices are
    the labels. For regression, `y` is [sample, target], and `classes` counts the targets.
    `feature_names` and `label_names` are a table's columns; `test_fraction` is the `test` option.
    `resized` is set if image files were resized, which inference must then repeat.
    """

    name: str
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: int
    temporal: bool = False
    labels: Labels | None = None
    task: Task = "classification"
    feature_names: tuple[str, ...] | None = None
    label_names: tuple[str, ...] | None = None
    test_fraction: float | None = None
    resized: bool = False

    def get_split(self, split: Split) -> LabelledSamples:
        return (self.x_train, self.y_train) if split == "train" else (self.x_test, self.y_test)

    def to_labels(self, y: np.ndarray) -> np.ndarray:
        """Class indices as the labels that the source had."""
        return y if self.labels is None else np.array(self.labels)[y]

    def with_class_count(self, class_count: int) -> "Dataset":
        """A copy numbered for a network with `class_count` outputs, if the labels allow it.

        Labels 1 to 10 fit 10 outputs by renumbering, and 11 outputs as they are.
        """
        if self.task == "regression" or class_count == self.classes:
            return self
        y_train, y_test = self.to_labels(self.y_train), self.to_labels(self.y_test)
        distinct = np.union1d(y_train, y_test)
        if len(distinct) == class_count:
            return _index_labels(self, y_train, y_test, tuple(distinct.tolist()))
        if distinct.dtype.kind != "U" and distinct[0] >= 0 and distinct[-1] + 1 == class_count:
            return _index_labels(self, y_train, y_test, None)
        return self


# In Python: (x, y), ((x_train, y_train), (x_test, y_test)), or those four in one tuple.
DataSource = Dataset | str | Path | tuple[ArrayLike, ...]


def infer_task(y: np.ndarray) -> Task:
    """Regression if `y` has fractions, or several columns that are not one-hot."""
    has_fractions = y.dtype.kind == "f" and (y % 1).any()
    has_columns = y.size > len(y) and not is_one_hot(y)
    return "regression" if has_fractions or has_columns else "classification"


def number_classes(dataset: Dataset, task: Task | None) -> Dataset:
    """`dataset`, whose `y` is still as its source had it, with class indices or targets."""
    y_train, y_test = dataset.y_train, dataset.y_test
    if task not in (None, "classification", "regression"):
        raise HwgenError(f"task must be classification or regression, not {task!r}")
    if (task or infer_task(y_train)) == "regression":
        decoder = Decoder(task="regression")
        y_train = decoder.index_labels(y_train)
        y_test = decoder.index_labels(y_test, y_train.shape[1])
        return replace(
            dataset, y_train=y_train, y_test=y_test, classes=y_train.shape[1], task="regression"
        )
    y_train, y_test = to_class_labels(y_train), to_class_labels(y_test)
    if (y_train.dtype.kind == "U") != (y_test.dtype.kind == "U"):
        raise HwgenError(f"the training labels are {y_train.dtype}, the test labels {y_test.dtype}")
    distinct = np.union1d(y_train, y_test)
    if len(distinct) > MAX_CLASSES:
        raise HwgenError(f"there are over {MAX_CLASSES:,} classes; is the task regression?")
    if _are_class_indices(distinct):
        return _index_labels(dataset, y_train, y_test, None)
    if distinct.dtype.kind == "U" and (unseen := np.setdiff1d(y_test, y_train)).size:
        raise HwgenError(f"the test label {unseen[0].item()!r} has no training sample")
    return _index_labels(dataset, y_train, y_test, tuple(distinct.tolist()))


def _are_class_indices(distinct: np.ndarray) -> bool:
    """False for names, and for numbers that are negative, counted from 1, or far apart."""
    if distinct.dtype.kind == "U" or distinct[0] < 0:
        return False
    is_counted_from_one = distinct[0] == 1 and 1 < distinct[-1] == len(distinct)
    return not is_counted_from_one and distinct[-1] < min(max(100, 4 * len(distinct)), MAX_CLASSES)


def _index_labels(
    dataset: Dataset, y_train: np.ndarray, y_test: np.ndarray, labels: Labels | None
) -> Dataset:
    if labels is not None:
        y_train, y_test = (np.searchsorted(np.array(labels), y) for y in (y_train, y_test))
    classes = int(max(y_train.max(), y_test.max())) + 1
    return replace(dataset, y_train=y_train, y_test=y_test, classes=classes, labels=labels)

"""The training, validation and test samples of a run."""

from dataclasses import dataclass

import numpy as np

from hwgen.data import Dataset, select_subset
from hwgen.data.dataset import LabelledSamples
from hwgen.errors import HwgenError
from hwgen.training.options import FitOptions


@dataclass(frozen=True, eq=False)
class Splits:
    name: str
    train: LabelledSamples
    validation: LabelledSamples
    test: LabelledSamples


def split_dataset(dataset: Dataset, options: FitOptions) -> Splits:
    """Subsets keep the proportions of the classes, and are the same for every seed."""
    x, y = select_samples((dataset.x_train, dataset.y_train), options.samples)
    if len(x) - options.validation < 2:
        raise HwgenError(
            f"validation={options.validation} leaves fewer than 2 of the {len(x)} training "
            f"samples of {dataset.name}"
        )
    is_held_out = np.zeros(len(x), bool)
    if options.validation:
        is_held_out[select_subset(y, options.validation)] = True
    return Splits(
        dataset.name,
        train=(x[~is_held_out], y[~is_held_out]) if options.validation else (x, y),
        validation=(x[is_held_out], y[is_held_out]),
        test=select_samples((dataset.x_test, dataset.y_test), options.samples),
    )


def select_samples(split: LabelledSamples, count: int | None) -> LabelledSamples:
    x, y = split
    if count is None or count >= len(x):
        return split
    indices = select_subset(y, count)
    return x[indices], y[indices]

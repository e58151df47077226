"""The options of one read from a data source."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import lexists
from typing import TypeVar

import numpy as np

from hwgen.data.dataset import LabelledSamples, Split
from hwgen.data.subsets import select_subset, select_test_samples, spread_indices
from hwgen.errors import HwgenError

MAX_FRAMES = 65_536
DEFAULT_TEST_FRACTION = 0.2

Item = TypeVar("Item")

_COUNT = "0*[1-9][0-9]{0,8}"
_REAL = r"[0-9]{0,9}\.?[0-9]+"


@dataclass(frozen=True)
class SplitRequest:
    """One split, or `samples` of it: stratified, or evenly spaced as in format version 1.

    Event data is binned into `frames` that span `ms`, and counts above `clip` become `clip`.
    With `temporal`, axis 1 of an array is time, whatever its number of axes.
    A source with no split of its own gives `test_fraction` of its samples to the test split, or,
    unless `holds_out`, all its samples to either split. The remaining fields select a table's
    columns, and the (height, width) and channels of image files.
    """

    split: Split
    samples: int | None = None
    frames: int | None = None
    ms: float | None = None
    clip: int | None = None
    temporal: bool = False
    stratify: bool = True
    holds_out: bool = True
    test_fraction: float | None = None
    default_test_fraction: float = DEFAULT_TEST_FRACTION
    label_names: tuple[str, ...] = ()
    default_label_names: tuple[str, ...] = ()
    ignored_names: tuple[str, ...] = ()
    feature_names: tuple[str, ...] | None = None
    image_size: tuple[int, int] | None = None
    channel_count: int | None = None

    def select_indices(self, y: np.ndarray) -> np.ndarray:
        if self.stratify:
            return select_subset(y, self.samples)
        return spread_indices(len(y), self.samples)

    def select_items(self, items: Sequence[Item], labels: Sequence[object]) -> list[Item]:
        return [items[index] for index in self.select_indices(np.array(labels))]

    def select_samples(self, x: np.ndarray, y: np.ndarray) -> LabelledSamples:
        if self.samples is None or self.samples >= len(x):
            return x, y
        indices = self.select_indices(y)
        return x[indices], y[indices]

    def select_split(self, keys: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Boolean [sample]: this split of a source that has none of its own."""
        if not self.holds_out and self.test_fraction is None:
            return np.ones(len(y), bool)
        if self.test_fraction == 1:
            return np.full(len(y), self.split == "test")
        is_test = select_test_samples(keys, y, self.test_fraction or self.default_test_fraction)
        return is_test == (self.split == "test")


def split_options(source: str) -> tuple[str, dict[str, str]]:
    """`LOCATION:frames=30,samples=1000` as the location and the options."""
    location, _, tail = source.rpartition(":")
    if not location or "=" not in tail or lexists(source):
        return source, {}
    pairs = (option.partition("=")[::2] for option in tail.lower().split(","))
    return location, {key.strip(): value.strip() for key, value in pairs}


def apply_options(request: SplitRequest, options: dict[str, str]) -> SplitRequest:
    """A source's own `options` override `request`, but the smaller sample count wins."""
    for key, value in options.items():
        is_count = re.fullmatch(_COUNT, value)
        real = float(value) if re.fullmatch(_REAL, value) else 0
        size = re.fullmatch(f"({_COUNT})(?:x({_COUNT}))?", value)
        if key == "samples" and is_count:
            request = replace(request, samples=min(int(value), request.samples or int(value)))
        elif key == "frames" and is_count and int(value) <= MAX_FRAMES:
            request = replace(request, frames=int(value))
        elif key == "clip" and is_count:
            request = replace(request, clip=int(value))
        elif key == "ms" and real:
            request = replace(request, ms=real)
        elif key == "test" and 0 < real <= 1:
            request = replace(request, test_fraction=real)
        elif key == "size" and size:
            request = replace(request, image_size=(int(size[1]), int(size[2] or size[1])))
        elif key == "label" and value:
            request = replace(request, label_names=tuple(value.split("+")))
        elif key == "ignore" and value:
            request = replace(request, ignored_names=tuple(value.split("+")))
        else:
            raise HwgenError(
                f"invalid option {key}={value}; samples, clip and frames (up to {MAX_FRAMES:,}) "
                "take 1 or more, ms a duration, test a fraction, size HEIGHTxWIDTH, and label "
                "and ignore column names"
            )
    return request

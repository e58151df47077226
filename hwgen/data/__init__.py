"""Data sets: by name, from their official files, or from users' own files and arrays."""

from hwgen.data.dataset import Dataset, DataSource
from hwgen.data.features import motion_features, speech_features
from hwgen.data.loading import (
    load_calibration_samples,
    load_dataset,
    load_test_split,
    load_train_split,
)
from hwgen.data.subsets import select_subset

__all__ = [
    "DataSource",
    "Dataset",
    "load_calibration_samples",
    "load_dataset",
    "load_test_split",
    "load_train_split",
    "motion_features",
    "select_subset",
    "speech_features",
]

"""The keys by which a sweep's journal recognises a run.

Stored journals hold these keys, so the hashed text is a stored format. It names options as users
do, and depends on no Python class or field order.
"""

import hashlib
import json
from collections.abc import Iterable

import numpy as np

from hwgen.data import Dataset
from hwgen.faults import parse_faults
from hwgen.training.layers import load_layers, serialize_layers
from hwgen.training.options import RECIPE_VERSION, TrainOptions

# The options of format version 1 in their stored order, with the defaults that they had then.
_VERSION1_OPTIONS = {
    "epochs": 10,
    "seed": 0,
    "samples": None,
    "validation": 0,
    "batch_size": None,
    "learning_rate": None,
    "shift": 0,
    "flip": False,
    "device": "auto",
    "model": "mlp",
    "mitigation": None,
    "encoder": None,
    "steps": None,
    "weight_bits": None,
    "membrane_bits": 8,
    "quick_epochs": 0,
    "overlap": None,
    "angle": None,
    "saliency_weight": None,
    "projection_weight": None,
    "rms": None,
    "normalise": None,
}


def hash_dataset(dataset: Dataset) -> str:
    digest = hashlib.sha256(f"({dataset.x_train.shape}, {dataset.temporal})".encode())
    for array in (dataset.x_train, dataset.y_train, dataset.x_test, dataset.y_test):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def compute_run_key(dataset_hash: str, faults: str, options: TrainOptions) -> str:
    """Covers all that decides a run's result, so a changed file makes a new run.

    Options at their defaults are left out, so adding an option to `train` changes no key.
    """
    values = options.model_dump(mode="json", exclude_defaults=True) | {"recipe": RECIPE_VERSION}
    return _hash_run(dataset_hash, faults, options, dict(sorted(values.items())))


def compute_version1_run_key(dataset_hash: str, faults: str, options: TrainOptions) -> str:
    """The key that version 1 gave the same command. With a newer option it matches no run."""
    values = _VERSION1_OPTIONS | options.model_dump(mode="json", exclude_defaults=True)
    return _hash_run(dataset_hash, faults, options, values)


def hash_faults(specs: Iterable[str]) -> str:
    text = json.dumps([(faults, _hash_map_file(faults)) for faults in specs])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _hash_map_file(faults: str) -> str | None:
    path = parse_faults(faults).path
    return hashlib.sha256(path.read_bytes()).hexdigest() if path else None


def _hash_run(dataset_hash: str, faults: str, options: TrainOptions, values: object) -> str:
    layers = f"[{', '.join(serialize_layers(load_layers(options.model)))}]"
    text = json.dumps([dataset_hash, faults, _hash_map_file(faults), layers, values])
    return hashlib.sha256(text.encode()).hexdigest()[:16]

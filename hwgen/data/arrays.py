"""Users' own arrays: in Python, in an .npz file or in a CSV file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hwgen.data.dataset import LabelledSamples
from hwgen.data.request import SplitRequest
from hwgen.errors import HwgenError
from hwgen_host.inputs.arrays import list_array_names, read_arrays
from hwgen_host.pipeline.samples import get_value_range, is_channels_last

# Enough leading values to order samples that differ.
_MAX_SORT_KEYS = 64


def to_array(values: object) -> np.ndarray:
    """An array from an array, a list, a pandas object or a torch tensor."""
    if detach := getattr(values, "detach", None):
        values = detach().cpu()
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError) as error:
        raise HwgenError(f"data must hold rectangular arrays: {error}") from error


def unpack_arrays(source: Sequence[object]) -> list[LabelledSamples]:
    """The (x, y) pairs in `source`: one, or the training pair and the test pair."""
    items = list(source)
    if len(items) == 2 and all(isinstance(item, tuple) and len(item) == 2 for item in items):
        items = [array for pair in items if isinstance(pair, tuple) for array in pair]
    if len(items) not in (2, 4):
        raise HwgenError("data must be (x, y) or ((x_train, y_train), (x_test, y_test))")
    arrays = list(map(to_array, items))
    pairs = list(zip(arrays[::2], arrays[1::2], strict=True))
    for x, y in pairs:
        check_pair(x, y, "x", "y")
    return pairs


def check_pair(x: np.ndarray, y: np.ndarray, x_name: str, y_name: str) -> None:
    if not 2 <= x.ndim <= 5 or not x.size:
        raise HwgenError(f"{x_name} needs 2 to 5 axes, samples first, not shape {x.shape}")
    if y.shape[:1] != x.shape[:1] or not y.size:
        raise HwgenError(f"{y_name} needs {len(x)} labels, not shape {y.shape}")
    get_value_range(x)
    if y.dtype.kind not in "biufUS" or (y.dtype.kind == "f" and not np.isfinite(y).all()):
        raise HwgenError(f"{y_name} must hold finite numbers or strings")


def select_pair(pairs: list[LabelledSamples], request: SplitRequest) -> LabelledSamples:
    """The requested samples of a training and a test pair, or of one pair with no split."""
    if len(pairs) == 2:
        return request.select_samples(*pairs[request.split == "test"])
    x, y = pairs[0]
    rows = x.reshape(len(x), -1)
    in_split = request.select_split(rows[:, :: -(-rows.shape[1] // _MAX_SORT_KEYS)], y)
    return request.select_samples(x[in_split], y[in_split])


def is_temporal_npz(path: Path) -> bool | None:
    """The file's `temporal` flag, if it has one."""
    if "temporal" not in list_array_names(path):
        return None
    return bool(read_arrays(path, ["temporal"])[0].all())


def read_npz(path: Path, request: SplitRequest) -> LabelledSamples:
    """`x_train` and `y_train`, `x_test` and `y_test`, or a split of `x` and `y`."""
    is_split = "x" not in list_array_names(path)
    x_name, y_name = (f"{axis}_{request.split}" if is_split else axis for axis in "xy")
    (x,), (y,) = read_arrays(path, [x_name]), read_arrays(path, [y_name], allow_strings=True)
    check_pair(x, y, f"{path}: {x_name}", f"{path}: {y_name}")
    return request.select_samples(x, y) if is_split else select_pair([(x, y)], request)


def to_dataset_layout(x: np.ndarray, temporal: bool) -> np.ndarray:
    """`x` as `Dataset` holds it: in a compact dtype, and unless `temporal`, channels first."""
    if x.dtype.kind != "f":
        x = x.astype(np.uint8, copy=False) if x.min() >= 0 and x.max() <= 255 else x
    elif max(float(x.max()), -float(x.min())) > float(np.finfo(np.float32).max):
        raise HwgenError("the samples hold values too large for float32")
    # A feature may be a small variation on a large offset, which float32 would erase.
    elif x.dtype != np.float64 or x.ndim > 2 + temporal:
        x = x.astype(np.float32, copy=False)
    if temporal:
        return x
    if is_channels_last(x.shape[1:]):
        return np.ascontiguousarray(np.moveaxis(x, 3, 1))
    return x.reshape(len(x), *(1,) * (4 - x.ndim), *x.shape[1:])

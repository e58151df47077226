"""Opening a data source: finding its format, and reading one split of it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from hwgen.data import arrays, events, images, sequences
from hwgen.data.dataset import Dataset, DataSource, LabelledSamples
from hwgen.data.downloads import DOWNLOADS, fetch_dataset
from hwgen.data.files import FileIndex
from hwgen.data.image_directories import CLASS_IMAGE_PATTERN, read_image_directory
from hwgen.data.request import SplitRequest, apply_options, split_options
from hwgen.errors import HwgenError
from hwgen_host.inputs.feature_tables import TABLE_SUFFIXES, FeatureTable, read_feature_table
from hwgen_host.inputs.inference import narrow_samples

SAMPLE_PATH = Path(__file__).with_name("sample.npz")
ARRAYS_NAME = "arrays"

_EVENT_OPTIONS = ("frames", "ms", "clip")


@dataclass(frozen=True)
class _DatasetFormat:
    signature: str  # a pattern for the end of a path that only this format has
    read: Callable[[FileIndex, SplitRequest], LabelledSamples]
    options: tuple[str, ...] = ()


_FORMATS = {
    "MNIST": _DatasetFormat(images.IDX_FILE, images.read_idx),
    "CIFAR-10": _DatasetFormat(images.CIFAR10_FILE, images.read_cifar10),
    "CIFAR-100": _DatasetFormat(images.CIFAR100_FILE, images.read_cifar100),
    "Tiny-ImageNet": _DatasetFormat(images.TINY_IMAGENET_FILE, images.read_tiny_imagenet),
    "HAPT": _DatasetFormat(sequences.HAPT_FILE, sequences.read_hapt),
    "UCI-HAR": _DatasetFormat(sequences.HAR_FILE, sequences.read_har),
    "FSDD": _DatasetFormat(sequences.FSDD_FILE, sequences.read_fsdd),
    "AudioMNIST": _DatasetFormat(sequences.AUDIO_MNIST_FILE, sequences.read_audio_mnist),
    "N-MNIST": _DatasetFormat(events.NMNIST_FILE, events.read_nmnist, _EVENT_OPTIONS),
    "SHD": _DatasetFormat(events.SHD_FILE, events.read_shd, _EVENT_OPTIONS),
}
_IMAGE_DIRECTORY = _DatasetFormat(CLASS_IMAGE_PATTERN, read_image_directory, ("test", "size"))


@dataclass(frozen=True)
class OpenSource:
    """`temporal` is None where only the number of axes can tell."""

    name: str
    request: SplitRequest
    reader: Callable[[SplitRequest], LabelledSamples]
    temporal: bool | None = False
    feature_names: tuple[str, ...] | None = None
    label_names: tuple[str, ...] | None = None

    def read_split(self, request: SplitRequest) -> LabelledSamples:
        """Samples in the source's own layout, and its own labels."""
        x, y = self.reader(request)
        if not len(x):
            raise HwgenError(f"{self.name} has no {request.split} samples")
        return x, y


def get_dataset_name(source: DataSource) -> str:
    """What a model records of its data: a built-in name, or the last component of a path."""
    if not isinstance(source, str | Path):
        return source.name if isinstance(source, Dataset) else ARRAYS_NAME
    location = split_options(str(source))[0]
    built_in = {name.replace("-", ""): name for name in ("sample", *DOWNLOADS)}
    name = built_in.get(re.sub("[-_]", "", location.lower()))
    return name or Path(location).expanduser().resolve().name


@contextmanager
def open_source(source: object, request: SplitRequest) -> Iterator[OpenSource]:
    """Open anything but a `Dataset`. The result's `request` includes the source's options."""
    if isinstance(source, tuple | list):
        reader = partial(arrays.select_pair, arrays.unpack_arrays(source))
        yield OpenSource(ARRAYS_NAME, request, reader, temporal=None)
        return
    if not isinstance(source, str | Path):
        raise HwgenError(f"data must be a name, a path or (x, y), not {type(source).__name__}")
    location, options = split_options(str(source))
    name, request = get_dataset_name(source), apply_options(request, options)
    path = _resolve_location(location, name)
    if path.suffix.lower() == ".npz":
        _check_options(source, options, ("test",))
        reader = partial(arrays.read_npz, path)
        yield OpenSource(name, request, reader, arrays.is_temporal_npz(path))
    elif table_paths := _find_tables(path):
        _check_options(source, options, ("test", "label", "ignore"))
        yield _open_tables(name, table_paths, request)
    else:
        with FileIndex(path) as files:
            dataset_format = _find_format(files)
            _check_options(source, options, dataset_format.options)
            temporal = dataset_format.options == _EVENT_OPTIONS
            yield OpenSource(name, request, partial(dataset_format.read, files), temporal)


def _resolve_location(location: str, name: str) -> Path:
    if location.lower() == "sample":
        return SAMPLE_PATH
    if location and Path(location).expanduser().exists():
        return Path(location).expanduser().absolute()
    if name in DOWNLOADS and location and Path(location).name == location:
        return fetch_dataset(name)
    raise HwgenError(
        f"no data set {location!r}; give sample, {', '.join(DOWNLOADS)}, a directory, "
        "an .npz file or a CSV file"
    )


def _check_options(source: object, options: dict[str, str], supported: tuple[str, ...]) -> None:
    if unsupported := [key for key in options if key not in ("samples", *supported)]:
        applies_to = {"test": "data with no test split", "size": "image files"}
        applies_to |= dict.fromkeys(_EVENT_OPTIONS, "event recordings")
        key = unsupported[0]
        raise HwgenError(f"{source}: {key} applies to {applies_to.get(key, 'CSV files')} only")


def _find_tables(path: Path) -> list[Path]:
    """A CSV file, or a directory's train.csv and test.csv."""
    if path.is_file():
        return [path] if path.suffix.lower() in TABLE_SUFFIXES else []
    paths = [path / "train.csv", path / "test.csv"]
    return paths if all(table.is_file() for table in paths) else []


def _open_tables(name: str, paths: list[Path], request: SplitRequest) -> OpenSource:
    @cache
    def read_table(path: Path) -> FeatureTable:
        feature_names = request.feature_names if path == paths[0] else first_table.feature_names
        return read_feature_table(
            path,
            feature_names=feature_names,
            label_names=request.label_names,
            default_label_names=request.default_label_names,
            ignored_names=request.ignored_names,
        )

    def read_split(split_request: SplitRequest) -> LabelledSamples:
        table = read_table(paths[-1] if split_request.split == "test" else paths[0])
        assert table.labels is not None
        x, y = narrow_samples(table.features), table.labels
        if len(paths) == 2:
            return split_request.select_samples(x, y)
        if table.is_test is not None:
            in_split = table.is_test == (split_request.split == "test")
        else:
            # In order of name, so that the split does not depend on the order of the columns.
            key_columns = np.argsort(table.feature_names or np.arange(x.shape[1]))
            in_split = split_request.select_split(x[:, key_columns], y)
        return split_request.select_samples(x[in_split], y[in_split])

    first_table = read_table(paths[0])
    return OpenSource(
        name,
        request,
        read_split,
        feature_names=first_table.feature_names,
        label_names=first_table.label_names,
    )


def _find_format(files: FileIndex) -> _DatasetFormat:
    def list_formats() -> list[str]:
        return [name for name, entry in _FORMATS.items() if files.find_matches(entry.signature)]

    if not (names := list_formats()):
        files.open_archives()
        names = list_formats()
    if len(names) > 1:
        raise HwgenError(f"{files.root} holds {' and '.join(names)}; name one data set's directory")
    if names:
        return _FORMATS[names[0]]
    if files.find_matches(images.PICKLED_CIFAR_FILE):
        raise HwgenError(
            f"{files.root} is CIFAR's Python version, a pickle, which could run code; "
            "use its binary version, or the name cifar10 or cifar100"
        )
    if files.find_matches(_IMAGE_DIRECTORY.signature):
        return _IMAGE_DIRECTORY
    raise HwgenError(
        f"{files.root} is no .npz or CSV file, and has neither images by class, nor train.csv and "
        f"test.csv, nor files of {', '.join(_FORMATS)}"
    )

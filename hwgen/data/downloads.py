"""Data sets that are fetched by name, once, and checked against their published digests."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from hwgen.errors import HwgenError

CACHE_VARIABLE = "HWGEN_DATA"


@dataclass(frozen=True)
class Download:
    url: str
    md5: dict[str, str]  # by file name


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    ),
}


def fetch_dataset(name: str) -> Path:
    """The directory of `name`'s files. A missing or changed file is downloaded again."""
    import pooch

    download = DOWNLOADS[name]
    cache = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_path("hwgen") / "data"
    directory = Path(cache) / name
    registry = {file: f"md5:{digest}" for file, digest in download.md5.items()}
    downloader = pooch.create(directory, download.url, registry=registry)
    for file in registry:
        try:
            downloader.fetch(file, progressbar=sys.stderr.isatty())
        except ValueError as error:
            raise HwgenError(
                f"{download.url}{file} does not match its checksum, and was not kept; "
                "try again, or give a directory of the official files"
            ) from error
        except OSError as error:
            raise HwgenError(
                f"cannot fetch {download.url}{file} ({type(error).__name__}); "
                f"put it in {directory}, or give a directory of the official files"
            ) from error
    return directory

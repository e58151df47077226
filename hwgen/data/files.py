"""The files of a data set, in a directory or in archives."""

import gzip
import itertools
import os
import re
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from hwgen.errors import HwgenError
from hwgen_host.inputs.checks import check_size, wrap_read_errors

MAX_FILES = 1_000_000

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class FileIndex(ExitStack):
    """Files by their path below `root`, without any `.gz` suffix. Nothing is unpacked to disk."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._readers: dict[str, tuple[str, Callable[[], bytes]]] = {}
        self._archives: list[Path] = []
        for path in _list_files(root):
            if path.name.lower().endswith((".zip", *_TAR_SUFFIXES)):
                self._archives.append(path)
            else:
                self._add_file(path.relative_to(root.parent).as_posix(), partial(_read_file, path))

    def open_archives(self) -> None:
        """Add the members of the archives below `root`."""
        for path in self._archives:
            with wrap_read_errors(path):
                if path.suffix.lower() == ".zip":
                    self._add_zip(path)
                else:
                    self._add_tar(path)

    def find_matches(self, pattern: str) -> list[re.Match[str]]:
        """The paths that end in `pattern`, in any letter case, sorted."""
        suffix_pattern = re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE)
        return [match for name in sorted(self._readers) if (match := suffix_pattern.search(name))]

    def find_file(self, name: str, pattern: str | None = None) -> str:
        """The path of the one file called `name`, or that ends in `pattern`."""
        paths = [match.string for match in self.find_matches(pattern or re.escape(name))]
        if not paths:
            raise HwgenError(f"{self.root} lacks {name}")
        if len(paths) > 1:
            raise HwgenError(f"{self.root} holds {paths[0]} and {paths[1]}; name one data set")
        return paths[0]

    def read_bytes(self, path: str) -> bytes:
        stored_path, read = self._readers[path]
        with wrap_read_errors(stored_path):
            return read()

    def _add_file(self, stored_path: str, read: Callable[..., bytes]) -> None:
        # macOS puts a "._" metadata file beside each file that it archives.
        if not PurePosixPath(stored_path).name.startswith("._"):
            self._readers.setdefault(stored_path.removesuffix(".gz"), (stored_path, read))

    def _add_zip(self, path: Path) -> None:
        archive = self.enter_context(zipfile.ZipFile(path))
        check_size(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            self._add_file(name, partial(_read_zip_member, archive, name))

    def _add_tar(self, path: Path) -> None:
        # A compressed tar has no index, so one pass reads it all.
        byte_count = 0
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                byte_count += member.size
                check_size(path, byte_count)
                _check_file_count(path, count)
                if member.isfile() and (stream := archive.extractfile(member)):
                    content = _read_stream(member.name, stream)
                    self._add_file(member.name, partial(bytes, content))


def _list_files(root: Path) -> list[Path]:
    # Unlike `rglob`, this enters linked directories, whose classes would otherwise be missing.
    tree = os.walk(root, followlinks=True)
    entries = (Path(parent, name) for parent, names, files in tree for name in names + files)
    paths = [root] if root.is_file() else list(itertools.islice(entries, MAX_FILES + 1))
    _check_file_count(root, len(paths))
    return sorted((path for path in paths if path.is_file()), key=str)


def _check_file_count(root: Path, count: int) -> None:
    if count > MAX_FILES:
        raise HwgenError(
            f"{root} holds over {MAX_FILES:,} files; name the data set's own directory"
        )


def _read_file(path: Path) -> bytes:
    return _read_stream(path.name, path.open("rb"))


def _read_zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    return _read_stream(name, archive.open(name))


def _read_stream(name: str, file: IO[bytes]) -> bytes:
    with file:
        stream = gzip.open(file) if name.endswith(".gz") else file  # noqa: SIM115
        chunks, size = [], 0
        while chunk := stream.read(1 << 26):
            chunks.append(chunk)
            size += len(chunk)
            check_size(name, size)
        return b"".join(chunks)

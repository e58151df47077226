"""Output checks and atomic writes, so that no command loses a user's file."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hwgen_common.errors import HwgenError

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
_MAX_HEADER_BYTES = 1 << 24
# Copying a directory gives its files slightly different modification times.
_MTIME_TOLERANCE_SECONDS = 2
_MANIFEST_NAME = "manifest.json"
_JOURNAL_NAME = "journal"

# Generated file name, relative to the directory, to its `compute_file_hash`, or None if unknown.
GeneratedFiles = Mapping[str, str | None]


@dataclass(frozen=True)
class FileType:
    """A type of output file. `matches` recognises an existing one by its content."""

    description: str
    matches: Callable[[Path], bool]


def _read_prefix(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


def _is_model_file(path: Path) -> bool:
    header_bytes = min(int.from_bytes(_read_prefix(path, 8), "little"), _MAX_HEADER_BYTES)
    return b'"__metadata__":{"hwgen":' in _read_prefix(path, 8 + header_bytes)


def _is_nir_file(path: Path) -> bool:
    import h5py

    with h5py.File(path) as file:
        return "node" in file and "version" in file


def _is_scores_file(path: Path) -> bool:
    pattern = rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, \d+\)"
    return re.match(pattern, _read_prefix(path, 128), re.DOTALL) is not None


MODEL_FILE_TYPE = FileType("an hwgen model", _is_model_file)
NIR_FILE_TYPE = FileType("a NIR graph", _is_nir_file)
SCORES_FILE_TYPE = FileType("a float32 [sample, class] array", _is_scores_file)
HTML_FILE_TYPE = FileType(
    "an HTML page", lambda path: _read_prefix(path, 14).lower() == b"<!doctype html"
)


def create_csv_file_type(description: str, header: Sequence[str]) -> FileType:
    """CSV files whose first line is exactly `header`. A user's extra column makes another type."""
    expected = ",".join(header).encode()
    return FileType(
        description, lambda path: _read_prefix(path, len(expected) + 1).rstrip() == expected
    )


def create_npz_file_type(description: str, name_pattern: str) -> FileType:
    """.npz files in which every array name matches the regular expression `name_pattern`."""

    def matches(path: Path) -> bool:
        with zipfile.ZipFile(path) as archive:
            return all(re.fullmatch(rf"(?:{name_pattern})\.npy", n) for n in archive.namelist())

    return FileType(description, matches)


def create_json_file_type(description: str, keys: Collection[str]) -> FileType:
    """JSON objects that have all of `keys`."""

    def matches(path: Path) -> bool:
        document = json.loads(_read_prefix(path, _MAX_HEADER_BYTES))
        return isinstance(document, dict) and all(key in document for key in keys)

    return FileType(description, matches)


def check_output_file(
    path: Path, file_type: FileType | None = None, inputs: Iterable[object] = ()
) -> None:
    """Refuse a `path` that is not writable, is one of `inputs`, or holds another `file_type`.

    Call it before slow work. `inputs` are the command's arguments: a string may end in
    `:options`, and an entry that names no file is ignored.
    """
    if path.is_dir():
        raise HwgenError(f"{path} is a directory; give the name of a file")
    if path.exists():
        if not path.is_file():
            raise HwgenError(f"{path} is not a regular file; give the name of a file")
        if any(map(path.samefile, _list_input_files(inputs))):
            raise HwgenError(f"{path} is an input of this command; choose another output path")
        if file_type and path.stat().st_size and not _has_type(path, file_type):
            raise HwgenError(
                f"{path} exists and is not {file_type.description}; "
                "move it, or choose another output path"
            )
    parent = path.resolve().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise HwgenError(f"cannot write {path}: {error.strerror}") from error


def compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert a full disk, an exceeded quota or an I/O error to one line that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _WRITE_ERRNOS:
            raise
        raise HwgenError(f"cannot write {path}: {os.strerror(error.errno)}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    check_output_file(path)
    with wrap_write_errors(path), _lock_staging_directory(path) as staging_directory:
        _clear_directory(staging_directory)
        temporary_path = staging_directory / path.name
        yield temporary_path
        temporary_path.replace(path.resolve())


def write_bytes_atomically(path: Path, content: bytes | memoryview) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def write_directory_atomically(
    path: Path,
    *,
    read_generated_files: Callable[[Path], GeneratedFiles],
    force: bool = False,
) -> Iterator[Path]:
    """Yield an empty directory, whose files go to `path` if the block succeeds.

    `read_generated_files(path)` lists what an earlier run wrote. Those files are replaced or
    removed, but one that was edited since is refused unless `force` is set. Every other file is
    the user's, and is never touched. Concurrent writers of one `path` run one after the other.
    """
    if path.exists() and not path.is_dir():
        raise HwgenError(f"{path} is a file; give the name of a directory")
    with wrap_write_errors(path), _lock_staging_directory(path) as staging_directory:
        _apply_journal(staging_directory, path, force=force)
        _clear_directory(staging_directory)
        new_directory = staging_directory / "new"
        new_directory.mkdir()
        yield new_directory
        if not path.exists():
            new_directory.rename(path.resolve())
            return
        generated = read_generated_files(path)
        new_names = _list_files(new_directory)
        _check_user_files(path, new_names, generated)
        if not force:
            _check_edited_files(path, new_directory, generated)
        journal = staging_directory / "journal.partial"
        versions = {name: _get_file_version(path / name) for name in {*generated, *new_names}}
        removed_names = sorted(set(generated).difference(new_names))
        journal.write_text(json.dumps({"removed": removed_names, "versions": versions}))
        journal.rename(staging_directory / _JOURNAL_NAME)
        try:
            _apply_journal(staging_directory, path)
        except KeyboardInterrupt:
            _apply_journal(staging_directory, path)
            raise


def complete_interrupted_write(path: Path) -> None:
    """Finish the renames of a `write_directory_atomically` that was killed, or wait for them."""
    if not os.path.lexists(_get_staging_directory(path) / _JOURNAL_NAME):
        return
    try:
        with _lock_staging_directory(path) as staging_directory:
            _apply_journal(staging_directory, path)
    except OSError as error:
        raise HwgenError(
            f"cannot complete the interrupted build of {path}: {error.strerror}"
        ) from error


def _has_type(path: Path, file_type: FileType) -> bool:
    with suppress(OSError, ValueError, RecursionError, zipfile.BadZipFile):
        return file_type.matches(path)
    return False


def _list_input_files(inputs: Iterable[object]) -> Iterator[str]:
    for argument in inputs:
        if isinstance(argument, str | Path):
            parts = str(argument).split(":")
            prefixes = (":".join(parts[: count + 1]) for count in range(len(parts)))
            # Unlike pathlib's, these two raise on no malformed name.
            yield from filter(os.path.isfile, map(os.path.expanduser, prefixes))


def _list_files(directory: Path) -> list[str]:
    files = (file for file in directory.rglob("*") if file.is_file())
    return sorted(file.relative_to(directory).as_posix() for file in files)


def _check_user_files(directory: Path, new_names: list[str], generated: GeneratedFiles) -> None:
    for name in new_names:
        target = directory / name
        conflicts = [directory / p for p in Path(name).parents if (directory / p).is_file()]
        if target.is_dir() or (name not in generated and os.path.lexists(target)):
            conflicts.append(target)
        if conflicts:
            raise HwgenError(
                f"{conflicts[0]} is not listed as hwgen's; move it, or choose another directory"
            )


def _check_edited_files(directory: Path, new_directory: Path, generated: GeneratedFiles) -> None:
    def is_edited(name: str, recorded_hash: str | None) -> bool:
        file, replacement = directory / name, new_directory / name
        if name == _MANIFEST_NAME or not file.is_file():
            return False
        file_hash = compute_file_hash(file)
        if replacement.is_file() and file_hash == compute_file_hash(replacement):
            return False
        if recorded_hash is not None:
            return file_hash != recorded_hash
        # A version-1 manifest has no hashes, but it was written after every other file.
        manifest_mtime = (directory / _MANIFEST_NAME).stat().st_mtime
        return file.stat().st_mtime > manifest_mtime + _MTIME_TOLERANCE_SECONDS

    if edited := sorted(name for name in generated if is_edited(name, generated[name])):
        raise HwgenError(
            f"{directory} has generated files that were edited: {', '.join(edited)}; "
            "move them, choose another directory, or set force to overwrite them"
        )


def _get_file_version(path: Path) -> str | None:
    """A value that every edit of `path` changes, or None if it is no file."""
    return f"{path.stat().st_mtime_ns}/{path.stat().st_size}" if path.is_file() else None


def _apply_journal(staging_directory: Path, directory: Path, *, force: bool = False) -> None:
    """Move the staged files into `directory`, or complete the move of a killed writer.

    Updating in place keeps the user's files, and any shell whose working directory this is. The
    manifest is absent during the renames, so no reader accepts a mixture of two runs.
    """
    journal, new_directory = staging_directory / _JOURNAL_NAME, staging_directory / "new"
    if not journal.exists():
        return
    if directory.is_dir():
        entries, new_names = json.loads(journal.read_text()), _list_files(new_directory)
        edited = sorted(
            name
            for name in (*entries["removed"], *new_names)
            if _get_file_version(directory / name) not in (None, entries["versions"][name])
        )
        if edited and not force:
            raise HwgenError(
                f"{directory} has files that were edited after a build was interrupted: "
                f"{', '.join(edited)}; move them, or build with force set to overwrite them"
            )
        if (new_directory / _MANIFEST_NAME).exists():
            (directory / _MANIFEST_NAME).unlink(missing_ok=True)
        for name in entries["removed"]:
            if (directory / name).resolve().is_relative_to(directory.resolve()):
                (directory / name).unlink(missing_ok=True)
        for name in sorted(new_names, key=_MANIFEST_NAME.__eq__):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (new_directory / name).replace(directory / name)
    journal.unlink()


def _clear_directory(directory: Path) -> None:
    for entry in directory.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _get_staging_directory(path: Path) -> Path:
    """A sibling of `path`, because a rename is atomic only within one file system.

    Its name depends only on `path`, so the next command finds whatever a killed writer left.
    """
    target = path.resolve()
    return target.parent / f".hwgen-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"


@contextmanager
def _lock_staging_directory(path: Path) -> Iterator[Path]:
    """Yield the staging directory of `path` under an exclusive lock, and remove it afterwards."""
    staging_directory = _get_staging_directory(path)
    descriptor = _acquire_directory_lock(staging_directory)
    try:
        yield staging_directory
    finally:
        if not (staging_directory / _JOURNAL_NAME).is_file() or path.is_file():
            shutil.rmtree(staging_directory, ignore_errors=True)
        # A forked child may share the descriptor, so closing alone would keep the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _acquire_directory_lock(directory: Path) -> int:
    while True:
        # The previous holder removes the directory, before or while this process waits for it.
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
        try:
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), directory.stat()):
                return descriptor
        os.close(descriptor)

"""Keyed tasks on local cores or a Dask cluster, with a journal from which a killed run resumes."""

import json
import os
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, as_completed
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import filelock
import loky
import psutil
from tqdm import tqdm

from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_common.files import check_output_file, wrap_write_errors
from hwgen_common.formats.versioning import Document, VersionedFormat

JOURNAL_FILE = "journal.jsonl"
MAX_JOBS = 1024
_CONNECT_TIMEOUT_SECONDS = 10
_SCATTER_TIMEOUT_SECONDS = 600
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DIRECTORY_HINT = "choose another output directory"
_RESUME_HINT = "Finished tasks are kept: run the same command again"

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Json = Any
Results = Generator[tuple[str, Json], None, None]


def _migrate_version_1(header: Document) -> Document:
    """A version-1 sweep was tied to the package version, which its runs' keys now replace."""
    header["settings"].pop("version", None)
    return header


JOURNAL_FORMAT = VersionedFormat([_migrate_version_1])


class Journal:
    """A line of settings, then one line per finished task. Open one with `open_journal`."""

    def __init__(self, file: BinaryIO, results: dict[str, Json]) -> None:
        self._file = file
        self.results = results

    def record_result(self, key: str, result: Json) -> None:
        line = json.dumps([key, result], separators=(",", ":"))
        _append_line(self._file, line)
        # Parsed back, so that a fresh run and a resumed one see the same types.
        self.results[key] = json.loads(line)[1]


@contextmanager
def open_journal(
    directory: Path,
    settings: Mapping[str, Json],
    *,
    outputs: Collection[str] = (),
    inputs: Collection[object] = (),
) -> Iterator[Journal]:
    """Lock `directory` for one run, and refuse it if it holds results of other `settings`.

    `settings` names all that a result depends on besides its key. `outputs` are the files that
    the caller will write there: in a directory with no journal they are the user's own, and none
    may be one of the command's `inputs`.
    """
    if directory.exists() and not directory.is_dir():
        raise HwgenError(f"{directory} is a file; give the name of a directory")
    path = directory / JOURNAL_FILE
    for name in (JOURNAL_FILE, *outputs):
        check_output_file(directory / name, inputs=inputs)
        if (directory / name).exists() and not path.exists():
            raise HwgenError(f"{directory / name} is not from this command; {_DIRECTORY_HINT}")
    header = json.dumps({"format_version": JOURNAL_FORMAT.version, "settings": dict(settings)})
    with _lock_directory(directory), path.open("a+b") as file:
        stored_settings, results, length = _parse_journal(path)
        if results:
            _check_settings(directory, stored_settings, json.loads(header)["settings"])
        file.truncate(length if results else 0)
        if not results:
            _append_line(file, header)
        yield Journal(file, results)


def read_journal_settings(directory: Path) -> Document:
    """The settings of the run in `directory`, or an empty mapping if it has no journal."""
    path = directory / JOURNAL_FILE
    return _parse_journal(path)[0] if path.is_file() else {}


def check_workers(jobs: int | None, cluster: str | None) -> None:
    """Refuse invalid `jobs` and `cluster`. Call it before slow work."""
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise HwgenError(f"jobs must be 1 to {MAX_JOBS}, not {jobs}")
    if jobs is not None and cluster is not None:
        raise HwgenError(f"jobs={jobs} and cluster={cluster} exclude each other; give one")


def run_tasks(
    work: Callable[[Shared, Task], Json],
    tasks: Mapping[str, Task],
    journal: Journal,
    *,
    shared: Shared,
    jobs: int | None = None,
    cluster: str | None = None,
    label: str = "tasks",
) -> dict[str, Json]:
    """Run `work(shared, task)` for each task that the journal lacks, and return all results.

    `work` is a module-level function that returns JSON. `shared` is sent to each worker once.
    `jobs` defaults to the number of cores, and one job runs in this process. `cluster` is the
    address of a Dask scheduler whose workers have hwgen. A task's exception ends the run.
    """
    check_workers(jobs, cluster)
    pending = {key: task for key, task in tasks.items() if key not in journal.results}
    worker_count = min(jobs or loky.cpu_count(), len(pending))
    if cluster is not None and pending:
        finished = _run_on_cluster(work, shared, pending, cluster)
    elif worker_count > 1:
        finished = _run_in_processes(work, shared, pending, worker_count)
    else:
        finished = ((key, work(shared, task)) for key, task in pending.items())
    with closing(finished):
        for key, result in progress(finished, label, total=len(pending)):
            journal.record_result(key, result)
    return {key: journal.results[key] for key in tasks}


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise HwgenError(f"another run is using {directory}; wait, or {_DIRECTORY_HINT}") from None
    with lock:
        yield


def _append_line(file: BinaryIO, line: str) -> None:
    with wrap_write_errors(Path(file.name)):
        file.write(f"{line}\n".encode())
        file.flush()
        os.fsync(file.fileno())


def _parse_journal(path: Path) -> tuple[Document, dict[str, Json], int]:
    """The settings, the results, and the length in bytes of the complete lines."""
    # Whatever follows the last newline is a line that a kill truncated.
    *lines, _ = path.read_bytes().split(b"\n")
    if not lines:
        return {}, {}, 0
    try:
        dict(json.loads(lines[0])["settings"])
        settings = JOURNAL_FORMAT.parse_document(lines[0], path)["settings"]
        return settings, dict(map(json.loads, lines[1:])), sum(map(len, lines)) + len(lines)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise HwgenError(f"{path} is damaged, or not hwgen's; {_DIRECTORY_HINT}") from error


def _check_settings(directory: Path, stored: Document, settings: Document) -> None:
    for name in settings | stored:
        if stored.get(name) != settings.get(name):
            raise HwgenError(
                f"{directory} holds a run with {name} = {stored.get(name)}, and this one has "
                f"{settings.get(name)}; {_DIRECTORY_HINT}, or delete that one"
            )


def _run_in_processes(
    work: Callable[[Shared, Task], Json],
    shared: Shared,
    tasks: Mapping[str, Task],
    worker_count: int,
) -> Results:
    threads = str(max(1, loky.cpu_count() // worker_count))
    # Unlike multiprocessing, loky neither forks torch's threads nor runs the user's script again.
    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=_start_worker,
        initargs=(os.getpid(), shared),
        env={name: os.environ.get(name, threads) for name in _THREAD_VARIABLES},
    )
    try:
        keys = {pool.submit(_run_in_worker, work, task): key for key, task in tasks.items()}
        for future in as_completed(keys):
            yield keys[future], future.result()
    except BrokenExecutor as error:
        raise HwgenError(
            f"a worker died, perhaps out of memory. {_RESUME_HINT}, with fewer jobs"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


_worker_shared: object = None


def _start_worker(parent_pid: int, shared: object) -> None:
    global _worker_shared
    _worker_shared = shared
    # tqdm's own lock is a semaphore, which Python reports as leaked when the worker is killed.
    tqdm.set_lock(threading.RLock())

    def exit_with_parent() -> None:
        try:
            psutil.Process(parent_pid).wait()
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_worker(work: Callable[..., Json], task: object) -> Json:
    return work(_worker_shared, task)


def _run_on_cluster(
    work: Callable[[Shared, Task], Json], shared: Shared, tasks: Mapping[str, Task], address: str
) -> Results:
    import distributed  # importing it takes a second, which local runs avoid

    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HwgenError(
            f"no Dask scheduler answers at {address}; give its address, as tcp://HOST:8786"
        ) from error
    with client:
        try:
            [remote_shared] = client.scatter(
                [shared], broadcast=True, hash=False, timeout=_SCATTER_TIMEOUT_SECONDS
            )
            keys = {
                client.submit(work, remote_shared, task, pure=False): key
                for key, task in tasks.items()
            }
            for future in distributed.as_completed(keys, loop=client.loop):
                yield keys.pop(future), future.result()
        except (distributed.KilledWorker, CancelledError, TimeoutError) as error:
            raise HwgenError(
                f"the cluster at {address} lost its workers. {_RESUME_HINT}"
            ) from error

import os
import subprocess
import sys

import pytest

from hwgen.errors import HwgenError
from hwgen.experiments.executor import JOURNAL_FILE, open_journal, run_tasks
from support.tasks import log_and_square, scale_number

TASKS = {f"n{number}": number for number in range(6)}


def run_journaled(directory, work=scale_number, tasks=TASKS, settings=None, **options):
    with open_journal(directory, settings or {"factor": 2}, outputs=["rows.csv"]) as journal:
        return run_tasks(work, tasks, journal, **{"shared": 2, **options})


def get_values(results):
    return [result["value"] for result in results.values()]


@pytest.mark.parametrize("jobs", [1, 2])
def test_results_come_in_the_order_of_the_tasks(tmp_path, jobs):
    results = run_journaled(tmp_path, jobs=jobs)
    assert get_values(results) == [[0], [2], [4], [6], [8], [10]]
    assert (results["n0"]["process"] == os.getpid()) == (jobs == 1)


def test_a_dask_cluster_gives_the_same_results(tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **options) as cluster:
        results = run_journaled(tmp_path, cluster=cluster.scheduler_address)
        with pytest.raises(HwgenError, match="negative"):
            run_journaled(tmp_path, tasks={"bad": -1}, cluster=cluster.scheduler_address)
    assert get_values(results) == [[0], [2], [4], [6], [8], [10]]


def test_a_killed_run_resumes_with_only_the_unfinished_tasks(tmp_path):
    log = tmp_path / "log"
    log.touch()
    script = f"""
from pathlib import Path
from support.tasks import log_and_square
from hwgen.experiments.executor import open_journal, run_tasks
with open_journal(Path({str(tmp_path)!r}), {{"factor": 2}}) as journal:
    run_tasks(log_and_square, {TASKS}, journal, shared={str(log)!r}, jobs=1)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -9
    assert list(run_journaled(tmp_path, log_and_square, shared=log, jobs=1).values()) == [
        0,
        1,
        4,
        9,
        16,
        25,
    ]
    assert log.read_text().split() == ["0", "1", "2", "3", "3", "4", "5"]


def test_a_dead_worker_is_reported_and_the_run_resumes(tmp_path):
    log = tmp_path / "log"
    log.touch()
    with pytest.raises(HwgenError, match="worker died"):
        run_journaled(tmp_path, log_and_square, shared=log, jobs=2)
    assert list(run_journaled(tmp_path, log_and_square, shared=log, jobs=1).values()) == [
        0,
        1,
        4,
        9,
        16,
        25,
    ]


def test_a_journal_truncated_at_any_byte_resumes_to_the_same_file(tmp_path):
    run_journaled(tmp_path, jobs=1)
    complete = (tmp_path / JOURNAL_FILE).read_bytes()
    for size in range(0, len(complete), 7):
        (tmp_path / JOURNAL_FILE).write_bytes(complete[:size])
        run_journaled(tmp_path, jobs=1)
        assert (tmp_path / JOURNAL_FILE).read_bytes() == complete


def test_other_settings_are_refused_once_there_are_results(tmp_path):
    with pytest.raises(HwgenError, match="negative"):
        run_journaled(tmp_path, tasks={"bad": -1}, settings={"factor": 5})
    run_journaled(tmp_path, jobs=1)
    before = (tmp_path / JOURNAL_FILE).read_bytes()
    with pytest.raises(HwgenError, match="factor = 2, and this one has 3"):
        run_journaled(tmp_path, settings={"factor": 3})
    assert (tmp_path / JOURNAL_FILE).read_bytes() == before


@pytest.mark.parametrize("name", ["rows.csv", JOURNAL_FILE])
def test_a_users_own_file_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine\n")
    with pytest.raises(HwgenError, match="choose another output directory"):
        run_journaled(tmp_path)
    assert (tmp_path / name).read_text() == "mine\n"


def test_an_input_is_not_overwritten(tmp_path):
    run_journaled(tmp_path, jobs=1)
    (tmp_path / "rows.csv").write_text("mine\n")
    options = {"outputs": ["rows.csv"], "inputs": [tmp_path / "rows.csv"]}
    with pytest.raises(HwgenError, match="is an input"), open_journal(tmp_path, {}, **options):
        pass


def test_a_newer_journal_is_refused(tmp_path):
    (tmp_path / JOURNAL_FILE).write_text('{"format_version": 99, "settings": {}}\n')
    with pytest.raises(HwgenError, match="format version 99"):
        run_journaled(tmp_path)


def test_two_runs_cannot_share_a_directory(tmp_path):
    with open_journal(tmp_path, {}), pytest.raises(HwgenError, match="another run"):
        run_journaled(tmp_path)


@pytest.mark.parametrize("options", [{"jobs": 0}, {"jobs": 2, "cluster": "tcp://127.0.0.1:1"}])
def test_invalid_workers_are_refused(tmp_path, options):
    with pytest.raises(HwgenError, match="jobs"):
        run_journaled(tmp_path, **options)


def test_workers_that_show_progress_leave_no_warning(tmp_path):
    options = ["--model", "mlp:784-4-10", "--epochs", "1", "--samples", "100", "--jobs", "2"]
    command = [sys.executable, "-m", "hwgen", "sweep", "-o", tmp_path, *options]
    assert (
        "leaked" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )

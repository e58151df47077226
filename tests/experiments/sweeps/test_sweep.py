import csv
import json

import distributed
import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

import hwgen
from hwgen.cli.sweep import command, split_list
from hwgen.data import load_dataset
from hwgen.errors import HwgenError
from hwgen.experiments.sweeps.plot import group_lines
from hwgen.experiments.sweeps.results import compute_interval
from hwgen.experiments.sweeps.runs import _UNSEEN_SEED_STRIDE

SMALL_OPTIONS = {"model": "mlp:49-16-10", "epochs": 1}


@pytest.fixture
def data(tmp_path):
    sample = load_dataset("sample")
    arrays = {
        name: getattr(sample, name)[:200] for name in ("x_train", "y_train", "x_test", "y_test")
    }
    small = {name: a[..., ::4, ::4] if a.ndim > 1 else a for name, a in arrays.items()}
    np.savez(tmp_path / "small, $set.npz", **small)
    return tmp_path / "small, $set.npz"


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_each_run_equals_train_and_a_sweep_extends(data, tmp_path):
    out = tmp_path / "study"
    arguments = [
        "-o",
        out,
        "--data",
        data,
        "--model",
        SMALL_OPTIONS["model"],
        "--epochs",
        1,
        "--jobs",
        1,
    ]
    arguments += ["--mitigation", "none, Compensate", "--faults", "none,saf:0.2,0.5", "--seeds", 2]
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    rows, runs = json.loads(result.stdout)["rows"], read_rows(out / "runs.csv")
    assert (len(rows), len(runs)) == (6, 12)
    assert [float(row["accuracy"]) for row in read_rows(out / "sweep.csv")] == [
        r["accuracy"] for r in rows
    ]
    assert "95 % intervals" in (out / "sweep.svg").read_text()

    last = {"data": data, "faults": "saf:0.5", "mitigation": "compensate", **SMALL_OPTIONS}
    single = [hwgen.train(tmp_path / "single", seed=seed, **last).accuracy for seed in (0, 1)]
    assert [float(run["accuracy"]) for run in runs[-2:]] == single
    assert rows[-1]["accuracy"] == pytest.approx(np.mean(single))
    assert hwgen.evaluate(out / runs[-1]["model_file"], data=data).accuracy == single[1]

    assert hwgen.sweep(out, seeds=3, jobs=1, **last).trained == 1
    changed = dict(np.load(data))
    np.savez(data, **changed | {"y_test": changed["y_test"][::-1]})
    assert hwgen.sweep(out, seeds=1, jobs=1, **last).trained == 1


def test_unseen_maps_are_scored_without_training_again(data, tmp_path):
    out, options = tmp_path / "study", {"data": data, "faults": "saf:0.3", "seeds": 1, "jobs": 1}
    options |= SMALL_OPTIONS | {"resample_faults": [False, True]}
    assert hwgen.sweep(out, **options).trained == 2
    result = hwgen.sweep(out, unseen_faults=["saf:0.1", "saf:0.3"], unseen_maps=1, **options)
    assert (result.trained, len(result.rows)) == (0, 4)
    assert "unseen maps, calibrated" in (out / "sweep.svg").read_text()
    run = read_rows(out / "runs.csv")[1]
    assert (run["resample_faults"], run["unseen_faults"]) == ("False", "saf:0.3")
    scoring = {"data": data, "faults": f"saf:0.3:seed={_UNSEEN_SEED_STRIDE}"}
    for column, calibrate in (("unseen_accuracy", False), ("calibrated_accuracy", True)):
        expected = hwgen.evaluate(out / run["model_file"], calibrate=calibrate, **scoring).accuracy
        assert float(run[column]) == expected != float(run["accuracy"])


def test_a_regression_sweep_on_arrays_reports_the_error(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 4))
    options = {"model": "mlp:4-8-1", "epochs": 1, "spike_density": [0.1, 0.5], "task": "regression"}
    result = hwgen.sweep(tmp_path, data=(x, x[:, 0]), seeds=1, jobs=1, **options)
    assert [row["spike_density"] for row in result.rows] == [0.1, 0.5]
    assert all(row["rmse"] > 0 and "accuracy" not in row for row in result.rows)


def test_a_cluster_gives_the_same_rows(data, tmp_path):
    options = {"data": data, "faults": ["saf:0.1", "cef:0.1"], "seeds": 1, **SMALL_OPTIONS}
    settings = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": None,
        "processes": False,
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster:
        remote = hwgen.sweep(tmp_path / "remote", cluster=cluster.scheduler_address, **options)
    assert remote.rows == hwgen.sweep(tmp_path / "local", jobs=1, **options).rows


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mitigation": ["none", "hope"]}, "hope"),
        ({"faults": ["none", "saf:3"]}, "ratio"),
        ({"steps": [2, "two"]}, "steps"),
        ({"model": ["mlp:49-16-10", "mlp:50-10"]}, "50"),
        ({"faults": []}, "at least one"),
        ({"unseen_maps": 0}, "unseen_maps must be 1"),
        ({"seeds": 0}, "1 to 100,000 runs"),
    ],
)
def test_a_bad_combination_is_refused_before_any_training(data, tmp_path, options, cause):
    with pytest.raises(HwgenError, match=cause):
        hwgen.sweep(tmp_path / "study", data=data, jobs=1, **SMALL_OPTIONS | options)
    assert not (tmp_path / "study" / "models").exists()


def test_intervals_are_students():
    values = [0.81, 0.86, 0.84]
    _, upper_limit = stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
    assert np.mean(values) + compute_interval(values) == pytest.approx(upper_limit)
    assert compute_interval([0.8]) is None


def test_a_line_joins_one_methods_ratios():
    faults = {"saf:0.5": 0.5, "none": 0, "saf:0.2": 0.2, "saf:0.2:cluster=4": 0.2}
    rows = [
        {"steps": steps, "faults": text, "fault_ratio": ratio, "accuracy": 1, "interval": None}
        for steps in (2, 4)
        for text, ratio in faults.items()
    ]
    lines = group_lines(rows, ["faults", "steps"])
    assert len(lines) == 4
    assert [point.fault_ratio for point in lines["steps 4, saf"]] == [0, 0.2, 0.5]
    assert [point.fault_ratio for point in lines["steps 2, saf:cluster=4"]] == [0, 0.2]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("2, 4,8,", ["2", "4", "8"]),
        ("none,SAF:10%,30%,rwf:0.1,0.2", ["none", "SAF:10%", "SAF:30%", "rwf:0.1", "rwf:0.2"]),
        ("events:frames=30,ms=300,mnist", ["events:frames=30,ms=300", "mnist"]),
    ],
)
def test_list_syntax(text, values):
    assert split_list(text) == values

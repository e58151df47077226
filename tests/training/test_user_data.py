import json

import numpy as np
import pytest
from click.testing import CliRunner

import hwgen
from hwgen.cli.main import main
from hwgen.errors import HwgenError


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.safetensors"


def create_table(row_count=1200):
    """Three classes that differ only in the level of all four features."""
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(0, 3, row_count))
    features = np.array([0.3, 0.5, 0.7])[labels, None] + rng.normal(0, 0.05, (row_count, 4))
    return features.clip(0, 1), labels


@pytest.mark.parametrize("scales", [1, [1, 1e5, 1e-4, 40]])
def test_features_keep_their_level_at_any_scale_and_labels_keep_their_names(output_path, scales):
    features, labels = create_table()
    features, names = features * scales, np.array(["low", "medium", "high"])[labels]
    result = hwgen.train(output_path, data=(features, names), model="mlp:4-16-3", epochs=4)
    model = hwgen.Model.load(output_path)
    assert result.accuracy > 0.95
    assert model.provenance["mitigation"] == "compensate"
    assert (model.pipeline.decoder.predict(model.scores(features)) == names).mean() > 0.95


def test_rms_scaling_of_features_is_refused(output_path):
    options = {"model": "mlp:4-16-3", "mitigation": "fragment+compensate", "rms": True}
    with pytest.raises(HwgenError, match="rms=True would erase"):
        hwgen.train(output_path, data=create_table(), **options)


def test_subsets_of_sorted_data_hold_every_class(output_path):
    features, labels = create_table()
    options = {"model": "mlp:4-16-3", "samples": 300, "validation": 30}
    assert hwgen.train(output_path, data=(features, labels), **options).validation_accuracy > 0.9


def test_regression_reports_its_error_in_the_targets_units_and_can_be_repaired(output_path):
    x = np.random.default_rng(0).uniform(-1, 1, (1500, 3))
    y = np.c_[500 + 100 * (x[:, 0] - x[:, 1] ** 2), 0.01 * x[:, 2]]
    data = (x[:1200], y[:1200]), (x[1200:], y[1200:])
    result = hwgen.train(output_path, data=data, model="mlp:3-64-2", faults="saf:0.2")
    errors = hwgen.Model.load(output_path).scores(x[1200:]) - y[1200:]
    assert result.accuracy is None
    assert result.rmse == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-3)
    assert (errors.std(axis=0) < 0.25 * y.std(axis=0)).all()
    repaired = hwgen.repair(output_path, output_path, faults="saf:0.3:seed=1", data=data, epochs=5)
    assert repaired.r2 > 0.9
    assert repaired.rmse < repaired.rmse_before / 2


def test_the_task_option_makes_whole_numbers_regression_targets(output_path, tmp_path):
    x = np.random.default_rng(0).uniform(0, 1, (600, 2))
    y = np.rint(20 * x.sum(axis=1))
    np.savez(tmp_path / "d.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    arguments = ["train", "-o", str(output_path), "--data", str(tmp_path / "d.npz")]
    arguments += ["--model", "mlp:2-32-1", "--task", "regression"]
    assert json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["r2"] > 0.9
    lines = CliRunner().invoke(main, arguments).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["Recipe", "Expected", "Wrote", "RMSE"]
    with pytest.raises(HwgenError, match="recodes classes"):
        hwgen.train(output_path, data=(x, y), task="regression", mitigation="ecoc")

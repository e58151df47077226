"""Trained accuracy on users' own data, through `train` and `evaluate`."""

import numpy as np
import pytest

import hwgen

OPTIONS = {"model": "mlp:4-16-3", "epochs": 3, "device": "cpu"}


def create_table(count=900):
    """Three overlapping classes, sorted by class. Each column separates only some of them."""
    random = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], count // 3)
    means = np.array([[0, 0, 0, 0], [3, 0, 0, 0], [0, 3, 1, 0]])
    return means[y] + random.normal(size=(count, 4)), y


def test_scale_offset_and_order_move_accuracy_no_more_than_the_seed(tmp_path):
    x, y = create_table()
    test_x, test_y = create_table(3000)

    def measure_accuracy(scale=1.0, offset=0.0, order=slice(None), seed=0):
        data = (((x * scale + offset)[order], y[order]), (test_x * scale + offset, test_y))
        return hwgen.train(tmp_path / "m.safetensors", data=data, seed=seed, **OPTIONS).accuracy

    by_seed = [measure_accuracy(seed=seed) for seed in range(6)]
    assert min(by_seed) > 0.85
    random = np.random.default_rng(1)
    changed = [measure_accuracy(order=random.permutation(len(y))) for _ in range(2)]
    for column in np.eye(4):
        scale = 10.0 ** (column * random.integers(-9, 10))
        changed.append(measure_accuracy(scale, column * scale * random.uniform(-1e7, 1e7)))
    assert abs(np.array(changed) - by_seed[0]).max() <= np.ptp(by_seed)


def test_a_csv_with_names_trains_and_evaluates_on_its_held_out_rows(tmp_path):
    x, y = create_table()
    names = np.array(["ok", "worn", "broken"])[y]
    lines = [
        "a;b;c;d;state",
        *(";".join([*map(str, row), n]) for row, n in zip(x, names, strict=True)),
    ]
    for file in ("parts.csv", "new.csv"):
        (tmp_path / file).write_text("\n".join(lines).replace(".", ","))
    path = tmp_path / "m.safetensors"
    trained = hwgen.train(path, data=f"{tmp_path}/parts.csv:test=0.1", **OPTIONS)
    result = hwgen.evaluate(path, data=tmp_path / "parts.csv")
    assert (result.accuracy, result.samples) == (trained.accuracy, 90)
    assert hwgen.evaluate(path, data=tmp_path / "new.csv").samples == 900
    model = hwgen.Model.load(path)
    predictions = model.pipeline.decoder.predict(model.scores(x))
    assert np.mean(predictions == names) == hwgen.evaluate(path, data=(x, names)).accuracy > 0.85
    with pytest.raises(hwgen.HwgenError, match="far outside the training data"):
        model.scores(x * 1000)


def test_regression_reports_its_error_in_the_targets_units(tmp_path):
    x, _ = create_table()
    targets = 500 + 40 * x[:, 0] - 20 * x[:, 1]
    path = tmp_path / "m.safetensors"
    hwgen.train(path, data=(x, targets), model="mlp:4-64-1", epochs=5, device="cpu")
    result = hwgen.evaluate(path, data=(x, targets))
    errors = hwgen.Model.load(path).scores(x)[:, 0] - targets
    assert result.accuracy is None and result.r2 > 0.95
    assert result.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result.mae == pytest.approx(np.abs(errors).mean())

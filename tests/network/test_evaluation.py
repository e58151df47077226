import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import hwgen
from hwgen.cli.eval import command
from hwgen.data import load_test_split
from hwgen.errors import HwgenError
from hwgen_host.pipeline import Pipeline
from support.host import create_image_model
from support.networks import create_spiking_mlp, draw_inputs, wrap_as_model


@pytest.fixture(scope="module")
def model():
    return create_image_model()


@pytest.fixture(scope="module")
def images():
    return load_test_split("sample")[0][:200]


def test_accuracy_is_the_fraction_of_correct_classes(model, images, tmp_path, monkeypatch):
    labels = model.scores(images).argmax(axis=1)
    labels[:50] = (labels[:50] + 1) % 10
    np.savez(tmp_path / "set.npz", x_test=images[:, 0], y_test=labels)
    monkeypatch.setattr(Pipeline, "batch_size", 33)
    result = hwgen.evaluate(model, data=tmp_path / "set.npz")
    assert (result.accuracy, result.samples) == (0.75, 200)
    assert hwgen.evaluate(model, data=tmp_path / "set.npz", samples=20).samples == 20


def test_samples_with_steps(tmp_path):
    model = wrap_as_model(create_spiking_mlp(12, 8, 3, steps=5))
    x = draw_inputs(model.network, 30)
    np.savez(tmp_path / "set.npz", x_test=x, y_test=model.scores(x).argmax(axis=1))
    assert hwgen.evaluate(model, data=tmp_path / "set.npz").accuracy == 1
    with pytest.raises(HwgenError, match=r"sample: .*5 steps"):
        hwgen.evaluate(model)


def test_other_data_than_the_models_is_never_silent(model, images, tmp_path):
    replace(model, provenance={"data": "mnist"}).save(file := str(tmp_path / "digits.safetensors"))
    with pytest.raises(HwgenError, match=r"made from mnist.*data option"):
        hwgen.evaluate(file)
    assert "made from mnist" in CliRunner().invoke(command, [file, "--data", "sample"]).stdout

    np.savez(tmp_path / "set.npz", x_test=images, y_test=np.arange(200))
    with pytest.raises(HwgenError, match="only 10 classes"):
        hwgen.evaluate(file, data=tmp_path / "set.npz")


def test_the_command_prints_json_and_imports_no_torch(model, tmp_path):
    model.save(file := tmp_path / "model.safetensors")
    command = [sys.executable, "-X", "importtime", "-m", "hwgen", "eval", file, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["accuracy"] == hwgen.evaluate(model).accuracy
    assert " torch\n" not in process.stderr and " amaranth\n" not in process.stderr

"""Builds, sweeps and campaigns that release 0.1.0 stored still verify, load and resume.

Commit 7845631 made every file in the archive. Never change it.
"""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import hwgen
from hwgen_common.formats.manifest import read_manifest
from hwgen_sim.upsets import list_core_state


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("version1-workflows.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("model", "key"), [(None, "scores"), ("repaired.safetensors", "repaired_scores")]
)
def test_ram_build_gives_the_stored_scores(model, key):
    stored = np.load("scores.npz")
    hwgen.run("ram", stored["x"], model=model, scores="scores.npy")
    assert np.load("scores.npy") == pytest.approx(stored[key], abs=1e-5)


def test_ram_build_loads_a_repaired_model_with_the_stored_hash():
    loaded = hwgen.load("ram", "repaired.safetensors", device="verilator")
    assert loaded.contents_hash == read_expected("repaired_contents_hash")


@pytest.mark.parametrize("build_directory", ["ram", "vhdl"])
def test_build_verifies(build_directory):
    assert hwgen.verify(build_directory, data="data.npz", samples=1).mismatches == 0


def test_campaign_strikes_every_bit_of_a_stored_build():
    result = hwgen.campaign("ram", "out", data="data.npz", samples=8, margin=0.2, rtl=20, jobs=1)
    elements = list_core_state(Path("ram"), read_manifest(Path("ram")))
    assert result.bits == sum(element.width * (element.depth or 1) for element in elements)
    assert result.rtl_faults_with_effect and result.hang


def test_sweep_resumes_without_training():
    journal = Path("sweep/journal.jsonl").read_bytes()
    accuracies = [row["accuracy"] for row in read_rows("sweep/sweep.csv")]
    hwgen.sweep(
        "sweep",
        data="data.npz",
        model=["layers.txt", "mlp:100-8-10"],
        mitigation=["none", "compensate"],
        faults="saf:0.1",
        epochs=1,
        seeds=1,
        jobs=1,
    )
    assert Path("sweep/journal.jsonl").read_bytes() == journal
    assert [row["accuracy"] for row in read_rows("sweep/sweep.csv")] == accuracies


@pytest.mark.parametrize(
    ("arithmetic", "model", "options"),
    [
        ("integer", "model.safetensors", {}),
        ("float32", "layers.txt", {"float32": "spiking", "steps": 2, "epochs": 1}),
    ],
)
@pytest.mark.parametrize("interrupted", [False, True])
def test_campaign_resumes_to_the_stored_result(arithmetic, model, options, interrupted):
    directory = Path(f"{arithmetic}-campaign")
    if interrupted:
        journal = directory / "journal.jsonl"
        journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
    result = hwgen.campaign(
        model, directory, data="data.npz", samples=20, margin=0.1, jobs=1, **options
    )
    assert {"faults": result.faults, "sdc1": result.sdc1} == pytest.approx(
        read_expected(arithmetic)
    )

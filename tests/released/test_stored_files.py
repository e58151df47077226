"""What each released format version stored still opens, and gives the same results.

An archive is a build directory without its report and bench, with the model's fault maps and its
scores for a few samples. Add one for each new version, and never change one.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import hwgen
from hwgen.faults import FaultMap, layers_of, parse_faults


@pytest.fixture(scope="module", params=["version1"])
def build_directory(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param)
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(path, filter="data")
    return path


def test_the_model_and_the_design_give_the_stored_scores(build_directory, tmp_path):
    stored = np.load(build_directory / "scores.npz")
    model = hwgen.Model.load(build_directory / "model.safetensors")
    hwgen.run(build_directory, stored["x"], scores=tmp_path / "scores.npy")
    for scores in (model.scores(stored["x"]), np.load(tmp_path / "scores.npy")):
        assert scores == pytest.approx(stored["scores"], abs=1e-5)
    assert hwgen.verify(build_directory, density=0.5, samples=4).mismatches == 0


@pytest.mark.parametrize("name", ["faults.csv", "faults.npz"])
def test_a_fault_map_reads_as_the_models_own(build_directory, name):
    network = hwgen.Model.load(build_directory / "model.safetensors").network
    fault_map = parse_faults(build_directory / name).draw(layers_of(network))
    for layer, faults in FaultMap.from_network(network).layers.items():
        assert faults.stuck_mask.any()
        assert np.array_equal(fault_map.layers[layer].stuck_mask, faults.stuck_mask)
        assert np.array_equal(fault_map.layers[layer].stuck_value, faults.stuck_value)

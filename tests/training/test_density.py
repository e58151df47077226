import pytest

import hwgen
from hwgen.errors import HwgenError
from hwgen.network import reference
from support.training import create_small_images, train_small


def measure_density(model):
    """The mean input density of dense2 and dense3, weighted by their 48·24 and 24·10 synapses."""
    traces = reference.trace(model.network, model.pipeline.encode(create_small_images().x_test))
    return (1152 * traces["dense1_neuron"].mean() + 240 * traces["dense2_neuron"].mean()) / 1392


def test_training_reaches_the_density_and_repair_keeps_it(tmp_path):
    path, options = tmp_path / "model.safetensors", {"faults": "saf:0.3", "epochs": 5}
    unconstrained, dense = train_small(path, **options)
    result, sparse = train_small(path, spike_density=0.08, **options)
    assert measure_density(dense) > 0.15
    assert 0.06 < measure_density(sparse) < 0.08 * 1.05
    assert result.accuracy > unconstrained.accuracy - 0.05
    assert list(result.input_density) == ["dense1", "dense2", "dense3"]
    assert result.input_density["dense2"] < result.input_density["dense3"]
    hwgen.repair(path, path, faults="saf:0.4:seed=5", data=create_small_images())
    assert measure_density(hwgen.Model.load(path)) < 0.08 * 1.15


def test_a_network_without_hidden_spikes_has_no_density_to_limit(tmp_path):
    with pytest.raises(HwgenError, match="needs a layer whose inputs are spikes"):
        train_small(tmp_path / "model.safetensors", model="mlp:196-10", spike_density=0.1)

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import hwgen
from hwgen.cli.main import main
from hwgen.data import Dataset
from hwgen.errors import HwgenError
from hwgen.faults import layers_of, parse_faults
from hwgen.network import nodes
from support import networks
from support.training import create_small_images, train_small, write_layer_file


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("repair") / "model.safetensors"
    return train_small(path, faults="saf:0.3", epochs=4)


def test_a_short_retraining_recovers_from_a_new_map(trained_model, tmp_path):
    first, model = trained_model
    output_path = tmp_path / "new.safetensors"
    result = hwgen.repair(
        model, output_path, faults="saf:0.4:seed=9", data=create_small_images(), epochs=3
    )
    assert result.accuracy_before < 0.35
    assert result.accuracy > first.accuracy - 0.06
    network = hwgen.Model.load(output_path).network
    drawn = parse_faults("saf:0.4:seed=9").draw(layers_of(network))
    assert list(network.by_name) == list(model.network.by_name)
    for node in network.synapses:
        assert np.array_equal(node.stuck_value, drawn.layers[node.name].stuck_value)


def test_no_epochs_and_the_same_map_keep_the_predictions(trained_model, tmp_path):
    model, data, output_path = trained_model[1], create_small_images(), tmp_path / "new.safetensors"
    hwgen.repair(model, output_path, faults="saf:0.3", data=data, epochs=0)
    old, new = (m.scores(data.x_test).argmax(1) for m in (model, hwgen.Model.load(output_path)))
    assert (old == new).mean() > 0.9


@pytest.mark.parametrize(
    "create_network",
    [
        networks.create_dense_network,
        networks.create_conv_network,
        networks.create_recurrent_network,
    ],
)
def test_any_network_relearns_its_fault_free_predictions(create_network, tmp_path):
    gains = []
    for seed in range(5):
        model = networks.wrap_as_model(create_network(seed))
        x = networks.draw_inputs(model.network, 600)
        scores = model.scores(x)
        y = (scores - scores.mean(axis=0)).argmax(axis=1)
        data = Dataset("own", x[:500], y[:500], x[500:], y[500:], int(y.max()) + 1, temporal=True)
        result = hwgen.repair(model, tmp_path / "new.safetensors", faults="saf:0.2", data=data)
        gains.append(result.accuracy - result.accuracy_before)
    assert np.mean(gains) > 0.03


def create_network_with_every_node(network):
    """Untrained, and with `network`'s input. Every path to the output passes the rarer nodes."""
    rng, node_list = np.random.default_rng(0), []

    def add_node(node_class, name, source=None, **fields):
        node_list.append(node_class(name=name, source=source or node_list[-1].name, **fields))

    def add_synapse(name, shape, shift, **fields):
        add_node(nodes.Synapse, name, weights=rng.integers(-9, 10, shape), weight_bits=6, **fields)
        add_node(nodes.Scale, f"{name}_scale", gain=256, shift=shift)

    reflected = (1, *range(14), 12)
    add_node(nodes.Remap, "padded", "input", rows=reflected, columns=(-1, *range(14), -1))
    add_synapse("conv", (8, 1, 3, 3), 9, stride=(2, 2))
    add_node(nodes.Neuron, "counts", membrane_bits=8, threshold=32, max_spikes=3, reset="subtract")
    add_synapse("grouped", (8, 2, 3, 3), 7, padding=(1, 1), groups=4)
    add_node(nodes.StepScale, "ramp", gain=[1, 2, 3], offset=[0, 0, 0], shift=1)
    add_node(nodes.Neuron, "gate", membrane_bits=8, threshold=32)
    add_node(nodes.Multiply, "gated", other="counts")
    add_node(nodes.Delay, "delayed", shape=(8, 7, 7), steps=2)
    add_node(nodes.Concat, "both", other="gated")
    add_synapse("dense", (10, 16 * 7 * 7), 8)
    return replace(network, steps=3, nodes=tuple(node_list), output="dense_scale")


def test_gradients_pass_through_every_type_of_node(tmp_path):
    path, layers = tmp_path / "model.safetensors", write_layer_file(tmp_path, "conv 1", "dense")
    _, model = train_small(path, model=layers, mitigation="compensate", epochs=0, samples=50)
    model = replace(model, network=create_network_with_every_node(model.network))
    options = {"data": create_small_images(), "learning_rate": 0.03}
    result = hwgen.repair(model, path, faults="saf:0.1", **options)
    assert result.accuracy_before < 0.3 < 0.6 < result.accuracy
    first, repaired = (version.network.synapses[0] for version in (model, hwgen.Model.load(path)))
    assert (first.weights != repaired.weights).mean() > 0.5


def test_the_command_repairs_a_baseline_in_place(tmp_path):
    path = tmp_path / "model.safetensors"
    hwgen.train(path, model="mlp:784-32-10", mitigation="none", epochs=2, learning_rate=0.01)
    arguments = ["repair", str(path), "-o", str(path), "--faults", "saf:0.3", "--json"]
    reported = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert reported["accuracy"] == hwgen.evaluate(path).accuracy > 0.6
    assert reported["accuracy_before"] < 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "data"),
        ({"data": "sample"}, "takes samples of shape"),
        ({"faults": "saf:0.3:onset=1"}, "remove the onset"),
        ({"mitigation": "none"}, "no such option"),
    ],
)
def test_a_repair_that_cannot_work_is_refused(trained_model, tmp_path, options, cause):
    with pytest.raises(HwgenError, match=cause):
        hwgen.repair(
            trained_model[1], tmp_path / "new.safetensors", **{"faults": "saf:0.3"} | options
        )
    assert not list(tmp_path.iterdir())

import resource
import subprocess
import sys

import nir
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from spikingjelly.activation_based import layer, neuron
from torch import nn

import hwgen
from hwgen import HwgenError, Model
from hwgen.cli.main import main
from hwgen.faults import layers_of, parse_faults
from support.frameworks import amplify_weights, run_model, sinabs

SPIKES = (np.random.default_rng(0).random((40, 10, 2, 4, 4)) < 0.4).astype(np.uint8)


def import_layers(path, *layers, **options):
    module = amplify_weights(nn.Sequential(*layers))
    hwgen.import_network(module, path, data=SPIKES, weight_bits=6, membrane_bits=20, **options)


def test_exported_graph_computes_what_the_faulty_model_does(tmp_path, model_path):
    import_layers(
        model_path,
        nn.Conv2d(2, 4, 3, padding=1, groups=2),
        nn.AvgPool2d(2),
        neuron.CUBALIFNode(),
        layer.Delay(3),
        nn.Flatten(),
        nn.Linear(16, 12),
        layer.LinearRecurrentContainer(neuron.LIFNode(), 12, 12),
        faults="saf:0.1",
    )
    hwgen.export(model_path, tmp_path / "out.nir", dt=0.01)
    hwgen.import_network(nir.read(tmp_path / "out.nir"), tmp_path / "reimported", data=SPIKES)
    expected = run_model(model_path, SPIKES)
    assert 0.05 < expected.mean() < 0.9
    assert np.mean(run_model(tmp_path / "reimported", SPIKES) == expected) > 0.99


@pytest.mark.parametrize("options", [{"mitigation": "compensate"}, {"faults": "saf:0.2"}])
def test_trained_model_round_trips_with_its_pipeline(options, tmp_path, model_path):
    hwgen.train(model_path, model="mlp:784-32-10", samples=600, epochs=1, **options)
    hwgen.export(model_path, tmp_path / "out.nir")
    expected = hwgen.evaluate(model_path).accuracy
    for data in ("sample:samples=200", None):
        hwgen.import_network(tmp_path / "out.nir", tmp_path / "reimported", data=data)
        accuracy = hwgen.evaluate(tmp_path / "reimported", data="sample").accuracy
        assert expected > 0.3 and accuracy == pytest.approx(expected, abs=0.005)


class SelfConcatenation(nn.Module):
    def forward(self, x):
        return torch.cat([x, x], 1)


@pytest.mark.parametrize(
    ("create_layers", "cause"),
    [
        (lambda: [neuron.IFNode(v_reset=None)], "the reset 'subtract'"),
        (lambda: [neuron.IFNode(), nn.MaxPool2d(2)], "max pooling"),
        (lambda: [neuron.IFNode(), SelfConcatenation()], "a concatenation"),
        (lambda: [neuron.IFNode(), nn.ReflectionPad2d(1)], "padding, cropping"),
        (lambda: [neuron.IFNode(), layer.SynapseFilter(2.0)], "a product"),
        (lambda: [layer.BatchNormThroughTime2d(10, 3), neuron.IFNode()], "differ between steps"),
    ],
)
def test_node_that_nir_lacks_is_refused_and_exports_as_weights(
    create_layers, cause, tmp_path, model_path
):
    import_layers(model_path, nn.Conv2d(2, 3, 3), *create_layers())
    with pytest.raises(HwgenError, match=cause):
        hwgen.export(model_path, tmp_path / "out.nir")
    hwgen.export(model_path, tmp_path / "weights.npz")
    with np.load(tmp_path / "weights.npz") as arrays:
        assert list(arrays["nodes"]) == list(Model.load(model_path).network.by_name)


def test_several_spikes_per_step_are_refused(tmp_path, model_path):
    import_layers(model_path, nn.Flatten(2), nn.Linear(32, 3), sinabs.layers.IAF())
    with pytest.raises(HwgenError, match="spikes per step"):
        hwgen.export(model_path, tmp_path / "out.nir")


def test_command_exports_weights_and_faults_and_replaces_its_own_files(tmp_path, model_path):
    import_layers(model_path, nn.Conv2d(2, 3, 3), neuron.IFNode(), faults="cef:0.5")
    network = Model.load(model_path).network
    for name in ("weights.npz", "faults.csv", "graph.nir") * 2:
        result = CliRunner().invoke(main, ["export", str(model_path), "-o", str(tmp_path / name)])
        assert result.exit_code == 0
    with np.load(tmp_path / "weights.npz") as arrays:
        np.testing.assert_array_equal(arrays["conv_0/weights"], network.synapses[0].weights)
        assert arrays["neurons_1/reset"] == "value"
    reloaded = parse_faults(tmp_path / "faults.csv").draw(layers_of(network)).apply(network)
    expected = network.synapses[0].read_weights
    np.testing.assert_array_equal(reloaded.synapses[0].read_weights, expected)


def test_no_input_or_foreign_file_is_overwritten(tmp_path, model_path):
    import_layers(model_path, nn.Conv2d(2, 3, 3), neuron.IFNode())
    graph, data, table, notes = (tmp_path / n for n in ("a.nir", "data.npz", "map.csv", "b.nir"))
    hwgen.export(model_path, graph)
    np.savez(data, x_train=SPIKES)
    table.write_text("layer,output,input,fault,note\n1,0,1,SA0,measured\n")
    notes.write_text("notes")
    contents = {path: path.read_bytes() for path in (graph, data, table, notes)}
    for path in contents:
        with pytest.raises(HwgenError, match=r"is an input|is not"):
            hwgen.import_network(graph, path, data=data, faults=table)
    for path, part in ((data, "weights"), (data, "faults"), (table, None), (notes, None)):
        with pytest.raises(HwgenError, match="exists and is not"):
            hwgen.export(model_path, path, part=part)
    assert contents == {path: path.read_bytes() for path in contents}


def test_failed_write_gives_one_line(tmp_path, model_path):
    import_layers(model_path, nn.Conv2d(2, 3, 3), neuron.IFNode())
    result = subprocess.run(
        [sys.executable, "-m", "hwgen", "export", model_path, "-o", tmp_path / "out.nir"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert result.returncode > 0 and len(result.stderr.splitlines()) == 1
    assert "cannot write" in result.stderr and list(tmp_path.iterdir()) == [model_path]

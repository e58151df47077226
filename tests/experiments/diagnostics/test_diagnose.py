import csv
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from spikingjelly.activation_based import neuron, surrogate

import hwgen
from hwgen.cli.diagnose import command
from hwgen.data import Dataset
from hwgen.errors import HwgenError
from hwgen.experiments.diagnostics.tolerance import ToleranceEstimator, compute_corridor_width
from hwgen.faults import parse_faults
from hwgen.faults.maps import layers_of
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Neuron, Scale, Synapse
from hwgen.network.ranges import TensorType
from hwgen_host.pipeline import Decoder
from support.networks import FAMILIES, create_imported_network, draw_inputs, wrap_as_model

THRESHOLD = 64


def create_single_layer(weights, name="dense", offset=0, steps=3, membrane_bits=16):
    nodes = (
        Synapse(name=name, source=INPUT, weights=weights, weight_bits=6),
        Scale(name="scale", source=name, offset=offset),
        Neuron(name="if", source="scale", membrane_bits=membrane_bits, threshold=THRESHOLD),
    )
    return Network(input=TensorType(weights.shape[1:], 0, 1), steps=steps, nodes=nodes, output="if")


def diagnose_network(network, directory, x=None, **options):
    x = draw_inputs(network, 100) if x is None else x
    y = np.arange(len(x)) % network.types[network.output].size
    data = Dataset("random", x, y, x, y, int(y.max()) + 1, temporal=True)
    return hwgen.diagnose(wrap_as_model(network), directory, data=data, **options), x, y


def test_the_corridor_ends_where_the_surrogate_meets_its_floor():
    distance = torch.tensor([0, compute_corridor_width(0.2)], requires_grad=True)
    surrogate.ATan()(distance).sum().backward()
    assert distance.grad[1] / distance.grad[0] == pytest.approx(0.2)


def test_metrics_agree_with_spikingjelly(tmp_path):
    weights = np.random.default_rng(0).integers(-20, 25, (5, 40))
    weights[0] = -5
    result, x, y = diagnose_network(create_single_layer(weights), tmp_path)
    [layer] = result.layers

    real = torch.tensor(weights / 31, requires_grad=True)
    currents = (torch.tensor(x, dtype=torch.float64) @ real.T * 31).transpose(0, 1)
    currents = (currents + (currents.round() - currents).detach()) / THRESHOLD
    node = neuron.IFNode(surrogate_function=surrogate.ATan(), detach_reset=True)
    potentials, spikes = [], []
    for current in currents:
        potentials.append((node.v + current).detach())
        spikes.append(node(current))
    spikes, potentials = torch.stack(spikes), torch.stack(potentials)
    torch.nn.functional.cross_entropy(spikes.sum(0), torch.tensor(y)).backward()

    assert layer.pre_activation == pytest.approx(currents.abs().mean().item())
    assert layer.corridor == pytest.approx(((potentials - 1).abs() <= 2 / math.pi).numpy().mean())
    assert layer.spike_rate == pytest.approx(spikes.mean().item())
    assert layer.gradient_norm == pytest.approx(real.grad.abs().sum().item(), rel=1e-4)
    assert (layer.faulty, layer.silent, layer.saturation) == (0, 0.2, 0)


def test_stuck_synapses_empty_the_corridor_and_shrink_the_gradient(tmp_path):
    fault_free = create_single_layer(
        np.random.default_rng(0).integers(-6, 7, (10, 400)), membrane_bits=8
    )
    faulty = parse_faults("saf:0.5").draw(layers_of(fault_free)).apply(fault_free)
    before, after = (
        diagnose_network(network, tmp_path)[0].layers[0] for network in (fault_free, faulty)
    )
    assert (after.faulty, after.corridor, after.saturation) == (0.5, 0, 1)
    assert before.corridor > 0.1
    assert after.pre_activation > 20 * before.pre_activation
    assert after.gradient_norm < before.gradient_norm / 100


def test_bounds_follow_appendix_f(tmp_path):
    # One spike a step, and a bias that leaves the neuron a quarter short of its threshold.
    x = np.eye(4, dtype=np.uint8)[:, None]
    network = create_single_layer(np.full((2, 4), 4), offset=48, steps=1)
    [layer] = diagnose_network(network, tmp_path, x)[0].layers
    slack, norm = ((2 / math.pi - 0.25) / (31 / THRESHOLD)) ** 2, 4 * (4 / 31) ** 2
    assert layer.bound_worst == pytest.approx((slack - norm) / 4)
    assert layer.bound_saf == pytest.approx((slack - norm) / (4 - norm))
    assert layer.bound_rwf == pytest.approx((slack - norm) / (4 * 0.5**2))
    assert layer.bound_cef == pytest.approx((slack - norm) / (4 / 3 - norm))
    assert (
        diagnose_network(create_single_layer(np.full((2, 4), 4), steps=1), tmp_path, x)[0]
        .layers[0]
        .bound_saf
        == 0
    )


@pytest.mark.parametrize(("shape", "groups"), [((200, 90), 1), ((200, 10, 3, 3), 2)])
def test_the_drift_ratio_agrees_with_injected_faults(shape, groups):
    rng = np.random.default_rng(0)
    weights = rng.integers(-31, 32, shape)
    node = Synapse(
        name="a", source=INPUT, weights=weights, weight_bits=6, padding=(1, 1), groups=groups
    )
    input_type = TensorType((90,) if node.is_dense else (20, 5, 5), 0, 3)
    network = Network(input=input_type, steps=1, nodes=(node,), output="a")
    x, gain = draw_inputs(network, 50), 0.1
    estimator = ToleranceEstimator(node, np.full(200, gain), np.zeros(200))
    estimator.add_inputs(torch.tensor(x[:, 0], dtype=torch.float32))
    spec, fault_free = (
        parse_faults(f"saf:{estimator.compute_drift_ratio(0.8)}"),
        reference.run(network, x),
    )
    drifts = [
        reference.run(spec.draw(layers_of(network), seed).apply(network), x) - fault_free
        for seed in range(5)
    ]
    assert np.sqrt(np.mean(np.square(drifts))) * gain / 31 == pytest.approx(0.8, rel=0.03)


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *((f, s) for f in FAMILIES for s in (1, 2)),
        *((create_imported_network, s) for s in range(6)),
    ],
)
def test_every_network_family(family, seed, tmp_path):
    network = family(seed)
    result, x, y = diagnose_network(network, tmp_path, draw_inputs(network, 8))
    assert [layer.name for layer in result.layers] == [node.name for node in network.synapses]
    assert result.accuracy == np.mean(wrap_as_model(network).scores(x).argmax(axis=1) == y)
    metrics = [v for layer in result.layers for v in vars(layer).values() if isinstance(v, float)]
    assert np.isfinite(metrics).all()


def test_a_regression_model_reports_its_error(tmp_path):
    network = create_single_layer(np.arange(8).reshape(2, 4) * 4)
    model, x = wrap_as_model(network), draw_inputs(network, 20)
    model = replace(model, pipeline=replace(model.pipeline, decoder=Decoder(task="regression")))
    y = model.scores(x) + 0.5
    result = hwgen.diagnose(
        model, tmp_path, data=Dataset("set", x, y, x, y, 2, True, task="regression")
    )
    assert (result.accuracy, result.rmse) == (None, 0.5)
    assert result.layers[0].gradient_norm > 0


def test_another_file_in_the_output_directory_is_kept(tmp_path):
    (tmp_path / "diagnosis.csv").write_text("patient,diagnosis\n")
    with pytest.raises(HwgenError, match="is not a diagnosis table"):
        diagnose_network(create_single_layer(np.ones((2, 4), int)), tmp_path)


def test_the_command_writes_names_as_text(tmp_path):
    network = create_single_layer(np.arange(8).reshape(2, 4), name="=<b>$a$")
    wrap_as_model(network).save(tmp_path / "model.safetensors")
    np.savez(tmp_path / "set.npz", x_test=draw_inputs(network, 4), y_test=[0, 1, 0, 1])
    arguments = [f"{tmp_path}/model.safetensors", "--data", f"{tmp_path}/set.npz", "-o", tmp_path]
    assert "=<b>$a$" in CliRunner().invoke(command, arguments).stdout
    [layer] = json.loads(CliRunner().invoke(command, [*arguments, "--json"]).stdout)["layers"]
    [row] = csv.DictReader((tmp_path / "diagnosis.csv").read_text().splitlines())
    assert (row["name"], float(row["corridor"])) == ("'=<b>$a$", layer["corridor"])
    page = (tmp_path / "diagnosis.html").read_text()
    assert "<b>$a$" not in page and page.count("<svg") == 2

    with pytest.raises(HwgenError, match="is a file"):
        diagnose_network(network, tmp_path / "set.npz")
    with pytest.raises(HwgenError, match="floor must be"):
        diagnose_network(network, tmp_path, floor=1)

"""Float32 campaigns, against PyTorch and snnTorch."""

import struct
from pathlib import Path

import numpy as np
import pytest
import snntorch
import torch
from torch.nn import functional

import hwgen
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns import float_models
from hwgen.experiments.campaigns.faults import BIT_KINDS, KINDS, describe_fault
from hwgen.experiments.campaigns.sampling import draw_faults
from hwgen.experiments.campaigns.simulator.injections import lower_faults
from hwgen.experiments.campaigns.simulator.injector import Injector
from hwgen.experiments.campaigns.simulator.program import lower_network
from hwgen.experiments.campaigns.sites import TARGETS, list_nominal_sites
from hwgen.network.graph import Network
from hwgen.network.nodes import FLOAT_BITS, INPUT, Guard, Neuron, Pool, Scale, Synapse
from hwgen.network.ranges import TensorType
from hwgen_host.pipeline import Pipeline
from support.reruns import corrupt_word

STEPS = 4
EXAMPLES = Path(__file__).parents[3] / "examples" / "thesis"
INPUTS = np.random.default_rng(1).integers(0, 3, (2, STEPS, 2, 5, 5))


def create_layer(name, source, weights, bias):
    offset = bias.reshape(-1, 1, 1) if weights.ndim == 4 else bias
    return (
        Synapse(name=name, source=source, weights=weights, weight_bits=FLOAT_BITS),
        Scale(name=f"{name}_scale", source=name, offset=offset, gain_bits=FLOAT_BITS),
    )


def create_network(nodes, shape=(2, 5, 5), steps=STEPS):
    input_type = TensorType.create_float(shape)
    return Network(input=input_type, steps=steps, nodes=nodes, output=nodes[-1].name)


def create_small_network(spiking):
    rng = np.random.default_rng(0)

    def draw_layer(name, source, *shape):
        return create_layer(name, source, *(rng.normal(0, 0.4, size) for size in (shape, shape[0])))

    def create_activation(name, source):
        if not spiking:
            return Guard(name=name, source=source, low=0.0, high=np.inf)
        rule = {"decay": 0.9, "threshold": 1.0, "reset": "subtract", "late_reset": True}
        return Neuron(name=name, source=source, membrane_bits=FLOAT_BITS, **rule)

    return create_network(
        (
            *draw_layer("conv", INPUT, 3, 2, 2, 2),
            create_activation("first", "conv_scale"),
            Pool(name="pool", source="first", kind="max", kernel=(2, 2), stride=(2, 2)),
            *draw_layer("hidden", "pool", 6, 12),
            create_activation("second", "hidden_scale"),
            *draw_layer("last", "second", 4, 6),
        )
    )


def run_fast_path(network, sites, faults):
    program = lower_network(network)
    return Injector(program, lower_faults(program, sites, faults)).compute_outputs(INPUTS)


def rerun_in_pytorch(network, site=None, fault=None):
    """The whole network, summing in float64 and rounding each layer to float32."""

    def apply_fault(node, target, values, step, per_sample=False):
        if site is None or (site.node, site.target) != (node, target):
            return values
        if fault["step"] not in (-1, step):
            return values
        values = values.clone()
        rule = int(fault["bit"]), KINDS[fault["kind"]], site.bits, False
        for row in values.view(len(values) if per_sample else 1, -1):
            original = row[fault["index"]].item()
            if target == "spike":
                row[fault["index"]] = corrupt_word(original, *rule)
            else:
                word = corrupt_word(struct.unpack("I", struct.pack("f", original))[0], *rule)
                row[fault["index"]] = struct.unpack("f", struct.pack("I", word))[0]
        return values

    outputs, potentials = [], {}
    for step in range(STEPS):
        x = torch.tensor(INPUTS[:, step]).float()
        for node in network.nodes:
            name, per_channel = node.name, (-1, 1, 1)[: x.ndim - 1]
            if isinstance(node, Synapse):
                weight = apply_fault(name, "weight", torch.tensor(node.weights), step).double()
                if weight.ndim == 2:
                    x = (x.flatten(1)[:, None] * weight).sum(2)
                else:
                    x = functional.conv2d(x.double(), weight)
            elif isinstance(node, Scale):
                x = (x + apply_fault(name, "bias", torch.tensor(node.offset), step)).float()
            elif isinstance(node, Neuron):
                decay, threshold = (
                    apply_fault(name, target, torch.full(x.shape[1:2], value.item()), step).view(
                        per_channel
                    )
                    for target, value in (("leak", node.decay), ("threshold", node.threshold))
                )
                previous = potentials.get(name, torch.zeros_like(x))
                total = (previous * decay).double() + x
                total = torch.where(previous >= threshold, total - threshold, total).float()
                potentials[name] = apply_fault(name, "membrane", total, step, True)
                x = apply_fault(name, "spike", (potentials[name] >= threshold).float(), step, True)
            else:
                x = x.relu() if isinstance(node, Guard) else functional.max_pool2d(x, 2)
        outputs.append(x)
    return torch.stack(outputs, 1).numpy()


@pytest.mark.parametrize("spiking", [True, False])
def test_the_fast_path_equals_a_rerun_in_pytorch(spiking):
    network = create_small_network(spiking)
    sites = list_nominal_sites(network)
    faults = draw_faults(sites, TARGETS, BIT_KINDS, margin=0.2, min_faults_per_bit=0).faults
    is_float = [sites[site].bits == 32 for site in faults["site"]]
    rng = np.random.default_rng(0)
    faults["bit"][is_float & (rng.random(len(faults)) < 0.4)] = 30  # this bit makes infinities
    faults["step"] = rng.integers(-STEPS, STEPS, len(faults)).clip(min=-1)
    actual = run_fast_path(network, sites, faults)
    for fault, outputs in zip(faults, actual, strict=True):
        expected = rerun_in_pytorch(network, sites[fault["site"]], fault)
        np.testing.assert_array_equal(outputs, expected, describe_fault(sites, fault))
    assert (actual != rerun_in_pytorch(network)).any(axis=(1, 2, 3)).mean() > 0.1


def test_the_neuron_is_snntorchs_leaky():
    network = create_network(create_small_network(True).nodes[:3])
    (synapse, scale, _), sites = network.nodes, list_nominal_sites(network)
    # The sign bit of a positive threshold is 0 already, so this fault changes nothing.
    masked_fault = draw_faults(sites, ["threshold"], ["stuck-at-0"], margin=0).faults[31:32]
    parameters = map(torch.tensor, (synapse.weights, scale.offset.ravel()))
    currents, neuron = (
        functional.conv2d(torch.tensor(INPUTS[0]).float(), *parameters),
        snntorch.Leaky(beta=0.9),
    )
    spikes = torch.stack([neuron(current)[0] for current in currents]).numpy()
    assert 0.1 < spikes.mean() < 0.9
    assert np.array_equal(run_fast_path(network, sites, masked_fault)[0, 0], spikes)


def test_a_score_that_is_not_a_number_is_an_sdc1(tmp_path):
    network = create_network(
        create_layer("only", INPUT, np.array([[1, 1], [0.5, 0]]), np.zeros(2)), (2,), 1
    )
    model = hwgen.Model(network, Pipeline.for_integer_frames((2,), 1, 0, 1))
    x, y = np.array([[1, 0]] * 2), np.array([0, 1])
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    # 1.0 becomes infinite, and meets an input of 0. 0.5 becomes −0.5, which only moves the softmax.
    rows = ["layer,target,index,bit,kind", "only,weight,1,30,flip", "only,weight,2,31,flip"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    options = {"data": tmp_path / "data.npz", "fault_list": tmp_path / "list.csv", "jobs": 1}
    result = hwgen.campaign(model, tmp_path / "out", **options)
    assert (result.masked, result.sdc, result.sdc1, result.arithmetic) == (0, 0.5, 0.5, "float32")


def test_a_layer_list_is_trained_once(tmp_path, monkeypatch):
    options = {"float32": "twin", "epochs": 1, "samples": 60, "margin": 0.2, "jobs": 1}
    first = hwgen.campaign("mlp:784-16-10", tmp_path, **options)
    assert first.accuracy > 0.5
    assert first.sdc > first.sdc1 > 0
    monkeypatch.delattr(float_models, "train_float")
    assert hwgen.campaign("mlp:784-16-10", tmp_path, **options).sdc1 == first.sdc1
    with pytest.raises(HwgenError, match="epochs = 1, and this one has 2"):
        hwgen.campaign("mlp:784-16-10", tmp_path, **options | {"epochs": 2})
    with pytest.raises(HwgenError, match="has no spike"):
        hwgen.campaign("mlp:784-16-10", tmp_path / "other", **options, targets="spike")


@pytest.mark.parametrize(
    ("name", "shape", "classes", "weights"),
    [
        ("spiking-dense-nmnist", (1, 32, 32), 10, [204_800, 20_000, 1000]),
        ("spiking-conv-nmnist", (2, 32, 32), 10, [100, 200, 1000]),
        ("spiking-dense-shd", (1, 1, 700), 20, [210_000, 60_000, 4000]),
        ("spiking-conv-shd", (1, 200, 200), 20, [96, 2304, 1_060_320]),
        ("relu-dense-mnist", (1, 32, 32), 10, [1_048_576, 698_368, 6820]),
        ("relu-conv-mnist", (1, 32, 32), 10, [600, 28_800, 12_000]),
        ("relu-conv-shd", (1, 200, 200), 20, [128, 4096, 4096, 2048, 38_720]),
    ],
)
def test_the_examples_have_the_weights_of_the_thesis(tmp_path, name, shape, classes, weights):
    """The counts are those of its table 4.3."""
    x = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    y = np.array([0, classes - 1])
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    options = {"data": tmp_path / "data.npz", "mitigation": "compensate", "epochs": 0}
    hwgen.train(tmp_path / "model", model=EXAMPLES / f"{name}.txt", **options)
    network = hwgen.Model.load(tmp_path / "model").network
    assert [node.weights.size for node in network.synapses] == weights

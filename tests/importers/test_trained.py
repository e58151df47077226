"""Trained networks, from their frameworks to accuracy, repair, campaigns and RTL."""

import numpy as np
import pytest
import snntorch
import torch
from spikingjelly.activation_based import layer, neuron
from torch import nn

import hwgen
from hwgen.data import load_dataset
from hwgen.network.nodes import Concat, Delay, Guard, Multiply, Neuron, Remap, StepScale
from support.frameworks import (
    CLASSIFIERS,
    SpikingJellyDense,
    amplify_weights,
    predict_classes,
    sinabs,
    train_classifier,
)
from support.model_zoo import DvsGestureNet, SewResNet, create_event_frames


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_classifier_loses_at_most_half_a_point_by_default(classifier, model_path):
    data = load_dataset("sample")
    module = train_classifier(classifier(), data.x_train, data.y_train, batch_count=20)
    accuracy = np.mean(predict_classes(module, data.x_test) == data.y_test)
    result = hwgen.import_network(
        module, model_path, data="sample", steps=module.steps, samples=500
    )
    assert accuracy > 0.4 and result.agreement >= 0.995
    assert hwgen.evaluate(model_path).accuracy >= accuracy - 0.005


@pytest.mark.parametrize("name", ["ADD", "IAND", "gesture"])
def test_model_zoo_network_keeps_its_classes(name, model_path):
    data = load_dataset("sample:samples=200")
    if name == "gesture":
        module, x = DvsGestureNet(channel_count=4), create_event_frames(data.x_train, 3)
    else:
        module, x = SewResNet(name, width=4, steps=2), data.x_train
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 0.5  # so that a few batches settle its statistics
    train_classifier(module, x, data.y_train, batch_count=12, batch_size=16, learning_rate=1e-2)
    hwgen.import_network(module, model_path, data=x[:48])
    expected = predict_classes(module, x[48:148])
    assert len(set(expected)) > 1
    assert np.mean(hwgen.Model.load(model_path).scores(x[48:148]).argmax(1) == expected) >= 0.96


class Comparators(SpikingJellyDense):
    """Its neurons have a threshold of 0, which gives their surrogate gradient no width."""

    def __init__(self):
        nn.Sequential.__init__(
            self, nn.Flatten(), nn.Linear(784, 32), neuron.SlidingPSN(2), nn.Linear(32, 10)
        )


@pytest.mark.parametrize("classifier", [SpikingJellyDense, Comparators])
def test_imported_network_is_repaired(classifier, tmp_path, model_path):
    data = load_dataset("sample")
    module = train_classifier(classifier(), data.x_train, data.y_train, batch_count=30)
    hwgen.import_network(module, model_path, data=data, steps=8, faults="saf:0.2", samples=300)
    faulty_accuracy = hwgen.evaluate(model_path).accuracy
    hwgen.repair(model_path, tmp_path / "repaired", data=data, epochs=1, faults="saf:0.2")
    assert hwgen.evaluate(tmp_path / "repaired").accuracy > max(faulty_accuracy + 0.2, 0.7)


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")
        self.second, self.norm = nn.Conv2d(2, 2, 1, groups=2), layer.BatchNormThroughTime2d(5, 2)
        self.neurons = nn.ModuleList([neuron.IFNode(), neuron.LIFNode(v_threshold=0.3)])
        self.delay, self.output = layer.Delay(2), nn.Linear(4, 3)

    def forward(self, x):
        spikes = self.neurons[0](self.norm(self.first(x)))
        gated = spikes * (1 - self.neurons[1](self.second(spikes)))
        return self.output(torch.cat([gated, self.delay(spikes)], 1).mean((2, 3)))


NETWORKS = {
    "routing": (Routing, (1, 4, 4), {Concat, Delay, Multiply, Remap, StepScale}),
    "alpha": (
        lambda: nn.Sequential(
            nn.Linear(6, 4),
            snntorch.Alpha(0.9, 0.8, init_hidden=True),
            layer.SynapseFilter(2.0),
            nn.Linear(4, 3),
        ),
        (6,),
        {Delay, Multiply, Neuron},
    ),
    "sinabs": (
        lambda: nn.Sequential(
            nn.Linear(6, 4),
            sinabs.layers.IAF(min_v_mem=-1.0),
            nn.Linear(4, 3),
            sinabs.layers.ALIF(tau_mem=2.0, tau_adapt=4.0),
        ),
        (6,),
        {Delay, Guard, Multiply},
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_composed_network_is_exact_in_rtl_and_takes_a_campaign_and_a_repair(
    name, tmp_path, model_path
):
    create_module, shape, node_classes = NETWORKS[name]
    x, y = (torch.rand(40, 5, *shape) < 0.4).float().numpy(), np.arange(40) % 3
    hwgen.import_network(
        amplify_weights(create_module()),
        model_path,
        data=x,
        weight_bits=6,
        membrane_bits=12,
        faults="saf:0.1",
    )
    model, data = hwgen.Model.load(model_path), ((x, y), (x, y))
    assert node_classes <= set(map(type, model.network.nodes)) and model.scores(x).std() > 0
    hwgen.build(model_path, tmp_path / "design")
    assert hwgen.verify(tmp_path / "design", density=0.4, samples=8).mismatches == 0
    campaign = hwgen.campaign(
        model_path, tmp_path / "faults", data=data, samples=6, margin=0.4, jobs=1
    )
    assert campaign.faults > 10
    hwgen.repair(model_path, tmp_path / "repaired", data=data, epochs=1, faults="saf:0.1")
    assert node_classes <= set(map(type, hwgen.Model.load(tmp_path / "repaired").network.nodes))

"""Widths, grids, outlying channels, input scales and readouts."""

import numpy as np
import pytest
import snntorch
import torch
from spikingjelly.activation_based import neuron
from torch import nn
from torch.ao import quantization

import hwgen
from hwgen import Model
from support.frameworks import WIDEST, amplify_weights, brevitas, run_model, run_steps

STEPS = 6


def compute_counts(module, x):
    return run_steps(module, x[:, None].expand(-1, STEPS, *x.shape[1:])).sum(1)


def measure_agreement(path, module, x):
    return np.mean(
        Model.load(path).scores(x.numpy()).argmax(1) == compute_counts(module, x).argmax(1)
    )


def create_leaky(**options):
    return snntorch.Leaky(0.9, init_hidden=True, **options)


class ChannelGain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize("outlier", ["dead", "always active", "dead with large weights", "relu"])
def test_one_outlying_channel_leaves_the_others_their_precision(outlier, model_path):
    first, gain = nn.Linear(12, 32), torch.ones(32)
    first.bias.data[0], gain[0] = 20 if outlier == "always active" else -20, 1e6
    output_gain = torch.where(gain > 1, 1e6 if outlier == "dead with large weights" else 1e-6, 1)
    activation = nn.ReLU() if outlier == "relu" else neuron.IFNode(v_reset=None)
    layers = [
        first,
        ChannelGain(gain),
        activation,
        ChannelGain(output_gain),
        nn.Linear(32, 4, False),
    ]
    module, x = nn.Sequential(*layers), 4 * torch.rand(400, 12) - 2
    hwgen.import_network(
        module, model_path, data=x[:200], steps=STEPS, weight_bits=10, membrane_bits=16
    )
    assert measure_agreement(model_path, module, x[200:]) >= 0.97


def test_features_on_different_scales_keep_their_resolution(model_path):
    scales, centers = torch.logspace(-3, 3, 8), torch.linspace(0, 50, 8)
    first = nn.Linear(8, 32)
    first.weight.data *= 3 / scales
    first.bias.data -= first.weight.data @ (centers * scales)
    module = nn.Sequential(first, neuron.IFNode(), nn.Linear(32, 4, bias=False))
    x = (torch.randn(600, 8) + centers) * scales
    result = hwgen.import_network(module, model_path, data=x[:300], steps=STEPS)
    assert result.input_bits <= 12
    assert measure_agreement(model_path, module, x[300:]) >= 0.97


def test_brevitas_weights_keep_their_codes_and_widths(model_path):
    module = nn.Sequential(
        brevitas.QuantConv2d(1, 4, 3, weight_bit_width=3, weight_scaling_per_output_channel=True),
        create_leaky(threshold=0.5),
        nn.Flatten(),
        brevitas.QuantLinear(64, 5, weight_bit_width=5),
    )
    x = torch.randint(256, (100, 1, 6, 6)) / 255
    result = hwgen.import_network(module, model_path, data=x, steps=STEPS)
    synapses = Model.load(model_path).network.synapses
    for synapse, layer, bits in zip(synapses, (module[0], module[3]), (3, 5), strict=True):
        assert synapse.weight_bits == bits
        np.testing.assert_array_equal(synapse.weights, layer.quant_weight().int())
    assert result.weight_bits == 5 and result.agreement >= 0.995


def test_brevitas_activations_stay_on_their_grids(model_path):
    module = nn.Sequential(
        brevitas.QuantIdentity(bit_width=4, return_quant_tensor=True),
        brevitas.QuantLinear(9, 16, weight_bit_width=4),
        brevitas.QuantReLU(bit_width=3, return_quant_tensor=True),
        brevitas.QuantLinear(16, 8, weight_bit_width=4),
        create_leaky(threshold=0.3),
    )
    x = torch.randint(-20, 20, (64, STEPS, 9)).float()
    module(x[:, 0])  # which measures the activations' scales
    hwgen.import_network(module.eval(), model_path, data=x, membrane_bits=24)
    expected = run_steps(module, x)
    assert expected.std() > 0.1 and np.mean(run_model(model_path, x) == expected) > 0.995


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [0, 1])
def test_torch_qat_keeps_its_grids_and_its_observers(version, model_path):
    module = nn.Sequential(nn.Linear(12, 16), neuron.IFNode(), nn.Linear(16, 4))
    module[0].qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    quantization.prepare_qat(module, inplace=True)
    x = torch.randint(5, (64, STEPS, 12)).float()
    module(x[:, 0])
    state = {key: value.clone() for key, value in module.state_dict().items()}
    hwgen.import_network(module, model_path, data=x, membrane_bits=24)
    assert all(torch.equal(value, state[key]) for key, value in module.state_dict().items())
    synapse = Model.load(model_path).network.synapses[0]
    quantizer = module[0].weight_fake_quant
    codes = quantizer(module[0].weight) / quantizer.scale[:, None]
    assert synapse.weight_bits == 8
    np.testing.assert_array_equal(synapse.weights, codes.detach().round())
    expected = run_steps(module.apply(quantization.disable_observer), x)
    assert np.isclose(run_model(model_path, x), expected, atol=0.02).mean() > 0.98


@pytest.mark.parametrize("label_names", [np.arange(4), np.arange(1, 5), np.array(list("abcd"))])
def test_labels_reveal_a_population_code(label_names, model_path):
    module = nn.Sequential(nn.Linear(4, 20, bias=False), neuron.IFNode())
    module[0].weight.data = torch.eye(4).repeat_interleave(5, 0) * (0.5 + torch.rand(20, 1))
    classes = torch.arange(80) % 4
    x, y = torch.eye(4)[classes] * 0.7 + 0.1 * torch.rand(80, 4), label_names[classes]
    result = hwgen.import_network(module, model_path, data=(x, y), steps=STEPS)
    model = Model.load(model_path)
    assert result.accuracy == 1 and model.pipeline.decoder.population == 5
    np.testing.assert_array_equal(model.pipeline.decoder.predict(model.scores(x.numpy())), y)


def test_labels_of_some_classes_are_not_a_population_code(model_path):
    module = nn.Sequential(nn.Linear(4, 4, bias=False), neuron.IFNode())
    module[0].weight.data = torch.eye(4)
    y = torch.arange(40) % 2
    result = hwgen.import_network(module, model_path, data=(torch.eye(4)[y], y), steps=STEPS)
    assert result.accuracy == 1 and Model.load(model_path).pipeline.decoder.population == 1


@pytest.mark.parametrize("target_count", [1, 3])
def test_regression_is_scored_by_its_error(target_count, model_path):
    module = amplify_weights(
        nn.Sequential(nn.Linear(3, 16), neuron.IFNode(), nn.Linear(16, target_count))
    )
    x = 2 * torch.rand(100, 3)
    y = compute_counts(module, x).squeeze() + 0.5
    result = hwgen.import_network(module, model_path, data=(x, y), steps=STEPS)
    assert result.accuracy is None and Model.load(model_path).pipeline.decoder.is_regression
    assert result.float_rmse == pytest.approx(0.5, abs=1e-4)
    assert result.rmse == pytest.approx(0.5, abs=0.1)
    assert "RMSE" in str(result) and "class" not in str(result)


def test_agreement_is_measured_against_the_module(model_path):
    module = amplify_weights(nn.Sequential(nn.Linear(9, 20), create_leaky(), nn.Linear(20, 4)))
    x = torch.rand(200, 9)
    result = hwgen.import_network(module, model_path, data=x, steps=STEPS, weight_bits=2)
    assert result.agreement == measure_agreement(model_path, module, x) < 0.95


def test_silent_samples_do_not_count_as_kept(model_path):
    module = amplify_weights(nn.Sequential(nn.Linear(9, 4, bias=False), create_leaky()))
    x = torch.rand(100, 9) - 0.5
    active = hwgen.import_network(module, model_path, data=x, steps=STEPS, weight_bits=2)
    x = torch.cat([x, torch.zeros(900, 9)])
    diluted = hwgen.import_network(module, model_path, data=x, steps=STEPS, weight_bits=2)
    assert diluted.agreement == pytest.approx(active.agreement, abs=0.03) and active.agreement < 0.9


def test_silent_output_on_few_samples_has_no_agreement(model_path):
    module = nn.Sequential(nn.Linear(9, 4), neuron.IFNode(v_threshold=100.0))
    result = hwgen.import_network(module, model_path, data=torch.rand(4, 9), steps=STEPS, **WIDEST)
    assert result.agreement is None and "No neuron of neurons_1 spikes" in str(result)

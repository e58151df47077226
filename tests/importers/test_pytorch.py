"""Each neuron, layer and calling convention, against the module that it was imported from."""

import numpy as np
import pytest
import snntorch
import torch
from snntorch import spikegen
from spikingjelly.activation_based import encoding, functional, layer, neuron
from torch import nn
from torch.nn import functional as F

import hwgen
from hwgen import HwgenError, Model
from hwgen.data import load_dataset
from hwgen.importers.pytorch.neurons import reset_state
from hwgen.network.nodes import Neuron, Remap
from support.frameworks import (
    WIDEST,
    amplify_weights,
    norse,
    rockpool,
    rockpool_combinators,
    run_model,
    run_steps,
    sinabs,
)

STEPS = 12


def create_spikes(*shape):
    return (torch.rand(16, STEPS, *shape) < 0.4).float()


def assert_model_outputs(path, x, expected):
    expected = np.asarray(expected)
    assert expected.std() > 0.05
    # A `ram` design and a campaign need every width to fit for any stored values.
    assert Model.load(path).network.reloadable_types
    outputs = run_model(path, x).reshape(expected.shape)
    # Rounding to 16 bits may move a spike, which changes the rest of that one sample.
    is_close = np.isclose(outputs, expected, atol=5e-3)
    sample_fractions = np.sort(is_close.reshape(len(x), -1).mean(axis=1))
    assert sample_fractions[1:].mean() > 0.985


def assert_model_scores(path, x, expected):
    expected = expected.detach().numpy()
    assert expected.std() > 0.05
    assert np.isclose(Model.load(path).scores(x.numpy()), expected, atol=0.01).mean() > 0.95


def create_hidden(neuron_class=snntorch.Leaky, **options):
    return neuron_class(beta=0.8, init_hidden=True, **options)


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class Heaviside(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.gt(0).float()


class HandwrittenAdaptive(nn.Module):
    """Has no state until its first step, and resets in place."""

    def reset(self):
        self.potential, self.adaptation = None, 0

    def forward(self, current):
        potential = current.clone() if self.potential is None else 0.7 * self.potential + current
        spikes = Heaviside.apply(potential - (0.6 + 0.3 * self.adaptation))
        potential[spikes > 0] = 0
        self.potential, self.adaptation = potential, 0.9 * self.adaptation + spikes
        return spikes


class HandwrittenQuadratic(nn.Module):
    """SpikingJelly's QIFNode, in torch functions."""

    def reset(self):
        self.potential = 0

    def forward(self, current):
        potential = self.potential + (current + self.potential * (self.potential - 0.8)) / 2
        spikes = Heaviside.apply(potential - 1)
        self.potential = potential * (1 - spikes)
        return spikes


def share_neurons(neurons, size):
    return nn.Sequential(neurons, nn.Linear(size, size), neurons)


class DoubledInput(snntorch.Leaky):
    def _base_state_function(self, input_):
        return super()._base_state_function(2 * input_)


NEURONS = {
    "if": lambda: neuron.IFNode(),
    "if-soft": lambda: neuron.IFNode(v_reset=None, v_threshold=0.7),
    "if-half-threshold": lambda: neuron.HalfThresholdIFNode(),
    "lif-rest": lambda: neuron.LIFNode(tau=3.0, v_reset=-0.3, v_threshold=0.2),
    "lif-soft": lambda: neuron.LIFNode(decay_input=False, v_reset=None),
    "plif": lambda: neuron.ParametricLIFNode(1.7),
    "cuba": lambda: neuron.CUBALIFNode(),
    "cuba-rest": lambda: neuron.CUBALIFNode(v_reset=-0.4),
    "integer-lif": lambda: neuron.ILIFNode(),
    "klif": lambda: neuron.KLIFNode(),
    "linear-recurrent": lambda: layer.LinearRecurrentContainer(neuron.IFNode(), 20, 20),
    "gated-recurrent": lambda: layer.ElementWiseRecurrentContainer(
        neuron.IFNode(), lambda spikes, x: x * (1 - spikes)
    ),
    "filter": lambda: nn.Sequential(neuron.IFNode(), layer.SynapseFilter(tau=3.0)),
    "delayed-spikes": lambda: nn.Sequential(neuron.IFNode(), layer.Delay(3)),
    "delayed-current": lambda: nn.Sequential(layer.Delay(2), neuron.IFNode()),
    "per-step-norm": lambda: nn.Sequential(
        layer.BatchNormThroughTime1d(STEPS, 20), neuron.IFNode()
    ),
    "sliding-psn": lambda: neuron.SlidingPSN(3, exp_init=False),
    "masked-psn": lambda: neuron.MaskedPSN(4, STEPS, lambda_init=1.0),
    "handwritten-quadratic": HandwrittenQuadratic,
    "shared-with-its-state": lambda: share_neurons(create_hidden(), 20),
    "leaky": lambda: create_hidden(),
    "leaky-zero": lambda: create_hidden(reset_mechanism="zero"),
    "leaky-zero-immediate": lambda: create_hidden(reset_mechanism="zero", reset_delay=False),
    "leaky-immediate": lambda: create_hidden(reset_delay=False),
    "synaptic-immediate": lambda: create_hidden(snntorch.Synaptic, alpha=0.6, reset_delay=False),
    "leaky-per-neuron": lambda: snntorch.Leaky(
        torch.rand(20), torch.rand(20) + 0.5, init_hidden=True
    ),
    "graded": lambda: create_hidden(graded_spikes_factor=0.5),
    "lapicque": lambda: snntorch.Lapicque(R=3.0, C=2.0, threshold=0.5, init_hidden=True),
    "synaptic": lambda: create_hidden(snntorch.Synaptic, alpha=0.6),
    "synaptic-zero": lambda: create_hidden(snntorch.Synaptic, alpha=0.6, reset_mechanism="zero"),
    "rleaky": lambda: create_hidden(snntorch.RLeaky, linear_features=20),
    "rleaky-one-to-one": lambda: create_hidden(
        snntorch.RLeaky, all_to_all=False, V=-0.4, reset_mechanism="zero"
    ),
    "rsynaptic": lambda: create_hidden(snntorch.RSynaptic, alpha=0.5, linear_features=20),
    "alpha": lambda: create_hidden(snntorch.Alpha, alpha=0.9),
    "alpha-subtract": lambda: create_hidden(snntorch.Alpha, alpha=0.9, reset_mechanism="subtract"),
    "subclass": lambda: create_hidden(DoubledInput),
    "handwritten-adaptive": HandwrittenAdaptive,
}


@pytest.mark.parametrize("name", NEURONS)
def test_neuron_matches_its_framework(name, model_path):
    module = amplify_weights(nn.Sequential(nn.Linear(9, 20), NEURONS[name](), nn.Linear(20, 4)))
    x = create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, run_steps(module, x))


RESTING = {"v_leak": torch.tensor(0.2), "v_reset": torch.tensor(-0.1), "v_th": torch.tensor(0.5)}
NORSE_CELLS = {
    "lif": lambda: norse.LIFCell(norse.LIFParameters(**RESTING)),
    "lif-box": lambda: norse.LIFBoxCell(norse.LIFBoxParameters(**RESTING), dt=0.003),
    "lif-recurrent": lambda: norse.LIFRecurrentCell(20, 20),
    "iaf": lambda: norse.IAFCell(norse.IAFParameters(v_reset=torch.tensor(-0.3))),
    "li": lambda: norse.LICell(norse.LIParameters(v_leak=torch.tensor(0.3))),
    "li-linear": lambda: norse.LILinearCell(20, 20),
    "adaptive": lambda: norse.LSNNCell(),
    "recurrent-sequential": lambda: norse.RecurrentSequential(norse.LIFCell(), nn.Linear(20, 20)),
}


@pytest.mark.parametrize("name", NORSE_CELLS)
def test_norse_cell_gets_its_state_back_on_each_step(name, model_path):
    module = norse.SequentialState(nn.Linear(9, 20), NORSE_CELLS[name](), nn.Linear(20, 4))
    module, x = amplify_weights(module), create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    state, outputs = None, []
    for frame in x.unbind(1):
        output, state = module(frame, state)
        outputs.append(output.detach())
    assert_model_outputs(model_path, x, torch.stack(outputs, 1))


activation = sinabs.activation
SAMPLES_FIRST_NEURONS = {
    "iaf": lambda: sinabs.layers.IAF(),
    "iaf-bounded": lambda: sinabs.layers.IAF(min_v_mem=-1.0),
    "iaf-single": lambda: sinabs.layers.IAF(
        spike_fn=activation.SingleSpike, reset_fn=activation.MembraneReset()
    ),
    "iaf-limited": lambda: sinabs.layers.IAF(spike_fn=activation.MaxSpike(2)),
    "lif": lambda: sinabs.layers.LIF(tau_mem=3.0, tau_syn=2.0, min_v_mem=-0.5),
    "lif-unnormalized": lambda: sinabs.layers.LIF(tau_mem=3.0, norm_input=False),
    "lif-recurrent": lambda: sinabs.layers.LIFRecurrent(2.0, nn.Linear(20, 20, bias=False)),
    "adaptive": lambda: sinabs.layers.ALIF(tau_mem=2.0, tau_adapt=5.0),
    "leak": lambda: sinabs.layers.ExpLeak(tau_mem=3.0),
    "merged-axes": lambda: nn.Sequential(
        sinabs.layers.FlattenTime(),
        sinabs.layers.IAFSqueeze(batch_size=16),
        sinabs.layers.UnflattenTime(16),
    ),
}


@pytest.mark.parametrize("name", SAMPLES_FIRST_NEURONS)
def test_sinabs_layer_matches_sinabs(name, model_path):
    module = nn.Sequential(nn.Linear(9, 20), SAMPLES_FIRST_NEURONS[name](), nn.Linear(20, 4))
    module, x = amplify_weights(module), create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, module(x).detach())


def test_network_converted_by_sinabs_takes_merged_samples_and_steps(model_path):
    layers = [nn.Conv2d(2, 4, 3), nn.ReLU(), sinabs.layers.SumPool2d(2), nn.Flatten()]
    ann = amplify_weights(nn.Sequential(*layers, nn.Linear(36, 5), nn.ReLU()))
    module, x = sinabs.from_model(ann, batch_size=16).spiking_model, create_spikes(2, 8, 8)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, module(x.flatten(0, 1)).detach().reshape(16, STEPS, 5))


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: rockpool.LIFTorch(20, tau_syn=0.003, bias=0.02),
        lambda: rockpool.LIFTorch(20, tau_syn=0.001, has_rec=True, max_spikes_per_dt=1),
        lambda: rockpool.LIFNeuronTorch(20),
        lambda: rockpool.ExpSynTorch(20),
    ],
)
def test_rockpool_module_matches_rockpool(create_layer, model_path):
    module = rockpool_combinators.Sequential(rockpool.LinearTorch((9, 20)), create_layer())
    x = create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, module(x)[0].detach())


STEPS_FIRST_MODULES = {
    "norse": lambda: norse.SequentialState(nn.Linear(9, 20), norse.LIF(), norse.LI()),
    "norse-lift": lambda: norse.SequentialState(
        norse.Lift(nn.Linear(9, 8)), norse.LIFRecurrent(8, 6)
    ),
    "parallel": lambda: snntorch.LeakyParallel(9, 20, threshold=0.2),
    "delay": lambda: nn.Sequential(
        nn.Linear(9, 20), neuron.IFNode(step_mode="m"), layer.Delay(2, "m"), nn.Linear(20, 4)
    ),
    "sliding-psn": lambda: nn.Sequential(nn.Linear(9, 20), neuron.SlidingPSN(3, step_mode="m")),
    "masked-psn": lambda: nn.Sequential(
        nn.Linear(9, 20), neuron.MaskedPSN(4, STEPS, 1.0, step_mode="m")
    ),
    "running-sum": lambda: nn.Sequential(nn.Linear(9, 20), Function(lambda x: x.cumsum(0) / 8)),
    "delayed-sum": lambda: nn.Sequential(
        nn.Linear(9, 20),
        Function(lambda x: x - 0.5 * F.pad(x, (0, 0, 0, 0, 1, -1))),
        neuron.IFNode(step_mode="m"),
    ),
    "temporal-norm": lambda: nn.Sequential(
        nn.Linear(9, 20),
        Function(lambda x: x * torch.linspace(0.5, 2, STEPS).view(-1, 1, 1)),
        neuron.LIFNode(step_mode="m"),
    ),
}


@pytest.mark.parametrize("name", STEPS_FIRST_MODULES)
def test_module_that_takes_steps_first(name, model_path):
    module, x = amplify_weights(STEPS_FIRST_MODULES[name]()), create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    result = module(x.transpose(0, 1))
    result = result[0] if isinstance(result, tuple) else result
    assert_model_outputs(model_path, x, result.detach().transpose(0, 1))


def create_block(input_count=2, output_count=4, kernel=3, **options):
    options = {"padding": "same"} | options
    return nn.Sequential(nn.Conv2d(input_count, output_count, kernel, **options), neuron.IFNode())


def add_in_place(x, block):
    output = block(x)
    output += x
    return output


LAYERS = {
    "sew-add": lambda: [create_block(), Function(add_in_place, create_block(4))],
    "sew-and": lambda: [create_block(), Function(lambda x, f: x * f(x), create_block(4))],
    "sew-iand": lambda: [create_block(), Function(lambda x, f: x * (1 - f(x)), create_block(4))],
    "concatenation": lambda: [
        Function(lambda x, f, g: torch.cat([f(x), x, g(x)], 1), create_block(), nn.Conv2d(2, 3, 1)),
        create_block(9),
    ],
    "channel-slices": lambda: [create_block(), Function(lambda x: x[:, 1:3] - x[:, :2].flip(1))],
    "channel-padding": lambda: [
        Function(lambda x: F.pad(x[..., ::2, ::2], (0, 0, 0, 0, 1, 2))),
        create_block(5),
    ],
    **{
        f"padding-{mode}": lambda mode=mode: [create_block(padding=(1, 2), padding_mode=mode)]
        for mode in ("reflect", "replicate", "circular")
    },
    "padding-constant": lambda: [nn.ConstantPad2d((1, 0, 2, 1), 0.5), create_block(padding=0)],
    "padding-same-even": lambda: [create_block(kernel=(2, 4))],
    "cropping": lambda: [create_block(), Function(lambda x: x[..., 1:-2, 3:])],
    "upsampling": lambda: [create_block(), nn.Upsample(scale_factor=2), create_block(4)],
    "bilinear": lambda: [create_block(), nn.Upsample(scale_factor=2, mode="bilinear")],
    "transposed": lambda: [nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2), neuron.IFNode()],
    "grouped-dilated": lambda: [create_block(dilation=2, groups=2), create_block(4, groups=4)],
    "norm-before-max": lambda: [
        *(nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.MaxPool2d(3, 2, 1), create_hidden())
    ],
    "norm-before-padding": lambda: [
        nn.BatchNorm2d(2),
        nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 0)),
        nn.AvgPool2d(2, 1, 1),
        create_hidden(),
    ],
    "spatial-mean": lambda: [
        create_block(),
        nn.Conv2d(4, 3, 1),
        Function(lambda x: x.mean((2, 3))),
    ],
    "spatial-max": lambda: [create_block(), nn.Conv2d(4, 3, 1), Function(lambda x: x.amax((2, 3)))],
    "adaptive": lambda: [create_block(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)],
    "adaptive-uneven": lambda: [create_block(), nn.AdaptiveAvgPool2d((3, 11))],
    "adaptive-max": lambda: [nn.Conv2d(2, 3, 1), nn.AdaptiveMaxPool2d(3), neuron.IFNode()],
    "pool-ceiling": lambda: [create_block(), nn.AvgPool2d(3, 2, 1, True, count_include_pad=False)],
    "pool-dilated": lambda: [nn.Conv2d(2, 3, 1), nn.MaxPool2d(3, 2, 1, 2), neuron.IFNode()],
    "channels-last": lambda: [
        *(create_block(), Function(lambda x: x.permute(0, 2, 3, 1).flatten(1)), nn.Linear(256, 3))
    ],
    "two-linear": lambda: [
        *(nn.Flatten(), nn.Linear(128, 9), nn.Linear(9, 7), nn.BatchNorm1d(7), create_hidden())
    ],
    "relu": lambda: [
        nn.Conv2d(2, 3, 3),
        nn.ReLU6(),
        nn.Conv2d(3, 2, 1),
        nn.ReLU(),
        neuron.IFNode(),
    ],
    "leaky-relu": lambda: [nn.Conv2d(2, 3, 3), nn.LeakyReLU(0.2), nn.Conv2d(3, 3, 1), nn.PReLU(3)],
    "spatial-min": lambda: [create_block(), nn.Conv2d(4, 3, 1), Function(lambda x: x.amin((2, 3)))],
    "flat-neurons": lambda: [nn.Conv2d(2, 2, 3), nn.Flatten(), create_hidden()],
    "one-axis": lambda: [nn.Flatten(2), nn.Conv1d(2, 3, 5, 2, 2), nn.MaxPool1d(2), neuron.IFNode()],
    "recurrent-convolution": lambda: [
        *(nn.Conv2d(2, 3, 3), create_hidden(snntorch.RLeaky, conv2d_channels=3, kernel_size=3))
    ],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_torch(name, model_path):
    module, x = amplify_weights(nn.Sequential(*LAYERS[name]())), create_spikes(2, 8, 8)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, run_steps(module, x))


def test_zero_padding_becomes_the_padding_of_its_convolution(model_path):
    module = amplify_weights(nn.Sequential(nn.ZeroPad2d((2, 2, 1, 1)), create_block(padding=0)))
    x = create_spikes(2, 8, 8)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert not any(isinstance(node, Remap) for node in Model.load(model_path).network.nodes)
    assert_model_outputs(model_path, x, run_steps(module, x))


class TimeLoop(nn.Module):
    """Takes [sample, step, input], feeds its spikes back by hand, and ends in a leaky readout."""

    def __init__(self, join):
        super().__init__()
        self.hidden, self.feedback = nn.Linear(9, 20), nn.Linear(20, 20)
        self.output, self.join = nn.Linear(20, 6), join
        self.neurons = snntorch.Leaky(0.8)
        self.readout = snntorch.Leaky(0.9, reset_mechanism="none")

    def forward(self, x):
        reset_state(self)
        spikes, potentials = torch.zeros(len(x), 20), []
        for frame in x.unbind(1):
            spikes = self.neurons(self.hidden(frame) + self.feedback(spikes))[0]
            potentials.append(self.readout(self.output(spikes) / 8)[1])
        return self.join(potentials)


JOINS = {
    "python-mean": lambda steps: sum(steps) / len(steps),
    "mean": lambda steps: torch.stack(steps, 1).mean(1),
    "time-last": lambda steps: torch.stack(steps, -1).sum(-1),
    "max": lambda steps: torch.stack(steps).max(0)[0],
    "last": lambda steps: steps[-1],
    "softmax": lambda steps: F.softmax(steps[-1], 1),
    "log-softmax": lambda steps: F.log_softmax(torch.stack(steps).max(0)[0], 1),
    "softmax-per-step": lambda steps: torch.stack(steps).softmax(-1).mean(0),
    "population": lambda steps: sum(steps).view(-1, 2, 3).sum(2),
    "linear-after-sum": lambda steps: F.linear(sum(steps), torch.eye(6)[:4] / 2, torch.ones(4)),
}


@pytest.mark.parametrize("name", JOINS)
def test_time_loop_keeps_its_feedback_and_its_readout(name, model_path):
    module, x = amplify_weights(TimeLoop(JOINS[name])), create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_scores(model_path, x, module(x))


def test_voting_layer_becomes_the_population_of_the_decoder(model_path):
    module = amplify_weights(nn.Sequential(nn.Linear(9, 12), neuron.IFNode(), layer.VotingLayer(3)))
    x = create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    model = Model.load(model_path)
    assert (model.pipeline.decoder.population, len(model.network.synapses)) == (3, 1)
    assert_model_scores(model_path, x, torch.tensor(run_steps(module, x).sum(1)))


def test_non_spiking_readout_with_real_inputs_is_one_leaky_neuron(model_path):
    module = amplify_weights(
        nn.Sequential(layer.Linear(9, 4), neuron.NonSpikingLIFNode(3.0, "max-mem"))
    )
    functional.set_step_mode(module, "m")
    x = torch.randn(16, STEPS, 9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_scores(model_path, x, module(x.transpose(0, 1)))
    node_types = [type(node).__name__ for node in Model.load(model_path).network.nodes]
    assert node_types == ["Synapse", "Scale", "Neuron"]


@pytest.mark.parametrize("v_reset", [None, 0.2])
def test_potential_is_read_after_its_reset(v_reset, model_path):
    read_potential = Function(lambda x, node: (node(x), node.v)[1], neuron.LIFNode(v_reset=v_reset))
    module, x = amplify_weights(nn.Sequential(nn.Linear(9, 20), read_potential)), create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, run_steps(module, x))


@pytest.mark.parametrize("create", [neuron.IFNode, lambda: snntorch.Leaky(1.0, init_hidden=True)])
def test_potential_equal_to_the_threshold_fires_as_in_its_framework(create, model_path):
    module = nn.Sequential(nn.Linear(1, 2, bias=False), create())
    module[0].weight.data = torch.tensor([[0.5], [0.25]])
    x = (torch.rand(64, STEPS, 1) < 0.7).float()
    hwgen.import_network(module, model_path, data=x)
    np.testing.assert_array_equal(run_model(model_path, x), run_steps(module, x))


class StaticLoop(nn.Module):
    """Repeats one frame, needs batches of 24, and stores its results instead of returning them."""

    def __init__(self, encode=lambda x: x.expand(STEPS, -1, -1)):
        super().__init__()
        self.linear, self.neurons, self.encode = nn.Linear(16, 5), snntorch.Leaky(0.9), encode

    def forward(self, x):
        self.neurons.reset_mem()
        steps = [self.neurons(self.linear(frame)) for frame in self.encode(x.view(24, -1))]
        self.records = {"potentials": [step[1] for step in steps]}
        self.records["spikes"] = [step[0] for step in steps]


@pytest.mark.parametrize("output", [None, "records.potentials"])
def test_fixed_batch_size_and_results_in_an_attribute(output, model_path):
    module, x = amplify_weights(StaticLoop()), torch.rand(24, 16)
    result = hwgen.import_network(module, model_path, data=x, output=output, **WIDEST)
    module(x)
    assert result.steps == STEPS
    assert_model_outputs(
        model_path, x, torch.stack(module.records["potentials" if output else "spikes"], 1).detach()
    )


@pytest.mark.parametrize("encoder", [None, "poisson"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda x: spikegen.rate(x, num_steps=STEPS, gain=0.5),
        lambda x: [encoding.PoissonEncoder()(x / 2) for _ in range(STEPS)],
    ],
)
def test_poisson_encoder_of_the_module_moves_to_the_host(encode, encoder, model_path):
    module, x = amplify_weights(StaticLoop(encode)), torch.rand(24, 1, 4, 4)
    hwgen.import_network(module, model_path, data=x, steps=STEPS, encoder=encoder, **WIDEST)
    spikes = torch.tensor(Model.load(model_path).pipeline.encode(x.numpy())).float()
    assert spikes.mean().item() == pytest.approx(x.mean().item() / 2, abs=0.02)
    module.encode = lambda _: spikes.flatten(2).transpose(0, 1)
    module(x)
    assert_model_outputs(model_path, x, torch.stack(module.records["spikes"], 1).detach())


def test_host_encodes_images_for_a_module_that_takes_spikes(model_path):
    module = amplify_weights(nn.Sequential(nn.Flatten(), nn.Linear(784, 10), neuron.IFNode()))
    hwgen.import_network(
        module, model_path, data="sample:samples=40", steps=4, encoder="poisson", **WIDEST
    )
    model, images = Model.load(model_path), load_dataset("sample").x_test[:20]
    spikes = torch.tensor(model.pipeline.encode(images)).float()
    assert model.network.input.is_spikes and model.network.frames == 4
    assert np.mean(model.scores(images) == run_steps(module, spikes).sum(1)) > 0.98


class SlightlyAdaptive(neuron.LIFNode):
    """Differs from its base class on a small fraction of the samples."""

    def multi_step_forward(self, currents):
        potential = adaptation = torch.zeros_like(currents[0])
        all_spikes = []
        for current in currents:
            potential = potential + (current - potential) / self.tau
            spikes = (potential >= self.v_threshold + 0.01 * adaptation).float()
            potential, adaptation = potential * (1 - spikes), 0.9 * adaptation + spikes
            all_spikes.append(spikes)
        return torch.stack(all_spikes)


def test_small_change_in_a_subclass_is_not_dropped(model_path):
    module = nn.Sequential(nn.Linear(12, 8), SlightlyAdaptive(step_mode="m"))
    x = 4 * torch.rand(1000, 12)
    hwgen.import_network(module, model_path, data=x, steps=4, **WIDEST)
    expected = module(x.expand(4, -1, -1)).sum(0).numpy()
    plain = neuron.LIFNode(step_mode="m")(module[0](x).expand(4, -1, -1)).sum(0).detach().numpy()
    assert 0.95 < (plain == expected).all(axis=1).mean() < 0.995
    assert (Model.load(model_path).scores(x.numpy()) == expected).all(axis=1).mean() >= 0.995


def test_subclass_with_unchanged_dynamics_is_still_one_node(model_path):
    class Renamed(neuron.LIFNode):
        pass

    module = amplify_weights(nn.Sequential(nn.Linear(9, 6), Renamed()))
    hwgen.import_network(module, model_path, data=create_spikes(9))
    assert sum(isinstance(node, Neuron) for node in Model.load(model_path).network.nodes) == 1


@pytest.mark.parametrize("create", [lambda: snntorch.Leaky(0.8), norse.LIFBoxCell])
def test_neuron_module_with_explicit_states_serves_two_layers(create, model_path):
    def run_layers(x, neurons, *layers):
        is_norse = isinstance(neurons, norse.LIFBoxCell)
        states = [None if is_norse else torch.zeros(len(x), f.out_features) for f in layers]
        outputs = []
        for spikes in x.unbind(1):
            for index, linear in enumerate(layers):
                spikes, states[index] = neurons(linear(spikes) * (1 + 4 * is_norse), states[index])
            outputs.append(spikes)
        return torch.stack(outputs, 1)

    module = amplify_weights(Function(run_layers, create(), nn.Linear(9, 20), nn.Linear(20, 4)))
    x = create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, module(x).detach())
    assert sum(isinstance(node, Neuron) for node in Model.load(model_path).network.nodes) == 2


@pytest.mark.parametrize("steps", [2, STEPS])
def test_loop_whose_first_step_skips_its_feedback_is_one_layer(steps, model_path):
    def run_layer(x, neurons, linear, feedback):
        neurons.reset()
        outputs = []
        for frame in x.unbind(1):
            current = linear(frame)
            outputs.append(neurons(current + feedback(outputs[-1]) if outputs else current))
        return torch.stack(outputs, 1)

    layers = nn.Linear(9, 20), nn.Linear(20, 20, bias=False)
    module = amplify_weights(Function(run_layer, neuron.IFNode(), *layers))
    x = create_spikes(9)[:, :steps]
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_outputs(model_path, x, module(x).detach())


class NeverReset(nn.Module):
    potential = 0

    def forward(self, current):
        self.potential = 0.5 * self.potential + current
        return Heaviside.apply(self.potential - 1)


def convolve_steps(x, convolution):
    return convolution(F.pad(x.permute(1, 2, 0), (2, 0))).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("create_layers", "cause"),
    [
        (lambda: [nn.Sigmoid(), create_hidden()], "submodule '1' uses sigmoid"),
        (lambda: [nn.LayerNorm(6), create_hidden()], "uses layer_norm"),
        (lambda: [neuron.EIFNode()], "submodule '1' is a EIFNode"),
        (lambda: [snntorch.SLSTM(6, 6, init_hidden=True)], "uses lstm_cell"),
        (lambda: [neuron.PSN(STEPS)], "submodule '1' is a PSN whose spikes depend on .* later"),
        (lambda: [create_hidden(inhibition=True)], "submodule '1' is a Leaky with inhibition"),
        (lambda: [share_neurons(neuron.LIFNode(), 6)], "'1.0' serves several layers"),
        (lambda: [share_neurons(sinabs.layers.IAF(), 6)], "one neuron module per layer$"),
        (lambda: [Function(F.dropout), create_hidden()], "pass training=self.training"),
        (lambda: [Function(lambda x: torch.tensor(x.numpy())), create_hidden()], "through NumPy"),
        (
            lambda: [Function(convolve_steps, nn.Conv1d(6, 6, 3)), neuron.IFNode(step_mode="m")],
            "step axis",
        ),
        (lambda: [NeverReset()], "if 1.potential is a state, clear it in a method reset"),
        (lambda: [nn.Softmax(1), create_hidden()], "softmax before the end"),
        (lambda: [nn.BatchNorm1d(6, track_running_stats=False), create_hidden()], "each batch"),
        (lambda: [Function(lambda x: x + torch.randn(6)), create_hidden()], "uses noise"),
        (lambda: [create_hidden(), Function(lambda x: x.argmax(1, True) * 1.0)], "uses argmax"),
        (lambda: [Function(lambda x: x - x.mean(0)), create_hidden()], "different samples"),
        (lambda: [nn.Linear(7, 2), create_hidden()], "does not run on samples"),
        (lambda: [neuron.IFNode(v_threshold=1e3), nn.Linear(6, 2)], "never spikes"),
    ],
)
def test_refusal_names_its_cause(create_layers, cause, model_path):
    module = amplify_weights(nn.Sequential(nn.Linear(9, 6), *create_layers()))
    with pytest.raises(HwgenError, match=cause):
        hwgen.import_network(module, model_path, data=torch.cat([create_spikes(9)] * 2))
    assert not model_path.exists()


@pytest.mark.parametrize(
    ("join", "cause"),
    [
        (lambda steps: torch.relu(sum(steps)), "maximum after adding up the steps"),
        (lambda steps: steps[3], "sum, mean, maximum or last of all"),
    ],
)
def test_readout_that_the_decoder_cannot_compute_is_refused(join, cause, model_path):
    with pytest.raises(HwgenError, match=cause):
        hwgen.import_network(amplify_weights(TimeLoop(join)), model_path, data=create_spikes(9))


def test_steps_that_contradict_the_data_are_refused(model_path):
    module = amplify_weights(nn.Sequential(nn.Linear(9, 6), neuron.IFNode()))
    with pytest.raises(HwgenError, match="steps=5, but the module runs 12"):
        hwgen.import_network(module, model_path, data=create_spikes(9), steps=5)


def test_one_threshold_function_serves_a_loop_over_layers(model_path):
    def run_layers(x, *layers):
        potentials, total = [0, 0], 0
        for _ in range(STEPS):
            spikes = x
            for index, linear in enumerate(layers):
                potentials[index] = 0.75 * potentials[index] + linear(spikes)
                spikes = Heaviside.apply(potentials[index] - 1)
                potentials[index] = potentials[index] - spikes
            total += spikes
        return total / STEPS

    module = amplify_weights(Function(run_layers, nn.Linear(9, 20), nn.Linear(20, 4)))
    x = torch.randint(256, (16, 9)) / 255
    hwgen.import_network(module, model_path, data=x, steps=STEPS, **WIDEST)
    assert_model_scores(model_path, x, module(x))


def test_plain_torch_network_with_einsum_and_masked_assignment(model_path):
    def run_layers(x, hidden, output):
        currents = torch.einsum("btc,cd->btd", (x, hidden.weight.T))
        synapse = potential = torch.zeros(len(x), 20)
        all_spikes = []
        for step in range(x.shape[1]):
            spikes = torch.zeros_like(potential)
            spikes[potential > 1] = 1.0
            potential = (0.9 * potential + synapse) * (1 - spikes)
            synapse = 0.8 * synapse + currents[:, step]
            all_spikes.append(spikes)
        return torch.einsum("btc,dc->btd", torch.stack(all_spikes, 1), output.weight).max(1)[0]

    module = amplify_weights(Function(run_layers, nn.Linear(9, 20), nn.Linear(20, 4)))
    x = create_spikes(9)
    hwgen.import_network(module, model_path, data=x, **WIDEST)
    assert_model_scores(model_path, x, module(x))


def test_static_samples_need_steps_and_the_module_is_left_unchanged(model_path):
    module = nn.Sequential(nn.Linear(9, 6), nn.BatchNorm1d(6), create_hidden())
    state = {key: value.clone() for key, value in module.state_dict().items()}
    with pytest.raises(HwgenError, match="steps="):
        hwgen.import_network(module, model_path, data=torch.rand(8, 9))
    assert hwgen.import_network(module, model_path, data=torch.rand(8, 9), steps=3).steps == 3
    assert module.training and not module[0]._forward_hooks
    assert all(torch.equal(value, state[key]) for key, value in module.state_dict().items())

"""Networks as users of each framework write and train them."""

# ruff: noqa: E402
import sys

# Rockpool imports samna if Sinabs has installed it, and that import downloads a package.
sys.modules["samna"] = None

import brevitas.nn as brevitas
import norse.torch as norse
import numpy as np
import sinabs
import sinabs.layers
import snntorch
import torch
from rockpool.nn import combinators as rockpool_combinators
from rockpool.nn import modules as rockpool
from spikingjelly.activation_based import functional, layer, neuron, surrogate
from torch import nn
from torch.nn import functional as F

import hwgen
from hwgen.importers.pytorch.neurons import reset_state
from hwgen.network import reference

__all__ = ["brevitas", "norse", "rockpool", "rockpool_combinators", "sinabs"]

WIDEST = {"weight_bits": 16, "membrane_bits": 24}


def create_lif_node(reset, **options):
    v_reset = 0.0 if reset == "zero" else None
    return neuron.LIFNode(v_reset=v_reset, surrogate_function=surrogate.ATan(), **options)


class SpikingJellyDense(nn.Sequential):
    """Is called once per step."""

    steps = 8

    def __init__(self, reset="zero"):
        super().__init__(
            layer.Flatten(),
            layer.Linear(784, 128),
            create_lif_node(reset),
            layer.Linear(128, 10, bias=False),
            create_lif_node(reset),
        )

    def compute_scores(self, images):
        functional.reset_net(self)
        return sum(self(images) for _ in range(self.steps))

    def export_nir(self):
        from spikingjelly.activation_based.nir_exchange import export_to_nir

        functional.reset_net(self)
        return export_to_nir(nn.Sequential(*list(self)[1:]), torch.zeros(1, 784))


class SpikingJellyConvolutional(nn.Module):
    """Repeats its image, runs each layer on all steps at once, and returns rates."""

    steps = 4

    def __init__(self, reset="subtract"):
        super().__init__()
        self.body = nn.Sequential(
            layer.Conv2d(1, 8, 3, padding=1, bias=False),
            layer.BatchNorm2d(8),
            create_lif_node(reset, decay_input=False),
            layer.MaxPool2d(2, 2),
            layer.Conv2d(8, 16, 3, padding=1, bias=False),
            layer.BatchNorm2d(16),
            create_lif_node(reset, decay_input=False),
            layer.AvgPool2d(2, 2),
            layer.Flatten(),
            layer.Dropout(0.1),
            layer.Linear(16 * 7 * 7, 10),
            create_lif_node(reset, decay_input=False),
        )
        functional.set_step_mode(self, "m")

    def forward(self, images):
        return self.body(images.unsqueeze(0).repeat(self.steps, 1, 1, 1, 1)).mean(0)

    def compute_scores(self, images):
        functional.reset_net(self)
        return self(images) * self.steps


class SnnTorchDense(nn.Module):
    """Loops over time itself, and returns the spikes and the potentials of every step."""

    steps = 15

    def __init__(self, reset="subtract", create_linear=nn.Linear):
        super().__init__()
        self.hidden, self.output = create_linear(784, 128), create_linear(128, 10)
        self.hidden_neurons = snntorch.Leaky(0.95, reset_mechanism=reset)
        self.output_neurons = snntorch.Leaky(0.95, reset_mechanism=reset)

    def forward(self, pixels):
        hidden_potential = self.hidden_neurons.init_leaky()
        potential = self.output_neurons.init_leaky()
        all_spikes, all_potentials = [], []
        for _ in range(self.steps):
            spikes, hidden_potential = self.hidden_neurons(self.hidden(pixels), hidden_potential)
            spikes, potential = self.output_neurons(self.output(spikes), potential)
            all_spikes.append(spikes)
            all_potentials.append(potential)
        return torch.stack(all_spikes), torch.stack(all_potentials)

    def compute_scores(self, images):
        return self(images.flatten(1))[0].sum(0)

    def export_nir(self):
        """snnTorch's exporter needs hidden states, and one beta and threshold per neuron."""
        from snntorch.export_nir import export_to_nir

        layers = []
        for linear in (self.hidden, self.output):
            ones = torch.ones(linear.out_features)
            layers += [linear, snntorch.Leaky(0.95 * ones, ones, init_hidden=True)]
        return export_to_nir(nn.Sequential(*layers), torch.zeros(784))


class SnnTorchConvolutional(nn.Module):
    """Takes one step, keeps its state hidden, and pools before its neurons."""

    steps = 8

    def __init__(self, reset="zero"):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 5), nn.Conv2d(8, 16, 5)
        self.output = nn.Linear(256, 10)
        self.neurons = nn.ModuleList(
            snntorch.Leaky(0.5, reset_mechanism=reset, init_hidden=True) for _ in range(3)
        )

    def forward(self, images):
        spikes = self.neurons[0](F.max_pool2d(self.first((images - 0.3) / 0.35), 2))
        spikes = self.neurons[1](F.max_pool2d(self.second(spikes), 2))
        return self.neurons[2](self.output(spikes.view(len(spikes), -1)))

    def compute_scores(self, images):
        reset_state(self)
        return sum(self(images) for _ in range(self.steps))


class BrevitasDense(SnnTorchDense):
    steps = 8
    export_nir = None

    def __init__(self):
        super().__init__(
            "subtract", lambda *sizes: brevitas.QuantLinear(*sizes, weight_bit_width=4)
        )


class NorseDense(norse.SequentialState):
    """Is called once per step with its state, and ends in a leaky integrator."""

    steps = 12

    def __init__(self):
        super().__init__(
            nn.Linear(784, 128),
            norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.4))),
            nn.Linear(128, 10),
            norse.LIBoxCell(),
        )

    def compute_scores(self, images):
        total, state = 0, None
        for _ in range(self.steps):
            potentials, state = self(images.flatten(1), state)
            total = total + potentials
        return total

    def export_nir(self):
        return norse.to_nir(self, torch.zeros(1, 784))


class SinabsDense(nn.Sequential):
    """Takes [sample, step, input], and fires several spikes per step."""

    steps = 6

    def __init__(self):
        super().__init__(
            nn.Linear(784, 128, bias=False),
            sinabs.layers.IAF(min_v_mem=-1.0),
            nn.Linear(128, 10, bias=False),
            sinabs.layers.IAF(min_v_mem=-1.0),
        )

    def compute_scores(self, images):
        reset_state(self)
        return self(images.flatten(1)[:, None].expand(-1, self.steps, -1)).sum(1)

    def export_nir(self):
        return sinabs.to_nir(self, torch.zeros(1, 1, 784))


class RockpoolDense(nn.Module):
    steps = 8

    def __init__(self):
        super().__init__()
        self.body = rockpool_combinators.Sequential(
            rockpool.LinearTorch((784, 128)),
            rockpool.LIFTorch(128, tau_syn=0.002, threshold=2.0),
            rockpool.LinearTorch((128, 10)),
            rockpool.ExpSynTorch(10, tau=0.001),
        )
        # The exporter drops a neuron's bias, and an untrained time constant cannot turn negative.
        for name, value in self.body.named_parameters():
            value.requires_grad_(name.endswith("weight"))

    def forward(self, frames):
        return self.body(frames)[0].mean(1)

    def compute_scores(self, images):
        self.body.reset_state()
        return self(images.flatten(1)[:, None].expand(-1, self.steps, -1))

    def export_nir(self):
        from rockpool.nn.modules.torch.nir import to_nir

        return to_nir(self.body)


CLASSIFIERS = [
    SpikingJellyDense,
    SpikingJellyConvolutional,
    SnnTorchDense,
    SnnTorchConvolutional,
    BrevitasDense,
    NorseDense,
    SinabsDense,
    RockpoolDense,
]


def train_classifier(module, x, y, batch_count, batch_size=64, learning_rate=3e-3):
    """`x` is uint8 images, or float samples."""
    optimiser = torch.optim.Adam((value for _, value in module.named_parameters()), learning_rate)
    x, y = torch.as_tensor(x), torch.as_tensor(y).long()
    for _ in range(batch_count):
        indices = torch.randint(len(x), (batch_size,))
        optimiser.zero_grad()
        F.cross_entropy(module.compute_scores(to_real(x[indices])), y[indices]).backward()
        optimiser.step()
    return module.eval()


def predict_classes(module, x):
    with torch.no_grad():
        batches = torch.as_tensor(x).split(100)
        return np.concatenate([module.compute_scores(to_real(b)).argmax(1) for b in batches])


def to_real(x):
    return x / 255 if x.dtype == torch.uint8 else x


def amplify_weights(module):
    """Freshly initialised weights are too small to make spikes."""
    for _, part in module.named_modules():
        if isinstance(part, nn.Linear | nn.modules.conv._ConvNd):
            part.weight.data *= 5
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.track_running_stats:
            for values in (part.weight, part.bias, part.running_mean):
                if values is not None:
                    values.data.normal_()
            part.running_var.uniform_(0.5, 2)
    return module.eval()


def run_steps(module, x):
    """A single-step module's [sample, step, ...] outputs for [sample, step, ...] inputs."""
    reset_state(module)
    with torch.no_grad():
        return torch.stack([module(frame) for frame in x.unbind(1)], 1).numpy()


def run_model(path, x):
    """A model file's real [sample, step, ...] outputs."""
    model = hwgen.Model.load(path)
    outputs = reference.run(model.network, model.pipeline.encode(np.asarray(x)))
    return outputs * model.pipeline.decoder.unit


def run_snntorch_braille(weights, reset, is_late, spikes):
    """The NIR paper's recurrent networks run by snnTorch, on [sample, step, 12] input."""
    hidden_count = len(weights["fc1.weight"])
    decays = [{key: weights[f"{n}.{key}"] for key in ("alpha", "beta")} for n in ("lif1", "lif2")]
    layers = [
        snntorch.RSynaptic(**decays[0], linear_features=hidden_count, reset_mechanism=reset),
        snntorch.Synaptic(**decays[1], reset_mechanism=reset),
    ]
    layers[0].recurrent.weight.data = weights["lif1.recurrent.weight"]
    layers[0].recurrent.bias.data = weights.get("lif1.recurrent.bias", torch.zeros(hidden_count))
    if not is_late:
        # snnTorch 1.0's RSynaptic ignores reset_delay=False, so the reset is made below.
        for neurons in layers:
            neurons.state_function = neurons._base_int
    outputs = []
    with torch.no_grad():
        for x in torch.tensor(spikes, dtype=torch.float32).unbind(1):
            for name, neurons in zip(("fc1", "fc2"), layers, strict=True):
                x = neurons(F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias")))[0]
                if not is_late:
                    amount = neurons.mem if reset == "zero" else neurons.threshold
                    neurons.mem = neurons.mem - x * amount
            outputs.append(x)
    return torch.stack(outputs, 1).numpy()

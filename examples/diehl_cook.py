"""hwgen's fragmenter in front of BindsNET's Diehl & Cook network, which learns by STDP.

    python examples/diehl_cook.py --data mnist --faults saf:0.1

BindsNET (AGPL-3.0) is not a dependency of hwgen: `pip install bindsnet==0.3.4` first.
Each of two fragments is shown for half of the steps, as in App. B.7 of the fragmentation paper.
"""

import argparse

import numpy as np
import torch
from bindsnet.models import DiehlAndCook2015
from bindsnet.network.monitors import Monitor

from hwgen.data import load_test_split, load_train_split
from hwgen.faults import Layer, parse_faults
from hwgen.progress import progress
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Pipeline

BATCH_SIZE = 16
PEAK_SPIKE_PROBABILITY = 0.128  # 128 Hz in steps of 1 ms


def create_faulty_network(inputs, neurons, faults):
    """Weights span [0, 1] here, so SA0 reads as 0 and SA1 as 1, whatever STDP stores."""
    network = DiehlAndCook2015(inputs, n_neurons=neurons, inh=120, reduction=torch.sum)
    layer = Layer("input", (neurons, inputs), weight_bits=8)
    layer_faults = parse_faults(faults).draw([layer]).layers[layer.name]
    stuck = torch.tensor(layer_faults.stuck_mask.T != 0)
    values = torch.tensor(layer_faults.stuck_value.T / layer.full_scale + 1).float() / 2
    weight = network.connections["X", "Ae"].pipeline[0]
    weight.compute = lambda spikes: torch.where(stuck, values, weight.value)
    return network


def count_spikes(network, pipeline, images, steps):
    """[sample, neuron] spikes of the excitatory layer. It learns while `network` is training."""
    monitor = Monitor(network.layers["Ae"], ["s"], time=steps)
    network.add_monitor(monitor, "spikes")
    counts = []
    for start in progress(range(0, len(images), BATCH_SIZE), "simulating"):
        frames = (
            torch.tensor(pipeline.fragments(images[start : start + BATCH_SIZE])).flatten(2).float()
        )
        step_inputs = frames.transpose(0, 1).repeat_interleave(steps // pipeline.frames, dim=0)
        network.run(
            {"X": torch.bernoulli(PEAK_SPIKE_PROBABILITY * step_inputs.clamp(max=1)).byte()},
            time=steps,
        )
        counts.append(monitor.get("s").sum(0).numpy())
        network.reset_state_variables()
    return np.concatenate(counts)


def measure_accuracy(train, test, fragmenter, arguments):
    torch.manual_seed(0)
    (x, y), (x_test, y_test) = train, test
    pipeline = Pipeline.for_images(
        x.shape[1:], 2, flat=True, encoder=Encoder("bits"), decoder=Decoder(), fragmenter=fragmenter
    ).with_cut(x)
    network = create_faulty_network(x[0].size, arguments.neurons, arguments.faults)
    counts = count_spikes(network, pipeline, x, arguments.steps)
    # A neuron represents the class that it fired most for in the later half of training.
    counts, classes = counts[len(x) // 2 :], np.eye(y.max() + 1)[y[len(x) // 2 :]]
    votes = np.eye(y.max() + 1)[(counts.T @ classes / classes.sum(0).clip(1)).argmax(1)]
    network.train(False)
    scores = count_spikes(network, pipeline, x_test, arguments.steps) @ votes / votes.sum(0).clip(1)
    return np.mean(scores.argmax(1) == y_test)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="sample")
    parser.add_argument("--faults", default="saf:0.1")
    parser.add_argument("--samples", type=int, default=2000, help="training samples")
    parser.add_argument("--neurons", type=int, default=100)
    parser.add_argument("--steps", type=int, default=250, help="an even number")
    arguments = parser.parse_args()
    train = load_train_split(arguments.data, samples=arguments.samples)
    test = load_test_split(arguments.data, samples=arguments.samples // 4)
    for name, fragmenter in (("whole images", None), ("two fragments", Fragmenter())):
        print(f"{name}: {measure_accuracy(train, test, fragmenter, arguments):.1%}")


if __name__ == "__main__":
    main()

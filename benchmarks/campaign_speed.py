"""Faults per second: `hwgen campaign` against a loop over a batched PyTorch network.

The baseline changes one weight, runs the test set and compares the scores. It is given every
advantage: float32 with no rounding or saturation, inputs encoded beforehand, constant layers
computed once, a plain sum as its decoder, and the best of several batch sizes. Both sides run on
one thread, and are timed in CPU time. The campaign's time covers the whole call, with its planning,
tables and report. Faults in check bits and padding need no simulation, and are not counted.
"""

import argparse
import csv
import resource
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import hwgen
from hwgen.experiments.campaigns.faults import BIT_KINDS, KINDS, group_by_site
from hwgen.experiments.campaigns.model_under_test import ModelUnderTest
from hwgen.experiments.campaigns.sampling import draw_faults
from hwgen.experiments.campaigns.simulator.injections import lower_faults
from hwgen.experiments.campaigns.simulator.injector import Injector
from hwgen.experiments.campaigns.simulator.program import lower_network
from hwgen.experiments.campaigns.sites import OVERHEAD_TARGETS, TARGETS, list_nominal_sites
from hwgen.network.evaluation import load_test_data
from hwgen.network.nodes import Neuron, Pool, Scale, Synapse


class BaselineNetwork:
    """A chain of layers in float32, with each scale folded into the weights before it."""

    def __init__(self, network):
        self.steps, self.layers = network.steps, []
        for node in network.nodes:
            if isinstance(node, Synapse):
                weight = torch.tensor(
                    node.get_centred_weights().reshape(node.weights.shape)
                ).float()
                self.layers.append((node, weight, torch.zeros(len(weight))))
            elif isinstance(node, Scale):
                _, weight, bias = self.layers[-1]
                gain = torch.tensor(node.gain / 2**node.shift).reshape(-1, *[1] * (weight.ndim - 1))
                weight *= gain
                bias += torch.tensor(node.offset / 2**node.shift).ravel()
            else:
                self.layers.append((node, None, None))

    def __call__(self, frames):
        """Scores for a list of frames, which has one entry if the input is constant."""
        for node, weight, bias in self.layers:
            if isinstance(node, Neuron):
                frames = self.fire_neurons(node, frames)
            elif isinstance(node, Pool):
                frames = [functional.max_pool2d(x, node.kernel, node.stride) for x in frames]
            elif node.is_dense:
                frames = [functional.linear(x.flatten(1), weight, bias) for x in frames]
            else:
                window = node.stride, node.padding
                frames = [functional.conv2d(x, weight, bias, *window) for x in frames]
        return sum(frames)

    def fire_neurons(self, node, currents):
        decay, threshold = node.decay.item() / 2**node.decay_shift, node.threshold.item()
        potential, spikes = torch.zeros_like(currents[0]), []
        for step in range(self.steps):
            potential.mul_(decay).add_(currents[step % len(currents)])
            spikes.append(torch.ge(potential, threshold, out=torch.empty_like(potential)))
            if node.reset == "value":
                potential.addcmul_(potential, spikes[-1], value=-1)
            else:
                potential.sub_(spikes[-1], alpha=threshold)
        return spikes


@torch.inference_mode()
def measure_baseline(model, samples, labels, fault_count):
    """Faults per second at the best batch size, that size, and the network's accuracy."""
    network = BaselineNetwork(model.network)
    inputs = torch.tensor(model.pipeline.encode(samples)).float()
    layout = torch.channels_last if inputs.ndim == 5 else torch.contiguous_format

    def split_batches(inputs, size):
        return [[x.clone(memory_format=layout) for x in b.unbind(1)] for b in inputs.split(size)]

    def compute_scores(batches):
        return torch.cat([network(frames) for frames in batches])

    def time_batches(size):
        batches = split_batches(inputs[:1024], size)
        network(batches[0])
        start = time.process_time()
        compute_scores(batches)
        return time.process_time() - start

    size = min((32, 128, 512, 1024), key=time_batches)
    batches = split_batches(inputs, size)
    top_scores, classes = compute_scores(batches).max(1)
    weights, times = network.layers[0][1].view(-1), []
    for index in np.random.default_rng(0).integers(len(weights), size=fault_count):
        start = time.process_time()
        weights[index] *= -1
        faulty_scores, faulty_classes = compute_scores(batches).max(1)
        _ = (faulty_classes != classes).sum(), (faulty_scores != top_scores).sum()
        weights[index] *= -1
        times.append(time.process_time() - start)
    return 1 / min(times), size, np.mean(classes.numpy() == labels)


def measure_campaign(model, directory, **options):
    """The number of simulated faults, the CPU seconds, and the result."""
    start = time.process_time()
    result = hwgen.campaign(model, directory, jobs=1, **options)
    seconds = time.process_time() - start
    with (directory / "faults.csv").open() as file:
        targets = [row["target"] for row in csv.DictReader(file)]
    return sum(not target.endswith(OVERHEAD_TARGETS) for target in targets), seconds, result


def write_nominal_list(path, network):
    """The default faults of hwgen 0.1.0: all nominal sites, with no minimum per bit position."""
    sites = list_nominal_sites(network)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["layer", "target", "index", "bit", "kind"])
        for fault in draw_faults(sites, TARGETS, BIT_KINDS, min_faults_per_bit=0).faults:
            site, kind = sites[fault["site"]], KINDS[fault["kind"]]
            writer.writerow([site.node, site.target, fault["index"], fault["bit"], kind])
    return path


def measure_sites(model, samples, labels, repeats):
    """Faults × samples per second of each nominal site, run on its own with its fault-free pass."""
    under_test, sites = (
        ModelUnderTest(model.network, model.pipeline),
        list_nominal_sites(model.network),
    )
    program, inputs = lower_network(model.network), under_test.encode(samples)
    faults, speeds = draw_faults(sites, TARGETS, BIT_KINDS).faults, {}
    for site, members in group_by_site(sites, faults):
        injector = Injector(program, lower_faults(program, sites, faults[members]))
        run = partial(injector.count_outcomes, under_test, inputs, labels)
        seconds = min(timeit.repeat(run, timer=time.process_time, repeat=repeats, number=1))
        speeds[f"{site.layer} {site.target}"] = len(members) * len(samples) / seconds
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a chain of dense, conv, maxpool and lif layers")
    parser.add_argument("--data", required=True)
    parser.add_argument("--samples", type=int, help="test samples; default: all")
    parser.add_argument("--site-samples", type=int, default=400, help="test samples for each site")
    parser.add_argument(
        "--repeats",
        type=int,
        default=3,
        help="of the baseline and of each site; the fastest counts",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = hwgen.Model.load(options.model)
    samples, labels = load_test_data(model, options.data, samples=options.samples)
    baseline, size, accuracy = measure_baseline(model, samples, labels, options.repeats)
    print(f"baseline: {baseline:.2f} faults/s (batches of {size}, accuracy {accuracy:.2%})")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # Loads or compiles the kernels.
        measure_campaign(model, directory / "warm-up", data=options.data, samples=1, margin=0.5)
        nominal_list = write_nominal_list(directory / "list.csv", model.network)
        for name, fault_list in (("default build", None), ("nominal widths", nominal_list)):
            fault_count, seconds, result = measure_campaign(
                model,
                directory / name,
                data=options.data,
                samples=len(labels),
                fault_list=fault_list,
            )
            print(
                f"{name}: {fault_count / seconds:.0f} faults/s, "
                f"{fault_count / seconds / baseline:.0f} times ({fault_count:,} faults, "
                f"{result.samples:,} samples, {seconds:.1f} s, accuracy {result.accuracy:.2%})"
            )
    print(f"peak memory, with PyTorch's: {resource.getrusage(0).ru_maxrss / 1e6:.2f} GB")
    subset = slice(options.site_samples)
    speeds = measure_sites(model, samples[subset], labels[subset], options.repeats)
    for name in sorted(speeds, key=speeds.get):
        rate = speeds[name] / len(labels)
        print(f"  {name:<20}{rate:8.1f} faults/s {rate / baseline:7.1f} times")


if __name__ == "__main__":
    main()

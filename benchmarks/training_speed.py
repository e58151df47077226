"""An epoch of hwgen's training beside a plain float32 SpikingJelly loop, on one device.

    python benchmarks/training_speed.py --data fashion-mnist
    python benchmarks/training_speed.py --data cifar10 --model vgg7 --device cuda

Both train the same layers for 2 steps, with the same batch size, on data that is already on the
device. They take turns, and each one's median time counts: CPU time on one thread, or wall-clock
time on a GPU. hwgen's time includes quantisation, faults and fragmentation.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from spikingjelly.activation_based import functional, layer, neuron, surrogate

from hwgen.data import Dataset, load_dataset
from hwgen.network.graph import Network
from hwgen.network.nodes import Neuron, Pool, Synapse
from hwgen.training.devices import seed_rng
from hwgen.training.options import TrainOptions
from hwgen.training.plan import TrainingPlan, make_plan

BASELINE = "plain SpikingJelly, float32"
BATCH_SIZES = {"mlp": 100, "vgg7": 128}


def create_baseline_network(network: Network) -> torch.nn.Module:
    layers: list[torch.nn.Module] = []
    for node in network.nodes:
        if isinstance(node, Synapse):
            outputs, inputs = node.weights.shape[:2]
            if node.is_dense:
                layers += [torch.nn.Flatten(2), layer.Linear(inputs, outputs, bias=False)]
            else:
                convolution = layer.Conv2d(inputs, outputs, 3, padding=1, bias=False)
                layers += [convolution, layer.BatchNorm2d(outputs)]
        elif isinstance(node, Neuron):
            layers.append(neuron.LIFNode(surrogate_function=surrogate.ATan(), detach_reset=True))
        elif isinstance(node, Pool):
            layers.append(layer.MaxPool2d(node.kernel))
    module = torch.nn.Sequential(*layers)
    functional.set_step_mode(module, "m")
    return module


def create_baseline_epoch(plan: TrainingPlan) -> Callable[[], None]:
    network, device = plan.initial.network, plan.device
    module = create_baseline_network(network).to(device)
    optimizer = torch.optim.Adam(module.parameters())
    images, labels = (torch.tensor(values, device=device) for values in plan.splits.train)
    images = images / 255

    def run_epoch() -> None:
        # hwgen turns TF32 off, and the baseline keeps torch's default.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            for batch in torch.randperm(len(images), device=device).split(plan.recipe.batch_size):
                scores = module(images[batch].expand(network.steps, -1, -1, -1, -1)).mean(0)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, labels[batch]).backward()
                optimizer.step()
                functional.reset_net(module)

    return run_epoch


def create_hwgen_epoch(plan: TrainingPlan) -> Callable[[], None]:
    trainer = plan.create_trainer()
    trainer.inject_faults(plan.faults, is_compensated=True)
    # Each call creates an optimiser and, on a GPU, captures the step again.
    return lambda: trainer.fit_epochs("timing", range(1), plan.schedule)


def create_plan(dataset: Dataset, arguments: argparse.Namespace, mitigation: str) -> TrainingPlan:
    options = TrainOptions.check(
        model=arguments.model,
        mitigation=mitigation,
        batch_size=BATCH_SIZES[arguments.model],
        samples=arguments.samples,
        device=arguments.device,
    )
    return make_plan(dataset, "saf:0.3", options)


def read_clock(device: str) -> float:
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="fashion-mnist", help="the data set")
    parser.add_argument("--model", default="mlp", choices=BATCH_SIZES, help="the network")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"), help="where to train")
    parser.add_argument("--samples", type=int, help="samples per epoch; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="epochs of each loop")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dataset = load_dataset(arguments.data)
    plans = {n: create_plan(dataset, arguments, n) for n in ("compensate", "fragment+compensate")}
    epochs = {BASELINE: create_baseline_epoch(plans["compensate"])}
    epochs |= {name: create_hwgen_epoch(plan) for name, plan in plans.items()}
    times: dict[str, list[float]] = {name: [] for name in epochs}
    with seed_rng(0):  # which flushes denormals for the baseline too
        for _ in range(arguments.rounds):
            for name, run_epoch in epochs.items():
                start_time = read_clock(arguments.device)
                run_epoch()
                times[name].append(read_clock(arguments.device) - start_time)
    for name, values in times.items():
        ratio = median(values) / median(times[BASELINE])
        print(f"{name:30}{median(values):7.2f} s  {ratio:.2f} times the baseline")


if __name__ == "__main__":
    main()

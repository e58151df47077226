"""Train a SpikingJelly network, import it, build its RTL, and verify that bit for bit.

python examples/spikingjelly_to_rtl.py --data fashion-mnist --epochs 3 -o out/spikingjelly
"""

import argparse
from pathlib import Path

import torch
from spikingjelly.activation_based import functional, layer, neuron, surrogate
from torch import nn

import hwgen
from hwgen.data import Dataset, load_dataset

STEPS = 4


class Classifier(nn.Module):
    """An ordinary SpikingJelly network. Nothing in it is written for hwgen."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            layer.Conv2d(1, 8, 5, stride=2, bias=False),
            layer.BatchNorm2d(8),
            neuron.LIFNode(decay_input=False, surrogate_function=surrogate.ATan()),
            layer.MaxPool2d(2),
            layer.Flatten(),
            layer.Linear(8 * 6 * 6, 10),
        )
        functional.set_step_mode(self, "m")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        functional.reset_net(self)
        return self.layers(images.expand(STEPS, *images.shape)).mean(0)


def train_classifier(data: Dataset, epochs: int) -> Classifier:
    module = Classifier()
    optimiser = torch.optim.Adam(module.parameters(), 1e-2)
    images, labels = torch.tensor(data.x_train), torch.tensor(data.y_train)
    for _ in range(epochs):
        for indices in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(images[indices] / 255), labels[indices]).backward()
            optimiser.step()
    return module.eval()


@torch.no_grad()
def measure_accuracy(module: Classifier, data: Dataset) -> float:
    batches = torch.tensor(data.x_test).split(500)
    classes = torch.cat([module(batch / 255).argmax(1) for batch in batches])
    return float((classes.numpy() == data.y_test).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="sample", help="a data set of 28 x 28 images")
    parser.add_argument("--epochs", type=int, default=2, help="training epochs")
    parser.add_argument(
        "-o", "--out", type=Path, default=Path("out/spikingjelly"), help="directory"
    )
    options = parser.parse_args()
    model_path, build_directory = options.out / "model.safetensors", options.out / "design"

    torch.manual_seed(0)
    data = load_dataset(options.data)
    module = train_classifier(data, options.epochs)

    # The import traces the module, checks the trace against it, and chooses the widths.
    print(hwgen.import_network(module, model_path, data=options.data))
    accuracy = hwgen.evaluate(model_path, data=options.data).accuracy
    print(f"Test accuracy: {measure_accuracy(module, data):.2%} float, {accuracy:.2%} integer")

    hwgen.build(model_path, build_directory)
    verification = hwgen.verify(build_directory, data=options.data, samples=20)
    print(f"RTL: {verification.mismatches} mismatches in {verification.samples} samples")
    raise SystemExit(int(verification.mismatches > 0))


if __name__ == "__main__":
    main()

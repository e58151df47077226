"""The accuracy that a default import loses, for networks trained in each framework."""

import argparse
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import hwgen
from hwgen.data import load_dataset

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import frameworks, model_zoo

EVENT_STEPS = 4
NETWORKS: dict[str, Callable[[], torch.nn.Module]] = {
    **{classifier.__name__: classifier for classifier in frameworks.CLASSIFIERS},
    "SewResNet": partial(model_zoo.SewResNet, "ADD", width=16, steps=4),
    "DvsGestureNet": partial(model_zoo.DvsGestureNet, channel_count=8),
}


def measure_import(name: str, source: object, expected: float, splits: tuple, **options) -> None:
    (x_train, y_train), (x_test, y_test) = splits
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory, "model.safetensors")
        start = time.process_time()
        result = hwgen.import_network(source, path, data=(x_train, y_train), **options)
        seconds = time.process_time() - start
        model = hwgen.Model.load(path)
    batches = np.array_split(x_test, len(x_test) // 200 + 1)
    classes = np.concatenate([model.scores(batch).argmax(axis=1) for batch in batches])
    print(
        f"{name:32} {expected:7.2%} {np.mean(classes == y_test):8.2%}  "
        f"{result.weight_bits:2}/{result.membrane_bits:2} {result.samples:8} {seconds:6.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist", help="a data set of 28 x 28 images")
    parser.add_argument("--batches", type=int, default=200, help="training batches of 64 samples")
    parser.add_argument("--only", default="", help="run the networks whose name contains this")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    data = load_dataset(options.data)
    train_count = 64 * options.batches
    print(f"{'network':32}  source  integer  widths samples  CPU s")
    for name, create_module in NETWORKS.items():
        if options.only not in name:
            continue
        torch.manual_seed(0)
        module, x_train, x_test = create_module(), data.x_train[:train_count], data.x_test
        if isinstance(module, model_zoo.DvsGestureNet):
            x_train, x_test = (
                model_zoo.create_event_frames(x, EVENT_STEPS) for x in (x_train, x_test)
            )
        splits = (x_train, data.y_train[:train_count]), (x_test, data.y_test)
        frameworks.train_classifier(module, *splits[0], options.batches)
        accuracy = float(np.mean(frameworks.predict_classes(module, x_test) == data.y_test))
        steps = getattr(module, "steps", None)
        measure_import(name, module, accuracy, splits, steps=steps)
        if getattr(module, "export_nir", None):
            measure_import(
                f"{name} through NIR", module.export_nir(), accuracy, splits, steps=steps
            )


if __name__ == "__main__":
    main()

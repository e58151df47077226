"""Small data sets and runs for the training tests."""

from functools import cache

import numpy as np

import hwgen
from hwgen.data import Dataset, load_dataset

SMALL_MLP = "mlp:196-48-24-10"


@cache
def create_small_images():
    """The embedded sample at half its resolution: 1,500 training and 500 test images."""
    data = load_dataset("sample")
    x_train, x_test = data.x_train[:1500, :, ::2, ::2], data.x_test[:500, :, ::2, ::2]
    return Dataset("small", x_train, data.y_train[:1500], x_test, data.y_test[:500], 10)


@cache
def create_small_events():
    """Three classes of 6 steps, each of which fires its own third of a 2 x 6 x 6 sensor most."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 500)
    rates = np.where(np.arange(6) // 2 == y[:, None], 0.5, 0.1)[:, None, None, :, None]
    x = rng.poisson(rates, (500, 6, 2, 6, 6)).astype(np.uint8)
    return Dataset("events", x[:400], y[:400], x[400:], y[400:], 3, temporal=True)


def train_small(path, **options):
    """The result and the model of a quick run."""
    result = hwgen.train(
        path, **{"data": create_small_images(), "model": SMALL_MLP, "epochs": 2} | options
    )
    return result, hwgen.Model.load(path)


def write_layer_file(directory, *lines):
    path = directory / "layers.txt"
    path.write_text("\n".join(lines))
    return path

"""Turn SHD's recordings into square images of time against frequency, for `--data`."""

import argparse

import numpy as np

from hwgen.data import load_dataset

# The grey level of one spike; a pixel is white from eight spikes.
SPIKE_LEVEL = 32


def create_images(frames: np.ndarray) -> np.ndarray:
    """[sample, size, channel] spike counts as [sample, size, size] bytes."""
    _, size, channels = frames.shape
    counts = np.add.reduceat(frames, np.arange(size) * channels // size, axis=2, dtype=np.uint16)
    return (counts.clip(max=8) * SPIKE_LEVEL).clip(max=255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the directory of shd_train.h5 and shd_test.h5")
    parser.add_argument("out", help="the .npz file to write")
    parser.add_argument("--size", type=int, default=200, choices=range(8, 701), metavar="PIXELS")
    options = parser.parse_args()
    data = load_dataset(options.data, frames=options.size)
    x_train, x_test = create_images(data.x_train), create_images(data.x_test)
    np.savez(options.out, x_train=x_train, y_train=data.y_train, x_test=x_test, y_test=data.y_test)


if __name__ == "__main__":
    main()

"""Follow N-MNIST's test recordings as one continuous stream, in simulated hardware.

python examples/follow_stream.py N-MNIST-DIRECTORY-OR-ARCHIVE
"""

import argparse
from pathlib import Path

import numpy as np

import hwgen
from hwgen.data import load_test_split

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data")
parser.add_argument("--out", type=Path, default=Path("out/stream"))
parser.add_argument("--steps", type=int, default=10, help="frames per recording")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()
model, design = options.out / "model.safetensors", options.out / "design"

training = hwgen.train(
    model,
    data=options.data,
    model="mlp:2312-128-10",
    faults="saf:0.3",
    steps=options.steps,
    epochs=options.epochs,
)
print(f"Each recording from a reset: {training.accuracy:.1%}")

hwgen.build(model, design, streaming=True)
verification = hwgen.verify(design, data=options.data, stalls=0.3)
print(f"{verification.samples:,} steps in RTL, with {verification.mismatches} mismatches")

# The core is never told where one digit ends and the next begins.
recordings, digits = load_test_split(options.data, frames=options.steps)
order = np.random.default_rng(0).permutation(len(digits))
hwgen.run(design, np.concatenate(recordings[order]), scores=options.out / "scores.npy")
scores = np.load(options.out / "scores.npy").reshape(len(digits), options.steps, -1)
print(f"Each step of one stream: {np.mean(digits[order] == scores.argmax(axis=2).T):.1%}")
print(f"Summed over each digit: {np.mean(scores.sum(axis=1).argmax(axis=1) == digits[order]):.1%}")

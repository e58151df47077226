"""Every graph of the NIR paper: imported, compared with its recordings, and verified in RTL."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import hwgen
from hwgen.data import Dataset

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.frameworks import run_model, run_snntorch_braille


def create_unlabelled_dataset(train: np.ndarray, test: np.ndarray) -> Dataset:
    labels = [np.zeros(len(x), np.int64) for x in (train, test)]
    return Dataset("generated", train, labels[0], test, labels[1], 1, temporal=True)


def import_single_neuron(graph: Path, paper_directory: Path, path: Path) -> tuple:
    exact = np.loadtxt(paper_directory / "01_lif" / "lif_exact.csv", delimiter=",")
    x = exact[None, :, :1]
    result = hwgen.import_network(graph, path, data=x)
    fired, expected = np.flatnonzero(run_model(path, x)), np.flatnonzero(exact[:, 2])
    return result, create_unlabelled_dataset(x, x), f"fires at {fired}; lif_exact.csv at {expected}"


def import_recurrent_network(graph: Path, paper_directory: Path, path: Path) -> tuple:
    bias, reset = graph.stem.split("_")[2:4]
    train, test = (np.random.default_rng(0).random((2, 100, 256, 12)) < 0.05).astype(np.uint8)
    result = hwgen.import_network(graph, path, data=train, reset=reset)
    state = paper_directory / "03_rnn" / "data" / f"model_noDelay_{bias}_ref_{reset}.pt"
    expected = run_snntorch_braille(torch.load(state, "cpu", weights_only=True), reset, False, test)
    outputs = run_model(path, test)
    agreement = np.mean(outputs.sum(axis=1).argmax(axis=1) == expected.sum(axis=1).argmax(axis=1))
    summary = (
        f"as snnTorch: {np.mean(outputs == expected):.2%} of outputs, {agreement:.0%} of classes"
    )
    return result, create_unlabelled_dataset(train, test), summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--graphs", type=Path, required=True, help="the paper's directory of models"
    )
    parser.add_argument("--data", required=True, help="the N-MNIST directory")
    parser.add_argument(
        "--samples", type=int, default=4, help="the number of samples to run in RTL"
    )
    parser.add_argument("--only", default="*", help="a pattern for the graphs' names")
    options = parser.parse_args()
    for graph in sorted(options.graphs.rglob(f"{options.only}.nir")):
        with tempfile.TemporaryDirectory() as directory:
            path, design = Path(directory, "model.safetensors"), Path(directory, "design")
            if "cnn" in graph.name:
                start, data = time.process_time(), options.data
                result = hwgen.import_network(graph, path, data=data, steps=300)
                summary = f"imported in {time.process_time() - start:.0f} CPU s; "
                summary += f"accuracy {hwgen.evaluate(path, data=data).accuracy:.0%}"
            else:
                import_graph = (
                    import_recurrent_network if "braille" in graph.name else import_single_neuron
                )
                result, data, summary = import_graph(graph, options.graphs, path)
            print(f"{graph.name}: {result.weight_bits}/{result.membrane_bits} bits; {summary}")
            hwgen.build(path, design)
            run = hwgen.verify(design, data=data, samples=options.samples)
            print(f"  RTL: {run.mismatches} mismatches in {run.samples} samples", flush=True)


if __name__ == "__main__":
    main()

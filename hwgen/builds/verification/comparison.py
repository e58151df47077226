"""Finding the first difference between simulated hardware and the reference."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hwgen.network import reference
from hwgen.network.model import Model
from hwgen.network.nodes import INPUT
from hwgen_common.formats.manifest import Manifest
from hwgen_host.pipeline.records import compute_network_inputs


@dataclass(frozen=True)
class Difference:
    """`site` is the layer's `membrane` or `output`, or the core's `result` or `class`."""

    sample: int
    step: int
    layer: str
    site: str
    neuron: tuple[int, ...]
    simulated: int
    expected: int

    def __str__(self) -> str:
        neuron = self.neuron[0] if len(self.neuron) == 1 else self.neuron
        return (
            f"sample {self.sample}, step {self.step}, layer {self.layer}, neuron {neuron}: "
            f"the {self.site} is {self.simulated}, and the reference has {self.expected}"
        )


def compare_with_reference(
    model: Model,
    manifest: Manifest,
    inputs: np.ndarray,
    results: np.ndarray,
    taps: list[np.ndarray],
    first_sample: int = 0,
    sequence: reference.NetworkState | None = None,
) -> tuple[int, Difference | None]:
    """Return how many samples differ, and the earliest difference, which causes the others.

    `inputs` and `results` are the core's, and `taps` has each probe's values.
    `sequence` carries a streaming network's state from batch to batch.
    """
    network, wire, probes = model.network, manifest.wire, manifest.probes
    recorder = _MembraneRecorder({probe.node for probe in probes if probe.site == "membrane"})
    names = {network.output, *(probe.node for probe in probes if probe.site != "membrane")}
    step_indices = first_sample + np.arange(len(inputs)) if sequence else 0
    network_inputs = compute_network_inputs(model.pipeline, inputs, wire, step_indices)
    traces = reference.trace(network, network_inputs, names, recorder, sequence)
    sites = []
    for probe, tap in zip(probes, taps, strict=True):
        is_membrane = probe.site == "membrane"
        trace = recorder.get_trace(probe.node, network.steps) if is_membrane else traces[probe.node]
        # A layer with constant input runs once per sample.
        sites.append((probe.node, str(probe.site), tap, trace[:, : tap.shape[1]]))
    node_order = [INPUT, *network.by_name]
    sites.sort(key=lambda site: (node_order.index(site[0]), site[1]))
    outputs = model.pipeline.compute_core_outputs(traces[network.output], wire)
    sites.append((network.output, "result", wire.unpack(results), outputs))
    if wire.on_chip:
        classes = outputs.argmax(axis=2, keepdims=True)
        sites.append((network.output, "class", wire.unpack_classes(results), classes))

    sample_differs = np.zeros(len(inputs), bool)
    differences = []
    for name, site, simulated, expected in sites:
        simulated = simulated.reshape(expected.shape)
        differs = simulated != expected
        if differs.any():
            sample_differs |= differs.reshape(len(differs), -1).any(axis=1)
            index = np.unravel_index(differs.argmax(), differs.shape)
            sample, step, *neuron = map(int, index)
            values = int(simulated[index]), int(expected[index])
            differences.append(
                Difference(first_sample + sample, step, name, site, tuple(neuron), *values)
            )

    def get_position(difference: Difference) -> tuple[int, int]:
        # An on-chip result follows every step.
        is_decoded = wire.on_chip is not None and difference.site in ("result", "class")
        return difference.sample, network.steps if is_decoded else difference.step

    return int(sample_differs.sum()), min(differences, key=get_position, default=None)


class _MembraneRecorder(reference.FaultHook):
    """Records the potentials of the neurons `names`, without changing them."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._batches: defaultdict[tuple[str, int], list[np.ndarray]] = defaultdict(list)

    def intercept_membrane(self, name: str, step: int, potential: np.ndarray) -> np.ndarray:
        if name in self._names:
            self._batches[name, step].append(potential.astype(np.int32))
        return potential

    def get_trace(self, name: str, steps: int) -> np.ndarray:
        return np.stack([np.concatenate(self._batches[name, step]) for step in range(steps)], 1)

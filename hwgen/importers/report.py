"""The report of an import, which compares the float and the integer network layer by layer."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwgen.importers.quantization.widths import WidthCandidate
from hwgen.importers.source import SourceNetwork
from hwgen.network import reference
from hwgen.network.nodes import Neuron, Synapse

_HEADER = ("Layer", "Kind", "Shape", "Bits", "Error", "Float rate", "Integer rate", "Saturated")
_TEXT_COLUMN_COUNT = 3


@dataclass(frozen=True)
class LayerReport:
    """`error` is Σ|integer − float| / Σ|float| of the layer's outputs, each summed over the steps.

    A rate is spikes per neuron and step. `saturation` is the fraction of potentials at an end of
    their range.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    bits: int
    error: float
    float_rate: float | None = None
    integer_rate: float | None = None
    saturation: float | None = None


@dataclass(frozen=True)
class Imported:
    """Measured on the calibration samples. `accuracy` and `rmse` include the faults, if any.

    `agreement` is the fraction of samples that keep the class which the source gives them. For
    regression, it is the fraction whose values move by at most 5 % of their range. `output_error`
    is the relative error of the outputs' running totals. Both are None if the output is silent.
    """

    path: Path
    layers: list[LayerReport]
    steps: int
    input_bits: int
    weight_bits: int
    membrane_bits: int
    data: str
    samples: int
    task: str
    agreement: float | None
    output_error: float | None
    float_accuracy: float | None
    accuracy: float | None
    float_rmse: float | None
    rmse: float | None
    faults: str
    assumptions: list[str]

    def __str__(self) -> str:
        samples = f"{self.samples:,} calibration samples ({self.data})"
        faults = "" if self.faults == "none" else f" with faults {self.faults}"
        lines = [
            _format_layer_table(self.layers),
            "",
            f"{self.weight_bits}-bit weights, {self.membrane_bits}-bit membranes, "
            f"{self.input_bits}-bit inputs, {self.steps} steps.",
        ]
        if self.agreement is not None:
            result = "values within 5 %" if self.task == "regression" else "class"
            lines.append(f"{self.agreement:.2%} of {samples} keep their {result}.")
        if self.accuracy is not None:
            lines.append(
                f"Accuracy on them: {self.float_accuracy:.2%} float, "
                f"{self.accuracy:.2%} integer{faults}."
            )
        if self.rmse is not None:
            lines.append(
                f"RMSE on them: {self.float_rmse:.4g} float, {self.rmse:.4g} integer{faults}."
            )
        lines += [f"Note: {assumption}" for assumption in self.assumptions]
        return "\n".join([*lines, f"Wrote {self.path}"])


def compare_layers(
    source: SourceNetwork, candidate: WidthCandidate, indices: np.ndarray
) -> list[LayerReport]:
    """Run both networks from end to end on the calibration samples `indices`."""
    network, inputs = candidate.network, candidate.inputs[indices]
    frames = source.inputs.get_float_frames(source.network)[indices]
    layers = [
        node
        for node in network.nodes
        if isinstance(node, Synapse | Neuron) and node.name in source.network.by_name
    ]
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for batch in reference.split_batches(network, len(inputs)):
        sums = {
            node.name: np.zeros((2, len(inputs[batch]), *network.types[node.name].shape), "f4")
            for node in layers
        }
        float_steps = reference.iterate_steps(source.network, frames[batch])
        integer_steps = reference.iterate_steps(network, inputs[batch])
        for float_step, integer_step in zip(float_steps, integer_steps, strict=True):
            for node in layers:
                sums[node.name][0] += float_step.outputs[node.name]
                sums[node.name][1] += integer_step.outputs[node.name]
                if isinstance(node, Neuron):
                    low, high = node.membrane_range
                    potential = integer_step.potentials[node.name]
                    saturated_count = np.count_nonzero((potential == low) | (potential == high))
                    totals[node.name]["saturated"] += int(saturated_count)
        for name, (real, integer) in sums.items():
            integer = integer * candidate.units[name]
            parts = {"error": integer - real, "float": real, "integer": integer}
            totals[name].update({key: float(np.abs(part).sum()) for key, part in parts.items()})
    return [
        _create_layer_report(
            node, network.types[node.name].shape, totals[node.name], len(inputs) * network.steps
        )
        for node in layers
    ]


def _create_layer_report(
    node: Synapse | Neuron, shape: tuple[int, ...], totals: Counter[str], frame_count: int
) -> LayerReport:
    error = totals["error"] / totals["float"] if totals["float"] else float(totals["error"] > 0)
    if isinstance(node, Synapse):
        kind = "dense" if node.is_dense else "convolution"
        return LayerReport(node.name, kind, shape, node.weight_bits, error)
    value_count = frame_count * int(np.prod(shape))
    emits_spikes = node.emits == "spikes"
    return LayerReport(
        node.name,
        node.emits,
        shape,
        node.membrane_bits,
        error,
        float_rate=totals["float"] / value_count if emits_spikes else None,
        integer_rate=totals["integer"] / value_count if emits_spikes else None,
        saturation=totals["saturated"] / value_count,
    )


def _format_layer_table(layers: list[LayerReport]) -> str:
    rows = [list(_HEADER)]
    for layer in layers:
        fractions = (layer.error, layer.float_rate, layer.integer_rate, layer.saturation)
        cells = [layer.name, layer.kind, "x".join(map(str, layer.shape)), str(layer.bits)]
        rows.append(cells + ["" if value is None else f"{value:.2%}" for value in fractions])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    row_format = "  ".join(
        f"{{:{'<' if index < _TEXT_COLUMN_COUNT else '>'}{width}}}"
        for index, width in enumerate(widths)
    )
    return "\n".join(row_format.format(*row).rstrip() for row in rows)

"""`hwgen.diagnose`: why a faulty network learns or does not, layer by layer."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from hwgen.data import DataSource
from hwgen.errors import HwgenError
from hwgen.experiments.diagnostics.activity import ActivityRecorder, is_spiking
from hwgen.experiments.diagnostics.diagnosis import (
    PAGE_FILE,
    Diagnosis,
    LayerDiagnosis,
    check_outputs,
    write_diagnosis,
)
from hwgen.experiments.diagnostics.tolerance import ToleranceEstimator, compute_corridor_width
from hwgen.network.evaluation import load_test_data
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import (
    Add,
    Delay,
    Guard,
    Neuron,
    Node,
    Scale,
    StepScale,
    Synapse,
    get_integer_range,
)
from hwgen.progress import progress
from hwgen.training.pipeline_modules import Readout
from hwgen.training.qat.model import QatModel, Taps
from hwgen_host.pipeline.metrics import compute_metrics

_MAX_BATCH_SIZE = 100  # the paper's
_BATCH_VALUES = 1 << 25


@torch.enable_grad()
def diagnose(
    model: Model | str | Path,
    out: str | Path,
    *,
    data: DataSource | None = None,
    samples: int = 500,
    floor: float = 0.2,
) -> Diagnosis:
    """Measure each layer on test samples, and write a table and plots to the directory `out`.

    The corridor is the range of potentials where the surrogate gradient is at least `floor` times
    its peak.
    """
    if not 0 < floor < 1:
        raise HwgenError(f"floor must be between 0 and 1, not {floor}")
    output_directory, inputs, model = Path(out), (model, data), Model.load(model)
    network, pipeline, width = model.network, model.pipeline, compute_corridor_width(floor)
    if network.is_float:
        raise HwgenError("model is a float32 network, and diagnose needs an integer one")
    x, y = load_test_data(model, data, samples=samples, stratify=True)
    check_outputs(output_directory, inputs)

    qat_model = QatModel(network).eval()
    units = {name: neuron.unit for name, neuron in qat_model.neurons.items()}
    recorder = ActivityRecorder(network, units, width)
    paths = {node.name: _find_path_to_spikes(network, node) for node in network.synapses}
    estimators = {
        node.name: estimator
        for node in network.synapses
        if (estimator := _create_estimator(network, node, paths[node.name], units))
    }
    # One loss for every training method, so that their gradients can be compared.
    readout = Readout(pipeline.decoder, rmse=False)
    gradient_norms: dict[str, float] = defaultdict(float)
    batch_size, scores = (
        min(_MAX_BATCH_SIZE, max(1, _BATCH_VALUES // network.values_per_sample)),
        [],
    )
    for start in progress(range(0, len(x), batch_size), "diagnosing"):
        frames, targets = (
            pipeline.encode(x[start : start + batch_size]),
            y[start : start + batch_size],
        )
        scores.append(pipeline.decode(recorder.run_batch(frames)))
        taps: Taps = {}
        qat_model.zero_grad()
        outputs = qat_model(torch.from_numpy(frames.astype(np.float32)), taps)
        readout.compute_loss(outputs, torch.from_numpy(targets)).backward()
        for name, synapse in qat_model.synapses.items():
            if (gradient := synapse.weight.grad) is not None:
                norm = float(gradient[~synapse.stuck].abs().sum()) * synapse.full_scale
                gradient_norms[name] += norm * len(targets) / len(y)
            if name in estimators:
                estimators[name].add_inputs(taps[synapse.node.source].detach().flatten(0, 1))

    layers, histograms = [], {}
    for node in network.synapses:
        metrics = {}
        if path := paths[node.name]:
            activity = recorder.neurons[path[-1].name]
            metrics, histograms[node.name] = (
                activity.compute_metrics(),
                activity.histogram / activity.count,
            )
        if estimator := estimators.get(node.name):
            metrics |= estimator.compute_bounds(width)
            metrics["drift_ratio"] = estimator.compute_drift_ratio(width)
        faulty = 0.0 if node.stuck_mask is None else float(np.mean(node.stuck_mask != 0))
        layers.append(LayerDiagnosis(node.name, faulty, gradient_norms[node.name], **metrics))
    quality = compute_metrics(pipeline.decoder, np.concatenate(scores), y)
    report = output_directory / PAGE_FILE
    diagnosis = Diagnosis(layers, quality.accuracy, len(y), width, report, quality.rmse)
    write_diagnosis(output_directory, diagnosis, histograms)
    return diagnosis


def _find_path_to_spikes(network: Network, start: Node) -> list[Node]:
    """The nodes after `start` up to the spiking neurons that it drives; empty for a readout."""
    order = list(network.by_name)
    for node in network.consumers[start.name]:
        if is_spiking(node):
            return [node]
        closes_loop = isinstance(node, Delay) and order.index(node.name) < order.index(start.name)
        if closes_loop or isinstance(node, Synapse):
            continue
        if rest := _find_path_to_spikes(network, node):
            return [node, *rest]
    return []


def _create_estimator(
    network: Network, synapse: Synapse, path: list[Node], units: Mapping[str, float]
) -> ToleranceEstimator | None:
    """None unless the path is affine in the synapse's sums, as the equations assume."""
    if not path or not all(isinstance(n, Scale | StepScale | Guard | Add) for n in path[:-1]):
        return None
    shape, neuron = (network.steps, *network.types[synapse.name].shape), path[-1]
    assert isinstance(neuron, Neuron)
    gain, offset = np.full(shape, float(get_integer_range(synapse.weight_bits)[1])), np.zeros(shape)
    for node in path:
        if isinstance(node, Scale | StepScale):
            node_gain, node_offset = node.gain, node.offset
            if isinstance(node, StepScale) and node_gain.ndim == 1:
                step_shape = (-1, *[1] * (len(shape) - 1))
                node_gain, node_offset = (
                    node_gain.reshape(step_shape),
                    node_offset.reshape(step_shape),
                )
            gain = gain * node_gain / 2**node.shift
            offset = (offset * node_gain + node_offset) / 2**node.shift
    gain, margin = (
        values.reshape(*shape[:2], -1).mean(axis=(0, 2)) / units[neuron.name]
        for values in (gain, offset - neuron.threshold)
    )
    return ToleranceEstimator(synapse, gain, margin)

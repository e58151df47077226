"""Checking on all calibration samples that a float network computes what its module does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax, softmax

from hwgen.errors import HwgenError
from hwgen.importers.pytorch.operations import describe_module
from hwgen.importers.pytorch.readout import Activation, TracedReadout
from hwgen.importers.source import SourceNetwork
from hwgen.network import reference

# Of the largest result.
_RELATIVE_TOLERANCE = 1e-3
# A sum in another order can flip a spike at the threshold, and that sample then diverges. How often
# is measured by perturbing the weights at the level of float32 rounding.
_WEIGHT_NOISE = 1e-6
_MAX_MISMATCH_RATIO = 3
_MAX_UNEXPLAINED_FRACTION = 0.002


class FidelityError(HwgenError):
    """The network was built, and its results are not the module's."""


class SharedStateError(FidelityError):
    """The results differ, and one neuron module serves several layers."""


def check_fidelity(
    source: SourceNetwork,
    readout: TracedReadout,
    module_results: np.ndarray,
    shared_labels: Sequence[str],
) -> None:
    """`module_results` is [sample, step or 1, value].

    `shared_labels` are the neuron modules that serve several layers.
    """
    results = _apply_readout(source.observations.outputs, readout, source.decoder.population)
    mismatch_count, sample_count = _count_mismatches(results, module_results), len(results)
    allowed_count = 1 + _MAX_UNEXPLAINED_FRACTION * sample_count
    if mismatch_count <= allowed_count and mismatch_count < sample_count / 4:
        return
    network, rng = source.network, np.random.default_rng(0)
    perturbed = network.with_nodes(
        *(
            replace(node, weights=node.weights * rng.normal(1, _WEIGHT_NOISE, node.weights.shape))
            for node in network.synapses
        )
    )
    outputs = reference.run(perturbed, source.inputs.get_float_frames(network))
    outputs = outputs.reshape(source.observations.outputs.shape)
    perturbed_results = _apply_readout(outputs, readout, source.decoder.population)
    if mismatch_count > _MAX_MISMATCH_RATIO * _count_mismatches(perturbed_results, results):
        difference = (
            f"the traced network differs from the module on {mismatch_count:,} of "
            f"{sample_count:,} samples, more than rounding explains"
        )
        if shared_labels:
            raise SharedStateError(
                f"{difference}: {describe_module(shared_labels[0])} serves several layers, and "
                "carries its state from one into the next; train with one neuron module per layer"
            )
        raise FidelityError(
            f"{difference}: the module uses noise, branches on its data, computes outside torch, "
            "or has a state that no reset() clears"
        )


def _apply_readout(outputs: np.ndarray, readout: TracedReadout, population: int) -> np.ndarray:
    outputs = outputs.reshape(*outputs.shape[:2], -1, population).mean(axis=3, dtype=np.float64)
    outputs = _apply_activation(outputs, readout.step_activation)
    if readout.join == "last":
        outputs = outputs[:, -1:]
    elif readout.join is not None:
        outputs = getattr(np, readout.join)(outputs, axis=1, keepdims=True)
    return _apply_activation(outputs, readout.activation)


def _apply_activation(values: np.ndarray, activation: Activation) -> np.ndarray:
    if activation == "none":
        return values
    return (softmax if activation == "softmax" else log_softmax)(values, axis=2)


def _count_mismatches(results: np.ndarray, expected: np.ndarray) -> int:
    errors = np.abs(results - expected).max(axis=(1, 2))
    return int(np.count_nonzero(~(errors <= _RELATIVE_TOLERANCE * np.abs(expected).max())))

"""Fitting a layer of float neurons into membranes of a few bits."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hwgen.importers.expressions import broadcast_parameter, compact_parameter
from hwgen.importers.quantization.channels import choose_channel_factors, get_channel_maxima
from hwgen.importers.quantization.observation import RecordedCurrents
from hwgen.network.nodes import Neuron, get_integer_range
from hwgen.network.ranges import TensorShape

_MAX_DECAY_SHIFT = 16
_UNIT_CANDIDATE_COUNT = 8
_NEGLIGIBLE_ERROR = 1e-3
_MAX_CURRENT = 2**40


@dataclass(frozen=True, eq=False)
class QuantizedNeuron:
    """`unit` is the real value of a potential of 1: one value, or one per channel."""

    node: Neuron
    unit: np.ndarray


def quantize_neuron(
    node: Neuron,
    bits: int,
    decay_bits: int,
    potential_range: np.ndarray,
    recorded: RecordedCurrents | None,
) -> QuantizedNeuron:
    """The integer neurons, which still have the float node's source.

    The first candidate holds all of `potential_range`. Finer ones, which saturate, are tried on
    the `recorded` currents: a neuron that is far below its threshold loses nothing by saturating.
    """
    shape = potential_range.shape[1:]
    can_fire = potential_range[1] >= node.threshold
    if node.emits == "membrane" and (node.reset == "none" or not can_fire.any()):
        node = replace(node, threshold=np.inf, reset="none", max_spikes=1)
    node = _limit_spike_count(node, potential_range[1])
    threshold = np.broadcast_to(np.where(np.isinf(node.threshold), 0, node.threshold), shape)
    levels = get_channel_maxima(np.maximum(np.abs(threshold), np.abs(node.reset_value)))
    peaks = np.maximum(get_channel_maxima(np.abs(potential_range).max(axis=0)), levels)
    is_active = get_channel_maxima(can_fire) | (node.emits == "membrane")
    factors = choose_channel_factors(peaks, is_active)
    min_range, full_range = float((levels / factors).max()), float((peaks / factors).max())
    # The threshold becomes a power of two, so that inputs which add up to it exactly still do.
    anchor = float(np.abs(threshold / factors).max()) or full_range or 1.0
    max_potential = get_integer_range(bits)[1] - 1
    unit = anchor / 2 ** math.floor(math.log2(max_potential * anchor / (full_range or anchor)))
    decay, decay_shift = _quantize_decay(node.decay, decay_bits)

    def create_candidate(shared_unit: float, strict: bool) -> QuantizedNeuron:
        units = shared_unit * factors
        codes = _round_potentials(node.threshold / units + strict, bits)
        integer_node = replace(
            node,
            membrane_bits=bits,
            threshold=compact_parameter(
                np.broadcast_to(np.where(node.threshold > 0, codes.clip(1), codes), shape), shape
            ),
            decay=decay,
            decay_shift=decay_shift,
            reset_value=compact_parameter(
                np.broadcast_to(_round_potentials(node.reset_value / units, bits), shape), shape
            ),
            strict=False,
        )
        return QuantizedNeuron(integer_node, units)

    best, best_error = create_candidate(unit, node.strict), math.inf
    if recorded is None:
        return best
    trial = _NeuronTrial(node, shape, recorded, factors)
    for finer_unit in unit / 2.0 ** np.arange(_UNIT_CANDIDATE_COUNT):
        if best_error <= _NEGLIGIBLE_ERROR or finer_unit * max_potential < min_range:
            break
        # Where no potential lands on the threshold, > equals ≥, and ≥ subtracts exactly.
        for strict in dict.fromkeys([node.strict, False]):
            candidate = create_candidate(finer_unit, strict)
            if (error := trial.measure_error(candidate)) < 0.9 * best_error:
                best, best_error = candidate, error
    return best


def compute_leak_loss(node: Neuron) -> float:
    """What the leak's rounding down takes from the potential on an average step."""
    return (1 - 2.0**-node.decay_shift) / 2


def _limit_spike_count(node: Neuron, max_potentials: np.ndarray) -> Neuron:
    """The neurons with the fewest bits of spikes that `max_potentials` need."""
    if node.max_spikes == 1 or node.threshold.min() <= 0:
        return node
    count = int(min((max_potentials / node.threshold).max(), node.max_spikes))
    return replace(node, max_spikes=min(node.max_spikes, (1 << max(count, 1).bit_length()) - 1))


def _round_potentials(values: np.ndarray, bits: int) -> np.ndarray:
    return np.rint(np.clip(values, *get_integer_range(bits))).astype(np.int64)


def _quantize_decay(decay: np.ndarray, bits: int) -> tuple[np.ndarray, int]:
    """The numerators and the smallest shift that give each leak, 1 − decay, to `bits` bits."""
    decay = decay.astype(np.float64)
    for shift in range(_MAX_DECAY_SHIFT + 1):
        numerators = np.rint(decay * 2**shift)
        if (np.abs(numerators / 2**shift - decay) <= (1 - decay) / 2**bits).all():
            break
    return numerators.astype(np.int64), shift


class _NeuronTrial:
    """Compares running totals of the outputs, so that a spike one step late counts for little."""

    def __init__(
        self, node: Neuron, shape: TensorShape, recorded: RecordedCurrents, factors: np.ndarray
    ) -> None:
        self._shape, self._recorded = shape, recorded
        self._emits_spikes = node.emits == "spikes"
        self._weights = 1 if self._emits_spikes else 1 / self._select_trials(factors)
        self._expected_totals = self._sum_outputs(node, recorded.currents) * self._weights

    def measure_error(self, candidate: QuantizedNeuron) -> float:
        units = self._select_trials(candidate.unit)
        currents = self._recorded.currents / units + 0.5 + compute_leak_loss(candidate.node)
        currents = np.floor(currents).clip(-_MAX_CURRENT, _MAX_CURRENT).astype(np.int64)
        totals = self._sum_outputs(candidate.node, currents) * self._weights
        totals = totals if self._emits_spikes else totals * units
        expected_norm = np.linalg.norm(self._expected_totals) or 1
        return float(np.linalg.norm(totals - self._expected_totals) / expected_norm)

    def _select_trials(self, parameter: np.ndarray) -> np.ndarray:
        if not parameter.ndim:
            return parameter
        values = broadcast_parameter(parameter, self._shape)[self._recorded.indices]
        return values.astype(parameter.dtype)

    def _sum_outputs(self, node: Neuron, currents: np.ndarray) -> np.ndarray:
        node = node.replace_fields(
            {field: self._select_trials(getattr(node, field)) for field in node.get_stored_bits()}
        )
        outputs = np.empty(currents.shape)
        stored: np.ndarray | int = 0
        for step, current in enumerate(currents):
            outputs[step], stored = node.fire_spikes(node.charge_membrane(stored, current))
        return outputs.cumsum(axis=0)

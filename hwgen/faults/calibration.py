"""Adapting a model to a fault map, with no labels, no retraining and no torch."""

import math
from dataclasses import replace

import numpy as np

from hwgen.errors import HwgenError
from hwgen.faults.assignment import assign_channels
from hwgen.faults.maps import FaultMap, ParameterFaults, layers_of
from hwgen.faults.spec import FaultSpec, parse_faults
from hwgen.faults.weight_solver import ErrorMetric, WeightProblem, find_nearest_code, solve_weights
from hwgen.network import reference
from hwgen.network.activity import generate_random_inputs
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.moments import InputMoments, measure_moments
from hwgen.network.nodes import Neuron, Node, Scale, Synapse, get_integer_range
from hwgen.network.nodes.elementwise import MAX_SCALE_SHIFT, AffineNode
from hwgen.progress import progress

# In the provenance of a model trained over many maps: the faults that its gains expect.
RESAMPLED_FAULTS = "resampled_faults"
_OUTDATED_KEYS = (RESAMPLED_FAULTS, "faults", "accuracy", "validation_accuracy")

# Gains are stored with about this magnitude or more, so that rounding them costs under 1 %.
_MIN_GAIN = 64
# A channel is disabled when a faulty parameter is this far off, relative to its usual magnitude.
_PARAMETER_TOLERANCE = 0.25


def calibrate_model(model: Model, fault_map: FaultMap, samples: np.ndarray | None = None) -> Model:
    """`model` with `fault_map`, and with stored values that restore each layer's outputs.

    The target is what the model computes under the faults that it was trained for. Raw `samples`
    replace the input moments that the model stores. Widths and shapes do not change, so the result
    loads into the same `ram` design.
    """
    target = model.network
    if resampled := model.provenance.get(RESAMPLED_FAULTS):
        target = compute_expected_network(target, parse_faults(resampled))
    statistics = dict(model.statistics)
    if samples is not None:
        statistics |= measure_moments(target, model.pipeline.encode(samples))
    faulty = replace(fault_map, parameters={}).apply(model.network)
    target, statistics = assign_channels(target, faulty, statistics)
    network = _Calibration(faulty, target, fault_map, statistics).calibrate_network()
    provenance = {
        key: value for key, value in model.provenance.items() if key not in _OUTDATED_KEYS
    }
    return replace(model, network=network, provenance=provenance, statistics=statistics)


def has_moments(model: Model) -> bool:
    """Whether `model` can be calibrated without data."""
    names = (node.name for node in model.network.synapses)
    return all(InputMoments.from_statistics(model.statistics, name) for name in names)


def compute_expected_network(network: Network, spec: FaultSpec) -> Network:
    """`network` without faults, and with each weight at its mean over the maps of `spec`."""
    layers, nodes = layers_of(network), []
    for node, layer, ratio in zip(network.synapses, layers, spec.list_ratios(layers), strict=True):
        # A stuck weight has a mean of its own. Flips pull each bit towards one half.
        slope, intercept = {
            "saf": (1 - ratio, ratio * (1 - 2 * spec.sa0_fraction) * layer.full_scale),
            "cef": (1 - ratio, 0.0),
            "ber": (1 - 2 * ratio, -ratio),
        }.get(spec.kind, (1.0, 0.0))
        weights = np.rint(slope * node.weights + intercept).astype(np.int16)
        nodes.append(replace(node, weights=weights, stuck_mask=None, stuck_value=None))
    return network.with_nodes(*nodes)


class _Calibration:
    """Solves the layers in order, since a channel that is disabled changes the next layer."""

    def __init__(
        self, faulty: Network, target: Network, faults: FaultMap, statistics: dict[str, np.ndarray]
    ) -> None:
        self._target, self._statistics = target, statistics
        self._nodes = dict(target.by_name)
        for node in faulty.synapses:
            masks = {"stuck_mask": node.stuck_mask, "stuck_value": node.stuck_value}
            self._nodes[node.name] = self._nodes[node.name].replace_fields(masks)
        self._parameter_faults = {
            key: _freeze_flips(parameter, getattr(faulty.by_name[key[0]], key[1]))
            for key, parameter in faults.parameters.items()
        }
        # By node, the channels whose output no longer depends on the input.
        self._disabled: dict[str, np.ndarray] = {}

    def calibrate_network(self) -> Network:
        for node in progress(self._target.nodes, "calibrating"):
            if isinstance(node, Synapse):
                self._calibrate_synapse(node)
            elif len(node.sources) == 1 and node.source in self._disabled:
                self._disabled[node.name] = self._disabled[node.source]
            self._apply_parameter_faults(node)
        return self._target.with_nodes(*self._nodes.values())

    def _calibrate_synapse(self, target: Synapse) -> None:
        name, output_count = target.name, len(target.weights)
        moments = InputMoments.from_statistics(self._statistics, name)
        if moments is None:
            raise HwgenError(f"the model stores no input moments for {name}; calibrate with data")
        consumers = self._target.consumers[name]
        affine = consumers[0] if len(consumers) == 1 else None
        can_rescale = isinstance(affine, AffineNode) and name != self._target.output
        problem = self._create_problem(target)
        is_active, mean = self._measure_disabled_inputs(target, moments)
        solutions, rows_per_group = [], output_count // target.groups
        for group in range(target.groups):
            metric = ErrorMetric.from_moments(
                moments.deviation[group] * is_active[group],
                moments.components[group],
                None if can_rescale else mean[group],
            )
            rows = slice(group * rows_per_group, (group + 1) * rows_per_group)
            solutions.append(
                solve_weights(problem.select_rows(rows), metric, can_rescale=can_rescale)
            )
        weights = np.concatenate([solution.weights for solution in solutions]).astype(np.int16)
        zero_point = np.concatenate([solution.zero_point for solution in solutions])
        self._nodes[name] = self._nodes[name].replace_fields(
            {"weights": weights.reshape(target.weights.shape), "zero_point": zero_point.astype(int)}
        )
        if isinstance(affine, AffineNode) and can_rescale:
            factor = np.concatenate([solution.factor for solution in solutions])
            target_mean = (problem.target * moments.mean.repeat(rows_per_group, 0)).sum(axis=1)
            new_mean = ((weights - zero_point[:, None]) * mean.repeat(rows_per_group, 0)).sum(
                axis=1
            )
            shape = (output_count,) + (1,) * (len(self._target.types[name].shape) - 1)
            bias = target_mean - factor * new_mean
            self._nodes[affine.name] = _fold_affine(
                affine, factor.reshape(shape), bias.reshape(shape)
            )

    def _create_problem(self, target: Synapse) -> WeightProblem:
        faulty, output_count = self._nodes[target.name], len(target.weights)
        assert isinstance(faulty, Synapse)
        mask, value = (
            (np.zeros_like(faulty.weights) if array is None else array).reshape(output_count, -1)
            for array in (faulty.stuck_mask, faulty.stuck_value)
        )
        bound = get_integer_range(target.weight_bits)[1]
        bounds = np.broadcast_to(
            bound if target.read_bound is None else target.read_bound, len(mask)
        )
        zero_point = np.broadcast_to(target.zero_point, output_count)
        is_fixed = np.zeros(output_count, bool)
        if faults := self._parameter_faults.get((target.name, "zero_point")):
            zero_point, is_fixed = _find_storable(zero_point, faults), faults.stuck_mask != 0
        return WeightProblem(
            target=target.get_centred_weights().astype(np.float32),
            stuck_mask=mask,
            stuck_value=value,
            bits=target.weight_bits,
            bound=bounds[:, None],
            zero_point=zero_point[:, None],
            is_zero_point_fixed=is_fixed[:, None],
        )

    def _measure_disabled_inputs(
        self, synapse: Synapse, moments: InputMoments
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each [group, input]: whether it still varies, and its mean."""
        if synapse.source not in self._disabled:
            return np.ones(moments.mean.shape, bool), moments.mean
        shape = self._target.types[synapse.source].shape
        channels = self._disabled[synapse.source].reshape(-1, *[1] * (len(shape) - 1))
        is_disabled = synapse.extract_patches(np.broadcast_to(channels, shape)[None])[0].any(axis=2)
        network = self._target.with_nodes(*self._nodes.values())
        inputs = generate_random_inputs(network, 0.5, range(2))
        values = reference.trace(network, inputs, [synapse.source])[synapse.source]
        constant = synapse.extract_patches(values.reshape(-1, *shape)).mean(axis=(0, 3))
        return ~is_disabled, np.where(is_disabled, constant, moments.mean).astype(np.float32)

    def _apply_parameter_faults(self, node: Node) -> None:
        """Store the nearest values that the cells hold, and disable channels that are far off."""
        for field in node.get_stored_bits():
            if not (faults := self._parameter_faults.get((node.name, field))):
                continue
            intended = faults.site.broadcast_values(getattr(self._nodes[node.name], field))
            stored = _find_storable(intended, faults)
            self._nodes[node.name] = self._nodes[node.name].replace_fields({field: stored})
            magnitude = np.abs(intended).mean()
            if isinstance(node, Neuron) and field == "reset_value":
                magnitude = np.abs(node.threshold).mean() if node.reset == "value" else math.inf
            is_off = np.abs(stored - intended) > _PARAMETER_TOLERANCE * magnitude
            if is_off.any() and isinstance(node, Scale | Neuron):
                self._disable_channels(node, is_off.reshape(len(is_off), -1).any(axis=1))

    def _disable_channels(self, node: Node, channels: np.ndarray) -> None:
        """Make hidden neurons constant, which the next layer's offsets then cancel."""
        affine = node if isinstance(node, Scale) else self._nodes.get(node.source)
        if not isinstance(affine, Scale) or not self._feeds_synapse(node.name):
            return
        affine = self._nodes[affine.name]
        selected = channels.reshape(-1, *[1] * (len(self._target.types[node.name].shape) - 1))
        lowest_offset = get_integer_range(affine.get_stored_bits()["offset"])[0]
        fields = {}
        for field, value in (("gain", 0), ("offset", lowest_offset)):
            fields[field] = np.where(selected, value, getattr(affine, field))
            if faults := self._parameter_faults.get((affine.name, field)):
                fields[field] = _find_storable(fields[field], faults)
        self._nodes[affine.name] = affine.replace_fields(fields)
        self._disabled[node.name] = channels | self._disabled.get(node.name, False)

    def _feeds_synapse(self, name: str) -> bool:
        consumers = self._target.consumers[name]
        if len(consumers) != 1 or len(consumers[0].sources) > 1 or name == self._target.output:
            return False
        return isinstance(consumers[0], Synapse) or self._feeds_synapse(consumers[0].name)


def _freeze_flips(faults: ParameterFaults, stored: np.ndarray) -> ParameterFaults:
    """Flipped bits as bits that are stuck at the values that they read as."""
    if faults.flip_mask is None:
        return faults
    mask = faults.stuck_mask | faults.flip_mask
    return ParameterFaults(faults.site, mask, faults.read_values(stored) & mask)


def _find_storable(values: np.ndarray, faults: ParameterFaults) -> np.ndarray:
    site = faults.site
    return find_nearest_code(
        site.broadcast_values(values),
        faults.stuck_mask,
        faults.stuck_value,
        site.bits,
        signed=site.signed,
    )


def _fold_affine(node: AffineNode, factor: np.ndarray, bias: np.ndarray) -> AffineNode:
    """`node` applied to `factor · x + bias`, as one node of the same widths."""
    # A `StepScale` with one value per step lacks the axes that `factor` has.
    is_per_step = node.is_time_dependent and node.gain.ndim == 1
    old_gain, old_offset = (
        values.reshape(-1, *[1] * factor.ndim) if is_per_step else values
        for values in (node.gain, node.offset)
    )
    gain = old_gain * factor.astype(np.float64)
    correction = old_gain * bias.astype(np.float64)
    if correction.size > max(old_offset.size, bias.size) and not node.is_time_dependent:
        # A `ram` design with one offset per channel cannot load one per position.
        correction = correction.mean(axis=(1, 2), keepdims=True)
    offset = old_offset + correction
    headroom = min(
        math.floor(math.log2(get_integer_range(bits)[1] / max(np.abs(values).max(), 1e-9)))
        for values, bits in ((gain, node.gain_bits), (offset, node.offset_bits))
    )
    precision = max(0, math.ceil(math.log2(_MIN_GAIN / max(np.median(np.abs(gain)), 1e-9))))
    shift = min(max(node.shift + min(headroom, precision), 0), MAX_SCALE_SHIFT)
    gain, offset = (
        np.rint(values * 2.0 ** (shift - node.shift))
        .clip(*get_integer_range(bits))
        .astype(np.int64)
        for values, bits in ((gain, node.gain_bits), (offset, node.offset_bits))
    )
    return replace(node, gain=gain, offset=offset, shift=shift)

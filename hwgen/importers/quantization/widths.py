"""Choosing the narrowest widths at which the integer network still answers as its source does."""

import bisect
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from hwgen.importers.quantization.lowering import NetworkQuantizer, Widths
from hwgen.importers.source import SourceNetwork
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.progress import progress
from hwgen_host.pipeline import Pipeline

# (weight bits, membrane bits), in order of cost.
_WIDTH_PAIRS = [(4, 8), (6, 8), (6, 12), (8, 12), (8, 16), (10, 16), (12, 20), (14, 22), (16, 24)]
_MAX_CHANGED_FRACTION = 0.005
# Fewer samples cannot resolve half a point of accuracy, so their outputs must agree more closely.
_LARGE_SAMPLE_COUNT = 1_000
_REGRESSION_TOLERANCE = 0.05  # of the range of the source's predictions
_MAX_ERROR, _MAX_STRICT_ERROR = 0.05, 0.01


@dataclass(frozen=True, eq=False)
class WidthCandidate:
    """An integer network with its results on the calibration samples.

    `agreement` is the fraction of samples that keep the source's class, among those on which
    either network prefers a class; for regression, that keep its values. `error` is relative,
    of the outputs' running totals.
    """

    widths: Widths
    network: Network
    units: dict[str, np.ndarray]
    pipeline: Pipeline
    inputs: np.ndarray
    scores: np.ndarray
    agreement: float | None
    error: float

    @property
    def keeps_results(self) -> bool:
        return self.agreement is None or self.agreement >= 1 - _MAX_CHANGED_FRACTION


def choose_widths(
    source: SourceNetwork, weight_bits: int | None, membrane_bits: int | None
) -> WidthCandidate:
    """The narrowest candidate that keeps the results, among those with the given widths."""
    all_widths = list(
        dict.fromkeys(
            Widths(weight_bits or weights, membrane_bits or membranes, weight_bits is not None)
            for weights, membranes in _WIDTH_PAIRS
        )
    )
    if not source.inputs.is_representative:
        return _evaluate_widths(source, all_widths[-1])
    with progress(None, "Choosing widths") as bar:

        @cache
        def evaluate(widths: Widths) -> WidthCandidate:
            bar.update()
            return _evaluate_widths(source, widths)

        def find_narrowest(max_error: float) -> WidthCandidate:
            def is_sufficient(widths: Widths) -> bool:
                return evaluate(widths).keeps_results and evaluate(widths).error <= max_error

            last_index = len(all_widths) - 1
            index = bisect.bisect_left(all_widths, True, hi=last_index, key=is_sufficient)
            return evaluate(all_widths[index])

        has_many_labels = len(source.scores) >= _LARGE_SAMPLE_COUNT
        is_strict = source.decoder.is_regression or not has_many_labels
        max_error = _MAX_STRICT_ERROR if is_strict else _MAX_ERROR
        best = find_narrowest(max_error)
        # Over many steps one moved spike moves others, which leaves an error at any width.
        return find_narrowest(2 * best.error) if best.error > max_error else best


def compute_relative_error(values: np.ndarray, expected: np.ndarray) -> float:
    error, magnitude = float(np.abs(values - expected).sum()), float(np.abs(expected).sum())
    return error / magnitude if magnitude else float(error > 0)


def _evaluate_widths(source: SourceNetwork, widths: Widths) -> WidthCandidate:
    float_network, expected = source.network, source.observations.outputs
    pipeline = source.inputs.create_pipeline(float_network.input.shape, widths.weight_bits)
    inputs, input_unit = source.inputs.encode_frames(pipeline)
    quantizer = NetworkQuantizer(
        float_network, source.observations, widths, is_calibrated=source.inputs.is_representative
    )
    network = quantizer.quantize(pipeline.input_range, input_unit)
    unit = float(quantizer.tensors[float_network.output].unit)
    decoder = replace(source.decoder, unit=source.decoder.unit * unit)
    outputs = reference.run(network, inputs).reshape(expected.shape)
    scores, agreement = decoder.decode(outputs), None
    has_preference = (np.ptp(scores, axis=1) > 0) | (np.ptp(source.scores, axis=1) > 0)
    if decoder.is_regression and not source.is_silent:
        tolerance = _REGRESSION_TOLERANCE * np.ptp(source.scores, axis=0)
        agreement = float(np.mean((np.abs(scores - source.scores) <= tolerance).all(axis=1)))
    elif has_preference.any() and not source.is_silent:
        agreement = float(np.mean((scores.argmax(axis=1) == source.classes)[has_preference]))
    error = compute_relative_error(outputs.cumsum(axis=1) * unit, expected.cumsum(axis=1))
    pipeline = replace(pipeline, decoder=decoder)
    return WidthCandidate(
        widths, network, quantizer.units, pipeline, inputs, scores, agreement, error
    )

"""Matching a NIR graph with its calibration samples, and choosing the convention to read it by."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hwgen.errors import HwgenError
from hwgen.importers.inputs import (
    CalibrationSamples,
    NetworkInputs,
    encode_images,
    generate_inputs,
)
from hwgen.importers.nir.conventions import POSSIBLE_RULES, Convention, list_frameworks
from hwgen.importers.nir.conversion import convert_graph, get_input_shape
from hwgen.importers.nir.files import NirGraph
from hwgen.importers.options import DEFAULT_DT, ImportOptions
from hwgen.importers.source import SourceNetwork
from hwgen.network.ranges import TensorShape
from hwgen_host.pipeline import Decoder, Encoder
from hwgen_host.pipeline.samples import is_sample_shape

_STEPS_WITHOUT_DATA = 100
# Another convention must be more accurate than the recognised one by this many standard errors.
_MIN_STANDARD_ERRORS = 3
_SINABS_MIN_POTENTIAL = -1.0  # the default of sinabs.from_model


def load_graph(
    graph: NirGraph, samples: CalibrationSamples | None, options: ImportOptions
) -> SourceNetwork:
    shape = get_input_shape(graph)
    inputs, steps, input_notes = _match_inputs(graph, shape, samples, options)
    is_exported = inputs.pipeline is not None and inputs.pipeline is graph.pipeline
    decoder = inputs.pipeline.decoder if is_exported and inputs.pipeline else Decoder()
    if options.readout:
        decoder = replace(decoder, kind=options.readout)  # type: ignore[arg-type]

    def read_graph(convention: Convention) -> SourceNetwork:
        network, notes = convert_graph(graph, convention, inputs.describe_input(shape, steps))
        subset = inputs.select_samples(inputs.choose_affordable_indices(network, options.samples))
        return SourceNetwork.observe(network, subset, decoder, input_notes + notes)

    convention, *alternatives = dict.fromkeys(_list_conventions(graph, options))
    source = read_graph(convention).fit_decoder(options)
    # Every reading is scored on the same samples and by the same decoder.
    inputs, options = source.inputs, replace(options, samples=len(source.scores))

    def read_alternatives() -> Iterator[tuple[Convention, SourceNetwork]]:
        for alternative in alternatives:
            with suppress(HwgenError):
                if not (other := read_graph(alternative)).is_silent:
                    yield alternative, other.fit_decoder(options)

    reason = "as the file's numbers suggest"
    if better := _find_more_accurate(source, read_alternatives()):
        (convention, source), reason = better, "which is clearly the most accurate on the labels"
    elif source.is_silent and inputs.is_representative:
        raise _create_silence_error(source, convention, next(read_alternatives(), (None,))[0])
    if is_exported:
        return source
    return source.add_assumption(
        f"NIR stores no time step or reset rule. The graph is read with {convention}, {reason}."
    )


def _match_inputs(
    graph: NirGraph, shape: TensorShape, samples: CalibrationSamples | None, options: ImportOptions
) -> tuple[NetworkInputs, int, list[str]]:
    """The inputs, the number of steps, and what was assumed."""
    steps, pipeline = options.steps or graph.steps, graph.pipeline
    if pipeline is not None and pipeline.frames > 1 and steps != pipeline.frames:
        raise HwgenError(f"steps={steps}, but the graph's input pipeline has {pipeline.frames}")
    if samples is None:
        steps = steps or _STEPS_WITHOUT_DATA
        notes = [] if pipeline else ["With data=None, the input is taken to be spikes."]
        return generate_inputs(shape, steps, pipeline), steps, notes
    notes, sample_shape = [], samples.x.shape[1:]
    if options.encoder is not None:
        inputs = encode_images(samples, Encoder.parse(options.encoder), steps)
    elif pipeline is not None and pipeline.accepts_shape(sample_shape):
        inputs = NetworkInputs.from_pipeline(samples, pipeline)
    else:
        is_temporal = not is_sample_shape(sample_shape, 1, shape)
        inputs = NetworkInputs.from_samples(samples, is_temporal=is_temporal)
        sample_shape = samples.sequence_shape[1:] if is_temporal else sample_shape
    frame_count, frame_size = inputs.source_frames.shape[1:]
    fits_input = inputs.pipeline is not None or is_sample_shape(sample_shape, 1, shape)
    if frame_size != math.prod(shape) or not fits_input:
        raise HwgenError(
            f"the network takes [sample, step, {', '.join(map(str, shape))}], and "
            f"{samples.name} has samples of shape {samples.x.shape[1:]}"
        )
    if inputs.is_temporal:
        if options.steps not in (None, frame_count):
            raise HwgenError(f"steps={steps}, but {samples.name} has {frame_count} steps")
        if steps is None:
            notes.append(f"A sample has {frame_count} steps; set that with steps= or the data.")
        steps = frame_count
    if steps is None:
        raise HwgenError(f"{samples.name} has one frame per sample, so steps= must be given")
    return inputs, steps, notes


def _list_conventions(graph: NirGraph, options: ImportOptions) -> Iterator[Convention]:
    """The recognised convention, and then those that differ in what `options` leaves open."""
    frameworks = list_frameworks(graph, options)
    defaults = [Convention.create(graph, framework, options) for framework in frameworks]
    yield from defaults
    if graph.pipeline is not None:
        return
    recognised = defaults[0]
    for reset, max_spikes in POSSIBLE_RULES[recognised.framework]:
        if options.reset in (None, reset) and options.max_spikes in (None, max_spikes):
            yield replace(recognised, reset=reset, max_spikes=max_spikes)
    if options.min_potential is None:
        for convention in defaults:
            if convention.framework == "sinabs":
                yield replace(convention, min_potential=_SINABS_MIN_POTENTIAL)
    if options.dt is None and recognised.dt == DEFAULT_DT:
        yield replace(recognised, dt=10 * DEFAULT_DT)


def _find_more_accurate(
    source: SourceNetwork, alternatives: Iterator[tuple[Convention, SourceNetwork]]
) -> tuple[Convention, SourceNetwork] | None:
    """The most accurate alternative, if a paired test separates it from `source`."""
    if source.targets is None:
        return None
    losses, best, best_gain = _compute_losses(source), None, 0.0
    # With so few mistakes, even an alternative that makes none would not be significant.
    if np.count_nonzero(losses) <= _MIN_STANDARD_ERRORS**2:
        return None
    for convention, other in alternatives:
        gains = losses - _compute_losses(other)
        if gains.sum() > max(best_gain, _MIN_STANDARD_ERRORS * np.linalg.norm(gains)):
            best, best_gain = (convention, other), gains.sum()
    return best


def _compute_losses(source: SourceNetwork) -> np.ndarray:
    if source.decoder.is_regression:
        return np.abs(source.scores - source.targets).mean(axis=1)
    return (source.classes != source.targets).astype(float)


def _create_silence_error(
    source: SourceNetwork, convention: Convention, alternative: Convention | None
) -> HwgenError:
    remedy = "check dt=, framework= and the scale of the data"
    if alternative is not None:
        remedy = f"it does spike with {alternative}; give those options if they are the exporter's"
    return HwgenError(
        f"{source.observations.silent_layers[0]} never spikes on the calibration samples with "
        f"{convention}, so the output is the same for all of them; {remedy}"
    )

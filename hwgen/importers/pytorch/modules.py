"""Importing a torch module: finding how to call it, tracing it, and checking the result."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hwgen.errors import HwgenError
from hwgen.importers.builder import GraphBuilder, SourceInput
from hwgen.importers.expressions import AffineExpression
from hwgen.importers.inputs import CalibrationSamples, NetworkInputs, encode_images
from hwgen.importers.options import ImportOptions
from hwgen.importers.pytorch.calling import (
    CallLayout,
    enter_inference_mode,
    list_layouts,
)
from hwgen.importers.pytorch.conversion import SignalConverter
from hwgen.importers.pytorch.fidelity import FidelityError, SharedStateError, check_fidelity
from hwgen.importers.pytorch.neurons import (
    describe_neuron,
    is_user_subclass,
    list_uncleared_tensors,
    reset_state,
)
from hwgen.importers.pytorch.operations import LayoutError
from hwgen.importers.pytorch.readout import TracedReadout
from hwgen.importers.pytorch.runs import (
    TRACE_BATCH_SIZE,
    LibraryNeurons,
    ModuleTrace,
    ModuleTracer,
    RepeatedSiteError,
)
from hwgen.importers.pytorch.signals import SignalGraph
from hwgen.importers.source import SourceNetwork
from hwgen.network.graph import Network
from hwgen.network.nodes import Delay, Neuron, StepScale, Synapse
from hwgen_host.pipeline import Decoder, Encoder

# Tried in turn for a module that reshapes to a constant batch size.
_COMMON_BATCH_SIZES = (8, 10, 16, 20, 32, 50, 64, 100, 128, 200, 256)
_MAX_FIXED_BATCH_SIZE = 1024


class StepCountError(HwgenError):
    """The module was traced, and the options state another number of steps, or none."""


def load_module(
    module: torch.nn.Module, samples: CalibrationSamples, options: ImportOptions
) -> SourceNetwork:
    with enter_inference_mode(module), _report_uncleared_state(module):
        source = _search_layouts(module, samples, options)
    if source.is_silent and source.inputs.is_representative:
        raise HwgenError(
            f"{source.observations.silent_layers[0]} never spikes on the calibration samples, so "
            "the output is the same for all of them; give data on the scale that the module was "
            "trained on"
        )
    return source.fit_decoder(options)


@contextmanager
def _report_uncleared_state(root: torch.nn.Module) -> Iterator[None]:
    """A state that survives `reset_state` makes a later call fail, or give other results."""
    reset_state(root)
    before = list_uncleared_tensors(root)
    try:
        yield
    except (LayoutError, FidelityError) as error:
        reset_state(root)
        for name, value in list_uncleared_tensors(root).items():
            if value is not before.get(name) and value.any():
                raise HwgenError(
                    f"{error}; if {name} is a state, clear it in a method reset(), because it "
                    "keeps its value from one sample to the next"
                ) from None
        raise


def _search_layouts(
    module: torch.nn.Module, samples: CalibrationSamples, options: ImportOptions
) -> SourceNetwork:
    """Try each way to call `module`. A wrong way fails to run, or mixes up samples and steps."""
    candidates = list(_list_inputs(samples, options))
    layout_errors: list[LayoutError] = []
    exceptions: list[LayoutError] = []
    errors: list[HwgenError] = []
    for batch_size in _list_batch_sizes(module, len(samples.x)):
        attempts = [(inputs, layout, False) for inputs, layout in candidates]
        candidates = []
        for inputs, layout, allows_repeats in attempts:
            if allows_repeats and any(isinstance(error, StepCountError) for error in errors):
                break
            try:
                tracer = partial(ModuleTracer, module, inputs, layout, batch_size, options)
                return _import_layout(module, tracer, options, allows_repeats)
            except RepeatedSiteError:
                attempts.append((inputs, layout, True))
            except LayoutError as error:
                if error.__cause__ is not None:  # the module may need another batch size
                    candidates.append((inputs, layout))
                    exceptions.append(error)
                elif layout.feed != "once":  # which fails for every single-step module
                    layout_errors.append(error)
            except HwgenError as error:
                errors.append(error)
        if errors:  # an earlier layout takes a shared module's calls for steps
            raise next((e for e in errors if isinstance(e, SharedStateError)), errors[0])
    # An exception from the module itself says less than a layout that ran to the end.
    exceptions.sort(key=lambda error: -error.operation_count)
    cause = [*layout_errors, *exceptions][0]
    raise LayoutError(f"the module does not run on samples of shape {samples.x.shape[1:]}: {cause}")


def _list_inputs(
    samples: CalibrationSamples, options: ImportOptions
) -> Iterator[tuple[NetworkInputs, CallLayout]]:
    shape, sequence_shape = samples.x.shape[1:], samples.sequence_shape
    if options.encoder is not None:
        inputs = encode_images(samples, Encoder.parse(options.encoder), options.steps)
        yield from (
            (inputs, layout) for layout in list_layouts(shape, is_temporal=inputs.is_temporal)
        )
        if inputs.is_temporal:  # the module may hold the Poisson encoder itself
            inputs = NetworkInputs.from_samples(samples, is_temporal=False)
            yield from ((inputs, layout) for layout in list_layouts(shape, is_temporal=False))
        return
    readings = [(False, shape)]
    if len(sequence_shape) > 1:
        is_likely = options.steps in (None, sequence_shape[0])
        readings.insert(0 if is_likely else 1, (True, sequence_shape[1:]))
    for is_temporal, frame_shape in readings:
        inputs = NetworkInputs.from_samples(samples, is_temporal=is_temporal)
        yield from (
            (inputs, layout) for layout in list_layouts(frame_shape, is_temporal=is_temporal)
        )


def _list_batch_sizes(root: torch.nn.Module, sample_count: int) -> list[int]:
    declared = [getattr(module, "batch_size", None) for _, module in root.named_modules()]
    sizes = dict.fromkeys([TRACE_BATCH_SIZE, *declared, sample_count, *_COMMON_BATCH_SIZES])
    return [size for size in sizes if isinstance(size, int) and 1 < size <= _MAX_FIXED_BATCH_SIZE]


def _import_layout(
    root: torch.nn.Module,
    create_tracer: Callable[[LibraryNeurons], ModuleTracer],
    options: ImportOptions,
    allows_repeats: bool,
) -> SourceNetwork:
    """Take the libraries' neurons as units, and trace into them if that is not faithful."""

    def import_neurons(neurons: LibraryNeurons) -> SourceNetwork:
        return _convert_trace(create_tracer(neurons).trace(allows_repeats=allows_repeats), options)

    neurons = {
        m: neuron for label, m in root.named_modules() if (neuron := describe_neuron(label, m))
    }
    unchanged = {m: neuron for m, neuron in neurons.items() if not is_user_subclass(m)}
    try:
        return import_neurons(neurons)
    except FidelityError:
        if unchanged.keys() != neurons.keys():
            with suppress(FidelityError):
                return import_neurons(unchanged)
        if unchanged:  # the module may change their states between steps
            with suppress(HwgenError):
                return import_neurons({})
        raise


def _convert_trace(trace: ModuleTrace, options: ImportOptions) -> SourceNetwork:
    neuron_steps = {op: step for _, ops in trace.neuron_layers for step, op in enumerate(ops)}
    graph, inputs, steps = (
        SignalGraph(trace.readout.outputs, neuron_steps),
        trace.inputs,
        trace.steps,
    )
    source_input = inputs.describe_input(trace.layout.frame_shape, steps)
    has_encoder = any(signal.operation.operator == "bernoulli" for signal in graph.signals)
    if has_encoder:
        if inputs.is_temporal:
            raise HwgenError("the module draws random spikes; the host does that only for images")
        source_input = SourceInput(shape=source_input.shape, steps=steps, is_temporal=steps > 1)
    elif options.encoder is not None and inputs.pipeline is None:
        raise LayoutError("it repeats one frame, so it cannot take the encoder's spikes")
    builder = GraphBuilder(source_input)
    converter = SignalConverter(graph, builder)
    try:
        with np.errstate(all="ignore"):  # the builder refuses what is not finite
            output = converter.convert().apply_affine(trace.readout.gain)
    except RecursionError:
        raise HwgenError("the module has too many operations between its neurons") from None
    output, population = _remove_population_layer(builder, output, trace.readout)
    network = builder.build_network(output)
    _check_time_axis(trace, network, inputs, options)
    indices = inputs.choose_affordable_indices(network, options.samples)
    module_frames, spikes = inputs.source_frames[indices], None
    inputs = inputs.select_samples(indices)
    if converter.poisson_gain is not None:
        encoder = Encoder("poisson", full_scale=1 / converter.poisson_gain)
        inputs = encode_images(inputs.samples, encoder, steps)
        spikes = inputs.source_frames
        builder.add_assumption(
            "The module's random spikes are drawn by the host's Poisson encoder."
        )
    decoder = _create_decoder(trace.readout, population, options.readout)
    source = SourceNetwork.observe(
        network, inputs, decoder, trace.assumptions + builder.assumptions
    )
    largest_size = max(tensor_type.size for tensor_type in network.types.values())
    results = trace.run_module(module_frames, spikes, largest_size)
    layer_counts = Counter(label for label, _ in trace.neuron_layers)
    shared_labels = [label for label, count in layer_counts.items() if count > 1]
    check_fidelity(source, trace.readout, results, shared_labels)
    if trace.readout.join is None:
        scores = Decoder(options.readout or "sum").decode(results)  # type: ignore[arg-type]
        source = replace(source, module_scores=scores)
    elif options.readout in (None, trace.readout.join):
        source = replace(source, module_scores=results[:, 0])
    return source


def _check_time_axis(
    trace: ModuleTrace, network: Network, inputs: NetworkInputs, options: ImportOptions
) -> None:
    has_state = any(
        isinstance(node, Delay | StepScale) or (isinstance(node, Neuron) and node.decay.any())
        for node in network.nodes
    )
    feed, steps = trace.layout.feed, trace.steps
    has_neurons = any(isinstance(node, Neuron) and node.max_spikes == 1 for node in network.nodes)
    if not has_state and steps > 1 and (has_neurons or feed not in ("each step", "once")):
        raise LayoutError("its neurons keep no state from one step to the next")
    if inputs.is_temporal or feed == "once":
        if options.steps not in (None, steps):
            raise StepCountError(f"steps={options.steps}, but the module runs {steps} steps")
    elif options.steps is None:
        raise StepCountError("each sample is one frame, so steps= must be given")


def _remove_population_layer(
    builder: GraphBuilder, output: AffineExpression, readout: TracedReadout
) -> tuple[AffineExpression, int]:
    """Leave a final sum over groups of adjacent neurons to the decoder, where no fault hits it."""
    (name, gain), *other_terms = output.terms.items()
    node = builder.nodes.get(name)
    is_linear_readout = readout.join != "max" and readout.step_activation == "none"
    if other_terms or output.offset.any() or np.ptp(gain) or not is_linear_readout:
        return output, 1
    if not isinstance(node, Synapse) or not node.is_dense or node.weights.shape[1] % output.size:
        return output, 1
    population, weight = node.weights.shape[1] // output.size, node.weights[0, 0]
    if not np.array_equal(node.weights, np.eye(output.size).repeat(population, axis=1) * weight):
        return output, 1
    neurons = AffineExpression.from_node(node.source, node.weights.shape[1])
    return neurons.apply_affine(float(weight) * gain[0, 0] * population), population


def _create_decoder(readout: TracedReadout, population: int, reduction: str | None) -> Decoder:
    """A softmax on each step becomes the decoder's own, or a final one of equal argmax."""
    reduction, activation = reduction or readout.join or "sum", readout.activation
    if readout.step_activation == "softmax" and reduction in ("sum", "mean"):
        reduction = "softmax"
    elif readout.step_activation != "none":
        if reduction == "max":
            raise HwgenError("the decoder cannot take the maximum over steps of a softmax")
        activation = readout.step_activation
    return Decoder(reduction, population=population, activation=activation)  # type: ignore[arg-type]

"""`hwgen import`: a trained network, quantised to a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from hwgen.data.fitting import attach_data
from hwgen.data.subsets import select_unlabelled_subset
from hwgen.errors import HwgenError
from hwgen.faults import FaultSpec, Layer, layers_of, parse_faults
from hwgen.faults.maps import WHOLE_WEIGHT
from hwgen.importers.inputs import MIN_CALIBRATION_SAMPLES, CalibrationData, load_samples
from hwgen.importers.nir.files import read_nir
from hwgen.importers.nir.readings import load_graph
from hwgen.importers.options import NIR_OPTIONS, ImportOptions
from hwgen.importers.quantization.widths import WidthCandidate, choose_widths
from hwgen.importers.report import Imported, compare_layers
from hwgen.importers.source import SourceNetwork
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen_common.files import MODEL_FILE_TYPE, check_output_file
from hwgen_host.pipeline.metrics import compute_metrics

_MIN_REPORT_SAMPLES = 8
_REPORT_SAMPLE_DIVISOR = 8
_STATISTICS_SAMPLE_DIVISOR = 4


def import_network(
    source: object,
    out: str | Path,
    *,
    data: CalibrationData = None,
    steps: int | None = None,
    dt: float | None = None,
    reset: str | None = None,
    framework: str | None = None,
    max_spikes: int | None = None,
    min_potential: float | None = None,
    readout: str | None = None,
    population: int | None = None,
    task: str | None = None,
    encoder: str | None = None,
    output: int | str | None = None,
    samples: int | None = None,
    weight_bits: int | None = None,
    membrane_bits: int | None = None,
    faults: FaultSpec | str | Path | None = None,
    seed: int = 0,
) -> Imported:
    """Quantise a torch module, a NIR file or a `nir.NIRGraph`, and write the model to `out`.

    `data` calibrates it: a data set, of which only the training split is read, or arrays `x` or
    `(x, y)` with samples first. `output` selects one of a module's results by index or name.
    `dt`, `reset`, `framework`, `max_spikes` and `min_potential` state what a NIR graph omits.
    """
    options = ImportOptions(
        steps=steps,
        dt=dt,
        reset=reset,
        framework=framework,
        max_spikes=max_spikes,
        min_potential=min_potential,
        readout=readout,
        population=population,
        task=task,
        encoder=encoder,
        output=output,
        samples=samples,
        weight_bits=weight_bits,
        membrane_bits=membrane_bits,
        seed=seed,
    )
    fault_spec = parse_faults(faults)
    check_output_file(Path(out), MODEL_FILE_TYPE, inputs=[source, data, fault_spec.path])
    source_network = _load_source(source, data, options)
    _check_faults(fault_spec, source_network.network, weight_bits)
    candidate = choose_widths(source_network, weight_bits, membrane_bits)
    return _write_model(Path(out), source_network, candidate, fault_spec, options)


def _load_source(source: object, data: CalibrationData, options: ImportOptions) -> SourceNetwork:
    if options.encoder is not None and (data is None or options.encoder.startswith("bits")):
        raise HwgenError(
            f"encoder={options.encoder!r} must be poisson or threshold, with images as data"
        )
    if isinstance(source, str | Path) or type(source).__module__.startswith("nir."):
        if options.output is not None:
            raise HwgenError(f"output={options.output!r} applies only to torch modules")
        graph = read_nir(source)
        return load_graph(graph, None if data is None else load_samples(data, options), options)
    if not hasattr(source, "named_modules"):
        raise HwgenError(f"source is a {type(source).__name__}; expected NIR or a torch module")
    for name in NIR_OPTIONS:
        if (value := getattr(options, name)) is not None:
            raise HwgenError(f"{name}={value!r} applies only to NIR; a module has its own")
    if data is None:
        raise HwgenError("data=None, but a module is traced on samples")
    from hwgen.importers.pytorch.modules import load_module

    return load_module(source, load_samples(data, options), options)  # type: ignore[arg-type]


def _check_faults(spec: FaultSpec, network: Network, weight_bits: int | None) -> None:
    """Refuse, before the slow search, a map that does not fit or that needs a fixed width."""
    layers = [Layer(node.name, node.weights.shape, weight_bits or 16) for node in network.synapses]
    if spec.path is None:
        spec.draw(layers)
    elif weight_bits is None:
        for faults in spec.draw(layers).layers.values():
            is_at_rail = np.abs(faults.stuck_value) == faults.layer.full_scale
            if (faults.faulty & ~(is_at_rail & (faults.stuck_mask == WHOLE_WEIGHT))).any():
                raise HwgenError(
                    f"{spec.path} names bits or codes; give its memory's width as weight_bits="
                )


def _list_assumptions(
    source: SourceNetwork, candidate: WidthCandidate, options: ImportOptions
) -> list[str]:
    assumptions, inputs, network = list(source.assumptions), source.inputs, candidate.network
    if source.observations.silent_layers:
        assumptions.append(
            f"No neuron of {', '.join(source.observations.silent_layers)} spikes on the "
            "calibration samples, so the quantisation of the layers after that is untested."
        )
    if inputs.has_byte_pixels:
        assumptions.append("A pixel of 255 is the input 1.0; for another scale, give floats.")
    if not inputs.is_representative and not (options.weight_bits and options.membrane_bits):
        assumptions.append(
            f"The widths are the widest; narrower ones need {MIN_CALIBRATION_SAMPLES} real samples."
        )
    elif not candidate.keeps_results:
        assumptions.append("These widths change over 0.5 % of the results; compare the accuracies.")
    if options.readout is None and not network.types[network.output].is_spikes:
        reduction = source.decoder.kind
        assumptions.append(f"The scores are the {reduction} of the output's steps; see readout=.")
    return assumptions


def _write_model(
    path: Path,
    source: SourceNetwork,
    candidate: WidthCandidate,
    fault_spec: FaultSpec,
    options: ImportOptions,
) -> Imported:
    samples, pipeline, scores = source.inputs.samples, candidate.pipeline, candidate.scores
    network = fault_spec.draw(layers_of(candidate.network), options.seed).apply(candidate.network)
    metrics = []
    if source.targets is not None:
        if fault_spec.kind != "none":
            scores = pipeline.decode(reference.run(network, candidate.inputs))
        # The source's ties are broken as the decoder breaks them.
        one_hot = np.equal.outer(source.classes, np.arange(scores.shape[1]))
        source_scores = source.scores if source.decoder.is_regression else one_hot
        metrics = [
            compute_metrics(source.decoder, s, source.targets) for s in (source_scores, scores)
        ]
    if not samples.is_generated and pipeline.limits is None:
        x = source.inputs.get_raw_samples(pipeline)
        attached = attach_data(pipeline, x, samples.y, scores.shape[1])
        # A few samples do not show which inputs are on another scale.
        pipeline = attached if source.inputs.is_representative else replace(attached, limits=None)
    sample_count = len(candidate.inputs)

    def select_fraction(divisor: int) -> np.ndarray:
        count = max(_MIN_REPORT_SAMPLES, sample_count // divisor)
        return select_unlabelled_subset(sample_count, count)

    result = Imported(
        path=path,
        layers=compare_layers(source, candidate, select_fraction(_REPORT_SAMPLE_DIVISOR)),
        steps=network.steps,
        input_bits=network.input.bits,
        weight_bits=max(
            (node.weight_bits for node in network.synapses), default=candidate.widths.weight_bits
        ),
        membrane_bits=candidate.widths.membrane_bits,
        data=samples.name,
        samples=sample_count,
        task=source.decoder.task,
        agreement=candidate.agreement,
        output_error=None if source.is_silent else candidate.error,
        float_accuracy=metrics[0].accuracy if metrics else None,
        accuracy=metrics[1].accuracy if metrics else None,
        float_rmse=metrics[0].rmse if metrics else None,
        rmse=metrics[1].rmse if metrics else None,
        faults=str(fault_spec),
        assumptions=_list_assumptions(source, candidate, options),
    )
    provenance = {
        "command": "import",
        "data": samples.name,
        "faults": fault_spec.path.name if fault_spec.path else str(fault_spec),
        "seed": options.seed,
        "assumptions": result.assumptions,
    }
    inputs = candidate.inputs[select_fraction(_STATISTICS_SAMPLE_DIVISOR)]
    Model.create(network, pipeline, inputs, provenance).save(path)
    return result

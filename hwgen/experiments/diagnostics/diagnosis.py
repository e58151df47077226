"""The result of `diagnose`, and its table and page."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from markupsafe import Markup

from hwgen.data.csv_tables import write_table
from hwgen.errors import HwgenError
from hwgen.html import render_headlines, render_page, render_section, render_table
from hwgen.plots import create_figure, render_inline_svg
from hwgen_common.files import (
    HTML_FILE_TYPE,
    check_output_file,
    create_csv_file_type,
    write_atomically,
)

PAGE_FILE = "diagnosis.html"
TABLE_FILE = "diagnosis.csv"
HISTOGRAM_EDGES = np.linspace(-6, 4, 51)  # of potential − threshold, in thresholds


@dataclass(frozen=True)
class LayerDiagnosis:
    """A synapse node and the spiking neurons that it drives. A readout has none."""

    name: str
    faulty: float
    gradient_norm: float
    pre_activation: float | None = None
    corridor: float | None = None
    spike_rate: float | None = None
    silent: float | None = None
    saturation: float | None = None
    bound_saf: float | None = None
    bound_rwf: float | None = None
    bound_cef: float | None = None
    bound_worst: float | None = None
    drift_ratio: float | None = None


@dataclass(frozen=True)
class Diagnosis:
    layers: list[LayerDiagnosis]
    accuracy: float | None
    samples: int
    corridor_width: float
    report: Path
    rmse: float | None = None  # in place of `accuracy`, for regression


_ACTIVITY_COLUMNS = {
    "faulty": "Faulty synapses",
    "pre_activation": "Mean |current|, thresholds",
    "corridor": "In the corridor",
    "gradient_norm": "Gradient L1 norm",
    "spike_rate": "Spike rate",
    "silent": "Silent neurons",
    "saturation": "Saturated",
}
_TOLERANCE_COLUMNS = {
    "bound_saf": "Bound, SAF",
    "bound_rwf": "Bound, RWF",
    "bound_cef": "Bound, CEF",
    "bound_worst": "Bound, any positions",
    "drift_ratio": "Drift ratio",
}
_PLOTTED_FIELDS = (
    "pre_activation",
    "corridor",
    "gradient_norm",
    "spike_rate",
    "saturation",
    "drift_ratio",
)
_UNBOUNDED_FIELDS = ("pre_activation", "gradient_norm")


_TABLE_HEADER = [field.name for field in dataclasses.fields(LayerDiagnosis)]


def check_outputs(output_directory: Path, inputs: Iterable[object]) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise HwgenError(f"{output_directory} is a file; give the name of a directory")
    check_output_file(output_directory / PAGE_FILE, HTML_FILE_TYPE, inputs)
    table_type = create_csv_file_type("a diagnosis table", _TABLE_HEADER)
    check_output_file(output_directory / TABLE_FILE, table_type, inputs)


def write_diagnosis(
    output_directory: Path, diagnosis: Diagnosis, histograms: dict[str, np.ndarray]
) -> None:
    """`histograms` has each spiking layer's fractions of potentials between HISTOGRAM_EDGES."""
    layers, width = diagnosis.layers, diagnosis.corridor_width
    quality: dict[str, object] = {"integer RMSE": diagnosis.rmse}
    if diagnosis.accuracy is not None:
        quality = {"integer accuracy": f"{diagnosis.accuracy:.1%}"}
    text = render_page(
        "Diagnosis",
        render_headlines(
            {
                **quality,
                "test samples": diagnosis.samples,
                "corridor, in thresholds": f"±{width:.2f}",
            }
        ),
        render_section(
            "Layers",
            "Simulated on the integer network. A neuron learns only while its potential is in the "
            "corridor around its threshold, where the surrogate gradient is not small.",
            _tabulate_layers(layers, _ACTIVITY_COLUMNS),
            _plot_layers(layers),
        ),
        render_section(
            "Potentials",
            _plot_potentials(histograms, width)
            if histograms
            else "The network has no spiking neurons.",
        ),
        render_section(
            "Tolerable fault ratio",
            "These are estimates for faults that strike a trained layer, with no retraining. Up to "
            "its bound, no input of the measured norm can move the median neuron out of the "
            "corridor; for most trained layers that bound is 0. The drift ratio is the fraction of "
            "the fault-free synapses that, stuck at random, move the potentials by the corridor's "
            "half-width, RMS.",
            _tabulate_layers(layers, _TOLERANCE_COLUMNS),
        ),
    )
    write_table(output_directory / TABLE_FILE, _TABLE_HEADER, map(dataclasses.astuple, layers))
    with write_atomically(output_directory / PAGE_FILE) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _tabulate_layers(layers: list[LayerDiagnosis], columns: dict[str, str]) -> Markup:
    def format_cell(layer: LayerDiagnosis, field: str) -> object:
        value = getattr(layer, field)
        return value if value is None or field in _UNBOUNDED_FIELDS else f"{value:.1%}"

    rows = ([layer.name, *(format_cell(layer, field) for field in columns)] for layer in layers)
    return render_table(["Layer", *columns.values()], rows)


def _plot_layers(layers: list[LayerDiagnosis]) -> Markup:
    names = [layer.name for layer in layers]
    with create_figure(9, 1.6 + 0.5 * len(layers)) as figure:
        for axes, field in zip(
            figure.subplots(2, 3, sharey=True).flat, _PLOTTED_FIELDS, strict=True
        ):
            values = np.array([getattr(layer, field) for layer in layers], float)
            # Vanishing gradients differ by orders of magnitude from layer to layer.
            is_logarithmic = field == "gradient_norm" and 0 < 100 * values.min() < values.max()
            axes.barh(names, values, log=is_logarithmic)
            axes.set_title((_ACTIVITY_COLUMNS | _TOLERANCE_COLUMNS)[field], fontsize=10)
            axes.set_ylim(len(layers) - 0.5, -0.5)
            if is_logarithmic:
                axes.xaxis.set_major_formatter("{x:g}")
            if field not in _UNBOUNDED_FIELDS:
                axes.set_xlim(0, 1)
        return render_inline_svg(figure)


def _plot_potentials(histograms: dict[str, np.ndarray], width: float) -> Markup:
    with create_figure(9, 3.4) as figure:
        axes = figure.subplots()
        corridor = axes.axvspan(-width, width, color="#dfe9dd")
        lines = [
            axes.stairs(fractions, HISTOGRAM_EDGES, linewidth=1.5)
            for fractions in histograms.values()
        ]
        axes.set(
            xlabel="Potential − threshold, in thresholds (end peaks: saturated, or further out)",
            ylabel="Fraction of neurons and steps",
        )
        column_count = 1 + len(histograms) // 13
        labels = ["corridor", *histograms]
        figure.legend([corridor, *lines], labels, loc="outside right upper", ncols=column_count)
        return render_inline_svg(figure)

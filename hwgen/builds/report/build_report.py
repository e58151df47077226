"""A build directory's `report.html`."""

import math
from pathlib import Path

from markupsafe import Markup

from hwgen.builds.report.diagram import render_engine_diagram
from hwgen.builds.report.energy import render_energy_section
from hwgen.builds.report.images import render_fault_section, render_input_section
from hwgen.builds.report.results import render_result_section
from hwgen.html import render_bar, render_headlines, render_page, render_section, render_table
from hwgen.network.model import Model
from hwgen.network.nodes import Delay, Neuron, Node, Pool, Synapse
from hwgen_common.files import compute_file_hash, write_bytes_atomically
from hwgen_common.formats.engine_records import Folding
from hwgen_common.formats.manifest import Manifest, get_model_path, read_manifest, save_manifest

REPORT_FILE = "report.html"
_PROVENANCE_KEYS = ("command", "data", "model", "faults", "mitigation")


def write_build_report(directory: Path, manifest: Manifest, model: Model) -> None:
    text = render_page(
        f"{manifest.top} for {manifest.board}",
        _render_summary(manifest, model),
        _render_hardware(manifest, model),
        render_result_section(directory, manifest),
        render_energy_section(model),
        _render_network(model),
        render_fault_section(model.network, manifest.fault_masks),
        render_input_section(model),
        _render_provenance(manifest, model),
    )
    write_bytes_atomically(directory / REPORT_FILE, text.encode())


def refresh_build_report(directory: Path) -> None:
    """Add the stored results of `verify` and `synth`, unless the report was edited or removed."""
    manifest, path = read_manifest(directory), directory / REPORT_FILE
    if path.is_file() and compute_file_hash(path) == manifest.files.get(REPORT_FILE):
        write_build_report(directory, manifest, Model.load(get_model_path(directory, manifest)))
        files = manifest.files | {REPORT_FILE: compute_file_hash(path)}
        save_manifest(directory, manifest.model_copy(update={"files": files}))


def _render_summary(manifest: Manifest, model: Model) -> Markup:
    metrics: dict[str, object] = {}
    provenance = model.provenance
    if isinstance(accuracy := provenance.get("accuracy"), float):
        label = f"integer accuracy on {provenance.get('data')}, from the reference"
        metrics[label] = f"{accuracy:.1%}"
    rate = manifest.clock_mhz * 1e6 / manifest.cycles_per_sample
    metrics |= {
        "cycles per sample, estimated": manifest.cycles_per_sample,
        f"samples per second at {manifest.clock_mhz:g} MHz, estimated": rate,
        "cycles of latency, estimated": manifest.latency_cycles,
        "LUTs, estimated": manifest.resources.luts,
        "synapses": sum(node.weights.size for node in model.network.synapses),
    }
    return render_headlines(metrics)


def _render_hardware(manifest: Manifest, model: Model) -> Markup:
    engines = manifest.engines
    slowest = max(engines, key=lambda engine: engine.cycles_per_sample)
    rows: list[list[object]] = [
        [
            engine.name,
            engine.kind,
            _count_lanes(engine.folding) if engine.synaptic_operations else None,
            render_bar(
                engine.cycles_per_sample / manifest.cycles_per_sample, engine.cycles_per_sample
            ),
            engine.worst_cycles_per_sample,
            engine.synaptic_operations,
            *engine.resources.model_dump().values(),
        ]
        for engine in engines
    ]
    total_cycles = render_bar(1, manifest.cycles_per_sample), manifest.worst_cycles_per_sample
    operations = sum(engine.synaptic_operations for engine in engines)
    total = manifest.resources.model_dump().values()
    rows.append(["total", "with buses", None, *total_cycles, operations, *total])
    header = ["Layer", "Engine", "Synapse lanes", "Cycles per sample", "Worst case"]
    header += ["Synaptic operations", "LUTs", "Flip-flops", "RAMB18", "UltraRAM", "DSPs"]
    return render_section(
        "Hardware",
        f"All engines run at once, so the slowest sets the rate. The bottleneck is {slowest.name}.",
        render_engine_diagram(manifest, model.network, slowest),
        render_table(header, rows),
        "These are the planner's estimates, at the spike rates that it planned for; in the worst "
        "case every input is active. “hwgen verify” simulates the cycles and the accuracy, and "
        "“hwgen synth” counts the resources.",
    )


def _count_lanes(folding: Folding) -> int:
    return folding.lanes * folding.ports * folding.steps


def _render_network(model: Model) -> Markup:
    network = model.network
    rows = []
    for name, tensor_type in network.types.items():
        node, activity = network.by_name.get(name), model.activity.get(name)
        rows.append(
            [
                name,
                _describe_node(node) if node else f"frames per sample: {network.frames}",
                " and ".join(node.sources) if node else "the host",
                " × ".join(map(str, tensor_type.shape)),
                tensor_type.bits,
                None if activity is None else f"{activity:.1%}",
            ]
        )
    return render_section(
        "Network",
        f"A sample takes {network.steps} step{'s' * (network.steps > 1)}, and its result is "
        f"{network.output} on each step.",
        render_table(["Node", "Operation", "Reads", "Shape", "Bits", "Non-zero"], rows),
    )


def _describe_node(node: Node) -> str:
    match node:
        case Synapse():
            operation = "dense" if node.is_dense else f"{_describe_window(node)} convolution"
            return f"{operation}, {node.weight_bits}-bit weights"
        case Pool():
            return f"{_describe_window(node)} {node.kind} pool"
        case Neuron():
            dynamics = "LIF" if (node.decay != 1 << node.decay_shift).any() else "IF"
            reset = {"value": "reset to a value", "subtract": "reset by subtraction"}
            emits = "" if node.emits == "spikes" else ", emits its membrane"
            return (
                f"{dynamics}, {node.membrane_bits}-bit membrane, "
                f"{reset.get(node.reset, 'no reset')}{emits}"
            )
        case Delay():
            return f"{node.steps}-step delay"
    return node.tag.replace("_", " ")


def _describe_window(node: Synapse | Pool) -> str:
    stride = "" if math.prod(node.stride) == 1 else ", stride {}×{},".format(*node.stride)
    return "{}×{}".format(*node.kernel) + stride


def _render_provenance(manifest: Manifest, model: Model) -> Markup:
    rows = [
        [key, str(model.provenance[key])] for key in _PROVENANCE_KEYS if key in model.provenance
    ]
    rows += [
        ["language", manifest.hdl],
        ["fault masks", manifest.fault_masks],
        ["streams", f"AXI4-Stream, {manifest.wire.bus_bits} bits"],
        ["records", f"{manifest.wire.sample_bytes:,} bytes in, {manifest.wire.result_bytes:,} out"],
        ["structure hash", manifest.structure_hash],
        ["contents hash", manifest.contents_hash],
    ]
    return render_section("Provenance", render_table(["Setting", "Value"], rows))

"""A NIR graph as flat, plain data.

The `nir` package rejects files that its own earlier versions wrote, so its classes are not used.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import safetensors
import safetensors.numpy

from hwgen.errors import HwgenError
from hwgen.importers.options import DT_RANGE
from hwgen.network.graph import MAX_NODES, MAX_STEPS
from hwgen_common.errors import wrap_validation_errors
from hwgen_host.inputs.checks import check_size, wrap_read_errors
from hwgen_host.pipeline import Pipeline

MAX_NESTING = 32
# The keys of the root's metadata that hold an exported model's pipeline: JSON and safetensors.
PIPELINE_KEY, PIPELINE_TENSORS_KEY = "hwgen_pipeline", "hwgen_pipeline_tensors"

_MAX_ENTRIES = 64 * MAX_NODES
_METADATA_KEYS = ("dt", "steps", PIPELINE_KEY, PIPELINE_TENSORS_KEY)

NodeFields = dict[str, Any]


@dataclass
class NirGraph:
    """Subgraphs are flattened: their nodes are named `outer.inner`, and their ports pass through.

    `dt`, `steps` and `pipeline` are known if hwgen exported the graph.
    """

    nodes: dict[str, NodeFields] = field(default_factory=dict)
    edges: list[tuple[str, str]] = field(default_factory=list)
    input: str = ""
    output: str = ""
    assumptions: list[str] = field(default_factory=list)
    dt: float | None = None
    steps: int | None = None
    pipeline: Pipeline | None = None

    def get_numbers(self, name: str, key: str, default: float | None = None) -> np.ndarray:
        stored = self.nodes[name].get(key)
        values = np.asarray(default if stored is None else stored)
        if values.dtype.kind not in "biuf" or not values.size:
            raise HwgenError(f"{name} needs numbers for its {key}")
        return values.astype(np.float64)


def read_nir(source: Any) -> NirGraph:
    """Read a file or a `nir.NIRGraph`."""
    graph = NirGraph()
    root = _read_file(Path(source)) if isinstance(source, str | Path) else source.to_dict()
    if _get_type(root) != "NIRGraph":
        raise HwgenError(f"expected a NIRGraph, and found a single {_get_type(root)} node")
    graph.input, graph.output = _flatten_graph(root, "", graph)
    if isinstance(metadata := root.get("metadata"), dict):
        _read_metadata(metadata, graph)
    return graph


def _read_file(path: Path) -> NodeFields:
    if not path.is_file():
        raise HwgenError(f"{path}: no such file")
    if not h5py.is_hdf5(path):
        raise HwgenError(
            f"{path} is not a NIR file; to import a torch module, pass it to "
            "hwgen.import_network in Python"
        )
    entry_count = byte_count = 0

    def read_entry(entry: h5py.HLObject, depth: int) -> Any:
        nonlocal entry_count, byte_count
        entry_count += 1
        if depth > 2 * MAX_NESTING or entry_count > _MAX_ENTRIES:
            raise HwgenError(f"{path} has over {MAX_NODES} nodes or {MAX_NESTING} nested graphs")
        if isinstance(entry, h5py.Group):
            # Links and external storage could read other files of this machine.
            keys = [key for key in entry if isinstance(entry.get(key, getlink=True), h5py.HardLink)]
            if entry.name.endswith("/metadata"):
                keys = [key for key in keys if key in _METADATA_KEYS]
            return {key: read_entry(entry[key], depth + 1) for key in keys}
        if not isinstance(entry, h5py.Dataset) or entry.external or entry.is_virtual:
            raise ValueError(f"{entry.name} is not stored in the file")
        byte_count += entry.nbytes
        check_size(path, byte_count, "hwgen cannot build a network of that size")
        return entry[()]

    with wrap_read_errors(path), h5py.File(path) as file:
        try:
            root = read_entry(file, 0).get("node")
        except (KeyError, TypeError) as error:  # h5py's, for a damaged object
            raise ValueError(error) from error
    if root is None:
        raise HwgenError(f"{path} is an HDF5 file, but holds no NIR graph")
    return root


def _read_metadata(metadata: dict[str, Any], graph: NirGraph) -> None:
    dt, steps = metadata.get("dt"), metadata.get("steps")
    if isinstance(dt, float | np.floating) and DT_RANGE[0] <= dt <= DT_RANGE[1]:
        graph.dt = float(dt)
    if isinstance(steps, int | np.integer) and 1 <= steps <= MAX_STEPS:
        graph.steps = int(steps)
    if PIPELINE_KEY in metadata:
        with wrap_validation_errors("the graph's input pipeline"):
            try:
                tensors = safetensors.numpy.load(bytes(metadata[PIPELINE_TENSORS_KEY]))
                document = json.loads(metadata[PIPELINE_KEY])
            except (KeyError, TypeError, safetensors.SafetensorError) as error:
                raise ValueError(error) from error
            graph.pipeline = Pipeline.from_stored(document, tensors)


def _to_plain_value(value: Any) -> Any:
    """Text for HDF5's bytes, and an array for a tensor that an exporter left in its graph."""
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _get_type(node: object) -> str:
    return str(_to_plain_value(node.get("type"))) if isinstance(node, dict) else "damaged"


def _flatten_graph(fields: NodeFields, prefix: str, graph: NirGraph) -> tuple[str, str]:
    """Add a graph's nodes and edges to `graph`, and return the names of its two ports."""
    label = prefix.rstrip(".") or "the graph"
    nodes, edges = fields.get("nodes"), np.asarray(fields.get("edges", ()), object)
    if not isinstance(nodes, dict) or edges.shape[1:] != (2,):
        raise HwgenError(f"{label} needs nodes and edges")
    graph_ports = []
    for port_type in ("Input", "Output"):
        matches = [name for name, node in nodes.items() if _get_type(node) == port_type]
        if len(matches) != 1:
            raise HwgenError(f"{label} has {len(matches)} {port_type} nodes, and hwgen takes one")
        graph_ports.append(prefix + matches[0])
    node_ports = {}
    for name, node in nodes.items():
        full_name = prefix + name
        if _get_type(node) == "NIRGraph":
            node_ports[name] = _flatten_graph(node, f"{full_name}.", graph)
        elif full_name in graph.nodes or not isinstance(node, dict):
            raise HwgenError(f"the node {full_name} is damaged, or is defined twice")
        else:
            values = {key: _to_plain_value(value) for key, value in node.items()}
            graph.nodes[full_name] = values | {"type": _get_type(node)}
            node_ports[name] = (full_name, full_name)
    pairs = [
        (str(_to_plain_value(source)), str(_to_plain_value(target))) for source, target in edges
    ]
    connected = {name for pair in pairs for name in pair}
    unknown = sorted(connected - node_ports.keys())
    unconnected = sorted(node_ports.keys() - connected)
    if len(unknown) == len(unconnected) == 1:
        node_ports[unknown[0]] = node_ports[unconnected[0]]
        graph.assumptions.append(
            f"The edges of {label} name {unknown[0]!r}, which is not a node; "
            f"it is taken to mean {unconnected[0]!r}, the only node without edges."
        )
    elif unknown:
        raise HwgenError(f"an edge of {label} names {unknown[0]!r}, which is not a node")
    graph.edges += [(node_ports[source][1], node_ports[target][0]) for source, target in pairs]
    return graph_ports[0], graph_ports[1]

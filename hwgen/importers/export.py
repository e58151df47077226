"""`hwgen export`: a model's network, weights or fault map in an open format."""

import io
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from hwgen.errors import HwgenError
from hwgen.faults import FaultMap, write_fault_map
from hwgen.faults.map_files import get_map_file_type
from hwgen.importers.options import DEFAULT_DT, DT_RANGE
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import Synapse
from hwgen_common.files import (
    NIR_FILE_TYPE,
    FileType,
    check_output_file,
    write_atomically,
    write_bytes_atomically,
)
from hwgen_host.inputs.arrays import list_array_names

FORMAT_VERSION = 1

_SUFFIXES = {"graph": (".nir",), "weights": (".npz",), "faults": (".csv", ".npz")}
_WEIGHTS_FILE_TYPE = FileType(
    "a file of exported weights",
    lambda path: {"format_version", "nodes"}.issubset(list_array_names(path)),
)


@dataclass(frozen=True)
class Exported:
    path: Path
    part: str


def export(
    model: Model | str | Path, out: str | Path, *, part: str | None = None, dt: float = DEFAULT_DT
) -> Exported:
    """Write the `part` "graph" (.nir), "weights" (.npz) or "faults" (.csv or .npz).

    By default the suffix of `out` selects the part.
    """
    path = Path(out)
    matching_parts = [
        name for name, suffixes in _SUFFIXES.items() if path.suffix.lower() in suffixes
    ]
    part = part or next(iter(matching_parts), None)
    if part is None or part not in matching_parts:
        raise HwgenError(
            f"{path}: export the graph to .nir, the weights to .npz, or the faults to .csv or .npz"
        )
    if part == "graph":
        return export_nir(model, path, dt=dt)
    file_type = get_map_file_type(path) if part == "faults" else _WEIGHTS_FILE_TYPE
    check_output_file(path, file_type, inputs=[model])
    network = Model.load(model).network
    if part == "faults":
        write_fault_map(path, FaultMap.from_network(network))
    else:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **_collect_arrays(network))
    return Exported(path, part)


def export_nir(model: Model | str | Path, out: str | Path, *, dt: float = DEFAULT_DT) -> Exported:
    """Write the network, with its faults folded into its weights, for steps of `dt`."""
    import nir

    from hwgen.importers.nir.writer import create_nir_graph

    if not DT_RANGE[0] <= dt <= DT_RANGE[1]:
        raise HwgenError(f"dt={dt} must be from {DT_RANGE[0]:g} to {DT_RANGE[1]:g}")
    check_output_file(Path(out), NIR_FILE_TYPE, inputs=[model])
    # HDF5 crashes the process when a write to its own file fails.
    buffer = io.BytesIO()
    nir.write(buffer, create_nir_graph(Model.load(model), dt))
    write_bytes_atomically(Path(out), buffer.getbuffer())
    return Exported(Path(out), "graph")


def _collect_arrays(network: Network) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "nodes": list(network.by_name),
        "steps": network.steps,
        "input_shape": network.input.shape,
        "output": network.output,
    }
    for node in network.nodes:
        values = {field.metadata["key"]: getattr(node, field.name) for field in fields(node)}
        values["node"] = node.tag
        if isinstance(node, Synapse):
            values["read_weights"] = node.read_weights
        arrays |= {
            f"{node.name}/{key}": value for key, value in values.items() if value is not None
        }
    return arrays

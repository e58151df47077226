"""The container of a model: safetensors with one JSON header and a format version."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hwgen_common.errors import HwgenError
from hwgen_common.files import write_atomically
from hwgen_common.formats.versioning import Document, VersionedFormat

_HEADER_KEY = "hwgen"

Tensors = dict[str, np.ndarray]

# The node fields that version 2 added, with the values that version 1 implied.
_VERSION_2_NODE_FIELDS: dict[str, Document] = {
    "synapse": {"groups": 1},
    "neuron": {"max_spikes": 1, "strict": False},
    "delay": {"steps": 1},
}


def _migrate_version_1(header: Document) -> Document:
    nodes = header.get("nodes")
    for node in nodes if isinstance(nodes, list) else ():
        if isinstance(node, dict):
            node |= _VERSION_2_NODE_FIELDS.get(str(node.get("node")), {})
    return header


MODEL_FORMAT = VersionedFormat([_migrate_version_1])


def write_model_file(path: Path, header: dict[str, Any], tensors: Tensors) -> None:
    text = json.dumps(
        {"format_version": MODEL_FORMAT.version, **header}, sort_keys=True, allow_nan=False
    )
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with write_atomically(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(contiguous, {_HEADER_KEY: text}))


def read_model_file(path: Path, *, group: str = "") -> tuple[dict[str, Any], Tensors]:
    """The header, and the tensors whose names start with `group`."""
    if not path.is_file():
        raise HwgenError(f"{path}: no such model file; make one with `hwgen train` or `import`")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY)
            if text is None:
                raise HwgenError(f"{path} holds tensors but no hwgen model; see `hwgen import`")
            names = [name for name in file.keys() if name.startswith(group)]  # noqa: SIM118
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError) as error:
        raise HwgenError(f"{path} is not a model file, or is truncated ({error})") from error
    header = MODEL_FORMAT.parse_document(text, path)
    del header["format_version"]
    return header, tensors

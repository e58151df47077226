"""The latest result of `verify` and `synth`, stored in a build directory for its report."""

import dataclasses
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from hwgen.errors import HwgenError
from hwgen_common.files import check_output_file, create_json_file_type, write_bytes_atomically
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.versioning import Document, VersionedFormat

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

ResultName = Literal["verify", "formal", "synth"]

_FORMAT = VersionedFormat()
_FILE_TYPE = create_json_file_type("a stored result", ("format_version", "design_hash", "result"))


def store_result(
    build_directory: Path, manifest: Manifest, name: ResultName, result: "DataclassInstance"
) -> bool:
    """Write `results/<name>.json`. Return False if it is not writable, or is the user's file."""
    document = {
        "format_version": _FORMAT.version,
        "design_hash": _compute_design_hash(manifest),
        "result": {k: v for k, v in dataclasses.asdict(result).items() if v is not None},
    }
    path = build_directory / "results" / f"{name}.json"
    with suppress(OSError, HwgenError):
        check_output_file(path, _FILE_TYPE)
        write_bytes_atomically(path, f"{json.dumps(document, indent=1)}\n".encode())
        return True
    return False


def read_result(build_directory: Path, manifest: Manifest, name: ResultName) -> Document | None:
    """Return the command's JSON object, or None if none is stored for this design."""
    path = build_directory / "results" / f"{name}.json"
    with suppress(OSError, HwgenError):
        document = _FORMAT.parse_document(path.read_bytes(), path)
        if document.get("design_hash") == _compute_design_hash(manifest):
            return document.get("result")
    return None


def _compute_design_hash(manifest: Manifest) -> str:
    """The report's own hash changes with each result, so only the RTL's files count."""
    sources = {name: manifest.files.get(name) for name in manifest.sources}
    text = manifest.model_copy(update={"files": sources}).model_dump_json(exclude_defaults=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]

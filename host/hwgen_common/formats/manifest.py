"""`manifest.json`: what a build directory holds, for the tools that use it."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from hwgen_common.errors import HwgenError, wrap_validation_errors
from hwgen_common.files import complete_interrupted_write, compute_file_hash, write_bytes_atomically
from hwgen_common.formats.engine_records import EngineRecord, Probe
from hwgen_common.formats.memory_records import Bank, MemoryRecord
from hwgen_common.formats.records import Hash, Identifier, Record, RelativePath, Resources
from hwgen_common.formats.versioning import Document, VersionedFormat
from hwgen_common.formats.wire import WireFormat

MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.safetensors"

Hdl = Literal["verilog", "vhdl"]
FaultMasks = Literal["rom", "ram", "baked"]


def _migrate_version_1(fields: Document) -> Document:
    """Version 1 listed the generated files without their hashes."""
    names = fields.get("files", [])
    return fields | {"files": dict.fromkeys(map(str, names)) if isinstance(names, list) else names}


MANIFEST_FORMAT = VersionedFormat([_migrate_version_1])


class Manifest(Record):
    format_version: int = MANIFEST_FORMAT.version
    prefix: Identifier
    top: Identifier  # the core's module
    hdl: Hdl
    board: str
    family: Literal["xcup", "xc7", "ecp5"]
    clock_mhz: float
    baud: int | None = None  # of a serial link
    fault_masks: FaultMasks
    any_fault_map: bool  # `ram`: the masks can hold any map, not only stuck-at weights
    structure_hash: Hash
    contents_hash: Hash
    model_hash: Hash  # of the directory's model file
    record_alignment: int  # bytes
    wire: WireFormat
    sources: tuple[RelativePath, ...]  # the core's, each after its dependencies
    engines: tuple[EngineRecord, ...]
    probes: tuple[Probe, ...]
    banks: tuple[Bank, ...]
    memory: MemoryRecord = MemoryRecord()
    cycles_per_sample: float
    worst_cycles_per_sample: float
    resources: Resources
    latency_cycles: float | None = None
    operations_per_sample: int | None = None
    # All that `build` wrote, with each file's hash, by which a rebuild recognises an edit.
    files: dict[RelativePath, Hash | None] = Field(default_factory=dict)


def read_manifest(build_directory: Path) -> Manifest:
    complete_interrupted_write(build_directory)
    path = build_directory / MANIFEST_FILE
    if not path.is_file():
        raise HwgenError(f"{build_directory} is not a build directory: it has no {MANIFEST_FILE}")
    fields = MANIFEST_FORMAT.parse_document(path.read_bytes(), path)
    with wrap_validation_errors(path):
        return Manifest.model_validate(fields)


def save_manifest(build_directory: Path, manifest: Manifest) -> None:
    text = manifest.model_dump_json(indent=1) + "\n"
    write_bytes_atomically(build_directory / MANIFEST_FILE, text.encode())


def get_model_path(build_directory: Path, manifest: Manifest) -> Path:
    """The directory's model file. Any other would pair a pipeline with the wrong weights."""
    path = build_directory / MODEL_FILE
    if not path.is_file() or compute_file_hash(path) != manifest.model_hash:
        raise HwgenError(f"{path} is not this design's model; build again")
    return path

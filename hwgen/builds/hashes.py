"""The two hashes that identify a design.

Released builds hold these hashes, so the hashed text is a stored format. It is written out here,
and does not depend on the name or the field order of any Python class.
"""

import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np

from hwgen.hardware.planner.design import Storage
from hwgen.hardware.planner.masks import MaskEncoding
from hwgen.hardware.planner.plan import Plan
from hwgen.network.nodes import Node, Synapse
from hwgen_common.formats.wire import Layout, WireFormat

# By node tag, the fields that version 1 hashed by position: those that the logic is built around.
_POSITIONAL_KEYS = {
    "synapse": ("weight_bits", "stride", "padding"),
    "scale": ("gain_bits", "offset_bits"),
    "neuron": ("membrane_bits", "decay_shift", "reset", "late_reset", "emits"),
    "pool": ("kind", "kernel", "stride", "padding"),
    "delay": ("shape",),
}
# Names do not reach the logic, and a `ram` design loads its shifts.
_UNHASHED_KEYS = ("name", "source", "other", "shift")


def compute_structure_hash(plan: Plan) -> str:
    """The same for two `ram` designs exactly when each can load the other's contents."""
    design, input_type = plan.design, plan.design.network.input
    indices = {name: index for index, name in enumerate(design.types)}
    parts = [
        _serialize_wire(plan.wire),
        f"'{design.fault_masks}'",
        str(design.any_fault_map),
        f"TensorType(shape={input_type.shape}, low={input_type.low}, high={input_type.high})",
    ]
    for node in design.network.nodes:
        source_indices = [indices[name] for name in node.sources]
        parts += [f"'{node.tag.capitalize()}'", str(source_indices), _serialize_settings(node)]
    parts += [engine.serialize_structure() for engine in plan.engines]
    parts += [str((table.rows, table.slots, table.bits)) for table in plan.tables]
    parts += design.describe_memory_structure()
    return hashlib.sha256(_join_list(parts).encode()).hexdigest()[:16]


def compute_contents_hash(plan: Plan, banks: Iterable[np.ndarray]) -> str:
    """Covers `banks`, and the values that are constants in the logic."""
    digest = hashlib.sha256()
    for words in banks:
        digest.update(words.tobytes())
    for engine in plan.engines:
        if isinstance(engine.head, Synapse) and not engine.weight_ports:
            digest.update(engine.head.get_centred_weights().tobytes())
    parameters = (
        _join_list(f"('{field}', {_serialize_storage(storage)})" for field, storage in node.items())
        for node in plan.design.parameters.values()
    )
    digest.update(_join_list(parameters).encode())
    digest.update(_join_list(map(_serialize_mask_encoding, plan.design.masks.values())).encode())
    return digest.hexdigest()[:16]


def _join_list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def _serialize_settings(node: Node) -> str:
    """Any other field than version 1's is hashed by its key, unless it has its default."""
    positional = dict.fromkeys(_POSITIONAL_KEYS.get(node.tag, ()))
    named = {}
    for declaration in dataclasses.fields(node):
        key, value = declaration.metadata["key"], getattr(node, declaration.name)
        if key in positional:
            positional[key] = np.asarray(value).tolist()
        elif declaration.metadata["array"] or key in _UNHASHED_KEYS:
            continue
        elif value != declaration.default:
            named[key] = np.asarray(value).tolist()
    return str([*positional.values(), *sorted(named.items())])


def _serialize_wire(wire: WireFormat) -> str:
    return (
        f"WireFormat(bus_bits={wire.bus_bits}, steps={wire.steps}, frames={wire.frames}, "
        f"input={_serialize_layout(wire.input)}, frame_bytes={wire.frame_bytes}, "
        f"output={_serialize_layout(wire.output)}, result_bytes={wire.result_bytes})"
        + (f", pipeline={wire.on_chip.pipeline_hash}" if wire.on_chip else "")
        + (f", header_bytes={wire.header_bytes}" if wire.sequence else "")
    )


def _serialize_layout(layout: Layout) -> str:
    return (
        f"Layout(shape={layout.shape}, slots={layout.slots}, value_bits={layout.value_bits}, "
        f"signed={layout.signed})"
    )


def _serialize_storage(storage: Storage) -> str:
    return (
        f"Storage(bits={storage.bits}, signed={storage.signed}, constant={storage.constant}, "
        f"per_position={storage.per_position})"
    )


def _serialize_mask_encoding(encoding: MaskEncoding | None) -> str:
    if encoding is None:
        return "None"
    return (
        f"MaskEncoding(kind='{encoding.kind}', weight_bits={encoding.weight_bits}, "
        f"palette={encoding.palette})"
    )

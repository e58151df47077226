"""The hashes by which a journal recognises its model and its data.

Stored journals hold these hashes, so the hashed text is a stored format. It is written out here,
and depends on no Python name.
"""

import hashlib
import json

import numpy as np

from hwgen.experiments.campaigns.model_under_test import ModelUnderTest
from hwgen.experiments.campaigns.sites import get_nominal_widths
from hwgen.network.graph import Network
from hwgen.network.nodes import Delay, Neuron, Node, Pool, Remap, Scale, StepScale, Synapse
from hwgen_common.formats.versioning import Document

# The operator numbers of format version 1. A newer node is identified by its tag.
OPERATOR_NUMBERS = {
    "synapse": 1,
    "scale": 2,
    "guard": 3,
    "neuron": 4,
    "max": 5,
    "sum": 6,
    "add": 7,
    "delay": 8,
}
_DEFAULT_SETTINGS = {
    "kernel": (1, 1),
    "stride": (1, 1),
    "padding": (0, 0),
    "shift": 0,
    "membrane_bits": 0,
    "reset": "none",
    "late_reset": False,
    "spikes": False,
}


def hash_arrays(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return f"#{digest.hexdigest()[:16]}"


def hash_text(document: object, *arrays: np.ndarray) -> str:
    text = json.dumps(document, sort_keys=True, default=int)
    return hash_arrays(np.frombuffer(text.encode(), np.uint8), *arrays)


def hash_model(model: ModelUnderTest) -> str:
    """Covers everything of `model` that decides an outcome."""
    (stages, tensors), network = model.pipeline.to_stored(), model.network
    documents = [stages, network.steps, network.output, model.applies_softmax]
    arrays = [tensors[name] for name in sorted(tensors)]
    for node in network.nodes:
        documents.append(_describe_node(network, node))
        fields = sorted(node.get_stored_bits())
        if isinstance(node, Synapse):
            fields = ["weights"] if node.is_float else fields
            fields += ["stuck_mask", "stuck_value", "read_bound"]
        arrays += [values for field in fields if (values := getattr(node, field)) is not None]
    return hash_text(documents, *arrays)


def _describe_node(network: Network, node: Node) -> Document:
    operator = node.kind if isinstance(node, Pool) else node.tag
    settings: Document = {
        "name": node.name,
        "op": OPERATOR_NUMBERS.get(operator, operator),
        "sources": node.sources,
        "shape": network.types[node.name].shape,
        "bits": get_nominal_widths(network, node),
    }
    # A key that version 1 lacked appears only if its value differs from version 1's behaviour.
    match node:
        case Synapse(is_dense=False) | Pool():
            settings |= {"kernel": node.kernel, "stride": node.stride, "padding": node.padding}
        case Scale() | StepScale():
            settings["shift"] = node.shift
        case Neuron():
            settings |= {
                "shift": node.decay_shift,
                "membrane_bits": node.membrane_bits,
                "reset": node.reset,
                "late_reset": node.late_reset,
                "spikes": node.emits == "spikes",
            }
            if node.max_spikes > 1 or node.strict:
                settings |= {"max_spikes": node.max_spikes, "strict": node.strict}
        case Remap():
            settings |= {"rows": node.rows, "columns": node.columns}
        case Delay() if node.steps > 1:
            settings["steps"] = node.steps
    return _DEFAULT_SETTINGS | settings

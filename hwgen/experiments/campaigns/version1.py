"""Reading what format version 1 stored of a campaign."""

from pathlib import Path

from hwgen.experiments.campaigns.fingerprints import OPERATOR_NUMBERS
from hwgen.experiments.executor import read_journal_settings
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import Add, Guard, Neuron, Node, Pool, Scale, Synapse
from hwgen.network.ranges import FLOAT_BITS, TensorType
from hwgen_common.errors import wrap_validation_errors
from hwgen_common.formats.model_file import Tensors, read_model_file
from hwgen_common.formats.versioning import Document
from hwgen_host.pipeline import Pipeline


def holds_version1_campaign(directory: Path) -> bool:
    """Such a campaign names no design: it struck every parameter at its nominal width."""
    settings = read_journal_settings(directory)
    return "fault list" in settings and settings.get("design") is None


def load_float_model(path: Path) -> Model:
    """A campaign's trained network. Version 1 stored it as a list of parts, not as a model."""
    header, tensors = read_model_file(path)
    if "parts" not in header:
        return Model.load(path)
    with wrap_validation_errors(path):
        pipeline = Pipeline.from_stored(header["pipeline"], tensors)
        nodes = tuple(_convert_part(*entry, tensors) for entry in enumerate(header["parts"]))
    network = Network(
        input=TensorType.create_float(pipeline.input_shape),
        steps=header["steps"],
        constant_input=pipeline.frames < header["steps"],
        nodes=nodes,
        output=nodes[-1].name,
    )
    return Model(network, pipeline)


def _convert_part(index: int, part: Document, tensors: Tensors) -> Node:
    def read_tensor(name: str) -> Document:
        return {name: tensors[f"{index}/{name}"]}

    fields: Document = {"name": part["name"], "source": part["sources"][0]}
    window: Document = {"stride": tuple(part["stride"]), "padding": tuple(part["padding"])}
    operators = {number: operator for operator, number in OPERATOR_NUMBERS.items()}
    match operator := operators.get(part["op"]):
        case "synapse":
            return Synapse(**fields | window | read_tensor("weights"), weight_bits=FLOAT_BITS)
        case "scale":
            offset = tensors[f"{index}/offset"]
            offset = offset.reshape(-1, *[1] * (len(part["shape"]) - 1)) if offset.ndim else offset
            return Scale(**fields | read_tensor("gain"), offset=offset, gain_bits=FLOAT_BITS)
        case "guard":
            return Guard(**fields | read_tensor("low") | read_tensor("high"))
        case "neuron":
            fields |= read_tensor("threshold") | read_tensor("decay") | read_tensor("reset_value")
            rule = {"reset": part["reset"], "late_reset": part["late_reset"]}
            return Neuron(**fields | rule, membrane_bits=FLOAT_BITS)
        case "max" | "sum":
            return Pool(
                **fields | window,
                kind="max" if operator == "max" else "sum",
                kernel=tuple(part["kernel"]),
            )
        case "add":
            return Add(**fields, other=part["sources"][1])
    raise ValueError(f"part {index} has the unknown operator {part['op']}")

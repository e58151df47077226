"""A model: a network, its input pipeline, its statistics and its provenance, and its file."""

import dataclasses
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from pydantic import Field, TypeAdapter

from hwgen.network import reference
from hwgen.network.activity import ActivityCounter
from hwgen.network.graph import Network
from hwgen.network.moments import MomentRecorder
from hwgen.network.nodes import NODE_CLASSES, Node
from hwgen.network.ranges import TensorType
from hwgen_common.errors import wrap_validation_errors
from hwgen_common.formats.model_file import Tensors, read_model_file, write_model_file
from hwgen_common.formats.records import Record
from hwgen_host.pipeline import Pipeline

_STATISTICS_PREFIX = "statistics/"
_get_validator = cache(TypeAdapter)


@dataclass(frozen=True, eq=False)
class Model:
    """A network with the host pipeline that feeds it.

    `activity` is the fraction of non-zero values at INPUT and at each node. `statistics` holds
    the arrays that the planner and `calibrate` need of the data.
    """

    network: Network
    pipeline: Pipeline
    activity: dict[str, float] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def create(
        network: Network, pipeline: Pipeline, inputs: np.ndarray, provenance: dict[str, Any]
    ) -> "Model":
        """A model whose activity and statistics are measured on encoded `inputs`."""
        activity, moments = ActivityCounter(network), MomentRecorder(network, len(inputs))
        reference.observe_steps(network, inputs, activity.record_step, moments.record_step)
        statistics = activity.compute_statistics() | moments.compute_statistics()
        return Model(network, pipeline, activity.compute_densities(), provenance, statistics)

    def scores(self, samples: np.ndarray) -> np.ndarray:
        """The network's [sample, class] scores for raw samples."""
        inputs = self.pipeline.encode(self.pipeline.prepare_samples(samples))
        if self.network.is_float:
            inputs = inputs * np.float32(self.pipeline.input_unit)
        return self.pipeline.decode(reference.run(self.network, inputs))

    def save(self, path: str | Path) -> None:
        pipeline, tensors = self.pipeline.to_stored()
        tensors |= {_STATISTICS_PREFIX + key: array for key, array in self.statistics.items()}
        network, input_type = self.network, self.network.input
        header = _Header(
            input=_InputRecord(
                shape=input_type.shape,
                low=input_type.low,
                high=input_type.high,
                is_float=input_type.is_float,
            ),
            steps=network.steps,
            constant_input=network.constant_input,
            nodes=[_store_node(index, node, tensors) for index, node in enumerate(network.nodes)],
            output=network.output,
            pipeline=pipeline,
            activity=self.activity,
            provenance=self.provenance,
        )
        write_model_file(Path(path), header.model_dump(mode="json"), tensors)

    @staticmethod
    def load(source: "Model | str | Path") -> "Model":
        """Read a model file. A `Model` is passed through, so every function takes either."""
        if isinstance(source, Model):
            return source
        fields, tensors = read_model_file(Path(source))
        with wrap_validation_errors(source):
            header = _Header.model_validate(fields)
            record = header.input
            network = Network(
                input=TensorType(record.shape, record.low, record.high, record.is_float),
                steps=header.steps,
                constant_input=header.constant_input,
                nodes=tuple(_read_node(*entry, tensors) for entry in enumerate(header.nodes)),
                output=header.output,
            )
            pipeline = Pipeline.from_stored(header.pipeline, tensors)
        statistics = {
            key.removeprefix(_STATISTICS_PREFIX): array
            for key, array in tensors.items()
            if key.startswith(_STATISTICS_PREFIX)
        }
        return Model(network, pipeline, header.activity, header.provenance, statistics)


class _InputRecord(Record):
    shape: tuple[int, ...]
    low: int
    high: int
    is_float: bool = False


class _Header(Record):
    input: _InputRecord
    steps: int
    constant_input: bool
    nodes: list[dict[str, Any]] = Field(min_length=1)
    output: str
    pipeline: dict[str, Any]
    activity: dict[str, float]
    provenance: dict[str, Any]


def _store_node(index: int, node: Node, tensors: Tensors) -> dict[str, Any]:
    """The node's JSON fields. Its arrays are added to `tensors`."""
    stored = {"node": node.tag}
    for declaration in dataclasses.fields(node):
        key, value = declaration.metadata["key"], getattr(node, declaration.name)
        if not declaration.metadata["array"]:
            stored[key] = value.item() if isinstance(value, np.generic) else value
        elif value is not None:
            if not node.is_float:
                value = value.astype(np.min_scalar_type(min(value.min(), ~value.max(), -1)))
            tensors[f"network/{index}/{key}"] = value
    return stored


def _read_node(index: int, stored: dict[str, Any], tensors: Tensors) -> Node:
    node_class = NODE_CLASSES.get(str(stored.get("node")))
    if node_class is None:
        raise ValueError(f"unknown node type {stored.get('node')!r}; upgrade hwgen")
    values: dict[str, Any] = {}
    annotations = get_type_hints(node_class)
    for declaration in dataclasses.fields(node_class):
        name, key = declaration.name, declaration.metadata["key"]
        tensor_key = f"network/{index}/{key}"
        if declaration.metadata["array"] and tensor_key in tensors:
            values[name] = tensors[tensor_key]
        elif not declaration.metadata["array"] and key in stored:
            values[name] = _get_validator(annotations[name]).validate_python(stored[key])
        elif declaration.default is not None:
            raise ValueError(f"{tensor_key} is missing")
    return node_class(**values)

"""Fusing a network's nodes into engines."""

from collections.abc import Mapping
from dataclasses import replace

from hwgen.errors import HwgenError
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import INGRESS, Engine
from hwgen.hardware.planner.engines import list_engine_classes
from hwgen.hardware.planner.engines.map import MapEngine
from hwgen.hardware.planner.engines.repeat import RepeatEngine
from hwgen.hardware.planner.stages import has_stage
from hwgen.network.activity import ActivityProfile, create_activity_profile
from hwgen.network.nodes import INPUT, Node, Synapse
from hwgen.network.ranges import TensorType


def get_input_type(design: Design) -> TensorType:
    """The input as it is streamed: flat unless a node needs its rows and columns."""
    network = design.network
    if all(isinstance(node, Synapse) and node.is_dense for node in network.consumers[INPUT]):
        return replace(network.input, shape=(network.input.size,))
    return network.input


def partition_network(
    design: Design, activity: Mapping[str, ActivityProfile] | None = None
) -> tuple[list[Engine], int]:
    """The engines, not yet folded, and the index of the one whose output is the result.

    `activity` describes the input of each synapse, by the synapse's name.
    """
    network = design.network
    types = {**design.types, INPUT: get_input_type(design)}
    constant = network.constant_names if network.steps > 1 else frozenset()
    profiles = activity or {n.name: create_activity_profile(n, {}, {}) for n in network.synapses}
    engines: list[Engine] = []
    # The key is a node's name, and whether its output is repeated for each step.
    producers = {(INPUT, False): INGRESS}

    def add_engine(
        engine_class: type[Engine], name: str, head: Node | None, reads: list[str], *sources: int
    ) -> int:
        inputs = tuple(types[read] for read in reads)
        engine = engine_class(
            design=design,
            index=len(engines),
            name=name,
            head=head,
            chain=(),
            sources=sources,
            inputs=inputs,
            output=types.get(name, inputs[0]),
            frames=1 if name in constant else network.steps,
            activity=profiles.get(name) or ActivityProfile(),
        )
        engines.append(engine)
        return engine.index

    def find_producer(name: str, every_step: bool) -> int:
        key = (name, every_step and name in constant)
        if key not in producers:
            label = f"{name} repeated"
            while label in types:
                label += "'"
            producers[key] = add_engine(RepeatEngine, label, None, [name], producers[name, False])
        return producers[key]

    def is_only_reader(node: Node) -> bool:
        readers = [consumer.name for consumer in network.consumers[node.source]]
        if node.source in constant and node.name not in constant:
            readers = [name for name in readers if name not in constant]
        return len(readers) == 1 and node.source != network.output

    for node in network.nodes:
        classes = list_engine_classes(node)
        if not classes and not has_stage(node):
            raise HwgenError(f"{node.name}: no hardware engine implements this {node.tag} node")
        if classes and classes[0].closes_loop:  # its sources are connected below
            producers[node.name, False] = add_engine(classes[0], node.name, node, [*node.sources])
            continue
        sources = [find_producer(name, node.name not in constant) for name in node.sources]
        if classes:
            index = add_engine(classes[0], node.name, node, [*node.sources], *sources)
        else:
            index = sources[0]
            if index == INGRESS or not is_only_reader(node):
                index = add_engine(MapEngine, node.name, None, [node.source], *sources)
            engine = engines[index]
            engines[index] = replace(engine, chain=(*engine.chain, node), output=types[node.name])
        producers[node.name, False] = index
    result = find_producer(network.output, every_step=True)
    for engine in engines:
        if engine.closes_loop and engine.head:
            sources = [find_producer(name, every_step=True) for name in engine.head.sources]
            engines[engine.index] = replace(engine, sources=tuple(sources))
    return engines, result

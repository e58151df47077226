"""The engine implementations. The search compares all those that accept a node."""

from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.engines.add import AddEngine
from hwgen.hardware.planner.engines.concat import ConcatEngine
from hwgen.hardware.planner.engines.conv import ConvEngine
from hwgen.hardware.planner.engines.delay import DelayEngine
from hwgen.hardware.planner.engines.dense import DenseEngine
from hwgen.hardware.planner.engines.map import MapEngine
from hwgen.hardware.planner.engines.multiply import MultiplyEngine
from hwgen.hardware.planner.engines.pool import PoolEngine
from hwgen.hardware.planner.engines.remap import RemapEngine
from hwgen.hardware.planner.engines.repeat import RepeatEngine
from hwgen.hardware.planner.engines.sparse_conv import SparseConvEngine
from hwgen.hardware.planner.engines.unrolled import UnrolledEngine
from hwgen.network.nodes import Node

# The first that accepts a node is its default, which sets the size of a design with no target.
ENGINE_CLASSES: tuple[type[Engine], ...] = (
    DenseEngine,
    ConvEngine,
    SparseConvEngine,
    UnrolledEngine,
    PoolEngine,
    AddEngine,
    MultiplyEngine,
    ConcatEngine,
    RemapEngine,
    DelayEngine,
    MapEngine,
    RepeatEngine,
)


def list_engine_classes(head: Node) -> list[type[Engine]]:
    """The implementations that accept `head`. There are none for an elementwise node."""
    return [engine_class for engine_class in ENGINE_CLASSES if engine_class.accepts_head(head)]


def list_implementations(engine: Engine) -> list[Engine]:
    """`engine` in each implementation that applies to it."""
    classes = list_engine_classes(engine.head) if engine.head else [type(engine)]
    converted = (engine_class.convert_engine(engine) for engine_class in classes)
    return [candidate for candidate in converted if candidate.is_applicable]

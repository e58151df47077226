"""The sum of two streams."""

from hwgen.hardware.planner.engine import Engine
from hwgen.network.nodes import Add


class AddEngine(Engine):
    implementation = "add"
    head_type = Add
    supports_multiple_pixels = True

"""Elementwise nodes that cannot be fused into the engine of their source."""

from hwgen.hardware.planner.engine import Engine


class MapEngine(Engine):
    implementation = "map"
    supports_multiple_pixels = True

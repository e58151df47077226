"""One component for each engine implementation of `hwgen.hardware.planner.engines`."""

from importlib import import_module

from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.planner.engine import Engine


def get_component_class(engine: Engine) -> type[EngineComponent]:
    """The planner's `conv.ConvEngine` is built by `conv.ConvComponent` here, and so on."""
    module = import_module(f"{__name__}.{engine.implementation}")
    return getattr(module, f"{type(engine).__name__.removesuffix('Engine')}Component")

"""Faults in stored values: specifications, maps, and calibration for a map."""

from hwgen.faults.map_files import write_fault_map
from hwgen.faults.maps import (
    FaultMap,
    Layer,
    LayerFaults,
    ParameterFaults,
    ParameterSite,
    layers_of,
)
from hwgen.faults.spec import FaultSpec, parse_faults

__all__ = [
    "FaultMap",
    "FaultSpec",
    "Layer",
    "LayerFaults",
    "ParameterFaults",
    "ParameterSite",
    "layers_of",
    "parse_faults",
    "write_fault_map",
]

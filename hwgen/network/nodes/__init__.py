"""The nodes of a network. Each class declares its fields, its type rule and its reference rule.

An integer node fixes every width, rounding and saturation. A node whose weights, gains or
membranes are FLOAT_BITS wide computes in float32 instead.

A tensor is flat, (size,), or an image, (channels, height, width). A per-neuron parameter is an
array that broadcasts to its tensor: (), (size,), (channels, 1, 1) or all of it.
"""

from hwgen.network.nodes.base import INPUT, NODE_CLASSES, BinaryNode, Node, StepContext
from hwgen.network.nodes.elementwise import Add, Guard, Multiply, Scale, StepScale
from hwgen.network.nodes.neuron import Neuron, Reset
from hwgen.network.nodes.routing import Concat, Delay, Remap
from hwgen.network.nodes.windowed import Pool, Synapse
from hwgen.network.ranges import FLOAT_BITS, Pair, get_integer_range, sign_extend

__all__ = [
    "FLOAT_BITS",
    "INPUT",
    "NODE_CLASSES",
    "Add",
    "BinaryNode",
    "Concat",
    "Delay",
    "Guard",
    "Multiply",
    "Neuron",
    "Node",
    "Pair",
    "Pool",
    "Remap",
    "Reset",
    "Scale",
    "StepContext",
    "StepScale",
    "Synapse",
    "get_integer_range",
    "sign_extend",
]

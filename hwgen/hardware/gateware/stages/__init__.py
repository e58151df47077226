"""The elementwise nodes as pipeline stages. Each matches its node's reference rule bit for bit."""

from hwgen.hardware.gateware.stages.elementwise import build_stage
from hwgen.hardware.gateware.stages.neuron import build_neuron

build_stage.register(build_neuron)

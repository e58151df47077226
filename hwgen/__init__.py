"""Spiking neural networks to verified FPGA hardware that survives faulty synapses."""

import lazy_loader

# Importing torch or Amaranth takes seconds, so each name in __init__.pyi loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

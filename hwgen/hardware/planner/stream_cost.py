"""The resources of the blocks that carry streams."""

from hwgen.hardware.planner.memory_cost import estimate_fifo_storage
from hwgen.hardware.planner.resource_estimate import ResourceEstimate

# The depth of the FIFOs inside engines: one LUT RAM.
SHALLOW_FIFO_ROWS = 32


def estimate_fifo_resources(rows: int, width: int) -> ResourceEstimate:
    pointers = ResourceEstimate(luts=4 + 3 * rows.bit_length(), ffs=3 * rows.bit_length())
    return estimate_fifo_storage(rows, width) + pointers


def estimate_converter_resources(in_bits: int, out_bits: int) -> ResourceEstimate:
    luts = in_bits / 3 if in_bits > out_bits else out_bits / in_bits
    return ResourceEstimate(luts=15 + luts, ffs=10 + out_bits) * (in_bits != out_bits)

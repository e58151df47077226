"""The records that `program` and `injections` write, and that the kernels read."""

import numpy as np

from hwgen.experiments.campaigns.simulator.vectors import LANES

RESET_NONE, RESET_VALUE, RESET_SUBTRACT = range(3)

# The parameters of LANES adjacent channels form a block, with one vector at each of these offsets.
# A neuron has a gain and an offset when a scale is fused into it.
GAIN, OFFSET, THRESHOLD, DECAY, RESET_POTENTIAL, PARAMETER_BLOCK = range(0, 6 * LANES, LANES)
GUARD_LOW, GUARD_HIGH = THRESHOLD, DECAY

# For each input pixel of a convolution or a pool: the ranges of output rows and columns that read
# it, and the kernel tap with which the output (0, 0) would.
READER_TOP, READER_BOTTOM, READER_LEFT, READER_RIGHT, READER_TAP, READER_COLUMNS = range(6)

# Where an injection acts.
ON_SUM, ON_PARAMETER, ON_MEMBRANE, ON_SPIKE = range(4)


def _define_record(*fields: str | tuple) -> np.dtype:
    typed = [(field, "i8") if isinstance(field, str) else field for field in fields]
    return np.dtype(typed, align=True)


# A tensor and how it is computed. A flat tensor is one pixel.
TENSOR = _define_record(
    "opcode",
    "source",
    "other",  # the second operand, or a neuron's stored potential
    "successor",  # the only consumer, if that keeps the channels apart
    "next_computed",  # the next tensor that is neither a potential nor an unread input sum
    "is_read_by_paths",  # else its trains are not needed
    "feeds_only_synapses",  # which read only the changed channel of a path's end
    "is_dense",
    "is_input_sum",  # a synapse's Σ x, which only zero-point faults read
    *("channels", "height", "width", "pixels"),
    "pitch",  # channels, rounded up to whole vectors
    "first_value",  # of [pixel, pitch] values, in one step of one sample
    "first_pixel",  # in the arrays that have one entry per pixel
    "first_train",  # of [channel, step, pixel, sample] values
    *("kernel_y", "kernel_x", "stride_y", "stride_x", "pad_y", "pad_x"),
    "first_weight",  # of [input channel, kernel row, kernel column, pitch] weights
    "first_index",  # of a remap's rows and then its columns, or of [input pixel, READER_COLUMNS]
    "first_parameter",  # of [step, pixel, block] parameters
    *("pixel_stride", "step_stride"),  # 0 where no parameter varies along that axis
    *("has_scale", "shift", "wrap_low", "wrap_mask"),
    "is_narrow_scale",  # its fault-free gains and offsets need no 64-bit products
    *("decay_shift", "low", "high", "reset", "late_reset", "strict", "max_spikes", "emits_spikes"),
)


def define_injection_record(wide_type: np.dtype) -> np.dtype:
    """A fault, and its channel path: the tensors `head` to `end`, where it affects one channel.

    The first three fields are the sort key, so faults on one path are adjacent.
    """
    return _define_record(
        "end",
        "channel",
        "pixel",  # the only pixel that the fault affects, or −1 for all
        "head",
        "mode",
        "step",
        "is_looped",  # the path's output feeds back to its input
        "address",  # ON_PARAMETER: the offset in a block. ON_SUM: the channel of `tap`.
        *("tap", "tap_y", "tap_x", "tap_stride_y", "tap_stride_x"),  # what the weight multiplies
        *("keep", "flip"),
        ("value", wide_type),  # ON_SUM: the change of the weight. ON_PARAMETER: the faulty value.
    )

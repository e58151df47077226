"""One step of one sample, computed only where it differs from the fault-free run.

The lanes of a vector are adjacent channels.
"""

from hwgen.experiments.campaigns.simulator.arithmetic import (
    Opcode,
    apply_elementwise,
    combine_values,
    jit_function,
    jit_inline,
)
from hwgen.experiments.campaigns.simulator.changes import (
    KernelState,
    clear_changes,
    copy_vectors,
    edit_pixel,
    get_parameter_index,
    get_pixel,
    mark_all_pixels,
    mark_pixel,
    read_pixel,
    select_marked_pixels,
)
from hwgen.experiments.campaigns.simulator.neuron_updates import update_neurons
from hwgen.experiments.campaigns.simulator.records import (
    DECAY,
    GAIN,
    OFFSET,
    PARAMETER_BLOCK,
    READER_BOTTOM,
    READER_COLUMNS,
    READER_LEFT,
    READER_RIGHT,
    READER_TAP,
    READER_TOP,
    RESET_POTENTIAL,
    THRESHOLD,
)
from hwgen.experiments.campaigns.simulator.vectors import (
    LANES,
    Pointer,
    Record,
    broadcast_scalar,
    cast_vector,
    count_trailing_zeros,
    get_lane_bits,
    load_vector,
    offset_pointer,
    store_vector,
    xor_bits,
)

# Changes are collected in one integer for this many channels, which spares branches.
_SCAN_CHANNELS = 56

# The first of the channels of an operand that can have changed, and the one after the last.
ChannelRange = tuple[int, int]


@jit_inline
def get_window(position: int, size: int, kernel: int, stride: int, pad: int) -> tuple[int, int]:
    """The range of inputs along one axis that the output at `position` reads."""
    start = position * stride - pad
    return max(start, 0), min(start + kernel, size)


@jit_inline
def _get_readers(state: KernelState, tensor: Record, input_pixel: int) -> Pointer:
    return offset_pointer(state.pixel_indices, tensor.first_index + input_pixel * READER_COLUMNS)


@jit_inline
def _split_pixel(pixel: int, width: int) -> tuple[int, int]:
    return divmod(pixel, width) if pixel >= width else (0, pixel)


@jit_inline
def _find_changed_channels(new: Pointer, old: Pointer, first: int, stop: int) -> int:
    """A bit for each of up to _SCAN_CHANNELS channels from `first`, set where its value differs."""
    count, bits = min(stop - first, _SCAN_CHANNELS), 0
    if count == 1:
        return int(new[first] != old[first])
    for at in range(0, count, LANES):
        bits |= get_lane_bits(load_vector(new, first + at) != load_vector(old, first + at)) << at
    return bits & (1 << count) - 1


@jit_inline
def update_dense(
    state: KernelState,
    tensor: Record,
    index: int,
    source: Record,
    channels: ChannelRange,
    baseline: Pointer,
) -> None:
    """Add each changed input, times its weights, to a dense layer's fault-free sums."""
    sums, start = get_pixel(state.live, tensor, 0), get_pixel(baseline, tensor, 0)
    pitch, stride = tensor.pitch, source.pixels * tensor.pitch
    has_changed = False
    for entry in range(state.changed_counts[tensor.source]):
        pixel = state.changed_pixels[source.first_pixel + entry]
        new, old = get_pixel(state.live, source, pixel), get_pixel(baseline, source, pixel)
        weights = offset_pointer(state.weights, tensor.first_weight + pixel * pitch)
        for first in range(channels[0], channels[1], _SCAN_CHANNELS):
            bits = _find_changed_channels(new, old, first, channels[1])
            while bits:
                channel = first + count_trailing_zeros(bits)
                bits &= bits - 1
                change, at = broadcast_scalar(sums, new[channel] - old[channel]), 0
                row = offset_pointer(weights, channel * stride)
                while at < pitch:
                    product = cast_vector(change, load_vector(row, at)) * change
                    store_vector(sums, at, load_vector(start, at) + product)
                    at += LANES
                start, has_changed = sums, True
    state.is_changed[tensor.first_pixel] = state.changed_counts[index] = has_changed
    state.changed_pixels[tensor.first_pixel] = 0


@jit_function
def update_tensor(
    state: KernelState,
    tensors: Record,
    index: int,
    step: int,
    channels: ChannelRange,
    previous: Pointer,
    baseline: Pointer,
    everywhere: bool,
) -> None:
    """Compute any tensor but a dense one where its operands changed, or `everywhere`."""
    tensor = tensors[index]
    opcode, source, other = tensor.opcode, tensors[tensor.source], tensors[tensor.other]
    clear_changes(state, tensor, index)
    if opcode == Opcode.SYNAPSE:
        # With many changed inputs, marking every output at once saves a test per kernel tap.
        taps = state.changed_counts[tensor.source] * tensor.kernel_y * tensor.kernel_x
        if everywhere or taps >= 2 * tensor.pixels * tensor.stride_y * tensor.stride_x:
            mark_all_pixels(state, tensor, index)
            sums, expected = get_pixel(state.live, tensor, 0), get_pixel(baseline, tensor, 0)
            copy_vectors(sums, expected, tensor.pixels * tensor.pitch)
        _add_input_changes(state, tensor, index, source, channels, baseline)
        return
    # From half of the pixels on, computing the others costs less than listing those.
    is_widespread = 2 * state.changed_counts[tensor.source] > source.pixels
    if everywhere or is_widespread or opcode == Opcode.REMAP:
        mark_all_pixels(state, tensor, index)
    elif opcode == Opcode.MAX_POOL or opcode == Opcode.SUM_POOL:
        _mark_pool_windows(state, tensor, index, source)
    else:
        for operand in (tensor.source, tensor.other):
            operand_pixels = offset_pointer(state.changed_pixels, tensors[operand].first_pixel)
            for entry in range(state.changed_counts[operand]):
                mark_pixel(state, tensor, index, operand_pixels[entry])
    if opcode == Opcode.NEURON:
        update_neurons(state, tensor, index, source, other, step, previous, baseline)
        return
    is_pool = opcode == Opcode.MAX_POOL or opcode == Opcode.SUM_POOL
    pixels, count = (
        offset_pointer(state.changed_pixels, tensor.first_pixel),
        state.changed_counts[index],
    )
    if is_pool:
        _compute_pools(state, tensor, source, pixels, count, baseline)
    operands = previous if opcode == Opcode.DELAY else baseline
    for entry in range(0 if is_pool else count):
        _compute_pixel(state, tensor, source, other, step, pixels[entry], operands)
    live, expected = get_pixel(state.live, tensor, 0), get_pixel(baseline, tensor, 0)
    pitch, is_changed = tensor.pitch, offset_pointer(state.is_changed, tensor.first_pixel)
    zero = broadcast_scalar(live, 0)
    for entry in range(count):
        pixel, bits = pixels[entry], xor_bits(zero, zero)
        for at in range(pixel * pitch, (pixel + 1) * pitch, LANES):
            bits = bits | xor_bits(load_vector(live, at), load_vector(expected, at))
        is_changed[pixel] = get_lane_bits(bits) != 0
    state.changed_counts[index] = select_marked_pixels(pixels, pixels, count, is_changed)


@jit_inline
def _mark_pool_windows(state: KernelState, tensor: Record, index: int, source: Record) -> None:
    is_changed, width = offset_pointer(state.is_changed, tensor.first_pixel), tensor.width
    inputs = offset_pointer(state.changed_pixels, source.first_pixel)
    pixels, count = offset_pointer(state.changed_pixels, tensor.first_pixel), 0
    for entry in range(state.changed_counts[tensor.source]):
        readers = _get_readers(state, tensor, inputs[entry])
        left, right = readers[READER_LEFT], readers[READER_RIGHT]
        for output_y in range(readers[READER_TOP], readers[READER_BOTTOM]):
            pixel = output_y * width + left
            while pixel < output_y * width + right:
                if not is_changed[pixel]:
                    is_changed[pixel], pixels[count] = 1, pixel
                    count += 1
                pixel += 1
    state.changed_counts[index] = count


@jit_inline
def _compute_pools(
    state: KernelState,
    tensor: Record,
    source: Record,
    pixels: Pointer,
    count: int,
    baseline: Pointer,
) -> None:
    opcode, pitch, width = tensor.opcode, tensor.pitch, source.width
    results, is_changed = (
        get_pixel(state.live, tensor, 0),
        offset_pointer(state.is_changed, source.first_pixel),
    )
    live, expected = get_pixel(state.live, source, 0), get_pixel(baseline, source, 0)
    for entry in range(count):
        y, x = _split_pixel(pixels[entry], tensor.width)
        top, bottom = get_window(y, source.height, tensor.kernel_y, tensor.stride_y, tensor.pad_y)
        left, right = get_window(x, width, tensor.kernel_x, tensor.stride_x, tensor.pad_x)
        result, first = offset_pointer(results, pixels[entry] * pitch), top * width + left
        pooled = offset_pointer(live if is_changed[first] else expected, first * pitch)
        for input_y in range(top, bottom):
            for pixel in range(input_y * width + left + (input_y == top), input_y * width + right):
                values = offset_pointer(live if is_changed[pixel] else expected, pixel * pitch)
                for at in range(0, pitch, LANES):
                    operands = load_vector(pooled, at), load_vector(values, at)
                    store_vector(result, at, combine_values(opcode, *operands))
                pooled = result
        if (bottom - top) * (right - left) == 1:
            copy_vectors(result, pooled, pitch)


@jit_inline
def _add_input_changes(
    state: KernelState,
    tensor: Record,
    index: int,
    source: Record,
    channels: ChannelRange,
    baseline: Pointer,
) -> None:
    """Add each changed input, times its weights, to the sums that read it."""
    pitch, width, kernel_x = tensor.pitch, tensor.width, tensor.kernel_x
    stride_y, stride_x = tensor.stride_y, tensor.stride_x
    weights = offset_pointer(state.weights, tensor.first_weight)
    sums, channel_stride = get_pixel(state.live, tensor, 0), tensor.kernel_y * kernel_x * pitch
    # At stride 1 a row of outputs reads adjacent weights.
    run_limit = width if stride_x == 1 else 1
    for entry in range(state.changed_counts[tensor.source]):
        pixel = state.changed_pixels[source.first_pixel + entry]
        new, old = get_pixel(state.live, source, pixel), get_pixel(baseline, source, pixel)
        readers = _get_readers(state, tensor, pixel)
        top, bottom, first_tap = readers[READER_TOP], readers[READER_BOTTOM], readers[READER_TAP]
        left, right = readers[READER_LEFT], readers[READER_RIGHT]
        if state.changed_counts[index] < tensor.pixels:
            for output_y in range(top, bottom):
                for output_x in range(left, right):
                    edit_pixel(state, tensor, index, output_y * width + output_x, baseline)
        run_length = min(right - left, run_limit)
        for first in range(channels[0], channels[1], _SCAN_CHANNELS):
            bits = _find_changed_channels(new, old, first, channels[1])
            while bits:
                channel = first + count_trailing_zeros(bits)
                bits &= bits - 1
                change = broadcast_scalar(sums, new[channel] - old[channel])
                for output_y in range(top, bottom):
                    output_x = left
                    while output_x < right:
                        tap = first_tap - output_y * stride_y * kernel_x + output_x * stride_x
                        row = offset_pointer(weights, channel * channel_stride + tap * pitch)
                        run = offset_pointer(sums, (output_y * width + output_x) * pitch)
                        at = 0
                        while at < run_length * pitch:
                            product = cast_vector(change, load_vector(row, at)) * change
                            store_vector(run, at, load_vector(run, at) + product)
                            at += LANES
                        output_x += run_length


@jit_inline
def _compute_pixel(
    state: KernelState,
    tensor: Record,
    source: Record,
    other: Record,
    step: int,
    pixel: int,
    baseline: Pointer,
) -> None:
    """One pixel of any tensor but a synapse, a pool or a neuron."""
    opcode, pitch, result = tensor.opcode, tensor.pitch, get_pixel(state.live, tensor, pixel)
    if opcode == Opcode.REMAP:
        y, x = _split_pixel(pixel, tensor.width)
        input_y = state.pixel_indices[tensor.first_index + y]
        input_x = state.pixel_indices[tensor.first_index + tensor.height + x]
        if input_y >= 0 and input_x >= 0:  # nothing writes the other pixels, so they stay 0
            values = read_pixel(state, source, input_y * source.width + input_x, baseline)
            copy_vectors(result, values, pitch)
        return
    values = read_pixel(state, source, pixel, baseline)
    operands = read_pixel(state, other, pixel, baseline)
    if opcode == Opcode.CONCAT:
        for channel in range(tensor.channels):
            is_first = channel < source.channels
            result[channel] = values[channel] if is_first else operands[channel - source.channels]
        return
    block = get_parameter_index(tensor, step, pixel)
    for at in range(0, pitch, LANES):
        narrow = offset_pointer(state.parameters, block)
        parameters = (
            load_vector(narrow, GAIN),
            load_vector(state.wide_parameters, block + OFFSET),
            load_vector(narrow, THRESHOLD),
            load_vector(narrow, DECAY),
            load_vector(narrow, RESET_POTENTIAL),
        )
        value = apply_elementwise(
            tensor, load_vector(values, at), load_vector(operands, at), parameters
        )
        store_vector(result, at, value)
        block += PARAMETER_BLOCK

"""A fault's channel path: its one channel, through the tensors that keep channels apart.

Most faults end here, because the path's spikes equal the fault-free ones. The lanes of a vector
are different samples. A train is one channel's [step, pixel, sample] values.
"""

import numpy as np

from hwgen.experiments.campaigns.simulator.arithmetic import (
    NeuronRule,
    Opcode,
    ParameterVectors,
    apply_affine,
    apply_elementwise,
    charge_membrane,
    combine_values,
    fire_spikes,
    force_bits,
    get_neuron_rule,
    get_plain_rule,
    is_plain_rule,
    jit_function,
    jit_inline,
    wrap_to_width,
)
from hwgen.experiments.campaigns.simulator.changes import (
    KernelState,
    copy_vectors,
    get_parameter_index,
    read_pixel,
)
from hwgen.experiments.campaigns.simulator.propagation import get_window
from hwgen.experiments.campaigns.simulator.records import (
    DECAY,
    GAIN,
    OFFSET,
    ON_MEMBRANE,
    ON_PARAMETER,
    ON_SPIKE,
    ON_SUM,
    PARAMETER_BLOCK,
    RESET_POTENTIAL,
    RESET_VALUE,
    THRESHOLD,
)
from hwgen.experiments.campaigns.simulator.vectors import (
    LANES,
    Pointer,
    Record,
    broadcast_scalar,
    cast_vector,
    load_vector,
    offset_pointer,
    store_vector,
)

_INACTIVE = -1


@jit_inline
def get_pixel_range(fault: Record, tensor: Record) -> tuple[int, int]:
    """The pixels of a tensor on its path that `fault` can change."""
    return (0, tensor.pixels) if fault.pixel < 0 else (fault.pixel, fault.pixel + 1)


@jit_inline
def get_train(trains: Pointer, tensor: Record, channel: int, steps: int) -> Pointer:
    return offset_pointer(trains, tensor.first_train + channel * steps * tensor.pixels * LANES)


@jit_inline
def get_path_train(state: KernelState, tensor: Record, steps: int) -> Pointer:
    return offset_pointer(state.path_values, tensor.first_pixel * steps * LANES)


@jit_inline
def _get_first_input(tensors: Record, fault: Record) -> int:
    """A weight's fault is added to the fault-free sum, so such a path reads its own head."""
    return fault.head if fault.mode == ON_SUM else tensors[fault.head].source


@jit_function
def run_path(
    state: KernelState,
    tensors: Record,
    fault: Record,
    trains: Pointer,
    steps: int,
    first_step: int,
    last_step: int,
) -> None:
    """Compute the faulty channel into `state.path_values`, from the operands in `trains`.

    The fault must be active on all the steps from `first_step` to before `last_step`, or on none.
    """
    mode = fault.mode if fault.step < 0 or fault.step == first_step else _INACTIVE
    index, producer, channel = fault.head, _get_first_input(tensors, fault), fault.channel
    values = get_train(trains, tensors[producer], channel, steps)
    while True:
        tensor = tensors[index]
        opcode, result = tensor.opcode, get_path_train(state, tensor, steps)
        step_range = first_step, last_step
        if opcode == Opcode.SYNAPSE:
            tap = tensors[fault.tap]
            inputs = get_train(trains, tap, fault.address, steps)
            _add_weight_change(tensor, tap, fault, mode, step_range, inputs, values, result)
        elif opcode == Opcode.NEURON:
            stored = get_path_train(state, tensors[tensor.other], steps)
            _run_neuron(state, tensor, fault, mode, step_range, (values, stored, result))
        elif opcode == Opcode.MAX_POOL or opcode == Opcode.SUM_POOL:
            _run_pool(tensor, tensors[producer], step_range, values, result)
        else:
            operand = tensors[tensor.other if tensor.source == producer else tensor.source]
            operands = get_train(trains, operand, channel, steps)
            _run_elementwise(state, tensor, fault, mode, step_range, values, operands, result)
        if index == fault.end:
            break
        producer, index, values, mode = index, tensor.successor, result, _INACTIVE


@jit_function
def gather_live_operands(
    state: KernelState,
    tensors: Record,
    fault: Record,
    trains: Pointer,
    steps: int,
    step: int,
    baseline: Pointer,
) -> None:
    """Copy one step of all that a path inside a loop reads to lane 0 of `trains`."""
    for index in range(len(tensors)):
        tensor = tensors[index]
        is_tap = fault.mode == ON_SUM and index == fault.tap
        for channel in (fault.channel, fault.address if is_tap else -1):
            if tensor.is_read_by_paths and 0 <= channel < tensor.channels:
                train = get_train(trains, tensor, channel, steps)
                for pixel in range(tensor.pixels):
                    value = read_pixel(state, tensor, pixel, baseline)[channel]
                    train[(step * tensor.pixels + pixel) * LANES] = value


@jit_inline
def _add_weight_change(
    tensor: Record,
    tap: Record,
    fault: Record,
    mode: int,
    step_range: tuple[int, int],
    inputs: Pointer,
    sums: Pointer,
    result: Pointer,
) -> None:
    pixels, width, tap_width, tap_height = tensor.pixels, tensor.width, tap.width, tap.height
    change, low, mask = broadcast_scalar(sums, fault.value), tensor.wrap_low, tensor.wrap_mask
    left, stride = fault.tap_x, fault.tap_stride_x
    for step in range(*step_range):
        for y in range(tensor.height):
            input_y = y * fault.tap_stride_y + fault.tap_y
            row = (step * pixels + y * width) * LANES
            if mode != ON_SUM or not 0 <= input_y < tap_height:
                copy_vectors(offset_pointer(result, row), offset_pointer(sums, row), width * LANES)
                continue
            input_row = (step * tap_height + input_y) * tap_width
            for x in range(width):
                total, input_x = load_vector(sums, row + x * LANES), x * stride + left
                if 0 <= input_x < tap_width:
                    total = total + change * load_vector(inputs, (input_row + input_x) * LANES)
                store_vector(result, row + x * LANES, wrap_to_width(total, low, mask))


@jit_inline
def _load_parameters(
    state: KernelState, tensor: Record, fault: Record, mode: int, step: int, pixel: int
) -> ParameterVectors:
    """The faulty channel's parameters in every lane, in the order of a block."""
    block, lane = divmod(fault.channel, LANES)
    first = get_parameter_index(tensor, step, pixel) + block * PARAMETER_BLOCK + lane
    narrow, wide = state.parameters, offset_pointer(state.wide_parameters, first)
    faulty, value = fault.address if mode == ON_PARAMETER else -1, fault.value
    return (
        broadcast_scalar(narrow, value if faulty == GAIN else wide[GAIN]),
        broadcast_scalar(wide, value if faulty == OFFSET else wide[OFFSET]),
        broadcast_scalar(narrow, value if faulty == THRESHOLD else wide[THRESHOLD]),
        broadcast_scalar(narrow, value if faulty == DECAY else wide[DECAY]),
        broadcast_scalar(narrow, value if faulty == RESET_POTENTIAL else wide[RESET_POTENTIAL]),
    )


@jit_inline
def _run_neuron(
    state: KernelState,
    tensor: Record,
    fault: Record,
    mode: int,
    step_range: tuple[int, int],
    trains: tuple[Pointer, Pointer, Pointer],
) -> None:
    rule, operands = get_neuron_rule(tensor), (tensor, fault, mode, step_range)
    is_scale_faulty = mode == ON_PARAMETER and fault.address in (GAIN, OFFSET)
    is_usual = tensor.is_narrow_scale != 0 and tensor.emits_spikes != 0 and not is_scale_faulty
    is_usual &= mode != ON_MEMBRANE and mode != ON_SPIKE
    is_usual &= tensor.pixel_stride | tensor.step_stride == 0
    # The usual neurons get a copy of the loop without branches.
    if is_usual and is_plain_rule(rule, RESET_VALUE):
        _run_neuron_loop(state, operands, trains, get_plain_rule(rule, RESET_VALUE), np.bool_(True))
    else:
        _run_neuron_loop(state, operands, trains, rule, np.bool_(False))


@jit_inline
def _run_neuron_loop(
    state: KernelState,
    operands: tuple[Record, Record, int, tuple[int, int]],
    trains: tuple[Pointer, Pointer, Pointer],
    rule: NeuronRule,
    is_usual: bool,
) -> None:
    (tensor, fault, mode, step_range), (currents, potentials, result) = operands, trains
    zero, pixels = broadcast_scalar(result, 0), tensor.pixels
    has_scale, shift, low, mask = tensor.has_scale, tensor.shift, tensor.wrap_low, tensor.wrap_mask
    emits_spikes, pixel_range = is_usual or tensor.emits_spikes != 0, get_pixel_range(fault, tensor)
    parameters_vary = not is_usual and tensor.pixel_stride | tensor.step_stride != 0
    parameters = _load_parameters(state, tensor, fault, mode, 0, 0)
    for step in range(*step_range):
        for pixel in range(*pixel_range):
            if parameters_vary:
                parameters = _load_parameters(state, tensor, fault, mode, step, pixel)
            gain, offset, threshold, decay, rest = parameters
            at = (step * pixels + pixel) * LANES
            current = load_vector(currents, at)
            if is_usual:
                narrow = cast_vector(gain, offset)
                current = wrap_to_width(apply_affine(current, gain, narrow, shift), low, mask)
            elif has_scale:
                current = wrap_to_width(apply_affine(current, gain, offset, shift), low, mask)
            stored = load_vector(potentials, pixel * LANES) if step else zero
            charged = charge_membrane(rule, stored, current, threshold, decay, rest)
            if not is_usual and mode == ON_MEMBRANE:
                charged = force_bits(charged, fault.keep, fault.flip)
            spikes, stored = fire_spikes(rule, charged, threshold, rest)
            store_vector(potentials, pixel * LANES, stored)
            store_vector(result, at, spikes if emits_spikes else charged)
            if not is_usual and mode == ON_SPIKE:
                for lane in range(at, at + LANES):
                    result[lane] = np.int64(result[lane]) & fault.keep ^ fault.flip


@jit_inline
def _run_elementwise(
    state: KernelState,
    tensor: Record,
    fault: Record,
    mode: int,
    step_range: tuple[int, int],
    values: Pointer,
    operands: Pointer,
    result: Pointer,
) -> None:
    for step in range(*step_range):
        for pixel in range(*get_pixel_range(fault, tensor)):
            at = (step * tensor.pixels + pixel) * LANES
            parameters = _load_parameters(state, tensor, fault, mode, step, pixel)
            value = apply_elementwise(
                tensor, load_vector(values, at), load_vector(operands, at), parameters
            )
            store_vector(result, at, wrap_to_width(value, tensor.wrap_low, tensor.wrap_mask))


@jit_inline
def _run_pool(
    tensor: Record, source: Record, step_range: tuple[int, int], values: Pointer, result: Pointer
) -> None:
    opcode, width, source_width = tensor.opcode, tensor.width, source.width
    kernel, stride, pad = tensor.kernel_x, tensor.stride_x, tensor.pad_x
    for step in range(*step_range):
        inputs = offset_pointer(values, step * source.pixels * LANES)
        outputs = offset_pointer(result, step * tensor.pixels * LANES)
        for y in range(tensor.height):
            top, bottom = get_window(
                y, source.height, tensor.kernel_y, tensor.stride_y, tensor.pad_y
            )
            for x in range(width):
                left, right = get_window(x, source_width, kernel, stride, pad)
                pooled = load_vector(inputs, (top * source_width + left) * LANES)
                for input_y in range(top, bottom):
                    for input_x in range(left + (input_y == top), right):
                        value = load_vector(inputs, (input_y * source_width + input_x) * LANES)
                        pooled = combine_values(opcode, pooled, value)
                store_vector(outputs, (y * width + x) * LANES, pooled)

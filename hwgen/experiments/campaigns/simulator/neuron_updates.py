"""One step of the neurons whose currents or potentials differ from the fault-free run."""

import numpy as np

from hwgen.experiments.campaigns.simulator.arithmetic import (
    NeuronRule,
    apply_affine,
    charge_membrane,
    fire_spikes,
    get_neuron_rule,
    get_plain_rule,
    is_plain_rule,
    jit_function,
    jit_inline,
)
from hwgen.experiments.campaigns.simulator.changes import (
    KernelState,
    get_parameter_index,
    select_marked_pixels,
)
from hwgen.experiments.campaigns.simulator.records import (
    DECAY,
    GAIN,
    OFFSET,
    PARAMETER_BLOCK,
    RESET_POTENTIAL,
    RESET_SUBTRACT,
    RESET_VALUE,
    THRESHOLD,
)
from hwgen.experiments.campaigns.simulator.vectors import (
    LANES,
    Pointer,
    Record,
    broadcast_scalar,
    get_lane_bits,
    load_vector,
    offset_pointer,
    store_vector,
    xor_bits,
)


@jit_function
def update_neurons(
    state: KernelState,
    tensor: Record,
    index: int,
    source: Record,
    potential: Record,
    step: int,
    previous: Pointer,
    baseline: Pointer,
) -> None:
    """Update the marked pixels, and keep the marks of the outputs and potentials that changed."""
    rule, operands = get_neuron_rule(tensor), (tensor, index, source, potential, step)
    # The usual neurons get copies of the loop without branches, which run twice as fast.
    is_usual = tensor.is_narrow_scale != 0 and tensor.emits_spikes != 0
    if is_usual and is_plain_rule(rule, RESET_VALUE):
        plain = get_plain_rule(rule, RESET_VALUE)
        _run_neuron_loop(state, operands, previous, baseline, plain, np.bool_(True))
    elif is_usual and is_plain_rule(rule, RESET_SUBTRACT):
        plain = get_plain_rule(rule, RESET_SUBTRACT)
        _run_neuron_loop(state, operands, previous, baseline, plain, np.bool_(True))
    else:
        _run_neuron_loop(state, operands, previous, baseline, rule, np.bool_(False))


@jit_inline
def _run_neuron_loop(
    state: KernelState,
    operands: tuple[Record, int, Record, Record, int],
    previous: Pointer,
    baseline: Pointer,
    rule: NeuronRule,
    is_usual: bool,
) -> None:
    """A neuron that `is_usual` has a narrow scale, and emits spikes."""
    tensor, index, source, potential, step = operands
    has_scale, shift, pitch = tensor.has_scale, tensor.shift, tensor.pitch
    emits_spikes = is_usual or tensor.emits_spikes != 0
    first_current, first_output = source.first_value, tensor.first_value
    first_potential = potential.first_value
    is_current_changed = offset_pointer(state.is_changed, source.first_pixel)
    is_output_changed = offset_pointer(state.is_changed, tensor.first_pixel)
    is_potential_changed = offset_pointer(state.is_changed, potential.first_pixel)
    output_pixels = offset_pointer(state.changed_pixels, tensor.first_pixel)
    potential_pixels = offset_pointer(state.changed_pixels, potential.first_pixel)
    live, count = state.live, state.changed_counts[index]
    # Where all currents have changed, so have nearly all potentials, which are not compared.
    is_widespread = state.changed_counts[tensor.source] == tensor.pixels
    first, stride = get_parameter_index(tensor, step, 0), tensor.pixel_stride
    for entry in range(count):
        pixel = output_pixels[entry]
        currents = offset_pointer(live if is_current_changed[pixel] else baseline, first_current)
        potentials = offset_pointer(
            live if is_potential_changed[pixel] else previous, first_potential
        )
        block, zero = first + pixel * stride, broadcast_scalar(live, 0)
        output_bits = potential_bits = xor_bits(zero, zero)
        for at in range(pixel * pitch, (pixel + 1) * pitch, LANES):
            current, parameters = load_vector(currents, at), offset_pointer(state.parameters, block)
            if is_usual:
                narrow = load_vector(parameters, OFFSET)
                current = apply_affine(current, load_vector(parameters, GAIN), narrow, shift)
            elif has_scale:
                offset = load_vector(state.wide_parameters, block + OFFSET)
                current = apply_affine(current, load_vector(parameters, GAIN), offset, shift)
            threshold, rest = (
                load_vector(parameters, THRESHOLD),
                load_vector(parameters, RESET_POTENTIAL),
            )
            stored, decay = load_vector(potentials, at), load_vector(parameters, DECAY)
            charged = charge_membrane(rule, stored, current, threshold, decay, rest)
            spikes, stored = fire_spikes(rule, charged, threshold, rest)
            output = spikes if emits_spikes else charged
            store_vector(live, first_output + at, output)
            store_vector(live, first_potential + at, stored)
            output_bits = output_bits | xor_bits(output, load_vector(baseline, first_output + at))
            if not is_widespread:
                expected = load_vector(baseline, first_potential + at)
                potential_bits = potential_bits | xor_bits(stored, expected)
            block += PARAMETER_BLOCK
        is_output_changed[pixel] = get_lane_bits(output_bits) != 0
        is_potential_changed[pixel] = is_widespread or get_lane_bits(potential_bits) != 0
    state.changed_counts[tensor.other] = select_marked_pixels(
        potential_pixels, output_pixels, count, is_potential_changed
    )
    state.changed_counts[index] = select_marked_pixels(
        output_pixels, output_pixels, count, is_output_changed
    )

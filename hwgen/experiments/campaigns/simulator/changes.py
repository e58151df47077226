"""The kernels' memory, and the pixels in which a step differs from the fault-free run.

Each tensor has a list of its changed pixels. Those are read from `live`, and the others from
`baseline`, the fault-free values of this step. `previous` is the baseline of the step before.
"""

from typing import NamedTuple

from hwgen.experiments.campaigns.simulator.arithmetic import (
    jit_inline,
)
from hwgen.experiments.campaigns.simulator.vectors import (
    LANES,
    Pointer,
    Record,
    load_vector,
    offset_pointer,
    store_vector,
)


class KernelState(NamedTuple):
    """The kernels' memory: arrays in Python, and pointers inside a kernel."""

    weights: Pointer
    parameters: Pointer
    wide_parameters: Pointer  # the same values in 64 bits, from which offsets are read
    pixel_indices: Pointer
    live: Pointer
    changed_counts: Pointer  # per tensor
    changed_pixels: Pointer  # per tensor, the list of its changed pixels
    is_changed: Pointer  # per pixel
    path_values: Pointer  # per tensor, [step, pixel, sample] values of one channel


@jit_inline
def get_pixel(values: Pointer, tensor: Record, pixel: int) -> Pointer:
    return offset_pointer(values, tensor.first_value + pixel * tensor.pitch)


@jit_inline
def read_pixel(state: KernelState, tensor: Record, pixel: int, baseline: Pointer) -> Pointer:
    is_changed = state.is_changed[tensor.first_pixel + pixel]
    return get_pixel(state.live if is_changed else baseline, tensor, pixel)


@jit_inline
def get_parameter_index(tensor: Record, step: int, pixel: int) -> int:
    return tensor.first_parameter + step * tensor.step_stride + pixel * tensor.pixel_stride


@jit_inline
def copy_vectors(target: Pointer, source: Pointer, count: int) -> None:
    for offset in range(0, count, LANES):
        store_vector(target, offset, load_vector(source, offset))


@jit_inline
def mark_pixel(state: KernelState, tensor: Record, index: int, pixel: int) -> bool:
    """List a pixel of tensor `index` as changed, and return whether it is new to the list."""
    if state.is_changed[tensor.first_pixel + pixel]:
        return False
    state.is_changed[tensor.first_pixel + pixel] = 1
    state.changed_pixels[tensor.first_pixel + state.changed_counts[index]] = pixel
    state.changed_counts[index] += 1
    return True


@jit_inline
def mark_all_pixels(state: KernelState, tensor: Record, index: int) -> None:
    is_changed = offset_pointer(state.is_changed, tensor.first_pixel)
    pixels = offset_pointer(state.changed_pixels, tensor.first_pixel)
    for pixel in range(tensor.pixels):
        is_changed[pixel], pixels[pixel] = 1, pixel
    state.changed_counts[index] = tensor.pixels


@jit_inline
def edit_pixel(
    state: KernelState, tensor: Record, index: int, pixel: int, baseline: Pointer
) -> Pointer:
    """A pixel's live values, which start as the fault-free ones."""
    values = get_pixel(state.live, tensor, pixel)
    if mark_pixel(state, tensor, index, pixel):
        copy_vectors(values, get_pixel(baseline, tensor, pixel), tensor.pitch)
    return values


@jit_inline
def clear_changes(state: KernelState, tensor: Record, index: int) -> None:
    first = tensor.first_pixel
    for entry in range(state.changed_counts[index]):
        state.is_changed[first + state.changed_pixels[first + entry]] = 0
    state.changed_counts[index] = 0


@jit_inline
def is_dirty(state: KernelState, tensor: Record, index: int) -> bool:
    """Whether a tensor or one of its operands differs from the fault-free run."""
    counts = state.changed_counts
    return (counts[index] | counts[tensor.source] | counts[tensor.other]) != 0


@jit_inline
def select_marked_pixels(target: Pointer, pixels: Pointer, count: int, marks: Pointer) -> int:
    """Copy those of `count` `pixels` that have a mark to `target`, and return their number.

    As part of the loop that computes the marks, it would make each pixel wait for the last one.
    """
    selected_count = 0
    for entry in range(count):
        target[selected_count] = pixel = pixels[entry]
        selected_count += int(marks[pixel] != 0)
    return selected_count

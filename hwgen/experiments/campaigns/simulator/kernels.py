"""The compiled entry points. Each works on up to LANES samples, whose activity stays in cache.

`activity` is [sample, step, value], and each sample's steps follow one row of zeros. `trains` holds
the same values as [channel, step, pixel, sample] for each tensor.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import njit

from hwgen.experiments.campaigns.simulator.arithmetic import (
    JIT_OPTIONS,
    Opcode,
    jit_function,
    jit_inline,
)
from hwgen.experiments.campaigns.simulator.changes import (
    KernelState,
    clear_changes,
    copy_vectors,
    edit_pixel,
    get_pixel,
    is_dirty,
    mark_pixel,
    read_pixel,
)
from hwgen.experiments.campaigns.simulator.channel_paths import (
    gather_live_operands,
    get_path_train,
    get_pixel_range,
    get_train,
    run_path,
)
from hwgen.experiments.campaigns.simulator.propagation import update_dense, update_tensor
from hwgen.experiments.campaigns.simulator.vectors import (
    LANES,
    Pointer,
    Record,
    broadcast_scalar,
    get_lane_bits,
    load_vector,
    offset_pointer,
    store_vector,
    transpose_block,
    xor_bits,
)

# How many of a path's latest distinct trains are searched for a duplicate. A power of two.
RECENT_TRAINS = 32
# The columns of `candidates`.
CANDIDATE_COLUMNS = 5
_FAULT, _LANES, _START, _LENGTH, _RESULT = range(CANDIDATE_COLUMNS)
_UNCHANGED = -1
# A large odd number, which gives each position in a train its own weight in the checksum.
_CHECKSUM_MULTIPLIER = 648_391
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def jit_kernel(function: Callable) -> Callable:
    """Numba's cache ignores the modules that a kernel calls, so its name includes their hash."""
    function.__qualname__ += f"_{hashlib.sha256(_SOURCES).hexdigest()[:16]}"
    return njit(cache=True, nogil=True, **JIT_OPTIONS)(function)


class BatchBuffers(NamedTuple):
    """The working memory and the output of `run_faults`."""

    faulty_trains: np.ndarray  # each candidate's checksum, and then its train
    candidates: np.ndarray  # the faults whose path's output changed for any sample
    recent: np.ndarray
    results: np.ndarray  # [result, step · channel · pixel] changed outputs
    result_samples: np.ndarray
    hits: np.ndarray  # (fault, result) pairs


@jit_inline
def _get_pointers(arrays: tuple, live: Pointer) -> KernelState:
    """The kernels take plain tuples, since Numba needs 20 µs to find the type of a named one."""
    state = KernelState(*arrays)
    return KernelState(
        offset_pointer(state.weights, 0),
        offset_pointer(state.parameters, 0),
        offset_pointer(state.wide_parameters, 0),
        offset_pointer(state.pixel_indices, 0),
        live,
        offset_pointer(state.changed_counts, 0),
        offset_pointer(state.changed_pixels, 0),
        offset_pointer(state.is_changed, 0),
        offset_pointer(state.path_values, 0),
    )


@jit_kernel
def run_fault_free(
    arrays: tuple,
    tensors: Record,
    inputs: np.ndarray,
    activity: np.ndarray,
    trains: np.ndarray,
) -> None:
    """Fill `activity` and `trains` for [sample, frame, channel, pixel] `inputs`."""
    zeros, steps, row_size = offset_pointer(activity, 0), activity.shape[1] - 1, activity.shape[2]
    sample_stride = (steps + 1) * row_size
    for sample in range(len(inputs)):
        for step in range(steps):
            # A step is a change from a baseline of zeros, and is computed in its own row.
            previous = offset_pointer(activity, sample * sample_stride + step * row_size)
            state = _get_pointers(arrays, offset_pointer(previous, row_size))
            index: int = np.int64(0)  # type: ignore[assignment]
            while index < len(tensors):
                tensor = tensors[index]
                source = tensors[tensor.source]
                channels = (np.int64(0), source.channels)  # a literal would compile twice
                if tensor.opcode == Opcode.INPUT:
                    frame = step % inputs.shape[1]
                    for pixel in range(tensor.pixels):
                        values, is_nonzero = get_pixel(state.live, tensor, pixel), False
                        for channel in range(tensor.channels):
                            values[channel] = inputs[sample, frame, channel, pixel]
                            is_nonzero |= values[channel] != 0
                        if is_nonzero:
                            mark_pixel(state, tensor, index, pixel)
                elif tensor.is_dense:
                    copy_vectors(get_pixel(state.live, tensor, 0), zeros, tensor.pitch)
                    update_dense(state, tensor, index, source, channels, zeros)
                else:
                    update_tensor(
                        state, tensors, index, step, channels, previous, zeros, np.bool_(True)
                    )
                index = tensor.next_computed
            for index in range(len(tensors)):
                clear_changes(state, tensors[index], index)
    for index in range(len(tensors)):
        if tensors[index].is_read_by_paths:
            _fill_trains(tensors[index], zeros, steps, row_size, offset_pointer(trains, 0))


@jit_inline
def _fill_trains(
    tensor: Record, activity: Pointer, steps: int, row_size: int, trains: Pointer
) -> None:
    channel_stride, sample_stride = steps * tensor.pixels * LANES, (steps + 1) * row_size
    whole_channels = tensor.channels - tensor.channels % LANES
    for step in range(steps):
        for pixel in range(tensor.pixels):
            source = get_pixel(offset_pointer(activity, (step + 1) * row_size), tensor, pixel)
            target = offset_pointer(
                trains, tensor.first_train + (step * tensor.pixels + pixel) * LANES
            )
            for channel in range(0, whole_channels, LANES):
                block = offset_pointer(target, channel * channel_stride)
                transpose_block(
                    block, channel_stride, offset_pointer(source, channel), sample_stride
                )
            for channel in range(whole_channels, tensor.channels):
                for sample in range(LANES):
                    value = source[sample * sample_stride + channel]
                    target[channel * channel_stride + sample] = value


@jit_kernel
def run_faults(
    arrays: tuple,
    tensors: Record,
    output: int,
    activity: np.ndarray,
    sample_count: int,
    trains: np.ndarray,
    loop_trains: np.ndarray,
    faults: Record,
    batch_buffers: tuple,
) -> tuple[int, int]:
    """Fill `buffers` with the changed outputs, and return the numbers of results and of hits.

    Faults that give one path the same train for a sample share one propagation and one result.
    """
    state = _get_pointers(arrays, offset_pointer(KernelState(*arrays).live, 0))
    steps = activity.shape[1] - 1
    buffers = BatchBuffers(*batch_buffers)
    candidates, recent = buffers.candidates, buffers.recent
    faulty_trains = offset_pointer(buffers.faulty_trains, 0)
    candidate_count = _find_candidates(
        state, tensors, faults, offset_pointer(trains, 0), steps, faulty_trains, candidates
    )
    result_count = hit_count = 0
    for sample in range(sample_count):
        rows = offset_pointer(activity, sample * (steps + 1) * activity.shape[2])
        recent_count = first_on_path = 0
        for candidate in range(candidate_count):
            if not candidates[candidate, _LANES] >> sample & 1:
                continue
            fault = faults[candidates[candidate, _FAULT]]
            # In a loop a train is valid only up to its first change, so it identifies no result.
            if fault.is_looped or not _share_path(fault, faults[first_on_path]):
                recent_count, first_on_path = 0, candidates[candidate, _FAULT]
            train = offset_pointer(faulty_trains, candidates[candidate, _START] + sample)
            duplicate = -1
            for entry in range(min(recent_count, RECENT_TRAINS)):
                earlier = offset_pointer(faulty_trains, candidates[recent[entry], _START] + sample)
                if _are_trains_equal(train, earlier, candidates[candidate, _LENGTH]):
                    duplicate = recent[entry]
                    break
            if duplicate >= 0:
                result = candidates[duplicate, _RESULT]
            else:
                recent[recent_count & RECENT_TRAINS - 1] = candidate
                recent_count += 1
                result = _UNCHANGED
                if _propagate_fault(
                    state,
                    tensors,
                    output,
                    fault,
                    (rows, steps, activity.shape[2]),
                    offset_pointer(train, LANES),
                    offset_pointer(loop_trains, 0),
                    offset_pointer(buffers.results, result_count * buffers.results.shape[1]),
                ):
                    result, buffers.result_samples[result_count] = result_count, sample
                    result_count += 1
                candidates[candidate, _RESULT] = result
            if result != _UNCHANGED:
                buffers.hits[hit_count, 0] = candidates[candidate, _FAULT]
                buffers.hits[hit_count, 1] = result
                hit_count += 1
    return result_count, hit_count


@jit_inline
def _share_path(fault: Record, other: Record) -> bool:
    return fault.channel == other.channel and fault.end == other.end and fault.pixel == other.pixel


@jit_inline
def _are_trains_equal(train: Pointer, other: Pointer, length: int) -> bool:
    """Compares one sample's values. The checksum comes first, and settles most comparisons."""
    for at in range(0, length, LANES):  # noqa: SIM110 (Numba has no generator expressions)
        if train[at] != other[at]:
            return False
    return True


@jit_inline
def _find_candidates(
    state: KernelState,
    tensors: Record,
    faults: Record,
    trains: Pointer,
    steps: int,
    faulty_trains: Pointer,
    candidates: np.ndarray,
) -> int:
    """Run every fault's path, keep the trains that changed, and return their number."""
    count = start = 0
    zero = broadcast_scalar(trains, 0)
    for number in range(len(faults)):
        fault = faults[number]
        first_step: int = np.int64(0)  # type: ignore[assignment]  # a literal would compile twice
        while first_step < steps:
            stop = steps if fault.step < first_step else max(fault.step, first_step + 1)
            run_path(state, tensors, fault, trains, steps, first_step, stop)
            first_step = stop
        end = tensors[fault.end]
        values, expected = (
            get_path_train(state, end, steps),
            get_train(trains, end, fault.channel, steps),
        )
        checksum, differs, length, pixels = zero, xor_bits(zero, zero), LANES, end.pixels
        pixel_range = get_pixel_range(fault, end)
        for step in range(steps):
            for pixel in range(*pixel_range):
                value = load_vector(values, (step * pixels + pixel) * LANES)
                differs = differs | xor_bits(
                    value, load_vector(expected, (step * pixels + pixel) * LANES)
                )
                weight = broadcast_scalar(
                    zero, length * length * _CHECKSUM_MULTIPLIER >> 6 & 0xFFFFF
                )
                checksum = checksum + value * weight
                store_vector(faulty_trains, start + length, value)
                length += LANES
        lanes = get_lane_bits(differs)
        if lanes:
            store_vector(faulty_trains, start, checksum)
            candidates[count, _FAULT], candidates[count, _LANES] = number, lanes
            candidates[count, _START], candidates[count, _LENGTH] = start, length
            count += 1
            start += length
    return count


@jit_function
def _propagate_fault(
    state: KernelState,
    tensors: Record,
    output: int,
    fault: Record,
    activity: tuple[Pointer, int, int],
    train: Pointer,
    loop_trains: Pointer,
    result: Pointer,
) -> bool:
    """Run what follows a fault's path into `result`, and return whether the output changed."""
    rows, steps, row_size = activity
    end, final, channel, is_looped = (
        tensors[fault.end],
        tensors[output],
        fault.channel,
        fault.is_looped,
    )
    first_pixel, last_pixel = get_pixel_range(fault, end)
    # Delays come first, and without one nothing before the path's end can change.
    first_index = 0 if tensors[0].opcode == Opcode.DELAY else fault.end
    has_changed = False
    for step in range(steps):
        previous = offset_pointer(rows, step * row_size)
        baseline = offset_pointer(previous, row_size)
        next_index = first_index
        while next_index < len(tensors):
            index, tensor = next_index, tensors[next_index]
            next_index = tensor.next_computed
            is_needed = is_looped or not (tensor.is_input_sum or index == fault.end)
            if is_needed and tensor.opcode != Opcode.INPUT and is_dirty(state, tensor, index):
                source = tensors[tensor.source]
                is_one_channel = tensor.source == fault.end and not is_looped
                channels = (channel, channel + 1) if is_one_channel else (0, source.channels)
                if tensor.is_dense:
                    update_dense(state, tensor, index, source, channels, baseline)
                else:
                    update_tensor(
                        state, tensors, index, step, channels, previous, baseline, np.bool_(False)
                    )
            elif index == fault.end:
                clear_changes(state, end, index)
            if index != fault.end:
                continue
            values = offset_pointer(
                train, (step * (last_pixel - first_pixel) - first_pixel) * LANES
            )
            if is_looped:
                gather_live_operands(state, tensors, fault, loop_trains, steps, step, baseline)
                run_path(state, tensors, fault, loop_trains, steps, step, step + 1)
                values = offset_pointer(
                    get_path_train(state, end, steps), step * end.pixels * LANES
                )
                for pixel in range(first_pixel, last_pixel):
                    edit_pixel(state, end, index, pixel, baseline)[channel] = values[pixel * LANES]
            else:
                _edit_channel(state, end, fault, values, baseline)
        has_changed |= state.changed_counts[output] != 0
        pixels, channel_count = final.pixels, final.channels
        if pixels == 1:  # the last vector's spare lanes are overwritten, or fall into padding
            values = read_pixel(state, final, 0, baseline)
            copy_vectors(offset_pointer(result, step * channel_count), values, channel_count)
            continue
        for pixel in range(pixels):
            values = read_pixel(state, final, pixel, baseline)
            for number in range(channel_count):
                result[(step * channel_count + number) * pixels + pixel] = values[number]
    for index in range(first_index, len(tensors)):
        clear_changes(state, tensors[index], index)
    return has_changed


@jit_inline
def _edit_channel(
    state: KernelState, end: Record, fault: Record, values: Pointer, baseline: Pointer
) -> None:
    """Make one step of a faulty train the only change in the path's `end`."""
    channel, pitch = fault.channel, end.pitch
    live, expected = get_pixel(state.live, end, 0), get_pixel(baseline, end, 0)
    is_changed = offset_pointer(state.is_changed, end.first_pixel)
    pixels, count = offset_pointer(state.changed_pixels, end.first_pixel), 0
    for pixel in range(*get_pixel_range(fault, end)):
        pixels[count] = pixel
        count += int(values[pixel * LANES] != expected[pixel * pitch + channel])
    copied_count = 0 if end.feeds_only_synapses else pitch
    for entry in range(count):
        at = pixels[entry] * pitch
        copy_vectors(offset_pointer(live, at), offset_pointer(expected, at), copied_count)
        live[at + channel], is_changed[pixels[entry]] = values[pixels[entry] * LANES], 1
    state.changed_counts[fault.end] = count


@jit_kernel
def classify_scores(
    scores: np.ndarray,
    samples: np.ndarray,
    expected: np.ndarray,
    labels: np.ndarray,
    outcomes: np.ndarray,
) -> None:
    """Each row's non-critical SDC, SDC-1 and change in correctness against its `expected` row."""
    class_count, sample, expected_class = scores.shape[1], -1, 0
    for row in range(len(scores)):
        if samples[row] != sample:
            sample = samples[row]
            expected_class = _find_argmax(
                offset_pointer(expected, sample * class_count), class_count
            )
        predicted = _find_argmax(offset_pointer(scores, row * class_count), class_count)
        score_differs = scores[row, expected_class] != expected[sample, expected_class]
        outcomes[row, 0] = (predicted == expected_class) & score_differs
        outcomes[row, 1] = predicted != expected_class
        label = labels[sample]
        outcomes[row, 2] = np.int64(predicted == label) - np.int64(expected_class == label)


@jit_kernel
def accumulate_outcomes(hits: np.ndarray, outcomes: np.ndarray, totals: np.ndarray) -> None:
    for hit in range(len(hits)):
        for column in range(outcomes.shape[1]):
            totals[hits[hit, 0], column] += outcomes[hits[hit, 1], column]


@jit_inline
def _find_argmax(scores: Pointer, class_count: int) -> int:
    """The first class with the highest score, or −1 if any score is NaN."""
    best, highest, has_nan = 0, scores[0], False
    for index in range(class_count):
        score = scores[index]
        has_nan |= score != score
        best, highest = (index, score) if score > highest else (best, highest)
    return -1 if has_nan else best

"""Running faults on samples, one fault at a time, without running the whole network again."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hwgen.experiments.campaigns.model_under_test import OUTCOME_COLUMNS, ModelUnderTest
from hwgen.experiments.campaigns.simulator import kernels
from hwgen.experiments.campaigns.simulator.arithmetic import Opcode
from hwgen.experiments.campaigns.simulator.changes import (
    KernelState,
)
from hwgen.experiments.campaigns.simulator.injections import NO_EFFECT, Injections
from hwgen.experiments.campaigns.simulator.program import KernelProgram
from hwgen.experiments.campaigns.simulator.records import ON_SUM
from hwgen.experiments.campaigns.simulator.vectors import LANES
from hwgen.network import reference

# A batch of faults has about this many values in its trains or in its results at most.
_BATCH_TRAIN_VALUES = 1 << 18
_BATCH_RESULT_VALUES = 1 << 21
# With few faults, the results of several blocks of samples share the cost of a decoder's call.
_GROUP_RESULT_VALUES = 1 << 18
_CACHE_LINE_BYTES = 64


class ChangedOutputs(NamedTuple):
    """[result, step, *shape] `outputs`, each one's sample, and (effect, result) pairs."""

    outputs: np.ndarray
    samples: np.ndarray
    hits: np.ndarray


class Injector:
    """Holds the kernels' working memory, so only one thread at a time may use it."""

    def __init__(self, program: KernelProgram, injections: Injections) -> None:
        self._program, self._injections = program, injections
        network, value_type = program.network, program.value_type
        self._tensors = tensors = _mark_path_operands(program.tensors, injections.records)
        pixel_count, row_size = int(tensors["pixels"].sum()), program.values_per_step
        self._state = KernelState(
            weights=_copy_aligned(program.weights, program.weights.dtype),
            parameters=_copy_aligned(program.parameters, value_type),
            wide_parameters=_copy_aligned(program.parameters, program.parameters.dtype),
            pixel_indices=program.pixel_indices.copy(),
            live=_allocate_aligned(value_type, row_size),
            changed_counts=np.zeros(len(tensors), np.int64),
            changed_pixels=np.zeros(pixel_count, np.int64),
            is_changed=np.zeros(pixel_count, np.uint8),
            path_values=_allocate_aligned(value_type, pixel_count * network.steps * LANES),
        )
        self._activity = _allocate_aligned(value_type, LANES, network.steps + 1, row_size)
        self._trains = _allocate_aligned(value_type, program.train_values)
        has_delay = tensors[0]["opcode"] == Opcode.DELAY
        self._loop_trains = _allocate_aligned(value_type, program.train_values * has_delay)
        self._output_shape = (network.steps, *network.types[network.output].shape)
        self._batches, self._buffers = self._split_batches()
        block_values = (self._effect_count + 1) * math.prod(self._output_shape) * LANES
        self._group_size = LANES * max(1, _GROUP_RESULT_VALUES // block_values)
        capacity = self._group_size * self._effect_count * (self._group_size > LANES)
        self._group_buffers = ChangedOutputs(
            np.empty((capacity, *self._output_shape), value_type),
            np.empty(capacity, np.int64),
            np.empty((capacity, 2), np.int64),
        )

    def compute_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """The [fault, sample, step, *shape] outputs for [sample, frame, *shape] `inputs`."""
        blocks = []
        for start in range(0, len(inputs), LANES):
            block = inputs[start : start + LANES]
            outputs = self._run_fault_free(block)[None].repeat(self._effect_count + 1, axis=0)
            outputs = outputs.astype(self._program.parameters.dtype)
            for changed in self._run_faults(block):
                effects, results = changed.hits.T
                outputs[effects, changed.samples[results]] = changed.outputs[results]
            blocks.append(outputs[self._injections.effects])
        return np.concatenate(blocks, axis=1)

    def count_outcomes(
        self, model: ModelUnderTest, inputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Each fault's sums of `model.compare_scores`, and the fault-free sum of the metric."""
        totals, metric_sum = np.zeros((self._effect_count + 1, OUTCOME_COLUMNS)), 0.0
        group_size = self._group_size
        for start in range(0, len(inputs), group_size):
            fault_free, changes = self._run_group(inputs[start : start + group_size])
            expected, group_targets = model.decode(fault_free), targets[start : start + group_size]
            metric_sum += model.sum_metric(expected, group_targets)
            for outputs, samples, hits in changes:
                scores = model.decode(outputs)
                outcomes = model.compare_scores(scores, samples, expected, group_targets)
                kernels.accumulate_outcomes(hits, outcomes, totals)
        assert not totals[NO_EFFECT].any()
        return totals[self._injections.effects], metric_sum

    @property
    def _effect_count(self) -> int:
        return len(self._injections.records) + len(self._injections.node_faults)

    def _split_batches(self) -> tuple[list[slice], kernels.BatchBuffers]:
        records, value_type = self._injections.records, self._program.value_type
        pixels = np.where(records["pixel"] < 0, self._program.tensors["pixels"][records["end"]], 1)
        train_values = (1 + pixels * self._program.network.steps) * LANES
        output_size = math.prod(self._output_shape)
        load = np.maximum(
            train_values / _BATCH_TRAIN_VALUES, output_size * LANES / _BATCH_RESULT_VALUES
        )
        starts = np.flatnonzero(np.diff(load.cumsum().astype(int), prepend=-1)).tolist()
        batches = [slice(*bounds) for bounds in pairwise([*starts, len(records)])]
        size = max((batch.stop - batch.start for batch in batches), default=0)
        train_size = max((train_values[batch].sum() for batch in batches), default=0)
        return batches, kernels.BatchBuffers(
            faulty_trains=_allocate_aligned(value_type, train_size),
            candidates=np.zeros((size, kernels.CANDIDATE_COLUMNS), np.int64),
            recent=np.zeros(kernels.RECENT_TRAINS, np.int64),
            results=np.empty(((size + 1) * LANES, output_size), value_type),
            result_samples=np.empty(size * LANES, np.int64),
            hits=np.empty((size * LANES, 2), np.int64),
        )

    def _run_group(self, inputs: np.ndarray) -> tuple[np.ndarray, Iterable[ChangedOutputs]]:
        """The fault-free outputs and the changed ones, which for several blocks are one batch."""
        if len(inputs) <= LANES:
            return self._run_fault_free(inputs), self._run_faults(inputs)
        fault_free, group, result_count, hit_count = [], self._group_buffers, 0, 0
        for start in range(0, len(inputs), LANES):
            block = inputs[start : start + LANES]
            fault_free.append(self._run_fault_free(block).copy())
            for outputs, samples, hits in self._run_faults(block):
                results = slice(result_count, result_count + len(outputs))
                group.outputs[results], group.samples[results] = outputs, samples + start
                group.hits[hit_count : hit_count + len(hits)] = hits
                group.hits[hit_count : hit_count + len(hits), 1] += result_count
                result_count, hit_count = results.stop, hit_count + len(hits)
        changed = ChangedOutputs(
            group.outputs[:result_count], group.samples[:result_count], group.hits[:hit_count]
        )
        return np.concatenate(fault_free), [changed] * bool(result_count)

    def _run_fault_free(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs of up to LANES samples. `_run_faults` then starts from their activity."""
        program = self._program
        planes = inputs.reshape(*inputs.shape[:2], program.network.input.shape[0], -1)
        planes = planes.astype(program.value_type, order="C")
        kernels.run_fault_free(
            tuple(self._state), self._tensors, planes, self._activity, self._trains
        )
        output = program.tensors[program.indices[program.network.output]]
        start, size = output["first_value"], output["pixels"] * output["pitch"]
        values = self._activity[: len(inputs), 1:, start : start + size]
        by_pixel = values.reshape(*values.shape[:2], output["pixels"], -1)[
            ..., : output["channels"]
        ]
        return by_pixel.swapaxes(2, 3).reshape(len(inputs), *self._output_shape)

    def _run_faults(self, inputs: np.ndarray) -> Iterator[ChangedOutputs]:
        program, buffers, records = self._program, self._buffers, self._injections.records
        for batch in self._batches:
            result_count, hit_count = kernels.run_faults(
                tuple(self._state),
                self._tensors,
                program.indices[program.network.output],
                self._activity,
                len(inputs),
                self._trains,
                self._loop_trains,
                records[batch],
                tuple(buffers),
            )
            if result_count:
                buffers.hits[:hit_count, 0] += batch.start
                yield ChangedOutputs(
                    buffers.results[:result_count].reshape(-1, *self._output_shape),
                    buffers.result_samples[:result_count],
                    buffers.hits[:hit_count],
                )
        samples = np.arange(len(inputs))
        for effect, fault in enumerate(self._injections.node_faults, len(records)):
            hits = np.column_stack([np.full(len(inputs), effect), samples])
            yield ChangedOutputs(reference.run(program.network, inputs, fault), samples, hits)


def _mark_path_operands(tensors: np.ndarray, records: np.ndarray) -> np.ndarray:
    """A copy of `tensors` that marks the trains that the paths of `records` read."""
    tensors = tensors.copy()
    binary = tensors[np.isin(tensors["opcode"], [Opcode.ADD, Opcode.MULTIPLY])]
    on_sum = records["mode"] == ON_SUM
    inputs = np.where(on_sum, records["head"], tensors["source"][records["head"]])
    for indices in (
        inputs,
        records["tap"][on_sum],
        records["end"],
        binary["source"],
        binary["other"],
    ):
        tensors["is_read_by_paths"][indices] = True
    is_unused = (tensors["is_input_sum"] > tensors["is_read_by_paths"]) | (
        tensors["opcode"] == Opcode.POTENTIAL
    )
    computed = np.append(np.flatnonzero(~is_unused), len(tensors))
    tensors["next_computed"] = computed[computed.searchsorted(np.arange(len(tensors)), "right")]
    return tensors


def _allocate_aligned(dtype: np.dtype | type, *shape: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)


def _copy_aligned(values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    copy = _allocate_aligned(dtype, len(values))
    copy[:] = values
    return copy

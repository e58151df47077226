"""The fast path as executor tasks, each of which runs a block of faults on a block of samples."""

import base64
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.model_under_test import OUTCOME_COLUMNS, ModelUnderTest
from hwgen.experiments.campaigns.outcomes import OUTCOME
from hwgen.experiments.campaigns.simulator.injections import Injections, lower_faults
from hwgen.experiments.campaigns.simulator.injector import Injector
from hwgen.experiments.campaigns.simulator.program import KernelProgram, lower_network
from hwgen.experiments.campaigns.simulator.vectors import LANES
from hwgen.experiments.executor import Journal, run_tasks
from hwgen_common.formats.versioning import Document

# Faults on one neuron share work, so their blocks are large. Journals' keys depend on this size.
_TASK_FAULTS = 1 << 16
# A task takes samples with this many values of activity in all: about one second of work.
_TASK_VALUES = 1 << 23
_MAX_TASK_SAMPLES = 1000
# Each block of samples adds a count for every fault to the journal.
_MAX_SAMPLE_BLOCKS = 500


@dataclass(frozen=True, eq=False)
class _FastPathInputs:
    model: ModelUnderTest
    program: KernelProgram
    injections: dict[int, Injections]  # by the index of each block's first fault


class _FastPathTask(NamedTuple):
    first_fault: int
    samples: np.ndarray
    targets: np.ndarray


def simulate_faults(
    model: ModelUnderTest,
    design: DesignUnderTest,
    faults: np.ndarray,
    test_set: tuple[np.ndarray, np.ndarray],
    journal: Journal,
    *,
    jobs: int | None,
    cluster: str | None,
) -> tuple[np.ndarray, float]:
    """Each fault's OUTCOME without protection, and the fault-free mean of the metric."""
    (samples, targets), program = test_set, lower_network(design.network, design.signal_types)
    block_size = min(
        _TASK_VALUES // (program.values_per_step * model.network.steps), _MAX_TASK_SAMPLES
    )
    block_size = max(block_size, -(-len(samples) // _MAX_SAMPLE_BLOCKS))
    injections, tasks = {}, {}
    for start in range(0, len(faults), _TASK_FAULTS):
        stop = min(start + _TASK_FAULTS, len(faults))
        injections[start] = lower_faults(program, design.sites, faults[start:stop])
        prefix = f"faults {start}-{stop}, samples "
        for block in _split_samples(
            journal, prefix, len(samples), block_size + -block_size % LANES
        ):
            task = _FastPathTask(start, samples[block], targets[block])
            tasks[f"{prefix}{block.start}-{block.stop}"] = task
    inputs = _FastPathInputs(model, program, injections)
    if cluster is None and jobs != 1 and tasks.keys() - journal.results.keys():
        # Compiles the kernels once, here, so that the workers find them in the cache.
        _run_task(inputs, _FastPathTask(0, samples[:1], targets[:1]))
    results = run_tasks(
        _run_task, tasks, journal, shared=inputs, jobs=jobs, cluster=cluster, label="injecting"
    )
    totals, metric_sum = np.zeros((len(faults), OUTCOME_COLUMNS)), 0.0
    for key, task in tasks.items():
        counts = decode_array(results[key]["counts"], _get_count_type(model))
        totals[task.first_fault :][:_TASK_FAULTS] += counts.reshape(-1, OUTCOME_COLUMNS)
        metric_sum += results[key]["right"] * (task.first_fault == 0)
    outcomes = np.zeros(len(faults), OUTCOME)
    outcomes["samples"] = len(samples)
    outcomes["sdc"], outcomes["sdc1"], outcomes["metric_change"] = totals.T
    return outcomes, metric_sum / len(samples)


def encode_array(values: np.ndarray, dtype: np.dtype | str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes(), 1)).decode()


def decode_array(text: str, dtype: np.dtype | str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def _get_count_type(model: ModelUnderTest) -> str:
    return "<f8" if model.is_regression else "<i4"


def _split_samples(journal: Journal, prefix: str, count: int, size: int) -> Iterator[slice]:
    """The journal's finished blocks, whatever their size, and new ones in the gaps between them."""
    matches = (re.fullmatch(rf"{prefix}(\d+)-(\d+)", key) for key in journal.results)
    finished = sorted((int(match[1]), int(match[2])) for match in matches if match)
    position = 0
    for start, stop in [*finished, (count, count)]:
        yield from (
            slice(first, min(first + size, start)) for first in range(position, start, size)
        )
        if start < stop:
            yield slice(start, stop)
        position = stop


def _run_task(inputs: _FastPathInputs, task: _FastPathTask) -> Document:
    injector, model = Injector(inputs.program, inputs.injections[task.first_fault]), inputs.model
    totals, metric_sum = injector.count_outcomes(model, model.encode(task.samples), task.targets)
    return {"counts": encode_array(totals, _get_count_type(model)), "right": metric_sum}

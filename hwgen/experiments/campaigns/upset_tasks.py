"""Upsets of state in RTL as executor tasks, each of which strikes one short stream of samples."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.faults import group_by_site
from hwgen.experiments.campaigns.model_under_test import ModelUnderTest
from hwgen.experiments.campaigns.outcomes import OUTCOME
from hwgen.experiments.campaigns.sample_records import SampleRecords
from hwgen.experiments.campaigns.tasks import decode_array, encode_array
from hwgen.experiments.executor import Journal, run_tasks
from hwgen_common.formats.manifest import read_manifest
from hwgen_sim.upsets import Upset, UpsetSimulator

_TASK_UPSETS = 64
# The samples of a stream beyond those that fill the pipeline.
_EXTRA_SAMPLES = 3
# Each row that a journal stores for an upset.
_STORED_FIELDS = ("samples", "sdc", "sdc1", "hang", "metric_change", "detected", "corrected")


@dataclass(frozen=True, eq=False)
class _UpsetInputs:
    model: ModelUnderTest
    build_directory: Path
    total_samples: int

    @cached_property
    def simulator(self) -> UpsetSimulator:
        """One for each process, which opens it at its first task."""
        return UpsetSimulator(self.build_directory, samples_expected=self.total_samples)


class _UpsetTask(NamedTuple):
    upsets: list[Upset]
    samples: np.ndarray
    targets: np.ndarray


def simulate_upsets(
    model: ModelUnderTest,
    design: DesignUnderTest,
    faults: np.ndarray,
    test_set: tuple[np.ndarray, np.ndarray],
    journal: Journal,
    *,
    jobs: int | None,
) -> np.ndarray:
    """The OUTCOME of each of `faults`, which are all at state sites."""
    assert design.state is not None and design.build_directory is not None
    (samples, targets), manifest = test_set, read_manifest(design.build_directory)
    upsets: dict[int, Upset] = {}
    for site, members in group_by_site(design.sites, faults):
        upsets.update(zip(members, design.state.locate_upsets(site, faults[members]), strict=True))
    # An engine holds about two steps of its input.
    stream_length = math.ceil(2 * len(manifest.engines) / model.network.steps) + _EXTRA_SAMPLES
    task_count, tasks, task_members = math.ceil(len(faults) / _TASK_UPSETS), {}, {}
    for number in range(task_count):
        key = f"upsets with protect={design.protection}, part {number} of {task_count}"
        # Interleaved, so that every site is struck under many different samples.
        members = np.arange(number, len(faults), task_count)
        task_members[key] = members = members[np.argsort(faults["step"][members], kind="stable")]
        stream = np.resize(np.random.default_rng(number).permutation(len(samples)), stream_length)
        tasks[key] = _UpsetTask(
            [upsets[member] for member in members], samples[stream], targets[stream]
        )
    inputs = _UpsetInputs(model, design.build_directory, len(faults) * stream_length)
    try:
        results = run_tasks(_run_task, tasks, journal, shared=inputs, jobs=jobs, label="RTL upsets")
    finally:
        if "simulator" in vars(inputs):
            inputs.simulator.close()
    outcomes = np.zeros(len(faults), OUTCOME)
    for key, members in task_members.items():
        columns = decode_array(results[key], "<f8").reshape(len(members), -1).T
        for field, column in zip(_STORED_FIELDS, columns, strict=True):
            outcomes[field][members] = column
    is_permanent = np.array([site.target == "table" for site in design.sites])[faults["site"]]
    return extend_outcomes(outcomes, len(samples), is_permanent)


def extend_outcomes(
    outcomes: np.ndarray, sample_count: int, is_permanent: np.ndarray | bool = False
) -> np.ndarray:
    """From a short stream to `sample_count` results, over which the other faults are counted.

    An upset that corrupts a single result is transient. One that corrupts more has misaligned a
    counter or a FIFO, and is taken to go on doing so in the same proportions. A hang is final.
    An upset that `is_permanent` goes on corrupting the same fraction of the results.
    """
    extended, remaining = outcomes.copy(), (sample_count - outcomes["samples"]).clip(min=0)
    corrupted, has_hung = outcomes["sdc"] + outcomes["sdc1"], outcomes["hang"] > 0
    growth = remaining / corrupted.clip(min=1) * ((corrupted > 1) & ~has_hung)
    growth = np.where(is_permanent & ~has_hung, remaining / outcomes["samples"], growth)
    extra_sdc1 = np.rint(outcomes["sdc1"] * growth).astype(int)
    extended["samples"] += remaining
    extended["sdc1"] += extra_sdc1
    extended["sdc"] += np.rint(corrupted * growth).astype(int) - extra_sdc1
    extended["hang"] += remaining * has_hung
    extended["metric_change"] *= 1 + np.where(
        has_hung, remaining / outcomes["hang"].clip(min=1), growth
    )
    return extended


def _run_task(inputs: _UpsetInputs, task: _UpsetTask) -> str:
    model, simulator = inputs.model, inputs.simulator
    records = SampleRecords(model.pipeline, simulator.manifest.wire)
    runs = simulator.run_upsets(records.encode(task.samples), task.upsets)
    expected, rows = records.decode(next(runs).results), []
    for run in runs:
        # The first result left before the upset.
        scores, sample_count = records.decode(run.results)[1:], len(expected) - 1
        received = np.arange(1, len(run.results))
        sdc, sdc1, metric_change = model.compare_scores(
            scores, received, expected, task.targets
        ).sum(0)
        hang = sample_count - len(received)
        if hang and not model.is_regression:  # a missing result is not a correct one
            metric_change -= model.sum_metric(expected[-hang:], task.targets[-hang:])
        if run.violates_protocol and not sdc + sdc1 + hang:
            sdc = 1
        rows.append((sample_count, sdc, sdc1, hang, metric_change, run.detected, run.corrected))
    return encode_array(np.array(rows), "<f8")

"""Checking the fast path's outputs and its predictions of protection against the RTL."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.faults import FLIP, PERMANENT, compute_words, describe_fault
from hwgen.experiments.campaigns.hardware_designs import plan_default_build, write_rtl
from hwgen.experiments.campaigns.outcomes import predict_protection
from hwgen.experiments.campaigns.results import ReplaySummary
from hwgen.experiments.campaigns.rtl_injector import RtlInjector
from hwgen.experiments.campaigns.sample_records import SampleRecords
from hwgen.experiments.campaigns.simulator.injections import lower_faults
from hwgen.experiments.campaigns.simulator.injector import Injector
from hwgen.experiments.campaigns.simulator.program import lower_network
from hwgen.experiments.campaigns.sites import OVERHEAD_TARGETS, FaultSite
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.protection import remove_protection
from hwgen.network import reference
from hwgen.network.model import Model
from hwgen.progress import progress
from hwgen_host import core_access
from hwgen_host.pipeline import Pipeline
from hwgen_sim.upsets import UpsetSimulator

# Each fault is replayed on the two of these samples whose outputs it changes most, and one more.
_CANDIDATE_SAMPLES = 64
_SAMPLES_PER_FAULT = 3


def replay_faults(
    model: Model,
    design: DesignUnderTest,
    faults: np.ndarray,
    outcomes: np.ndarray,
    samples: np.ndarray,
    work_directory: Path,
    count: int,
    seed: int = 0,
) -> ReplaySummary:
    """Replay up to `count` of `faults` on some raw `samples`, and raise at the first difference.

    Every other selected fault has an effect by its `outcomes`, so that the comparison can fail.
    """
    sites, rng = design.sites, np.random.default_rng(seed)
    is_stored = np.array([site.read_words is not None for site in sites])[faults["site"]]
    is_timed = is_stored & (faults["step"] != PERMANENT)
    # A streaming core's probes do not count the steps of a sequence.
    is_streaming = design.plan is not None and design.plan.wire.sequence is not None
    has_step = ~np.array([site.is_state for site in sites])[faults["site"]] & (
        faults["step"] != PERMANENT
    )
    takes_every_frame = bool((has_step if is_streaming else is_timed).any())
    plan, directory = _prepare_rtl(
        model, design, work_directory, takes_every_frame=takes_every_frame
    )
    is_shipped = plan is design.plan
    causes_sdc = outcomes["sdc"] + outcomes["sdc1"] > outcomes["samples"] // _CANDIDATE_SAMPLES
    indices = np.linspace(0, len(samples) - 1, min(len(samples), _CANDIDATE_SAMPLES)).astype(int)
    inputs, program = (
        model.pipeline.encode(samples[indices]),
        lower_network(design.network, design.signal_types),
    )
    fault_free, with_effect, reported = reference.run(design.network, inputs), 0, 0
    with UpsetSimulator(directory, samples_expected=count * _SAMPLES_PER_FAULT) as simulator:
        rtl, wire = RtlInjector(simulator, plan), simulator.manifest.wire
        codec = SampleRecords(model.pipeline, wire)
        if is_shipped:
            records = codec.encode(samples[indices])
        else:
            records = wire.pack(
                np.broadcast_to(inputs, (len(inputs), wire.frames, *inputs.shape[2:]))
            )
        usable = np.array([_can_replay(site, is_shipped) for site in sites])[faults["site"]]
        timeable = [site.read_words is not None and rtl.can_time_site(site) for site in sites]
        usable &= ~is_timed | np.array(timeable)[faults["site"]]
        if not usable.any():
            raise HwgenError(
                f"rtl={count}: none of the faults can be replayed from outside the core"
            )
        selected = _select_faults(faults[usable], causes_sdc[usable], count, rng)
        for number in progress(range(len(selected)), "replaying in RTL"):
            fault = selected[number : number + 1]
            site = sites[fault["site"][0]]
            [expected] = Injector(program, lower_faults(program, sites, fault)).compute_outputs(
                inputs
            )
            changes = (expected != fault_free).reshape(len(inputs), -1).sum(axis=1)
            subset = [*np.argsort(-changes)[: _SAMPLES_PER_FAULT - 1], rng.integers(len(inputs))]
            with_effect += bool(changes.any())
            clean, faulty = (
                codec.compute_core_outputs(outputs[subset])
                for outputs in (fault_free, expected.astype(np.int64))
            )
            if site.read_words is not None and fault["step"][0] != PERMANENT:
                candidates = rtl.list_transient_outputs(site, fault, records[subset])
                differences = (_compare_outputs(c, faulty) for c in candidates)
                difference = min(differences, key=len)
            elif is_shipped and site.read_words is not None and _is_reported(site, fault):
                difference = _check_protection(rtl, site, fault, records[subset], clean, faulty)
                reported += 1
            else:
                actual = rtl.run_fault(site, fault, records[subset])
                difference = _compare_outputs(actual, faulty)
            if difference:
                raise HwgenError(
                    f"the RTL differs from the campaign under {describe_fault(sites, fault[0])}, "
                    f"on the samples {indices[subset].tolist()}: {difference}"
                )
    return ReplaySummary(len(selected), with_effect, reported)


def _prepare_rtl(
    model: Model, design: DesignUnderTest, work_directory: Path, *, takes_every_frame: bool
) -> tuple[Plan, Path]:
    """The design itself, or an unprotected one for nominal widths and for timed faults."""
    if design.plan is not None and not takes_every_frame:
        directory = design.build_directory or write_rtl(
            work_directory / "replay", model, design.plan
        )
        return design.plan, directory
    if takes_every_frame:
        # A constant input's first layer is computed once, so nothing could change between steps.
        network, input_type = replace(model.network, constant_input=False), model.network.input
        pipeline = Pipeline.for_integer_frames(
            input_type.shape, network.frames, input_type.low, input_type.high
        )
        model = replace(model, network=network, pipeline=pipeline)
    fault_masks = design.plan.design.fault_masks if design.plan else "ram"
    plan = remove_protection(plan_default_build(model, fault_masks))
    if plan.design.fault_masks != fault_masks:
        raise HwgenError("rtl needs a ram build for these faults, and bounded weights have none")
    return plan, write_rtl(work_directory / "replay", model, plan)


def _can_replay(site: FaultSite, is_shipped: bool) -> bool:
    """State ran in the RTL already. Only the design itself has its masks, copies and check bits."""
    is_overhead = site.target in OVERHEAD_TARGETS
    if site.is_state or site.is_replicated or (is_overhead and site.read_words is None):
        return False
    return is_shipped or not (is_overhead or site.target == "mask" or site.copies > 1)


def _select_faults(
    faults: np.ndarray, causes_sdc: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Faults of every site and kind in turn."""
    strata = faults["site"] * (faults["kind"].max() + 1) + faults["kind"]
    priorities = np.empty(len(faults))
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        priorities[members] = 2 * np.arange(len(members)) + 1
        with_sdc = members[causes_sdc[members]]
        priorities[with_sdc] = 2 * np.arange(len(with_sdc))
    return faults[np.sort(np.argsort(priorities + rng.random(len(faults)))[:count])]


def _is_reported(site: FaultSite, fault: np.ndarray) -> bool:
    return site.protection != "none" and not np.array_equal(*compute_words(site, fault))


def _compare_outputs(actual: np.ndarray, expected: np.ndarray) -> str:
    """The first difference, or an empty string."""
    for sample, step, *position in np.argwhere(actual.reshape(expected.shape) != expected)[
        :1
    ].tolist():
        return f"output {position} differs on step {step} of the sample at index {sample}"
    return ""


def _check_protection(
    rtl: RtlInjector,
    site: FaultSite,
    fault: np.ndarray,
    records: np.ndarray,
    fault_free: np.ndarray,
    unprotected: np.ndarray,
) -> str:
    """How the RTL's handling of an upset in the fault's cell differs from the prediction."""
    simulator, upset = rtl.simulator, fault.copy()
    upset["site"], upset["kind"] = 0, FLIP
    [is_detected], [is_corrected] = predict_protection([site], upset)
    actual = rtl.run_fault(site, upset, records)
    if _compare_outputs(actual, fault_free) and is_detected and not simulator.read_errors()[0]:
        return "a wrong result left before the core reported an error"
    is_scrubbed = is_detected and is_corrected  # the repair may come before or after any read
    difference = _compare_outputs(actual, fault_free if is_corrected else unprotected)
    if difference and not is_scrubbed:
        return difference
    simulator.idle(simulator.manifest.memory.scan_cycles)
    has_error, has_correction = simulator.read_errors()
    if has_correction != is_corrected or (has_error != is_detected and not is_scrubbed):
        return f"after a scan the core reports detected={has_error}, corrected={has_correction}"
    if not is_corrected:
        return ""
    core_access.clear_errors(simulator)
    return _compare_outputs(rtl.run_samples(records), fault_free)

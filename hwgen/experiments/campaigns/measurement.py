"""Running a fault list on a design, and on the same design without its protection."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hwgen.data.dataset import LabelledSamples
from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.hardware_designs import add_state_sites, write_rtl
from hwgen.experiments.campaigns.model_under_test import ModelUnderTest
from hwgen.experiments.campaigns.outcomes import apply_protection
from hwgen.experiments.campaigns.results import DesignResult
from hwgen.experiments.campaigns.sampling import FaultList
from hwgen.experiments.campaigns.selection import FaultSelection
from hwgen.experiments.campaigns.statistics import CampaignStatistics
from hwgen.experiments.campaigns.tasks import simulate_faults
from hwgen.experiments.campaigns.upset_tasks import simulate_upsets
from hwgen.experiments.executor import Journal
from hwgen.hardware.planner.on_chip_search import attach_pipeline
from hwgen.hardware.planner.protection import remove_protection
from hwgen.hardware.planner.resources import estimate_plan_resources
from hwgen.network.model import Model
from hwgen_host.pipeline import Pipeline


@dataclass(frozen=True, eq=False, kw_only=True)
class Measurement:
    """`work_directory` is temporary, and takes any RTL that has to be generated."""

    model: ModelUnderTest
    test_set: LabelledSamples
    selection: FaultSelection
    fit_per_mbit: float
    journal: Journal
    work_directory: Path
    jobs: int | None
    cluster: str | None

    def measure_design(
        self, design: DesignUnderTest, fault_list: FaultList
    ) -> tuple[DesignResult, DesignResult, np.ndarray]:
        """The results with and without protection, and the fast path's unprotected outcomes."""
        faults, is_state = fault_list.faults, _find_state_faults(design, fault_list)
        unprotected, metric = simulate_faults(
            self.model,
            design,
            faults,
            self.test_set,
            self.journal,
            jobs=self.jobs,
            cluster=self.cluster,
        )
        outcomes = apply_protection(design.sites, faults, unprotected)
        if is_state.any():
            outcomes[is_state] = self._simulate_upsets(design, faults[is_state])
        shipped = self._summarize(design, fault_list, outcomes, metric)
        if design.protection == "none":
            return shipped, shipped, unprotected
        # Detection changes no output, so the upsets of such a design's state need no second run.
        reuses_upsets = design.protection == "detect" or not is_state.any()
        bare_outcomes = np.where(is_state, outcomes, unprotected)
        bare_outcomes["detected"] = False
        bare, bare_list, is_kept = _remove_protection(
            design, self.model.pipeline, fault_list, keep_state=reuses_upsets
        )
        bare_outcomes = bare_outcomes[is_kept]
        if not reuses_upsets and self.selection.fault_list is None:
            bare, upsets = self._draw_unprotected_upsets(bare)
            populations = np.pad(
                bare_list.populations, (0, len(bare.sites) - len(bare_list.populations))
            )
            bare_list = FaultList(
                np.concatenate([bare_list.faults, upsets.faults]), populations + upsets.populations
            )
            bare_outcomes = np.concatenate(
                [bare_outcomes, self._simulate_upsets(bare, upsets.faults)]
            )
        if not len(bare_outcomes):  # every fault was in the protection itself
            return shipped, shipped, unprotected
        return shipped, self._summarize(bare, bare_list, bare_outcomes, metric), unprotected

    def _simulate_upsets(self, design: DesignUnderTest, faults: np.ndarray) -> np.ndarray:
        return simulate_upsets(
            self.model, design, faults, self.test_set, self.journal, jobs=self.jobs
        )

    def _draw_unprotected_upsets(self, bare: DesignUnderTest) -> tuple[DesignUnderTest, FaultList]:
        assert bare.plan is not None
        model = Model(self.model.network, self.model.pipeline)
        directory = write_rtl(self.work_directory / "unprotected", model, bare.plan)
        bare = add_state_sites(replace(bare, build_directory=directory))
        state_targets = dict.fromkeys(site.target for site in bare.sites if site.is_state)
        targets = tuple(t for t in state_targets if t in (self.selection.targets or state_targets))
        return bare, replace(self.selection, targets=targets).list_faults(bare)

    def _summarize(
        self, design: DesignUnderTest, fault_list: FaultList, outcomes: np.ndarray, metric: float
    ) -> DesignResult:
        statistics = CampaignStatistics(
            sites=design.sites,
            fault_list=fault_list,
            outcomes=outcomes,
            confidence=self.selection.confidence,
            metric=metric,
        )
        # Upsets strike all bits alike, which a user's list need not.
        is_uniform = self.selection.fault_list is None and self.selection.step is None
        rates = statistics.compute_failure_rates(self.fit_per_mbit) if is_uniform else None
        return DesignResult(design, statistics, rates)


def _find_state_faults(design: DesignUnderTest, fault_list: FaultList) -> np.ndarray:
    return np.array([site.is_state for site in design.sites])[fault_list.faults["site"]]


def _remove_protection(
    design: DesignUnderTest, pipeline: Pipeline, fault_list: FaultList, *, keep_state: bool
) -> tuple[DesignUnderTest, FaultList, np.ndarray]:
    """The design and its faults without check bits, and which of the faults remain.

    The state sites come last, so dropping them renumbers no other site.
    """
    assert design.plan is not None
    plan = remove_protection(design.plan)
    if plan.ingress.on_chip:  # a restored plan has only the pipeline's wire format
        engines = replace(plan, ingress=replace(plan.ingress, on_chip=None))
        plan = attach_pipeline(engines, pipeline.on_chip, plan.wire.bus_bits)
    sites = tuple(site for site in design.sites if keep_state or not site.is_state)
    populations = fault_list.populations[: len(sites)] * [site.target != "check" for site in sites]
    is_kept = np.isin(fault_list.faults["site"], np.flatnonzero(populations))
    bare = replace(
        design,
        sites=sites,
        plan=plan,
        protection="none",
        resources=estimate_plan_resources(plan).to_resources(plan.design.family),
    )
    return bare, FaultList(fault_list.faults[is_kept], populations), is_kept

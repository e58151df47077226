"""Everything that a campaign has measured, from which its tables and its report are written."""

from dataclasses import dataclass

from hwgen.experiments.campaigns.designs import DesignUnderTest
from hwgen.experiments.campaigns.model_under_test import ModelUnderTest
from hwgen.experiments.campaigns.selection import FaultSelection
from hwgen.experiments.campaigns.statistics import CampaignStatistics, FailureRates


@dataclass(frozen=True)
class ReplaySummary:
    """Of the faults replayed in RTL: how many changed an output, and how many were reported."""

    fault_count: int
    with_effect: int
    reported: int


@dataclass(frozen=True, eq=False)
class DesignResult:
    design: DesignUnderTest
    statistics: CampaignStatistics
    failure_rates: FailureRates | None


@dataclass(frozen=True, eq=False, kw_only=True)
class CampaignResults:
    """`unprotected` is `shipped` itself if that design has no protection."""

    model: ModelUnderTest
    selection: FaultSelection
    sample_count: int
    fit_per_mbit: float
    shipped: DesignResult
    unprotected: DesignResult
    replay: ReplaySummary | None = None

    @property
    def metric_name(self) -> str:
        return "rmse" if self.model.is_regression else "accuracy"

    def convert_metric(self, mean: float) -> float:
        """From the mean of the samples' metric to the value of `metric_name`."""
        return mean**0.5 if self.model.is_regression else min(mean, 1)

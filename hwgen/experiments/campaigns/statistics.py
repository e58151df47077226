"""From each fault's outcome to the rates of groups of faults, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from hwgen.experiments.campaigns.faults import FLIP, KINDS
from hwgen.experiments.campaigns.sampling import FaultList
from hwgen.experiments.campaigns.sites import OVERHEAD_TARGETS, FaultSite

RATE_NAMES = ("masked", "sdc", "sdc1", "hang")
MIN_RANKED_FAULTS = 4
BITS_PER_MBIT = 1e6
FIT_HOURS = 1e9
_MAX_WORD_BITS = 64


class Rate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class FaultGroup:
    """The rates are fractions of (fault, sample) pairs, over the group's whole `population`.

    `detected` and `corrected` are fractions of the faults, and `metric` is the mean per sample.
    """

    key: dict[str, str | int]
    fault_count: int
    population: float
    masked: Rate
    sdc: Rate
    sdc1: Rate
    hang: Rate
    detected: float
    corrected: float
    metric: float

    @property
    def critical(self) -> float:
        """The fraction of pairs that give a wrong class or none."""
        return self.sdc1.value + self.hang.value


@dataclass(frozen=True)
class HardeningCandidate:
    """One bit of every word of `site`, or with `bit=None` the bits that have few faults each.

    The cumulative fractions include all the candidates that rank higher.
    """

    site: FaultSite
    bit: int | None
    group: FaultGroup
    bit_count: int
    cumulative_bits: float
    cumulative_sdc1: float


class FailureRates(NamedTuple):
    """Failures per 10⁹ hours. A silent failure is one that the hardware does not report."""

    fit: Rate
    silent_fit: float

    @property
    def mtbf_hours(self) -> float | None:
        return FIT_HOURS / self.fit.value if self.fit.value else None


@dataclass(frozen=True, eq=False, kw_only=True)
class CampaignStatistics:
    """`outcomes` has an OUTCOME for each fault, and `metric` is the fault-free mean per sample."""

    sites: Sequence[FaultSite]
    fault_list: FaultList
    outcomes: np.ndarray
    confidence: float
    metric: float

    @cached_property
    def sample_counts(self) -> dict[str, np.ndarray]:
        """For each of RATE_NAMES, each fault's number of samples with that outcome."""
        counts = {name: self.outcomes[name] for name in RATE_NAMES[1:]}
        return {"masked": self.outcomes["samples"] - sum(counts.values()), **counts}

    @cached_property
    def total(self) -> FaultGroup:
        return self.group_by()[0]

    @property
    def bit_count(self) -> int:
        """The stored bits at the sites that were struck."""
        populations = zip(self.sites, self.fault_list.populations, strict=True)
        return sum(
            site.bit_count for site, count in populations if count and site.target != "spike"
        )

    def group_by(self, *keys: str) -> list[FaultGroup]:
        """The groups that share a layer, node, target, bit or kind, in the network's order."""
        return self._group_by_columns({key: self._encode_column(key) for key in keys})

    @cached_property
    def ranking(self) -> list[HardeningCandidate]:
        """The bit positions that have enough faults to be ranked, the most critical first."""
        faults = self.fault_list.faults
        positions = faults["site"].astype(np.int64) * _MAX_WORD_BITS + faults["bit"]
        is_sparse = np.bincount(positions)[positions] < MIN_RANKED_FAULTS
        bit_codes = np.where(is_sparse, _MAX_WORD_BITS, faults["bit"])
        groups = self._group_by_columns(
            {
                "site": (range(len(self.sites)), faults["site"]),
                "bit": (range(_MAX_WORD_BITS + 1), bit_codes),
            }
        )
        sparse_bits = np.bincount(
            np.unique(positions[is_sparse]) // _MAX_WORD_BITS, minlength=len(self.sites)
        )
        rows = []
        for group in sorted(groups, key=lambda group: -group.critical):
            number, bit = int(group.key["site"]), int(group.key["bit"])
            site, is_pooled = self.sites[number], bit == _MAX_WORD_BITS
            if group.fault_count >= MIN_RANKED_FAULTS and site.target not in OVERHEAD_TARGETS:
                bit_count = site.size * (int(sparse_bits[number]) if is_pooled else 1)
                rows.append((site, None if is_pooled else bit, group, bit_count))
        bits = np.cumsum([bit_count for *_, bit_count in rows])
        sdc1_sums = np.cumsum([group.sdc1.value * group.population for _, _, group, _ in rows])
        return [
            HardeningCandidate(
                *row, float(bits[rank] / bits[-1]), float(sdc1_sums[rank] / (sdc1_sums[-1] or 1))
            )
            for rank, row in enumerate(rows)
        ]

    def compute_failure_rates(self, fit_per_mbit: float) -> FailureRates | None:
        """A failure is a flip after which any sample gets a wrong class, or the core hangs.

        None if the faults include no flip of a stored bit.
        """
        faults, outcomes = self.fault_list.faults, self.outcomes
        is_stored = np.array([site.target != "spike" for site in self.sites])
        is_upset = (faults["kind"] == FLIP) & is_stored[faults["site"]]
        if not is_upset.any():
            return None
        populations = np.array([site.bit_count for site in self.sites])
        upsets = FaultList(faults[is_upset], populations)
        fails = (outcomes["sdc1"] + outcomes["hang"] > 0)[is_upset]
        is_silent = fails & ~outcomes["detected"][is_upset]
        sample = _StratifiedSample(upsets, np.zeros(len(fails), np.int64), self.confidence)
        upset_fit = fit_per_mbit * float(sample.populations[0]) / BITS_PER_MBIT
        [failure] = sample.estimate_rates(fails.astype(float))
        silent_fit = upset_fit * float(sample.estimate_means(is_silent)[0])
        return FailureRates(Rate(*(upset_fit * bound for bound in failure)), silent_fit)

    def _encode_column(self, key: str) -> tuple[Sequence, np.ndarray]:
        """The labels of `key`, and each fault's index among them."""
        faults = self.fault_list.faults
        if key in ("bit", "kind"):
            return range(_MAX_WORD_BITS) if key == "bit" else KINDS, faults[key]
        names = [getattr(site, key) for site in self.sites]
        labels = list(dict.fromkeys(names))
        return labels, np.array([labels.index(name) for name in names])[faults["site"]]

    def _group_by_columns(
        self, columns: dict[str, tuple[Sequence, np.ndarray]]
    ) -> list[FaultGroup]:
        codes, outcomes = np.zeros(len(self.outcomes), np.int64), self.outcomes
        for labels, column in columns.values():
            codes = codes * len(labels) + column
        _, examples, groups = np.unique(codes, return_index=True, return_inverse=True)
        sample = _StratifiedSample(self.fault_list, groups, self.confidence)
        # Only upsets in RTL can hang the core, so the other faults leave no uncertainty about it.
        is_state = np.array([site.is_state for site in self.sites])[self.fault_list.faults["site"]]
        rates = {
            name: sample.estimate_rates(counts / outcomes["samples"], is_state | (name != "hang"))
            for name, counts in self.sample_counts.items()
        }
        detected, corrected = (
            sample.estimate_means(outcomes[n]) for n in ("detected", "corrected")
        )
        metrics = self.metric + sample.estimate_means(
            outcomes["metric_change"] / outcomes["samples"]
        )
        return [
            FaultGroup(
                key={key: labels[column[example]] for key, (labels, column) in columns.items()},
                fault_count=int(sample.sizes[number]),
                population=float(sample.populations[number]),
                **{name: rates[name][number] for name in RATE_NAMES},
                detected=float(detected[number]),
                corrected=float(corrected[number]),
                metric=max(float(metrics[number]), 0),
            )
            for number, example in enumerate(examples)
        ]


class _StratifiedSample:
    """A sample of faults, stratified by site. `groups` gives each fault's group number."""

    def __init__(self, fault_list: FaultList, groups: np.ndarray, confidence: float) -> None:
        self._groups, self._weights = groups, fault_list.weights
        self.sizes = np.bincount(groups)
        self.populations = np.bincount(groups, self._weights)
        sites, site_sizes = fault_list.faults["site"], fault_list.sample_sizes
        strata, self._strata = np.unique(groups * len(site_sizes) + sites, return_inverse=True)
        self._stratum_groups, stratum_sites = np.divmod(strata, len(site_sizes))
        self._stratum_sizes = site_sizes[stratum_sites]
        finite_corrections = np.sqrt((1 - 1 / self._weights).clip(min=0))
        self._leverages = self._weights / self.populations[groups] * finite_corrections
        self._quantile = (1 + confidence) / 2

    def estimate_means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._groups, self._weights * values) / self.populations

    def estimate_rates(self, values: np.ndarray, can_vary: np.ndarray | bool = True) -> list[Rate]:
        """`can_vary` is False for the faults whose value is certain, whichever were drawn."""
        means, leverages = self.estimate_means(values).clip(0, 1), self._leverages * can_vary
        low = np.minimum(1 - self._estimate_upper_limits(1 - values, 1 - means, leverages), means)
        high = np.maximum(self._estimate_upper_limits(values, means, leverages), means)
        is_exact = np.bincount(self._groups, leverages) == 0
        columns = means, np.where(is_exact, means, low), np.where(is_exact, means, high)
        return [Rate(*row) for row in np.transpose(columns).tolist()]

    def _estimate_upper_limits(
        self, values: np.ndarray, means: np.ndarray, leverages: np.ndarray
    ) -> np.ndarray:
        """A few faults cause most of the corruption, so a normal interval would be too narrow.

        As in Fay and Feuer's interval, the limit allows for one more fault as bad as the worst
        one observed, or as the worst possible if all were alike. Its distribution is a beta.
        """
        groups = self._groups
        deviations = (values - means[groups]) * leverages
        sums, squares = (np.bincount(self._strata, deviations**power) for power in (1, 2))
        sizes = self._stratum_sizes
        variances = (squares - sums**2 / sizes).clip(min=0) * sizes / (sizes - 1).clip(min=1)
        worst_observed, worst_possible = np.zeros((2, len(means)))
        np.maximum.at(worst_observed, groups, deviations)
        np.maximum.at(worst_possible, groups, (1 - means[groups]) * leverages)
        allowance = np.where(worst_observed > 1e-15, worst_observed, worst_possible)
        degrees_of_freedom = (self.sizes - 1).clip(min=1)
        widening = special.stdtrit(degrees_of_freedom, self._quantile) / special.ndtri(
            self._quantile
        )
        variance = np.bincount(self._stratum_groups, variances) * widening**2 + allowance**2
        centre = means + allowance
        with np.errstate(divide="ignore", invalid="ignore"):
            trials = centre * (1 - centre) / variance - 1
            limits = special.betaincinv(centre * trials, (1 - centre) * trials, self._quantile)
        return np.nan_to_num(limits, nan=1)

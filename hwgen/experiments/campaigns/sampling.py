"""Drawing a fault list: the statistical sample size, allocated to the sites."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.faults import FAULT, KINDS, MAX_FAULTS, NEURON_KINDS, PERMANENT
from hwgen.experiments.campaigns.sites import FaultSite

# However small a site is, it gets the sample size of this multiple of the margin.
_SITE_MARGIN_FACTOR = 10
# An upset in RTL takes thousands of times longer, so a state site gets a wider margin.
_STATE_MARGIN_FACTOR = 20
_MIN_FAULTS_PER_SITE = 12
# Each bit position is ranked, so each needs a sample of its own.
MIN_FAULTS_PER_BIT = 12
# The last layer's faults head the ranking and cost the least, so a site there is run exhaustively
# if that takes at most this multiple of its sample size.
_LAST_LAYER_FACTOR = 8


@dataclass(frozen=True, eq=False)
class FaultList:
    """Faults, and for each site the size of the population that its faults represent."""

    faults: np.ndarray
    populations: np.ndarray

    @property
    def sample_sizes(self) -> np.ndarray:
        return np.bincount(self.faults["site"], minlength=len(self.populations))

    @property
    def weights(self) -> np.ndarray:
        """How many faults of the population each listed fault represents."""
        return (self.populations / self.sample_sizes.clip(min=1))[self.faults["site"]]


def compute_sample_size(population: int, margin: float, confidence: float) -> int:
    """Leveugle et al.'s n = N / (1 + e²·(N − 1) / (t²·p·(1 − p))), at the worst case p = 0.5."""
    critical_value = NormalDist().inv_cdf((1 + confidence) / 2)
    return math.ceil(population / (1 + margin**2 * (population - 1) / (critical_value**2 / 4)))


def draw_faults(
    sites: Sequence[FaultSite],
    targets: Collection[str],
    kinds: Collection[str],
    *,
    margin: float = 0.01,
    confidence: float = 0.99,
    step: int = PERMANENT,
    seed: int = 0,
    min_faults_per_bit: int = MIN_FAULTS_PER_BIT,
    cycle_count: int = 1,
) -> FaultList:
    """A sample of the faults of `kinds` at `targets`. A margin of 0 selects them all.

    An upset at a state site gets a random cycle below `cycle_count`.
    """
    site_kinds = [_list_kinds(site, kinds) if site.target in targets else [] for site in sites]
    populations = [site.bit_count * len(k) for site, k in zip(sites, site_kinds, strict=True)]
    if not (total := sum(populations)):
        raise HwgenError(
            f"no fault of kind={','.join(kinds)} applies to the selected targets: dead and "
            "saturated need the target spike, and state in RTL takes only flip"
        )
    total_size = compute_sample_size(total, margin, confidence)
    last_layer = next((site.layer for site in reversed(sites) if not site.is_state), None)
    counts = []
    for site, population in zip(sites, populations, strict=True):
        site_margin = margin * (_STATE_MARGIN_FACTOR if site.is_state else _SITE_MARGIN_FACTOR)
        site_size = population and compute_sample_size(population, min(site_margin, 1), confidence)
        count = max(site_size, _MIN_FAULTS_PER_SITE, min_faults_per_bit * site.bits)
        if not site.is_state:
            count = max(count, -(-total_size * population // total))
            if site.layer == last_layer and population <= site_size * _LAST_LAYER_FACTOR:
                count = population
        counts.append(min(count, population))
    if sum(counts) > MAX_FAULTS:
        raise HwgenError(
            f"margin={margin} selects {sum(counts):,} faults, above the limit of {MAX_FAULTS:,}; "
            "give a wider margin or fewer targets"
        )
    samples = []
    for number, site in enumerate(sites):
        if counts[number]:
            rng = np.random.default_rng([seed, number])
            faults = _draw_site_faults(site, site_kinds[number], counts[number], rng)
            faults["site"] = number
            faults["step"] = rng.integers(cycle_count, size=len(faults)) if site.is_state else step
            samples.append(faults)
    return FaultList(np.concatenate(samples), np.array(populations))


def _list_kinds(site: FaultSite, kinds: Collection[str]) -> list[int]:
    applicable = [kind for kind in kinds if site.target == "spike" or kind not in NEURON_KINDS]
    if site.is_state:
        applicable = [kind for kind in kinds if kind == "flip"]
    return [number for number, kind in enumerate(KINDS) if kind in applicable]


def _draw_site_faults(
    site: FaultSite, kinds: list[int], count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` distinct faults, spread evenly over the bits and kinds, which differ the most."""
    stratum_count = site.bits * len(kinds)
    # The remainder is dealt to every bit once before any bit gets a second.
    rounds = rng.permuted(np.tile(np.arange(len(kinds))[:, None], site.bits), axis=0)
    order = (rounds * site.bits + rng.permutation(site.bits)).ravel()
    sizes = np.full(stratum_count, count // stratum_count)
    sizes[order[: count % stratum_count]] += 1
    faults = np.zeros(count, FAULT)
    kind_indices, faults["bit"] = np.divmod(np.repeat(np.arange(stratum_count), sizes), site.bits)
    faults["kind"] = np.array(kinds)[kind_indices]
    faults["index"] = np.concatenate([rng.choice(site.size, size, replace=False) for size in sizes])
    return np.sort(faults, order=["index", "bit", "kind"])

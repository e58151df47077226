"""Each fault's outcome, and what a design's protection makes of it."""

from collections.abc import Sequence

import numpy as np

from hwgen.experiments.campaigns.faults import FLIP, PERMANENT, compute_words, group_by_site
from hwgen.experiments.campaigns.sites import FaultSite

# `sdc`, `sdc1` and `hang` count samples, of the `samples` that the fault was run on.
# `metric_change` is the change in the sum of the samples' metric. `detected` and `corrected` say
# what the hardware reports.
OUTCOME = np.dtype(
    [
        ("samples", "i4"),
        ("sdc", "i4"),
        ("sdc1", "i4"),
        ("hang", "i4"),
        ("metric_change", "f8"),
        ("detected", "?"),
        ("corrected", "?"),
    ]
)


def predict_protection(
    sites: Sequence[FaultSite], faults: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which faults in memories the hardware reports as errors, and which it corrects."""
    detected, corrected = np.zeros((2, len(faults)), bool)
    for site, members in group_by_site(sites, faults):
        if site.protection == "none":
            continue
        site_faults, is_error = faults[members], np.ones(len(members), bool)
        if site.read_words is not None:
            is_error = np.not_equal(*compute_words(site, site_faults))
        if site.protection != "correct":
            detected[members] = is_error
        if site.protection == "correct":
            corrected[members] = is_error
        elif site.protection == "scrub":
            # A scrubber rewrites the cell, which corrects an upset and not a stuck cell.
            corrected[members] = (site_faults["kind"] == FLIP) & (site_faults["step"] == PERMANENT)
    return detected, corrected


def apply_protection(
    sites: Sequence[FaultSite], faults: np.ndarray, unprotected: np.ndarray
) -> np.ndarray:
    """The outcomes with the sites' protection. A corrected fault changes no delivered result."""
    outcomes = unprotected.copy()
    outcomes["detected"], outcomes["corrected"] = predict_protection(sites, faults)
    for field in ("sdc", "sdc1", "metric_change"):
        outcomes[field][outcomes["corrected"]] = 0
    return outcomes

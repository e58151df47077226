"""Faults as rows of plain data, and their effect on a value."""

from collections.abc import Iterator, Sequence

import numpy as np

from hwgen.experiments.campaigns.sites import FaultSite

BIT_KINDS = ("stuck-at-0", "stuck-at-1", "flip")
# A dead neuron never fires, and a saturated one fires on every step.
NEURON_KINDS = ("dead", "saturated")
KINDS = BIT_KINDS + NEURON_KINDS
FLIP = KINDS.index("flip")
PERMANENT = -1
MAX_FAULTS = 10_000_000

# `site` indexes the design's sites, `index` the site's words in C order, and `kind` KINDS. For
# state that is struck in RTL, `step` is the clock cycle of the upset.
FAULT = np.dtype([("site", "i4"), ("index", "i4"), ("bit", "i1"), ("kind", "i1"), ("step", "i4")])

_CLEARS_BIT = np.array([kind != "flip" for kind in KINDS])
_INVERTS_BIT = np.array([kind not in ("stuck-at-0", "dead") for kind in KINDS])


def group_by_site(
    sites: Sequence[FaultSite], faults: np.ndarray
) -> Iterator[tuple[FaultSite, np.ndarray]]:
    """Each site that has faults, with their indices in `faults`."""
    for number in np.unique(faults["site"]):
        yield sites[number], np.flatnonzero(faults["site"] == number)


def compute_masks(site: FaultSite, faults: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(keep, flip): a fault turns `word` into `word & keep ^ flip`.

    The masks of a sign bit extend to the top, so a word in a wider integer stays sign-extended.
    """
    bit = faults["bit"].astype(np.int64)
    mask = np.where((bit == site.bits - 1) & site.signed, -1, 1) << bit
    mask = np.where(faults["kind"] >= len(BIT_KINDS), (1 << site.bits) - 1, mask)
    return ~(mask * _CLEARS_BIT[faults["kind"]]), mask * _INVERTS_BIT[faults["kind"]]


def compute_words(site: FaultSite, faults: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fault-free and the faulty word of each fault at a site that has `read_words`."""
    assert site.read_words is not None
    original = site.read_words(faults["index"])
    keep, flip = compute_masks(site, faults)
    if original.dtype == np.float32:
        return original, (original.view(np.uint32) & keep ^ flip).astype(np.uint32).view(np.float32)
    original = original.astype(np.int64)
    return original, original & keep ^ flip


def compute_values(site: FaultSite, faults: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fault-free and the faulty value that the arithmetic uses, in 64 bits."""
    original, faulty = compute_words(site, faults)
    if decode := site.decode_words:
        original, faulty = decode(faults["index"], original), decode(faults["index"], faulty)
    wide_type = np.float64 if original.dtype == np.float32 else np.int64
    with np.errstate(invalid="ignore"):  # a fault can make a signalling NaN
        return original.astype(wide_type), faulty.astype(wide_type)


def describe_fault(sites: Sequence[FaultSite], fault: np.ndarray) -> str:
    site = sites[int(fault["site"])]
    timing = "" if fault["step"] == PERMANENT else f" on step {fault['step']}"
    location = f"{site.node} {site.target_name} {fault['index']}, bit {fault['bit']}"
    return f"{KINDS[fault['kind']]} at {location}{timing}"

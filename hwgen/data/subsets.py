"""Stratified subsets and hold-out splits. All are deterministic."""

import numpy as np

from hwgen.data.dataset import infer_task


def select_subset(y: np.ndarray, count: int | None) -> np.ndarray:
    """The sorted indices of `count` samples that represent the labels or targets `y`.

    Each class keeps its proportion, and has at least one sample if `count` allows.
    """
    if count is None or count >= len(y):
        return np.arange(len(y))
    strata = _get_strata(y)
    order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
    if count < len(sizes):
        return np.sort(order[(2 * np.arange(count) + 1) * len(y) // max(2 * count, 1)])
    quotas = np.maximum(sizes * count // len(y), 1)
    while difference := count - quotas.sum():
        shortfalls = sizes * count / len(y) - quotas
        if difference > 0:
            quotas[np.argsort(-shortfalls, kind="stable")[:difference]] += 1
        else:
            quotas[np.where(quotas > 1, shortfalls, np.inf).argmin()] -= 1
    members = np.split(order, np.cumsum(sizes)[:-1])
    parts = (m[spread_indices(len(m), quota)] for m, quota in zip(members, quotas, strict=True))
    return np.sort(np.concatenate(list(parts)))


def select_unlabelled_subset(total: int, count: int | None) -> np.ndarray:
    """One random index from each of `count` equal runs, which suits sorted and cyclic orders."""
    edges = np.append(spread_indices(total, count), total)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def spread_indices(total: int, count: int | None) -> np.ndarray:
    """Up to `count` evenly spaced indices below `total`."""
    count = total if count is None else min(total, count)
    return np.arange(count) * total // max(count, 1)


def select_test_samples(keys: np.ndarray, y: np.ndarray, test_fraction: float) -> np.ndarray:
    """Boolean [sample]: a random `test_fraction` of each class, which keeps a training sample.

    The draw is over the sorted [sample, key] `keys`, so it depends on neither the order of the
    samples nor the scale or offset of a key.
    """
    random, strata = np.random.default_rng(0), _get_strata(y)
    order = np.lexsort(keys.T[::-1])
    order = order[np.argsort(strata[order], kind="stable")]
    sizes = np.bincount(strata)
    is_test = np.zeros(len(y), bool)
    # Classes too small to split one by one are regression targets, or nearly so.
    groups = np.split(order, np.cumsum(sizes)[:-1]) if np.median(sizes) >= 2 else [order]
    for members in groups:
        test_count = min(max(round(len(members) * test_fraction), 1), len(members) - 1)
        is_test[random.choice(members, test_count, replace=False)] = True
    return is_test


def _get_strata(y: np.ndarray) -> np.ndarray:
    """Each sample's class index, or the rank of its first regression target."""
    if y.ndim > 1:
        y = y.reshape(len(y), -1)
        y = y[:, 0] if y.shape[1] == 1 or infer_task(y) == "regression" else y.argmax(axis=1)
    return np.unique(y, return_inverse=True)[1]

"""The accuracy of class scores, and the error of regression values."""

from dataclasses import dataclass

import numpy as np

from hwgen_host.pipeline.decoder import Decoder


@dataclass(frozen=True)
class Metrics:
    """`accuracy` for classification; the other three for regression.

    `rmse` and `mae` are in the targets' units, over all targets. `r2` is the coefficient of
    determination, averaged over the targets that vary.
    """

    accuracy: float | None = None
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None


def compute_metrics(decoder: Decoder, scores: np.ndarray, y: np.ndarray) -> Metrics:
    """`y` holds class indices or [sample, target] values, as `decoder.index_labels` returns."""
    if not decoder.is_regression:
        return Metrics(accuracy=float(np.mean(scores.argmax(axis=1) == y)))
    targets = np.asarray(y, np.float64).reshape(scores.shape)
    errors, variances = scores - targets, targets.var(axis=0)
    unexplained = np.square(errors).mean(axis=0)[variances > 0] / variances[variances > 0]
    return Metrics(
        rmse=float(np.sqrt(np.square(errors).mean())),
        mae=float(np.abs(errors).mean()),
        r2=float(1 - unexplained.mean()) if unexplained.size else None,
    )

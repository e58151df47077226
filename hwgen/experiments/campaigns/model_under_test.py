"""A model's encoder and decoder, and the rule that turns its scores into outcomes."""

from dataclasses import dataclass, replace

import numpy as np

from hwgen.experiments.campaigns.simulator import kernels
from hwgen.network.graph import Network
from hwgen.network.nodes import Guard, Neuron
from hwgen_host.pipeline import Pipeline

# Non-critical SDC, SDC-1, and the change in the metric.
OUTCOME_COLUMNS = 3
# The squared error of a prediction that is not finite.
_MAX_ERROR = float(np.finfo(np.float32).max) ** 2


@dataclass(frozen=True, eq=False)
class ModelUnderTest:
    """A sample's metric is 1 for a correct class and else 0, or its mean squared error.

    Only a regression model has a `tolerance`: a prediction that moves further counts as SDC-1.
    """

    network: Network
    pipeline: Pipeline
    tolerance: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.tolerance is not None

    @property
    def applies_softmax(self) -> bool:
        """A non-spiking float32 network is scored by its probabilities, as in the thesis."""
        neurons = (node for node in self.network.nodes if isinstance(node, Neuron))
        is_spiking = any(node.emits == "spikes" for node in neurons)
        return self.network.is_float and not is_spiking and not self.is_regression

    def encode(self, samples: np.ndarray) -> np.ndarray:
        codes = self.pipeline.encode(samples)
        return codes * np.float32(self.pipeline.input_unit) if self.network.is_float else codes

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        # Faults in a float's exponent make infinities and NaNs, which count as SDC-1.
        with np.errstate(all="ignore"):
            scores = self.pipeline.decode(outputs)
            if self.applies_softmax:
                # With the classes first, each sum runs in one order whatever the batch size.
                logits = np.ascontiguousarray(scores.T)
                exponentials = np.exp(logits - logits.max(axis=0))
                scores = (exponentials / sum(exponentials)).T
        return np.ascontiguousarray(scores)

    def sum_metric(self, scores: np.ndarray, targets: np.ndarray) -> float:
        if self.is_regression:
            return float(_compute_squared_errors(scores, targets).sum())
        return float((scores.argmax(axis=1) == targets).sum())

    def compare_scores(
        self, scores: np.ndarray, samples: np.ndarray, expected: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """The outcome of each row of `scores` against the fault-free row `expected[samples]`."""
        if self.tolerance is not None:
            expected, targets = expected[samples], targets[samples]
            with np.errstate(all="ignore"):
                deviations = np.abs(scores - expected).max(axis=1)
                is_tolerable = deviations <= self.tolerance  # False for NaN
                errors = [_compute_squared_errors(values, targets) for values in (scores, expected)]
            change = np.nan_to_num(errors[0] - errors[1], nan=_MAX_ERROR, posinf=_MAX_ERROR)
            return np.column_stack([is_tolerable & (deviations > 0), ~is_tolerable, change])
        outcomes = np.empty((len(scores), OUTCOME_COLUMNS))
        kernels.classify_scores(scores, samples, expected, targets.astype(np.int64), outcomes)
        return outcomes


def remove_output_relu(network: Network) -> Network:
    """The twin of a layer that counts spikes gives its sums to the softmax, as in the thesis."""
    last = network.by_name[network.output]
    if not (isinstance(last, Guard) and np.isinf(last.high).all() and not last.low.any()):
        return network
    return replace(
        network, nodes=tuple(n for n in network.nodes if n is not last), output=last.source
    )


def _compute_squared_errors(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.square(predictions.astype(np.float64) - targets).mean(axis=1)

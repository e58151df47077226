"""Choosing a layer's fault-free weights so that they cancel the error of its stuck ones.

Inputs are correlated, so the error of a stuck weight can be moved onto other weights of its neuron.
For target weights T, the solver minimises the variance of ((V − z) / s − T)·x over the weights V as
read, a zero point z and a scale s. The inputs' moments give that variance, and ADMM holds the
constraints: stuck bits, and the range of a weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hwgen.network.nodes import get_integer_range

_ITERATIONS = 40
_PENALTY = 0.5
_RELAXATION = 1.6
_SCALES = (0.7, 1.4, 2.0, 2.8, 4.0)
# The largest standard deviation of the scaled weights, as a fraction of full scale.
_MAX_SPREAD = 0.45
_SEARCH_ROWS = 32
_BOOST_ITERATIONS = 2
_MAX_BOOST = 4.0
_ZERO_POINT_ITERATIONS = 8
# Keeps the solution from relying on directions that the calibration data hardly covered.
_RIDGE = 0.01


@dataclass(frozen=True, eq=False)
class ErrorMetric:
    """The quadratic form `factorᵀ · factor + diag(diagonal)` on a row of weights."""

    factor: np.ndarray
    diagonal: np.ndarray

    @staticmethod
    def from_moments(
        deviation: np.ndarray, components: np.ndarray, mean: np.ndarray | None
    ) -> "ErrorMetric":
        """With `mean`, a constant error counts too, for a layer with no offset to cancel it."""
        factor = components * deviation
        residual = (deviation**2 - (factor**2).sum(axis=0)).clip(min=0)
        ridge = _RIDGE * (deviation**2 + (np.mean(deviation**2) or 1))
        return ErrorMetric(factor if mean is None else np.vstack([factor, mean]), residual + ridge)

    def create_filter(self, penalty: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The function rows · diag(`penalty`) · (factorᵀ · factor + diag(`penalty`))⁻¹.

        It removes from each row the directions in which the inputs vary most.
        """
        # Woodbury's identity inverts only a matrix of the factor's rank.
        weighted = self.factor / penalty
        capacitance = np.eye(len(weighted), dtype=np.float32) + weighted @ self.factor.T
        correction = np.linalg.solve(capacitance, weighted)
        return lambda rows: rows - (rows @ self.factor.T) @ correction

    def multiply_rows(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The inner product of each row of `left` with the same row of `right`."""
        low_rank = ((left @ self.factor.T) * (right @ self.factor.T)).sum(axis=1)
        return low_rank + (left * right) @ self.diagonal


@dataclass(frozen=True, eq=False)
class WeightProblem:
    """Arrays are [output, input], but for `bound` and `zero_point`, which are [output, 1]."""

    target: np.ndarray
    stuck_mask: np.ndarray
    stuck_value: np.ndarray
    bits: int
    bound: np.ndarray  # of a weight's magnitude, as read
    zero_point: np.ndarray  # the starting value
    is_zero_point_fixed: np.ndarray

    def select_rows(self, rows: slice) -> "WeightProblem":
        arrays = {key: value[rows] for key, value in vars(self).items() if key != "bits"}
        return replace(self, **arrays)


@dataclass(frozen=True, eq=False)
class WeightSolution:
    """`factor · (weights − zero_point)` approximates the target, with the relative `error`."""

    weights: np.ndarray
    zero_point: np.ndarray
    factor: np.ndarray
    error: float

    @property
    def effective_weights(self) -> np.ndarray:
        return self.factor[:, None] * (self.weights - self.zero_point[:, None])


def solve_weights(
    problem: WeightProblem, metric: ErrorMetric, *, can_rescale: bool
) -> WeightSolution:
    """Without `can_rescale` the solution's factor is 1."""
    solver = _Solver(metric, can_rescale)
    subset = problem.select_rows(slice(None, None, -(-len(problem.target) // _SEARCH_ROWS)))
    # A larger scale makes stuck weights matter less, but clips more of the fault-free ones.
    spread = float(problem.target.std() / problem.bound.mean().clip(min=1))
    scales = [scale for scale in _SCALES if can_rescale and scale * spread < _MAX_SPREAD]
    _, scale, boost = min(solver.remove_bias(subset, scale) for scale in {1.0, *scales})
    return solver.solve(problem, scale, boost)


def find_nearest_code(
    values: np.ndarray, stuck_mask: np.ndarray, stuck_value: np.ndarray, bits: int, *, signed: bool
) -> np.ndarray:
    """The `bits`-bit integers nearest to `values` that agree with the stuck bits."""
    low, high = get_integer_range(bits, signed=signed)
    # In offset binary the order of the codes is the order of their bit patterns.
    all_bits = high - low
    targets = np.rint(values).astype(np.int64).clip(low, high) - low
    free = ~stuck_mask.astype(np.int64) & all_bits
    smallest = (stuck_value.astype(np.int64) ^ -low) & all_bits & ~free
    below = smallest.copy()
    for bit in reversed(range(bits)):
        candidate = below | free & 1 << bit
        np.copyto(below, candidate, where=candidate <= targets)
    above = ((below | ~free) + 1) & free | smallest
    return np.where(np.abs(above - targets) < np.abs(below - targets), above, below) + low


class _Projection:
    """Moves weights to the nearest values that their cells can read as."""

    def __init__(self, problem: WeightProblem) -> None:
        self._bits, self._bound = problem.bits, problem.bound.astype(np.float32)
        is_stuck = problem.stuck_mask == -1
        stuck_value = problem.stuck_value.clip(-problem.bound - 1, problem.bound)
        self._low = np.where(is_stuck, stuck_value, -self._bound - 1).astype(np.float32)
        self._high = np.where(is_stuck, stuck_value, self._bound).astype(np.float32)
        self._partial = np.nonzero((problem.stuck_mask != 0) & ~is_stuck)
        self._partial_faults = problem.stuck_mask[self._partial], problem.stuck_value[self._partial]

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        projected = np.minimum(np.maximum(weights, self._low), self._high)
        projected[self._partial] = find_nearest_code(
            projected[self._partial], *self._partial_faults, self._bits, signed=True
        )
        return projected


class _Solver:
    """Stuck weights attenuate the minor directions of the target, in which nothing cancels them.

    That error is the same in every neuron, so the next layer cannot average it out. `boost`
    amplifies those directions beforehand.
    """

    def __init__(self, metric: ErrorMetric, can_rescale: bool) -> None:
        self._metric, self._can_rescale = metric, can_rescale
        penalty = _PENALTY * (metric.diagonal + 0.2 * (metric.factor**2).sum(axis=0))
        self._step_size = penalty / (metric.diagonal + penalty)
        self._filter_step = metric.create_filter(metric.diagonal + penalty)
        self._keep_minor = metric.create_filter(metric.diagonal)

    def remove_bias(self, problem: WeightProblem, scale: float) -> tuple[float, float, float]:
        """The error at `scale`, that scale, and the boost that leaves no attenuation."""
        minor, boost = self._keep_minor(problem.target) * self._metric.diagonal, 1.0
        expected = float((minor * problem.target).sum())
        for _ in range(_BOOST_ITERATIONS):
            gain = float((minor * self.solve(problem, scale, boost).effective_weights).sum())
            boost = min(boost * expected / gain, _MAX_BOOST) if gain > 0 else boost
        return self.solve(problem, scale, boost).error, scale, boost

    def solve(self, problem: WeightProblem, scale: float, boost: float) -> WeightSolution:
        metric, project = self._metric, _Projection(problem)
        boosted = problem.target + np.float32(boost - 1) * self._keep_minor(problem.target)
        zero_point = _fit_zero_point(problem, metric, boosted * np.float32(scale), project)
        target = boosted * np.float32(scale) + zero_point
        feasible, dual = project(target), np.zeros_like(target)
        for _ in range(_ITERATIONS):
            unconstrained = target + self._filter_step((feasible - dual - target) * self._step_size)
            dual += _RELAXATION * unconstrained + (1 - _RELAXATION) * feasible
            feasible = project(dual)
            dual -= feasible

        weights = np.rint(feasible)
        centred = weights - zero_point
        target_variance = metric.multiply_rows(problem.target, problem.target)
        factor = np.ones(len(weights), np.float32)
        if self._can_rescale:
            # Least squares would shrink the sums, and lower the firing rates of the layer.
            variance = metric.multiply_rows(centred, centred)
            factor = np.sqrt(target_variance / np.where(variance > 0, variance, np.inf))
        residual = factor[:, None] * centred - problem.target
        error = float(metric.multiply_rows(residual, residual).sum() / (target_variance.sum() or 1))
        return WeightSolution(weights, zero_point[:, 0], factor, error)


def _fit_zero_point(
    problem: WeightProblem, metric: ErrorMetric, scaled: np.ndarray, project: _Projection
) -> np.ndarray:
    """The zero point that leaves the least error to move onto the fault-free weights."""
    zero_point = problem.zero_point.astype(np.float32)
    for _ in range(_ZERO_POINT_ITERATIONS):
        target = scaled + zero_point
        error = project(target) - target
        curvature = (error != 0) @ metric.diagonal
        step = error @ metric.diagonal / np.where(curvature > 0, curvature, 1)
        zero_point = zero_point + step[:, None] * ~problem.is_zero_point_fixed
    return np.rint(zero_point).clip(*get_integer_range(problem.bits))

"""The decoder: the network's output on each step to one score per class or regression target."""

import math
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.pipeline.fixed_point import (
    WEIGHT_FRACTION_BITS,
    EntropyArithmetic,
    create_entropy_arithmetic,
)
from hwgen_host.pipeline.stage import Stage, load_kernels, store_as

DecoderKind = Literal["entropy", "sum", "mean", "max", "last", "softmax"]
Activation = Literal["none", "softmax", "log_softmax"]
Arithmetic = Literal["float", "integer"]
Task = Literal["classification", "regression"]
Labels = tuple[int, ...] | tuple[str, ...]

_MAX_EXACT_FLOAT32 = 1 << 22


@dataclass(frozen=True, eq=False)
class Decoder(Stage):
    """Reduces the steps of outputs whose integer 1 has the real value `unit`.

    `entropy` weighs each step by softmax(−temperature · entropy), the paper's equation 4, in float
    or integer `arithmetic`. `softmax` is the mean of each step's softmax. Each `population` of
    adjacent outputs is then averaged, and `activation` is applied last. With [class, output]
    `codewords`, a class scores minus its squared distance from the reduced outputs.

    `labels` names each class as the training data did. For regression, the scores are the
    predictions: the reduced outputs times `target_scale`, plus `target_offset`.
    """

    tag = "Decoder"

    kind: DecoderKind = field(default="sum", metadata=store_as("kind"))
    unit: float = field(default=1.0, metadata=store_as("unit"))
    temperature: float = field(default=2.0, metadata=store_as("temperature"))
    codewords: np.ndarray | None = field(default=None, metadata=store_as("codewords"))
    population: int = field(default=1, metadata=store_as("population", optional=True))
    activation: Activation = field(default="none", metadata=store_as("activation", optional=True))
    arithmetic: Arithmetic = field(default="float", metadata=store_as("arithmetic", optional=True))
    labels: Labels | None = field(default=None, metadata=store_as("labels", optional=True))
    task: Task = field(default="classification", metadata=store_as("task", optional=True))
    target_scale: np.ndarray | None = field(
        default=None, metadata=store_as("target_scale", optional=True)
    )
    target_offset: np.ndarray | None = field(
        default=None, metadata=store_as("target_offset", optional=True)
    )

    def __post_init__(self) -> None:
        self._check_choice("kind", DecoderKind)
        self._check_choice("activation", Activation)
        self._check_choice("arithmetic", Arithmetic)
        self._check_choice("task", Task)
        self._check_range("unit", 1e-20, 1e20)
        self._check_range("temperature", 0, 1000)
        self._check_range("population", 1, 1 << 24)
        self._freeze_array("codewords", np.float32)
        self._freeze_array("target_scale", np.float64)
        self._freeze_array("target_offset", np.float64)
        if self.codewords is not None and self.codewords.ndim != 2:
            raise HwgenError(f"codewords must be [class, output], not {self.codewords.shape}")
        if self.labels is not None and len(set(self.labels)) != len(self.labels):
            raise HwgenError(f"labels must be distinct, not {self.labels}")

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @cached_property
    def entropy_arithmetic(self) -> EntropyArithmetic:
        return create_entropy_arithmetic(self.unit, self.temperature)

    @property
    def has_integer_scores(self) -> bool:
        """Whether `decode` of integer outputs is `scale_scores` of `reduce_integers`."""
        is_float = self.kind == "softmax" or (self.kind, self.arithmetic) == ("entropy", "float")
        return not is_float and self.codewords is None

    def count_classes(self, output_shape: tuple[int, ...]) -> int:
        """The number of scores per sample: classes, or regression targets."""
        output_count = math.prod(output_shape)
        if output_count % self.population:
            raise HwgenError(f"population={self.population} must divide {output_count} outputs")
        count = output_count // self.population
        if self.codewords is not None:
            if self.codewords.shape[1] != count:
                raise HwgenError(f"the codewords do not have the network's {count} outputs")
            count = len(self.codewords)
        for name in ("labels", "target_scale", "target_offset"):
            if (values := getattr(self, name)) is not None and np.shape(values) != (count,):
                raise HwgenError(f"{name} has shape {np.shape(values)}, not ({count},)")
        return count

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """[sample, step, ...] outputs as float32 [sample, class] scores."""
        self.count_classes(outputs.shape[2:])
        outputs = outputs.reshape(*outputs.shape[:2], math.prod(outputs.shape[2:]))
        if self.has_integer_scores and outputs.dtype.kind != "f":
            return self.scale_scores(self.reduce_integers(outputs), outputs.shape[1])
        scores = self._sum_populations(self._reduce_floats(outputs)) / self.population
        if self.codewords is not None:
            scores = _score_codewords(scores, self.codewords)
        return self._apply_output_transform(scores)

    def reduce_integers(self, outputs: np.ndarray) -> np.ndarray:
        """The integer scores of [sample, step, output] integers, as an on-chip decoder gives."""
        if self.kind != "entropy":
            return self._sum_populations(self._reduce_steps(outputs))
        # Each further dtype would cost another compilation.
        logits = np.ascontiguousarray(outputs, np.result_type(outputs, np.int32))
        scores = load_kernels().weigh_by_integer_entropy(logits, *self._entropy_constants)
        return self._sum_populations(scores)

    def scale_scores(self, integer_scores: np.ndarray, steps: int) -> np.ndarray:
        """Integer scores as float32 ones, which have the same argmax."""
        divisor = {"mean": steps, "entropy": 1 << WEIGHT_FRACTION_BITS}.get(self.kind, 1)
        unit = np.float64(self.unit) / (divisor * self.population)
        scores = self._apply_output_transform(integer_scores * unit)
        peak = max(int(integer_scores.max(initial=0)), -int(integer_scores.min(initial=0)))
        if not self.is_regression and (peak > _MAX_EXACT_FLOAT32 or self.activation != "none"):
            # Rounding to float32 can tie two different integers; one ulp separates them again.
            winners = integer_scores.argmax(axis=1)
            rows = np.flatnonzero(scores.argmax(axis=1) != winners)
            scores[rows, winners[rows]] = np.nextafter(scores[rows].max(axis=1), np.float32("inf"))
        return scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """Each sample's label, or its regression values. A tie goes to the lowest class."""
        if self.is_regression:
            return scores
        indices = scores.argmax(axis=1)
        return indices if self.labels is None else self._label_array[indices]

    def index_labels(self, labels: np.ndarray, class_count: int | None = None) -> np.ndarray:
        """A data set's `labels` as class indices, or its regression targets as [sample, target].

        A decoder that stores no labels takes indices below `class_count`, numbers from 1 to
        `class_count`, or exactly `class_count` names, which are numbered in sorted order.
        """
        labels = np.asarray(labels)
        if self.is_regression:
            return _check_targets(labels, class_count)
        distinct, inverse = np.unique(to_class_labels(labels), return_inverse=True)
        known = self.labels or infer_labels(distinct, class_count)
        if known is None:
            return distinct[inverse].astype(np.int64)
        indices = {str(label): index for index, label in enumerate(known)}
        if unknown := [label for label in distinct.tolist() if str(label) not in indices]:
            shown = ", ".join(map(repr, known[:12])) + ", ..." * (len(known) > 12)
            raise HwgenError(f"the label {unknown[0]!r} is none of the model's: {shown}")
        return np.array([indices[str(label)] for label in distinct.tolist()], np.int64)[inverse]

    @cached_property
    def _label_array(self) -> np.ndarray:
        return np.array(self.labels)

    @cached_property
    def _entropy_constants(self) -> tuple[tuple[int, ...], ...]:
        return astuple(self.entropy_arithmetic)

    def _reduce_steps(self, outputs: np.ndarray) -> np.ndarray:
        if self.kind == "max":
            return outputs.max(axis=1)
        return outputs[:, -1] if self.kind == "last" else outputs.sum(axis=1)

    def _reduce_floats(self, outputs: np.ndarray) -> np.ndarray:
        unit = np.float64(self.unit)
        if self.kind == "entropy":
            logits = np.multiply(outputs, unit, order="C")
            return load_kernels().weigh_by_entropy(logits, float(self.temperature))
        if self.kind == "softmax":
            return np.exp(_compute_log_softmax(outputs * unit)).mean(axis=1)
        steps = outputs.shape[1] if self.kind == "mean" else 1
        return self._reduce_steps(outputs) * (unit / steps)

    def _sum_populations(self, scores: np.ndarray) -> np.ndarray:
        if self.population == 1:
            return scores
        class_count = scores.shape[1] // self.population
        return scores.reshape(len(scores), class_count, self.population).sum(axis=2)

    def _apply_output_transform(self, scores: np.ndarray) -> np.ndarray:
        if self.activation != "none":
            scores = _compute_log_softmax(scores)
            scores = np.exp(scores) if self.activation == "softmax" else scores
        if self.target_scale is not None:
            scores = scores * self.target_scale
        if self.target_offset is not None:
            scores = scores + self.target_offset
        return scores.astype(np.float32)


def to_class_labels(labels: np.ndarray) -> np.ndarray:
    """[sample] int64 or string labels, from those, a column of them, or one-hot rows."""
    if is_one_hot(labels):
        return labels.argmax(axis=1)
    if labels.ndim < 1 or labels.size != len(labels):
        raise HwgenError(f"labels must be one class per sample, not of shape {labels.shape}")
    labels = labels.reshape(-1)
    if labels.dtype.kind in "US":
        return labels.astype(str)
    if labels.dtype.kind == "f" and not ((labels % 1 == 0) & (np.abs(labels) < 2**53)).all():
        raise HwgenError("class labels must be integers or strings, and these are real numbers")
    return labels.astype(np.int64)


def is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all())


def infer_labels(distinct: np.ndarray, class_count: int | None) -> Labels | None:
    """The labels of a model that stores none, or None if `distinct` are class indices."""
    if distinct.dtype.kind != "U" and distinct.min(initial=0) >= 0:
        if class_count is None or distinct.max(initial=0) < class_count:
            return None
        if distinct[0] >= 1 and distinct[-1] == class_count:
            return tuple(range(1, class_count + 1))
    if len(distinct) != class_count:
        raise HwgenError(
            f"the labels run from {distinct[0].item()!r} to {distinct[-1].item()!r}, and the "
            f"model has only {class_count or 'unnamed'} classes, numbered from 0"
        )
    return tuple(distinct.tolist())


def _check_targets(targets: np.ndarray, target_count: int | None) -> np.ndarray:
    if targets.dtype.kind not in "biuf":
        raise HwgenError(f"regression targets must be numbers, not {targets.dtype}")
    targets = targets.reshape(len(targets), math.prod(targets.shape[1:])).astype(np.float64)
    if target_count not in (None, targets.shape[1]):
        raise HwgenError(f"the model predicts {target_count} targets, not {targets.shape[1]}")
    return targets


def _compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _score_codewords(outputs: np.ndarray, codewords: np.ndarray) -> np.ndarray:
    scores = np.zeros((len(outputs), len(codewords)))
    # One output at a time: a matrix product's order of additions depends on the batch size.
    for output, code in zip(outputs.T, codewords.T, strict=True):
        scores -= (output[:, None] - code) ** 2
    return scores

"""A source network as a float network, with its own results on the calibration samples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hwgen.importers.inputs import NetworkInputs
from hwgen.importers.options import ImportOptions
from hwgen.importers.quantization.observation import Observations, observe_network
from hwgen.network.graph import Network
from hwgen_host.pipeline import Decoder
from hwgen_host.pipeline.decoder import is_one_hot, to_class_labels

# Scores this close to the maximum, relative to their size, are tied but for float32 rounding.
_TIE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class SourceNetwork:
    """`module_scores` are those of a torch module itself; a NIR graph cannot be run by itself."""

    network: Network
    inputs: NetworkInputs
    observations: Observations
    decoder: Decoder
    assumptions: tuple[str, ...] = ()
    module_scores: np.ndarray | None = None

    @staticmethod
    def observe(
        network: Network, inputs: NetworkInputs, decoder: Decoder, assumptions: list[str]
    ) -> "SourceNetwork":
        observations = observe_network(network, inputs.get_float_frames(network))
        return SourceNetwork(network, inputs, observations, decoder, tuple(assumptions))

    @cached_property
    def scores(self) -> np.ndarray:
        if self.module_scores is not None:
            return self.module_scores
        return self.decoder.decode(self.observations.outputs)

    @cached_property
    def classes(self) -> np.ndarray:
        return select_classes(self.scores)

    @cached_property
    def targets(self) -> np.ndarray | None:
        """Each sample's class index, or its regression targets."""
        y = self.inputs.samples.y
        return None if y is None else self.decoder.index_labels(y, self.scores.shape[1])

    @property
    def is_silent(self) -> bool:
        """Whether a layer that never spikes makes the output the same for all samples."""
        outputs = self.observations.outputs
        return bool(self.observations.silent_layers) and bool((outputs == outputs[0]).all())

    def add_assumption(self, text: str) -> "SourceNetwork":
        return replace(self, assumptions=(*self.assumptions, text))

    def fit_decoder(self, options: ImportOptions) -> "SourceNetwork":
        """A copy whose decoder has the task and the population size that the targets show."""
        y, score_count = self.inputs.samples.y, self.scores.shape[1]
        if options.task == "regression" or (
            options.task is None and (self.decoder.is_regression or _is_regression(y, score_count))
        ):
            regression = replace(self, decoder=replace(self.decoder, task="regression"))
            return regression.group_outputs(options.population or 1)
        if options.population or y is None or self.decoder.codewords is not None:
            return self.group_outputs(options.population or 1)
        class_count = len(np.unique(to_class_labels(y)))
        if not 1 < class_count < score_count or score_count % class_count:
            return self
        grouped = self.group_outputs(score_count // class_count)
        is_numbered = to_class_labels(y).dtype.kind != "U"
        if is_numbered and np.sum(grouped.classes == grouped.targets) <= np.sum(
            self.classes == to_class_labels(y)
        ):
            return self
        return grouped.add_assumption(
            f"Each of the {class_count} classes is the mean of {score_count // class_count} "
            "adjacent outputs, as the labels show; set that with population=."
        )

    def group_outputs(self, population: int) -> "SourceNetwork":
        if population == 1:
            return self
        decoder = replace(self.decoder, population=self.decoder.population * population)
        decoder.count_classes(self.observations.outputs.shape[2:])
        scores = self.module_scores
        if scores is not None:
            scores = scores.reshape(len(scores), -1, population).mean(axis=2)
        return replace(self, decoder=decoder, module_scores=scores)


def select_classes(scores: np.ndarray) -> np.ndarray:
    """The argmax of each row. A tie goes to the lowest class, as in the decoder."""
    tolerance = _TIE_TOLERANCE * np.abs(scores).max(axis=1, keepdims=True)
    return (scores >= scores.max(axis=1, keepdims=True) - tolerance).argmax(axis=1)


def _is_regression(y: np.ndarray | None, score_count: int) -> bool:
    if y is None or y.dtype.kind in "US" or is_one_hot(y):
        return score_count == 1
    return score_count == 1 or y.size != len(y) or bool((y % 1).any())

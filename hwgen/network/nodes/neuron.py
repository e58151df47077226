"""The leaky integrate-and-fire neuron."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.nodes.base import Node, Parameter, StepContext, declare_field
from hwgen.network.ranges import FLOAT_BITS, Pair, TensorType, get_integer_range

Reset = Literal["value", "subtract", "none"]
Emission = Literal["spikes", "membrane"]

MAX_SPIKES = 255


@dataclass(frozen=True, eq=False, kw_only=True)
class Neuron(Node):
    """v = saturate((v·decay >> decay_shift) + x), from 0 for each sample; fires at v ≥ threshold.

    A neuron that fires is reset: to `reset_value`, or by a saturating subtraction of the threshold.
    With `late_reset` the reset instead acts on the next step's sum, before it is saturated, as in
    snnTorch. With `emits="membrane"` the output is v before any reset: a leaky readout or a
    synaptic current.

    With `max_spikes` above 1 it fires ⌊v / threshold⌋ spikes, up to that limit, and subtracts the
    threshold for each. A float32 neuron does not saturate; with `strict` it fires at v > threshold.
    """

    tag = "neuron"
    is_time_dependent = True

    membrane_bits: int = declare_field("membrane_bits")
    threshold: Parameter = declare_field("threshold", array=True)
    decay: Parameter = declare_field("decay", 1, array=True)
    decay_shift: int = declare_field("decay_shift", 0)
    reset: Reset = declare_field("reset", "value")
    reset_value: Parameter = declare_field("reset_value", 0, array=True)
    late_reset: bool = declare_field("late_reset", False)
    emits: Emission = declare_field("emits", "spikes")
    max_spikes: int = declare_field("max_spikes", 1)
    strict: bool = declare_field("strict", False)

    def __post_init__(self) -> None:
        self._check_width("membrane_bits", 4, 24)
        self._check_shift("decay_shift", 16)
        self._check_range("max_spikes", 1, MAX_SPIKES)
        self._check_choice("reset", Reset)
        self._check_choice("emits", Emission)
        self._freeze_parameters()
        if self.strict and not self.is_float:
            raise HwgenError(f"{self.name}: strict=True needs float32; add 1 to the threshold")
        if self.max_spikes > 1 and (self.late_reset or self.strict):
            raise HwgenError(
                f"{self.name}: max_spikes={self.max_spikes} excludes late_reset and strict"
            )

    @property
    def is_float(self) -> bool:
        return self.membrane_bits == FLOAT_BITS

    def get_stored_bits(self) -> dict[str, int]:
        bits = self.membrane_bits
        decay_bits = FLOAT_BITS if self.is_float else self.decay_shift + 1
        return {"threshold": bits, "reset_value": bits, "decay": decay_bits}

    def is_signed(self, field: str) -> bool:
        return field != "decay"

    @property
    def membrane_range(self) -> Pair:
        return get_integer_range(self.membrane_bits)

    def infer_range(self, *inputs: TensorType, reloadable: bool = False) -> Pair:
        return (0, self.max_spikes) if self.emits == "spikes" else self.membrane_range

    def evaluate(self, context: StepContext, *inputs: np.ndarray) -> np.ndarray:
        potential = self.charge_membrane(context.potentials.get(self.name, 0), inputs[0])
        output, context.potentials[self.name] = self.fire_spikes(
            context.on_membrane(self.name, potential)
        )
        return output

    def charge_membrane(self, potential: np.ndarray | int, current: np.ndarray) -> np.ndarray:
        """The saturated potential after one step's leak and input."""
        leaked = potential * self.decay
        leaked = leaked if self.is_float else leaked >> self.decay_shift
        total = np.add(leaked, current, dtype=self.decay.dtype)
        if self.late_reset:
            total = self._apply_reset(total, self._count_spikes(np.asarray(potential)))
        return self._saturate(total)

    def fire_spikes(self, potential: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A charged neuron's output, and the potential that it stores."""
        spikes = self._count_spikes(potential)
        stored = potential
        if not self.late_reset and self.reset != "none":
            stored = self._saturate(self._apply_reset(potential, spikes))
        return spikes if self.emits == "spikes" else potential, stored

    def _count_spikes(self, potential: np.ndarray) -> np.ndarray:
        fired = potential > self.threshold if self.strict else potential >= self.threshold
        if self.max_spikes == 1:
            return np.asarray(fired).view(np.uint8)
        # Hardware divides by repeated comparison, so a threshold below 1 gives every spike.
        is_positive = self.threshold > 0
        quotient = potential // np.where(is_positive, self.threshold, 1)
        counts = np.where(is_positive, quotient.clip(0, self.max_spikes), self.max_spikes)
        return (counts * fired).astype(np.uint8)

    def _apply_reset(self, potential: np.ndarray, spikes: np.ndarray) -> np.ndarray:
        if self.reset == "none":
            return potential
        if self.is_float:  # a product would turn an infinite threshold into NaN
            subtracted = self.threshold * np.maximum(spikes, 1)
            reset = self.reset_value if self.reset == "value" else potential - subtracted
            return np.where(spikes, reset, potential)
        if self.reset == "value":
            return potential + (self.reset_value - potential) * (spikes > 0)
        return potential - self.threshold * spikes

    def _saturate(self, potential: np.ndarray) -> np.ndarray:
        return potential if self.is_float else potential.clip(*self.membrane_range, out=potential)

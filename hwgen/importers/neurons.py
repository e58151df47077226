"""The frameworks' neuron equations in one form, and the nodes that implement them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from hwgen.importers.builder import Dynamics, GraphBuilder
from hwgen.importers.expressions import AffineExpression


@dataclass(frozen=True, eq=False)
class NeuronModel:
    """v = decay·v + gain·i + bias, from `initial_potential`; then it fires as `dynamics` says.

    The current i is the input x, or i = current_decay·i + current_gain·x. The stored potential
    is raised to `min_potential`. `subtracts_twice` is snnTorch's rule for `reset_delay=False`.
    """

    dynamics: Dynamics
    gain: ArrayLike = 1.0
    bias: ArrayLike = 0.0
    initial_potential: ArrayLike = 0.0
    current_decay: ArrayLike | None = None
    current_gain: ArrayLike = 1.0
    min_potential: ArrayLike | None = None
    subtracts_twice: bool = False


class NeuronLayer:
    """Adds a model's nodes. Those that the network's output does not need are dropped later."""

    def __init__(
        self, builder: GraphBuilder, name: str, model: NeuronModel, inputs: AffineExpression
    ) -> None:
        """`name` is reserved, and becomes the node that emits the spikes."""
        self._builder, self._name, self._model = builder, name, model
        self._shape = builder.get_shape(inputs)
        self.current = inputs
        if model.current_decay is not None:
            self.current = builder.add_neurons(
                self._reserve_name("current"),
                inputs.apply_affine(self._expand(model.current_gain)),
                Dynamics(decay=model.current_decay),
                spiking=False,
            )
        self._dynamics = model.dynamics
        self._decay = self._expand(model.dynamics.decay)
        self._threshold = self._expand(model.dynamics.threshold)
        self._origin: np.ndarray | float = 0.0
        self._input = self.current.apply_affine(self._expand(model.gain), self._expand(model.bias))
        self._apply_initial_potential(self._expand(model.initial_potential))
        self._is_spiking = bool(np.isfinite(self._threshold).any())
        self._membrane_name = self._reserve_name("membrane") if self._is_spiking else name
        if model.min_potential is not None:
            self._apply_min_potential(self._expand(model.min_potential))
        if model.subtracts_twice:
            self.spikes, self.potential = self._add_double_subtraction()
            return
        self.potential = builder.add_neurons(
            self._membrane_name, self._input, self._dynamics, spiking=False
        ).apply_affine(1, self._origin)
        self.spikes = self.potential.apply_affine(0)
        if self._is_spiking:
            self.spikes = builder.add_neurons(name, self._input, self._dynamics, spiking=True)

    @cached_property
    def stored_potential(self) -> AffineExpression:
        """The potential at the end of a step, whereas `potential` precedes the reset."""
        builder, dynamics, stored = self._builder, self._model.dynamics, self.potential
        resets_now = self._is_spiking and not dynamics.late_reset
        if resets_now and dynamics.reset == "subtract":
            stored = self._subtract_spikes(stored, self.spikes, self._threshold)
        elif resets_now and dynamics.reset == "value":
            reset_value = self._expand(dynamics.reset_value)
            fired = self.spikes
            if dynamics.max_spikes > 1:
                comparator = Dynamics(decay=0, threshold=0.5)
                name = self._reserve_name("fired")
                fired = builder.add_neurons(name, fired, comparator, spiking=True)
            stored = builder.multiply(
                self._name, stored.apply_affine(1, -reset_value), fired.apply_affine(-1, 1)
            ).apply_affine(1, reset_value)
        if self._model.min_potential is not None:
            minimum = self._expand(self._model.min_potential)
            stored = builder.rectify(self._name, stored.apply_affine(1, -minimum))
            stored = stored.apply_affine(1, minimum)
        return stored

    def _apply_initial_potential(self, initial: np.ndarray) -> None:
        if not initial.any():
            return
        if self._dynamics.reset == "subtract":
            is_first_step = (np.arange(self._builder.steps) == 0)[:, None]
            self._input = self._input.apply_affine(1, is_first_step * self._decay * initial)
            return
        # Without a subtraction, measuring potentials from `initial` changes no spike.
        self._origin = initial
        self._input = self._input.apply_affine(1, (self._decay - 1) * initial)
        self._dynamics = replace(
            self._dynamics,
            threshold=self._threshold - initial,
            reset_value=self._expand(self._dynamics.reset_value) - initial,
        )

    def _apply_min_potential(self, minimum: np.ndarray) -> None:
        """Return on the next step what the potential lacked. Such a neuron has not fired."""
        previous = self._builder.delay_node(self._membrane_name, self._shape)
        deficit = previous.apply_affine(-1, minimum - self._origin)
        deficit = self._builder.rectify(self._name, deficit).apply_affine(self._decay)
        self._input = self._builder.add(self._name, self._input, deficit)

    def _add_double_subtraction(self) -> tuple[AffineExpression, AffineExpression]:
        """The spikes and the potential, from an integrator and two comparators.

        The neuron subtracts at once. But a potential that stays above the threshold also gets the
        delayed subtraction before the next comparison, and has it undone afterwards.
        """
        builder, threshold = self._builder, self._threshold
        comparator = Dynamics(decay=0, threshold=threshold, strict=True)
        above_name = self._reserve_name("above")
        previous_spikes = builder.delay_node(self._name, self._shape)
        current = self._subtract_spikes(self._input, previous_spikes, self._decay * threshold)
        potential = builder.add_neurons(
            self._membrane_name, current, Dynamics(decay=self._decay), spiking=False
        )
        was_above = builder.delay_node(above_name, self._shape)
        compared = self._subtract_spikes(potential, was_above, threshold)
        spikes = builder.add_neurons(self._name, compared, comparator, spiking=True)
        stored = self._subtract_spikes(potential, spikes, threshold)
        builder.add_neurons(above_name, stored, comparator, spiking=True)
        return spikes, potential

    def _subtract_spikes(
        self, potential: AffineExpression, spikes: AffineExpression, amount: np.ndarray
    ) -> AffineExpression:
        return self._builder.add(self._name, potential, spikes.apply_affine(-amount))

    def _expand(self, values: ArrayLike) -> np.ndarray:
        return self._builder.expand_parameter(self._name, self.current, values)

    def _reserve_name(self, suffix: str) -> str:
        return self._builder.reserve_name(f"{self._name}.{suffix}", suffix)

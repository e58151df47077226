"""What each exporter means by a NIR neuron, and how to recognise it from the numbers it writes.

NIR defines differential equations, and stores neither a time step nor the kind of reset.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import lambertw

from hwgen.errors import HwgenError
from hwgen.importers.builder import Dynamics
from hwgen.importers.neurons import NeuronModel
from hwgen.importers.nir.files import NirGraph
from hwgen.importers.options import DEFAULT_DT, ImportOptions
from hwgen.network.nodes.neuron import MAX_SPIKES

SPIKING_TYPES = ("IF", "LIF", "CubaLIF", "Threshold")
NEURON_TYPES = (*SPIKING_TYPES, "I", "LI", "CubaLI")

_RESET_RULES = {
    "zero": Dynamics(reset="value"),
    "subtract": Dynamics(reset="subtract"),
    "zero-late": Dynamics(reset="value", late_reset=True),
    "subtract-late": Dynamics(reset="subtract", late_reset=True),
    "none": Dynamics(reset="none"),
}
_DEFAULT_RESETS = {
    "snntorch": "subtract-late",
    **dict.fromkeys(("sinabs", "sinabs-unnormalized", "rockpool"), "subtract"),
}
# The (reset, max_spikes) that each exporter writes as a plain reset to `v_reset`.
_SINGLE_SPIKE_RULES = [("zero", 1), ("subtract", 1), ("subtract-late", 1), ("zero-late", 1)]
_SUBTRACTING_RULES = [("subtract", 1), ("subtract", MAX_SPIKES)]
POSSIBLE_RULES = {
    "nir": [*_SINGLE_SPIKE_RULES, ("subtract", MAX_SPIKES)],
    "snntorch": _SINGLE_SPIKE_RULES,
    "spikingjelly": [],
    "norse": [("subtract", 1)],
    **{name: [("zero", 1), *_SUBTRACTING_RULES] for name in ("sinabs", "sinabs-unnormalized")},
    "rockpool": _SUBTRACTING_RULES,
}
_MULTI_SPIKE_FRAMEWORKS = ("sinabs", "sinabs-unnormalized", "rockpool")
_NORSE_DT = 1e-3
_MIN_NORSE_LEAK = 1e-3
_FLOAT32_TOLERANCE = 1e-5

# A node's parameter, by its key and default, with one value per neuron.
ParameterGetter = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Convention:
    framework: str
    dt: float
    reset: str
    max_spikes: int
    min_potential: float | None

    @staticmethod
    def create(graph: NirGraph, framework: str, options: ImportOptions) -> "Convention":
        """The framework's defaults, wherever `options` states nothing."""
        reset = options.reset or _DEFAULT_RESETS.get(framework, "zero")
        if options.reset is None and (options.max_spikes or 1) > 1:
            reset = "subtract"
        is_multi_spike = framework in _MULTI_SPIKE_FRAMEWORKS and reset == "subtract"
        max_spikes = options.max_spikes or (MAX_SPIKES if is_multi_spike else 1)
        dt = options.dt or _guess_dt(graph, framework)
        return Convention(framework, dt, reset, max_spikes, options.min_potential)

    def __str__(self) -> str:
        """The keywords that select this convention."""
        values = ((name, value) for name, value in vars(self).items() if value is not None)
        return ", ".join(f"{name}={value!r}" for name, value in values)

    def create_model(self, name: str, node_type: str, get: ParameterGetter) -> NeuronModel:
        if node_type == "Threshold":
            return NeuronModel(Dynamics(decay=0, threshold=get("threshold"), strict=True))
        if node_type in ("I", "IF"):
            r = get("r")
            # No exporter that writes r = 1 scales its input by a time step in seconds.
            is_unscaled = self.framework in ("norse", "sinabs", "sinabs-unnormalized")
            is_unscaled |= bool((r == 1).all()) and self.dt <= 0.01
            model = NeuronModel(Dynamics(), gain=r if is_unscaled else r * self.dt)
        else:
            model = self._create_leaky_model(name, node_type, get)
        if node_type not in SPIKING_TYPES:
            return model
        dynamics = replace(
            _RESET_RULES[self.reset],
            decay=model.dynamics.decay,
            threshold=get("v_threshold"),
            reset_value=get("v_reset", 0),
            strict=self.framework in ("nir", "snntorch", "norse") and self.max_spikes == 1,
            max_spikes=self.max_spikes,
        )
        if self.framework == "spikingjelly":
            model = replace(model, initial_potential=dynamics.reset_value)
        return replace(model, dynamics=dynamics, min_potential=self.min_potential)

    def _create_leaky_model(self, name: str, node_type: str, get: ParameterGetter) -> NeuronModel:
        has_current = node_type.startswith("Cuba")
        leak = self._compute_leak(name, "tau_mem" if has_current else "tau", get)
        model = NeuronModel(Dynamics(decay=1 - leak), leak * get("r"), leak * get("v_leak", 0))
        if has_current:
            current_leak = self._compute_leak(name, "tau_syn", get)
            gains = {"norse": 1, "rockpool": 1 - current_leak}
            current_gain = gains.get(self.framework, current_leak) * get("w_in", 1)
            model = replace(model, current_decay=1 - current_leak, current_gain=current_gain)
        match self.framework, node_type:
            case "norse", _:
                return replace(model, initial_potential=get("v_leak", 0))
            case "rockpool", "LI":
                return replace(model, gain=1 - leak)
            case ("rockpool", _) | ("sinabs-unnormalized", _) | ("sinabs", "LI"):
                return replace(model, gain=1.0)
        return model

    def _compute_leak(self, name: str, key: str, get: ParameterGetter) -> np.ndarray:
        """The fraction of a state that one step removes."""
        tau = get(key)
        if self.framework in _MULTI_SPIKE_FRAMEWORKS:
            return -np.expm1(-self.dt / tau)
        # Norse writes dt / tau_inv, which is the time constant times dt.
        leak = self.dt**2 / tau if self.framework == "norse" else self.dt / tau
        if not ((leak >= 0) & (leak <= 1 + _FLOAT32_TOLERANCE)).all():
            raise HwgenError(
                f"{name} has {key}={tau.min():g}, which is too short for dt={self.dt:g} with "
                f"framework={self.framework!r}; give the dt that the graph was exported with"
            )
        return leak.clip(max=1)


@dataclass(frozen=True, eq=False)
class _NeuronParameters:
    """The parameters of a graph's neurons, flat. `r` and `tau` are those of its leaky neurons."""

    r: np.ndarray
    tau: np.ndarray
    integrator_r: np.ndarray
    has_scalars: bool
    is_float32: bool

    @staticmethod
    def from_graph(graph: NirGraph) -> "_NeuronParameters":
        leaky, integrators, stored = [np.zeros((2, 0))], [np.zeros(0)], []
        for name, node in graph.nodes.items():
            if node["type"] not in NEURON_TYPES or node["type"] == "Threshold":
                continue
            r = graph.get_numbers(name, "r").ravel()
            if node["type"] in ("I", "IF"):
                integrators.append(r)
            else:
                tau = graph.get_numbers(name, "tau_mem" if "tau_mem" in node else "tau").ravel()
                if 1 in (r.size, tau.size) or r.size == tau.size:
                    leaky.append(np.array(np.broadcast_arrays(r, tau)))
            stored.append(np.asarray(node["r"]))
        r, tau = np.concatenate(leaky, axis=1)
        return _NeuronParameters(
            r,
            tau,
            np.concatenate(integrators),
            has_scalars=any(not array.ndim for array in stored),
            is_float32=any(array.dtype == np.float32 for array in stored),
        )

    @property
    def has_unit_resistance(self) -> bool:
        resistances = np.concatenate([self.r, self.integrator_r])
        return bool(resistances.size and (resistances == 1).all())

    def find_rockpool_dt(self, dt: float | None) -> float | None:
        """The time step for which r = tau·exp(−dt/tau)/dt. Unless given, it has two digits."""
        if not self.r.size or self.r.min() <= 0:
            return None
        dt = dt or float(f"{self.tau[0] * lambertw(1 / self.r[0]).real:.2g}")
        expected_r = self.tau * np.exp(-dt / self.tau) / dt
        return dt if np.allclose(self.r, expected_r, _FLOAT32_TOLERANCE, 0) else None

    def fits_norse(self, dt: float | None) -> bool:
        leak = (dt or _NORSE_DT) ** 2 / self.tau
        return self.has_unit_resistance and bool(((leak >= _MIN_NORSE_LEAK) & (leak <= 1)).all())

    def fits_sinabs(self, dt: float | None) -> bool:
        """Sinabs counts time constants in steps."""
        is_in_steps = not self.tau.size or (self.tau.min() >= 1 and dt in (None, 1))
        return self.has_unit_resistance and bool(is_in_steps)


@np.errstate(all="ignore")
def list_frameworks(graph: NirGraph, options: ImportOptions) -> list[str]:
    """The frameworks that can have written `graph`, the most probable first."""
    if options.framework or graph.pipeline:
        return [options.framework or "nir"]
    neurons, dt = _NeuronParameters.from_graph(graph), options.dt
    euler_dt = dt or _guess_dt(graph, "nir")
    is_snntorch = neurons.r.size and np.allclose(neurons.r * euler_dt, neurons.tau, 1e-3, 0)
    if is_snntorch and neurons.is_float32:
        return ["snntorch"]
    if not is_snntorch and neurons.find_rockpool_dt(dt):
        return ["rockpool"]
    sinabs = ["sinabs", "sinabs-unnormalized"][: 1 + bool(neurons.r.size)] * neurons.fits_sinabs(dt)
    norse = ["norse"] * neurons.fits_norse(dt)
    if norse and (neurons.has_scalars or (neurons.tau < euler_dt).any()):
        return [*norse, "nir", *sinabs]
    if sinabs and (neurons.is_float32 or (options.reset == "subtract" and not neurons.r.size)):
        return [*sinabs, "nir"]
    return ["spikingjelly" if _fits_spikingjelly(graph, neurons) else "nir", *sinabs, *norse]


def _fits_spikingjelly(graph: NirGraph, neurons: _NeuronParameters) -> bool:
    """Its IF neurons have r = 1/dt, and its LIF neurons leak towards their reset potential."""
    has_reset_potential = False
    for name, node in graph.nodes.items():
        if node["type"] in SPIKING_TYPES:
            v_reset = graph.get_numbers(name, "v_reset", 0)
            has_reset_potential |= bool(v_reset.any())
            v_leak = graph.get_numbers(name, "v_leak", 0)
            if node["type"] == "LIF" and not np.array_equal(np.unique(v_leak), np.unique(v_reset)):
                return False
    # It writes torch's float32 weights beside float64 neurons, as no other exporter of r = 1 does.
    weights = [np.asarray(node["weight"]) for node in graph.nodes.values() if "weight" in node]
    has_mixed_types = not neurons.is_float32 and any(w.dtype == np.float32 for w in weights)
    has_decaying_input = has_mixed_types and (neurons.r == 1).any()
    return bool(has_reset_potential or has_decaying_input or (neurons.integrator_r >= 100).any())


@np.errstate(all="ignore")
def _guess_dt(graph: NirGraph, framework: str) -> float:
    neurons = _NeuronParameters.from_graph(graph)
    if graph.dt is not None:
        return graph.dt
    if framework in ("norse", "rockpool"):
        return (framework == "rockpool" and neurons.find_rockpool_dt(None)) or _NORSE_DT
    if neurons.tau.size:
        is_in_steps = framework.startswith("sinabs") or neurons.tau.min() >= 1
        return 1.0 if is_in_steps else DEFAULT_DT
    largest_r = float(neurons.integrator_r.max(initial=1))
    return 1 / largest_r if 100 <= largest_r <= 1e12 else 1.0

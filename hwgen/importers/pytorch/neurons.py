"""The neuron classes that become `Neuron` nodes. They are matched by name, so none is imported.

Any other stateful module is traced operation by operation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from hwgen.errors import HwgenError
from hwgen.importers.builder import Dynamics
from hwgen.importers.neurons import NeuronModel
from hwgen.importers.pytorch.operations import describe_module
from hwgen.network.nodes import Pair, Reset
from hwgen.network.nodes.neuron import MAX_SPIKES

_SNNTORCH_STATES = {
    "Leaky": ("potential",),
    "Lapicque": ("potential",),
    "RLeaky": ("potential",),
    "Synaptic": ("current", "potential"),
    "RSynaptic": ("current", "potential"),
}
_SNNTORCH_RESETS: dict[int, Reset] = {0: "subtract", 1: "value", 2: "none"}
_RESET_METHODS = ("reset_mem", "reset", "reset_states", "reset_state")

# A framework's module. Its attributes are not declared by any class that hwgen imports.
FrameworkModule = Any


@dataclass(frozen=True, eq=False)
class Feedback:
    """The weights from the previous step's spikes: a matrix, a kernel, or one gain per neuron."""

    weights: np.ndarray
    bias: ArrayLike = 0.0
    padding: Pair = (0, 0)


@dataclass(frozen=True, eq=False)
class StepFilter:
    """The current on step t is Σ gains[d, t]·x[t − d] + bias[t]. The step axis may be 1."""

    gains: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class LibraryNeuron:
    """`step_axis` is the input's axis of steps, or None for one step per call.

    With `merges_axes`, axis 0 holds all steps of each sample in turn.
    """

    model: NeuronModel
    step_axis: int | None = None
    merges_axes: bool = False
    input_weights: np.ndarray | None = None
    step_filter: StepFilter | None = None
    feedback: Feedback | None = None
    spike_size: ArrayLike = 1.0

    @property
    def is_spiking(self) -> bool:
        return bool(np.isfinite(self.model.dynamics.threshold).any())

    def arrange_steps(self, values: np.ndarray, batch_size: int) -> np.ndarray:
        """An input or an output as [step, sample, ...]."""
        if self.step_axis is None:
            return values[None]
        if self.merges_axes:
            values = values.reshape(batch_size, -1, *values.shape[1:])
        return values.swapaxes(0, self.step_axis)


def to_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu().double() if torch.is_tensor(value) else value, float)


def describe_neuron(label: str, module: torch.nn.Module) -> LibraryNeuron | None:
    """The equations of the module's nearest library class, if they are known."""
    package, class_name = _find_library_class(module)
    try:
        return _DESCRIBERS[package](class_name, module) if package else None
    except HwgenError as error:
        raise HwgenError(f"{describe_module(label)} is a {class_name} {error}") from None


def is_user_subclass(module: torch.nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in _DESCRIBERS


def reset_state(root: torch.nn.Module) -> None:
    for _, module in root.named_modules():
        for method in (getattr(module, name, None) for name in _RESET_METHODS):
            if callable(method):
                method()


def list_uncleared_tensors(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The attributes and buffers of the modules that have no reset method, by dotted name."""
    return {
        f"{label}.{name}".lstrip("."): value
        for label, module in root.named_modules()
        if not any(hasattr(module, method) for method in _RESET_METHODS)
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if torch.is_tensor(value)
    }


def list_neuron_outputs(module: FrameworkModule, result: Any) -> dict[str, torch.Tensor]:
    """The tensors that a call has produced: "output", and its "current" and "potential"."""
    package, class_name = _find_library_class(module)
    results = result if isinstance(result, tuple) else (result,)
    outputs = {"output": results[0]}
    if package == "snntorch":
        outputs |= dict(zip(_SNNTORCH_STATES[class_name], results[1:], strict=False))
        outputs["potential"] = module.mem
    elif package == "spikingjelly":
        outputs |= {
            "potential": getattr(module, "v", None),
            "potentials": getattr(module, "v_seq", None),
        }
    elif package == "sinabs":
        outputs |= {"potential": module.v_mem, "potentials": module.recordings.get("v_mem")}
    elif package == "norse" and results[1].v is not results[0]:
        outputs["potential"] = results[1].v
    return {part: tensor for part, tensor in outputs.items() if torch.is_tensor(tensor)}


def _find_library_class(module: torch.nn.Module) -> tuple[str, str]:
    for cls in type(module).__mro__:
        if (package := cls.__module__.partition(".")[0]) in _DESCRIBERS:
            return package, cls.__name__
    return "", ""


def _describe_spikingjelly(class_name: str, module: FrameworkModule) -> LibraryNeuron | None:
    leak: Any = 0.0
    gain, current_decay = 1.0, None
    match class_name:
        case "IFNode" | "SimpleIFNode" | "HalfThresholdIFNode":
            pass
        case "LIFNode" | "SimpleLIFNode" | "ParametricLIFNode":
            is_parametric = class_name == "ParametricLIFNode"
            leak = to_array(module.w.sigmoid()) if is_parametric else 1 / to_array(module.tau)
            gain = leak if module.decay_input else 1.0
        case "CUBALIFNode":
            leak, current_decay = 1 - module.v_decay, module.c_decay
        case "PSN" | "MaskedPSN" | "SlidingPSN":
            return _describe_parallel_neuron(class_name, module)
        case _:
            return None
    reset_value = module.v_reset or 0.0
    dynamics = Dynamics(
        decay=1 - leak,
        threshold=to_array(module.v_threshold),
        reset="subtract" if module.v_reset is None else "value",
        reset_value=reset_value,
    )
    bias = leak * reset_value if current_decay is None else 0.0
    model = NeuronModel(dynamics, gain, bias, to_array(module.get_reset_value("v")), current_decay)
    return LibraryNeuron(model, 0 if module.step_mode == "m" else None)


def _describe_parallel_neuron(class_name: str, module: FrameworkModule) -> LibraryNeuron:
    """SpikingJelly's neurons that fire where a weighted sum of several steps' inputs reaches 0."""
    if class_name == "SlidingPSN":
        gains = to_array(module.weight)[::-1, None]
    else:
        weights = to_array(module.masked_weight() if class_name == "MaskedPSN" else module.weight)
        if np.triu(weights, 1).any():
            raise HwgenError(
                "whose spikes depend on the inputs of later steps, which the hardware has not yet "
                "received; train a SlidingPSN, or a MaskedPSN until its lambda_ is 1"
            )
        gains = np.stack([np.pad(weights.diagonal(-d), (d, 0)) for d in range(len(weights))])
    return LibraryNeuron(
        NeuronModel(Dynamics(decay=0, threshold=0)),
        0 if module.step_mode == "m" else None,
        step_filter=StepFilter(gains, to_array(module.bias).reshape(-1)),
    )


def _describe_snntorch(class_name: str, module: FrameworkModule) -> LibraryNeuron | None:
    for option in ("inhibition", "state_quant"):
        if getattr(module, option, False):
            raise HwgenError(f"with {option} set, which the hardware's neurons lack")
    if class_name not in _SNNTORCH_STATES:
        return None
    reset = _SNNTORCH_RESETS[int(module.reset_mechanism_val)]
    # RSynaptic computes its immediate reset and discards it. Leaky's delayed reset to zero clears
    # only the old potential, which equals an immediate reset.
    is_late = getattr(module, "reset_delay", True) or class_name == "RSynaptic"
    is_late = is_late and reset != "none" and (class_name, reset) != ("Leaky", "value")
    gain, decay = np.ones(()), to_array(module.beta).clip(0, 1)
    if class_name == "Lapicque":
        gain = to_array(module.time_step / module.C)
        decay = 1 - gain / to_array(module.R)
    threshold = to_array(module.threshold)
    model = NeuronModel(
        Dynamics(decay=decay, threshold=threshold, strict=True, reset=reset, late_reset=is_late),
        gain,
        current_decay=to_array(module.alpha).clip(0, 1) if "Synaptic" in class_name else None,
        subtracts_twice=reset == "subtract" and not is_late,
    )
    feedback, layer = None, getattr(module, "recurrent", None)
    if hasattr(layer, "weight"):
        bias = 0.0 if layer.bias is None else to_array(layer.bias)  # type: ignore[union-attr]
        feedback = Feedback(to_array(layer.weight), bias, getattr(layer, "padding", (0, 0)))  # type: ignore[union-attr]
    elif layer is not None:
        feedback = Feedback(to_array(layer.V).reshape(-1))
    return LibraryNeuron(model, feedback=feedback, spike_size=to_array(module.graded_spikes_factor))


def _describe_norse(class_name: str, module: FrameworkModule) -> LibraryNeuron | None:
    family = class_name.removesuffix("Cell").removesuffix("Recurrent").removesuffix("Linear")
    if family not in ("LIF", "LIFBox", "LI", "LIBox", "IAF"):
        return None
    parameters = module.p
    leak, initial = np.zeros(()), to_array(getattr(parameters, "v_reset", 0))
    if family != "IAF":
        leak, initial = module.dt * to_array(parameters.tau_mem_inv), to_array(parameters.v_leak)
    dynamics = Dynamics(decay=1 - leak)
    if family not in ("LI", "LIBox"):
        method = getattr(getattr(parameters, "reset_method", None), "__name__", "reset_value")
        if method not in ("reset_value", "reset_subtract"):
            return None
        dynamics = replace(
            dynamics,
            threshold=to_array(parameters.v_th),
            strict=True,
            reset="value" if method == "reset_value" else "subtract",
            reset_value=to_array(parameters.v_reset),
        )
    has_current = family in ("LIF", "LI")
    current_decay = 1 - module.dt * to_array(parameters.tau_syn_inv) if has_current else None
    gain = 1.0 if family == "IAF" else leak
    is_recurrent = hasattr(module, "recurrent_weights")
    return LibraryNeuron(
        NeuronModel(dynamics, gain, leak * initial, initial, current_decay),
        None if class_name.endswith("Cell") else 0,
        input_weights=to_array(module.input_weights) if hasattr(module, "input_weights") else None,
        feedback=Feedback(to_array(module.recurrent_weights)) if is_recurrent else None,
    )


def _describe_sinabs(class_name: str, module: FrameworkModule) -> LibraryNeuron | None:
    if class_name.removesuffix("Squeeze").removesuffix("Recurrent") not in (
        "LIF",
        "IAF",
        "ExpLeak",
    ):
        return None
    decay, feedback = to_array(module.alpha_mem_calculated), None
    dynamics = Dynamics(decay=decay)
    if module.spike_fn is not None:
        spike_rule = getattr(module.spike_fn, "__name__", type(module.spike_fn).__name__)
        reset_options = vars(module.reset_fn)
        is_known_reset = reset_options in ({"subtract_value": None}, {"reset_value": 0})
        if spike_rule not in ("SingleSpike", "MultiSpike", "MaxSpike") or not is_known_reset:
            return None
        limit = getattr(module.spike_fn, "max_num_spikes_per_bin", None) or MAX_SPIKES
        dynamics = replace(
            dynamics,
            threshold=to_array(module.spike_threshold),
            reset="value" if "reset_value" in reset_options else "subtract",
            max_spikes=1 if spike_rule == "SingleSpike" else min(limit, MAX_SPIKES),
        )
    if (layer := getattr(module, "rec_connect", None)) is not None:
        # Sinabs omits the feedback's bias on the first step.
        if type(layer) is not torch.nn.Linear or layer.bias is not None:
            return None
        feedback = Feedback(to_array(layer.weight))
    current_decay = module.alpha_syn_calculated
    current_decay = None if current_decay is None else to_array(current_decay)
    model = NeuronModel(
        dynamics,
        gain=1 - decay if module.norm_input else 1.0,
        current_decay=current_decay,
        current_gain=1.0 if current_decay is None else current_decay,
        min_potential=None if module.min_v_mem is None else to_array(module.min_v_mem),
    )
    if module.spike_fn is None and module.min_v_mem is not None:
        return None
    return LibraryNeuron(model, 1, class_name.endswith("Squeeze"), feedback=feedback)


def _describe_rockpool(class_name: str, module: FrameworkModule) -> LibraryNeuron | None:
    current_decay, feedback = None, None
    if class_name == "LIFNeuronTorch":
        decay = np.exp(-module.dt / to_array(module.tau_mem))
    elif class_name == "LIFTorch" and module.n_synapses == 1:
        decay, current_decay = to_array(module.alpha), to_array(module.beta)
        if module.w_rec.any():
            feedback = Feedback(to_array(module.w_rec).T)
    else:
        return None
    max_spikes = min(int(module.max_spikes_per_dt), MAX_SPIKES)
    threshold = to_array(module.threshold)
    model = NeuronModel(
        Dynamics(decay=decay, threshold=threshold, reset="subtract", max_spikes=max_spikes),
        bias=to_array(module.bias),
        current_decay=current_decay,
        current_gain=1.0 if current_decay is None else current_decay,
    )
    return LibraryNeuron(model, 1, feedback=feedback)


_DESCRIBERS: dict[str, Callable[[str, FrameworkModule], LibraryNeuron | None]] = {
    "spikingjelly": _describe_spikingjelly,
    "snntorch": _describe_snntorch,
    "norse": _describe_norse,
    "sinabs": _describe_sinabs,
    "rockpool": _describe_rockpool,
}

"""The options of an import."""

from dataclasses import dataclass
from typing import Literal, get_args

from hwgen.errors import HwgenError
from hwgen.network.graph import MAX_STEPS
from hwgen.network.nodes.neuron import MAX_SPIKES

Framework = Literal[
    "nir", "snntorch", "spikingjelly", "norse", "sinabs", "sinabs-unnormalized", "rockpool"
]
RESETS = ("zero", "subtract", "zero-late", "subtract-late", "none")
READOUTS = ("sum", "mean", "max", "last")
TASKS = ("classification", "regression")

NIR_OPTIONS = ("dt", "reset", "framework", "max_spikes", "min_potential")
DEFAULT_DT = 1e-4  # what snnTorch and SpikingJelly export with
DT_RANGE = (1e-12, 1e6)

_RANGES = {
    "steps": (1, MAX_STEPS),
    "dt": DT_RANGE,
    "max_spikes": (1, MAX_SPIKES),
    "min_potential": (-1e12, 0),
    "population": (1, 1 << 24),
    "samples": (1, 1_000_000),
    "weight_bits": (2, 16),
    "membrane_bits": (4, 24),
    "seed": (0, 2**63 - 1),
}
_CHOICES = {"reset": RESETS, "framework": get_args(Framework), "readout": READOUTS, "task": TASKS}


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The keywords of `import_network`. None stands for a value that the import works out."""

    steps: int | None
    dt: float | None
    reset: str | None
    framework: str | None
    max_spikes: int | None
    min_potential: float | None
    readout: str | None
    population: int | None
    task: str | None
    encoder: str | None
    output: int | str | None
    samples: int | None
    weight_bits: int | None
    membrane_bits: int | None
    seed: int

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise HwgenError(f"{name}={value} must be from {low} to {high}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise HwgenError(f"{name}={value!r} must be one of {', '.join(choices)}")
        if (self.max_spikes or 1) > 1 and str(self.reset).endswith("late"):
            raise HwgenError(f"max_spikes={self.max_spikes} excludes reset={self.reset!r}")

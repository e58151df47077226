"""The options of `train` and `repair`, validated before any slow work."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from hwgen.errors import HwgenError
from hwgen.network.graph import MAX_STEPS

# Sweep keys and checkpoints include this. Raise it whenever the same options train another model.
RECIPE_VERSION = 3

PUBLISHED_MITIGATIONS = (
    "ecoc",
    "softsnn",
    "routing",
    "astrocyte",
    "falvolt",
    "falvolt-nobypass",
    "lifa",
    "suppression",
    "hopping",
    "tuning",
)
MITIGATIONS = ("fragment", "compensate", *PUBLISHED_MITIGATIONS)
DEFAULT_MITIGATION = "fragment+compensate"

_EpochCount = Annotated[int, Field(ge=0, le=1_000_000)]
_Coefficient = Annotated[float, Field(ge=0, le=1000)]


class FitOptions(BaseModel):
    """None selects a default that depends on the data, the network or the mitigation."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: _EpochCount | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    samples: int | None = Field(default=None, ge=2)
    validation: int = Field(default=0, ge=0)
    batch_size: int | None = Field(default=None, ge=2)
    learning_rate: float | None = Field(default=None, gt=0, le=10)
    shift: int | None = Field(default=None, ge=0, le=64)
    flip: bool | None = None
    spike_density: float | None = Field(default=None, ge=0.001, le=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @classmethod
    def check(cls, **options: object) -> Self:
        """Validate `options`. Those that are None take their defaults."""
        try:
            return cls.model_validate(
                {k: value for k, value in options.items() if value is not None}
            )
        except ValidationError as error:
            first = error.errors()[0]
            cause = "no such option" if first["type"] == "extra_forbidden" else first["msg"]
            raise HwgenError(f"{first['loc'][0]}={first['input']!r}: {cause}") from error


class TrainOptions(FitOptions):
    model: str | Path = "mlp"
    mitigation: str | None = None
    encoder: str | None = None
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    weight_bits: int | None = Field(default=None, ge=2, le=16)
    membrane_bits: int = Field(default=8, ge=4, le=24)
    quick_epochs: _EpochCount = 0
    overlap: int | None = Field(default=None, ge=0, le=64)
    angle: int | None = Field(default=None, ge=0, le=179)
    saliency_weight: _Coefficient | None = None
    projection_weight: _Coefficient | None = None
    rms: bool | None = None
    normalise: bool | None = None
    resample_faults: bool = False
    task: Literal["classification", "regression"] | None = None

    @field_validator("mitigation")
    @classmethod
    def _normalize_mitigation(cls, text: str) -> str:
        return "+".join(parse_mitigation(text)) or "none"


def parse_mitigation(text: str) -> tuple[str, ...]:
    """The names in `text`, in the order of MITIGATIONS. `none` has no names."""
    names = {name.strip() for name in text.lower().split("+")}
    if names == {"none"}:
        return ()
    if "none" in names:
        raise HwgenError(f"mitigation={text!r}: none cannot be combined with another name")
    if unknown := sorted(names.difference(MITIGATIONS)):
        raise HwgenError(
            f"unknown mitigation {unknown[0]!r}; give none, or join any of "
            f"{', '.join(MITIGATIONS)} with +"
        )
    for pair in (("falvolt", "falvolt-nobypass"), ("astrocyte", "lifa")):
        if names.issuperset(pair):
            raise HwgenError(
                f"mitigation={text!r}: {' and '.join(pair)} are variants of one method; give one"
            )
    return tuple(name for name in MITIGATIONS if name in names)

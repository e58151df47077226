"""Layer lists: the `model` option, as a preset, as `mlp:784-128-10` or as a text file."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from hwgen.errors import HwgenError
from hwgen.network.graph import MAX_NODES, MAX_TENSOR_SIZE
from hwgen_common.errors import wrap_validation_errors

MAX_FILE_BYTES = 1 << 18


def _parse_pair(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    sides = re.split("[x×]", text)
    return sides * 2 if len(sides) == 1 else sides


_WindowSide = Annotated[int, Field(ge=1, le=1024)]
_PaddingSide = Annotated[int, Field(ge=0, le=1024)]
Window = Annotated[tuple[_WindowSide, _WindowSide], BeforeValidator(_parse_pair)]
Padding = Annotated[tuple[_PaddingSide, _PaddingSide], BeforeValidator(_parse_pair)]
Size = Annotated[int, Field(ge=1, le=MAX_TENSOR_SIZE)]


class LayerSpec(BaseModel):
    """`name` labels a layer's output, and `from` takes a labelled one, not the previous line's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str | None = None
    source: str | None = Field(default=None, alias="from")


class InputSpec(LayerSpec):
    """States the number of inputs, which the data must then have."""

    size: Size


class DenseSpec(LayerSpec):
    size: Size | None = None  # by default, one neuron per class


class ConvSpec(LayerSpec):
    channels: Size
    kernel: Window = (3, 3)
    stride: Window = (1, 1)
    padding: Padding = (0, 0)


class PoolSpec(LayerSpec):
    kind: Literal["maxpool", "sumpool", "avgpool"]
    kernel: Window | Literal["all"] = (2, 2)
    stride: Window | None = None  # by default, the kernel
    padding: Padding = (0, 0)


class NeuronSpec(LayerSpec):
    kind: Literal["lif", "if"]
    decay: float | None = Field(default=None, ge=0, le=1)
    threshold: float = Field(default=1, gt=0, le=1024)
    reset: Literal["zero", "subtract", "none"] = "zero"
    late: bool = False


class AddSpec(LayerSpec):
    other: str


class DropoutSpec(LayerSpec):
    probability: float = Field(default=0.5, ge=0, lt=1, alias="share")


class FlattenSpec(LayerSpec):
    pass


# Each keyword's class, and the field that a positional value sets.
_KEYWORDS: dict[str, tuple[type[LayerSpec], str | None]] = {
    "input": (InputSpec, "size"),
    "dense": (DenseSpec, "size"),
    "conv": (ConvSpec, "channels"),
    "maxpool": (PoolSpec, "kernel"),
    "sumpool": (PoolSpec, "kernel"),
    "avgpool": (PoolSpec, "kernel"),
    "lif": (NeuronSpec, None),
    "if": (NeuronSpec, None),
    "add": (AddSpec, "other"),
    "dropout": (DropoutSpec, "share"),
    "flatten": (FlattenSpec, None),
}


def _list_dense_layers(*hidden: object) -> list[str]:
    return [line for size in hidden for line in (f"dense {size}", "lif")]


def _list_vgg_layers(*stages: tuple[int, ...]) -> list[str]:
    lines = []
    for stage in stages:
        for channels in stage:
            lines += [f"conv {channels} padding=1", "lif"]
        lines.append("maxpool 2")
    return [*lines, *_list_dense_layers(512), "dense"]


def _list_resnet_layers(*blocks: int) -> list[str]:
    lines = ["conv 64 padding=1", "if name=block"]
    for stage, count in enumerate(blocks):
        channels = 64 << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            lines += [f"conv {channels} padding=1 stride={stride}", "if"]
            lines.append(f"conv {channels} padding=1 name=branch")
            if stride == 2:
                lines += [f"conv {channels} kernel=1 stride=2 from=block", "add branch"]
            else:
                lines.append("add block")
            lines.append("if name=block")
    return [*lines, "avgpool all", "dense"]


PRESETS = {
    "mlp": [*_list_dense_layers(1024, 512, 128), "dense"],
    "vgg7": _list_vgg_layers((64,), (128,), (256,)),
    "vgg11": _list_vgg_layers((64,), (128,), (256, 256)),
    "vgg15": _list_vgg_layers((64, 64), (128, 128), (256, 256, 256)),
    "resnet18": _list_resnet_layers(2, 2, 2, 2),
    "resnet34": _list_resnet_layers(3, 4, 6, 3),
}

# Keyed by the layer's source location, for error messages.
LayerList = dict[str, LayerSpec]


def load_layers(model: str | Path) -> LayerList:
    """The layers of a preset, of `mlp:INPUTS-HIDDEN-...-CLASSES` or of a file."""
    name = str(model).strip().lower()
    if (preset := name.replace("-", "")) in PRESETS:
        return parse_layers(PRESETS[preset], preset)
    if name.startswith("mlp:"):
        if not re.fullmatch(r"mlp:\d+(-\d+)+", name):
            raise HwgenError(
                f"model={model!r}: give the sizes from input to output, as in mlp:784-128-10"
            )
        inputs, *hidden, outputs = name.removeprefix("mlp:").split("-")
        lines = [f"input {inputs}", *_list_dense_layers(*hidden), f"dense {outputs}"]
        return {f"{name}, part {n + 1}": _parse_line(line, name) for n, line in enumerate(lines)}
    path = Path(model)
    if not path.is_file():
        raise HwgenError(
            f"model={str(model)!r} is neither a file of layers nor one of "
            f"{', '.join(PRESETS)}, mlp:784-128-10"
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise HwgenError(
            f"{path} is not a list of layers: it is larger than {MAX_FILE_BYTES:,} bytes"
        )
    with wrap_validation_errors(f"{path} is not a list of layers in UTF-8 text"):
        text = path.read_text(encoding="utf-8-sig")
    return parse_layers(text.splitlines(), str(path))


# Each class's label and keys in sweep keys and campaign journals. Stored hashes depend on them.
_STORED_FORMS: dict[type[LayerSpec], tuple[str, dict[str, str]]] = {
    InputSpec: ("Input", {"size": "size"}),
    DenseSpec: ("Dense", {"size": "size"}),
    ConvSpec: ("Conv", {key: key for key in ("channels", "kernel", "stride", "padding")}),
    PoolSpec: ("Pooling", {key: key for key in ("kind", "kernel", "stride", "padding")}),
    NeuronSpec: ("Neurons", {key: key for key in ("kind", "decay", "threshold", "reset", "late")}),
    AddSpec: ("Residual", {"other": "other"}),
    DropoutSpec: ("Dropout", {"share": "probability"}),
    FlattenSpec: ("Flatten", {}),
}


def serialize_layers(layers: LayerList) -> list[str]:
    """One string per layer, which is stable across versions and so can be hashed."""
    texts = []
    for layer in layers.values():
        label, attributes = _STORED_FORMS[type(layer)]
        fields = {"name": "name", "source": "source"} | attributes
        values = (f"{key}={getattr(layer, attribute)!r}" for key, attribute in fields.items())
        texts.append(f"{label}({', '.join(values)})")
    return texts


def parse_layers(lines: list[str], origin: str) -> LayerList:
    layers = {}
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip().strip(",;"):
            location = f"{origin}, line {number}"
            layers[location] = _parse_line(text, location)
        if len(layers) > MAX_NODES:
            raise HwgenError(f"{origin} lists more than {MAX_NODES} layers")
    if not any(isinstance(layer, DenseSpec | ConvSpec) for layer in layers.values()):
        raise HwgenError(f"{origin} lists no dense or conv layer, so there is nothing to train")
    return layers


def _parse_line(text: str, location: str) -> LayerSpec:
    normalized = " ".join(text.lower().split())
    if re.search(r"\d,\d", normalized):
        raise HwgenError(f"{location}: write a number as 0.5 or 1024, and a pair as 3x5")
    keyword, *settings = re.split(r"[ ,;]+", re.sub(r" ?[=:] ?", "=", normalized))
    if keyword not in _KEYWORDS:
        matches = difflib.get_close_matches(keyword[:40], _KEYWORDS, 1)
        hint = (
            f"did you mean {matches[0]}?"
            if matches
            else f"use {', '.join(_KEYWORDS)}, or # to comment"
        )
        raise HwgenError(f"{location}: {keyword[:40]!r} is not a layer; {hint}")
    spec_class, positional_field = _KEYWORDS[keyword]
    fields = {"kind": keyword} if "kind" in spec_class.model_fields else {}
    for setting in filter(None, settings):
        key, equals, value = setting.rpartition("=")
        if not equals and positional_field is None:
            raise HwgenError(
                f"{location}: {keyword} takes settings as NAME=VALUE, not {value[:40]!r}"
            )
        key = key if equals else str(positional_field)
        if key in fields:
            raise HwgenError(f"{location}: {key} is set twice; write settings as NAME=VALUE")
        fields[key] = value
    with wrap_validation_errors(location):
        return spec_class.model_validate(fields)

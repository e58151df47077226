"""A fault specification such as `saf:0.3`: parsing it, and drawing a map from it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hwgen.errors import HwgenError
from hwgen.faults.map_files import read_fault_map
from hwgen.faults.maps import (
    WHOLE_WEIGHT,
    FaultMap,
    Layer,
    LayerFaults,
    ParameterFaults,
    ParameterSite,
    find_layer,
)
from hwgen.network.nodes import sign_extend

MODELS = ("saf", "rwf", "cef", "ber")
_MAX_CLUSTER = 4_096

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class FaultSpec:
    """`kind` is "none", one of MODELS, or "file". Training turns the faults on at epoch `onset`.

    With `ratio_range`, training draws a ratio for each batch, and `ratios` holds the midpoint.
    """

    text: str
    kind: str
    ratios: tuple[float, ...] = (0.0,)  # for all the selected layers, or for each
    layers: tuple[str, ...] | None = None
    cluster: int = 1
    sa0_fraction: float = 1.75 / (1.75 + 9.04)  # measured on RRAM by Chen et al., 2017
    sigma: float = 0.5
    onset: int | None = None
    seed: int | None = None
    path: Path | None = None
    ratio_range: tuple[float, float] | None = None
    targets: str = "weights"

    def __str__(self) -> str:
        return self.text

    def with_ratio(self, ratio: float) -> "FaultSpec":
        """The same fault model and options at one `ratio`."""
        options = _split_specification(self.text)[2:]
        return parse_faults(":".join([self.kind, f"{ratio:g}", *options]))

    def list_ratios(self, layers: Sequence[Layer]) -> list[float]:
        """The fault ratio of each of `layers`."""
        selected = [find_layer(layers, key) for key in self.layers] if self.layers else layers
        if len(self.ratios) not in (1, len(selected)):
            raise HwgenError(f"{self} has {len(self.ratios)} ratios for {len(selected)} layers")
        ratios = dict(zip(selected, np.broadcast_to(self.ratios, len(selected)), strict=True))
        return [float(ratios.get(layer, 0)) for layer in layers]

    def draw(self, layers: Sequence[Layer], seed: int = 0) -> FaultMap:
        """The map for `layers`, in the network's order. The specification's own seed comes first.

        A layer gets exactly its ratio of faults, except under `ber`, whose bits flip independently.
        With one seed, a higher ratio only adds faults.
        """
        if self.path:
            return read_fault_map(self.path, layers)
        if self.ratio_range:
            raise HwgenError(
                f"faults={self.text!r} is a range of ratios, which only training with "
                f"resample_faults takes; give one ratio, such as {self.with_ratio(self.ratios[0])}"
            )
        seed = seed if self.seed is None else self.seed
        weights, parameters = {}, {}
        for index, (layer, ratio) in enumerate(zip(layers, self.list_ratios(layers), strict=True)):
            weights[layer.name] = self._draw_weights(layer, ratio, [seed, index])
            if self.targets == "all" and ratio:
                for number, site in enumerate(layer.parameters, start=1):
                    parameters[site.key] = self._draw_parameter(site, ratio, [seed, index, number])
        return FaultMap(weights, seed, parameters)

    def _draw_weights(self, layer: Layer, ratio: float, seed: list[int]) -> LayerFaults:
        fault_free, rng = LayerFaults.create_fault_free(layer), np.random.default_rng(seed)
        if self.kind == "ber" and ratio:
            flips = _draw_flips(layer.shape, layer.weight_bits, ratio, rng)
            return replace(fault_free, flip_mask=flips.astype(np.int16))
        if not (count := round(ratio * layer.size)):
            return fault_free
        faulty = _draw_positions(layer.matrix_shape, count, self.cluster, rng).reshape(layer.shape)
        if self.kind == "rwf":
            return replace(fault_free, noisy=faulty, sigma=self.sigma)
        values = self._draw_values(layer.shape, -layer.full_scale, layer.full_scale, rng)
        return LayerFaults(layer, faulty * np.int16(WHOLE_WEIGHT), faulty * values.astype(np.int16))

    def _draw_parameter(
        self, site: ParameterSite, ratio: float, seed: list[int]
    ) -> ParameterFaults:
        rng, size = np.random.default_rng(seed), math.prod(site.shape)
        if self.kind == "ber":
            zeros = np.zeros(site.shape, np.int64)
            return ParameterFaults(
                site, zeros, zeros, _draw_flips(site.shape, site.bits, ratio, rng)
            )
        faulty = _draw_positions((1, size), round(ratio * size), 1, rng).reshape(site.shape)
        high = site.value_range[1]
        values = self._draw_values(site.shape, -high * site.signed, high, rng).astype(np.int64)
        return ParameterFaults(site, faulty * WHOLE_WEIGHT, faulty * values.clip(-high, high))

    def _draw_values(
        self, shape: tuple[int, ...], low: int, high: int, rng: np.random.Generator
    ) -> np.ndarray:
        uniform = rng.random(shape, np.float32)
        if self.kind == "saf":
            return np.where(uniform < self.sa0_fraction, low, high)
        return np.rint((2 * uniform - 1) * high if low else uniform * high)


def _draw_flips(
    shape: tuple[int, ...], bits: int, probability: float, rng: np.random.Generator
) -> np.ndarray:
    flips = np.zeros(shape, np.int64 if bits > 16 else np.int32)
    for bit in range(bits):
        flips[rng.random(shape, np.float32) < probability] |= 1 << bit
    return sign_extend(flips, bits)


def _draw_positions(
    shape: tuple[int, int], count: int, cluster: int, rng: np.random.Generator
) -> np.ndarray:
    """The `count` lowest points of a random field, smoothed so that faults come in clusters."""
    field = rng.random(shape)
    if cluster > 1:
        # A window as wide as the layer would flatten the field, and leave the choice to rounding.
        for axis in (0, 1, 0, 1):
            field = _sum_cyclic_windows(field, min(cluster, (shape[axis] + 1) // 2), axis)
    faulty = np.zeros(field.size, bool)
    faulty[np.argpartition(field, count - 1, axis=None)[:count]] = True
    return faulty


def _sum_cyclic_windows(field: np.ndarray, window: int, axis: int) -> np.ndarray:
    """SciPy's `uniform_filter1d` with `mode="wrap"`, unscaled. hwgen-host has no SciPy."""
    rows = field.swapaxes(0, axis)
    sums = np.pad(rows, [(window // 2 + 1, (window - 1) // 2), (0, 0)], "wrap").cumsum(axis=0)
    return (sums[window:] - sums[:-window]).swapaxes(0, axis)


def parse_faults(source: FaultSpec | str | Path | None) -> FaultSpec:
    """Parse `none`, `MODEL:RATIO[:OPTION=VALUE...]` or `FILE[:onset=N]`."""
    if isinstance(source, FaultSpec):
        return source
    text = "none" if source is None else str(source).strip()
    if text.lower() == "none":
        return FaultSpec("none", "none")
    if file := re.fullmatch(r"(.+\.(?:csv|tsv|txt|npz))(?::(\w+=.*))?", text, re.I | re.S):
        path = Path(file[1]).expanduser()
        if not path.is_file():
            raise HwgenError(f"{path}: no such fault map")
        options = file[2].split(":") if file[2] else []
        return _apply_options(FaultSpec(text, "file", path=path), options)
    kind, *parts = _split_specification(text)
    if kind.lower() not in MODELS or not parts:
        raise HwgenError(
            f"cannot parse faults={text!r}; give none, saf:0.3, rwf:0.3, cef:0.3, ber:0.01, "
            "or a .csv or .npz file"
        )
    try:
        if ".." in parts[0]:
            low, high = map(_parse_ratio, parts[0].split(".."))
            ratio_range = (low, _check_bounds(high, low, 1))
            spec = FaultSpec(text, kind.lower(), ((low + high) / 2,), ratio_range=ratio_range)
        else:
            spec = FaultSpec(text, kind.lower(), tuple(map(_parse_ratio, parts[0].split("/"))))
    except ValueError:
        raise HwgenError(
            f"{text}: a fault ratio is 0 to 1, like 0.3 or 30%, or a rising range, like 0..0.5"
        ) from None
    return _apply_options(spec, parts[1:])


def _split_specification(text: str) -> list[str]:
    return [part.strip() for part in re.split(r":|,(?=\s*[a-zA-Z])", text)]


def _check_bounds(value: Number, low: float, high: float) -> Number:
    if not low <= value <= high:
        raise ValueError(value)
    return value


def _parse_ratio(text: str) -> float:
    text = text.strip()
    return _check_bounds(float(text[:-1]) / 100 if text.endswith("%") else float(text), 0, 1)


def _parse_sa0_fraction(text: str) -> float:
    sa0, sa1 = (_check_bounds(float(part), 0, 1e9) for part in text.split("/"))
    return sa0 / _check_bounds(sa0 + sa1, 1e-9, math.inf)


def _parse_layer_keys(text: str) -> tuple[str, ...]:
    return tuple(key.strip() for key in re.split("[+/]", text))


def _parse_targets(text: str) -> str:
    if text.lower() not in ("weights", "all"):
        raise ValueError(text)
    return text.lower()


@dataclass(frozen=True)
class _SpecOption:
    field: str
    kinds: tuple[str, ...]
    parse: Callable[[str], object]
    expected: str


def _define_integer(field: str, kinds: tuple[str, ...], low: int, high: int) -> _SpecOption:
    expected = f"an integer from {low} to {high}"
    return _SpecOption(field, kinds, lambda text: _check_bounds(int(text), low, high), expected)


_OPTIONS = {
    "layers": _SpecOption("layers", MODELS, _parse_layer_keys, "like 1+3"),
    "cluster": _define_integer("cluster", ("saf", "rwf", "cef"), 1, _MAX_CLUSTER),
    "sa": _SpecOption("sa0_fraction", ("saf",), _parse_sa0_fraction, "SA0/SA1, like 1.75/9.04"),
    "sigma": _SpecOption(
        "sigma", ("rwf",), lambda text: _check_bounds(float(text), 0, 100), "0 to 100"
    ),
    "onset": _define_integer("onset", (*MODELS, "file"), 0, 1_000_000),
    "seed": _define_integer("seed", MODELS, 0, 2**63 - 1),
    "targets": _SpecOption("targets", ("saf", "cef", "ber"), _parse_targets, "weights or all"),
}


def _apply_options(spec: FaultSpec, assignments: list[str]) -> FaultSpec:
    allowed = {key: option for key, option in _OPTIONS.items() if spec.kind in option.kinds}
    fields: dict[str, Any] = {}
    for assignment in assignments:
        key, _, value = (part.strip() for part in assignment.partition("="))
        if not (option := allowed.get(key.lower())):
            raise HwgenError(f"{spec}: no option {key!r}; {spec.kind} takes {', '.join(allowed)}")
        if option.field in fields:
            raise HwgenError(f"{spec}: {key} is given twice")
        try:
            fields[option.field] = option.parse(value)
        except ValueError:
            raise HwgenError(f"{spec}: {key} must be {option.expected}, not {value!r}") from None
    return replace(spec, **fields)

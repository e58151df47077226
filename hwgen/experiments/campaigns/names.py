"""Targets and kinds as users spell them."""

import re
from collections.abc import Collection, Mapping

from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.faults import KINDS
from hwgen.experiments.campaigns.sites import FIELD_TARGETS, TARGETS


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_TARGET_SPELLINGS = {
    **{normalize_name(target) + plural: target for target in TARGETS for plural in ("", "s")},
    **{normalize_name(field): target for field, target in FIELD_TARGETS.items()},
    "biases": "bias",
    "beta": "leak",
    "mem": "membrane",
    "spk": "spike",
    "neuron": "spike",
}
_KIND_SPELLINGS = {
    **{normalize_name(kind): kind for kind in KINDS},
    **dict.fromkeys(["sa0", "stuck0"], "stuck-at-0"),
    **dict.fromkeys(["sa1", "stuck1"], "stuck-at-1"),
    "bitflip": "flip",
}


def parse_target(name: str) -> str:
    return _parse_name("target", name, _TARGET_SPELLINGS, TARGETS)


def parse_kind(name: str) -> str:
    return _parse_name("kind", name, _KIND_SPELLINGS, KINDS)


def split_names(names: str | Collection[str]) -> list[str]:
    """The items of `weight,bias` or of a list."""
    text = names if isinstance(names, str) else ",".join(names)
    return [name for name in map(str.strip, re.split("[,;+]", text)) if name] or [""]


def _parse_name(
    category: str, name: str, spellings: Mapping[str, str], choices: Collection[str]
) -> str:
    if (canonical := spellings.get(normalize_name(name))) is None:
        raise HwgenError(f"{name[:40]!r} is not a {category}; use {', '.join(choices)}")
    return canonical

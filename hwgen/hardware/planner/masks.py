"""How a synapse's fault mask is encoded in its memory."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwgen.errors import HwgenError
from hwgen.network.nodes import Synapse, get_integer_range

# One 6-input LUT decodes each bit of a palette this large.
MAX_PALETTE_SIZE = 64


@dataclass(frozen=True)
class MaskEncoding:
    """A code for each synapse, in which 0 means fault-free.

    `palette`: an index into (stuck mask, stuck value) pairs. `value`: a stuck flag above the value.
    `bits`: the mask above the value. Masks and values are unsigned here.
    """

    kind: Literal["palette", "value", "bits"]
    weight_bits: int
    palette: tuple[tuple[int, int], ...] = ()

    @property
    def bits(self) -> int:
        if self.kind == "palette":
            return (len(self.palette) - 1).bit_length()
        return self.weight_bits + (1 if self.kind == "value" else self.weight_bits)

    def encode(self, node: Synapse) -> np.ndarray:
        """The codes, in the shape of the weights."""
        keys = _pack_faults(node)
        if self.kind == "bits":
            return keys
        if self.kind == "value":
            return keys & (2 << self.weight_bits) - 1
        palette_keys = [mask << self.weight_bits | value for mask, value in self.palette]
        codes = np.zeros(keys.shape, np.uint8)
        for code, key in enumerate(palette_keys[1:], start=1):
            codes += (keys == key) * np.uint8(code)
        if np.count_nonzero(codes) != np.count_nonzero(keys):
            raise HwgenError(
                f"{node.name}: this design's masks hold only weights stuck at full scale or 0; "
                "build it again from this model"
            )
        return codes

    def decode(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stuck masks and values that hardware applies for any `codes`."""
        bits, ones = self.weight_bits, (1 << self.weight_bits) - 1
        if self.kind == "palette":
            entries = np.pad(self.palette, ((0, (1 << self.bits) - len(self.palette)), (0, 0)))
            return entries[codes, 0], entries[codes, 1]
        masks = codes >> bits if self.kind == "bits" else (codes >> bits) * ones
        return masks, codes & masks


def select_narrowest_encoding(node: Synapse) -> MaskEncoding | None:
    """The smallest encoding of this node's faults, or None if it has none."""
    bits = node.weight_bits
    keys = _pack_faults(node)
    faults = [divmod(int(key), 1 << bits) for key in np.unique(keys[keys != 0])]
    if not faults:
        return None
    if len(faults) < MAX_PALETTE_SIZE:
        return MaskEncoding("palette", bits, ((0, 0), *faults))
    is_whole = all(mask == (1 << bits) - 1 for mask, _ in faults)
    return MaskEncoding("value" if is_whole else "bits", bits)


def select_reloadable_encoding(node: Synapse, *, any_fault_map: bool) -> MaskEncoding:
    """An encoding that does not depend on the map: any map, or SA0, SA1 and stuck at 0."""
    bits = node.weight_bits
    if any_fault_map:
        return MaskEncoding("bits", bits)
    ones, high = (1 << bits) - 1, get_integer_range(bits)[1]
    return MaskEncoding("palette", bits, ((0, 0), (ones, -high & ones), (ones, high), (ones, 0)))


def is_stuck_at_only(node: Synapse) -> bool:
    narrowest = select_narrowest_encoding(node)
    reloadable = select_reloadable_encoding(node, any_fault_map=False).palette
    return narrowest is None or (
        narrowest.kind == "palette" and set(narrowest.palette) <= set(reloadable)
    )


def _pack_faults(node: Synapse) -> np.ndarray:
    """Each weight's stuck mask above its stuck value."""
    if node.stuck_mask is None or node.stuck_value is None:
        return np.zeros(node.weights.shape, np.uint32)
    mask = node.stuck_mask.view(np.uint16) & np.uint16((1 << node.weight_bits) - 1)
    return mask.astype(np.uint32) << node.weight_bits | node.stuck_value.view(np.uint16) & mask

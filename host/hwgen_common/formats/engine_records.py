"""What a manifest records of each engine."""

from typing import Literal

from pydantic import PositiveInt

from hwgen_common.formats.records import Identifier, Record, Resources
from hwgen_common.formats.wire import Layout

Products = Literal["auto", "gated", "packed"]
Adders = Literal["binary", "ternary", "simd"]


class Folding(Record):
    """The parallelism and the arithmetic of one engine."""

    in_width: PositiveInt  # values per input beat
    out_width: PositiveInt  # values per output beat: neurons updated per cycle
    lanes: PositiveInt = 1  # accumulators; the outputs are folded over them
    ports: PositiveInt = 1  # dense: spikes per cycle; convolution: kernel columns per read
    steps: PositiveInt = 1  # convolution: time steps that share each read of a weight
    pixels: PositiveInt = 1  # convolution: adjacent output pixels that share each read of a weight
    row_taps: PositiveInt = 1  # convolution: kernel rows per read
    banks: PositiveInt = 1  # event-driven convolution: independent parts of a read
    events: PositiveInt = 1  # event-driven convolution: non-zero inputs per bank per cycle
    products: Products = "auto"
    adders: Adders = "binary"


class EngineRecord(Record):
    """One engine: a module that computes a run of the network's nodes. Metrics are estimates."""

    name: str  # of its first node
    module: Identifier
    kind: str  # the operator
    implementation: str | None = None  # by default, the one that is named after `kind`
    slr: int | None = None  # the die, on a device that has several
    nodes: tuple[str, ...]
    folding: Folding
    cycles_per_sample: float
    worst_cycles_per_sample: float
    synaptic_operations: float  # per sample
    resources: Resources


class Probe(Record):
    """A register that simulation can watch and force. Its ID is its index in the manifest.

    A sample is `frames` tensors, in beats of `width` values in `layout`. A beat reaches
    the harness as whole 32-bit words, the low one first. Each value has `bits` bits in its field.
    """

    node: str
    site: Literal["output", "membrane"]
    layout: Layout
    width: int
    bits: int
    frames: int

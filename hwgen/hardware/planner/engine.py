"""The base class of engines. An engine is a run of nodes that becomes one RTL module."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.geometry import (
    ceil_div,
    ceil_power_of_two,
    count_beat_pixels,
    count_beats,
    count_pixel_slots,
    count_pixels,
    list_powers_of_two,
    split_axis,
)
from hwgen.hardware.planner.memory_geometry import StateBuffer
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.window import WindowShape
from hwgen.network.activity import ActivityProfile
from hwgen.network.nodes import Neuron, Node, Synapse
from hwgen.network.ranges import TensorType
from hwgen_common.formats.engine_records import Folding

# In `Engine.sources`, the core's input.
INGRESS = -1

MAX_STREAM_WIDTH = 256
DEFAULT_STREAM_WIDTH = 64

# The pipeline stages from a membrane's arrival from its RAM to the end of its write-back.
_NEURON_UPDATE_CYCLES = 10

_SERIAL_FOLDING = Folding(in_width=1, out_width=1)


class StreamTimes(NamedTuple):
    """The cycles on which a sample's first beat passes, and its first and last frames end."""

    first_beat: float
    first_frame: float
    last_frame: float


@dataclass(frozen=True, eq=False)
class Engine:
    """A `head` node that combines values, followed by a `chain` of elementwise nodes.

    A subclass is one implementation of a head. It defines the geometry, the candidate foldings,
    the cycle and resource models, and the weight layout. The defaults describe a head that
    consumes and produces one beat per cycle.

    `activity` describes the first input, and `source_width` is the beat width of its producer.
    """

    # Stored in the manifest. It names the subclass's module here and in `gateware.engines`.
    implementation: ClassVar[str]
    # The class of the nodes that can be this engine's head, or None for an engine without one.
    head_type: ClassVar[type[Node] | None] = None
    # Whether the head's sources may follow it in the network, which closes a recurrent loop.
    closes_loop: ClassVar[bool] = False
    # Whether the cycle count depends on the input values.
    is_event_driven: ClassVar[bool] = False
    # Whether a beat may hold several adjacent pixels of a row.
    supports_multiple_pixels: ClassVar[bool] = False
    supports_external_weights: ClassVar[bool] = False
    # Whether a checksum column over the sums can replace the parity of the weight rows.
    supports_sum_check: ClassVar[bool] = False

    design: Design
    index: int
    name: str
    head: Node | None
    chain: tuple[Node, ...]
    sources: tuple[int, ...]
    inputs: tuple[TensorType, ...]
    output: TensorType
    frames: int  # output tensors per sample
    activity: ActivityProfile
    source_width: int = 1
    folding: Folding = _SERIAL_FOLDING
    slr: int | None = None  # the die, on a device that has several

    @classmethod
    def accepts_head(cls, node: Node) -> bool:
        return cls.head_type is not None and isinstance(node, cls.head_type)

    @classmethod
    def convert_engine(cls, engine: "Engine") -> Self:
        """An engine of this implementation with the nodes and connections of `engine`."""
        return cls(**{field.name: getattr(engine, field.name) for field in fields(Engine)})

    @property
    def operator(self) -> str:
        """What the engine computes. Several implementations may share an operator."""
        return self.implementation

    @property
    def is_applicable(self) -> bool:
        """Whether this implementation can be built for the design's options and input types."""
        return True

    @property
    def has_deep_logic(self) -> bool:
        """Whether this folding has paths of more than 6 LUT levels, which others avoid."""
        return False

    @property
    def label(self) -> str:
        """An identifier that is legal and unique in any HDL, whatever the node's name is."""
        words = re.findall(r"[a-z0-9]+", self.name.lower()[:40])
        return "_".join([f"l{self.index}", *words])

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.head, *self.chain) if self.head else self.chain

    def describe(self) -> str:
        """One line for the header comment of the engine's module."""
        *sources, output = ("x".join(map(str, t.shape)) for t in (*self.inputs, self.output))
        parts = [f"{self.operator}, {' + '.join(sources)} to {output}", *self._describe_head()]
        return "; ".join([*parts, f"outputs per cycle: {self.folding.out_width}"])

    def _describe_head(self) -> list[str]:
        return []

    def serialize_structure(self) -> str:
        """The text that the structure hash covers. It is a stored format."""
        folding = self.folding
        sizes = (folding.in_width, folding.out_width, folding.lanes, folding.ports, folding.steps)
        added_sizes = (folding.row_taps, folding.banks, folding.events)
        is_version_1 = self.implementation == self.operator and added_sizes == (1, 1, 1)
        text = str(sizes if is_version_1 else (*sizes, *added_sizes, self.implementation))
        return text + f" pixels={folding.pixels}" * (folding.pixels > 1)

    # Geometry

    @property
    def groups(self) -> int:
        """Output beats per pixel."""
        return ceil_div(self.output.shape[0], self.folding.out_width)

    @property
    def out_pixels(self) -> int:
        """Pixels per output beat."""
        return count_beat_pixels(self.output, self.folding.out_width)

    @property
    def in_pixels(self) -> int:
        """Pixels per beat of the first input."""
        return count_beat_pixels(self.inputs[0], self.get_input_width(0))

    @property
    def out_beats(self) -> int:
        return count_beats(self.output, self.folding.out_width)

    @property
    def in_beats(self) -> int:
        return count_beats(self.inputs[0], self.folding.in_width)

    @property
    def burst_beats(self) -> int:
        """Output beats that follow each other with no stall once the first is issued."""
        return 1

    @property
    def bursts(self) -> int:
        """Bursts per step."""
        return self.out_beats

    @property
    def is_streaming(self) -> bool:
        return self.design.network.streaming

    @property
    def stores_membranes(self) -> bool:
        has_neurons = any(isinstance(node, Neuron) for node in self.chain)
        return has_neurons and (self.frames > 1 or self.is_streaming)

    @property
    def needs_sequence_flags(self) -> bool:
        return self.is_streaming and self.stores_membranes

    @property
    def membrane_loop_cycles(self) -> int:
        """The minimum interval between two updates of one neuron."""
        spike_limits = [node.max_spikes for node in self.chain if isinstance(node, Neuron)]
        division_cycles = max(
            (limit.bit_length() for limit in spike_limits if limit > 1), default=0
        )
        return self.design.read_latency + _NEURON_UPDATE_CYCLES + division_cycles

    @cached_property
    def burst_interval(self) -> int:
        """The minimum number of cycles from one burst to the next."""
        hazard_cycles = ceil_div(self.membrane_loop_cycles, self.bursts) * self.stores_membranes
        return max(self.burst_beats, hazard_cycles)

    @property
    def window(self) -> WindowShape | None:
        """The line buffer on the first input."""
        return None

    @property
    def input_fifo_frames(self) -> float:
        """Frames that the FIFO in front of each input must hold."""
        return 0

    @property
    def consumes_whole_frame(self) -> bool:
        """Whether the first output beat of a step follows the last input beat of that step."""
        return False

    @property
    def lag_frames(self) -> float:
        """An upper bound on the frames by which the input leads the output, without pipelining."""
        buffered = self.window.rows / self.window.height if self.window else 0
        return buffered + 1 / count_pixels(self.inputs[0]) + self.consumes_whole_frame

    def get_input_width(self, operand: int) -> int:
        return self.folding.in_width

    def list_width_conversions(self, operand: int, source_width: int) -> list[tuple[int, int]]:
        """The converters in front of an input: (output width, narrow beats per record) of each."""
        tensor_type, width = self.inputs[operand], self.get_input_width(operand)
        channels, slots = tensor_type.shape[0], ceil_power_of_two(tensor_type.shape[0])
        widths = [source_width, width]
        if count_pixels(tensor_type) > 1 and min(widths) < slots < max(widths):
            widths.insert(1, slots)
        conversions = []
        for before, after in itertools.pairwise(widths):
            narrow, wide = sorted((before, after))
            is_multiple = count_beat_pixels(tensor_type, wide) > 1
            if narrow < wide:
                beats = wide // narrow if is_multiple else ceil_div(channels, narrow)
                conversions.append((after, beats))
        return conversions

    def get_output_fifo_depth(self, latency: int) -> int:
        """Capacity for the beats in flight when issue stops, and as many again to sustain flow."""
        return ceil_power_of_two(latency + self.burst_beats + 4 + max(latency, self.burst_beats))

    # Memory layout

    @property
    def synapse(self) -> Synapse:
        if not isinstance(self.head, Synapse):
            raise TypeError(f"the head of engine {self.name!r} is not a Synapse: {self.head!r}")
        return self.head

    @property
    def weight_ports(self) -> int:
        """The number of weight memories. Each has its own address."""
        return 0

    @property
    def weight_rows(self) -> int:
        raise NotImplementedError

    @property
    def weight_slots(self) -> int:
        """Weights per row of one weight memory."""
        raise NotImplementedError

    def arrange_weights(self, values: np.ndarray, port: int) -> np.ndarray:
        """`values`, in the shape of the weights, as [row, slot] of the memory `port`."""
        raise NotImplementedError

    def get_parameter_shape(self, *, per_position: bool) -> tuple[int, int]:
        """The rows and slots of the table of a per-neuron parameter."""
        if per_position:
            return self.out_beats, self.folding.out_width
        return self.groups, self.folding.out_width // self.out_pixels

    def arrange_parameter(self, values: np.ndarray) -> np.ndarray:
        """`values`, one per channel or one per neuron, as [row, slot]."""
        by_pixel = values.reshape(len(values), -1).T
        slots = count_pixel_slots(self.output, self.folding.out_width)
        shape = self.get_parameter_shape(per_position=len(by_pixel) > 1)
        return split_axis(by_pixel, 1, slots).reshape(shape)

    def get_membrane_buffer(self, node: Neuron) -> StateBuffer:
        name, bits = f"membranes{self.nodes.index(node)}", node.membrane_bits
        return StateBuffer(name, "membrane", self.out_beats, self.folding.out_width * bits, bits)

    def list_buffers(self, design: Design) -> list[StateBuffer]:
        """Every RAM that holds state, except FIFOs."""
        buffers = self._list_head_buffers()
        if self.stores_membranes:
            buffers += [self.get_membrane_buffer(n) for n in self.chain if isinstance(n, Neuron)]
        return buffers

    def _list_head_buffers(self) -> list[StateBuffer]:
        return self.window.list_buffers() if self.window else []

    # Candidates

    def list_output_widths(self) -> list[int]:
        widths = list_powers_of_two(min(self.output.shape[0], MAX_STREAM_WIDTH))
        while self.supports_multiple_pixels and widths[-1] < MAX_STREAM_WIDTH:
            pixels = count_beat_pixels(self.output, 2 * widths[-1])
            if pixels == 1 or self.output.shape[-1] % pixels:
                break
            widths.append(2 * widths[-1])
        return widths

    def list_arithmetic_variants(self, *, use_primitives: bool) -> Iterator[Self]:
        """This folding with each way to build its arithmetic. They all take the same cycles."""
        yield self

    def list_candidates(self, target_cycles: float) -> Iterator[Self]:
        """The foldings to compare. They include the fastest if none meets `target_cycles`."""
        for width in self.list_output_widths():
            yield replace(self, folding=Folding(in_width=width, out_width=width))

    def get_default_folding(self) -> Folding:
        """The parallelism that sets the initiation interval when there is no target."""
        width = min(ceil_power_of_two(self.output.shape[0]), DEFAULT_STREAM_WIDTH)
        return Folding(in_width=width, out_width=width)

    # Cycles

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        """The interval between output tensors while the engine is neither starved nor stalled.

        With `worst_case`, every input is non-zero.
        """
        return self.out_beats * self.burst_interval

    def estimate_cycles(self, *, worst_case: bool = False) -> float:
        """Cycles per sample."""
        return self.frames * self.estimate_step_cycles(worst_case=worst_case)

    def list_sample_cycles(self) -> np.ndarray:
        """The cycles of a sample at each quantile of the activity, or of every sample."""
        return np.array([self.estimate_cycles()])

    def estimate_budgeted_cycles(self) -> float:
        """The cycles per sample that the search compares with its target."""
        return self.estimate_cycles()

    @property
    def target_margin(self) -> float:
        """The fraction of the target to aim for. Engines right at the target stall each other."""
        return 0.97

    @property
    def pipeline_cycles(self) -> int:
        """The approximate number of register stages from the input to the output."""
        node_cycles = 4 + 4 * self.design.logic_multipliers
        return 5 + 5 * bool(self.window) + self.head_cycles + node_cycles * len(self.chain)

    @property
    def head_cycles(self) -> int:
        """The part of `pipeline_cycles` that is particular to the implementation."""
        return 0

    def estimate_output_times(self, arrival: StreamTimes) -> StreamTimes:
        """When one sample leaves the idle engine, given when its inputs arrive."""
        step_cycles, window = self.estimate_step_cycles(), self.window
        lead, tail = window.get_overlap() if window else (0.0, 0.0)
        start = arrival.first_beat + lead * (arrival.first_frame - arrival.first_beat)
        first_frame = max(start + step_cycles, arrival.first_frame + tail * step_cycles)
        last_frame = max(
            first_frame + (self.frames - 1) * step_cycles, arrival.last_frame + tail * step_cycles
        )
        first_beat = start + step_cycles / self.bursts
        if self.consumes_whole_frame and not window:
            first_beat = first_frame
        delay = self.pipeline_cycles + self.burst_beats - 1
        return StreamTimes(
            first_beat + self.pipeline_cycles, first_frame + delay, last_frame + delay
        )

    def count_synaptic_operations(self) -> float:
        """Weights that are added per sample, for non-zero inputs."""
        return 0.0

    # Resources

    def estimate_head_resources(self) -> ResourceEstimate:
        """The logic of the head. Tables, `list_buffers` and the output FIFO are counted apart."""
        bits = self.design.types[self.head.name].bits if self.head else 0
        return ResourceEstimate(luts=bits, ffs=4 * bits) * self.active_lanes

    @property
    def active_lanes(self) -> int:
        """The lanes of an output beat that carry a channel."""
        return min(self.folding.out_width, self.output.shape[0] * self.out_pixels)

    def _estimate_window_cycles(self, window: WindowShape) -> float:
        """The cycles in which `window` is read once. It idles for a cycle after each output row."""
        idle_cycles = window.out_size[0] * (self.burst_interval <= window.burst_reads)
        return self.bursts * max(window.burst_reads, self.burst_interval) + idle_cycles

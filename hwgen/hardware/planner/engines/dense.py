"""A dense layer that skips its zero inputs."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from hwgen.hardware.planner.engine import DEFAULT_STREAM_WIDTH, INGRESS
from hwgen.hardware.planner.engines.synapse import SynapseEngine
from hwgen.hardware.planner.geometry import (
    ceil_div,
    ceil_power_of_two,
    list_powers_of_two,
    split_axis,
)
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS, estimate_fifo_resources
from hwgen.hardware.planner.window import WindowShape, create_replay_window
from hwgen.network.nodes import Node, Synapse
from hwgen_common.formats.engine_records import Folding

MAX_PORTS = 64
MAX_CHUNK = 16
DEFAULT_LANES = 1024


class DenseEngine(SynapseEngine):
    """Input i goes to port i mod `folding.ports`. A port takes one cycle per non-zero input.

    Each port has its own weight memory, and a step ends when every port has finished it.
    """

    implementation = "dense"
    is_event_driven = True
    supports_sum_check = True

    @classmethod
    def accepts_head(cls, node: Node) -> bool:
        return isinstance(node, Synapse) and node.is_dense

    @property
    def chunk(self) -> int:
        """The values of each input beat that one port scans."""
        return self.folding.in_width // self.folding.ports

    @property
    def has_deep_logic(self) -> bool:
        return self.chunk == MAX_CHUNK

    @property
    def terms(self) -> int:
        return self.folding.ports

    @cached_property
    def window(self) -> WindowShape | None:
        if self.folds == 1:
            return None
        bits = self.inputs[0].bits
        return create_replay_window(self.in_beats, self.folds, self.folding.in_width * bits, bits)

    @property
    def weight_ports(self) -> int:
        return self.folding.ports

    @property
    def weight_rows(self) -> int:
        return self.folds * self.in_beats * self.chunk

    def arrange_weights(self, values: np.ndarray, port: int) -> np.ndarray:
        columns = split_axis(self.reshape_as_kernels(values)[:, :, 0, 0], 1, self.folding.in_width)
        return self._fold_weights(columns.reshape(len(values), -1, self.terms)[:, :, port, None])

    def list_input_foldings(self) -> Iterator[Folding]:
        size = self.inputs[0].size
        for ports in list_powers_of_two(min(size, MAX_PORTS)):
            for chunk in list_powers_of_two(min(ceil_div(size, ports), MAX_CHUNK)):
                yield Folding(in_width=ports * chunk, out_width=1, ports=ports)

    def get_default_folding(self) -> Folding:
        lanes = min(self.output.shape[0], DEFAULT_LANES)
        width = min(ceil_power_of_two(lanes), DEFAULT_STREAM_WIDTH)
        return Folding(in_width=MAX_CHUNK, out_width=width, lanes=lanes)

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        # A replay idles for one cycle between frames.
        input_cycles = self.folds * self.in_beats + (self.folds > 1)
        fold_cycles = np.maximum(self._list_scan_cycles(worst_case), self.burst_interval)
        return float(np.maximum(self.folds * fold_cycles, input_cycles).mean())

    def estimate_budgeted_cycles(self) -> float:
        """Allows for spikes that all lie in one half of each frame, as those of a fragment do.

        The empty beats between two such halves cost time, unless the ports have work queued.
        """
        queued_cycles = SHALLOW_FIFO_ROWS * max(1, self.chunk * min(1, 2 * self.activity.density))
        idle_cycles = max(0, self.in_beats - queued_cycles) / 2
        clustered = self.folds * (float(self._list_scan_cycles(False).mean()) + idle_cycles)
        return max(super().estimate_budgeted_cycles(), self.frames * clustered)

    @property
    def target_margin(self) -> float:
        return super().target_margin if self.sources == (INGRESS,) else 0.85

    def _list_scan_cycles(self, worst_case: bool) -> np.ndarray:
        """The cycles of one fold, for each of the activity profile's sampled frames."""
        ports, width = self.folding.ports, self.folding.in_width

        def count_cycles(frames: np.ndarray) -> np.ndarray:
            beats = split_axis(self.reshape_as_kernels(frames)[:, :, 0, 0], 1, width)
            chunks = beats.reshape(len(frames), -1, self.chunk, ports)
            # The final chunk takes a cycle even if it is empty, and so does the end of the step.
            return (chunks.sum(axis=(1, 2)) + ~chunks[:, -1].any(axis=1)).max(axis=1) + 1

        key = (self.implementation, self.input_shape, width, ports)
        return self.activity.evaluate_windows(key, count_cycles, worst_case=worst_case)

    def estimate_head_resources(self) -> ResourceEstimate:
        chunk, bits = self.chunk, self.inputs[0].bits
        entry_bits = chunk * bits + self.weight_rows.bit_length()
        port = estimate_fifo_resources(SHALLOW_FIFO_ROWS, entry_bits) + ResourceEstimate(
            luts=10 + 3.5 * chunk + chunk * (1 + bits / 3) * (bits > 1), ffs=4 * entry_bits
        )
        usage = super().estimate_head_resources() + port * self.folding.ports
        if self.window:
            usage += estimate_fifo_resources(SHALLOW_FIFO_ROWS, self.window.beat_bits)
        return usage

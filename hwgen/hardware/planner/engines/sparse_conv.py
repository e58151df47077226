"""An event-driven convolution, whose cycles follow the number of non-zero inputs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from hwgen.hardware.planner.engines.windowed import WindowedEngine
from hwgen.hardware.planner.geometry import ceil_div, count_pixels, split_axis
from hwgen.hardware.planner.rank_tree import RankTreeShape, estimate_rank_tree
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stream_cost import SHALLOW_FIFO_ROWS
from hwgen.network.nodes.windowed import extract_windows

MAX_EVENTS = 32
MAX_BANK_VALUES = 384

# Above these, skipping zeros costs more than it saves.
_MAX_DENSITY = 0.6
_MAX_INPUT_BITS = 8

_FIFO_SAMPLES = 2
_MAX_FIFO_BITS = 1 << 16

_BANK_COUNTS = (1, 2, 3, 4, 6, 9, 12, 18, 24, 36)
_FOLD_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
# The number of read sizes to compare, from the smallest that can meet the target.
_READ_SIZE_COUNT = 5


class SparseConvEngine(WindowedEngine):
    """Adds one row of weights for each non-zero input of a window.

    Value i of a read belongs to bank i mod `folding.banks`. A bank has `folding.events` ports,
    and each port has a copy of the bank's weights, so the ports share its non-zero inputs evenly.
    A read takes as many cycles as its busiest bank needs, and at least one.
    """

    implementation = "sparse_conv"
    is_event_driven = True

    @property
    def is_applicable(self) -> bool:
        is_sparse = self.activity.density <= _MAX_DENSITY and self.inputs[0].bits <= _MAX_INPUT_BITS
        return super().is_applicable and is_sparse and self.synapse.groups == 1

    def _describe_head(self) -> list[str]:
        return [f"accumulators: {self.folding.lanes}", f"non-zero inputs per cycle: {self.terms}"]

    @property
    def terms(self) -> int:
        return self.folding.banks * self.folding.events

    @cached_property
    def tree(self) -> RankTreeShape:
        return RankTreeShape(ceil_div(self.read_values, self.folding.banks), self.inputs[0].bits)

    @property
    def weight_ports(self) -> int:
        return self.terms

    @cached_property
    def weight_rows(self) -> int:
        return self.folds * self.window.burst_reads * self.tree.size

    def arrange_weights(self, values: np.ndarray, port: int) -> np.ndarray:
        by_bank = split_axis(self.arrange_by_read(values), 2, self.folding.banks)
        bank = port // self.folding.events
        return self._fold_weights(by_bank[..., bank].reshape(len(values), -1, 1))

    def list_candidates(self, target_cycles: float) -> Iterator[Self]:
        """For each read size, bank count and fold count, the fewest ports that meet the target."""
        pixel_cycles = target_cycles / (self.frames * count_pixels(self.output))
        readers = [replace(self, folding=folding) for folding in self.list_input_foldings()]
        # Of the ways to read a given number of values, the first has the fewest line buffers.
        readers.sort(key=lambda reader: (-reader.window.burst_reads, reader.window.read_ports))
        usable = [r for r in readers if r.in_beats * self.frames <= target_cycles] or readers[-1:]
        channels, widths = self.output.shape[0], self.list_output_widths()
        widths = [w for w in widths if ceil_div(channels, w) <= pixel_cycles][:3] or widths[-1:]
        window_events = self.activity.density * self.activity.window_size
        # More folds than this need several ports for what one port with more lanes can do.
        max_folds = max(2, 3 * pixel_cycles / (window_events + 1))
        fold_counts = [
            n for n in _FOLD_COUNTS if n <= min(max_folds, ceil_div(channels, widths[0]))
        ]
        for folds in fold_counts[-4:]:
            fast_enough = [r for r in usable if r.window.burst_reads * folds <= pixel_cycles]
            reads = sorted({r.window.burst_reads for r in fast_enough})[-_READ_SIZE_COUNT:]
            selected = [next(r for r in fast_enough if r.window.burst_reads == n) for n in reads]
            for reader in selected or (readers[-1:] if folds == fold_counts[-4:][0] else []):
                yield from reader._list_port_counts(widths, folds, target_cycles)

    def _list_port_counts(self, widths: list[int], folds: int, target_cycles: float) -> list[Self]:
        """The candidates with this engine's read size, except those with far too many ports."""
        values = self.read_values
        fewest_banks = ceil_div(values, MAX_BANK_VALUES)
        bank_counts = [n for n in _BANK_COUNTS if fewest_banks <= n <= values] or [fewest_banks]
        candidates: list[Self] = []
        for banks, width in itertools.product(bank_counts, widths):
            if candidates and banks > 1.5 * min(candidate.terms for candidate in candidates):
                break
            banked = self.apply_folds(
                self.folding.model_copy(update={"banks": banks}), width, folds
            )
            assert banked
            cycles = self.frames * banked._list_step_cycles(worst_case=False)
            cycles += banked.margin_events / (banks * np.arange(1, MAX_EVENTS + 1))
            if cycles[-1] <= target_cycles or not candidates:
                events = 1 + int(np.argmax(cycles <= max(target_cycles, cycles[-1])))
                folding = banked.folding.model_copy(update={"events": events})
                candidates.append(replace(banked, folding=folding))
        return candidates

    def estimate_step_cycles(self, *, worst_case: bool = False) -> float:
        return float(self._list_step_cycles(worst_case)[self.folding.events - 1])

    def _list_step_cycles(self, worst_case: bool) -> np.ndarray:
        """The mean cycles per step with 1 to MAX_EVENTS ports per bank."""
        folding, window = self.folding, self.window
        if worst_case:
            windows, weights = self._list_full_windows()
            window_cycles = self._count_window_cycles(windows)
        else:
            key = (
                self.input_shape,
                folding.in_width,
                folding.ports,
                folding.row_taps,
                folding.banks,
            )
            window_cycles = self.activity.evaluate_windows(key, self._count_window_cycles)
            weights = None
        burst_cycles = np.maximum(window_cycles, self.burst_interval)
        issue_cycles = self.bursts * np.average(burst_cycles, axis=1, weights=weights)
        read_cycles = self.bursts * window.burst_reads + window.out_size[0]
        return np.maximum(issue_cycles, max(read_cycles, self.in_beats))

    def _count_window_cycles(self, windows: np.ndarray) -> np.ndarray:
        """[ports per bank − 1, window], for boolean [window, input] `windows`."""
        # The windows are the last axis, along which NumPy vectorises. Index 0 is the padding.
        indices = self.arrange_by_read(np.arange(1, windows.shape[1] + 1)[None])[0]
        by_input = np.pad(windows.T, ((1, 0), (0, 0)))
        by_bank = by_input[split_axis(indices, 1, self.folding.banks)]
        busiest = by_bank.sum(axis=1, dtype=np.int16).max(axis=1).clip(min=1)
        return np.array([((busiest + n - 1) // n).sum(axis=0) for n in range(1, MAX_EVENTS + 1)])

    def _list_full_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct windows of an input with no zeros but its padding, and their counts."""
        node, size = self.synapse, self.activity.window_size
        if node.is_dense:
            return np.ones((1, size), bool), np.ones(1)
        image = np.ones((1, 1, *self.input_shape[1:]), bool)
        taps = extract_windows(node, image, 0).reshape(count_pixels(self.output), -1)
        patterns, counts = np.unique(taps, axis=0, return_counts=True)
        return np.tile(patterns, self.input_shape[0]), counts

    @property
    def input_fifo_frames(self) -> float:
        """A FIFO lets the engines before this one run on while it works through a dense region."""
        source = self.inputs[0]
        frames = min(_FIFO_SAMPLES * self.frames, _MAX_FIFO_BITS / (source.size * source.bits))
        return 0.99 * frames

    @property
    def lag_frames(self) -> float:
        # The FIFOs hold windows whose rows the line buffer has already released.
        return super().lag_frames + SHALLOW_FIFO_ROWS / self.bursts

    @property
    def head_cycles(self) -> int:
        return super().head_cycles + self.tree.count_latency + self.tree.select_latency + 4

    def estimate_head_resources(self) -> ResourceEstimate:
        banks, events = self.folding.banks, self.folding.events
        issue = ResourceEstimate(luts=90 + 14 * banks + 4 * events, ffs=80 + 10 * self.terms)
        return (
            super().estimate_head_resources()
            + issue
            + estimate_rank_tree(self.tree, events) * banks
        )

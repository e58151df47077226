"""The `verilator` device, with memory faults that appear at given points of a run."""

import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hwgen.errors import HwgenError
from hwgen_common.formats.cell_faults import CellFaults
from hwgen_sim.verilator import Simulator

_AFTER_OPTION = re.compile(r"[:,]\s*after\s*=\s*([^:,]*)", re.IGNORECASE)


class SimulatedDevice(Simulator):
    """A fault spec with `:after=N` takes effect once the core has returned N results."""

    def __init__(
        self, build_directory: Path, fault_specs: Sequence[str | Path], sample_count: int | None
    ) -> None:
        events = [_draw_faults(build_directory, spec) for spec in fault_specs]
        self._events = deque(sorted(events, key=lambda event: event[0]))
        self._exchanged_count = 0
        # A self-test takes many cycles, whatever the number of samples.
        super().__init__(build_directory, samples_expected=None if events else sample_count)
        self._inject_due_faults()

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        results = []
        while self._events and len(samples) >= (
            count := self._events[0][0] - self._exchanged_count
        ):
            results.append(super().exchange(samples[:count]))
            samples, self._exchanged_count = samples[count:], self._exchanged_count + count
            self._inject_due_faults()
        self._exchanged_count += len(samples)
        return np.concatenate([*results, super().exchange(samples)])

    def _inject_due_faults(self) -> None:
        while self._events and self._events[0][0] <= self._exchanged_count:
            self.inject_faults(self._events.popleft()[1])


def _draw_faults(build_directory: Path, spec: str | Path) -> tuple[int, CellFaults]:
    from hwgen.builds.injection import draw_cell_faults  # imports the planner

    counts = _AFTER_OPTION.findall(spec) if isinstance(spec, str) else []
    if len(counts) > 1 or not all(re.fullmatch(r"[0-9]{1,18}\s*", count) for count in counts):
        raise HwgenError(f"inject_faults={spec!r}: after must be one count of samples")
    spec = _AFTER_OPTION.sub("", spec) if isinstance(spec, str) else spec
    return int(counts[0]) if counts else 0, draw_cell_faults(build_directory, spec)

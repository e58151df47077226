"""Triton's sequence parameters: the open sequences, and their turns on the one core."""

import asyncio
import threading
import time
from dataclasses import dataclass

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.daemon.protocol import RequestError, RequestParameters
from hwgen_host.daemon.settings import DaemonSettings
from hwgen_host.driver import Driver
from hwgen_host.sequence_state import SequenceLost, SequenceState

# So that switches take a bounded fraction of the time, the sequence on the core keeps it for this
# multiple of its last switch, unless it is idle for _IDLE_SECONDS.
_TIME_SLICE_FACTOR = 4
_IDLE_SECONDS = 0.02


@dataclass(eq=False)
class _OpenSequence:
    state: SequenceState
    last_use: float


class SequenceTable:
    """At most `settings.queue` sequences, each with at most `max_request_bytes` of history."""

    def __init__(self, driver: Driver, settings: DaemonSettings) -> None:
        self._driver, self._settings = driver, settings
        self._sequences: dict[int | str, _OpenSequence] = {}
        self._lock = threading.Lock()
        self._current_id: int | str = 0
        self._slice_end = self._last_use = 0.0

    def __len__(self) -> int:
        return len(self._sequences)

    def clear(self) -> None:
        self._sequences.clear()

    async def wait_for_turn(self, sequence_id: int | str) -> None:
        while self._current_id != sequence_id and self._current_id in self._sequences:
            now = time.monotonic()
            is_idle = not self._lock.locked() and now > self._last_use + _IDLE_SECONDS
            if is_idle or now > self._slice_end:
                return
            await asyncio.sleep(min(self._slice_end - now, _IDLE_SECONDS / 4))

    def compute_scores(
        self,
        recording: np.ndarray,
        parameters: RequestParameters,
        max_steps: int,
        cancellation: threading.Event | None,
    ) -> np.ndarray:
        """A request without `sequence_id` is a complete sequence."""
        with self._lock:
            start, sequence_id = time.monotonic(), parameters.sequence_id
            state = self._find_state(parameters, start)
            if len(recording) * state.steps_per_frame > max_steps:
                raise RequestError(413, f"a request may have at most {max_steps:,} steps")
            is_switch = self._driver.state_owner is not state
            try:
                scores = state.compute_scores(recording, cancellation=cancellation)
            except SequenceLost as error:
                del self._sequences[sequence_id]
                raise RequestError(409, str(error)) from error
            self._current_id, self._last_use = sequence_id, time.monotonic()
            if is_switch:
                self._slice_end = self._last_use + _TIME_SLICE_FACTOR * (self._last_use - start)
            if sequence_id and not parameters.sequence_end:
                self._sequences[sequence_id] = _OpenSequence(state, self._last_use)
            else:
                self._sequences.pop(sequence_id, None)
                state.release_core()
            return scores

    def _find_state(self, parameters: RequestParameters, now: float) -> SequenceState:
        settings, sequence_id = self._settings, parameters.sequence_id
        timeout = settings.sequence_timeout_seconds
        self._sequences = {
            key: entry for key, entry in self._sequences.items() if now - entry.last_use <= timeout
        }
        others = [entry.state for key, entry in self._sequences.items() if key != sequence_id]
        if any(state is self._driver.state_owner and not state.is_replayable for state in others):
            raise RequestError(429, "a long sequence holds the device until it ends; retry later")
        if sequence_id and not parameters.sequence_start:
            if sequence_id not in self._sequences:
                raise HwgenError(
                    f"sequence_id={sequence_id!r:.80} is not open: it has ended, was idle for "
                    f"{timeout:g} s, or preceded a model swap; set sequence_start"
                )
            return self._sequences[sequence_id].state
        if sequence_id and len(others) >= settings.queue:
            raise RequestError(429, f"{len(others)} sequences are open; retry later")
        return SequenceState(self._driver, settings.max_request_bytes)

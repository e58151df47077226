"""Running sequences on a streaming design, whose core holds the membranes of only one."""

import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_host.driver import MAX_BATCH_BYTES, Driver, ProgressCallback
from hwgen_host.membranes import Membranes, estimate_transfer_cycles
from hwgen_host.sequences import encode_recording

_MAX_RECORDING_HISTORY_BYTES = 1 << 28  # for its replay after a device failure


class SequenceLost(HwgenError):
    """The core no longer holds a sequence's membranes, and its history is too long to replay."""


@dataclass(frozen=True)
class _SequenceLog:
    """Restoring any `checkpoint` and replaying `history` gives the state after `step_count`."""

    step_count: int = 0
    checkpoint: Membranes | None = None
    history: bytearray | None = field(default_factory=bytearray)  # None once it was too long


class SequenceState:
    """One sequence, which continues exactly after a reset, a repair or another sequence.

    Its input records are kept for replay. If the core exposes its membranes, a checkpoint replaces
    them when they exceed `max_history_bytes`, or when another sequence takes the core and a replay
    would be slower than the checkpoint.
    """

    def __init__(self, driver: Driver, max_history_bytes: int) -> None:
        if driver.manifest.wire.sequence is None:
            raise HwgenError(
                "this design keeps no state between samples; build with streaming=True"
            )
        self._driver, self._wire = driver, driver.manifest.wire
        self._model_steps = driver.manifest.wire.sequence.model_steps
        self._log = _SequenceLog()
        self._max_history_bytes = max_history_bytes
        record_bytes = max(self._wire.sample_bytes, self._wire.result_bytes)
        self._batch_steps = max(1, MAX_BATCH_BYTES // record_bytes)

    @property
    def is_replayable(self) -> bool:
        return self._log.history is not None

    @property
    def steps_per_frame(self) -> int:
        return 1 if self._driver.pipeline.sample_frames > 1 else self._model_steps

    def compute_scores(
        self,
        recording: np.ndarray,
        on_progress: ProgressCallback | None = None,
        cancellation: threading.Event | None = None,
    ) -> np.ndarray:
        """Continue with a [frame, ...] `recording`, and return float32 [step, class] scores.

        If this raises, the sequence is as it was before the call, or else lost.
        """
        driver, pipeline, previous_log = self._driver, self._driver.pipeline, self._log
        previous_bytes = len(previous_log.history or b"")
        max_frames = pipeline.batch_size * pipeline.sample_frames
        batch_frames = max(1, min(max_frames, self._batch_steps // self.steps_per_frame))
        scores = np.empty((len(recording) * self.steps_per_frame, driver.class_count), np.float32)
        try:
            for start in range(0, len(recording), batch_frames):
                if cancellation and cancellation.is_set():
                    raise CancelledError
                frames = recording[start : start + batch_frames]
                steps = encode_recording(pipeline, frames, self._model_steps, self._wire)
                starts_sequence = np.arange(len(steps)) + self._log.step_count == 0
                records = self._wire.pack(steps[:, None], starts_sequence)
                results = driver.run_with_recovery(partial(self._exchange, records))
                offset = start * self.steps_per_frame
                scores[offset : offset + len(steps)] = pipeline.decode_records(results, self._wire)
                if on_progress:
                    on_progress(len(frames))
        except BaseException:
            if previous_log.history is not None:
                del previous_log.history[previous_bytes:]
            if self._log is not previous_log:
                self._log = previous_log
                self.release_core()
            raise
        return scores

    def release_core(self) -> None:
        """Let the next sequence take the core without saving this one's membranes."""
        if self._driver.state_owner is self:
            self._driver.state_owner = None

    def _exchange(self, records: np.ndarray) -> np.ndarray:
        driver, log = self._driver, self._log
        if driver.state_owner is not self:
            self._acquire_core()
        results = driver.exchange_checked(records)
        step_count = log.step_count + len(records)
        if log.history is None or len(log.history) + records.nbytes > self._max_history_bytes:
            checkpoint = driver.save_membranes()
            history = None if checkpoint is None else bytearray()
            self._log = _SequenceLog(step_count, checkpoint, history)
        else:
            log.history.extend(records.data.cast("B"))
            self._log = replace(log, step_count=step_count)
        driver.state_owner = self
        return results

    def _acquire_core(self) -> None:
        driver, wire, log = self._driver, self._wire, self._log
        if log.history is None:
            raise SequenceLost(
                f"the sequence was interrupted after {log.step_count:,} steps, too many to "
                "replay; start it again"
            )
        if isinstance(driver.state_owner, SequenceState):
            driver.state_owner._shorten_history()
        if log.checkpoint is not None:
            # A core ignores its membranes in the first step after a reset. One whole frame also
            # returns an on-chip encoder to its first mask.
            zeros = np.zeros((self.steps_per_frame, 1, *wire.input.shape), wire.input.dtype)
            driver.exchange_checked(wire.pack(zeros, np.arange(len(zeros)) == 0))
            driver.restore_membranes(log.checkpoint)
        batch_bytes = self._batch_steps * wire.sample_bytes
        for start in range(0, len(log.history), batch_bytes):
            batch = np.frombuffer(log.history[start : start + batch_bytes], np.uint8)
            driver.exchange_checked(batch.reshape(-1, wire.sample_bytes))

    def _shorten_history(self) -> None:
        manifest = self._driver.manifest
        replay_steps = len(self._log.history or b"") // self._wire.sample_bytes
        is_slow = replay_steps * manifest.cycles_per_sample > estimate_transfer_cycles(manifest)
        if is_slow and (checkpoint := self._driver.save_membranes()) is not None:
            self._log = _SequenceLog(self._log.step_count, checkpoint)


def score_sequence(
    driver: Driver, recording: np.ndarray, on_progress: ProgressCallback | None = None
) -> np.ndarray:
    """Return the [step, class] scores of a complete recording."""
    state = SequenceState(driver, _MAX_RECORDING_HISTORY_BYTES)
    scores = state.compute_scores(recording, on_progress)
    state.release_core()
    return scores


def check_streaming_cut(cut: str) -> None:
    if cut != "stored":
        raise HwgenError(f"cut={cut!r} would depend on how a recording is split; use 'stored'")

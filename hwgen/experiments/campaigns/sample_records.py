"""Whole test samples on a core's streams. A streaming core takes each as a sequence of records."""

from dataclasses import dataclass

import numpy as np

from hwgen_common.formats.wire import WireFormat
from hwgen_host.pipeline import Pipeline


def count_sample_records(wire: WireFormat) -> int:
    return wire.sequence.model_steps if wire.sequence else 1


@dataclass(frozen=True)
class SampleRecords:
    pipeline: Pipeline
    wire: WireFormat

    def encode(self, samples: np.ndarray) -> np.ndarray:
        """Raw `samples` as [sample, record, byte]."""
        inputs, count = self.pipeline.compute_core_inputs(samples, self.wire), self._record_count
        if self.wire.sequence:
            inputs = np.broadcast_to(inputs, (len(inputs), count, *inputs.shape[2:]))
        records = self.wire.pack(inputs, np.arange(len(inputs) * count) % count == 0)
        return records.reshape(len(inputs), count, -1)

    def decode(self, results: np.ndarray) -> np.ndarray:
        """The scores of [sample, byte] `results`. An on-chip decoder's steps are summed."""
        if self.wire.on_chip:
            scores = self.pipeline.decode_records(results, self.wire)
            return scores.reshape(len(results), self._record_count, scores.shape[1]).sum(axis=1)
        steps = self._record_count * self.wire.steps
        return self.pipeline.decode(
            self.wire.unpack(results).reshape(-1, steps, *self.wire.output.shape)
        )

    def compute_core_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """What the core's results hold, by sample, if the network's `outputs` are these."""
        by_record = outputs.reshape(len(outputs) * self._record_count, -1, *outputs.shape[2:])
        core_outputs = self.pipeline.compute_core_outputs(by_record, self.wire)
        return core_outputs.reshape(len(outputs), -1, *core_outputs.shape[2:])

    @property
    def _record_count(self) -> int:
        return count_sample_records(self.wire)

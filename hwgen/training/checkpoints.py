"""The state of a run after an epoch, from which the same command resumes after an interrupt."""

import hashlib
import io
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hwgen.errors import HwgenError
from hwgen.training.options import RECIPE_VERSION
from hwgen_common.files import write_bytes_atomically

FORMAT_VERSION = 2


class Checkpoint:
    """A file beside the output, named with a hash of `inputs`: arrays, and values that JSON holds.

    A run with other inputs therefore neither resumes from it nor overwrites it.
    """

    def __init__(self, output_path: Path, *inputs: object) -> None:
        digest = hashlib.sha256(f"{FORMAT_VERSION}.{RECIPE_VERSION}".encode())
        for value in inputs:
            if isinstance(value, np.ndarray):
                digest.update(np.ascontiguousarray(value).data)
            else:
                digest.update(json.dumps(value, sort_keys=True).encode())
        name = f"{output_path.name[:200]}.{digest.hexdigest()[:12]}.checkpoint"
        self.path = output_path.with_name(name)
        self.stages: dict[str, Any] = self._read_stages() if self.path.exists() else {}
        self.resumed_epochs = sum(stage["epochs"] for stage in self.stages.values())

    def _read_stages(self) -> dict[str, Any]:
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True)["stages"]
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise HwgenError(f"{self.path} is corrupt; delete it to restart the run") from error

    def save(self, stage: str, state: dict[str, Any]) -> None:
        self.stages[stage] = state
        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, "stages": self.stages}, buffer)
        write_bytes_atomically(self.path, buffer.getvalue())

    def detach_stages(self) -> None:
        """Read the saved stages back, so that further training does not change their tensors."""
        self.stages = self._read_stages()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

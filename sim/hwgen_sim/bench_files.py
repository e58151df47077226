"""The files through which a testbench gets its vectors and returns what it observed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwgen_common.errors import HwgenError
from hwgen_common.formats.manifest import Manifest
from hwgen_sim import probes

# The probes record from the time that the testbench creates this file. After a load it does so
# RESET_CYCLES into a soft reset, when the engines have stopped and have not started again.
RECORDING_MARKER = "recording"
RESET_CYCLES = 12


@dataclass(frozen=True)
class BenchVectors:
    """A name, and the bytes of the input and of the expected result, for each sample."""

    names: list[str]
    stimulus: np.ndarray  # [sample, sample_bytes]
    expected: np.ndarray  # [sample, result_bytes]
    result_mask: np.ndarray  # [1, result_bytes]; the other bits are padding


@dataclass(frozen=True)
class BenchObservation:
    """The core's response to every sample but the last, whose layers may not have finished."""

    results: np.ndarray  # [sample, result_bytes]
    cycles: np.ndarray  # from the start of the stream to each result
    taps: list[np.ndarray]  # for each probe
    failure: str | None  # of the testbench's own checks


def write_vectors(directory: Path, vectors: BenchVectors) -> None:
    for name in ("stimulus", "expected", "result_mask"):
        lines = (f"{row.tobytes().hex()}\n" for row in getattr(vectors, name))
        (directory / f"{name}.hex").write_text("".join(lines))


def read_observation(
    directory: Path, manifest: Manifest, sample_count: int, failure: str | None
) -> BenchObservation:
    """Read `results.txt`, which has a result and its cycle on each line, and the probes' files."""
    path, result_bytes = directory / "results.txt", manifest.wire.result_bytes
    lines = [line.split() for line in path.read_text().splitlines()] if path.is_file() else []
    lines = [line for line in lines if len(line) == 2 and len(line[0]) == 2 * result_bytes]
    if len(lines) != sample_count:
        raise HwgenError(
            failure or f"the testbench recorded {len(lines)} of {sample_count} results"
        )
    taps = []
    for index, probe in enumerate(manifest.probes):
        path = directory / f"probe{index}.hex"
        word_count = (sample_count - 1) * probes.count_sample_words(probe)
        words = path.read_text().split()[:word_count] if path.is_file() else []
        if len(words) < word_count:
            raise HwgenError(f"the core did not finish {probe.node} for every sample")
        taps.append(probes.unpack_words(probe, _parse_hex(words).view(">u4").astype(np.uint32)))
    results = _parse_hex([digits for digits, _ in lines[:-1]]).reshape(-1, result_bytes)
    return BenchObservation(results, np.array([int(n) for _, n in lines[:-1]]), taps, failure)


def _parse_hex(lines: Sequence[str]) -> np.ndarray:
    """Unknown digits become 0. The testbench itself fails on one in a result."""
    digits = "".join(lines).translate(str.maketrans("xXzZ", "0000"))
    return np.frombuffer(bytes.fromhex(digits), np.uint8)

"""One model with the pipeline on the host and on the chip: cycles, latency, area and host time."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import hwgen
from hwgen.data import load_test_split
from hwgen_common.formats.manifest import read_manifest
from hwgen_host.pipeline import Pipeline

TIMED_SAMPLES = 200_000


def measure_host_nanoseconds(build_directory: Path, data: str) -> float:
    """CPU time per sample to check and encode it, and to decode its result."""
    pipeline = Pipeline.load(build_directory / "model.safetensors")
    wire = read_manifest(build_directory).wire
    batch = load_test_split(data, samples=pipeline.batch_size)[0]
    results = np.zeros((len(batch), wire.result_bytes), np.uint8)

    def process_batch() -> None:
        pipeline.encode_records(pipeline.prepare_samples(batch), wire)
        pipeline.decode_records(results, wire)

    process_batch()
    batch_count, start = TIMED_SAMPLES // len(batch), time.process_time()
    for _ in range(batch_count):
        process_batch()
    return (time.process_time() - start) / (batch_count * len(batch)) * 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A model file.")
    parser.add_argument("--data", default="sample", help="The model's data set.")
    parser.add_argument("--samples", type=int, default=1000, help="The samples to simulate.")
    parser.add_argument("--target-cycles", type=float, help="As for `hwgen build`.")
    parser.add_argument("--synth", action="store_true", help="Also synthesise both designs.")
    arguments = parser.parse_args()
    for location in ("host", "on-chip"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory, "design")
            build = hwgen.build(
                arguments.model, directory, pipeline=location, target_cycles=arguments.target_cycles
            )
            result = hwgen.verify(directory, data=arguments.data, samples=arguments.samples)
            print(
                f"{location}: {result.cycles_per_sample:.1f} cycles per sample, "
                f"{result.latency_cycles} of latency, accuracy {result.accuracy:.2%}, "
                f"{measure_host_nanoseconds(directory, arguments.data):.0f} ns on the host\n"
                f"  estimated: {build.luts} LUTs, {build.dsps} DSPs, {build.bram18} RAMB18",
                flush=True,
            )
            if arguments.synth:
                area = hwgen.synth(directory)
                print(
                    f"  synthesised: {area.luts} LUTs, {area.ffs} flip-flops, {area.dsps} DSPs, "
                    f"{area.bram18} RAMB18, {area.logic_levels} logic levels",
                    flush=True,
                )


if __name__ == "__main__":
    main()

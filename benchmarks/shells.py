"""Real images through each board's top level and its transport, against the integer reference.

The devices are the models in tests/support/devices, so every time here is simulated.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import hwgen
from hwgen.hardware.boards.board import load_board
from hwgen.network import reference
from hwgen.network.evaluation import load_test_data
from hwgen_host.driver import Driver
from hwgen_host.transports.shells import MAX_TRANSFER_SECONDS, get_timeout_seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.devices import f2, uart, xdma, zynq

DEVICE_MODELS = {"xdma": xdma, "f2": f2, "zynq": zynq, "ecp5": uart}


def measure_board(model, board, images, labels, options, temporary_directory):
    build_directory = hwgen.build(
        model, temporary_directory / "design", board=board, **options
    ).path
    inputs = model.pipeline.encode(images)
    with (
        DEVICE_MODELS[board.kind].attach_device(build_directory, temporary_directory) as (
            device,
            connect,
        ),
        Driver(build_directory, connect()) as driver,
    ):
        driver.check_device()
        if board.kind == "zynq":
            # The device model's timeout of 1 ms of simulated time suits only the tests' batches.
            device.agent.TIMEOUT_SECONDS = (
                get_timeout_seconds(driver.manifest) + MAX_TRANSFER_SECONDS
            )
        wire, start_seconds = driver.manifest.wire, device.seconds
        outputs = wire.unpack(driver.exchange(wire.pack(inputs)))
        seconds = device.seconds - start_seconds
    mismatches = (
        (outputs != reference.run(model.network, inputs)).reshape(len(images), -1).any(axis=1)
    )
    accuracy = np.mean(model.pipeline.decode(outputs).argmax(axis=1) == labels)
    line = (
        f"{board.name}: {len(images)} images, {mismatches.sum()} mismatches, "
        f"{driver.counters.resets} "
        f"retries, accuracy {accuracy:.3f}; {wire.sample_bytes} bytes in and {wire.result_bytes} "
        f"out; the link allows {board.link_bytes_per_second / wire.sample_bytes:,.0f} samples/s, "
        f"the core {board.clock_mhz * 1e6 / driver.manifest.cycles_per_sample:,.0f} (estimated); "
        f"simulated {len(images) / seconds:,.0f}"
    )
    if board.kind != "ecp5":
        line += f"; longest access {device.max_access_seconds * 1e6:.2f} µs"
    print(line, flush=True)
    return mismatches.sum() + driver.counters.resets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument(
        "--boards",
        nargs="+",
        default=["alveo-u200", "nitefury", "aws-f2", "aws-f2-xdma", "kv260", "ulx3s"],
    )
    parser.add_argument("--images", type=int, default=1000, help="a tenth as many on a serial link")
    parser.add_argument("--target-cycles", type=float, default=456)
    parser.add_argument("--density", type=float, default=0.25)
    parser.add_argument("--fault-masks", default="rom")
    arguments = parser.parse_args()
    options = {
        name: getattr(arguments, name) for name in ("target_cycles", "density", "fault_masks")
    }
    model = hwgen.Model.load(arguments.model)
    images, labels = load_test_data(model, arguments.data, samples=arguments.images)
    failures = 0
    for board in map(load_board, arguments.boards):
        count = len(images) // 10 if board.kind == "ecp5" else len(images)
        with tempfile.TemporaryDirectory() as temporary_directory:
            failures += measure_board(
                model, board, images[:count], labels[:count], options, Path(temporary_directory)
            )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

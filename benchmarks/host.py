"""The host path and the daemon on a null device, and self-repair and sequences under Verilator.

python benchmarks/host.py speed [--baseline PYTHON]
python benchmarks/host.py clients
python benchmarks/host.py repair --model MODEL --data DATA
python benchmarks/host.py sequences --model MODEL
"""

import argparse
import json
import logging
import multiprocessing
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil

import hwgen
from hwgen.data import load_test_split
from hwgen.faults import layers_of, parse_faults
from hwgen.faults.calibration import calibrate_model
from hwgen.network import reference
from hwgen.network.evaluation import compute_scores, load_test_data
from hwgen_host.driver import Driver
from hwgen_host.sequence_state import SequenceState
from hwgen_sim.verilator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import clients
from support import plain_pipeline as plain
from support.host import ReferenceDevice, create_image_model, run_daemon
from support.null_device import NullDevice

ROUNDS = 3

# Runs under the Python of a checkout of hwgen 0.1.0, in that checkout's `tests` directory.
BASELINE_DAEMON = """
import sys, pathlib, hwgen
from support import host
directory = pathlib.Path(sys.argv[1])
hwgen.build(host.image_model(hidden=128), directory)
with host.serving(directory, host.NullCard(directory)) as address:
    print(address, flush=True)
    sys.stdin.read()
"""


def measure_seconds(call, repeats, clock=time.process_time):
    start = clock()
    for _ in range(repeats):
        call()
    return (clock() - start) / repeats


def measure_medians(*measurements):
    """Alternate the measurements, so that a change in the machine's load affects each alike."""
    rounds = [[measure() for measure in measurements] for _ in range(ROUNDS + 1)]
    return np.median(rounds[1:], axis=0)


def run_plain_path(images, outputs, unit):
    fragments = plain.compute_batch_fragments(images / 255, 2)
    spikes = np.random.default_rng(0).random(fragments.shape) < fragments
    np.packbits(spikes.reshape(len(images), 2, -1), axis=2, bitorder="little")
    return plain.decode_by_entropy(outputs * unit)


def run_host_path(driver, images, cut="stored"):
    return driver.compute_scores(driver.pipeline.prepare_samples(images), cut)


def open_null_driver(model, build_directory, **options):
    hwgen.build(model, build_directory, target_cycles=5000, **options)
    return Driver(build_directory, NullDevice(build_directory))


def benchmark_path(directory, images, arguments):
    model = create_image_model(hidden=128)
    batch, run = (
        images[:100],
        partial(run_host_path, open_null_driver(model, directory / "poisson")),
    )
    outputs = reference.run(model.network, model.pipeline.encode(batch))
    times = measure_medians(
        partial(
            measure_seconds, lambda: run_plain_path(batch, outputs, model.pipeline.decoder.unit), 5
        ),
        partial(measure_seconds, lambda: run(batch, "batch"), 50),
        partial(measure_seconds, lambda: run(batch), 50),
        partial(measure_seconds, lambda: run(batch[:1]), 200),
    )
    print("Batch 100, samples per CPU second")
    for name, seconds in zip(("plain equations", "batch cut", "stored cut"), times, strict=False):
        print(f"  {name:16} {100 / seconds:11,.0f}")
    print(f"Batch 1: {times[3] * 1e6:.0f} µs")
    images = np.resize(images, (200_000, *images.shape[1:]))
    print(
        "The default pipeline, 200,000 samples: per second of wall-clock time, and per CPU second"
    )
    model = directory / "model.safetensors"
    hwgen.train(model, model="mlp:784-16-10", faults="saf:0.3", epochs=0, samples=200)
    for location in ("host", "on-chip"):
        driver = open_null_driver(model, directory / location, pipeline=location)
        call = partial(run_host_path, driver, images)
        wall, cpu = measure_medians(
            partial(measure_seconds, call, 1, time.perf_counter), partial(measure_seconds, call, 1)
        )
        print(f"  pipeline {location:8} {len(images) / wall:11,.0f} {len(images) / cpu:11,.0f}")


def serve_in_child(build_directory, event_count, pipe):
    device = ReferenceDevice(build_directory) if event_count else NullDevice(build_directory)
    if event_count:
        logging.disable(logging.WARNING)  # one line per recovery
        device.events.extend(clients.draw_device_events(event_count))
    with run_daemon(build_directory, device) as address:
        pipe.send(address)
        pipe.recv()


@contextmanager
def start_daemon(build_directory, event_count=0):
    """Yield the address and the process of a daemon."""
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    process = context.Process(
        target=serve_in_child, args=(build_directory, event_count, child_pipe)
    )
    process.start()
    child_pipe.close()
    try:
        yield pipe.recv(), psutil.Process(process.pid)
    finally:
        pipe.send(None)
        process.join()


@contextmanager
def start_baseline_daemon(python, build_directory):
    tests = Path(python).absolute().parents[2] / "tests"
    command = [python, "-c", BASELINE_DAEMON, build_directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tests, **pipes) as process:
        yield process.stdout.readline().strip(), psutil.Process(process.pid)


def run_closed_loop(daemon, samples, client_count, request_count):
    """Each client sends its next request on a response. Return wall-clock and daemon CPU time."""
    (address, process), (body, headers) = daemon, clients.encode_request(samples)
    headers |= {"Host": address, "Content-Length": len(body)}
    lines = [f"POST {clients.INFER_PATH} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    message = "\r\n".join([*lines, "", ""]).encode() + body
    host, port = address.split(":")
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(client_count):
            connection = stack.enter_context(socket.create_connection((host, int(port)), 60))
            selector.register(connection, selectors.EVENT_READ, bytearray())
        start, start_cpu = time.perf_counter(), sum(process.cpu_times()[:2])
        for key in selector.get_map().values():
            key.fileobj.sendall(message)
        completed = 0
        while completed < request_count:
            for (connection, _, _, received), _ in selector.select():
                received += connection.recv(1 << 20)
                head, separator, body = received.partition(b"\r\n\r\n")
                if separator and len(body) == int(
                    re.search(rb"(?im)^content-length: (\d+)", head)[1]
                ):
                    if not head.startswith(b"HTTP/1.1 200"):
                        raise RuntimeError(f"the daemon responded {bytes(received)!r}")
                    received.clear()
                    completed += 1
                    if completed + client_count <= request_count:
                        connection.sendall(message)
        return time.perf_counter() - start, sum(process.cpu_times()[:2]) - start_cpu


def benchmark_daemon(directory, images, arguments):
    hwgen.build(create_image_model(hidden=128), directory / "design")
    with ExitStack() as stack:
        daemons = {"this version": stack.enter_context(start_daemon(directory / "design"))}
        if arguments.baseline:
            baseline = start_baseline_daemon(arguments.baseline, directory / "baseline")
            daemons["baseline"] = stack.enter_context(baseline)
        print("Samples per second of wall-clock time, and per CPU second of the daemon")
        for client_count, batch_size, request_count in (
            (32, 1, 2000),
            (1, 1, 400),
            (1, 100, 200),
            (1, 10_000, 6),
        ):
            samples = np.resize(images, (batch_size, *images.shape[1:]))
            workload = (samples, client_count, request_count)
            times = measure_medians(
                *(partial(run_closed_loop, d, *workload) for d in daemons.values())
            )
            for name, (wall, cpu) in zip(daemons, batch_size * request_count / times, strict=True):
                print(
                    f"  {client_count:2} clients, batch {batch_size:6,}, {name:12} "
                    f"{wall:9,.0f} {cpu:9,.0f}"
                )


def benchmark_speed(directory, images, arguments):
    benchmark_path(directory / "path", images, arguments)
    benchmark_daemon(directory / "daemon", images, arguments)


def benchmark_clients(directory, images, arguments):
    model, part_count, request_count = create_image_model(), 5, 10_000
    hwgen.build(model, directory / "design", fault_masks="ram")
    images = images[:500]
    expected = np.concatenate([model.scores(image[None]) for image in images])
    with start_daemon(directory / "design", 2 * request_count) as (address, process):
        for seed in range(part_count):
            outcomes = clients.run_clients(
                address, images, expected, 8, request_count // part_count, seed
            )
            print(f"{dict(outcomes)}; {process.memory_info().rss / 2**20:.1f} MiB")
        print(f"{clients.get_metric(address, 'hwgen_card_resets_total'):.0f} resets")


def benchmark_repair(directory, images, arguments):
    """Serve the test set on a device whose faults grow in the middle of the first pass."""
    model, batch_size = hwgen.Model.load(arguments.model), 50
    x, y = load_test_data(model, arguments.data, samples=arguments.samples)
    design = hwgen.build(
        model, directory / "design", fault_masks="ram", target_cycles=arguments.target_cycles
    ).path
    expected = {}
    for spec in arguments.faults:
        fault_map = parse_faults(spec).draw(layers_of(model.network), 0)
        expected[spec] = compute_scores(calibrate_model(model, fault_map), x)
        stored = compute_scores(replace(model, network=fault_map.apply(model.network)), x)
        print(
            f"{spec}, reference: {np.mean(stored.argmax(1) == y):.2%} as stored, "
            f"{np.mean(expected[spec].argmax(1) == y):.2%} calibrated"
        )
    first, second = arguments.faults
    damage_index = len(x) // 10 + batch_size // 2
    command = [sys.executable, "-m", "hwgen", "serve", design, "--port", "0", "--json"]
    command += ["--inject-faults", first, "--inject-faults", f"{second}:after={damage_index}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            address = json.loads(process.stdout.readline())["url"].removeprefix("http://")
            with closing(HTTPConnection(address, timeout=3600)) as connection:

                def score_images(images):
                    batches = np.split(images, range(batch_size, len(images), batch_size))
                    requests = map(clients.encode_request, batches)
                    return np.concatenate(
                        [clients.send_request(connection, *r)[2] for r in requests]
                    )

                during, after = score_images(x[: 2 * damage_index]), score_images(x)
            matches = [
                (during == scores[: len(during)]).all(axis=1) for scores in expected.values()
            ]
            print(
                f"Results from damaged memory: {np.sum(~np.any(matches, axis=0))} of {len(during)}"
            )
            print(
                f"After the repair: {np.mean(after.argmax(1) == y):.2%} on {len(x):,} samples; ",
                end="",
            )
            print(f"{np.sum((after != expected[second]).any(axis=1))} differ from the reference")
            for name in ("self_tests_total", "faults", "self_test_seconds", "calibration_seconds"):
                print(f"hwgen_{name} {clients.get_metric(address, f'hwgen_{name}'):g}")
        finally:
            process.terminate()


def benchmark_sequences(directory, images, arguments):
    """Two sequences of equal length take turns on the core, with one frame each."""
    design = hwgen.build(arguments.model, directory / "b", streaming=True, pipeline="on-chip").path
    print("Simulated cycles per request of one frame, with a switch before each")
    for name in ("checkpoints", "replay only"):
        simulator = Simulator(design)
        with Driver(design, simulator) as driver:
            if name == "replay only":
                driver.save_membranes = lambda: None
            for frame_count, round_count in ((10, 2), (300, 2 if name == "replay only" else 60)):
                states = [SequenceState(driver, 1 << 25) for _ in range(2)]
                for state in states:
                    state.compute_scores(images[:frame_count])
                start_cycle = simulator.cycle
                for state in states * round_count:
                    state.compute_scores(images[:1])
                cycles = (simulator.cycle - start_cycle) / (2 * round_count)
                print(f"  {name}, after {frame_count:3} frames: {cycles:9,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["speed", "clients", "repair", "sequences"])
    parser.add_argument("--data", default="sample", help="28×28 grey images")
    parser.add_argument("--baseline", help="speed: .venv/bin/python of a checkout of hwgen 0.1.0")
    parser.add_argument("--model", help="repair, sequences: the model file")
    parser.add_argument("--samples", type=int, help="repair: the number of test samples")
    parser.add_argument("--target-cycles", type=float, default=2000, help="repair: of the design")
    parser.add_argument(
        "--faults",
        nargs=2,
        default=["saf:0.1:seed=1001", "saf:0.3:seed=1001"],
        help="repair: before and after; training draws its map with the seed 0",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = globals()[f"benchmark_{arguments.part}"]
        benchmark(Path(directory), load_test_split(arguments.data)[0], arguments)

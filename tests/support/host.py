"""Software models of a device, and a daemon in a thread."""

import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hwgen.builds.devices import read_program
from hwgen.data import load_test_split
from hwgen.network import reference
from hwgen.network.model import Model
from hwgen_common.errors import DeviceTimeout
from hwgen_common.formats.contents import read_contents
from hwgen_common.formats.manifest import MODEL_FILE, read_manifest
from hwgen_common.formats.registers import (
    Register,
    Status,
)
from hwgen_host.daemon.server import Daemon, get_url, open_listener
from hwgen_host.daemon.service import InferenceService
from hwgen_host.daemon.settings import DaemonSettings
from hwgen_host.driver import Driver
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Pipeline
from support.networks import create_spiking_mlp
from support.null_device import NullDevice


def load_sample_images():
    return load_test_split("sample")[0]


def create_image_model(hidden=16, seed=0):
    """A random network behind the paper's pipeline: fragments, Poisson spikes, entropy decoding."""
    images = load_sample_images()[:200]
    pipeline = Pipeline.for_images(
        (1, 28, 28),
        2,
        flat=True,
        encoder=Encoder("poisson"),
        decoder=Decoder("entropy", unit=1 / 32),
        fragmenter=Fragmenter(),
    ).with_cut(images)
    network = create_spiking_mlp(784, hidden, 10, seed=seed)
    return Model.create(network, pipeline, pipeline.encode(images), {})


def create_retrained_model(model):
    """Other weights, and another pipeline, for the same design."""
    synapses = [replace(node, weights=node.weights[::-1]) for node in model.network.synapses]
    pipeline = replace(model.pipeline, decoder=Decoder("sum"))
    return replace(model, network=model.network.with_nodes(*synapses), pipeline=pipeline)


class ReferenceDevice(NullDevice):
    """Computes the integer reference of whichever known model its memories hold.

    Each exchange first pops an entry of `events`: None, a function to call, "timeout" (results
    stay in the link until a reset, and shift later ones), "power" (the device silently restarts)
    or "upset" (the results are wrong, and STATUS reports a memory error).
    """

    def __init__(self, build_directory, *other_models):
        super().__init__(build_directory)
        own_model = Model.load(build_directory / MODEL_FILE)
        self.known_models = [(read_contents(build_directory, self.manifest), own_model.network)]
        for model in other_models:
            contents = read_program(build_directory, self.manifest, model).contents
            self.known_models.append((contents, model.network))
        self.events = deque()
        self.batch_sizes = []
        self.is_disconnected = False
        self.stale_bytes = 0

    def read_register(self, offset):
        return 0xFFFF_FFFF if self.is_disconnected else super().read_register(offset)

    def exchange(self, samples):
        self.batch_sizes.append(len(samples))
        event = self.events.popleft() if self.events else None
        if callable(event):
            event()
        if event == "timeout" or self.is_disconnected:
            self.stale_bytes += 1
            raise DeviceTimeout("no result arrived in time")
        if event == "power":
            self.power_up()
        results, wire = super().exchange(samples), self.manifest.wire
        if event == "upset":
            self.registers[Register.STATUS] = Status.MEMORY_ERROR
        elif network := self.find_loaded_network():
            frames = wire.input.unpack(samples.reshape(-1, wire.frame_bytes), 1)
            outputs = reference.run(network, frames.reshape(-1, wire.frames, *wire.input.shape))
            results = wire.output.pack(outputs, wire.result_bytes)
        return np.roll(results, self.stale_bytes)

    def find_loaded_network(self):
        for contents, network in self.known_models:
            is_fixed = self.manifest.fault_masks != "ram"
            if is_fixed or all(map(np.array_equal, contents.banks, self.banks)):
                return network
        return None

    def reset(self):
        super().reset()
        self.stale_bytes = 0


@contextmanager
def run_daemon(build_directory, device, model_file=None, *, wait_for_ready=True, **options):
    """Yield the `host:port` of a daemon on `device`."""
    settings, manifest = DaemonSettings(port=0, **options), read_manifest(build_directory)
    program, is_ready = read_program(build_directory, manifest), threading.Event()

    def read_model_again():
        return read_program(build_directory, manifest, model_file or build_directory / MODEL_FILE)

    with (
        open_listener(settings) as listener,
        Driver(build_directory, device, program, self_test=True) as driver,
    ):
        daemon = Daemon(InferenceService(driver, settings, read_model_again))
        address = get_url(listener).removeprefix("http://")
        thread = threading.Thread(target=daemon.serve_on, args=(listener, is_ready.set))
        thread.start()
        try:
            assert not wait_for_ready or is_ready.wait(120)
            yield address
        finally:
            daemon.stop()
            thread.join()

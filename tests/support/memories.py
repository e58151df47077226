"""Small designs with chosen memory options, and helpers that run them."""

from dataclasses import replace

import numpy as np

from hwgen.hardware.planner.design import Design
from hwgen.network import reference
from hwgen_common.formats.cell_faults import StuckBits
from hwgen_common.formats.contents import pack_bits, read_contents
from hwgen_host import core_access
from hwgen_sim.verilator import Simulator
from support.networks import RandomNetworkBuilder, draw_inputs, wrap_as_model
from support.plans import draw_plan, write_plan


def create_small_cnn(seed, faults="none", hidden=5, outputs=40):
    builder = RandomNetworkBuilder(seed, (3, 4, 4))
    builder.add_synapse(hidden, (3, 3), padding=(1, 1), bits=7, faults=faults)
    builder.add_neuron(
        bits=8, reset="subtract", late_reset=False, decay=3 + seed % 5, decay_shift=3
    )
    builder.add_synapse(outputs, bits=7, faults=faults)
    builder.add_scale(100)
    network = builder.build_network()
    # Whether a parameter varies by position is part of the structure, so none does here.
    for node in network.nodes:
        fields = {field: getattr(node, field) for field in node.get_stored_bits()}
        by_channel = {name: value[:, :1, :1] for name, value in fields.items() if value.ndim == 3}
        network = network.with_nodes(replace(node, **by_channel))
    return network


def write_design(directory, network, fault_masks, seed=0, prefer=lambda engine: True, **options):
    """A build of a random folding of `network`. `options` are fields of its `Design`."""
    design = Design(network, fault_masks, fault_masks == "ram", **options)
    plan = draw_plan(network, fault_masks, seed, design=design, prefer=prefer)
    return write_plan(directory / "design", wrap_as_model(network), plan)


def draw_stuck_cells(banks, ratio, seed):
    rng, cells = np.random.default_rng(seed), {}
    for number, bank in banks:
        mask = rng.random((bank.rows, bank.width)) < ratio
        if mask.any():
            cells[number] = StuckBits(
                pack_bits(mask), pack_bits(mask & (rng.random(mask.shape) < 0.5))
            )
    return cells


def open_simulator(directory, **options):
    """A simulator whose memories hold the build's own contents."""
    simulator = Simulator(directory, samples_expected=1, **options)
    if core_access.requires_load(simulator.manifest):
        core_access.load_contents(simulator, read_contents(directory, simulator.manifest))
    return simulator


def is_exact(simulator, network, sample_count=4, seed=0):
    wire, inputs = simulator.manifest.wire, draw_inputs(network, sample_count, seed=seed)
    outputs = wire.unpack(simulator.exchange(wire.pack(inputs)))
    return np.array_equal(outputs, reference.run(network, inputs))

"""Networks small enough for the slow simulators, and functions that corrupt their builds."""

import re

from hwgen.builds.sites import locate
from hwgen.network.nodes import Add, Delay
from hwgen_common.formats.manifest import read_manifest
from support.networks import RandomNetworkBuilder

# Each of these is syntax to a shell, to make or to an HDL.
AWKWARD_NAME = 'my "design" $HOME [1]'


def create_saturating_mlp(inputs=13, hidden=7, outputs=3):
    """Its 4-bit membranes get currents far outside their range."""
    builder = RandomNetworkBuilder(1, (inputs,), steps=3)
    builder.add_synapse(hidden, bits=6, faults="stuck-bits")
    builder.add_neuron(bits=4, scaled=False, threshold=3, reset="subtract", late_reset=False)
    builder.add_synapse(outputs, bits=3, faults="stuck-at")
    return builder.build_network()


def create_small_conv():
    builder = RandomNetworkBuilder(2, (2, 3, 4), high=3, steps=2)
    builder.add_synapse(3, (2, 2), padding=(1, 0), bits=4, faults="stuck-at")
    builder.add_neuron(bits=8)
    builder.add_pool("max", (2, 2), (2, 1))
    builder.add_synapse(2, bits=4, faults="stuck-values")
    return builder.build_network()


def create_recurrent_layer():
    """Its loop computes the first step's bias as soon as a reset ends, and so before a load."""
    builder = RandomNetworkBuilder(1, (3,), steps=2)
    builder.add_synapse(2)
    feed_forward = builder.add_scale(40)
    builder.add_node(Delay, "delay", (2,), source="neuron6", shape=(2,))
    builder.add_synapse(2, bits=6)
    builder.add_scale(40)
    builder.add_node(Add, "add", other=feed_forward)
    builder.add_neuron(bits=8, scaled=False)
    return builder.build_network()


def flip_weight(build_directory, node, index):
    """Flip a weight's top bit in its file. Returns the bank, and the row before and after."""
    location = locate(build_directory, node, "weights", index)[-1]
    bank = read_manifest(build_directory).banks[location.bank]
    rows = (build_directory / bank.file).read_text().split()
    before = rows[location.row]
    rows[location.row] = (
        f"{int(before, 16) ^ 1 << location.first_bit + location.bits - 1:0{len(before)}x}"
    )
    (build_directory / bank.file).write_text("\n".join(rows) + "\n")
    return bank, before, rows[location.row]


def edit_file(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count == 1
    path.write_text(text)

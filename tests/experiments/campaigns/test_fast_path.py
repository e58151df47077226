"""The fast path against a full rerun of the reference."""

from dataclasses import replace

import numpy as np
import pytest

from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.faults import BIT_KINDS, KINDS, describe_fault
from hwgen.experiments.campaigns.sampling import draw_faults
from hwgen.experiments.campaigns.simulator import injector
from hwgen.experiments.campaigns.simulator.injections import lower_faults
from hwgen.experiments.campaigns.simulator.program import lower_network
from hwgen.experiments.campaigns.sites import TARGETS, list_nominal_sites
from hwgen.network import reference
from hwgen.network.nodes import INPUT, Add, Delay, Guard
from support import networks
from support.reruns import rerun_fault


def draw_mixed_faults(network, seed):
    """Some of every site and kind, half of them transient."""
    sites = list_nominal_sites(network)
    faults = draw_faults(sites, TARGETS, KINDS, margin=0.3, seed=seed, min_faults_per_bit=0).faults
    rng = np.random.default_rng(seed)
    faults["step"] = rng.integers(-network.steps, network.steps, len(faults)).clip(min=-1)
    return faults


def compare_with_reruns(network, faults=None, seed=0, sample_count=3):
    """Assert equality for each fault, and return the fraction that changed an output."""
    sites, program = list_nominal_sites(network), lower_network(network)
    faults = draw_mixed_faults(network, seed) if faults is None else faults
    inputs = networks.draw_inputs(network, sample_count, seed=seed)
    actual = injector.Injector(program, lower_faults(program, sites, faults)).compute_outputs(
        inputs
    )
    for fault, outputs in zip(faults, actual, strict=True):
        expected = rerun_fault(network, sites, fault, inputs)
        assert np.array_equal(outputs, expected), describe_fault(sites, fault)
    return (actual != reference.run(network, inputs)).reshape(len(faults), -1).any(axis=1).mean()


@pytest.mark.parametrize("family", networks.FAMILIES)
def test_random_networks(family):
    assert np.mean([compare_with_reruns(family(seed), seed=seed) for seed in range(5)]) > 0.1


def test_networks_with_every_node_type():
    seeds = [*range(6), 12, 13, 14]
    imported = map(networks.create_imported_network, seeds)
    assert np.mean([compare_with_reruns(network) for network in imported]) > 0.1


def test_every_fault_of_a_small_network_in_many_batches(monkeypatch):
    """Many faults share a neuron, and so a propagation. The samples fill more than one vector."""
    monkeypatch.setattr(injector, "_BATCH_TRAIN_VALUES", 5000)
    network = networks.create_spiking_mlp(4, 2, 3, steps=7)
    faults = draw_faults(list_nominal_sites(network), TARGETS, BIT_KINDS, margin=0).faults
    assert compare_with_reruns(network, faults, sample_count=11) > 0.2


def test_layers_wider_than_a_vector():
    network = networks.create_spiking_mlp(21, 35, 18, 9, steps=3)
    assert lower_network(network).value_type is np.int32
    assert compare_with_reruns(network) > 0.1


def test_a_node_without_a_kernel_is_refused():
    class UnknownNode(Guard):
        pass

    network = networks.create_spiking_mlp(4, 2, 3)
    node = UnknownNode(name="new", source=network.output, low=0, high=9)
    with pytest.raises(HwgenError, match="new: campaigns have no kernel"):
        lower_network(replace(network, nodes=(*network.nodes, node), output="new"))


def add_convolutional_loop(builder):
    builder.add_node(Delay, "delay", (2, 4, 5), source="neuron4", shape=(2, 4, 5))
    builder.add_synapse(2, (3, 3), padding=(1, 1), bits=4)
    builder.add_node(Add, "add", other=INPUT)
    builder.add_neuron(bits=8)
    builder.add_pool("max", (2, 2), (2, 2), (1, 1))


def add_loop_through_two_layers(builder):
    builder.add_node(Delay, "delay", (3,), source="neuron9", shape=(3,))
    feedback = builder.add_synapse(5, bits=5)
    builder.newest = INPUT
    builder.add_synapse(5, bits=4)
    builder.add_node(Add, "add", other=feedback)
    builder.add_neuron(bits=8)
    builder.add_synapse(3, bits=6)
    builder.add_guard()
    builder.add_neuron(bits=8)


def add_neuron_that_feeds_itself(builder):
    builder.add_node(Delay, "delay", (2, 4, 5), source="neuron2", shape=(2, 4, 5))
    builder.add_node(Add, "add", other=INPUT)
    builder.add_neuron(bits=4, scaled=False)


def add_delay_without_a_loop(builder):
    builder.add_synapse(3, (2, 2))
    spikes = builder.add_neuron()
    builder.add_node(Delay, "delay", shape=builder.shapes[spikes])
    builder.add_node(Add, "add", other=spikes)
    builder.add_node(Add, "add", other=builder.newest)
    builder.add_pool("sum", (2, 2), (1, 1))
    builder.add_neuron(bits=4, scaled=False, emits="membrane")


def add_bounded_weights_and_wide_padding(builder):
    builder.add_synapse(3, (2, 1), (4, 8), (3, 2), bits=6, faults="stuck-bits")
    builder.nodes[0] = replace(builder.nodes[0], read_bound=np.array([3, 20, 9]))
    builder.add_neuron()
    builder.add_synapse(2, (3, 3), (9, 9), (1, 1), bits=6)
    builder.nodes[-1] = replace(builder.nodes[-1], read_bound=np.array(11))


def add_chained_delays(builder):
    builder.add_node(Delay, "delay", (2, 4, 5), source="neuron5", shape=(2, 4, 5), steps=2)
    feedback = builder.add_node(Delay, "delay", shape=(2, 4, 5))
    builder.add_node(Delay, "delay", source=INPUT, shape=(2, 4, 5))
    builder.add_node(Add, "add", other=feedback)
    builder.add_node(Add, "add", other=INPUT)
    builder.add_neuron(bits=4, scaled=False)


@pytest.mark.parametrize(
    "add_nodes",
    [
        add_chained_delays,
        add_convolutional_loop,
        add_loop_through_two_layers,
        add_neuron_that_feeds_itself,
        add_delay_without_a_loop,
        add_bounded_weights_and_wide_padding,
    ],
)
def test_unusual_graphs(add_nodes):
    fractions = []
    for seed in range(2):
        builder = networks.RandomNetworkBuilder(
            seed, (2, 4, 5), high=7, steps=4, constant=seed == 1
        )
        add_nodes(builder)
        fractions.append(compare_with_reruns(builder.build_network(), seed=seed))
    assert np.mean(fractions) > 0.1

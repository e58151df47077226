"""The integer reference against torch, SpikingJelly, snnTorch and plain Python integers."""

import numpy as np
import pytest
import snntorch
import torch
from spikingjelly.activation_based import neuron as jelly
from torch.nn import functional

from hwgen.errors import HwgenError
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Add, Delay, Neuron, Pool, Scale, Synapse
from hwgen.network.ranges import TensorType
from support.networks import FAMILIES, RandomNetworkBuilder, create_imported_network, draw_inputs


def create_single_node_network(node, shape, low, high, steps=1):
    return Network(input=TensorType(shape, low, high), steps=steps, nodes=(node,), output=node.name)


def read_weight_bitwise(weight, mask, value, bits):
    digits = [(value if mask >> bit & 1 else weight) >> bit & 1 for bit in range(bits)]
    return sum(digit << bit for bit, digit in enumerate(digits)) - (digits[-1] << bits)


@pytest.mark.parametrize("bits", [2, 6, 16])
def test_a_dense_layer_is_the_designs_sum(bits):
    builder = RandomNetworkBuilder(bits, (9,), low=-30000, high=30000, steps=1)
    builder.add_synapse(4, bits=bits, faults="stuck-bits")
    network, node = builder.build_network(), builder.nodes[0]
    inputs = draw_inputs(network, 3, density=1)
    zero_points = np.broadcast_to(node.zero_point, 4).tolist()
    stored = np.stack([node.weights, node.stuck_mask, node.stuck_value], axis=-1).tolist()
    expected = [
        [
            sum(
                x * (read_weight_bitwise(*cell, bits) - zero_point)
                for x, cell in zip(sample, row, strict=True)
            )
            for row, zero_point in zip(stored, zero_points, strict=True)
        ]
        for sample in inputs[:, 0].tolist()
    ]
    assert reference.run(network, inputs)[:, 0].tolist() == expected


@pytest.mark.parametrize("seed", range(8))
def test_convolution_and_pooling_equal_torch(seed):
    builder = RandomNetworkBuilder(seed, (3, 7, 8), low=-8, high=7, steps=1)
    kernel, stride, padding = builder.draw_window()
    builder.add_synapse(4, kernel, stride, padding, faults="none")
    builder.add_pool("max", (2, 2), (1, 2), (1, 1))
    builder.add_pool("sum", (2, 1), (2, 1), (1, 0))
    network, node = builder.build_network(), builder.nodes[0]
    inputs = draw_inputs(network, 2, density=1)
    weights = torch.tensor(node.weights - node.zero_point.reshape(-1, 1, 1, 1)).double()
    values = functional.conv2d(torch.tensor(inputs[:, 0]).double(), weights, None, stride, padding)
    values = functional.max_pool2d(values, (2, 2), (1, 2), (1, 1))
    values = functional.avg_pool2d(values, (2, 1), (2, 1), (1, 0), divisor_override=1)
    assert np.array_equal(reference.run(network, inputs)[:, 0], values.numpy())


STEPS = 8
# Multiples of 2^STEPS stay integers through every halving, so the float neurons are exact too.
CURRENTS = np.random.default_rng(0).integers(-40, 100, (50, STEPS, 6)) << STEPS
THRESHOLD = 90 << STEPS


def run_halving_neuron(**fields):
    node = Neuron(
        name="n", source=INPUT, membrane_bits=24, threshold=THRESHOLD, decay_shift=1, **fields
    )
    return reference.run(
        create_single_node_network(node, (6,), -(2**15), 2**15 - 1, STEPS), CURRENTS
    )


@pytest.mark.parametrize(("reset", "v_reset"), [("value", 0.0), ("subtract", None)])
def test_a_neuron_equals_spikingjellys(reset, v_reset):
    node = jelly.LIFNode(2.0, decay_input=False, v_threshold=float(THRESHOLD), v_reset=v_reset)
    spikes = [node(torch.tensor(CURRENTS[:, step]).double()) for step in range(STEPS)]
    expected = torch.stack(spikes, 1).numpy()
    assert 0.1 < expected.mean() < 0.9
    assert np.array_equal(run_halving_neuron(reset=reset), expected)


def test_a_late_reset_equals_snntorchs():
    # snnTorch fires above its threshold, so it gets one just below ours.
    node = snntorch.Leaky(beta=0.5, threshold=THRESHOLD - 2**-9)
    spikes = [node(torch.tensor(CURRENTS[:, step]).float())[0] for step in range(STEPS)]
    late = run_halving_neuron(reset="subtract", late_reset=True)
    assert np.array_equal(late, torch.stack(spikes, 1).numpy())
    assert not np.array_equal(late, run_halving_neuron(reset="subtract"))


def test_the_membrane_saturates_and_the_shift_rounds_down():
    scale = Scale(name="s", source=INPUT, gain=3, offset=-1, shift=1)
    neuron = Neuron(
        name="n", source="s", membrane_bits=4, threshold=7, reset="none", emits="membrane"
    )
    network = Network(input=TensorType((1,), -9, 9), steps=4, nodes=(scale, neuron), output="n")
    traces = reference.trace(network, np.array([9, 0, -9, -2]).reshape(1, 4, 1))
    assert traces["s"].ravel().tolist() == [13, -1, -14, -4]
    assert traces["n"].ravel().tolist() == [7, 6, -8, -8]


def test_a_delay_closes_a_loop():
    nodes = (
        Delay(name="before", source="n", shape=(1,)),
        Add(name="sum", source=INPUT, other="before"),
        Neuron(name="n", source="sum", membrane_bits=4, threshold=1, decay=0),
    )
    network = Network(input=TensorType((1,), -1, 1), steps=5, nodes=nodes, output="n")
    inputs = np.array([0, 1, 0, -1, 0]).reshape(1, 5, 1)
    assert reference.run(network, inputs).ravel().tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("family", [*FAMILIES, create_imported_network])
def test_values_stay_within_their_inferred_ranges(family):
    for seed in range(10):
        network = family(seed)
        for name, values in reference.trace(network, draw_inputs(network, 8, 0.9)).items():
            for tensor_type in (network.types[name], network.reloadable_types[name]):
                assert values.shape[2:] == tensor_type.shape
                assert tensor_type.low <= values.min() <= values.max() <= tensor_type.high


def create_dense(**fields):
    return Synapse(**{"name": "d", "source": INPUT, "weights": [[1, 2]], "weight_bits": 6} | fields)


@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (lambda: create_dense(weights=[[32]]), "holds -32 to 31"),
        (lambda: create_dense(weights=[[0.5]]), "must hold integers"),
        (lambda: create_dense(weight_bits=17), "must be 2 to 16"),
        (lambda: create_dense(stuck_mask=[[1, 1]]), "stuck_value"),
        (lambda: Neuron(name="n", source=INPUT, membrane_bits=8, threshold=128), "threshold"),
        (lambda: create_single_node_network(create_dense(), (3,), 0, 1), "takes 2 inputs"),
        (
            lambda: create_single_node_network(create_dense(source="x"), (2,), 0, 1),
            "does not come before",
        ),
        (
            lambda: create_single_node_network(create_dense(), (2,), 0, 1, steps=10**6),
            "steps must be",
        ),
        (
            lambda: create_single_node_network(
                Scale(name="s", source=INPUT, gain=[1, 2]), (3,), 0, 1
            ),
            "has shape",
        ),
        (
            lambda: create_single_node_network(
                Pool(name="p", source=INPUT, kind="max", kernel=(3, 3), stride=(1, 1)),
                (1, 2, 2),
                0,
                1,
            ),
            "does not fit",
        ),
        (
            lambda: reference.run(
                create_single_node_network(create_dense(), (2,), 0, 1), np.full((1, 1, 2), 2)
            ),
            "0 to 1",
        ),
    ],
)
def test_what_the_hardware_cannot_hold_is_refused(create, cause):
    with pytest.raises(HwgenError, match=cause):
        create()

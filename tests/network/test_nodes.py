"""Routing nodes, grouped convolution, several spikes per step and float32, against torch."""

import dataclasses

import numpy as np
import pytest
import snntorch
import torch
from torch.nn import functional

from hwgen import HwgenError, Model
from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import (
    FLOAT_BITS,
    INPUT,
    Concat,
    Delay,
    Guard,
    Multiply,
    Neuron,
    Node,
    Remap,
    Scale,
    StepScale,
    Synapse,
)
from hwgen.network.ranges import TensorType
from hwgen_host.pipeline import Pipeline

IMAGES = np.random.default_rng(0).integers(-9, 10, (2, 3, 4, 3, 5))


def create_network(*nodes, input_type=None, steps=3):
    input_type = input_type or TensorType(IMAGES.shape[2:], -9, 9)
    return Network(input=input_type, steps=steps, nodes=nodes, output=nodes[-1].name)


def run_nodes(*nodes):
    return reference.run(create_network(*nodes), IMAGES)


def apply_to_frames(function):
    return function(torch.tensor(IMAGES).double().flatten(0, 1)).unflatten(0, (2, 3)).numpy()


@pytest.mark.parametrize(
    ("mode", "rows", "columns"),
    [
        ("constant", (0, 1, 2, -1, -1), (-1, 0, 1, 2, 3, 4)),
        ("reflect", (0, 1, 2, 1, 0), (1, 0, 1, 2, 3, 4)),
        ("circular", (0, 1, 2, 0, 1), (4, 0, 1, 2, 3, 4)),
    ],
)
def test_remap_equals_torch_padding(mode, rows, columns):
    expected = apply_to_frames(lambda x: functional.pad(x, (1, 0, 0, 2), mode))
    assert np.array_equal(
        run_nodes(Remap(name="r", source=INPUT, rows=rows, columns=columns)), expected
    )


@pytest.mark.parametrize("groups", [2, 4])
def test_grouped_convolution_equals_torch(groups):
    weights = np.random.default_rng(1).integers(-8, 8, (8, 4 // groups, 2, 3))
    node = Synapse(
        name="c", source=INPUT, weights=weights, weight_bits=4, zero_point=2, groups=groups
    )
    centred = torch.tensor(weights - 2).double()
    expected = apply_to_frames(lambda x: functional.conv2d(x, centred, groups=groups))
    assert np.array_equal(run_nodes(node), expected)


def test_delay_multiply_and_concat():
    delayed = np.concatenate([0 * IMAGES[:, :2], IMAGES[:, :1]], axis=1)
    output = run_nodes(
        Delay(name="d", source=INPUT, shape=IMAGES.shape[2:], steps=2),
        Multiply(name="m", source=INPUT, other="d"),
        Concat(name="c", source="m", other=INPUT),
    )
    assert np.array_equal(output, np.concatenate([IMAGES * delayed, IMAGES], axis=2))


def test_step_scale_changes_a_constant_input_on_each_step():
    node = StepScale(name="s", source=INPUT, gain=[1, 2, -3], offset=[0, 1, 0], shift=1)
    network = dataclasses.replace(create_network(node), constant_input=True)
    first = IMAGES[:, 0]
    expected = np.stack([first // 2, (2 * first + 1) // 2, -3 * first // 2], axis=1)
    assert np.array_equal(reference.run(network, IMAGES[:, :1]), expected)


def test_neuron_fires_several_spikes_up_to_its_limit():
    node = Neuron(
        name="n", source=INPUT, membrane_bits=8, threshold=10, reset="subtract", max_spikes=3
    )
    network = create_network(node, input_type=TensorType((1,), -99, 99), steps=5)
    currents = np.array([25, 4, 52, -40, 18]).reshape(1, 5, 1)
    assert reference.run(network, currents).ravel().tolist() == [2, 0, 3, 0, 0]


def test_float_network_equals_snntorch_and_is_stored_exactly(tmp_path):
    torch.manual_seed(0)
    linear, leaky = torch.nn.Linear(6, 5).requires_grad_(False), snntorch.Leaky(0.9, threshold=0.5)
    inputs = torch.randint(0, 4, (20, 8, 6)).float()
    expected = torch.stack([leaky(linear(inputs[:, step]).relu())[0] for step in range(8)], 1)
    dynamics = {"threshold": 0.5, "decay": 0.9, "reset": "subtract", "late_reset": True}
    network = create_network(
        Synapse(name="w", source=INPUT, weights=linear.weight.numpy(), weight_bits=FLOAT_BITS),
        Scale(name="b", source="w", offset=linear.bias.numpy(), gain_bits=FLOAT_BITS),
        Guard(name="relu", source="b", low=0.0, high=np.inf),
        Neuron(name="n", source="relu", membrane_bits=FLOAT_BITS, strict=True, **dynamics),
        input_type=TensorType.create_float((6,)),
        steps=8,
    )
    Model(network, Pipeline.for_integer_frames((6,), 8, 0, 3)).save(tmp_path / "model")
    assert 0.1 < expected.mean() < 0.9
    loaded = Model.load(tmp_path / "model").network
    assert np.array_equal(reference.run(loaded, inputs.numpy()), expected.numpy())


def test_node_without_a_reference_rule_raises():
    with pytest.raises(NotImplementedError, match="no reference rule"):
        run_nodes(Node(name="n", source=INPUT))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([Scale(name="s", source=INPUT, gain=0.5, gain_bits=FLOAT_BITS)], "integer input"),
        ([StepScale(name="s", source=INPUT, gain=[1, 2], offset=[0, 0])], "has 2 steps"),
        ([Remap(name="r", source=INPUT, rows=(3,), columns=(0,))], "row 3"),
        (
            [
                Delay(name="d", source="m", shape=(4, 3, 5)),
                Multiply(name="m", source=INPUT, other="d"),
            ],
            "must delay a neuron",
        ),
    ],
)
def test_inconsistent_network_is_refused(nodes, cause):
    with pytest.raises(HwgenError, match=cause):
        create_network(*nodes)

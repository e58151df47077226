from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from spikingjelly.activation_based import neuron, surrogate

from hwgen.faults import layers_of, parse_faults
from hwgen.network import reference
from hwgen.network.nodes import Neuron, Node
from hwgen.network.nodes.elementwise import AffineNode
from hwgen.training.qat.model import QatModel
from hwgen.training.qat.neurons import QatNeuron
from hwgen.training.results import compute_device_scores
from support import networks

FAMILIES = (
    networks.create_dense_network,
    networks.create_conv_network,
    networks.create_residual_network,
    networks.create_recurrent_network,
    networks.create_imported_network,
)


def fits_mantissa(network, mantissa_bits):
    def count_product_bits(node):
        return network.types[node.name].bits + (node.shift if isinstance(node, AffineNode) else 0)

    decays = [n.membrane_bits + n.decay_shift for n in network.nodes if isinstance(n, Neuron)]
    return max([*map(count_product_bits, network.nodes), *decays]) <= mantissa_bits


@pytest.mark.parametrize("create_network", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "mantissa_bits", "count"), [(torch.float32, 24, 80), (torch.float64, 53, 20)]
)
def test_every_node_equals_the_reference(create_network, dtype, mantissa_bits, count):
    exact = [
        network
        for network in map(create_network, range(count))
        if fits_mantissa(network, mantissa_bits)
    ]
    assert len(exact) >= 3
    for network in exact:
        inputs = networks.draw_inputs(network, 5)
        expected, taps = reference.trace(network, inputs), {}
        qat_model, frames = QatModel(network).eval(), torch.tensor(inputs).to(dtype)
        qat_model(frames, taps)
        for name, values in expected.items():
            actual = taps[name].detach().transpose(0, 1).numpy()
            assert np.array_equal(np.broadcast_to(actual, values.shape), values), name
        # Without taps it may pool before it fires.
        output = qat_model(frames).detach().transpose(0, 1).numpy()
        assert np.array_equal(output, expected[network.output])


@pytest.mark.parametrize("create_network", FAMILIES)
def test_an_untrained_model_exports_the_same_network(create_network):
    for network in map(create_network, range(12)):
        inputs = networks.draw_inputs(network, 5)
        exported = QatModel(network).export_network()
        assert np.array_equal(reference.run(exported, inputs), reference.run(network, inputs))


@pytest.mark.parametrize("reset", ["value", "subtract"])
@pytest.mark.parametrize("stepwise", [False, True])
def test_spikes_and_gradients_equal_spikingjellys(reset, stepwise):
    node = Neuron(
        name="n", source="input", membrane_bits=8, threshold=64, decay_shift=1, reset=reset
    )
    torch.manual_seed(0)
    currents = (torch.randn(5, 7, 11) + 0.5).requires_grad_()
    loss_weights = torch.randn(5, 7, 11)
    reference_neuron = neuron.LIFNode(
        tau=2.0,
        decay_input=False,
        v_reset=0.0 if reset == "value" else None,
        surrogate_function=surrogate.ATan(),
        detach_reset=True,
    )
    expected = torch.stack([reference_neuron(current) for current in currents])
    qat_neuron = QatNeuron(node, quantize=False)
    if stepwise:
        potential, outputs = None, []
        for current in currents:
            charged, potential = qat_neuron.integrate_currents(
                current * 64, potential, 1, returns_state=True
            )
            outputs.append(qat_neuron(charged))
        actual = torch.stack(outputs)
    else:
        actual = qat_neuron(
            qat_neuron.integrate_currents(currents.flatten(0, 1) * 64, None, 5)[0]
        ).view(5, 7, 11)
    assert torch.equal(actual, expected)
    gradients = [
        torch.autograd.grad((s * loss_weights).sum(), currents)[0] for s in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_a_late_reset_has_the_gradient_of_its_plain_equations():
    node = Neuron(
        name="n", source="input", membrane_bits=8, threshold=1, decay_shift=1, late_reset=True
    )
    torch.manual_seed(0)
    current, loss_weights = (torch.randn(7, 11) + 1).requires_grad_(), torch.randn(4, 7, 11)
    potential, spikes = torch.zeros(7, 11), []
    for _ in range(4):
        potential = (potential / 2 + current) * (potential < 1)
        spikes.append(surrogate.ATan()(potential - 1))
    qat_neuron = QatNeuron(node, quantize=False)
    actual = qat_neuron(qat_neuron.integrate_currents(current, None, 4, is_constant=True)[0]).view(
        4, 7, 11
    )
    outputs = actual, torch.stack(spikes)
    assert torch.equal(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad((s * loss_weights).sum(), current) for s in outputs)
    )


def test_a_node_with_no_differentiable_form_is_refused():
    @dataclass(frozen=True, eq=False, kw_only=True)
    class Unknown(Node):
        pass

    network = networks.create_spiking_mlp(4, 3, 2)
    nodes = (*network.nodes, Unknown(name="last", source=network.output))
    with pytest.raises(TypeError, match="last: Unknown has no differentiable form"):
        QatModel(replace(network, nodes=nodes, output="last"))


@pytest.mark.parametrize("create_network", FAMILIES)
def test_scoring_on_a_device_equals_the_reference(create_network):
    model = networks.wrap_as_model(create_network(1))
    samples = networks.draw_inputs(model.network, 9)
    actual = compute_device_scores(model, samples, torch.device("cpu"))
    assert np.array_equal(actual, model.scores(samples))


def test_noisy_weights_are_redrawn_on_each_read_with_their_sigma():
    network = networks.create_spiking_mlp(200, 50, 10)
    first = network.synapses[0]
    blank = replace(
        first, weights=first.weights * 0, zero_point=0, stuck_mask=None, stuck_value=None
    )
    network = network.with_nodes(blank)
    faults = parse_faults("rwf:0.4:sigma=0.2").draw(layers_of(network))
    qat_model = QatModel(network)
    qat_model.set_faults(faults)
    torch.manual_seed(0)
    reads = [
        qat_model.synapses[first.name].compute_centred_weights().detach().numpy() for _ in range(2)
    ]
    noisy = faults.layers[first.name].noisy
    assert not reads[0][~noisy].any()
    assert reads[0][noisy].std() == pytest.approx(0.2 * 31, rel=0.05)
    assert abs(np.corrcoef(reads[0][noisy], reads[1][noisy])[0, 1]) < 0.05
    assert not qat_model.export_network().synapses[0].weights.any()


@pytest.mark.parametrize("kernel", [None, (3, 3)])
def test_training_rounds_sums_to_eight_bits_at_most_and_evaluation_not_at_all(kernel):
    builder = networks.RandomNetworkBuilder(0, (64, 4, 4), high=63)
    builder.add_synapse(64, kernel, bits=8)
    network = builder.build_network()
    inputs = networks.draw_inputs(network, 3)
    qat_model, exact = (
        QatModel(network),
        torch.tensor(reference.run(network, inputs)).transpose(0, 1),
    )
    qat_model.enable_bfloat16()
    rounded = qat_model(torch.tensor(inputs).float())
    assert 0 < ((rounded - exact).abs() / exact.abs().clamp(min=1)).max() <= 2**-8
    assert (qat_model.eval()(torch.tensor(inputs).float()) == exact).all()

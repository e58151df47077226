"""Each framework's own NIR export, against the module that it was exported from."""

import nir
import numpy as np
import pytest
import snntorch
import torch
from snntorch.export_nir import export_to_nir as export_snntorch
from spikingjelly.activation_based import neuron
from spikingjelly.activation_based.nir_exchange import export_to_nir as export_spikingjelly
from torch import nn

import hwgen
from hwgen.importers.pytorch.neurons import reset_state
from support.frameworks import (
    WIDEST,
    amplify_weights,
    norse,
    rockpool,
    rockpool_combinators,
    run_model,
    run_steps,
    sinabs,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SPIKES = (torch.rand(300, 16, 9, generator=torch.Generator().manual_seed(0)) < 0.4).float()


def export_network(framework, create_neurons, **options):
    """The graph of a dense layer with neurons, and the module's own outputs for SPIKES."""
    if framework == "rockpool":
        from rockpool.nn.modules.torch.nir import to_nir

        module = rockpool_combinators.Sequential(rockpool.LinearTorch((9, 6)), create_neurons())
        outputs = module(SPIKES)[0].detach().numpy()
        return to_nir(module), outputs
    container = norse.SequentialState if framework == "norse" else nn.Sequential
    module = amplify_weights(container(nn.Linear(9, 6), create_neurons()))
    if framework == "norse":
        outputs = norse.Lift(module)(SPIKES.transpose(0, 1))[0].transpose(0, 1).detach().numpy()
        return norse.to_nir(module, SPIKES[:3, 0], **options), outputs
    if framework == "sinabs":
        outputs = module(SPIKES).detach().numpy()
        return sinabs.to_nir(module, SPIKES[:1, :1]), outputs
    outputs = run_steps(module, SPIKES)
    reset_state(module)
    if framework == "snntorch":
        return export_snntorch(module, SPIKES[0, 0]), outputs
    return export_spikingjelly(module, SPIKES[:1, 0]), outputs


def create_snntorch(neuron_class=snntorch.Leaky, **options):
    return neuron_class(
        beta=torch.full((6,), 0.8), threshold=torch.ones(6), init_hidden=True, **options
    )


DEFAULT_NEURONS = {
    "snntorch leaky": create_snntorch,
    "snntorch synaptic": lambda: create_snntorch(snntorch.Synaptic, alpha=torch.full((6,), 0.5)),
    "spikingjelly if": lambda: neuron.IFNode(v_reset=-0.5),
    "spikingjelly lif": lambda: neuron.LIFNode(v_reset=-0.5, v_threshold=0.3),
    "spikingjelly plif": lambda: neuron.ParametricLIFNode(decay_input=False),
    "spikingjelly cuba": lambda: neuron.CUBALIFNode(v_reset=-0.3),
    "norse lif": lambda: norse.LIFCell(),
    "norse lif-box": lambda: norse.LIFBoxCell(norse.LIFBoxParameters(v_leak=torch.tensor(0.5))),
    "norse li-box": lambda: norse.LIBoxCell(),
    "norse iaf": lambda: norse.IAFCell(),
    "sinabs iaf": lambda: sinabs.layers.IAF(),
    "sinabs lif": lambda: sinabs.layers.LIF(tau_mem=2.0),
    "sinabs leak": lambda: sinabs.layers.ExpLeak(tau_mem=3.0),
    "rockpool lif": lambda: rockpool.LIFTorch(6, tau_syn=0.003),
    "rockpool dt": lambda: rockpool.LIFTorch(6, tau_syn=0.01, tau_mem=0.05, dt=0.005),
    "rockpool neuron": lambda: rockpool.LIFNeuronTorch(6),
    "rockpool synapse": lambda: rockpool.ExpSynTorch(6),
}


def assert_outputs_match(path, expected):
    assert expected.std() > 0.05
    assert np.isclose(run_model(path, SPIKES), expected, atol=5e-3).mean() > 0.995


@pytest.mark.parametrize("name", DEFAULT_NEURONS)
def test_exporter_is_recognised_without_labels_or_options(name, tmp_path, model_path):
    graph, expected = export_network(name.split()[0], DEFAULT_NEURONS[name])
    # The `nir` package cannot write this one, whose time constants still require gradients.
    if name != "rockpool synapse":
        nir.write(tmp_path / "graph.nir", graph, compression=None)
        graph = tmp_path / "graph.nir"
    hwgen.import_network(graph, model_path, data=SPIKES, **WIDEST)
    assert_outputs_match(model_path, expected)


def test_labels_do_not_select_a_reset_that_the_exporter_refuses(model_path):
    graph, expected = export_network("spikingjelly", neuron.LIFNode)
    hwgen.import_network(graph, model_path, data=(SPIKES, 2.5 * expected.sum(axis=1)), **WIDEST)
    assert_outputs_match(model_path, expected)


def test_norse_takes_the_time_step_of_its_cells(model_path):
    graph, expected = export_network("norse", lambda: norse.LIFCell(dt=0.002), dt=0.002)
    hwgen.import_network(graph, model_path, data=SPIKES, dt=0.002, **WIDEST)
    assert_outputs_match(model_path, expected)


LOST_SETTINGS = {
    "snntorch reset": (lambda: create_snntorch(reset_mechanism="zero"), {"reset": "zero"}),
    "sinabs reset": (
        lambda: sinabs.layers.IAF(
            spike_fn=sinabs.activation.SingleSpike, reset_fn=sinabs.activation.MembraneReset()
        ),
        {"reset": "zero"},
    ),
    "sinabs bound": (lambda: sinabs.layers.IAF(min_v_mem=-1.0), {"min_potential": -1}),
    "sinabs gain": (
        lambda: sinabs.layers.LIF(tau_mem=20.0, norm_input=False),
        {"framework": "sinabs-unnormalized"},
    ),
    "rockpool limit": (lambda: rockpool.LIFTorch(6, max_spikes_per_dt=1), {"max_spikes": 1}),
}


@pytest.mark.parametrize("name", LOST_SETTINGS)
def test_setting_that_the_export_loses_comes_from_an_option_or_the_labels(name, model_path):
    create_neurons, options = LOST_SETTINGS[name]
    graph, expected = export_network(name.split()[0], create_neurons)
    hwgen.import_network(graph, model_path, data=SPIKES, **options, **WIDEST)
    assert_outputs_match(model_path, expected)
    data = (SPIKES, expected.sum(axis=1))
    result = hwgen.import_network(graph, model_path, data=data, **WIDEST)
    assert "most accurate on the labels" in str(result)
    assert_outputs_match(model_path, expected)

from itertools import combinations

import numpy as np
import pytest
import torch

from hwgen.network import reference
from hwgen.network.nodes import Guard, Neuron
from hwgen.training import mitigations
from hwgen.training.devices import seed_rng
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan
from support.training import SMALL_MLP, create_small_images, train_small


@pytest.fixture
def train_mitigation(tmp_path):
    def run_training(mitigation, faults="saf:0.2:onset=2", epochs=2):
        options = {"faults": faults, "epochs": epochs, "learning_rate": 0.02}
        return train_small(tmp_path / "model.safetensors", mitigation=mitigation, **options)

    return run_training


def list_thresholds(model):
    return [int(node.threshold) for node in model.network.nodes if isinstance(node, Neuron)]


@pytest.mark.parametrize(("classes", "bits"), [(2, 7), (10, 7), (16, 7), (17, 15), (200, 15)])
def test_codewords_are_three_bits_apart(classes, bits):
    words = mitigations.create_hamming_codewords(classes)
    assert words.shape == (classes, bits)
    assert min((a != b).sum() for a, b in combinations(words, 2)) >= 3


def test_ecoc_recodes_the_output_layer(train_mitigation):
    result, model = train_mitigation("ecoc", "none", epochs=5)
    assert model.network.types[model.network.output].shape == (7,)
    assert result.accuracy > 0.4


def test_softsnn_bounds_each_read_by_the_rows_largest_fault_free_weight(train_mitigation):
    for node in train_mitigation("softsnn")[1].network.synapses:
        assert np.array_equal(node.read_bound, np.abs(node.weights).max(axis=1))
        assert np.array_equal(np.abs(node.read_weights).max(axis=1), node.read_bound)


def test_falvolt_bypasses_faults_and_learns_thresholds(train_mitigation):
    _, bypassed = train_mitigation("falvolt", "saf:0.3", epochs=3)
    _, exposed = train_mitigation("falvolt-nobypass", "saf:0.3", epochs=3)
    for model, reads in ((bypassed, {0}), (exposed, {-31, 31})):
        first = model.network.synapses[0]
        assert set(first.read_weights[first.stuck_mask != 0]) == reads
        assert list_thresholds(model) != [64, 64, 64]


def test_suppression_zeroes_faulty_currents_only(train_mitigation):
    def measure_suppressed_fraction(faults):
        model = train_mitigation("suppression", faults)[1]
        traces = reference.trace(model.network, model.pipeline.encode(create_small_images().x_test))
        guard = next(node for node in model.network.nodes if isinstance(node, Guard))
        return (traces[guard.name] != traces[guard.source]).mean()

    assert measure_suppressed_fraction("saf:0:onset=2") < 0.001
    assert measure_suppressed_fraction("saf:0.5:onset=2") > 0.02


def test_hopping_disables_the_neurons_that_always_fire(train_mitigation):
    def measure_rates(mitigation):
        model = train_mitigation(mitigation, "saf:0.9:onset=2")[1]
        spikes = reference.trace(
            model.network, model.pipeline.encode(create_small_images().x_train)
        )
        return spikes["dense1_neuron"].mean(axis=(0, 1))

    assert measure_rates("none").max() > 0.99
    assert measure_rates("hopping").max() < 0.995
    assert measure_rates("hopping").min() == 0


def test_tuning_moves_thresholds_to_a_better_accuracy(train_mitigation):
    (plain, _), (tuned, model) = (
        train_mitigation(name, "saf:0.03:onset=2") for name in ("none", "tuning")
    )
    assert list_thresholds(model) != [64, 64, 64]
    assert tuned.accuracy > plain.accuracy


def create_trainer(mitigation, faults):
    plan = make_plan(
        create_small_images(), faults, TrainOptions.check(model=SMALL_MLP, mitigation=mitigation)
    )
    return plan, plan.create_trainer()


def test_routing_keeps_the_fault_free_function():
    plan, trainer = create_trainer("routing+compensate", "none")
    with seed_rng(0):
        trainer.update_statistics()
        frames, weights = (
            next(trainer.iterate_calibration_batches())[0],
            trainer.qat_model.export_network().synapses[0].weights,
        )
        before = trainer(frames)
        mitigations.apply_before_faults(trainer, plan.mitigation_names, plan.faults)
        assert torch.equal(trainer(frames), before)
    assert not np.array_equal(trainer.qat_model.export_network().synapses[0].weights, weights)


def test_routing_moves_the_most_important_neuron_to_the_row_with_fewest_faults():
    plan, trainer = create_trainer("routing", "saf:0.5")
    first, second, _ = trainer.qat_model.synapses.values()
    second.weight.detach()[:, 7] = 31
    row = first.weight[7].clone()
    mitigations.apply_before_faults(trainer, plan.mitigation_names, plan.faults)
    assert torch.equal(first.weight[plan.faults.layers["dense2"].faulty.sum(0).argmin()], row)


@pytest.mark.parametrize("name", ["astrocyte", "lifa"])
def test_the_regularizer_is_the_published_penalty_and_only_lifas_tracks_activity(name):
    plan, trainer = create_trainer(name + "+compensate", "saf:0.3")
    mitigations.apply_before_faults(trainer, plan.mitigation_names, plan.faults)
    w0 = plan.initial.network.synapses[0].weights / 31
    fault_free = ~plan.faults.layers["dense1"].faulty
    surviving = (np.abs(w0) * fault_free).sum(1, keepdims=True) / np.abs(w0).sum(1, keepdims=True)
    q = np.clip(1.03 / (surviving + 0.04), 0.5, 2)
    expected = 1e-4 * ((w0 - q * w0) ** 2 / (w0**2 + 1e-6))[fault_free].mean()
    regularizer = trainer.regularizers[0]
    assert regularizer(torch.tensor(2)).item() == pytest.approx(expected, rel=1e-4)
    assert regularizer(torch.tensor(0)).item() == pytest.approx(expected / 3, rel=1e-4)
    trainer(next(trainer.iterate_calibration_batches())[0])
    last = [regularizer(torch.tensor(2)).item() for _ in range(30)][-1]
    assert (last == pytest.approx(expected, rel=1e-4)) == (name == "astrocyte")

from dataclasses import replace

import numpy as np
import pytest
import torch

import hwgen
from hwgen.errors import HwgenError
from hwgen.faults import FaultMap, layers_of, parse_faults
from hwgen.faults.calibration import calibrate_model
from hwgen.training.qat.resampling import FaultResampler
from support import networks
from support.training import create_small_images, train_small

# Unknown faults average out only over many inputs.
WIDE_MLP = "mlp:196-128-10"


def measure_accuracy(model):
    data = create_small_images()
    return (model.scores(data.x_test).argmax(1) == data.y_test).mean()


def draw_map(model, faults):
    return parse_faults(faults).draw(layers_of(model.network))


@pytest.mark.parametrize("faults", ["saf:0.3", "cef:0.3", "rwf:0.3", "ber:0.1"])
@pytest.mark.parametrize("weight", [-31, 0, 20])
def test_resampled_weights_have_the_distribution_of_drawn_maps(faults, weight):
    network, spec = networks.create_spiking_mlp(400, 100, 10), parse_faults(faults)
    node = network.synapses[0]
    network = network.with_nodes(replace(node, weights=np.full_like(node.weights, weight)))
    expected = spec.draw(layers_of(network)).apply(network).synapses[0].read_weights
    resampler = FaultResampler(
        kind=spec.kind,
        ratio_range=spec.ratios * 2,
        weight_bits=node.weight_bits,
        sa0_fraction=spec.sa0_fraction,
        sigma=spec.sigma,
    )
    torch.manual_seed(0)
    weights = torch.full(node.weights.shape, float(weight))
    actual = resampler.draw_weights(weights, spec.ratios[0]).round().numpy()
    histograms = [np.bincount(v.ravel().astype(int) + 32, minlength=64) for v in (actual, expected)]
    assert abs(np.cumsum(histograms[0] - histograms[1])).max() < 0.015 * actual.size
    if spec.kind != "rwf":  # whose clipping at full scale is left out of the mean
        mean = resampler.compute_expected_weights(weights, spec.ratios[0])[0, 0].item()
        assert mean == pytest.approx(expected.mean(), abs=0.4)


def test_a_resampled_model_stores_no_map_and_works_on_unseen_ones(tmp_path):
    path, options = (
        tmp_path / "model.safetensors",
        {"faults": "saf:0.2", "epochs": 5, "model": WIDE_MLP},
    )
    _, fixed = train_small(path, **options)
    result, resampled = train_small(path, resample_faults=True, **options)
    assert FaultMap.from_network(resampled.network).ratio == 0
    assert resampled.provenance["resampled_faults"] == "saf:0.2"
    fixed_accuracy, accuracy = (
        measure_accuracy(replace(m, network=draw_map(m, "saf:0.2:seed=77").apply(m.network)))
        for m in (fixed, resampled)
    )
    assert accuracy > max(0.6, fixed_accuracy + 0.1)
    assert result.accuracy == pytest.approx(accuracy, abs=0.06)
    repaired = hwgen.repair(resampled, path, faults="saf:0.2", data=create_small_images())
    assert repaired.accuracy > accuracy - 0.02
    assert "resampled_faults" not in hwgen.Model.load(path).provenance


def test_a_model_for_a_range_of_ratios_calibrates_to_both_ends(tmp_path):
    options = {"faults": "saf:0..0.4", "resample_faults": True, "epochs": 5, "model": WIDE_MLP}
    _, model = train_small(tmp_path / "model.safetensors", **options)
    assert model.provenance["resampled_faults"] == "saf:0.2"
    for faults in ("none", "saf:0.4"):
        assert measure_accuracy(calibrate_model(model, draw_map(model, faults))) > 0.62


@pytest.mark.parametrize("faults", ["saf:0.03:targets=all", "ber:0.005:targets=all"])
def test_training_and_repair_store_what_faulty_parameter_cells_hold(faults, tmp_path):
    path = tmp_path / "model.safetensors"
    result, model = train_small(path, faults=faults, epochs=4)
    _, unaware = train_small(path, faults=faults.removesuffix(":targets=all"), epochs=4)
    repaired = hwgen.repair(unaware, path, faults=faults, data=create_small_images())
    assert min(result.accuracy, repaired.accuracy) > max(0.7, repaired.accuracy_before)
    for network in (model.network, hwgen.Model.load(path).network):
        for (name, field), cells in draw_map(model, faults).parameters.items():
            stored = getattr(network.by_name[name], field)
            assert not ((stored ^ cells.stuck_value) & cells.stuck_mask).any(), (name, field)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"faults": "none"}, "needs a random fault model"),
        ({"faults": "saf:0.3:cluster=4"}, "independent faults"),
        ({"faults": "saf:0.3", "mitigation": "routing"}, "needs one map"),
        ({"faults": "saf:0..0.5", "resample_faults": False}, "range of ratios"),
    ],
)
def test_faults_that_cannot_be_resampled_are_refused(options, cause, tmp_path):
    with pytest.raises(HwgenError, match=cause):
        train_small(tmp_path / "model.safetensors", **{"resample_faults": True} | options)

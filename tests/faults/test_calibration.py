import itertools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import hwgen
from hwgen.data import load_test_split, load_train_split
from hwgen.faults import FaultMap, layers_of, parse_faults
from hwgen.faults.assignment import assign_channels
from hwgen.faults.calibration import calibrate_model, compute_expected_network
from hwgen.faults.weight_solver import find_nearest_code
from hwgen.network import reference
from hwgen.network.moments import measure_moments
from support.networks import FAMILIES, create_imported_network, draw_inputs, wrap_as_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "model.safetensors"
    hwgen.train(path, model="mlp:784-96-10", faults="saf:0.2", epochs=2, samples=3000)
    model = hwgen.Model.load(path)
    inputs = model.pipeline.encode(load_train_split("sample", samples=1000)[0])
    return hwgen.Model.create(model.network, model.pipeline, inputs, model.provenance)


def measure_accuracy(model):
    x, y = load_test_split("sample")
    return np.mean(model.scores(x).argmax(axis=1) == y)


@pytest.mark.parametrize(
    "spec", ["none", "saf:0.3", "saf:0.2:seed=9", "cef:0.2", "ber:0.03", "saf:0.01:targets=all"]
)
def test_calibration_restores_accuracy_under_exactly_the_new_map(model, spec):
    fault_map = parse_faults(spec).draw(layers_of(model.network))
    faulty, calibrated = fault_map.apply(model.network), calibrate_model(model, fault_map)
    assert measure_accuracy(replace(model, network=faulty)) < measure_accuracy(model) - 0.1
    assert measure_accuracy(calibrated) > measure_accuracy(model) - 0.08
    for name, faults in FaultMap.from_network(faulty).layers.items():
        read = calibrated.network.by_name[name].read_weights
        assert np.array_equal(read & faults.stuck_mask, faults.stuck_value)
    for (name, field), faults in fault_map.parameters.items():
        stored = getattr(calibrated.network.by_name[name], field)
        assert np.array_equal(faults.read_values(stored), stored)


def test_model_without_moments_needs_samples(model):
    model = replace(model, statistics={})
    fault_map = parse_faults("saf:0.3").draw(layers_of(model.network))
    with pytest.raises(hwgen.HwgenError, match="no input moments"):
        calibrate_model(model, fault_map)
    calibrated = calibrate_model(model, fault_map, load_train_split("sample", samples=500)[0])
    assert measure_accuracy(calibrated) > measure_accuracy(model) - 0.08


@pytest.mark.parametrize("family", [*FAMILIES, create_imported_network])
def test_any_network_calibrates_within_its_widths(family):
    for seed in range(6):
        network = family(seed)
        inputs = draw_inputs(network, 32)
        model = hwgen.Model.create(network, wrap_as_model(network).pipeline, inputs, {})
        fault_map = parse_faults("cef:0.2:targets=all").draw(layers_of(network))
        calibrated = calibrate_model(model, fault_map).network
        assert calibrated.reloadable_types == network.reloadable_types
        assert reference.run(calibrated, inputs).shape == reference.run(network, inputs).shape


@pytest.mark.parametrize("spec", ["saf:0.4", "cef:0.4", "ber:0.1"])
def test_expected_weights_are_the_mean_over_maps(spec):
    network = FAMILIES[0](3)
    spec, layers = parse_faults(spec), layers_of(network)
    reads = [spec.draw(layers, seed).apply(network).synapses[0].read_weights for seed in range(300)]
    error = compute_expected_network(network, spec).synapses[0].weights - np.mean(reads, axis=0)
    assert np.abs(error).mean() < 0.5 + 0.04 * layers[0].full_scale


@pytest.mark.parametrize("signed", [False, True])
def test_nearest_code_equals_exhaustive_search(signed):
    codes = np.arange(16) - 8 * signed
    for mask, value in itertools.product(codes, codes):
        feasible = codes[(codes ^ value) & mask & 15 == 0]
        nearest = find_nearest_code(codes, np.full(16, mask), np.full(16, value), 4, signed=signed)
        assert np.isin(nearest, feasible).all()
        assert np.array_equal(abs(nearest - codes), abs(feasible[:, None] - codes).min(axis=0))


def test_command_writes_what_eval_calibrates_and_imports_no_torch(model, tmp_path):
    source, out = tmp_path / "model.safetensors", tmp_path / "calibrated.safetensors"
    model.save(source)
    code = (
        "import sys; from hwgen.cli.main import main; main(sys.argv[1:], standalone_mode=False); "
        "assert 'torch' not in sys.modules"
    )
    arguments = ["calibrate", source, "-o", out, "--faults", "saf:0.3", "--seed", "4", "--json"]
    output = subprocess.check_output([sys.executable, "-c", code, *arguments])
    assert json.loads(output) == {"path": str(out), "fault_ratio": pytest.approx(0.3, abs=1e-4)}
    as_stored = hwgen.evaluate(source, faults="saf:0.3", seed=4)
    calibrated = hwgen.evaluate(source, faults="saf:0.3", seed=4, calibrate=True)
    assert as_stored.accuracy + 0.3 < calibrated.accuracy == hwgen.evaluate(out).accuracy
    with pytest.raises(hwgen.HwgenError, match="is an input"):
        hwgen.calibrate(source, source, faults="saf:0.3")


def test_unlabelled_data_replaces_missing_moments(model, tmp_path):
    np.savez(tmp_path / "samples.npz", x=load_train_split("sample", samples=500)[0])
    model = replace(model, statistics={}, provenance={"data": "own"})
    with pytest.raises(hwgen.HwgenError, match="no input statistics"):
        hwgen.calibrate(model, tmp_path / "out", faults="saf:0.3")
    hwgen.calibrate(model, tmp_path / "out", faults="saf:0.3", data=tmp_path / "samples.npz")
    assert measure_accuracy(hwgen.Model.load(tmp_path / "out")) > measure_accuracy(model) - 0.08


@pytest.mark.parametrize("family", FAMILIES)
def test_channel_assignment_changes_no_output(family):
    network = family(1)
    inputs = draw_inputs(network, 32)
    faulty = parse_faults("saf:0.4").draw(layers_of(network)).apply(network)
    permuted, statistics = assign_channels(network, faulty, measure_moments(network, inputs))
    assert np.array_equal(reference.run(permuted, inputs), reference.run(network, inputs))
    for key, expected in measure_moments(permuted, inputs).items():
        assert key.endswith("components") or statistics[key] == pytest.approx(expected, rel=1e-4)


def test_channel_assignment_moves_weights_onto_cells_that_are_stuck_near_them(model):
    network = model.network
    faulty = parse_faults("saf:0.5:seed=3").draw(layers_of(network)).apply(network)
    stuck = faulty.synapses[-1]
    before, after = (
        np.square(each.synapses[-1].read_weights - stuck.stuck_value)[stuck.stuck_mask != 0].mean()
        for each in (network, assign_channels(network, faulty, model.statistics)[0])
    )
    assert after < 0.7 * before

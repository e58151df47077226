import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import hwgen
from hwgen.cli.main import main
from hwgen.data import select_subset
from hwgen.errors import HwgenError
from hwgen.faults import FaultMap, layers_of, parse_faults, write_fault_map
from hwgen.network import reference
from hwgen.network.nodes import Neuron, Scale
from hwgen.training.checkpoints import Checkpoint
from hwgen.training.devices import seed_rng
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan
from hwgen.training.results import export_model
from support.training import (
    SMALL_MLP,
    create_small_events,
    create_small_images,
    train_small,
    write_layer_file,
)


@pytest.fixture(scope="module")
def model_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("earlier") / "model.safetensors"
    return train_small(path, epochs=0, samples=20)[0].path.read_bytes()


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.safetensors"


def test_the_command_trains_the_sample_to_80_percent_with_30_percent_stuck(output_path):
    arguments = ["--model", "mlp:784-128-10", "--faults", "saf:0.3", "--epochs", "3", "--json"]
    run = CliRunner().invoke(main, ["train", "-o", str(output_path), *arguments])
    reported, model = json.loads(run.stdout), hwgen.Model.load(output_path)
    assert reported["accuracy"] == hwgen.evaluate(output_path).accuracy >= 0.8
    assert FaultMap.from_network(model.network).ratio == pytest.approx(0.3, abs=1e-3)
    assert model.provenance["mitigation"] == "fragment+compensate"
    assert 0.02 < model.activity["dense1_neuron"] < 0.6
    assert list(output_path.parent.iterdir()) == [output_path]
    assert str(output_path.parent).encode() not in output_path.read_bytes()


def test_compensation_learns_where_the_baseline_falls_to_chance(output_path):
    baseline, _ = train_small(output_path, faults="saf:0.7", mitigation="none")
    compensated, model = train_small(
        output_path, faults="saf:0.7", mitigation="compensate", epochs=4
    )
    assert baseline.accuracy < 0.2
    assert compensated.accuracy > 0.65
    # The weight memory must not hold the stuck values, or hardware without masks would pass.
    first = model.network.synapses[0]
    assert (first.weights != first.read_weights).mean() > 0.65


def test_the_baseline_needs_no_multiplier_offset_or_zero_point(output_path):
    result, model = train_small(output_path, mitigation="none", epochs=6, learning_rate=0.02)
    assert result.accuracy > 0.55
    assert model.network.input.is_spikes
    assert all(node.zero_point.tolist() == 0 for node in model.network.synapses)
    scales = [node for node in model.network.nodes if isinstance(node, Scale)]
    assert {(node.gain.tolist(), node.offset.tolist(), node.shift) for node in scales} == {
        (1, 0, 0)
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mitigation": "fragment", "learning_rate": 0.02, "batch_size": 32},
        {"mitigation": "compensate", "weight_bits": 2, "membrane_bits": 4},
        {"mitigation": "compensate", "weight_bits": 16, "membrane_bits": 24, "encoder": "bits:16"},
        {"mitigation": "compensate+ecoc", "encoder": "threshold", "steps": 4},
    ],
)
def test_the_integer_model_predicts_as_the_qat_model_does(options):
    data = create_small_images()
    plan = make_plan(data, "saf:0.2", TrainOptions.check(model=SMALL_MLP, epochs=2, **options))
    with seed_rng(0):
        trainer = plan.create_trainer()
        plan.run_training(trainer)
    trained = trainer.readout(trainer(trainer.loader.encode_samples(data.x_test))).argmax(1).numpy()
    assert (export_model(trainer).scores(data.x_test).argmax(1) == trained).mean() > 0.95
    assert (trained == data.y_test).mean() > 0.2


@pytest.mark.parametrize("faults", ["rwf:0.3", "cef:0.5", "saf:0.5:cluster=4", "saf:0.5:onset=1"])
def test_every_fault_model_trains_and_reaches_the_masks(output_path, faults):
    result, model = train_small(output_path, faults=faults, epochs=3, seed=4)
    drawn = parse_faults(faults).draw(layers_of(model.network), 4)
    for node in model.network.synapses:
        assert np.array_equal(node.stuck_mask != 0, drawn.layers[node.name].faulty)
    assert result.accuracy > 0.6


def test_an_onset_after_the_last_epoch_injects_faults_without_training_for_them(output_path):
    _, baseline = train_small(output_path, mitigation="none", faults="saf:0:onset=2")
    _, faulty = train_small(output_path, mitigation="none", faults="saf:0.3:onset=2")
    for before, after in zip(baseline.network.synapses, faulty.network.synapses, strict=True):
        assert np.array_equal(before.weights, after.weights)
        assert after.stuck_mask.any()


def test_a_measured_map_of_stuck_bits_is_trained_around(output_path, tmp_path):
    _, model = train_small(output_path, epochs=0)
    drawn = parse_faults("saf:0.5").draw(layers_of(model.network))
    top_bit = {
        name: replace(layer, stuck_mask=layer.stuck_mask & 16, stuck_value=layer.stuck_mask & 16)
        for name, layer in drawn.layers.items()
    }
    write_fault_map(tmp_path / "chip.npz", FaultMap(top_bit))
    result, model = train_small(output_path, faults=tmp_path / "chip.npz", epochs=3)
    assert set(np.unique(model.network.synapses[0].stuck_mask)) == {0, 16}
    assert model.provenance["faults"] == "chip.npz"
    assert result.accuracy > 0.65


@pytest.mark.parametrize("stop_after", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"faults": "rwf:0.3", "encoder": "poisson", "shift": 1},
        {"faults": "saf:0.3", "mitigation": "fragment+routing+lifa+suppression+hopping"},
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bytes(
    output_path, monkeypatch, options, stop_after
):
    options = {"epochs": 3, "samples": 400} | options
    train_small(output_path, **options)
    uninterrupted_bytes, save, saves = output_path.read_bytes(), Checkpoint.save, []

    def save_and_interrupt(*arguments):
        saves.append(save(*arguments))
        if len(saves) == stop_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_small(output_path, **options)
    assert output_path.read_bytes() == uninterrupted_bytes
    assert train_small(output_path, **options, seed=1)[0].resumed_epochs == 0
    assert output_path.read_bytes() != uninterrupted_bytes
    assert train_small(output_path, **options)[0].resumed_epochs == stop_after
    assert output_path.read_bytes() == uninterrupted_bytes
    assert list(output_path.parent.iterdir()) == [output_path]


def test_a_residual_convolutional_list_learns_with_spikes_in_every_layer(output_path, tmp_path):
    layers = write_layer_file(
        tmp_path,
        *("conv 8 padding=1", "lif", "maxpool 2 name=a", "conv 8 padding=1", "add a", "if"),
        *("avgpool 2", "dense"),
    )
    options = {"mitigation": "compensate", "faults": "saf:0.3", "quick_epochs": 2, "flip": True}
    result, model = train_small(output_path, model=layers, epochs=3, **options)
    assert result.accuracy > 0.6
    assert model.network.constant_input
    assert {node.weight_bits for node in model.network.synapses} == {8}
    assert min(model.activity.values()) > 0.02


def test_event_data_trains_a_network_with_snntorchs_neurons(output_path, tmp_path):
    leaky = "lif decay=0.9 reset=subtract late=yes"
    layers = write_layer_file(tmp_path, "conv 4", "maxpool 2", leaky, "dense", "dropout 0.1", leaky)
    data = create_small_events()
    result, model = train_small(output_path, data=data, model=layers, epochs=4)
    assert result.accuracy > 0.9
    assert model.network.steps == 6
    assert isinstance(model.network.by_name[model.network.output], Neuron)
    assert np.array_equal(model.pipeline.encode(data.x_train), data.x_train)


def test_signed_features_keep_their_sign(output_path):
    data = create_small_images()
    x_train, x_test = (x.astype(np.float32) / 10 - 9 for x in (data.x_train, data.x_test))
    result, model = train_small(output_path, data=replace(data, x_train=x_train, x_test=x_test))
    assert result.accuracy > 0.65
    assert model.network.input.signed


@pytest.mark.parametrize("level", [np.uint8(1), np.float32(0.01)])
def test_small_values_are_not_encoded_as_zero(output_path, level):
    data = create_small_images()
    x_train, x_test = ((x > 60) * level for x in (data.x_train, data.x_test))
    result, _ = train_small(output_path, data=replace(data, x_train=x_train, x_test=x_test))
    assert result.accuracy > 0.65


def test_an_input_file_is_not_overwritten(tmp_path):
    layers = write_layer_file(tmp_path, "dense")
    with pytest.raises(HwgenError, match="is an input"):
        train_small(layers, model=layers)
    assert layers.read_text() == "dense"


def test_no_epochs_still_calibrate_batch_norm(output_path):
    _, model = train_small(output_path, epochs=0, faults="saf:0.5")
    inputs = model.pipeline.encode(create_small_images().x_train)
    currents = reference.trace(model.network, inputs, ["dense2_scale"])["dense2_scale"]
    assert np.abs(currents.mean(axis=(0, 1))).max() < 8
    assert currents.std(axis=(0, 1)) == pytest.approx(64, rel=0.15)


def test_test_samples_and_held_out_samples_do_not_change_the_model(output_path):
    data = create_small_images()
    first, model = train_small(output_path, validation=100)
    images = data.x_train.copy()
    images[select_subset(data.y_train, 100)] = data.x_train[0]
    changed = replace(data, x_train=images, x_test=255 - data.x_test)
    second, other = train_small(output_path, data=changed, validation=100)
    assert np.array_equal(model.scores(data.x_test), other.scores(data.x_test))
    assert first.validation_accuracy > 0.6 > second.validation_accuracy


def test_training_restores_torchs_state(output_path):
    state = torch.get_rng_state()
    train_small(output_path, samples=100, epochs=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epochs": -1}, "epochs=-1"),
        ({"weight_bits": 17}, "weight_bits=17"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"epoch": 3}, "no such option"),
        ({"mitigation": "magic"}, "unknown mitigation 'magic'"),
        ({"mitigation": "none+fragment"}, "cannot be combined"),
        ({"encoder": "rate"}, "unknown encoder"),
        ({"model": "mlp:784-10"}, "takes 784 inputs, and the data has 196"),
        ({"model": "mlp:196-5"}, "ends in 5 outputs, and needs 10"),
        ({"faults": "saf:0.3:onset=9"}, "after the last of 2 epochs"),
        ({"mitigation": "compensate", "overlap": 2}, "overlap=2 needs a mitigation"),
        ({"quick_epochs": 1}, "needs a constant input"),
        ({"mitigation": "compensate", "quick_epochs": 2}, "must be less than epochs=2"),
        (
            {"mitigation": "compensate", "steps": 60_000, "batch_size": 900},
            "GB are available; batch_size=.* would fit",
        ),
        ({"validation": 1499}, "fewer than 2"),
        ({"data": create_small_events(), "mitigation": "fragment"}, "without fragment"),
        ({"data": create_small_events(), "steps": 3}, "has 6 steps"),
    ],
)
def test_a_bad_option_is_named_and_the_earlier_model_stays(
    output_path, model_bytes, options, cause
):
    output_path.write_bytes(model_bytes)
    with pytest.raises(HwgenError, match=cause):
        train_small(output_path, **options)
    assert output_path.read_bytes() == model_bytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_as_well_as_the_cpu(output_path):
    cpu, gpu = (
        train_small(output_path, faults="saf:0.3", device=name)[0] for name in ("cpu", "cuda")
    )
    assert gpu.accuracy == pytest.approx(cpu.accuracy, abs=0.05)


@pytest.mark.parametrize(("model", "rate"), [("mlp:784-32-10", 0.1), ("vgg7", 0.03)])
def test_large_convolutions_learn_at_a_lower_rate(model, rate):
    plan = make_plan("sample", "saf:0.5", TrainOptions.check(model=model, samples=20))
    assert plan.schedule.learning_rate == pytest.approx(rate, rel=0.01)

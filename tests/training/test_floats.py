import pytest

import hwgen
from hwgen.network.nodes import Neuron
from hwgen.training.devices import seed_rng
from hwgen.training.floats import train_float
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan
from support.training import create_small_images, write_layer_file


@pytest.mark.parametrize("spiking", [True, False])
def test_the_float_network_computes_the_scores_that_were_trained(spiking, tmp_path):
    layers = write_layer_file(
        tmp_path,
        *("conv 6 padding=1", "avgpool 2", "lif name=a", "conv 6 padding=1", "add a"),
        *("lif threshold=0.5", "maxpool 2", "dense"),
    )
    data, options = create_small_images(), {"model": layers, "epochs": 2, "samples": 800}
    model = train_float(data=data, faults="saf:0.3", spiking=spiking, **options)
    assert model.accuracy > 0.5
    assert any(isinstance(node, Neuron) for node in model.network.nodes) == spiking
    assert [layer.weight.shape[0] for layer in model.layers] == [6, 6, 10]

    train_options = TrainOptions.check(mitigation="compensate", **options)
    plan = make_plan(data, "saf:0.3", train_options, spiking=spiking)
    with seed_rng(0):
        trainer = plan.create_trainer(quantize=False, spiking=spiking)
        plan.run_training(trainer)
    expected = trainer.readout(trainer(trainer.loader.encode_samples(data.x_test))).detach().numpy()
    model.save(tmp_path / "float.safetensors")
    actual = hwgen.Model.load(tmp_path / "float.safetensors").scores(data.x_test)
    # A potential within a rounding error of its threshold may fire in only one of the two.
    assert (abs(actual - expected).max(axis=1) < 1e-3).mean() > 0.97

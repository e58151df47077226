from dataclasses import replace

import numpy as np
import pytest
import torch

from hwgen.training.batches import BatchLoader, augment_images, encode_images
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan
from hwgen.training.recipes import GENERAL_RECIPE
from support.training import SMALL_MLP, create_small_images, write_layer_file


def create_plan(faults="none", **options):
    options = TrainOptions.check(**{"model": SMALL_MLP} | options)
    return make_plan(create_small_images(), faults, options)


def test_augmentation_only_shifts_and_mirrors():
    images = torch.zeros(400, 2, 9, 9, dtype=torch.uint8)
    images[:, 1, 4, 2] = 1
    draws = torch.tensor(np.random.default_rng(0).random((400, 4)))
    augmented = augment_images(images, draws, replace(GENERAL_RECIPE, shift=1, flip=True))
    samples, channels, rows, columns = (set(axis) for axis in np.nonzero(augmented.numpy()))
    assert (augmented.sum(), len(samples), channels) == (400, 400, {1})
    assert (rows, columns) == ({3, 4, 5}, {1, 2, 3, 5, 6, 7})


def test_only_the_recipes_fraction_of_the_images_is_shifted():
    images = torch.zeros(4000, 1, 9, 9, dtype=torch.uint8)
    images[:, 0, 4, 4] = 1
    draws = torch.tensor(np.random.default_rng(0).random((4000, 4)))
    recipe = replace(GENERAL_RECIPE, shift=1, shifted_fraction=0.25)
    is_unmoved = augment_images(images, draws, recipe)[:, 0, 4, 4].float()
    assert float(is_unmoved.mean()) == pytest.approx(0.75 + 0.25 / 9, abs=0.02)


@pytest.mark.parametrize("mitigation", ["compensate", "fragment+compensate"])
@pytest.mark.parametrize("encoder", ["bits:6", "threshold", "poisson"])
def test_the_device_encoder_agrees_with_the_hosts(mitigation, encoder):
    images = create_small_images().x_train
    pipeline = create_plan(mitigation=mitigation, encoder=encoder).pipeline.with_cut(images)
    masks = torch.tensor(pipeline.stored_masks != 0).float()
    torch.manual_seed(0)
    actual = encode_images(torch.tensor(images), pipeline, masks).numpy()
    expected = pipeline.encode(images)
    if encoder == "poisson":
        assert actual.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.07)
    else:
        assert abs(actual - expected).max() <= 1
        assert (actual != expected).mean() < 0.02


@pytest.mark.parametrize(
    ("faults", "options"),
    [
        ("saf:0.3", {"spike_density": 0.1, "shift": 2, "flip": True}),
        ("rwf:0.3", {"encoder": "poisson"}),
        ("ber:0.05", {}),
        ("saf:0..0.5", {"resample_faults": True}),
        ("ber:0.05", {"resample_faults": True}),
    ],
)
def test_a_step_stays_on_its_device_and_reads_nothing_on_the_host(faults, options, tmp_path):
    """Meta tensors hold no values, so reading one raises, as does mixing them with CPU tensors."""
    layers = write_layer_file(
        tmp_path,
        "conv 4 padding=1",
        "lif",
        "maxpool 2 name=a",
        "conv 4 padding=1",
        "add a",
        "if",
        "dense",
    )
    plan, meta = create_plan(faults, model=layers, **options), torch.device("meta")
    trainer = plan.create_trainer()
    if plan.resampled_faults:
        trainer.resample_faults(plan.spec, is_compensated=True)
    else:
        trainer.inject_faults(plan.faults, is_compensated=True)
    trainer.to(meta)
    loader = BatchLoader(*plan.splits.train, trainer.loader.pipeline, plan.recipe, 32, meta)
    frames, labels = next(loader.iterate_epoch(np.random.default_rng(0)))
    schedule_row = torch.zeros(3, device=meta)
    trainer.compute_loss(frames, labels, schedule_row, step_count=None, total_batches=9).backward()
    trainer.qat_model.clamp_parameters()
    assert frames.shape == (32, 2, 1, 14, 14)
    assert all(synapse.weight.grad.is_meta for synapse in trainer.qat_model.synapses.values())

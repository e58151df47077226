import pytest

from hwgen.training.layers import load_layers
from hwgen.training.options import TrainOptions, parse_mitigation
from hwgen.training.recipes import select_recipe


def select_for(data, model, mitigation="fragment+compensate", **options):
    names = parse_mitigation(mitigation)
    return select_recipe(data, load_layers(model), names, TrainOptions.check(**options))


@pytest.mark.parametrize(
    ("data", "model", "options", "expected"),
    [
        ("cifar10", "vgg7", {}, "cifar10"),
        ("cifar10", "resnet18", {"mitigation": "compensate"}, "cifar10"),
        ("mnist", "mlp", {}, "mlp"),
        ("fashion-mnist", "mlp", {"resample_faults": True}, "resampled-mlp"),
        ("mnist", "mlp:784-128-10", {}, "general"),
        ("cifar10", "mlp", {}, "general"),
        ("cifar10", "vgg7", {"samples": 1000}, "general"),
        ("cifar10", "vgg7", {"mitigation": "compensate+ecoc"}, "general"),
        ("letters", "vgg7", {}, "general"),
        ("cifar10", "vgg7", {"mitigation": "fragment"}, "paper"),
    ],
)
def test_only_large_jobs_on_known_data_get_long_or_augmented_recipes(
    data, model, options, expected
):
    recipe = select_for(data, model, **options)
    assert recipe.name == expected
    assert (recipe.epochs > 10) == (expected not in ("general", "paper"))
    assert recipe.flip == (expected == "cifar10")


def test_options_replace_the_recipes_values():
    recipe = select_for("cifar10", "vgg7", epochs=2, flip=False, batch_size=7)
    assert (recipe.epochs, recipe.flip, recipe.batch_size, recipe.shift) == (2, False, 7, 0)
    assert select_for("cifar10", "vgg7", epochs=2, shift=3).shift == 3
    assert select_for("mnist", "mlp").shifted_fraction < 1
    assert select_for("mnist", "mlp", shift=2).shifted_fraction == 1

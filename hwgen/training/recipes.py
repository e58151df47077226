"""Default hyperparameters, by mitigation, data set and network family."""

from dataclasses import dataclass, replace

from hwgen.training.layers import AddSpec, ConvSpec, DenseSpec, LayerList
from hwgen.training.options import FitOptions, TrainOptions


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`learning_rate` is for weights that span [−1, 1]. None stands for a rule on the network.

    `shifted_fraction` of the images are shifted by up to `shift` pixels.
    """

    name: str
    epochs: int = 10
    batch_size: int | None = None
    learning_rate: float | None = None
    shift: int = 0
    shifted_fraction: float = 1.0
    flip: bool = False
    input_bits: int = 4
    normalise: bool = False

    def apply_options(self, options: FitOptions) -> "Recipe":
        """A copy in which the options that are set replace the defaults."""
        names = {"epochs", "batch_size", "learning_rate", "shift", "flip"}
        recipe = self if options.shift is None else replace(self, shifted_fraction=1.0)
        return replace(recipe, **options.model_dump(include=names, exclude_none=True))


PAPER_RECIPE = Recipe(name="paper", batch_size=100)
GENERAL_RECIPE = Recipe(name="general")
REPAIR_RECIPE = Recipe(name="repair", epochs=2)


_CIFAR10_RECIPE = Recipe(
    name="cifar10", epochs=60, batch_size=128, shift=2, flip=True, input_bits=6
)
_MLP_RECIPE = Recipe(
    name="mlp", epochs=40, batch_size=256, learning_rate=0.05, shift=1, shifted_fraction=0.25
)
# New maps regularise the network as augmentation would. With centred inputs, a map does not
# shift the first layer's mean currents.
_RESAMPLED_MLP_RECIPE = Recipe(
    name="resampled-mlp", epochs=24, batch_size=256, learning_rate=0.1, normalise=True
)
# By data set and network family.
_DATASET_RECIPES = {
    ("mnist", "mlp"): _MLP_RECIPE,
    ("fashion-mnist", "mlp"): _MLP_RECIPE,
    ("cifar10", "vgg"): _CIFAR10_RECIPE,
    ("cifar10", "resnet"): _CIFAR10_RECIPE,
}
# A network with fewer channels and hidden neurons than this gains little from a long schedule.
_MIN_WIDTH = 512
# Shorter runs underfit, so shifts would only lower their accuracy.
_MIN_SHIFT_EPOCHS = 10


def select_recipe(
    dataset_name: str, layers: LayerList, mitigation_names: tuple[str, ...], options: TrainOptions
) -> Recipe:
    """A data set's own recipe needs all of its samples, and no published mitigation."""
    if "compensate" not in mitigation_names:
        return PAPER_RECIPE.apply_options(options)
    recipe = _DATASET_RECIPES.get((dataset_name, _classify_network(layers)))
    if recipe is None or options.samples or set(mitigation_names) - {"fragment", "compensate"}:
        return GENERAL_RECIPE.apply_options(options)
    if recipe is _MLP_RECIPE and options.resample_faults:
        recipe = _RESAMPLED_MLP_RECIPE
    if options.epochs is not None and options.epochs < _MIN_SHIFT_EPOCHS:
        recipe = replace(recipe, shift=0)
    return recipe.apply_options(options)


def _classify_network(layers: LayerList) -> str:
    channel_count = sum(layer.channels for layer in layers.values() if isinstance(layer, ConvSpec))
    neuron_count = sum(layer.size or 0 for layer in layers.values() if isinstance(layer, DenseSpec))
    if channel_count + neuron_count < _MIN_WIDTH:
        return "small"
    if not channel_count:
        return "mlp"
    return "resnet" if any(isinstance(layer, AddSpec) for layer in layers.values()) else "vgg"


def select_compensated_rate(fault_ratio: float) -> float:
    """Fault-free weights must grow as large as stuck ones, so faults need a higher rate."""
    return 0.04 + 0.2 * min(fault_ratio, 0.3)

"""`hwgen train`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import hwgen
from hwgen.cli.output import json_option, print_result

if TYPE_CHECKING:
    from hwgen.training.results import Training

_FIT_OPTIONS = (
    click.option("--seed", type=int, help="Seeds the fault map and the training.  [default: 0]"),
    click.option("--samples", type=int, help="Use only this many training and test samples."),
    click.option("--validation", type=int, help="Hold out and score this many training samples."),
    click.option("--batch-size", type=int, help="Samples per update.  [default: by recipe]"),
    click.option(
        "--learning-rate",
        type=float,
        help="Adam's peak rate, for weights from -1 to 1.  [default: by recipe]",
    ),
    click.option(
        "--shift",
        type=int,
        help="Shift training images by up to this many pixels.  [default: by recipe]",
    ),
    click.option(
        "--flip/--no-flip",
        default=None,
        help="Mirror half of the training images.  [default: by recipe]",
    ),
    click.option(
        "--spike-density",
        type=float,
        help="Limit the fraction of non-zero inputs of the hidden layers, as a mean weighted by "
        "their operations.",
    ),
    click.option(
        "--device",
        metavar="auto|cpu|cuda",
        help="The device to train on.  [default: a GPU if there is one]",
    ),
)
FAULTS_HELP = "none, saf:0.3, rwf:0.3, cef:0.3, ber:0.01, or a measured map (.csv or .npz)."


def fit_options(function: Callable[..., None]) -> Callable[..., None]:
    """A decorator that adds the options that `train` and `repair` share."""
    for option in reversed(_FIT_OPTIONS):
        function = option(function)
    return function


def describe_training(result: "Training", *, is_resampled: bool = False) -> str:
    lines = [f"Resumed after epoch {result.resumed_epochs}"] if result.resumed_epochs else []
    faulty = f"{result.fault_ratio:.1%} of its synapses faulty"
    if is_resampled:
        lines.append(f"Wrote {result.path}, with no fault map; scored on unseen maps with {faulty}")
    else:
        lines.append(f"Wrote {result.path}, with {faulty}")
    metrics = describe_metric(result.accuracy, result.rmse)
    if result.r2 is not None:
        metrics += f", MAE {result.mae:.4g} and R² {result.r2:.3f}"
    lines.append(f"{metrics} on {result.samples:,} test samples of {result.data}")
    if validation := describe_metric(result.validation_accuracy, result.validation_rmse):
        lines.append(f"{validation} on the validation samples")
    return "\n".join(lines)


def describe_metric(accuracy: float | None, rmse: float | None) -> str:
    if accuracy is not None:
        return f"Accuracy {accuracy:.2%}"
    return "" if rmse is None else f"RMSE {rmse:.4g}"


@click.command("train")
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The model file.")
@click.option(
    "--data",
    default="sample",
    show_default=True,
    help="A data set's name, a directory, or an .npz or .csv file.",
)
@click.option(
    "--task",
    metavar="classification|regression",
    help="What the labels are.  [default: regression if they have fractions or several columns]",
)
@click.option(
    "--model",
    help="mlp, mlp:784-128-10, vgg7, vgg11, vgg15, resnet18, resnet34, or a file that lists "
    "layers.  [default: mlp]",
)
@click.option("--faults", default="none", show_default=True, help=FAULTS_HELP)
@click.option(
    "--resample-faults/--no-resample-faults",
    default=None,
    help="Draw a new fault map for each batch, so that one model serves every chip. --faults may "
    "then be a range, such as saf:0..0.5.  [default: one fixed map]",
)
@click.option(
    "--mitigation",
    help="none, or names joined by +: fragment, compensate, ecoc, softsnn, routing, astrocyte, "
    "falvolt, falvolt-nobypass, lifa, suppression, hopping, tuning.  "
    "[default: fragment+compensate for images, else compensate]",
)
@click.option(
    "--encoder",
    help="How inputs become integers: poisson, threshold or bits:N.  [default: by recipe]",
)
@click.option("--steps", type=int, help="Time steps per sample.  [default: 2, or the data's own]")
@click.option("--epochs", type=int, help="Passes over the training data.  [default: by recipe]")
@click.option(
    "--weight-bits", type=int, help="Weight width, 2 to 16.  [default: 6, or 8 with convolutions]"
)
@click.option("--membrane-bits", type=int, help="Membrane potential width, 4 to 24.  [default: 8]")
@fit_options
@click.option("--quick-epochs", type=int, help="Run only one time step in this many first epochs.")
@click.option("--overlap", type=int, help="Grow each fragment by this many pixels.")
@click.option("--angle", type=int, help="Cut at this angle (0: horizontal), with no Gini search.")
@click.option(
    "--saliency-weight",
    type=float,
    help="The weight λs of the loss's saliency in the sensitivity map.  [default: 0.1]",
)
@click.option(
    "--projection-weight",
    type=float,
    help="The weight λw of the first layer's weights in the sensitivity map.  [default: 0.1]",
)
@click.option("--rms/--no-rms", default=None, help="Scale each fragment's RMS to 1.  [default: on]")
@click.option(
    "--normalise/--no-normalise",
    default=None,
    help="Learn a normalisation of each input.  [default: on for fragment without compensate]",
)
@json_option
def command(out: Path, as_json: bool, **options: Any) -> None:
    """Train a spiking network under faults, and write its integer model.

    After an interrupt, the same command resumes from the last saved epoch.
    """
    result = hwgen.train(out, on_message=partial(click.echo, err=as_json), **options)
    text = describe_training(result, is_resampled=bool(options["resample_faults"]))
    print_result(result, as_json, text)

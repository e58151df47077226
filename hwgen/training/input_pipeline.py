"""The host pipeline that the options and the recipe select for a data set."""

from dataclasses import replace

import numpy as np

from hwgen.data import Dataset
from hwgen.data.fitting import find_white_level, fit_pipeline, holds_images
from hwgen.errors import HwgenError
from hwgen.training.options import TrainOptions
from hwgen.training.recipes import Recipe
from hwgen_host.pipeline import Encoder, Fragmenter, Normaliser, Pipeline

DEFAULT_STEPS = 2
_FEATURE_BITS = 8
# Scaling a fragment's RMS to 1 raises its brightest pixels to about this value.
_FRAGMENT_FULL_SCALE = 3.0
_FRAGMENTER_OPTIONS = {"overlap", "angle", "saliency_weight", "projection_weight"}


def select_steps(dataset: Dataset, options: TrainOptions) -> int:
    if not dataset.temporal:
        return options.steps or DEFAULT_STEPS
    frame_count = dataset.x_train.shape[1]
    if options.steps not in (None, frame_count):
        raise HwgenError(f"steps={options.steps}, but {dataset.name} has {frame_count} steps")
    return frame_count


def create_pipeline(
    dataset: Dataset,
    options: TrainOptions,
    recipe: Recipe,
    mitigation_names: tuple[str, ...],
    *,
    is_flat: bool,
) -> Pipeline:
    """The pipeline, still without its decoder and its cut."""
    is_compensated, steps = "compensate" in mitigation_names, select_steps(dataset, options)
    fragmenter = None
    if "fragment" in mitigation_names:
        fragmenter = _create_fragmenter(options, dataset.x_train.shape[1:], is_compensated)
    elif unused := options.model_dump(include={*_FRAGMENTER_OPTIONS, "rms"}, exclude_none=True):
        name, value = unused.popitem()
        raise HwgenError(f"{name}={value} needs a mitigation that includes fragment")
    is_scaled = fragmenter is not None and fragmenter.rms_target is not None
    encoder = Encoder.parse(
        options.encoder or (f"bits:{recipe.input_bits}" if is_compensated else "poisson"),
        threshold=0.5 if is_scaled else 0.25,
    )
    if is_scaled and encoder.kind == "bits":
        encoder = replace(encoder, full_scale=min(_FRAGMENT_FULL_SCALE, encoder.high))
    if (
        fragmenter
        or holds_images(dataset)
        or (encoder.kind != "bits" and (options.encoder or find_white_level(dataset)))
    ):
        pipeline = fit_pipeline(
            dataset, steps=steps, flat=is_flat, encoder=encoder, fragmenter=fragmenter
        )
    else:
        bits = encoder.bits if options.encoder else _FEATURE_BITS
        pipeline = fit_pipeline(dataset, steps=steps, flat=is_flat, bits=bits)
    if options.rms and pipeline.fragmenter and pipeline.fragmenter.rms_target is None:
        raise HwgenError(
            f"rms=True would erase the level of each sample, which {dataset.name} needs"
        )
    normalises_by_default = recipe.normalise or (fragmenter is not None and not is_compensated)
    if normalises_by_default if options.normalise is None else options.normalise:
        shape = (pipeline.frames, pipeline.frame_size)
        identity = Normaliser(gain=np.ones(shape), offset=np.zeros(shape), full_scale=8.0)
        pipeline = replace(pipeline, normaliser=identity)
    return pipeline


def _create_fragmenter(
    options: TrainOptions, shape: tuple[int, ...], is_compensated: bool
) -> Fragmenter:
    # With compensation, stripes that overlap widely lose the least accuracy.
    overlap = min(max(shape[-2:]) // 4, 64) if is_compensated else 0
    fragmenter = Fragmenter(overlap=overlap, rms_target=None if options.rms is False else 1.0)
    return replace(fragmenter, **options.model_dump(include=_FRAGMENTER_OPTIONS, exclude_none=True))

"""`hwgen.train`: from data and faults to an integer model."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from hwgen.data import DataSource
from hwgen.faults import FaultSpec
from hwgen.training.checkpoints import Checkpoint
from hwgen.training.devices import seed_rng
from hwgen.training.layers import load_layers, serialize_layers
from hwgen.training.options import TrainOptions
from hwgen.training.plan import TrainingPlan, make_plan
from hwgen.training.results import (
    Training,
    apply_unseen_maps,
    describe_faults,
    export_model,
    identify_faults,
    score_training,
)
from hwgen.training.retraining import adapt_to_parameter_faults
from hwgen_common.files import MODEL_FILE_TYPE, check_output_file

# Faulty gains, offsets and other parameters add this fraction of the epochs.
_ADAPTATION_FRACTION = 0.25


def train(
    out: str | Path,
    *,
    data: DataSource = "sample",
    faults: FaultSpec | str | Path | None = "none",
    on_message: Callable[[str], None] | None = None,
    **options: object,
) -> Training:
    """Train a network under `faults`, and write its integer model to `out`.

    `options` are those of `hwgen train`: the fields of `TrainOptions`. `on_message` receives the
    recipe and the expected time. After an interrupt, the same call resumes from the last saved
    epoch, and gives the same result.
    """
    output_path, train_options = Path(out), TrainOptions.check(**options)
    check_output_file(output_path, MODEL_FILE_TYPE, inputs=[data, faults, train_options.model])
    plan = make_plan(data, faults, train_options)
    splits, seed = plan.splits, train_options.seed
    checkpoint = Checkpoint(
        output_path,
        train_options.model_dump(exclude={"model", "device"}),
        asdict(plan.recipe),
        serialize_layers(load_layers(train_options.model)),
        *identify_faults(plan.spec, plan.faults),
        *splits.train,
    )
    with seed_rng(seed):
        trainer = plan.create_trainer()
        if on_message:
            on_message(plan.describe_recipe())
            remaining_epochs = plan.recipe.epochs - checkpoint.resumed_epochs
            trainer.on_timing = lambda seconds: on_message(
                _describe_time(seconds * remaining_epochs)
            )
        plan.run_training(trainer, checkpoint)
        model = export_model(trainer, plan.resampled_faults)
        if plan.faults.parameters:
            epochs = math.ceil(plan.recipe.epochs * _ADAPTATION_FRACTION)
            model = adapt_to_parameter_faults(
                model, plan.faults, trainer.loader, train_options, epochs
            )
        scored = [model]
        if plan.resampled_faults:
            scored = apply_unseen_maps(model, plan.resampled_faults, seed)
        result = score_training(
            output_path, scored, splits, trainer, plan.faults, checkpoint.resumed_epochs
        )
    replace(model, provenance=model.provenance | _create_provenance(plan, result)).save(output_path)
    checkpoint.remove()
    return result


def _describe_time(seconds: float) -> str:
    duration = f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 1):.0f} s"
    return f"Expected training time: about {duration}"


def _create_provenance(plan: TrainingPlan, result: Training) -> dict[str, object]:
    recipe = plan.recipe
    options = plan.options.model_dump(exclude={"model", "mitigation", "device"}, exclude_none=True)
    resolved = {
        name: getattr(recipe, name) for name in ("epochs", "learning_rate", "shift", "flip")
    }
    return {
        "command": "train",
        "model": Path(plan.options.model).name,
        "faults": describe_faults(plan.spec),
        "mitigation": "+".join(plan.mitigation_names) or "none",
        "recipe": recipe.name,
        "options": options | resolved | {"onset": plan.onset},
        **result.get_provenance(),
    }

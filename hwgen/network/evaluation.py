"""A model's test data, and its accuracy or regression error on them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from hwgen.data import Dataset, DataSource
from hwgen.data.dataset import LabelledSamples
from hwgen.data.loading import create_request, load_split
from hwgen.data.sources import ARRAYS_NAME, get_dataset_name
from hwgen.errors import HwgenError
from hwgen.network import reference
from hwgen.network.model import Model
from hwgen.progress import progress

_BATCH_OUTPUTS = 1 << 22


def compute_scores(model: Model, samples: np.ndarray) -> np.ndarray:
    """Float32 [sample, class] scores, in batches. The pipeline's limits are not applied."""
    network, pipeline = model.network, model.pipeline
    output_count = network.steps * network.types[network.output].size
    batch_size = min(pipeline.batch_size, max(1, _BATCH_OUTPUTS // output_count))
    scores = np.empty((len(samples), count_classes(model)), np.float32)
    for start in progress(range(0, len(samples), batch_size), "evaluating"):
        inputs = pipeline.encode(samples[start : start + batch_size])
        scores[start : start + batch_size] = pipeline.decode(reference.run(network, inputs))
    return scores


def predict(model: Model, samples: np.ndarray) -> np.ndarray:
    """Each raw sample's class index. A tie goes to the lowest class."""
    return compute_scores(model, samples).argmax(axis=1)


def count_classes(model: Model) -> int:
    network = model.network
    return model.pipeline.decoder.count_classes(network.types[network.output].shape)


def get_training_dataset(model: Model) -> str | None:
    name = model.provenance.get("data")
    return None if name is None else str(name)


def describe_data(data: DataSource | None) -> str:
    """`data` as the user wrote it, or its name."""
    return str(data) if isinstance(data, str | Path) else get_dataset_name(data or "sample")


def load_test_data(
    model: Model, data: DataSource | None, *, samples: int | None = None, stratify: bool = True
) -> LabelledSamples:
    """Prepared test samples for `model`, and their class indices or regression targets.

    Without `data` they are the embedded sample, unless the model was made from something else.
    A source with no split of its own is all test data, unless the model was made from it.
    `stratify=False` gives the evenly spaced subset that version-1 campaigns used.
    """
    if samples is not None and samples < 1:
        raise HwgenError(f"samples must be at least 1, not {samples}")
    training_name = get_training_dataset(model)
    if data is None:
        if training_name not in (None, "sample", "fashion-mnist"):
            raise HwgenError(
                f"the model was made from {training_name}, and the default data is a sample of "
                "Fashion-MNIST; give its data set as the data option"
            )
        data = "sample"
    request = replace(
        create_request("test", model.pipeline),
        samples=samples,
        stratify=stratify,
        holds_out=get_dataset_name(data) == training_name != ARRAYS_NAME,
    )
    x, y = load_split(data, request)
    try:
        labels = data.to_labels(y) if isinstance(data, Dataset) else y
        x = model.pipeline.prepare_samples(x)
        return x, model.pipeline.decoder.index_labels(labels, count_classes(model))
    except HwgenError as error:
        raise HwgenError(f"{describe_data(data)}: {error}") from error

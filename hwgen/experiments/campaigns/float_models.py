"""The float32 model of a campaign, which is trained once and kept in the output directory."""

from pathlib import Path

import numpy as np

from hwgen.data import Dataset, DataSource, load_dataset
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns.fingerprints import hash_arrays
from hwgen.experiments.campaigns.selection import FaultSelection
from hwgen.experiments.campaigns.tables import OUTPUT_FILES
from hwgen.experiments.campaigns.version1 import load_float_model
from hwgen.experiments.executor import open_journal
from hwgen.network.model import Model
from hwgen.training.floats import train_float
from hwgen.training.layers import load_layers, serialize_layers

FLOAT_FORMS = ("spiking", "twin")
_MODEL_DIRECTORY, _MODEL_FILE = "float32", "network.safetensors"


def train_float_model(
    layers: Model | str | Path,
    output_directory: Path,
    data: DataSource | None,
    selection: FaultSelection,
    *,
    form: str,
    steps: int | None,
    epochs: int | None,
) -> tuple[Model, Dataset]:
    """The model for the layer list `layers`, and the data set that it was trained on."""
    if form not in FLOAT_FORMS:
        raise HwgenError(f"float32 must be {' or '.join(FLOAT_FORMS)}, not {form!r}")
    if isinstance(layers, Model) or str(layers).endswith(".safetensors") or Path(layers).is_dir():
        raise HwgenError(f"float32={form} trains its own network; give a layer list, not a model")
    # Refuse now what could otherwise be refused only after the training.
    neuron_targets = ["leak", "threshold", "membrane", "spike"] * (form == "spiking")
    selection.check_targets(["weight", "bias", *neuron_targets])
    layer_texts = serialize_layers(load_layers(layers))
    dataset = load_dataset("sample" if data is None else data, frames=steps)
    settings = {
        "float32": form,
        "steps": steps,
        "epochs": epochs,
        "seed": selection.seed,
        "layers": hash_arrays(np.array(layer_texts)),
        "training data": hash_arrays(dataset.x_train, dataset.y_train),
    }
    path, inputs = output_directory / _MODEL_DIRECTORY / _MODEL_FILE, (layers, data)
    if not path.exists():
        with open_journal(output_directory, {"float32": form}, outputs=OUTPUT_FILES, inputs=inputs):
            pass  # a directory that holds another run is refused before the training
    # Training again could round differently on another machine, and so spoil a resumed run.
    with open_journal(path.parent, settings, outputs=[_MODEL_FILE], inputs=inputs) as journal:
        if not (journal.results and path.exists()):
            options: dict = {"steps": steps, "epochs": epochs, "seed": selection.seed}
            model = train_float(data=dataset, model=layers, spiking=form == "spiking", **options)
            model.save(path)
            journal.record_result("accuracy", model.provenance.get("accuracy"))
    return load_float_model(path), dataset

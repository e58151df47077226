import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from hwgen import HwgenError, Model
from hwgen.network import reference
from hwgen_common.formats.model_file import read_model_file, write_model_file
from support.networks import (
    FAMILIES,
    create_conv_network,
    create_imported_network,
    draw_inputs,
    wrap_as_model,
)


@pytest.mark.parametrize("family", [*FAMILIES, create_imported_network])
def test_a_saved_model_computes_the_same_and_saves_to_the_same_bytes(family, tmp_path):
    for seed in range(4):
        model = wrap_as_model(family(seed))
        model.save(tmp_path / "first")
        loaded = Model.load(tmp_path / "first")
        loaded.save(tmp_path / "second")
        inputs = draw_inputs(model.network, 4)
        expected = reference.run(model.network, inputs)
        assert np.array_equal(reference.run(loaded.network, inputs), expected)
        assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    wrap_as_model(create_conv_network(1)).save(path)
    return path


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "not a model file"),
        (lambda data: pickle.dumps({"weights": [1]}), "not a model file"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "no hwgen model"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 7'), "format version 7"),
    ],
)
def test_a_bad_file_gets_one_clear_error(model_path, tmp_path, corrupt, cause):
    (tmp_path / "bad").write_bytes(corrupt(model_path.read_bytes()))
    with pytest.raises(HwgenError, match=cause):
        Model.load(tmp_path / "bad")


def list_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from list_paths(value[key], (*path, key))


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_header_loads_or_is_refused(model_path, data):
    header, tensors = read_model_file(model_path)
    *path, key = data.draw(st.sampled_from(list(list_paths(header))[1:]))
    parent = header
    for step in path:
        parent = parent[step]
    parent[key] = data.draw(st.sampled_from([None, -1, 0, 10**30, 0.5, "", "x", [], [1], {}]))
    damaged = model_path.with_name("damaged")
    write_model_file(damaged, json.loads(json.dumps(header)), tensors)
    try:
        network = Model.load(damaged).network
    except HwgenError as error:
        assert "\n" not in str(error)
    else:
        assert len(reference.run(network, draw_inputs(network, 1))) == 1

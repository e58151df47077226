import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwgen.errors import HwgenError
from hwgen.network.nodes import Add, Neuron
from hwgen.network.ranges import TensorType
from hwgen.training.layers import load_layers, parse_layers, serialize_layers
from hwgen.training.network_builder import NetworkConfig, build_network
from support.training import write_layer_file


def create_network(layers, shape=(3, 32, 32), compensated=True):
    config = NetworkConfig(
        class_count=10,
        output_count=10,
        weight_bits=8,
        membrane_bits=8,
        is_compensated=compensated,
        has_spiking_output=not compensated,
    )
    source = TensorType(shape, 0, 15)
    settings = {"input_unit": 1 / 15, "steps": 2, "constant_input": True, "seed": 0}
    return build_network(layers, config, input_type=source, **settings).network


def create_from_lines(*lines, **settings):
    return create_network(parse_layers(list(lines), "net.txt"), **settings)


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("mlp", [1024, 512, 128, 10]),
        ("MLP:3072-7-10", [7, 10]),
        ("vgg7", [64, 128, 256, 512, 10]),
        ("vgg11", [64, 128, 256, 256, 512, 10]),
        ("VGG-15", [64, 64, 128, 128, 256, 256, 256, 512, 10]),
    ],
)
def test_presets_have_the_papers_widths(name, widths):
    assert [len(node.weights) for node in create_network(load_layers(name)).synapses] == widths


def test_resnet18_has_the_usual_cifar_form():
    network = create_network(load_layers("resnet18"))
    # The usual 11,173,962 parameters, less 9,600 of batch norm and 10 biases.
    assert sum(node.weights.size for node in network.synapses) == 11_164_352
    assert sum(isinstance(node, Add) for node in network.nodes) == 8
    assert {int(n.decay_shift) for n in network.nodes if isinstance(n, Neuron)} == {0}


def test_a_list_sets_windows_and_neurons():
    network = create_from_lines(
        "conv 4 kernel=5x3 stride=2x1 padding=2x0",
        "avgpool 3 stride=2 padding=1",
        "lif decay=0.9 threshold=0.5 reset=subtract late=yes",
        "flatten",
        "dense",
    )
    assert network.types["conv1"].shape == (4, 16, 30)
    assert network.types["pool1"].shape == (4, 8, 15)
    divisor, neuron = network.by_name["pool1_scale"], network.by_name["pool1_neuron"]
    assert divisor.gain / 2**divisor.shift == pytest.approx(1 / 9, rel=1e-3)
    assert neuron.decay / 2**neuron.decay_shift == pytest.approx(0.9, abs=1e-3)
    assert (neuron.threshold, neuron.reset, neuron.late_reset) == (32, "subtract", True)


def test_an_identity_branch_adds_one_threshold_per_spike():
    network = create_from_lines("dense 9", "if name=a", "dense 9", "add a", "if", "dense")
    shortcut = network.by_name[network.by_name["add1"].other]
    assert (shortcut.source, shortcut.shift) == ("dense1_neuron", 0)
    assert shortcut.gain == network.by_name["add1_neuron"].threshold


def test_case_separators_and_line_endings_do_not_change_a_list(tmp_path):
    expected = load_layers(
        write_layer_file(tmp_path, "conv 8 kernel=3x5 padding=1", "lif", "dense 10")
    )
    path = tmp_path / "my net.txt"
    text = "\ufeff# mine\r\n\r\n  Conv\t8, Kernel = 3×5; padding: 1  # first\r\nLIF,,\r\ndense 10;"
    path.write_bytes(text.encode())
    assert list(load_layers(path).values()) == list(expected.values())


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["dense 5", "dnese 10"], "line 2: 'dnese' is not a layer; did you mean dense"),
        (["dense 1,024"], "write a number as"),
        (["conv 8 3"], "channels is set twice"),
        (["conv 8 dilation=2"], "dilation"),
        (["dense 0"], "greater than or equal to 1"),
        (["dense 5", "lif decay=nan"], "finite"),
        (["dense 5", "if decay=0.5", "dense"], "line 2: an `if` neuron has no decay"),
        (["dense 5", "lif threshold=0.001", "dense"], "needs more than membrane_bits=8"),
        (["dense 5", "conv 3"], "line 2: this layer needs an image"),
        (["conv 3 kernel=40"], "does not fit"),
        (["dense 5", "add first"], "no earlier line has name=first"),
        (["dense 5 name=a", "dense 6", "add a"], "shapes .* differ"),
        (["dense 7"], "ends in 7 outputs, and needs 10"),
        (["input 784", "dense"], "takes 784 inputs, and the data has 3072"),
        (["dense 1000000"], "at most 268,435,456 synapses"),
        (["# nothing"], "no dense or conv layer"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(lines, cause):
    with pytest.raises(HwgenError, match=cause):
        create_from_lines(*lines)


def test_serialised_layers_keep_the_text_that_stored_hashes_were_made_from():
    lines = ["input 9", "conv 4 kernel=3x5 name=a", "maxpool all", "lif decay=0.9 late=yes"]
    lines += ["add a from=input", "dropout share=0.2", "flatten", "dense"]
    assert serialize_layers(parse_layers(lines, "net.txt")) == [
        "Input(name=None, source=None, size=9)",
        "Conv(name='a', source=None, channels=4, kernel=(3, 5), stride=(1, 1), padding=(0, 0))",
        "Pooling(name=None, source=None, kind='maxpool', kernel='all', stride=None, "
        "padding=(0, 0))",
        "Neurons(name=None, source=None, kind='lif', decay=0.9, threshold=1, reset='zero', "
        "late=True)",
        "Residual(name=None, source='input', other='a')",
        "Dropout(name=None, source=None, share=0.2)",
        "Flatten(name=None, source=None)",
        "Dense(name=None, source=None, size=None)",
    ]


def test_a_file_of_another_type_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(9))
    for model, cause in ((tmp_path / "x.npy", "UTF-8"), ("vgg9", "neither"), ("mlp:7", "sizes")):
        with pytest.raises(HwgenError, match=cause):
            load_layers(model)


WORDS = ["dense", "conv", "lif", "if", "maxpool", "avgpool", "add", "flatten", "dropout", "input"]
KEYS = ["kernel", "stride", "padding", "decay", "threshold", "reset", "late", "name", "from"]
NUMBERS = ["0", "1", "2", "3", "10", "0.5", "1e-320", "-1", "1e999", "²", "2x3"]
VALUES = st.sampled_from([*NUMBERS, "all", "a", "input", "yes", "subtract"])
SETTING = VALUES | st.builds("{}={}".format, st.sampled_from(KEYS), VALUES) | st.text(max_size=4)
LINE = st.builds(
    lambda word, rest: " ".join([word, *rest]),
    st.sampled_from(WORDS),
    st.lists(SETTING, max_size=2),
)


@settings(max_examples=300)
@given(st.lists(LINE, max_size=3), st.booleans())
def test_any_list_gives_a_classifier_or_a_refusal(lines, compensated):
    with contextlib.suppress(HwgenError):
        network = create_from_lines(*lines, "dense", shape=(2, 5, 5), compensated=compensated)
        assert network.types[network.output].size == 10

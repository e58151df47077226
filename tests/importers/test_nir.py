import ast
import contextlib
import json
import re

import h5py
import nir
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import hwgen
from hwgen import HwgenError, Model
from hwgen.cli.main import main
from hwgen.data import load_test_split
from hwgen.faults import FaultMap
from support.frameworks import run_model, run_snntorch_braille

DT = 1e-4
RNG = np.random.default_rng(0)
WEIGHTS, BIAS, READOUT = RNG.normal(0, 0.6, (12, 8)), RNG.normal(0, 0.1, 12), np.eye(4, 12)
SPIKES = (RNG.random((200, 20, 8)) < 0.3).astype(np.uint8)


@pytest.fixture
def paper_directory(shared_data):
    return shared_data / "models" / "nir-paper"


def create_lif(size=12, r=5.0):
    ones = np.ones(size)
    return nir.LIF(tau=5 * DT * ones, r=r * ones, v_leak=0 * ones, v_threshold=ones)


def create_chain(*nodes):
    return nir.NIRGraph.from_list(*nodes)


def create_small_graph():
    return create_chain(nir.Affine(WEIGHTS, BIAS), create_lif(), nir.Linear(READOUT))


def compute_expected_outputs(reset):
    v, fired, steps = np.zeros((len(SPIKES), 12)), False, []
    for x in SPIKES.swapaxes(0, 1):
        v = v + (-v + 5 * (x @ WEIGHTS.T + BIAS)) / 5
        if reset.endswith("late"):
            v = np.where(fired, v - 1 if "subtract" in reset else 0, v)
        fired = v > 1
        if reset in ("zero", "subtract"):
            v = np.where(fired, v - 1 if reset == "subtract" else 0, v)
        steps.append(fired @ READOUT.T)
    return np.stack(steps, 1)


@pytest.mark.parametrize("reset", ["zero", "subtract", "zero-late", "subtract-late", "none"])
def test_each_reset_follows_the_equations(reset, model_path):
    hwgen.import_network(create_small_graph(), model_path, data=SPIKES, reset=reset)
    assert (
        np.isclose(run_model(model_path, SPIKES), compute_expected_outputs(reset), atol=0.01).mean()
        > 0.99
    )


def test_labels_reveal_a_reset_that_the_file_lost_and_random_ones_do_not(model_path):
    # The second neuron gets one large input, and wins only if its reset keeps the surplus.
    graph = create_chain(nir.Linear(np.diag([1.1, 4.0])), create_lif(2))
    x = np.zeros((40, 8, 2), np.uint8)
    x[:, :2, 0] = x[:, 0, 1] = 1
    result = hwgen.import_network(graph, model_path, data=(x, np.ones(40, int)))
    assert "reset='subtract" in str(result) and result.accuracy == 1
    result = hwgen.import_network(
        create_small_graph(), model_path, data=(SPIKES, np.arange(200) % 4)
    )
    assert "reset='zero'" in str(result)


@pytest.mark.parametrize(("r", "dt"), [(1, None), (1, 1e-3), (1e4, None), (1e3, 1e-3), (2, 0.5)])
def test_an_integrator_adds_its_input_once_under_each_convention(r, dt, model_path):
    graph = create_chain(nir.Linear(np.array([[0.4]])), nir.IF(np.array([r]), np.ones(1)))
    x = np.ones((1, 6, 1))
    hwgen.import_network(graph, model_path, data=x, dt=dt)
    assert run_model(model_path, x).ravel().tolist() == [0, 0, 1, 0, 0, 1]


def test_widths_are_as_narrow_as_the_network_allows(model_path):
    coarse = create_chain(nir.Linear(np.sign(WEIGHTS) / 2), nir.IF(np.ones(12), np.ones(12)))
    assert hwgen.import_network(coarse, model_path, data=SPIKES).weight_bits <= 6
    assert hwgen.import_network(create_small_graph(), model_path, data=SPIKES).weight_bits > 6


def test_each_neuron_gets_its_own_delay(model_path):
    delays = np.array([0, 1, 4, 7] * 3)
    graph = create_chain(nir.Affine(WEIGHTS, BIAS), create_lif(), nir.Delay(delays * DT))
    hwgen.import_network(graph, model_path, steps=20)
    outputs, expected = run_model(model_path, SPIKES), compute_expected_outputs("zero")
    for index, delay in enumerate(delays[:4]):
        shifted = np.pad(expected[:, :, index], ((0, 0), (delay, 0)))[:, :20]
        assert np.mean(outputs[:, :, index] == shifted) > 0.999


def test_a_delay_holds_back_the_bias_too(model_path):
    graph = create_chain(nir.Affine(WEIGHTS, BIAS), nir.Delay(np.full(12, 3 * DT)), create_lif())
    hwgen.import_network(graph, model_path, steps=20)
    outputs = run_model(model_path, SPIKES)[:, 3:, :4]
    assert np.mean(outputs == compute_expected_outputs("zero")[:, :-3]) > 0.999


def test_a_silent_output_is_refused_with_options_that_work(model_path):
    ones = np.ones(12)
    neurons = nir.LIF(tau=10 * ones, r=ones, v_leak=0 * ones, v_threshold=ones)
    graph = create_chain(nir.Linear(np.abs(WEIGHTS) / 5), neurons)
    with pytest.raises(HwgenError, match="never spikes") as error:
        hwgen.import_network(graph, model_path, data=SPIKES)
    hint = re.search("it does spike with (.*);", str(error.value))[1]
    options = {key: ast.literal_eval(value) for key, value in re.findall(r"(\w+)=([^,]+)", hint)}
    assert hwgen.import_network(graph, model_path, data=SPIKES, **options).layers[-1].float_rate


def test_the_command_reports_layers_and_assumptions_and_takes_faults(tmp_path, model_path):
    nir.write(tmp_path / "net.nir", create_small_graph())
    np.savez(tmp_path / "calibration.npz", x_train=SPIKES)
    command = ["import", str(tmp_path / "net.nir"), "-o", str(model_path), "--faults", "saf:0.25"]
    command += ["--data", str(tmp_path / "calibration.npz"), "--membrane-bits", "4"]
    result = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert [layer["kind"] for layer in result["layers"]] == ["dense", "spikes", "dense"]
    assert result["layers"][1]["saturation"] > 0.01 and result["layers"][1]["bits"] == 4
    assert FaultMap.from_network(Model.load(model_path).network).ratio == 0.25
    text = CliRunner().invoke(main, command).stdout
    assert all(word in text for word in ("Saturated", "dt=0.0001", "reset=", "4-bit membranes"))


def test_calibration_never_reads_the_test_split(tmp_path, model_path):
    np.savez(tmp_path / "d.npz", x_train=SPIKES, y_train=np.zeros(200), x_test=np.array([None]))
    assert (
        hwgen.import_network(create_small_graph(), model_path, data=tmp_path / "d.npz").samples
        == 200
    )


def test_a_map_of_stuck_bits_needs_a_width(tmp_path, model_path):
    (tmp_path / "map.csv").write_text("layer,output,input,fault,bit\n1,2,3,SA1,5\n")
    with pytest.raises(HwgenError, match="weight_bits="):
        hwgen.import_network(create_small_graph(), model_path, faults=tmp_path / "map.csv")
    hwgen.import_network(
        create_small_graph(), model_path, faults=tmp_path / "map.csv", weight_bits=6
    )
    assert Model.load(model_path).network.synapses[0].read_weights[2, 3] < 0


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        (create_chain(nir.Linear(WEIGHTS * np.nan), create_lif()), {}, "NaN"),
        (
            create_chain(nir.Linear(WEIGHTS), create_lif(), nir.Delay(np.full(12, 2.5 * DT))),
            {},
            "whole steps of dt",
        ),
        (create_small_graph(), {"dt": 0.01}, "dt="),
        (create_small_graph(), {"dt": float("nan")}, "dt="),
        (create_small_graph(), {"reset": "soft"}, "reset="),
        (create_small_graph(), {"weight_bits": 1}, "weight_bits=1"),
        (create_small_graph(), {"data": SPIKES[..., :7]}, r"\[sample, step, 8\]"),
        (create_small_graph(), {"data": SPIKES, "steps": 5}, "steps=5, but"),
        (create_small_graph(), {"data": SPIKES[:, 0]}, "steps="),
        (create_small_graph(), {"data": SPIKES * np.nan}, "NaN"),
        (create_small_graph(), {"faults": "saf:0.1:layers=3"}, "no layer '3'"),
    ],
)
def test_invalid_input_is_refused_and_keeps_the_existing_model(graph, options, cause, model_path):
    hwgen.import_network(create_small_graph(), model_path, steps=2)
    earlier_content = model_path.read_bytes()
    with pytest.raises(HwgenError, match=cause):
        hwgen.import_network(graph, model_path, **options)
    assert model_path.read_bytes() == earlier_content


def test_damaged_files_are_refused(tmp_path, model_path):
    file = tmp_path / "net.nir"
    nir.write(file, create_small_graph())
    content_bytes = file.read_bytes()
    with h5py.File(file, "r+") as graph:
        graph["node/nodes/lif/type"][()] = "Izhikevich"
    with pytest.raises(HwgenError, match="lif has the type Izhikevich"):
        hwgen.import_network(file, model_path)
    with h5py.File(file, "r+") as graph:
        graph["node/nodes/again"] = graph["node"]
    with pytest.raises(HwgenError, match="nested graphs"):
        hwgen.import_network(file, model_path)
    for content, cause in ((content_bytes[:2000], "damaged"), (b"PK", "not a NIR file")):
        file.write_bytes(content)
        with pytest.raises(HwgenError, match=cause):
            hwgen.import_network(file, model_path)


@settings(max_examples=150)
@given(st.data())
def test_a_graph_with_any_field_changed_is_imported_or_refused(tmp_path_factory, data):
    class Graph(nir.NIRGraph):
        __module__ = "nir.changed"

        def to_dict(self):
            return fields

    ones = np.ones((2, 2, 2))
    nodes = (
        nir.Conv2d((4, 4), np.ones((2, 1, 3, 3)), 1, 1, 1, 1, np.zeros(2)),
        nir.SumPool2d(np.array([2, 2]), np.array([2, 2]), np.array([0, 0])),
        nir.CubaLIF(ones, ones, ones, 0 * ones, ones),
        nir.Flatten({"input": np.array([2, 2, 2])}, 0),
        nir.Affine(WEIGHTS, BIAS),
    )
    fields = create_chain(*nodes).to_dict()
    names = st.sampled_from(sorted(fields["nodes"]))
    node = fields["nodes"][data.draw(names)]
    invalid_values = [
        None,
        "same",
        "IF",
        -1,
        0,
        0.5,
        3,
        1e30,
        np.nan,
        [],
        [2, 3],
        np.ones((3, 1, 1)),
        {},
    ]
    node[data.draw(st.sampled_from(sorted(node)))] = data.draw(st.sampled_from(invalid_values))
    fields["edges"] += data.draw(st.lists(st.tuples(names, names), max_size=1))
    out = tmp_path_factory.getbasetemp() / "changed.safetensors"
    with contextlib.suppress(HwgenError):
        assert hwgen.import_network(Graph.__new__(Graph), out, steps=2).layers


def test_a_faulty_recurrent_current_based_graph_is_exact_in_rtl(tmp_path, model_path):
    ones = np.ones(12)
    graph = create_chain(
        nir.Affine(WEIGHTS, BIAS),
        nir.CubaLIF(2 * DT * ones, 4 * DT * ones, 4 * ones, 0 * ones, ones),
    )
    graph.nodes["back"] = nir.Linear(np.roll(np.eye(12), 1, 0) - np.eye(12))
    graph.edges += [("cubalif", "back"), ("back", "cubalif")]
    hwgen.import_network(graph, model_path, data=SPIKES, faults="saf:0.1", reset="subtract-late")
    hwgen.build(model_path, tmp_path / "design")
    assert run_model(model_path, SPIKES).mean() > 0.05
    assert hwgen.verify(tmp_path / "design", density=0.3, samples=8).mismatches == 0


@pytest.mark.parametrize(
    ("name", "trace"), [("lif_norse", "lif_exact"), ("lif_rockpool", "lif_rockpool")]
)
def test_the_papers_neuron_fires_within_a_step_of_its_recording(
    name, trace, paper_directory, model_path
):
    exact = np.loadtxt(paper_directory / "01_lif" / f"{trace}.csv", delimiter=",")
    x = exact[None, :, :1]
    hwgen.import_network(paper_directory / "01_lif" / f"{name}.nir", model_path, data=x)
    fired, expected = np.flatnonzero(run_model(model_path, x)), np.flatnonzero(exact[:, 2])
    assert len(fired) == len(expected) and np.abs(fired - expected).max() <= 1


def test_the_papers_cnn_classifies_event_recordings(shared_data, paper_directory, model_path):
    data = f"{shared_data / 'nmnist'}:frames=300"
    hwgen.import_network(
        paper_directory / "02_cnn" / "cnn_sinabs.nir", model_path, data=data, samples=2
    )
    x, y = load_test_split(data, samples=8)
    np.testing.assert_array_equal(Model.load(model_path).scores(x).argmax(1), y)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "file", ["braille_noDelay_{}.nir", "extras/braille_noDelay_{}_subgraph.nir"]
)
@pytest.mark.parametrize(("bias", "reset"), [("bias", "zero"), ("noBias", "subtract")])
def test_the_papers_recurrent_networks_follow_snntorch(
    bias, reset, file, is_late, paper_directory, model_path
):
    x = (np.random.default_rng(1).random((8, 256, 12)) < 0.05).astype(np.uint8)
    graph = paper_directory / "03_rnn" / file.format(f"{bias}_{reset}")
    hwgen.import_network(graph, model_path, steps=256, reset=reset + "-late" * is_late)
    state = paper_directory / "03_rnn" / "data" / f"model_noDelay_{bias}_ref_{reset}.pt"
    expected = run_snntorch_braille(torch.load(state, "cpu", weights_only=True), reset, is_late, x)
    assert expected.mean() > 0.01
    assert np.mean(run_model(model_path, x) == expected) > 0.98

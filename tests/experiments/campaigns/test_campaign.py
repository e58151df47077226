"""`hwgen campaign` from its options to its files."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import hwgen
from hwgen.cli.main import main
from hwgen.data import select_subset
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns import tasks
from hwgen.experiments.campaigns.fault_lists import read_fault_table, resolve_fault_list
from hwgen.experiments.campaigns.sites import list_nominal_sites
from hwgen.experiments.executor import JOURNAL_FILE
from hwgen.network import reference
from hwgen_host.pipeline import Decoder
from support import networks
from support.reruns import rerun_fault

NETWORK = networks.create_spiking_mlp(12, 6, 3, steps=3)
SITES = list_nominal_sites(NETWORK)
# The default build folds some of these into its logic, so naming them selects the nominal widths.
NOMINAL_TARGETS = sorted({site.target for site in SITES})
INPUTS, LABELS = networks.draw_inputs(NETWORK, 20, density=0.5), np.arange(20) % 3
DECODER = Decoder("entropy", unit=0.05)
HEADER = "layer,target,index,bit,kind,step\n"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("campaign")
    model = networks.wrap_as_model(NETWORK)
    replace(model, pipeline=replace(model.pipeline, decoder=DECODER)).save(directory / "model")
    np.savez(directory / "data.npz", x_train=INPUTS, y_train=LABELS, x_test=INPUTS, y_test=LABELS)
    return directory


@pytest.fixture
def run_campaign(input_directory, tmp_path, monkeypatch):
    """Campaigns in many small tasks, and without the report's slow plots."""
    monkeypatch.setattr(tasks, "_TASK_FAULTS", 100)
    monkeypatch.setattr(tasks, "_MAX_TASK_SAMPLES", 8)
    monkeypatch.setattr("hwgen.experiments.campaigns.report.write_report", lambda *_: None)

    def run_with_defaults(out="out", model=input_directory / "model", **options):
        defaults = {"data": input_directory / "data.npz"} | (
            {} if "cluster" in options else {"jobs": 1}
        )
        return hwgen.campaign(model, tmp_path / out, **defaults | options)

    return run_with_defaults


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def read_faults(path):
    return resolve_fault_list(read_fault_table(path), SITES, NETWORK.steps).faults


def parse_fault_list(tmp_path, text):
    (tmp_path / "list.csv").write_text(text)
    return read_faults(tmp_path / "list.csv")


def test_each_faults_counts_are_those_of_a_full_rerun(run_campaign, tmp_path):
    result = run_campaign(margin=0.2, targets=NOMINAL_TARGETS)
    table = read_rows(tmp_path / "out/faults.csv")
    fault_free = DECODER.decode(reference.run(NETWORK, INPUTS))
    faults = read_faults(tmp_path / "out/faults.csv")
    for row, fault in zip(table, faults, strict=True):
        scores = DECODER.decode(rerun_fault(NETWORK, SITES, fault, INPUTS))
        is_same_class = scores.argmax(1) == fault_free.argmax(1)
        masked = is_same_class & (scores.max(1) == fault_free.max(1))
        expected = masked, is_same_class & ~masked, ~is_same_class, scores.argmax(1) == LABELS
        counts = [int(row[name]) for name in ("masked", "sdc", "sdc1", "right")]
        assert counts == np.sum(expected, axis=1).tolist()
    weights, sdc1 = ([float(row[name]) for row in table] for name in ("stands_for", "sdc1"))
    assert 0 < result.sdc1 == pytest.approx(np.average(sdc1, weights=weights) / 20, rel=1e-4)
    assert result.masked + result.sdc + result.sdc1 == pytest.approx(1)
    assert result.accuracy == np.mean(fault_free.argmax(1) == LABELS)
    ranking = read_rows(tmp_path / "out/harden.csv")
    rates = [float(row["sdc1"]) for row in ranking]
    assert rates == sorted(rates, reverse=True)
    assert float(ranking[-1]["cumulative_sdc1"]) == float(ranking[-1]["cumulative_bits"]) == 1


def test_a_resumed_run_and_other_workers_give_the_same_files(run_campaign, tmp_path):
    from distributed import LocalCluster

    run_campaign("complete", margin=0.2)
    journal = (tmp_path / "complete" / JOURNAL_FILE).read_bytes()
    (tmp_path / "truncated").mkdir()
    (tmp_path / "truncated" / JOURNAL_FILE).write_bytes(journal[: len(journal) // 2])
    run_campaign("truncated", margin=0.2, jobs=2)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        run_campaign("dask", margin=0.2, cluster=cluster.scheduler_address)
    for name in ("truncated", "dask"):
        assert read_rows(tmp_path / name / "faults.csv") == read_rows(
            tmp_path / "complete/faults.csv"
        )
        assert (tmp_path / name / JOURNAL_FILE).read_bytes().count(b"\n") == journal.count(b"\n")


def test_a_directory_of_another_campaign_is_refused(run_campaign):
    run_campaign(targets="spike")
    other = networks.wrap_as_model(networks.create_spiking_mlp(12, 6, 3, steps=3, seed=1))
    for name, change in {"seed": 1, "samples": 5, "model": other, "step": 0}.items():
        with pytest.raises(HwgenError, match=f"holds a run with {name} ="):
            run_campaign(targets="spike", **{name: change})


def test_string_labels_and_a_subset_that_has_every_class(run_campaign, tmp_path):
    model, names = networks.wrap_as_model(NETWORK), ("ant", "bee", "cat")
    model = replace(model, pipeline=replace(model.pipeline, decoder=replace(DECODER, labels=names)))
    classes = np.repeat([0, 1, 2], [18, 1, 1])
    data = (INPUTS, np.array(names)[classes])
    result = run_campaign(model=model, data=data, samples=6, targets="spike")
    subset = select_subset(classes, 6)
    assert set(classes[subset]) == {0, 1, 2}
    assert result.accuracy == np.mean(model.scores(INPUTS[subset]).argmax(1) == classes[subset])


def test_a_regression_fault_is_critical_beyond_the_tolerance(run_campaign, tmp_path):
    model = networks.wrap_as_model(NETWORK)
    decoder = Decoder("mean", unit=0.05, task="regression")
    model = replace(model, pipeline=replace(model.pipeline, decoder=decoder))
    predictions = model.scores(INPUTS)
    targets = predictions.astype(float) + 0.75
    result = run_campaign(model=model, data=(INPUTS, targets), targets="spike", exhaustive=True)
    assert (result.accuracy, result.tolerance, result.rmse) == (None, 0.75, pytest.approx(0.75))
    assert result.sdc1 > 0 and result.sdc > 0
    path = tmp_path / "out/faults.csv"
    for row, fault in zip(read_rows(path), read_faults(path), strict=True):
        faulty = decoder.decode(rerun_fault(NETWORK, SITES, fault, INPUTS))
        assert int(row["sdc1"]) == (np.abs(faulty - predictions).max(axis=1) > 0.75).sum()
        expected_error = np.square(faulty - targets).mean(axis=1).sum()
        assert float(row["squared_error"]) == pytest.approx(expected_error)


def test_a_fault_list_is_not_overwritten(run_campaign, tmp_path):
    run_campaign(targets="spike")
    with pytest.raises(HwgenError, match="is an input"):
        run_campaign(fault_list=tmp_path / "out/faults.csv")


@pytest.mark.parametrize("column", ["timestep", "steps", "bit_pos", "nodes"])
def test_a_misspelt_column_is_refused(tmp_path, column):
    with pytest.raises(HwgenError, match=f"the column {column} is not read"):
        parse_fault_list(tmp_path, f"layer,target,index,kind,{column}\nneuron2,spike,3,flip,1\n")


def test_dead_and_saturated_neurons(run_campaign, tmp_path):
    result = run_campaign(kind="Dead, saturated", exhaustive=True)
    assert result.faults == result.population == 12
    spikes = reference.trace(NETWORK, INPUTS)["neuron2"]
    for row in read_rows(tmp_path / "out/faults.csv"):
        is_unchanged = (spikes[:, :, int(row["index"])] == (row["kind"] == "saturated")).all(axis=1)
        assert int(row["masked"]) >= is_unchanged.sum()
    assert result.masked < 0.8


def test_the_command_prints_json_and_writes_a_report_in_which_names_stay_text(
    input_directory, tmp_path
):
    name = "=<b>$x$"
    first, second, *rest = NETWORK.nodes
    nodes = (replace(first, name=name), replace(second, source=name), *rest)
    networks.wrap_as_model(replace(NETWORK, nodes=nodes)).save(tmp_path / "model")
    arguments = [tmp_path / "model", "-o", tmp_path / "a b", "--data", input_directory / "data.npz"]
    outcome = CliRunner().invoke(main, ["campaign", *map(str, arguments), "--json"])
    result = json.loads(outcome.stdout)
    assert {"faults", "samples", "seconds", "masked", "sdc", "sdc1"} <= result.keys()
    low, high = result["intervals"]["sdc1"]
    assert low < result["sdc1"] < high
    page = (tmp_path / "a b/report.html").read_text()
    assert "=&lt;b&gt;$x$" in page
    assert name not in page
    assert read_rows(tmp_path / "a b/faults.csv")[0]["layer"] == f"'{name}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"margin": 1}, "margin must be a fraction"),
        ({"margin": float("nan")}, "margin must be a fraction"),
        ({"confidence": 99}, "confidence must be a fraction"),
        ({"margin": 0.1, "exhaustive": True}, "excludes margin=0.1"),
        ({"targets": "wieght"}, "not a target"),
        ({"targets": ""}, "not a target"),
        ({"targets": "guard_low"}, "has no guard_low"),
        ({"targets": "weight", "kind": "dead"}, "need the target spike"),
        ({"step": 3}, "step must be 0 to 2"),
        ({"steps": 3}, "a transient takes step"),
        ({"samples": 0}, "at least 1"),
        ({"fault_list": "absent.csv"}, "no such fault list"),
        ({"fault_list": "any.csv", "kind": "flip"}, "excludes kind=flip"),
        ({"float32": "twin", "rtl": 5}, "needs hardware"),
        ({"fit_per_mbit": 0}, "fit_per_mbit must be above 0"),
        ({"tolerance": 0.1}, "is for regression"),
        ({"targets": "control", "kind": "sa0"}, "take kind=flip"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(run_campaign, tmp_path, options, cause):
    with pytest.raises(HwgenError, match=cause):
        run_campaign(**options)
    assert not (tmp_path / "out").exists()


def test_a_fault_list_as_users_type_it(tmp_path):
    clean = "dense0,weight,27,5,stuck-at-1,\nneuron2,leak,4,1,flip,2\nneuron2,spike,3,0,dead,\n"
    typed = (
        "Radiation test 4\n\nKind;Layer;Parameter;Index;Bit;Step;Notes\n"
        "SA1; Dense0 ;Weights;[2, 3];5;;x\nBit flip;dense0;beta;4.0;1;2\nDEAD;dense0;neuron;3\n"
    )
    faults = parse_fault_list(tmp_path, HEADER + clean)
    assert np.array_equal(parse_fault_list(tmp_path, typed), faults)
    assert faults[["index", "bit", "step"]].tolist() == [(27, 5, -1), (4, 1, 2), (3, 0, -1)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("dense9,weight,0,0,flip,", "has no weight; these have one: dense0, dense3"),
        ("dense0,weight,72,0,flip,", "index must be 0 to 71"),
        ('dense0,weight,"1,002",0,flip,', "an integer"),
        ('dense0,weight,"[6, 0]",0,flip,', r"not in dense0's weight of \[6, 12\]"),
        ("dense0,weight,0,6,flip,", "bit must be 0 to 5"),
        ("dense0,weight,0,,flip,", "give the bit"),
        ("dense0,weight,,0,flip,", "give the index"),
        ("dense0,weight,0,0,flip,3", "step must be 0 to 2"),
        ("dense0,weight,0,0,dead,", "need the target spike"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, cause):
    with pytest.raises(HwgenError, match=f"line 2: .*{cause}"):
        parse_fault_list(tmp_path, HEADER + row)


CELLS = st.sampled_from(["", "0", "2", "71", "-1", "[1;2]", "(9;0)", "()"])


@settings(max_examples=100)
@given(st.lists(CELLS | st.text(max_size=4) | st.integers().map(str), min_size=3, max_size=3))
def test_any_row_is_refused_or_lies_in_the_network(input_directory, cells):
    try:
        [fault] = parse_fault_list(
            input_directory, HEADER + "dense0,weight,{},{},flip,{}".format(*cells)
        )[:1]
    except HwgenError:
        return
    assert 0 <= fault["index"] < 72
    assert 0 <= fault["bit"] < 6
    assert -1 <= fault["step"] < 3

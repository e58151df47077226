"""Campaigns on builds: their stored bits, their state under Verilator, and their protection."""

import csv
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

import hwgen
from hwgen.builds.options import BuildOptions
from hwgen.builds.sites import locate, read_plan
from hwgen.errors import HwgenError
from hwgen.experiments.campaigns import outcomes, replay, report
from hwgen.experiments.campaigns.designs import create_nominal_design
from hwgen.experiments.campaigns.faults import KINDS
from hwgen.experiments.campaigns.hardware_designs import create_plan_design
from hwgen.experiments.campaigns.sampling import draw_faults
from hwgen.experiments.campaigns.sites import TARGETS
from hwgen.experiments.campaigns.upset_tasks import extend_outcomes
from hwgen.hardware.boards.board import load_board
from hwgen.network.nodes import Add, Delay
from hwgen_common.formats.manifest import read_manifest
from hwgen_host.pipeline import Decoder, Pipeline, Quantiser
from hwgen_sim.upsets import UpsetSimulator, list_core_state
from support import networks
from support.plans import draw_plan, write_plan

NETWORK = networks.create_spiking_mlp(12, 6, 3, steps=3)
MODEL = networks.wrap_as_model(NETWORK)
PIXEL_MODEL = hwgen.Model(
    NETWORK,
    Pipeline.for_real_values(
        (12,), 3, Quantiser(low=0, high=1, unit=0.5, pixels=True), Decoder("entropy", 0.1)
    ).to_integer_arithmetic(),
)
DATA = (networks.draw_inputs(NETWORK, 12, density=0.5), np.arange(12) % 3)


@pytest.fixture(scope="module")
def get_build(tmp_path_factory):
    root = tmp_path_factory.mktemp("builds")

    def build_once(protect="detect", fault_masks="rom"):
        directory = root / f"{protect}-{fault_masks}"
        if not directory.exists():
            hwgen.build(MODEL, directory, protect=protect, fault_masks=fault_masks)
        return directory

    return build_once


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_: None)


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("options", [("detect", "rom"), ("full", "rom"), ("detect", "ram")])
def test_the_sites_cover_exactly_the_bits_of_the_memories(get_build, options):
    directory = get_build(*options)
    sites = create_plan_design(read_plan(directory), "design").sites
    banks = read_manifest(directory).banks
    in_tables = (site for site in sites if site.read_words is not None)
    assert sum(site.bit_count for site in in_tables) == sum(b.rows * b.width for b in banks)


def test_a_model_is_ranked_on_the_bits_of_its_default_build(get_build, tmp_path, without_report):
    result = hwgen.campaign(MODEL, tmp_path / "out", data=DATA, jobs=1)
    ranking = read_rows(tmp_path / "out/harden.csv")
    assert {"weight", "mask", "bias", "membrane"} <= {row["target"] for row in ranking}
    for row in ranking:
        locations = locate(get_build(), row["node"], row["target"], 0)
        assert int(row["bit"] or 0) < sum(location.bits for location in locations)
        assert int(row["faults"]) > 3
    assert (result.protection, result.silent_fit, result.hang) == ("detect", 0, 0)
    assert result.fit == pytest.approx(result.unprotected.silent_fit) and result.fit > 0
    assert result.bits > result.unprotected.bits and result.area > result.unprotected.area
    doubled = hwgen.campaign(MODEL, tmp_path / "out", data=DATA, jobs=1, fit_per_mbit=40)
    assert (doubled.fit, doubled.mtbf_hours) == pytest.approx((2 * result.fit, 0.5e9 / result.fit))
    listed = hwgen.campaign(
        MODEL, tmp_path / "listed", data=DATA, fault_list=tmp_path / "out/faults.csv", jobs=1
    )
    counts = [
        [row["sdc1"] for row in read_rows(tmp_path / name / "faults.csv")]
        for name in ("out", "listed")
    ]
    assert counts[0] == counts[1] and listed.fit is None
    hwgen.build(MODEL, tmp_path / "auto", protect="auto", campaign=tmp_path / "out")


def test_upsets_of_unprotected_state_hang_the_core_and_corrupt_results(get_build, tmp_path):
    result = hwgen.campaign(get_build(), tmp_path, data=DATA, rtl=120, jobs=1)
    assert (result.rtl_faults, result.rtl_mismatches) == (120, 0)
    assert result.rtl_faults_with_effect > 30 and result.rtl_faults_reported > 60
    assert result.masked + result.sdc + result.sdc1 + result.hang == pytest.approx(1)
    upsets = [row for row in read_rows(tmp_path / "faults.csv") if row["signal"]]
    assert {row["target"] for row in upsets} == {"control", "pipeline", "buffer", "membrane"}
    assert any(int(row["hang"]) for row in upsets if row["target"] == "control")
    assert any(int(row["sdc"]) for row in upsets if row["target"] == "pipeline")
    assert any(int(row["detected"]) for row in upsets if row["target"] == "membrane")
    assert result.silent_fit > 0
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in (str(get_build()), "protect=none", "MTBF", "Area"))


def strike_all_stored_bits(directory, data):
    """A campaign's result, and by target the faults that corrupt a result."""
    result = hwgen.campaign(directory, directory.with_name("out"), data=data, rtl=40, jobs=1)
    manifest = read_manifest(directory)
    rtl_bits = sum(e.width * (e.depth or 1) for e in list_core_state(directory, manifest))
    external_bits = sum(table.rows * table.width for table in manifest.memory.external_tables)
    assert result.bits == rtl_bits + external_bits and result.rtl_faults_with_effect > 5
    corrupting = defaultdict(list)
    for row in read_rows(directory.with_name("out") / "faults.csv"):
        corrupting[row["target"]] += [row] * bool(int(row["sdc"]) + int(row["sdc1"]))
    return result, corrupting


def test_a_streaming_build_with_unrolled_weights(tmp_path, without_report):
    plan = draw_plan(
        NETWORK.as_streaming(), "baked", 0, prefer=lambda e: e.implementation == "unrolled"
    )
    _, corrupting = strike_all_stored_bits(write_plan(tmp_path / "design", MODEL, plan), DATA)
    assert corrupting["table"] and corrupting["membrane"] and "weight" not in corrupting


def test_a_vhdl_build_with_external_weights_and_an_on_chip_pipeline(tmp_path, without_report):
    options = {"weights": "external", "hdl": "vhdl", "pipeline": "on-chip", "target_cycles": 1e6}
    hwgen.build(PIXEL_MODEL, tmp_path / "design", **options)
    pixels = np.random.default_rng(0).integers(256, size=(12, 3, 12), dtype=np.uint8)
    data = pixels, DATA[1]
    result, corrupting = strike_all_stored_bits(tmp_path / "design", data)
    assert {row["detected"] for row in corrupting["weight"]} == {"1"}
    assert 0.7 < result.unprotected.area / result.area < 1
    options = {"data": data, "targets": "table", "margin": 0.002, "jobs": 1}
    hwgen.campaign(tmp_path / "design", tmp_path / "tables", **options)
    rows = read_rows(tmp_path / "tables/faults.csv")
    assert {row["detected"] for row in rows if int(row["sdc"]) + int(row["sdc1"])} == {"1"}


def test_full_protection_triplicates_the_tables_of_an_on_chip_pipeline(tmp_path):
    options = BuildOptions(pipeline="on-chip", protect="full", target_cycles=1e6)
    plan = options.create_plan(PIXEL_MODEL, load_board("generic"))
    directory = write_plan(tmp_path / "design", PIXEL_MODEL, plan)
    elements = list_core_state(directory, read_manifest(directory))
    copies = Counter(element.path[:-1] for element in elements if not element.is_written)
    assert set(copies.values()) == {3}


def test_stopping_an_upset_at_convergence_changes_no_outcome(
    get_build, tmp_path, monkeypatch, without_report
):
    options = {"data": DATA, "targets": "control,pipeline,buffer", "jobs": 1}
    hwgen.campaign(get_build(), tmp_path / "early", **options)
    monkeypatch.setattr("hwgen_sim.upsets._CHECKPOINT_CYCLES", 10**4)
    hwgen.campaign(get_build(), tmp_path / "late", **options)
    assert read_rows(tmp_path / "early/faults.csv") == read_rows(tmp_path / "late/faults.csv")


def test_full_protection_gives_no_wrong_output_and_no_hang(get_build, tmp_path, without_report):
    result = hwgen.campaign(get_build("full"), tmp_path, data=DATA, kind="flip", rtl=60, jobs=1)
    assert (result.masked, result.fit, result.mtbf_hours) == (1, 0, None)
    assert result.corrected > 0 and result.rtl_faults_reported == 60
    assert result.unprotected.hang > 0 and result.unprotected.sdc1 > 0


def test_a_wrong_prediction_fails_the_replay(get_build, tmp_path, monkeypatch, without_report):
    options = {"data": DATA, "targets": "weight", "rtl": 20, "jobs": 1}
    with monkeypatch.context() as patch:
        patch.setattr(replay, "predict_protection", lambda *_: ([False], [True]))
        with pytest.raises(HwgenError, match=r"the RTL differs .* weight \d+, bit \d"):
            hwgen.campaign(get_build(), tmp_path, **options)
    monkeypatch.setattr(UpsetSimulator, "flip_bit", lambda *_: None)
    with pytest.raises(HwgenError, match="the RTL differs"):
        hwgen.campaign(get_build(), tmp_path, **options)


def test_only_lasting_upsets_extend_to_the_rest_of_the_test_set():
    measured = np.zeros(4, outcomes.OUTCOME)
    measured["samples"] = 5
    measured["sdc"], measured["sdc1"], measured["hang"] = [0, 0, 3, 1], [0, 1, 1, 1], [0, 0, 0, 2]
    extended = extend_outcomes(measured, 105)[["samples", "sdc", "sdc1", "hang"]].tolist()
    assert extended == [(105, 0, 0, 0), (105, 0, 1, 0), (105, 78, 26, 0), (105, 1, 1, 102)]


def test_an_upset_in_a_table_corrupts_the_same_fraction_of_the_test_set():
    short = np.zeros(1, outcomes.OUTCOME)
    short["samples"], short["sdc1"] = 4, 1
    assert extend_outcomes(short, 100, is_permanent=True)[["sdc", "sdc1"]].item() == (0, 25)


def test_a_scrubbed_memory_corrects_an_upset_but_not_a_stuck_cell():
    site = replace(create_nominal_design(NETWORK).sites[0], protection="scrub")
    faults = draw_faults([site], TARGETS, KINDS, margin=0).faults[:3]  # one bit, every kind
    detected, corrected = outcomes.predict_protection([site], faults)
    is_set = bool(NETWORK.synapses[0].weights[0, 0] & 1)
    assert (detected.tolist(), corrected.tolist()) == (
        [is_set, not is_set, True],
        [False, False, True],
    )


def create_network_with_every_target():
    """Convolutional, then recurrent, on a constant input."""
    builder = networks.RandomNetworkBuilder(3, (1, 4, 4), high=7, steps=3, constant=True)
    builder.add_synapse(2, (2, 2), bits=4, faults="stuck-at")
    builder.add_guard()
    builder.add_neuron(bits=8, reset="value")
    builder.add_pool("max", (2, 2), (1, 1))
    builder.add_synapse(5, bits=4)
    forward = builder.add_scale(60)
    builder.add_node(Delay, "delay", (5,), source="neuron10", shape=(5,))
    builder.add_synapse(5, bits=7, faults="none")
    builder.add_node(Add, "add", other=forward)
    builder.add_neuron(bits=8, scaled=False)
    builder.add_synapse(3, bits=6)
    return builder.build_network()


def test_every_nominal_site_and_kind_gives_the_same_outputs_in_rtl(tmp_path):
    network = create_network_with_every_target()
    design, model = create_nominal_design(network), networks.wrap_as_model(network)
    faults = draw_faults(design.sites, TARGETS, KINDS, margin=0.3, min_faults_per_bit=0).faults
    faults["step"] = np.random.default_rng(0).integers(-2, 3, len(faults)).clip(min=-1)
    assert len({design.sites[site].target for site in faults["site"]}) == 11
    samples, unknown = (
        networks.draw_inputs(network, 8, density=0.6),
        np.zeros(len(faults), outcomes.OUTCOME),
    )
    summary = replay.replay_faults(model, design, faults, unknown, samples, tmp_path, len(faults))
    assert summary.fault_count >= 200
    assert summary.with_effect > summary.fault_count // 4

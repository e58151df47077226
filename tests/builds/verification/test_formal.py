"""Each formal proof holds for the generated block, and fails when the block is broken."""

import dataclasses
import json
import re

import pytest
from click.testing import CliRunner

import hwgen
from hwgen.builds.verification.formal.obligations import (
    create_secded_obligation,
    list_block_obligations,
    list_obligations,
)
from hwgen.builds.verification.formal.provers import prove_obligation
from hwgen.cli.main import main
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.streams import Fifo
from hwgen_common.formats.manifest import read_manifest
from support.networks import wrap_as_model
from support.small_designs import create_saturating_mlp, edit_file


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    model = wrap_as_model(create_saturating_mlp())
    return hwgen.build(model, tmp_path_factory.mktemp("formal") / "b", protect="full").path


@pytest.fixture(scope="module")
def obligations(built):
    return [*list_obligations(built, read_manifest(built)), create_secded_obligation(12)]


def test_every_block_of_a_fully_protected_design_is_proved(directory):
    report = json.loads(
        CliRunner().invoke(main, ["verify", str(directory), "--formal", "--json"]).stdout
    )
    assert report["failed"] == 0 and report["proved"] == len(report["proofs"])
    methods = {proof["block"]: proof["method"] for proof in report["proofs"]}
    assert methods.keys() == {"axi", "fifo", "width_converter", "ecc"}
    assert methods["fifo"] == methods["width_converter"] == "k-induction"


@pytest.mark.parametrize(
    ("block", "module", "pattern", "replacement", "assertion"),
    [
        ("axi", "control", r" \| \(bus_rvalid & ~bus_rready\)", "", "s_axil_rvalid_stays_high"),
        ("axi", "core", r"\(m_axis_tready\)", "(1'b1)", "m_axis_t"),
        ("fifo", "fifo", r"<= storage\[consume\]", "<= storage[produce]", "data_in_order"),
        ("fifo", "fifo", r"if \(r_en\) r_rdy <=", "r_rdy <=", "output_stays|count|tracked"),
        ("width_converter", "l0_i0_width", r"i_payload\[7:4\]", "i_payload[3:0]", "data_in_order"),
        ("width_converter", "out_convert", r"~o_valid \| o_ready", "1'b1", "no_beat|output_stays"),
        ("ecc", "corrector", r"syndrome\[2\]", "syndrome[1]", "single_error_is_corrected"),
        ("ecc", "encoder", r"\^data", "|data", "codeword_has_no_error"),
    ],
)
def test_a_broken_block_fails_its_proof(
    obligations, block, module, pattern, replacement, assertion
):
    obligation, name = next(
        (obligation, name)
        for obligation in obligations
        for name in obligation.sources
        if obligation.block == block and name.endswith(module)
    )
    text, count = re.subn(pattern, replacement, obligation.sources[name], count=1)
    assert count == 1
    broken = dataclasses.replace(obligation, sources=obligation.sources | {name: text})
    assert re.search(assertion, prove_obligation(broken).failure)


def test_the_read_master_is_proved_and_a_broken_one_is_not(tmp_path):
    model = wrap_as_model(create_saturating_mlp())
    path = hwgen.build(model, tmp_path / "b", weights="external").path
    obligation, fifo = (
        o
        for o in list_obligations(path, read_manifest(path))
        if o.block == "m_axi" or o.top.endswith("burst_regions")
    )
    assert prove_obligation(obligation).failure is prove_obligation(fifo).failure is None
    name = "hwgen_external_reader"
    text, count = re.subn(r" \| \(axi_arvalid & ~axi_arready\)", "", obligation.sources[name])
    broken = dataclasses.replace(obligation, sources=obligation.sources | {name: text})
    assert (count, prove_obligation(broken).failure) == (1, "arvalid_stays_high")


def test_a_pipelined_fifo_is_proved_and_a_broken_one_is_not():
    library = Library("t")
    library.define("deep", Fifo(2, 256))
    texts = list(library.verilog().values())
    obligation = next(o for o in list_block_obligations(texts, "t_deep") if o.top == "t_deep_part")
    proof = prove_obligation(obligation)
    assert (proof.method, proof.failure) == ("k-induction", None)
    text = obligation.sources[proof.module].replace("<= read_port_data", "<= ~read_port_data")
    broken = dataclasses.replace(obligation, sources=obligation.sources | {proof.module: text})
    assert prove_obligation(broken).failure == "data_in_order"


def test_a_defect_beyond_the_bounded_search_fails_the_command(build_copy):
    """A soft reset now also raises rvalid, but only after the wait counter's 32 cycles."""
    edit_file(build_copy / "rtl/hwgen_control.v", r"&\s+is_waiting_read\)", ")")
    result = CliRunner().invoke(main, ["verify", str(build_copy), "--formal", "--json"])
    assert result.exit_code == 1 and "the axi proof of hwgen_core fails" in result.stderr
    assert json.loads(result.stdout)["proofs"][0]["method"] == "pdr"

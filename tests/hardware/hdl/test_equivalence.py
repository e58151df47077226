"""Yosys proves the written Verilog sequentially equivalent to Amaranth's own netlist."""

import re

import pytest

from support.equivalence import build_with_library, check_equivalence, is_proved
from support.networks import create_recurrent_network
from support.small_designs import create_saturating_mlp, create_small_conv


@pytest.mark.parametrize(
    ("create_network", "options"),
    [
        (lambda: create_saturating_mlp(5, 3, 2), {}),
        (create_small_conv, {"protect": "none"}),
        (lambda: create_recurrent_network(1), {"fault_masks": "baked", "protect": "none"}),
    ],
    ids=["dense", "convolution", "recurrent"],
)
def test_the_verilog_is_equivalent_to_the_netlist(create_network, options, tmp_path):
    library = build_with_library(create_network(), tmp_path, **options)
    assert is_proved(check_equivalence(library, library.verilog(), tmp_path / "mem"))


def test_a_changed_operator_is_not_equivalent(tmp_path):
    library = build_with_library(create_saturating_mlp(1, 1, 1), tmp_path, protect="none")
    verilog = library.verilog()
    verilog["hwgen_control"] = re.sub(r"bus_rvalid & ~", "bus_rvalid & ", verilog["hwgen_control"])
    assert "not equivalent" in check_equivalence(library, verilog, tmp_path / "mem").lower()

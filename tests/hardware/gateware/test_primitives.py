"""The templates' simulation models against their primitives, as Yosys's library models those."""

import pytest

from hwgen.errors import HwgenError
from hwgen.templates import render_template
from hwgen_common.tools import run_tool

# Two slices in a cascade, which is the only way in which `cascade_in` may be driven.
CASCADE = """
module {name}_pair(input clk, input [191:0] words, input [3:0] zero, output [47:0] sum);
    wire [47:0] link;
    {name} first(clk, words[47:0], zero[0], words[95:48], zero[1], 48'd0, link, );
    {name} #(.CASCADED(1)) second(clk, words[143:96], zero[2], words[191:144], zero[3],
        link, , sum);
endmodule
"""


def prove_equivalence(directory, template, cell, *, edit=("", ""), cycles=1, **parameters):
    """Prove that `template` computes the same with its primitives, of which `cell` is one."""
    is_cascade = template == "simd_adder"
    for name in ("model", "mapped"):
        text = render_template(f"core/{template}.v", module=name)
        text = text.replace(*edit) if name == "mapped" else text
        (directory / f"{name}.v").write_text(text + CASCADE.format(name=name) * is_cascade)
    suffix = "_pair" * is_cascade
    script = [
        "read_verilog -DHWGEN_NO_PRIMITIVES model.v",
        "verilog_defines -reset",
        "read_verilog mapped.v",
        *(f"chparam -set {name} {value} model mapped" for name, value in parameters.items()),
        f"select -assert-min 1 t:{cell}",
        "read_verilog -defer +/xilinx/cells_sim.v",
        "proc",
        f"miter -equiv -make_assert model{suffix} mapped{suffix} miter",
        "hierarchy -top miter",
        "proc; flatten -wb; opt -fast",
        f"sat -verify -prove-asserts -set-init-zero -seq {cycles} miter",
    ]
    run_tool("yosys", ["-q", "-p", "; ".join(script)], cwd=directory)


@pytest.mark.parametrize(("width", "narrow"), [(1, 1), (10, 8), (13, 5), (7, 7)])
def test_the_ternary_adder_equals_its_luts_and_carry_chain(width, narrow, tmp_path):
    prove_equivalence(tmp_path, "ternary_adder", "LUT6_2", WIDTH=width, NARROW=narrow)


def test_the_lookup_table_equals_its_luts(tmp_path):
    contents = "128'h0123456789abcdef_f00dcafe13579bdf"
    prove_equivalence(tmp_path, "lookup_table", "LUT6", WIDTH=2, PRIMITIVES=1, CONTENTS=contents)


def test_the_simd_adder_equals_a_cascade_of_dsp48e1(tmp_path):
    prove_equivalence(tmp_path, "simd_adder", "DSP48E1", cycles=5)


def test_the_proof_fails_for_a_slice_whose_lanes_carry_into_each_other(tmp_path):
    with pytest.raises(HwgenError, match="proof did fail"):
        prove_equivalence(tmp_path, "simd_adder", "DSP48E1", cycles=5, edit=("FOUR12", "TWO24"))

"""The form of the generated RTL, and triplication."""

import json
import re

import pytest
from amaranth import Module, Signal
from amaranth.lib import fifo, wiring
from amaranth.lib.wiring import In, Out

import hwgen
from hwgen.hardware.gateware.library import Library
from hwgen_common.formats.manifest import read_manifest
from hwgen_common.tools import run_tool
from hwgen_sim.design import list_verilog_sources
from hwgen_sim.sources import list_state_elements
from support.networks import FAMILIES, wrap_as_model
from support.rtl import lint_verilog, write_sources

BUILD_OPTIONS = [
    {"fault_masks": "ram"},
    {"protect": "full"},
    {"board": "aws-f2", "fault_masks": "baked"},
    {"weights": "external"},
]


class CountingQueues(wiring.Component):
    """Three equal FIFOs in series, with a control register and a data register."""

    latency = 5

    data: In(4)
    write: In(1)
    read: In(1)
    output: Out(4)
    count: Out(3)

    def elaborate(self, platform):
        m = Module()
        m.submodules.first = first = fifo.SyncFIFOBuffered(width=4, depth=9)
        m.submodules.second = second = fifo.SyncFIFOBuffered(width=4, depth=9)
        m.submodules.third = third = fifo.SyncFIFOBuffered(width=4, depth=9)
        m.d.comb += [
            first.w_data.eq(self.data),
            first.w_en.eq(self.write),
            third.r_en.eq(self.read),
        ]
        wiring.connect(m, first.r_stream, second.w_stream)
        wiring.connect(m, second.r_stream, third.w_stream)
        delayed = Signal(4, reset_less=True)
        m.d.sync += delayed.eq(third.r_data)
        m.d.comb += self.output.eq(delayed)
        with m.If(first.w_rdy & third.r_rdy):
            m.d.sync += self.count.eq(self.count + 1)
        return m


def write_queues(directory, triplicate):
    library = Library("t")
    library.define("queues", CountingQueues(), "A summary", triplicate=triplicate)
    return write_sources(directory, library.verilog())


@pytest.mark.parametrize("index", range(len(BUILD_OPTIONS)))
def test_cores_pass_lint_and_every_module_has_a_header(index, tmp_path):
    model = wrap_as_model(FAMILIES[index](index))
    directory = hwgen.build(model, tmp_path / "b", **BUILD_OPTIONS[index]).path
    sources = list_verilog_sources(directory, read_manifest(directory))
    assert lint_verilog(sources, "hwgen_core") == []
    for path in sources:
        header = path.read_text().partition("\nmodule ")[0]
        assert header.startswith("//") and re.search(r"(?i)latency|cycle|combinational", header), (
            path
        )


def test_equal_submodules_are_instances_of_one_module(tmp_path):
    fifo_path, top_path = write_queues(tmp_path, "none")
    top = top_path.read_text()
    assert len(re.findall(rf"^  {fifo_path.stem} \w+ \(", top, re.MULTILINE)) == 3
    for line in (
        "/// A summary",
        "/// Outputs: output (4 bits), count (3 bits).",
        "/// Latency: 5",
    ):
        assert line in top
    assert "/// Parameters: width=4, depth=9." in fifo_path.read_text()
    assert "if (rst) count <= 3'd0;" in top or "if (rst) begin\n      count <= 3'd0;" in top


@pytest.mark.parametrize(
    ("triplicate", "copies"), [("none", (1, 1, 1)), ("control", (3, 1, 1)), ("all", (3, 3, 3))]
)
def test_triplication_selects_its_state_elements(triplicate, copies, tmp_path):
    elements = list_state_elements(write_queues(tmp_path, triplicate), "t_queues")
    control_bits = sum(e.width for e in elements if e.has_reset)
    data_bits = sum(e.width for e in elements if not e.has_reset and not e.depth)
    memory_bits = sum(e.width * e.depth for e in elements if e.depth)
    # A FIFO has two 3-bit pointers, a 4-bit level, a valid flag, a 4-bit output and 8 rows.
    expected = (3 + 3 * 11, 4 + 3 * 4, 3 * 32)
    assert (control_bits, data_bits, memory_bits) == tuple(map(int.__mul__, expected, copies))


def test_yosys_keeps_all_three_copies(tmp_path):
    names = " ".join(path.name for path in write_queues(tmp_path, "all"))
    script = f"""read_verilog {names}; synth_xilinx -family xcup -flatten -noiopad -top t_queues
        setattr -mod -unset keep_hierarchy; flatten; tee -o cells.json stat -json"""
    run_tool("yosys", ["-q", "-p", script.replace("\n", ";")], cwd=tmp_path)
    cells = json.loads((tmp_path / "cells.json").read_text())["design"]["num_cells_by_type"]
    assert sum(count for name, count in cells.items() if name.startswith("FD")) == 3 * (36 + 16)
    assert sum(count for name, count in cells.items() if name.startswith("RAM")) == 3 * 3

"""Random logic in both languages, against Amaranth's own simulator."""

import operator
import random
import re
import shutil

import pytest
from amaranth import Cat, ClockDomain, Module, Mux, ResetInserter, Signal, signed, unsigned
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.sim import Simulator

from hwgen.hardware.gateware.library import Library
from hwgen.hardware.hdl.names import NameScope
from hwgen_common.tools import run_tool
from support.rtl import lint_verilog, write_sources

INPUT_SHAPES = {"p": unsigned(1), "q": signed(1), "a": unsigned(5), "b": signed(7), "c": signed(40)}
BINARY_OPERATORS = [
    getattr(operator, name)
    for name in ("add", "sub", "mul", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge")
]
UNARY_OPERATORS = [
    operator.neg,
    operator.invert,
    abs,
    lambda x: x.any(),
    lambda x: x.all(),
    lambda x: x.xor(),
    lambda x: x.as_signed(),
    lambda x: x.as_unsigned(),
    lambda x: x[-1].replicate(3),
    lambda x: x[: (len(x) + 1) // 2],
    lambda x: x[len(x) // 2 :],
    lambda x: x + 3,
    lambda x: x - -5,
    lambda x: x * 4,
    lambda x: x * -3,
    lambda x: x & 0b0110,
    lambda x: x >> 2,
    lambda x: x == 0,
    lambda x: x < -2,
    lambda x: x >= 0,
    lambda x: x >= 21,
]
OUTPUT_COUNT = 150
CYCLE_COUNT = 40
CASES = [(0, "none"), (1, "none"), (2, "control"), (3, "all")]


class AccumulatorBlock(wiring.Component):
    addend: wiring.In(signed(7))
    total: wiring.Out(signed(9))

    def elaborate(self, platform):
        m = Module()
        m.d.sync += self.total.eq(self.total + self.addend)
        return m


class RandomLogic(wiring.Component):
    """Random expressions, registers, memories and submodules, with names that are reserved."""

    def __init__(self, seed):
        self.seed = seed
        rng = random.Random(seed)
        inputs = {name: wiring.In(shape) for name, shape in INPUT_SHAPES.items()}
        outputs = {f"y{n}": wiring.Out(rng.choice([1, 2, 9, 45])) for n in range(OUTPUT_COUNT)}
        super().__init__(inputs | outputs)

    def elaborate(self, platform):
        m, rng = Module(), random.Random(self.seed)
        values = [getattr(self, name) for name in INPUT_SHAPES]

        def draw_expression(depth):
            if depth == 0:
                return rng.choice(values)
            x, y = draw_expression(depth - 1), draw_expression(rng.randrange(depth))
            return rng.choice(
                [
                    *(lambda f=f: f(x, y) for f in BINARY_OPERATORS),
                    *(lambda f=f: f(x) for f in UNARY_OPERATORS),
                    lambda: x << self.a[:3],
                    lambda: x >> self.a,
                    # Without the addition, Amaranth's simulator reads ones above the top of `~x`.
                    lambda: (x + 0).bit_select(self.a[:2], 3),
                    lambda: (x + 0).word_select(self.a[:2], 3),
                    lambda: Mux(rng.choice(values), x, y),
                    lambda: Cat(x, 1, y),
                ]
            )()

        for name in ("signal", "Signal", "next", "a__b", "a_b", "end_", "A", "wire", "logic"):
            domain = rng.choice(["sync", "sync", "comb"])
            width, reset_less = rng.choice([1, 6]), rng.random() < 0.3
            target = Signal(width, name=name, init=1, reset_less=reset_less)
            with m.Switch(self.a[:3]):
                with m.Case("1-0"):
                    m.d[domain] += target.eq(draw_expression(1))
                with m.Case(1, 2), m.If(self.p):
                    m.d[domain] += target[-1].eq(0)
                with m.Case(3):
                    m.d[domain] += target[:3].eq(draw_expression(2))
            with m.If(draw_expression(1).all() & self.p):
                m.d[domain] += target.eq(draw_expression(1))
            values.append(target)
        for width, granularity, transparent in [(6, 3, False), (1, None, True), (4, None, None)]:
            memory = Memory(shape=width, depth=4, init=[rng.getrandbits(width) for _ in range(4)])
            m.submodules[f"process{width}"] = memory
            write = memory.write_port(granularity=granularity)
            read = memory.read_port(
                domain="comb" if transparent is None else "sync",
                transparent_for=[write] if transparent else [],
            )
            m.d.comb += [write.addr.eq(self.a), write.data.eq(self.c), write.en.eq(self.b)]
            m.d.comb += read.addr.eq(self.a[2:])
            values += [read.data] * 2
        for index in range(3):
            block = AccumulatorBlock()
            m.submodules += ResetInserter(self.a == 7)(block) if index else block
            m.d.comb += block.addend.eq(draw_expression(1))
            values.append(block.total[index:])
        for index in range(OUTPUT_COUNT):
            m.d.comb += getattr(self, f"y{index}").eq(draw_expression(rng.randint(1, 3)))
        return m


def simulate_in_amaranth(seed):
    """Return each cycle's random inputs and the resulting outputs, as (value, width) by name."""
    design, rng, cycles = RandomLogic(seed), random.Random(seed), []
    top = Module()
    top.submodules.design = design
    top.domains.sync = domain = ClockDomain()

    async def bench(context):
        for _ in range(CYCLE_COUNT):
            inputs = {"rst": (int(rng.random() < 0.1), 1)}
            context.set(domain.rst, inputs["rst"][0])
            for name, shape in INPUT_SHAPES.items():
                value = rng.choice([0, -1, *[rng.getrandbits(shape.width)] * 6])
                context.set(getattr(design, name), value)
                inputs[name] = (value % 2**shape.width, shape.width)
            ports = {f"y{n}": getattr(design, f"y{n}") for n in range(OUTPUT_COUNT)}
            cycles.append((inputs, {n: (context.get(p), len(p)) for n, p in ports.items()}))
            await context.tick()

    simulator = Simulator(top)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()
    return cycles


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request):
    seed, triplicate = request.param
    library = Library("t", triplicate)
    library.define("logic", RandomLogic(seed))
    cycles = simulate_in_amaranth(seed)
    widths = {name: width for name, (_, width) in (cycles[0][0] | cycles[0][1]).items()}
    return library, cycles, widths | {"clk": 1}


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
def test_verilog_behaves_as_amaranth_and_passes_lint(case, tmp_path):
    library, cycles, widths = case
    files = write_sources(tmp_path, library.verilog())
    assert lint_verilog(files, "t_logic") == []
    lines = ["module bench;"]
    for name, width in widths.items():
        lines.append(
            f"wire [{width - 1}:0] {name};"
            if name[0] == "y"
            else f"reg [{width - 1}:0] {name} = 0;"
        )
    lines += [f"t_logic dut ({', '.join(f'.{name}({name})' for name in widths)});", "initial begin"]
    for cycle, (inputs, outputs) in enumerate(cycles):
        lines += [f"{name} = {width}'d{value};" for name, (value, width) in inputs.items()]
        lines.append("#1;")
        for name, (value, width) in outputs.items():
            lines.append(f'if ({name} !== {width}\'d{value}) $display("{name}, cycle {cycle}");')
        lines.append("clk = 1; #1 clk = 0;")
    lines.append('$display("done"); end endmodule')
    files += write_sources(tmp_path, {"bench": "\n".join(lines)})
    for generation in ("-g2005", "-g2012"):
        run_tool("iverilog", [generation, "-o", "bench.vvp", *files], cwd=tmp_path)
        assert run_tool("vvp", ["bench.vvp"], cwd=tmp_path) == "done\n"


def format_vhdl_value(value, width):
    return f"'{value}'" if width == 1 else f'"{value:0{width}b}"'


@pytest.mark.skipif(not shutil.which("ghdl"), reason="needs GHDL")
def test_vhdl_behaves_as_amaranth(case, tmp_path):
    library, cycles, widths = case
    signals = "".join(
        f"signal {name} : std_logic{f'_vector({width - 1} downto 0)' * (width > 1)}"
        f" := {format_vhdl_value(0, width)};\n"
        for name, width in widths.items()
    )
    lines = []
    for cycle, (inputs, outputs) in enumerate(cycles):
        lines += [f"{name} <= {format_vhdl_value(*value)};" for name, value in inputs.items()]
        lines.append("wait for 1 ns;")
        for name, value in outputs.items():
            condition = f"{name} = {format_vhdl_value(*value)}"
            lines.append(f'assert {condition} report "{name}, cycle {cycle}" severity failure;')
        lines.append("clk <= '1'; wait for 1 ns; clk <= '0';")
    statements = "\n".join(lines)
    bench = f"""
        library ieee; use ieee.std_logic_1164.all;
        entity bench is end;
        architecture test of bench is {signals} begin
          dut : entity work.t_logic port map ({", ".join(f"{n} => {n}" for n in widths)});
          process begin {statements} report "all equal"; wait; end process;
        end;
    """
    files = write_sources(tmp_path, library.vhdl(None) | {"bench": bench}, ".vhd")
    assert "all equal" in run_tool("ghdl", ["-c", "--std=08", *files, "-r", "bench"], cwd=tmp_path)


def test_names_are_legal_distinct_and_unchanged_where_possible():
    requests = [
        "spikes",
        "Spikes",
        "SPIKES",
        "spikes_1",
        "in",
        "reg",
        "a__b",
        "a_b",
        "_x_",
        "3",
        "é",
    ]
    scope = NameScope()
    names = [scope.allocate(name) for name in requests]
    assert names[0] == "spikes"
    assert all(re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name) for name in names)
    assert not {"in", "reg"} & set(names)
    assert len({name.lower() for name in names}) == len(requests)

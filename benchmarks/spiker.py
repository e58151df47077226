"""Spiker+'s cycles per step on 784-128-10, under GHDL. Needs `pip install spikerplus tabulate`."""

import re
import tempfile
from pathlib import Path

import numpy as np

from hwgen_common.tools import run_tool

STEPS = 6

_BENCH = """
library ieee;
use ieee.std_logic_1164.all;

entity timing is end;

architecture bench of timing is
    type frames is array (0 to {last}) of std_logic_vector(783 downto 0);
    constant spikes : frames := ({frames});
    signal clk, rst_n : std_logic := '0';
    signal ready, sample : std_logic;
    signal cycle, step : natural := 0;
begin
    clk <= not clk after 5 ns when step < {last};
    rst_n <= '1' after 22 ns;

    peer : entity work.network port map (
        clk => clk, rst_n => rst_n, start => rst_n, sample_ready => '1', ready => ready,
        sample => sample, in_spikes => spikes(step), out_spikes => open);

    process (clk) begin
        if rising_edge(clk) then
            cycle <= cycle + 1;
            if sample = '1' then
                report "step at " & integer'image(cycle);
                step <= step + 1;
            end if;
        end if;
    end process;
end;
"""


def measure_step_cycles(density):
    """Random 6-bit weights, an 8-bit membrane, and random input spikes at `density`."""
    import torch
    from spikerplus import NetBuilder, VhdlGenerator

    generator = np.random.default_rng(0)
    layer = {"neuron_model": "lif", "beta": 0.5, "threshold": 32.0, "reset_mechanism": "subtract"}
    layers = {f"layer_{n}": layer | {"n_neurons": size} for n, size in enumerate((128, 10))}
    network = NetBuilder({"n_cycles": 2 * STEPS, "n_inputs": 784, **layers}).build()
    for weights in network.parameters():
        weights.data = torch.tensor(generator.integers(-31, 32, weights.shape), dtype=torch.float32)
    frames = ("".join(map(str, 1 * (generator.random(784) < density))) for _ in range(STEPS + 1))
    bench = _BENCH.format(last=STEPS, frames=", ".join(f'"{frame}"' for frame in frames))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        widths = {"weights_bw": 6, "neurons_bw": 8, "fp_dec": 0}
        VhdlGenerator(network, widths).generate().write_file_all(output_dir=temporary_directory)
        (directory / "timing.vhd").write_text(bench)
        options = ["--std=08", "-fsynopsys", "-frelaxed"]
        run_tool("ghdl", ["-i", *options, *directory.glob("*.vhd")], cwd=directory)
        run_tool("ghdl", ["-m", *options, "timing"], cwd=directory)
        run_options = ["timing", "--ieee-asserts=disable", "--stop-time=1ms"]
        log = run_tool("ghdl", ["-r", *options, *run_options], cwd=directory)
    # The first steps are quicker, as the second layer has had no spikes yet.
    return float(np.diff([int(cycle) for cycle in re.findall(r"step at (\d+)", log)])[2:].mean())

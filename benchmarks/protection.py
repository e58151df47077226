"""The cost of each protection level, and the accuracy after self-test and self-repair.

usage: python benchmarks/protection.py overhead MODEL --data DATA [--board B] [--levels L...]
       python benchmarks/protection.py repair MODEL --data DATA [--faults SPEC] [--rtl SAMPLES]
       python benchmarks/protection.py coverage [--designs COUNT]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import hwgen
from hwgen.builds.injection import draw_cell_faults
from hwgen.builds.self_repair import repair_device
from hwgen.network import reference
from hwgen.network.evaluation import load_test_data, predict
from hwgen_common.formats.cell_faults import CellFaults, count_stuck_cells
from hwgen_common.formats.contents import list_all_banks, number_banks
from hwgen_host import core_access
from hwgen_host.self_test import run_self_test
from hwgen_sim.verilator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.memories import draw_stuck_cells, is_exact, write_design
from support.networks import FAMILIES, draw_inputs, wrap_as_model

# No training run uses these seeds.
MAP_SEEDS = range(1001, 1006)


def measure_overhead(model, directory, arguments):
    baseline = None
    for level in arguments.levels:
        hwgen.build(model, directory / level, board=arguments.board, protect=level)
        synthesis = hwgen.synth(directory / level, jobs=1)
        metrics = {"area": synthesis.area, "RAMB18": synthesis.bram18, "flip-flops": synthesis.ffs}
        if arguments.data:
            verification = hwgen.verify(directory / level, data=arguments.data, samples=100)
            metrics["cycles"] = verification.cycles_per_sample
        baseline = baseline or metrics
        changes = (
            f"{value:,.0f} {name} ({value / (baseline[name] or 1) - 1:+.1%})"
            for name, value in metrics.items()
        )
        print(f"{level}: {', '.join(changes)}, {synthesis.logic_levels} LUT levels", flush=True)


def measure_repair(model, directory, arguments):
    """For each map, the simulated core finds its own faults. The last repair then runs on it."""
    hwgen.build(model, directory, fault_masks="ram", target_cycles=arguments.target_cycles)
    samples, labels = load_test_data(model, arguments.data)
    accuracies = []
    for seed in MAP_SEEDS:
        faults = draw_cell_faults(directory, arguments.faults, seed)
        with Simulator(directory, inject_faults=faults) as simulator:
            repair = repair_device(simulator, directory, model)
            accuracies.append(np.mean(predict(repair.model, samples) == labels))
            parameters = repair.fault_map.parameters.values()
            print(
                f"seed {seed}: found {repair.stuck_cell_count:,} of "
                f"{count_stuck_cells(faults.stuck):,} stuck cells in {repair.test_cycles:,} "
                f"cycles; {repair.fault_count:,} faulty values, of which "
                f"{sum(np.count_nonzero(f.stuck_mask) for f in parameters)} are parameters; "
                f"accuracy {accuracies[-1]:.2%}",
                flush=True,
            )
            if seed == MAP_SEEDS[-1]:
                check_repair_in_rtl(simulator, repair, samples[: arguments.rtl])
    print(f"mean accuracy {np.mean(accuracies):.2%}")


def check_repair_in_rtl(simulator, repair, samples):
    start = simulator.cycle
    core_access.load_contents(simulator, repair.contents)
    load_cycles = simulator.cycle - start
    wire, inputs = simulator.manifest.wire, repair.model.pipeline.encode(samples)
    outputs = wire.unpack(simulator.exchange(wire.pack(inputs)))
    core_access.wait_for_scan(simulator, simulator.manifest)
    is_equal = np.array_equal(outputs, reference.run(repair.model.network, inputs))
    print(
        f"RTL: loaded in {load_cycles:,} cycles; exact on {len(samples)} samples: {is_equal}; "
        f"error flag: {core_access.has_memory_error(simulator)}"
    )


def measure_coverage(_, directory, arguments):
    """Random designs: a repair under a fault map, then a test with cells stuck in any bank."""
    for seed in range(arguments.designs):
        network = FAMILIES[seed % len(FAMILIES)](seed)
        pipeline = wrap_as_model(network).pipeline
        model = hwgen.Model.create(network, pipeline, draw_inputs(network, 64), {})
        placements = {network.synapses[-1].name: "external"} if seed % 2 else {}
        design = write_design(directory / str(seed), network, "ram", seed, placements=placements)
        faults = draw_cell_faults(design, "saf:0.2:targets=all", seed)
        with Simulator(design, samples_expected=1, inject_faults=faults) as simulator:
            repair = repair_device(simulator, design, model)
            core_access.load_contents(simulator, repair.contents)
            is_repaired = is_exact(simulator, repair.model.network)
            is_repaired &= not core_access.has_memory_error(simulator)
            manifest = simulator.manifest
        banks = number_banks(list_all_banks(manifest), manifest.memory.external_tables)
        injected = draw_stuck_cells(banks.items(), 0.3 ** (1 + seed % 4), seed)
        with Simulator(design, samples_expected=1, inject_faults=CellFaults(injected)) as simulator:
            cells, _ = run_self_test(simulator, simulator.manifest)
        is_equal = cells.keys() == injected.keys() and all(
            np.array_equal(cells[number], injected[number]) for number in cells
        )
        print(
            f"seed {seed}: exact after repair: {is_repaired}; {count_stuck_cells(injected):,} "
            f"stuck cells in {len(banks)} banks, all found and no others: {is_equal}",
            flush=True,
        )


BENCHMARKS = {"overhead": measure_overhead, "repair": measure_repair, "coverage": measure_coverage}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("model", nargs="?", type=hwgen.Model.load)
    parser.add_argument("--designs", type=int, default=5)
    parser.add_argument("--data")
    parser.add_argument("--board", default="generic")
    parser.add_argument("--levels", nargs="+", default=["none", "detect", "auto"])
    parser.add_argument("--faults", default="saf:0.3:targets=all")
    parser.add_argument("--target-cycles", type=float, help="of the repaired design")
    parser.add_argument(
        "--rtl", type=int, default=20, help="check the last map in RTL on this many samples"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        BENCHMARKS[arguments.benchmark](arguments.model, Path(directory) / "build", arguments)


if __name__ == "__main__":
    main()

"""The measurements of docs/hardware.md: cycles by Verilator, and resources by Yosys.

    python benchmarks/hardware.py model --model vgg7.safetensors --data cifar10 \\
        --board aws-f2 --fault-masks baked --target-cycles 2500
    python benchmarks/hardware.py deep --data cifar10
    python benchmarks/hardware.py spiker       # needs `pip install spikerplus tabulate`
    python benchmarks/hardware.py ulx3s
    python benchmarks/hardware.py arithmetic
    python benchmarks/hardware.py constants    # needs `pip install da4ml`
    python benchmarks/hardware.py planner

Build directories go to --out. Synthesis caches each module, so an interrupted run resumes.
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import spiker

import hwgen
from hwgen.builds.synthesis.netlist import summarize_module
from hwgen.builds.synthesis.yosys import synthesize_module
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.parts.lane import AccumulatorLane
from hwgen.hardware.planner.arithmetic import LaneShape
from hwgen.network.ranges import TensorType
from hwgen_common.formats.records import LUTS_PER_DSP
from hwgen_common.tools import run_tool
from hwgen_sim.sources import parse_modules

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.networks import RandomNetworkBuilder, create_spiking_mlp, wrap_as_model
from support.plans import fold_plan, write_plan

# By Yosys 0.69 from GHDL's synthesis of Spiker+, whose output needs manual fixes to be read.
SPIKER_LUTS = 8239
DEEP_NETWORKS = {"resnet18": "kv260", "resnet34": "aws-f2"}


def get_cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run_timed(label, function, *arguments, **options):
    start = get_cpu_seconds()
    result = function(*arguments, **options)
    print(f"{label}: {get_cpu_seconds() - start:.0f} CPU s\n  {result}", flush=True)
    return result


def measure_design(options, name, model, stimulus, **build_options):
    """Build, simulate and synthesize one design. Returns its Synthesis, unless that is skipped."""
    directory, verification, synthesis = options.out / name, None, None
    build = run_timed(
        f"{name}: build", hwgen.build, model, directory, protect="none", **build_options
    )
    if "verify" not in options.skip:
        verification = run_timed(f"{name}: verify", hwgen.verify, directory, **stimulus)
        cycle_error = build.cycles_per_sample / verification.cycles_per_sample - 1
        latency_error = build.latency_cycles / verification.latency_cycles - 1
        print(f"  planner's error: cycles {cycle_error:+.1%}, latency {latency_error:+.1%}")
    if "synth" not in options.skip:
        synthesis = run_timed(f"{name}: synth", hwgen.synth, directory, jobs=options.jobs)
        area_error = (build.luts + LUTS_PER_DSP * build.dsps) / synthesis.area - 1
        print(f"  planner's error: area {area_error:+.1%}")
    if verification and synthesis:
        area = max(synthesis.area, synthesis.ffs / 2)
        efficiency = 1000 * build.operations_per_sample / verification.cycles_per_sample / area
        print(
            f"  area {area:,.0f} with at most two flip-flops per unit, efficiency {efficiency:.0f}"
        )
    return synthesis


def measure_model(options):
    """One trained model, on the first test samples of its data set."""
    name = f"{options.model.stem}-{options.board}-{options.fault_masks}-{options.target_cycles}"
    stimulus = {"data": options.data, "samples": options.samples}
    settings = {key: getattr(options, key) for key in ("board", "fault_masks", "target_cycles")}
    measure_design(options, name, options.model, stimulus, **settings)


def measure_deep(options):
    """Untrained weights with calibrated batch norm, so that every layer fires."""
    for name in options.only or DEEP_NETWORKS:
        path = options.out / f"{name}.safetensors"
        if not path.exists():
            hwgen.train(path, model=name, data=options.data, faults="saf:0.3", samples=32, epochs=0)
        stimulus = {"data": options.data, "samples": 2}
        measure_design(options, name, path, stimulus, board=DEEP_NETWORKS[name])


def measure_spiker(options):
    """784-128-10 with spike input and no mitigation, beside Spiker+."""
    model = options.out / "spiker.safetensors"
    training = {"model": "mlp:784-128-10", "encoder": "poisson", "mitigation": "none"}
    hwgen.train(model, faults="saf:0.3", epochs=3, **training)
    peer_cycles = {density: spiker.measure_step_cycles(density) for density in (0.25, 1.0)}
    print(f"Spiker+: cycles per step by density {peer_cycles}, {SPIKER_LUTS} LUTs")
    for form in options.only or ("baked", "rom", "ram"):
        settings = {"fault_masks": form, "target_cycles": 120, "density": 0.25}
        stimulus = {"density": 0.25, "samples": 1000}
        synthesis = measure_design(options, form, model, stimulus, **settings)
        for density, cycles in peer_cycles.items() if synthesis else ():
            ours = hwgen.verify(options.out / form, density=density, samples=1000).cycles_per_step
            ratio = cycles * SPIKER_LUTS / (ours * synthesis.area)
            print(f"  density {density}: {ours:.1f} cycles per step, {ratio:.1f} times Spiker+")


def measure_ulx3s(options):
    """784-128-10 with random weights, placed and routed for a 150 MHz clock."""
    board = load_board("ulx3s").model_copy(update={"clock_mhz": 150})
    model = wrap_as_model(create_spiking_mlp(784, 128, 10))
    for protect in options.only or ("none", "detect"):
        directory = options.out / f"ulx3s-{protect}"
        hwgen.build(model, directory, board=board, protect=protect, density=0.25, target_cycles=456)
        run_timed(f"{protect}: verify", hwgen.verify, directory, density=0.25, samples=1000)
        run_timed(f"{protect}: bitstream", hwgen.bitstream, directory)


def synthesize_texts(top, texts):
    return synthesize_module(top, parse_modules(texts), Path(), "xcup", {}).resources


def measure_arithmetic(options):
    """Accumulator lanes of 18 inputs per cycle and 8-bit weights, in each arithmetic."""
    terms = 18
    for input_bits, products, adders in (
        (1, "gated", "binary"),
        (1, "gated", "ternary"),
        (1, "gated", "simd"),
        (8, "auto", "binary"),
        (8, "packed", "ternary"),
        (8, "gated", "ternary"),
    ):
        source = TensorType((terms,), 0, 2**input_bits - 1)
        shape = LaneShape(terms, source, 8, 15 + input_bits, products, adders, "xcup")
        library = Library("bench")
        library.define("lane", AccumulatorLane(library, shape, shape.shared_lanes, 1, None, True))
        cells = synthesize_texts("bench_lane", list(library.verilog().values()))
        operations, estimate = terms * shape.shared_lanes, shape.estimate_resources()
        print(
            f"{input_bits}-bit inputs, {products}, {adders}: per operation",
            {name: round(count / operations, 2) for name, count in cells.items()},
            f"planner's LUTs {estimate.luts / terms:.2f}",
            flush=True,
        )


def measure_constants(options):
    """64 spike inputs times 16 × 64 random 8-bit constants in one cycle, beside da4ml."""
    from da4ml.codegen import RTLModel
    from da4ml.trace import FixedVariableArrayInput, comb_trace

    builder = RandomNetworkBuilder(0, (64,), steps=1)
    name = builder.add_synapse(16, bits=8, faults="none")
    network, weights = builder.build_network(), builder.nodes[0].read_weights
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        inputs = FixedVariableArrayInput(64).quantize(k=0, i=1, f=0)
        circuit = comb_trace(inputs, inputs @ weights.T.astype(float))
        RTLModel(circuit, "peer", directory / "peer", flavor="verilog", latency_cutoff=2).write()
        sources = " ".join(str(path) for path in (directory / "peer" / "src").rglob("*.v"))
        flow = "synth_xilinx -family xcup -flatten -noiopad -noclkbuf -top peer"
        log = run_tool("yosys", ["-q", "-p", f"read_verilog -defer {sources}; {flow}; write_json"])
        peer = summarize_module(json.loads(log)["modules"]["peer"], {}, 0).resources
        print(f"da4ml: {peer}, {peer['luts'] / weights.size:.2f} LUTs per operation", flush=True)
        for adders in ("binary", "ternary"):
            folding = {"in_width": 64, "out_width": 16, "lanes": 16, "adders": adders}
            plan = fold_plan(network, "baked", **{name: ("unrolled", folding)})
            design = write_plan(directory / adders, wrap_as_model(network), plan)
            texts = [path.read_text() for path in design.glob("rtl/*.v")]
            cells = synthesize_texts(f"hwgen_{plan.engines[0].label}", texts)
            print(f"{adders}: {cells}, {cells['luts'] / weights.size:.2f} LUTs per operation")


def measure_planner(options):
    """Networks whose sizes, widths and targets are random, and to which nothing was fitted."""
    for seed in map(int, options.only or range(310, 315)):
        generator = np.random.default_rng(seed)
        if seed % 2:
            sizes = generator.integers([200, 40, 20, 5], [900, 200, 80, 20])
            network, target = create_spiking_mlp(*sizes, seed=seed), generator.integers(200, 1500)
        else:
            builder = RandomNetworkBuilder(seed, (3, 12, 12), high=int(generator.choice([1, 15])))
            for channels in generator.integers(6, 24, 2):
                builder.add_synapse(channels, (3, 3), padding=(1, 1), bits=8, faults="stuck-at")
                builder.add_neuron(bits=8)
                builder.add_pool("max", (2, 2), (2, 2))
            builder.add_synapse(10, bits=8, faults="stuck-at")
            network, target = builder.build_network(), generator.integers(2000, 12000)
        settings = {
            "board": ("generic", "kv260")[seed // 2 % 2],
            "fault_masks": ("rom", "baked", "ram")[seed % 3],
            "target_cycles": int(target),
            "density": 0.25,
        }
        stimulus = {"density": 0.25, "samples": 100}
        measure_design(options, f"random{seed}", wrap_as_model(network), stimulus, **settings)


if __name__ == "__main__":
    parts = {
        "model": measure_model,
        "deep": measure_deep,
        "spiker": measure_spiker,
        "ulx3s": measure_ulx3s,
        "arithmetic": measure_arithmetic,
        "constants": measure_constants,
        "planner": measure_planner,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts, help="the measurement to run")
    parser.add_argument("--model", type=Path, help="the model file of the part `model`")
    parser.add_argument("--data", help="the data set's name or directory")
    parser.add_argument("--samples", type=int, default=200, help="test samples to simulate")
    parser.add_argument("--board", default="aws-f2", help="as for `hwgen build`")
    parser.add_argument("--fault-masks", default="rom", help="as for `hwgen build`")
    parser.add_argument("--target-cycles", type=int, help="as for `hwgen build`")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="output directory")
    parser.add_argument("--only", nargs="+", help="a subset of the networks, forms or seeds")
    parser.add_argument(
        "--skip", nargs="+", choices=["verify", "synth"], default=[], help="steps to leave out"
    )
    parser.add_argument("--jobs", type=int, help="the number of Yosys processes")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments)

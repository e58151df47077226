"""The testbenches and their vectors. A build directory's `tb/` runs them without hwgen."""

from pathlib import Path

import numpy as np

from hwgen.builds.verification.stimulus import (
    Stimulus,
    create_corner_cases,
    select_stimulus,
)
from hwgen.network import reference
from hwgen.network.model import Model
from hwgen.templates import render_template
from hwgen_common.formats import registers
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.wire import WireFormat
from hwgen_host.core_access import requires_load
from hwgen_sim.bench_files import RECORDING_MARKER, RESET_CYCLES, BenchVectors
from hwgen_sim.cocotb_bench import select_cocotb_simulator, write_cocotb_bench
from hwgen_sim.design import get_loadable_banks, get_timeout_cycles, list_memory_files

_STORED_SAMPLE_COUNT = 3


def write_testbench(build_directory: Path, manifest: Manifest, model: Model) -> None:
    directory, module = build_directory / "tb", f"{manifest.prefix}_tb"
    stimulus = select_stimulus(model, manifest.wire, samples=_STORED_SAMPLE_COUNT)
    vectors, _ = create_bench_vectors(model, manifest.wire, stimulus)
    write_cocotb_bench(directory, manifest, vectors)
    (directory / f"{module}.v").write_text(render_verilog_testbench(manifest, len(vectors.names)))
    makefile = render_template(
        "tb/Makefile",
        simulator=select_cocotb_simulator(manifest),
        testbench=module,
        has_memory_files=bool(list_memory_files(manifest)),
    )
    (directory / "Makefile").write_text(makefile)


def create_bench_vectors(
    model: Model, wire: WireFormat, stimulus: Stimulus
) -> tuple[BenchVectors, np.ndarray]:
    """Return the vectors and the core's inputs for `stimulus` and then the corner cases.

    The first sample is repeated at the end, to show that no state carries over.
    """
    corner_cases = create_corner_cases(model, wire)
    ordinary = stimulus.get_inputs(range(stimulus.sample_count))
    inputs = np.concatenate([ordinary, np.stack(list(corner_cases.values())), ordinary[:1]])
    outputs = reference.run(model.network, model.pipeline.compute_network_inputs(inputs, wire))
    vectors = BenchVectors(
        names=[*["ordinary"] * stimulus.sample_count, *corner_cases, "first sample repeated"],
        stimulus=wire.pack(inputs),
        expected=wire.pack_results(model.pipeline.compute_core_outputs(outputs, wire)),
        result_mask=wire.compute_result_mask()[None],
    )
    return vectors, inputs


def render_verilog_testbench(manifest: Manifest, sample_count: int) -> str:
    return render_template(
        "tb/testbench.v",
        module=f"{manifest.prefix}_tb",
        manifest=manifest,
        sample_count=sample_count,
        timeout_cycles=get_timeout_cycles(manifest),
        requires_load=requires_load(manifest),
        loadable_banks=get_loadable_banks(manifest),
        registers=registers,
        recording_marker=RECORDING_MARKER,
        reset_cycles=RESET_CYCLES,
        offset=lambda name: f"{registers.ADDRESS_BITS}'h{registers.Register[name]:02x}",
    )


def render_recording_probes(manifest: Manifest) -> dict[str, str]:
    """Return, by file name, probes that write each valid beat to `probe<ID>.hex`."""
    directory, suffix = ("vhdl", "vhd") if manifest.hdl == "vhdl" else ("core", "v")
    probes = {}
    for stem, options in (("probe", {}), ("tmr_probe", {"triplicated": True})):
        name = f"{manifest.prefix}_{stem}"
        if f"rtl/{name}.{suffix}" in manifest.sources:
            probes[f"{name}.{suffix}"] = render_template(
                f"{directory}/probe.{suffix}",
                module=name,
                name=name,
                recording=RECORDING_MARKER,
                **options,
            )
    return probes

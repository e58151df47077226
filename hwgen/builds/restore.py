"""Recording a plan's engines in a manifest, and restoring the plan from it."""

from dataclasses import replace

from hwgen.hardware.planner.design import restore_design
from hwgen.hardware.planner.engines import list_implementations
from hwgen.hardware.planner.partition import get_input_type, partition_network
from hwgen.hardware.planner.plan import Plan, create_plan
from hwgen.hardware.planner.ports import restore_ingress
from hwgen.hardware.planner.resources import estimate_engine_resources
from hwgen.network.graph import Network
from hwgen_common.formats.engine_records import EngineRecord
from hwgen_common.formats.manifest import Manifest


def record_engines(plan: Plan, prefix: str) -> tuple[EngineRecord, ...]:
    return tuple(
        EngineRecord(
            name=engine.name,
            module=f"{prefix}_{engine.label}",
            kind=engine.operator,
            implementation=engine.implementation,
            slr=engine.slr,
            nodes=tuple(node.name for node in engine.nodes),
            folding=engine.folding,
            cycles_per_sample=round(engine.estimate_cycles(), 1),
            worst_cycles_per_sample=round(engine.estimate_cycles(worst_case=True), 1),
            synaptic_operations=round(engine.count_synaptic_operations(), 1),
            resources=estimate_engine_resources(engine).to_resources(plan.design.family),
        )
        for engine in plan.engines
    )


def restore_plan(manifest: Manifest, network: Network) -> Plan | None:
    """`network` with the manifest's engines, or None if those cannot implement it."""
    network = network.as_streaming() if manifest.wire.sequence else network
    design = restore_design(manifest, network)
    engines, result = partition_network(design)
    if [engine.operator for engine in engines] != [record.kind for record in manifest.engines]:
        return None
    restored = []
    for engine, record in zip(engines, manifest.engines, strict=True):
        options = {option.implementation: option for option in list_implementations(engine)}
        if (option := options.get(record.implementation or record.kind)) is None:
            return None
        restored.append(replace(option, folding=record.folding, slr=record.slr))
    ingress = restore_ingress(get_input_type(design), network.frames, manifest)
    return create_plan(design, ingress, restored, result)

"""The cost model: the FPGA resources of an engine and of a whole plan."""

from hwgen.hardware.planner.buffers import Edge
from hwgen.hardware.planner.engine import INGRESS, Engine
from hwgen.hardware.planner.memory_cost import (
    add_triplication,
    estimate_buffer_resources,
    estimate_control_resources,
    estimate_table_resources,
)
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.resource_estimate import ResourceEstimate
from hwgen.hardware.planner.stages import estimate_stage_resources
from hwgen.hardware.planner.stream_cost import (
    estimate_converter_resources,
    estimate_fifo_resources,
)


def estimate_plan_resources(plan: Plan) -> ResourceEstimate:
    edges = (estimate_edge_resources(plan, edge) for edge in plan.edges if edge.source != INGRESS)
    return sum(
        [*edges, *map(estimate_engine_resources, plan.engines)], estimate_port_resources(plan)
    )


def estimate_port_resources(plan: Plan) -> ResourceEstimate:
    """The control registers, the core's two streams, and the edges from its input."""
    bus_bits, ingress = plan.wire.bus_bits, plan.ingress
    result_bits = plan.engines[plan.result].folding.out_width * plan.wire.output.value_bits
    usage = estimate_control_resources(plan.design) + ResourceEstimate(ffs=3 * bus_bits)
    usage += estimate_converter_resources(bus_bits, ingress.width * ingress.tensor_type.bits)
    usage += estimate_converter_resources(result_bits, bus_bits)
    if ingress.on_chip:
        usage += ingress.on_chip.estimate_resources()
    usage = add_triplication(plan.design, usage)
    return sum((estimate_edge_resources(plan, e) for e in plan.edges if e.source == INGRESS), usage)


def estimate_edge_resources(plan: Plan, edge: Edge) -> ResourceEstimate:
    """The edge's FIFO, and its crossings between dies."""
    tensor_type, width = plan.get_stream(edge.source)
    bits, usage = tensor_type.bits * width, ResourceEstimate()
    if edge in plan.fifo_depths:
        usage += estimate_fifo_resources(plan.fifo_depths[edge], bits)
    if crossings := abs(plan.get_slr(edge.sink) - plan.get_slr(edge.source)):
        usage += estimate_fifo_resources(16 * crossings, bits)
        usage += ResourceEstimate(ffs=2 * crossings * (bits + 2))
    return usage


def estimate_engine_resources(engine: Engine) -> ResourceEstimate:
    return estimate_body_resources(engine) + estimate_input_resources(engine, engine.source_width)


def estimate_input_resources(engine: Engine, source_width: int) -> ResourceEstimate:
    """The width converter in front of the first input."""
    bits = engine.inputs[0].bits
    usage = estimate_converter_resources(source_width * bits, engine.get_input_width(0) * bits)
    return add_triplication(engine.design, usage)


def estimate_body_resources(engine: Engine) -> ResourceEstimate:
    """All of `engine` but its width converter."""
    design, folding = engine.design, engine.folding
    fifo_depth = engine.get_output_fifo_depth(engine.pipeline_cycles)
    parts = [
        engine.estimate_head_resources(),
        estimate_table_resources(design, engine),
        *(estimate_buffer_resources(engine, buffer) for buffer in engine.list_buffers(design)),
        *(estimate_stage_resources(node, design) * engine.active_lanes for node in engine.chain),
        estimate_fifo_resources(fifo_depth, folding.out_width * engine.output.bits),
    ]
    if engine.window:
        parts.append(engine.window.estimate_logic())
    control = ResourceEstimate(luts=25 * engine.stores_membranes, ffs=50)
    return add_triplication(design, sum(parts, control))

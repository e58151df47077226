"""Adding the on-chip pipeline to a plan, with the fewest lanes that keep the engines' rate."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import Board
from hwgen.hardware.planner.geometry import count_pixels
from hwgen.hardware.planner.on_chip import DecoderPlan, EncoderPlan, OnChipPlan
from hwgen.hardware.planner.plan import Plan
from hwgen.hardware.planner.ports import MIN_BUS_BITS, count_record_bytes, count_result_words
from hwgen.hardware.planner.search import RESOURCE_NAMES, DoesNotFit, find_exceeded_resource
from hwgen_common.formats.wire import OnChipFormat, SequenceFormat, WireFormat
from hwgen_host.pipeline.on_chip import OnChipPipeline

# The engines' cycles vary from sample to sample, so a stage at their mean rate would slow them.
_RATE_MARGIN = 0.7

Stage = TypeVar("Stage", EncoderPlan, DecoderPlan)


def plan_on_chip_pipeline(
    plan_engines: Callable[[float | None], Plan],
    pipeline: OnChipPipeline,
    board: Board,
    target_cycles: float | None = None,
    target_latency: float | None = None,
) -> Plan:
    """The plan that `plan_engines` returns for a latency target, with `pipeline` around it."""
    engine_latency = target_latency
    while True:
        plan = attach_pipeline(plan_engines(engine_latency), pipeline, board.max_bus_bits)
        if not target_latency or not engine_latency or plan.estimate_latency() <= target_latency:
            break
        engine_latency -= math.ceil(plan.estimate_latency() - target_latency)
        if engine_latency < 1:
            raise HwgenError(
                f"the on-chip pipeline alone exceeds target_latency={target_latency:g}"
            )
    if target_cycles and plan.estimate_cycles() > target_cycles:
        raise HwgenError(
            f"the on-chip pipeline cannot reach target_cycles={target_cycles:g}; it needs "
            f"target_cycles={math.ceil(plan.estimate_cycles())}, or pipeline='host'"
        )
    if resource := find_exceeded_resource(plan, board):
        raise DoesNotFit(
            f"with the on-chip pipeline, the design needs more {RESOURCE_NAMES[resource]} than "
            f"{board.name} has; raise target_cycles, or use pipeline='host'"
        )
    return plan


def attach_pipeline(plan: Plan, pipeline: OnChipPipeline, max_bus_bits: int) -> Plan:
    """`plan` with `pipeline` around its engines, which stay as they are."""
    ingress, result = replace(plan.ingress, pixels=1), plan.engines[plan.result]
    if count_pixels(result.output) > 1:
        raise HwgenError(
            f"the on-chip decoder takes a vector, and the network outputs {result.output.shape}; "
            "end the network with a dense or global pooling layer, or use pipeline='host'"
        )
    max_cycles, out_width = plan.estimate_cycles() * _RATE_MARGIN, result.folding.out_width
    decoder = DecoderPlan(
        input=result.output,
        steps=result.frames,
        in_width=out_width,
        lanes=out_width if pipeline.population == 1 else math.gcd(out_width, pipeline.population),
        reduction=pipeline.reduction,
        entropy=pipeline.entropy if result.frames > 1 else None,
        population=pipeline.population,
    )
    decoder, encoder = _minimise_lanes(decoder, max_cycles), None
    if pipeline.has_encoder:
        encoder = EncoderPlan(
            output=ingress.tensor_type,
            frames=ingress.frames,
            out_width=ingress.width,
            lanes=ingress.width,
            masks=pipeline.masks,
            rms=pipeline.rms,
            code_table=pipeline.code_table,
        )
        encoder = _minimise_lanes(encoder, max_cycles)
    bus_bits = MIN_BUS_BITS if encoder else ingress.bus_bits
    while True:
        wire = _create_wire(plan, pipeline, encoder, decoder, bus_bits)
        on_chip = OnChipPlan(wire, encoder, decoder)
        # With no encoder, the bus width also sets the width of the first engine's input.
        if encoder is None or bus_bits >= max_bus_bits:
            break
        input_cycles = OnChipPlan(wire, encoder).estimate_cycles()
        if max(input_cycles, count_result_words(wire)) <= max(
            max_cycles, encoder.estimate_cycles()
        ):
            break
        bus_bits *= 2
    return replace(plan, ingress=replace(ingress, on_chip=on_chip))


def _minimise_lanes(stage: Stage, max_cycles: float) -> Stage:
    while stage.lanes % 2 == 0:
        narrower = replace(stage, lanes=stage.lanes // 2)
        if narrower.estimate_cycles() > max(max_cycles, stage.estimate_cycles()):
            break
        stage = narrower
    return stage


def _create_wire(
    plan: Plan,
    pipeline: OnChipPipeline,
    encoder: EncoderPlan | None,
    decoder: DecoderPlan,
    bus_bits: int,
) -> WireFormat:
    ingress, model_steps = plan.ingress, plan.design.network.model_steps
    header_bytes = count_record_bytes(1, bus_bits, ingress.alignment)
    layouts = (encoder.layout if encoder else ingress.layout, decoder.layout)
    frame_bytes, result_bytes = (
        count_record_bytes(layout.values * layout.value_bits, bus_bits, ingress.alignment)
        for layout in layouts
    )
    return WireFormat(
        bus_bits=bus_bits,
        steps=1,
        frames=ingress.frames // (encoder.repeats if encoder else 1),
        input=layouts[0],
        frame_bytes=frame_bytes,
        output=layouts[1],
        result_bytes=result_bytes,
        on_chip=OnChipFormat(
            pipeline_hash=pipeline.hash,
            raw_pixels=encoder is not None,
            class_slot=decoder.class_slot,
            network_steps=decoder.steps,
            network_bus_bits=ingress.bus_bits,
        ),
        sequence=SequenceFormat(header_bytes, model_steps) if model_steps else None,
    )

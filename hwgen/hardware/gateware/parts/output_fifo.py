"""The FIFO at the end of a pipeline that cannot stall, and the flow control that protects it."""

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream

from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.pipeline import Values
from hwgen.hardware.gateware.streams import create_fifo


def add_output_fifo(
    context: EngineContext,
    name: str,
    values: Values,
    burst_last: Value,
    issue_enable: Signal,
    burst_interval: int,
) -> stream.Interface:
    """End the pipeline in a FIFO, drive `issue_enable` for its bursts, and return its stream."""
    m, pipeline, engine = context.m, context.pipeline, context.engine
    depth = engine.get_output_fifo_depth(pipeline.latency)
    in_flight = pipeline.latency + engine.burst_beats
    output, not_almost_full = add_credit_fifo(
        m, name, depth, in_flight, pipeline.valid, Cat(values)
    )

    # `issue_enable` is low for `burst_interval` − 1 cycles after `burst_last`.
    has_elapsed = ~burst_last if burst_interval > 1 else 1
    if burst_interval > 2:
        gap_counter = Signal(range(burst_interval - 1))
        with m.If(burst_last):
            m.d.sync += gap_counter.eq(burst_interval - 2)
        with m.Elif(gap_counter != 0):
            m.d.sync += gap_counter.eq(gap_counter - 1)
        has_elapsed &= gap_counter == 0
    m.d.sync += issue_enable.eq(not_almost_full & has_elapsed)
    return output


def add_credit_fifo(
    m: Module, name: str, depth: int, in_flight: int, valid: Value, payload: Value
) -> tuple[stream.Interface, Signal]:
    """A FIFO's stream, and a flag that is high while `in_flight` more beats would still fit."""
    m.submodules[name] = queue = create_fifo(len(payload), depth)
    m.d.comb += [queue.w_en.eq(valid), queue.w_data.eq(payload)]
    not_almost_full = Signal(name=f"{name}_not_almost_full")
    # This flag and the enable that follows it are registers, which lets two more beats through.
    m.d.sync += not_almost_full.eq(queue.level < depth - in_flight - 2)
    return queue.r_stream, not_almost_full

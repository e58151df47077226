"""The neuron stage: leak, charge, fire and reset, with the membranes in a RAM."""

import operator

from amaranth import Cat, Const, Mux, Signal, signed

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.memory.engine_memories import WritePort
from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    delay_signal,
    map_lanes,
    multiply,
    saturate,
    split_word,
)
from hwgen.network.nodes import Neuron


def build_neuron(node: Neuron, context: EngineContext, currents: Values) -> Values:
    m, pipeline, engine = context.m, context.pipeline, context.engine
    bits, lanes = node.membrane_bits, len(currents)
    read_stage = pipeline.latency - context.design.read_latency
    potentials, write_port = [Const(0, signed(bits))] * lanes, None
    if engine.stores_membranes:
        potentials, write_port = _read_membranes(node, context)
    # Past three more bits, no leak or reset can bring a current back inside the membrane's range.
    # Saturating there takes more logic than a wider adder, unless the current is far wider.
    currents = [saturate(x, bits + 3) if len(x) > 2 * (bits + 3) else x for x in currents]
    decays = context.read_parameter(node, "decay")
    potentials, currents, decays = pipeline.step(
        previous=potentials, current=currents, decay=decays
    )

    thresholds = context.read_parameter(node, "threshold")
    fired = _compare(potentials, thresholds) if node.late_reset else []
    leaked = map_lanes(
        lambda v, k: multiply(v, k).shift_right(node.decay_shift), potentials, decays
    )
    leaked, currents, thresholds, fired = pipeline.step(
        leaked=leaked, delayed_current=currents, leak_threshold=thresholds, leak_fired=fired
    )
    totals = map_lanes(lambda v, x: cast(v, signed(bits + 1)) + x, leaked, currents)
    totals, thresholds, fired = pipeline.step(
        charged=totals, charge_threshold=thresholds, charge_fired=fired
    )

    if node.late_reset:
        resets = _select_resets(node, context, totals, map_lanes(operator.sub, totals, thresholds))
        totals = map_lanes(Mux, fired, resets, totals)
        totals, thresholds = pipeline.step(discharged=totals, reset_threshold=thresholds)
    potentials = context.add_probe(node, "membrane", [saturate(total, bits) for total in totals])
    (thresholds,) = pipeline.step(threshold=thresholds)

    spikes = _compare(potentials, thresholds)
    remainders = map_lanes(operator.sub, potentials, thresholds)
    if node.max_spikes > 1:
        potentials, spikes, remainders = _divide(node, context, potentials, thresholds)
    resets = [] if node.late_reset else _select_resets(node, context, potentials, remainders)
    potentials, spikes, resets = pipeline.step(potential=potentials, spike=spikes, reset=resets)
    if write_port:
        stored = potentials
        if resets:
            stored = map_lanes(Mux, spikes, [saturate(reset, bits) for reset in resets], potentials)
        m.d.sync += [write_port.enable.eq(pipeline.valid), write_port.data.eq(Cat(stored))]
        assert pipeline.latency + 2 - read_stage <= engine.membrane_loop_cycles
    return spikes if node.emits == "spikes" else potentials


def _read_membranes(node: Neuron, context: EngineContext) -> tuple[Values, WritePort]:
    """The potentials of the previous step, and the port whose enable and data write them back."""
    m, engine, latency = context.m, context.engine, context.design.read_latency
    buffer = engine.get_membrane_buffer(node)
    write_enable = Signal(name="membrane_write_enable")
    write_port = WritePort(
        write_enable,
        Counter(m, "membrane_write_address", engine.out_beats, write_enable).value,
        Signal(buffer.width, name="membrane_write_data", reset_less=True),
    )
    is_reading = context.pipeline.get_early_valid(latency)
    address = Counter(m, "membrane_read_address", engine.out_beats, is_reading)
    is_first_step = Signal(init=1)
    step = Counter(m, "step", engine.frames, address.wraps)
    with m.If(address.wraps):
        m.d.sync += is_first_step.eq(0 if engine.is_streaming else step.last)
    enable = is_reading & ~is_first_step
    word = context.memories.add_buffer(m, buffer, address.value, enable, write_port)
    was_first_step = delay_signal(m, is_first_step, latency, "was_first_step")
    if engine.is_streaming:
        flags = context.sequence_flags.add_reader(f"{buffer.name}_flags")
        m.d.comb += flags.ready.eq(delay_signal(m, address.wraps, latency, "step_done"))
        was_first_step |= flags.payload
    potentials = split_word(word, signed(node.membrane_bits))
    return [Mux(was_first_step, 0, potential) for potential in potentials], write_port


def _compare(potentials: Values, thresholds: Values) -> Values:
    return map_lanes(lambda potential, threshold: potential >= threshold, potentials, thresholds)


def _divide(
    node: Neuron, context: EngineContext, potentials: Values, thresholds: Values
) -> tuple[Values, Values, Values]:
    """The potentials, spike counts and remainders, after one stage per bit of the count."""
    count_bits = node.max_spikes.bit_length()
    remainder_shape = signed(node.membrane_bits + count_bits + 1)
    fired, remainders = _compare(potentials, thresholds), potentials
    counts = [Const(0, count_bits)] * len(potentials)
    for bit in reversed(range(count_bits)):
        differences = [r - t.shift_left(bit) for r, t in zip(remainders, thresholds, strict=True)]
        is_subtracted = [
            has_fired & (difference >= 0) & ((count | 1 << bit) <= node.max_spikes)
            for has_fired, difference, count in zip(fired, differences, counts, strict=True)
        ]
        remainders = map_lanes(Mux, is_subtracted, differences, remainders)
        stage = {
            "dividend": potentials,
            "divisor": thresholds,
            "fired": fired,
            "count": [
                c | flag.shift_left(bit) for c, flag in zip(counts, is_subtracted, strict=True)
            ],
            "remainder": [cast(remainder, remainder_shape) for remainder in remainders],
        }
        potentials, thresholds, fired, counts, remainders = context.pipeline.step(
            **{f"{name}_bit{bit}_lane": values for name, values in stage.items()}
        )
    return potentials, counts, remainders


def _select_resets(
    node: Neuron, context: EngineContext, potentials: Values, remainders: Values
) -> Values:
    """What each potential becomes if its neuron has fired."""
    is_stored = "reset_value" in context.design.parameters[node.name]
    values = context.read_parameter(node, "reset_value") if is_stored else []
    if node.reset == "subtract":
        return remainders
    return values if node.reset == "value" else potentials

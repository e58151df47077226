"""A layer's synapses: tiles of accumulators, their read-out, and the zero point correction."""

from collections.abc import Callable, Sequence
from functools import cache

from amaranth import Cat, Const, Instance, Mux, Shape, Signal, Value, unsigned
from amaranth.lib import data

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.memory.engine_memories import WeightRow
from hwgen.hardware.gateware.parts.adder_tree import (
    Term,
    add_accumulator,
    add_terms,
    build_adder_tree,
)
from hwgen.hardware.gateware.parts.lane import AccumulatorLane
from hwgen.hardware.gateware.parts.multiplier import multiply_lanes
from hwgen.hardware.gateware.parts.tile import Tile
from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    delay_data,
    delay_signal,
    get_value_shape,
    name_signal,
    register_signal,
    select,
    split_word,
)
from hwgen.hardware.planner.arithmetic import TermRange, plan_adder_tree
from hwgen.hardware.planner.engines.synapse import SynapseEngine

# Vivado replicates a register with this attribute until no copy drives more loads.
FANOUT_LIMIT = {"max_fanout": 64}


def accumulate_events(context: EngineContext, engine: SynapseEngine, events: data.View) -> Values:
    """`accumulate_products` for one event per weight memory."""
    sources = [context.memories.create_weight_source(port) for port in range(len(events))]
    rows = [
        source.read(event.row, event.valid, zero_when_idle=engine.lane_shape.is_pregated)
        for source, event in zip(sources, events, strict=True)
    ]
    inputs = Cat(event.value for event in events)
    return accumulate_products(context, engine, [inputs], rows, sources[0].latency)


def accumulate_products(
    context: EngineContext,
    engine: SynapseEngine,
    input_sets: Values,
    rows: Sequence[WeightRow],
    read_latency: int,
) -> Values:
    """Accumulate the inputs times `rows`, which come `read_latency` cycles after them.

    Each of `input_sets` holds the inputs of each replica in turn, and is 0 when idle. On entry
    the pipeline's `valid` marks the last cycle of each sum. On return it marks the beats in which
    the sums leave: `out_width` channels at a time, with one value per shared step.
    """
    m, pipeline, shape = context.m, context.pipeline, engine.lane_shape
    input_sets = [
        delay_data(m, inputs, read_latency - 1, f"inputs{index}")
        for index, inputs in enumerate(input_sets)
    ]
    sum_ends, delay = pipeline.valid, read_latency + shape.latency - 1
    pipeline.wait(delay)
    # After a reset, this stays high until the data in flight has passed the accumulators.
    clear = delay_signal(m, sum_ends, delay, "clear", init=1)
    totals = _add_tiles(context, engine, input_sets, rows, capture=pipeline.valid, clear=clear)
    controls = {
        name: register_signal(m, flag, f"input_sum_{name}")
        for name, flag in (("capture", pipeline.valid), ("clear", clear))
    }
    replica_shape = unsigned(len(input_sets[0]) // engine.replicas)
    replicas = [values for inputs in input_sets for values in split_word(inputs, replica_shape)]
    input_sums = [
        _add_input_sum(context, engine, f"input_sum{index}", values, **controls)
        for index, values in enumerate(replicas)
    ]
    pipeline.step()
    totals, input_sums = _unload_totals(context, engine, totals, input_sums)
    return _correct_zero_point(context, engine, totals, input_sums)


def _add_tiles(
    context: EngineContext,
    engine: SynapseEngine,
    input_sets: Values,
    rows: Sequence[WeightRow],
    **controls: Value,
) -> Values:
    """The totals by lane and replica."""
    m, library, shape = context.m, context.library, engine.lane_shape
    lanes, replicas = engine.folding.lanes, engine.replicas
    mask = context.design.masks[engine.synapse.name]

    @cache
    def define_lane(channels: int) -> Callable[..., Instance]:
        is_biased = context.design.fault_masks == "baked"
        lane = AccumulatorLane(library, shape, channels, replicas, mask, is_biased)
        header = f"{engine.label}: {shape.terms} inputs per cycle into {channels} output channel(s)"
        return library.define(f"{engine.label}_lane{channels}", lane, header)

    @cache
    def define_tile(channels: int) -> Callable[..., Instance]:
        for count in {min(channels, shape.shared_lanes), channels % shape.shared_lanes} - {0}:
            define_lane(count)
        header = f"{engine.label}: the accumulators of {channels} output channel(s)"
        return library.define(
            f"{engine.label}_tile{channels}", Tile(engine, channels, define_lane), header
        )

    words = {"weights": [row.weights for row in rows]}
    words |= {"masks": [row.masks for row in rows]} if mask else {}
    set_lanes, totals = lanes // len(input_sets), []
    for index, inputs in enumerate(input_sets):
        shared = dict(controls)
        if not shape.is_pregated:
            inverted = ~inputs if shape.is_gated else inputs
            shared["inputs"] = name_signal(m, inverted, f"tile_inputs{index}")
        end = (index + 1) * set_lanes
        for first in range(index * set_lanes, end, engine.tile_lanes):
            last = min(first + engine.tile_lanes, end)
            stored = {
                name: Cat(w[first * len(w) // lanes : last * len(w) // lanes] for w in ports)
                for name, ports in words.items()
            }
            output = Signal(
                (last - first) * replicas * shape.total_bits, name=f"tile{first}_totals"
            )
            instantiate = define_tile(last - first)
            m.submodules[f"tile{first}"] = instantiate(**shared, **stored, totals=output)
            totals += split_word(output, unsigned(shape.total_bits))
    return totals


def _add_input_sum(
    context: EngineContext, engine: SynapseEngine, name: str, inputs: Value, **controls: Value
) -> Value:
    """Σ x, ready on the same cycle as the tiles' totals."""
    m, library, shape = context.m, context.library, engine.lane_shape
    source, fan_in = shape.source, engine.synapse.weights[0].size
    value_range = TermRange(source.low, source.high)
    terms = [Term(value, value_range) for value in split_word(inputs, get_value_shape(source))]
    # Adding several inputs per stage keeps this tree no deeper than the lanes' trees.
    radix = shape.radix
    while (
        plan_adder_tree(tuple(t.range for t in terms), radix, shape.total_bits)[1]
        > shape.latency + 1
    ):
        pairs = [terms[start : start + 2] for start in range(0, len(terms), 2)]
        terms = [
            add_terms(m, library, pair, shape.total_bits, f"{name}_of{len(terms)}_pair{index}")
            for index, pair in enumerate(pairs)
        ]
    (addend,), latency = build_adder_tree(
        m, library, terms, shape.total_bits, name=name, radix=radix
    )
    delayed = delay_data(m, addend.value, shape.latency + 1 - latency, f"{name}_addend")
    sum_shape = Shape.cast(range(source.low * fan_in, max(source.high * fan_in, 1) + 1))
    bits = min(sum_shape.width, shape.total_bits)
    total = add_accumulator(m, library, [Term(delayed, addend.range)], bits, name=name, **controls)
    return total.as_signed() if sum_shape.signed else total


def _unload_totals(
    context: EngineContext, engine: SynapseEngine, totals: Values, input_sums: Values
) -> tuple[Values, Values]:
    """Read the totals out in beats, from the cycle after the pipeline's `valid`.

    Returns one beat's totals by lane and step, and its input sums by step: for each pixel, or with
    several input sets, for each lane.
    """
    m, pipeline, steps = context.m, context.pipeline, engine.folding.steps
    width, beats = engine.folding.out_width * steps, engine.burst_beats
    unloading = Signal()
    beat = Signal(range(max(2, beats)), name="unload_beat", attrs=FANOUT_LIMIT)
    is_last = Counter(m, "unload_group", max(engine.groups, beats), unloading).last
    if engine.folds > 1:
        is_last |= beat == beats - 1
    m.d.sync += [
        unloading.eq(pipeline.valid | unloading & ~is_last),
        beat.eq(Mux(pipeline.valid, 0, beat + 1)),
    ]
    pipeline.step()
    pipeline.restart(unloading)

    def split_into_beats(values: Values, width: int) -> Values:
        padded = values + [Const(0, len(values[0]))] * (beats * width - len(values))
        return [Cat(padded[start : start + width]) for start in range(0, beats * width, width)]

    def select_among_four(words: Values, index: Value) -> Values:
        return [select(words[start : start + 4], index) for start in range(0, len(words), 4)]

    sum_shape, sum_words = input_sums[0].shape(), [Cat(input_sums)]
    if engine.input_sets > 1:
        set_size = len(totals) // engine.input_sets
        by_total = [input_sums[n // set_size * steps + n % steps] for n in range(len(totals))]
        sum_words = split_into_beats(by_total, width)
    elif (pixels := engine.folding.pixels) > 1:
        # Pixels do not share weights together with steps, so each has one sum per lane.
        slots = beats * width // pixels
        padding = [Const(0, len(totals[0]))] * (slots - engine.folding.lanes)
        totals = [total for pixel in range(pixels) for total in totals[pixel::pixels] + padding]
        by_group = [input_sum for input_sum in input_sums for _ in range(engine.groups)]
        sum_words = split_into_beats(by_group, engine.out_pixels)
    total_words = split_into_beats(totals, width)
    index = beat
    # A four-way multiplexer is one LUT per bit. The next stage's tables are read meanwhile.
    for stage in range(max(context.design.read_latency, -(-(beats - 1).bit_length() // 2))):
        total_words, sum_words, (index,) = pipeline.step(
            **{
                f"unload{stage}_totals": select_among_four(total_words, index),
                f"unload{stage}_input_sums": select_among_four(sum_words, index),
                f"unload{stage}_beat": [index[2:] if len(index) > 2 else Const(0)],
            }
        )
        if isinstance(index, Signal):
            index.attrs.update(FANOUT_LIMIT)
    return split_word(total_words[0], totals[0].shape()), split_word(sum_words[0], sum_shape)


def _correct_zero_point(
    context: EngineContext, engine: SynapseEngine, totals: Values, input_sums: Values
) -> Values:
    """Subtract Σ x times the zero point and the weights' bias."""
    pipeline, node, steps = context.pipeline, engine.synapse, engine.folding.steps
    result_type, bias = context.design.types[node.name], 1 << node.weight_bits - 1
    points = context.read_parameter(node, "zero_point")
    if isinstance(points[0], Const):
        points = [Const(points[0].value + bias)] * (len(input_sums) // steps)
    else:
        points = [cast(point, unsigned(node.weight_bits)) ^ bias for point in points]
    totals, points, input_sums = pipeline.step(
        total=totals, zero_point=points, input_sum=input_sums
    )

    def repeat_for_lanes(values: Values, count: int) -> Values:
        """`values`, which are by lane and step, with each lane repeated to give `count` in all."""
        repeats = count // len(values)
        return [values[n // steps // repeats * steps + n % steps] for n in range(count)]

    factors = [point for point in points for _ in range(steps)]
    products, totals = multiply_lanes(
        context, "correction", repeat_for_lanes(input_sums, len(factors)), factors, totals
    )
    totals, corrections = pipeline.step(
        biased_total=totals,
        zero_point_correction=[cast(product, unsigned(result_type.bits)) for product in products],
    )
    pairs = zip(totals, repeat_for_lanes(corrections, len(totals)), strict=True)
    sums = [cast(total - correction, get_value_shape(result_type)) for total, correction in pairs]
    return pipeline.step(weighted_sum=sums)[0]

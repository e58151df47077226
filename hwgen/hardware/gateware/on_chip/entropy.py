"""The step weights of entropy decoding, as `EntropyArithmetic` defines them."""

from amaranth import Const, Module, Mux, Shape, Value, unsigned
from amaranth.lib import stream, wiring

from hwgen.hardware.gateware.on_chip.dataflow import (
    StallingPipeline,
    add_values,
    broadcast_over_record,
    clip_value,
    fork_with_fifo,
    get_lanes,
    replace_padding,
    select_maximum,
)
from hwgen.hardware.gateware.pipeline import Values, cast
from hwgen.hardware.gateware.streams import StreamBlock, connect_chain
from hwgen.hardware.planner.geometry import ceil_div
from hwgen.hardware.planner.on_chip import DecoderPlan, count_reduction_beats
from hwgen_host.pipeline.fixed_point import (
    ENTROPY_FRACTION_BITS,
    ENTROPY_TABLE,
    LOG_FRACTION_BITS,
    LOG_MANTISSA_BITS,
    LOG_TABLE,
    MAX_LOG,
    POWER_FRACTION_BITS,
    POWER_TABLE,
    WEIGHT_FRACTION_BITS,
    EntropyArithmetic,
    LogScale,
)

WEIGHT_SHAPE = unsigned(WEIGHT_FRACTION_BITS + 1)
_LOG_SHAPE = Shape.cast(range(MAX_LOG + 1))


class EntropyWeights(StreamBlock):
    """Takes each step's logits on `i`, and outputs one weight per step on `o`."""

    def __init__(self, plan: DecoderPlan, shape: Shape, arithmetic: EntropyArithmetic) -> None:
        super().__init__(plan.lanes * shape.width, WEIGHT_SHAPE)
        self._plan, self._shape, self._arithmetic = plan, shape, arithmetic

    def elaborate(self, platform: object) -> Module:
        m, plan, arithmetic = Module(), self._plan, self._arithmetic
        softmax = Surprisal(self._shape, plan.lanes, plan.output_count, arithmetic.logit_scale)
        surprisals = connect_chain(m, wiring.flipped(self.i), class_softmax=softmax)
        pipeline = StallingPipeline(m, "entropy", surprisals)
        terms = pipeline.look_up("term", ENTROPY_TABLE.tolist(), get_lanes(surprisals, _LOG_SHAPE))
        (terms,) = pipeline.register(term=terms)
        # Rounding can at most double a term, and the entropy is below the count's bit length.
        shape = unsigned((2 * plan.output_count.bit_length() << ENTROPY_FRACTION_BITS).bit_length())
        entropy = pipeline.reduce_record("sum", add_values, terms, plan.beat_count, shape)
        # A softmax ignores an offset, so the complement serves as the negation.
        softmax = Surprisal(shape, 1, plan.steps, arithmetic.entropy_scale)
        surprisals = connect_chain(m, pipeline.finish([~entropy]), step_softmax=softmax)
        pipeline = StallingPipeline(m, "weight", surprisals)
        (power,) = _compute_powers(pipeline, [surprisals.payload])
        weights = pipeline.finish([power[POWER_FRACTION_BITS - WEIGHT_FRACTION_BITS :]])
        wiring.connect(m, weights, wiring.flipped(self.o))
        return m


class Surprisal(StreamBlock):
    """The negative base-2 log-softmax of each `value_count` values. The latency is two records.

    A lane that only pads a record outputs the largest surprisal, whose probability is 0.
    """

    def __init__(self, shape: Shape, lanes: int, value_count: int, scale: LogScale) -> None:
        super().__init__(lanes * shape.width, lanes * _LOG_SHAPE.width)
        self._shape, self._value_count, self._scale = shape, value_count, scale
        self._beat_count = ceil_div(value_count, lanes)
        self._fifo_depth = count_reduction_beats(self._beat_count, lanes)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        logs = self._subtract_from_peak(m, wiring.flipped(self.i))
        wiring.connect(m, self._normalise(m, logs), wiring.flipped(self.o))
        return m

    def _subtract_from_peak(self, m: Module, source: stream.Interface) -> stream.Interface:
        shape, scale = self._shape, self._scale
        direct, delayed = fork_with_fifo(m, "value", source, self._fifo_depth)
        pipeline = StallingPipeline(m, "peak", direct)
        minimum = -(1 << shape.width - 1) if shape.signed else 0
        lanes = replace_padding(
            pipeline, "padding", get_lanes(direct, shape), self._value_count, minimum
        )
        peak = pipeline.reduce_record("maximum", select_maximum, lanes, self._beat_count, shape)
        pipeline, peak = broadcast_over_record(
            m, "scale", delayed, pipeline.finish([peak]), self._beat_count, shape
        )
        differences = [(peak - lane)[: shape.width] for lane in get_lanes(delayed, shape)]
        (lanes,) = pipeline.register(difference=differences)
        (lanes,) = pipeline.register(clipped=[clip_value(v, scale.max_difference) for v in lanes])
        (lanes,) = pipeline.register(product=[v * scale.multiplier + scale.bias for v in lanes])
        lanes = [cast(clip_value(v.shift_right(scale.shift), MAX_LOG), _LOG_SHAPE) for v in lanes]
        lanes = replace_padding(pipeline, "padding", lanes, self._value_count, MAX_LOG)
        return pipeline.finish(pipeline.register(log=lanes)[0])

    def _normalise(self, m: Module, source: stream.Interface) -> stream.Interface:
        direct, delayed = fork_with_fifo(m, "log", source, self._fifo_depth)
        pipeline = StallingPipeline(m, "total", direct)
        powers = _compute_powers(pipeline, get_lanes(direct, _LOG_SHAPE))
        shape = unsigned(POWER_FRACTION_BITS + self._value_count.bit_length())
        total = pipeline.reduce_record("sum", add_values, powers, self._beat_count, shape)
        log_total = _compute_log(pipeline, total)
        pipeline, log_total = broadcast_over_record(
            m,
            "normalise",
            delayed,
            pipeline.finish([log_total]),
            self._beat_count,
            log_total.shape(),
        )
        lanes = [clip_value(lane + log_total, MAX_LOG) for lane in get_lanes(delayed, _LOG_SHAPE)]
        return pipeline.finish(pipeline.register(surprisal=lanes)[0])


def _compute_powers(pipeline: StallingPipeline, logs: Values) -> Values:
    """2^−log of each lane, in two stages."""
    fractions = [log[:LOG_FRACTION_BITS] for log in logs]
    mantissas, exponents = pipeline.register(
        mantissa=pipeline.look_up("power", POWER_TABLE.tolist(), fractions),
        exponent=[log[LOG_FRACTION_BITS:] for log in logs],
    )
    powers = [mantissa >> shift for mantissa, shift in zip(mantissas, exponents, strict=True)]
    return pipeline.register(power=powers)[0]


def _compute_log(pipeline: StallingPipeline, total: Value) -> Value:
    """log2 of a `total` of at least 1, in two stages."""
    integer_bits = len(total) - POWER_FRACTION_BITS
    exponent: Value = Const(0, 1)
    for index in range(1, integer_bits):
        exponent = Mux(total[POWER_FRACTION_BITS + index], index, exponent)
    mantissa = total[POWER_FRACTION_BITS - LOG_MANTISSA_BITS :].bit_select(
        exponent, LOG_MANTISSA_BITS
    )
    mantissas, (exponent,) = pipeline.register(log_mantissa=[mantissa], log_exponent=[exponent])
    (fraction,) = pipeline.look_up("log", LOG_TABLE.tolist(), mantissas)
    return pipeline.register(log=[exponent.shift_left(LOG_FRACTION_BITS) + fraction])[0][0]

"""The on-chip decoder: the network's output on each step to class scores and their argmax."""

from amaranth import Cat, Const, Module, Mux, signed, unsigned
from amaranth.lib import memory, stream, wiring

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.on_chip.dataflow import (
    StallingPipeline,
    add_fifo,
    add_values,
    broadcast_over_record,
    fork_with_fifo,
    get_lanes,
    replace_padding,
    select_maximum,
)
from hwgen.hardware.gateware.on_chip.entropy import WEIGHT_SHAPE, EntropyWeights
from hwgen.hardware.gateware.pipeline import Values, cast, get_value_shape, split_word
from hwgen.hardware.gateware.streams import (
    StreamBlock,
    WidthConverter,
    connect_chain,
    create_beat_layout,
    is_transfer,
)
from hwgen.hardware.planner.on_chip import DecoderPlan, count_reduction_beats
from hwgen_host.pipeline.fixed_point import WEIGHT_FRACTION_BITS


class ScoreDecoder(StreamBlock):
    """Takes the network's output steps on `i`. Outputs the scores on `o`, and then one more beat
    whose first lane is the index of the first largest score."""

    def __init__(self, plan: DecoderPlan) -> None:
        self._plan, self._shape = plan, get_value_shape(plan.input)
        self._score_shape = signed(plan.score_bits)
        in_layout = create_beat_layout(plan.input, plan.in_width)
        super().__init__(in_layout, plan.score_lanes * plan.slot_bits)

    def elaborate(self, platform: object) -> Module:
        m, plan = Module(), self._plan
        source = wiring.flipped(self.i)
        if plan.lanes < plan.in_width:
            # The last engine outputs a step in a burst, and must not wait for the lanes.
            source = add_fifo(m, "input_fifo", source, plan.input_fifo_depth)
        bits = self._shape.width
        narrower = WidthConverter(plan.in_width * bits, plan.lanes * bits, plan.beat_count)
        source = connect_chain(m, source, narrower=narrower)
        pipeline, lanes = self._weigh_steps(m, source)
        lanes = replace_padding(pipeline, "padding", lanes, plan.output_count, 0)
        scores = self._reduce_steps(pipeline, [cast(lane, self._score_shape) for lane in lanes])
        if plan.population > 1:
            beat_count = plan.population // plan.lanes
            scores = [
                pipeline.reduce_record(
                    "population", add_values, scores, beat_count, self._score_shape
                )
            ]
        self._append_class(m, pipeline.finish(scores))
        return m

    def _weigh_steps(self, m: Module, source: stream.Interface) -> tuple[StallingPipeline, Values]:
        plan, shape = self._plan, self._shape
        if plan.entropy is None:
            shift = WEIGHT_FRACTION_BITS if plan.reduction == "entropy" else 0
            lanes = [lane.shift_left(shift) for lane in get_lanes(source, shape)]
            return StallingPipeline(m, "score", source), lanes
        direct, delayed = fork_with_fifo(m, "logit", source, plan.logit_fifo_depth)
        weights = connect_chain(m, direct, weights=EntropyWeights(plan, shape, plan.entropy))
        pipeline, weight = broadcast_over_record(
            m, "score", delayed, weights, plan.beat_count, WEIGHT_SHAPE
        )
        logits, (weight,) = pipeline.register(logit=get_lanes(delayed, shape), weight=[weight])
        return pipeline, pipeline.register(product=[logit * weight for logit in logits])[0]

    def _reduce_steps(self, pipeline: StallingPipeline, lanes: Values) -> Values:
        """The sum, the maximum or the last of each output over the steps."""
        m, plan = pipeline.m, self._plan
        beat = pipeline.count_beats("beat", plan.beat_count)
        step = Counter(m, "score_step", plan.steps, beat.wraps)
        if plan.reduction != "last" and plan.steps > 1:
            m.submodules.partial_scores = partials = memory.Memory(
                shape=len(Cat(lanes)), depth=max(2, plan.beat_count), init=[]
            )
            read_port, write_port = partials.read_port(domain="comb"), partials.write_port()
            operator = select_maximum if plan.reduction == "max" else add_values
            previous = split_word(read_port.data, self._score_shape)
            lanes = [
                cast(Mux(step.value == 0, lane, operator(partial, lane)), self._score_shape)
                for partial, lane in zip(previous, lanes, strict=True)
            ]
            m.d.comb += [
                read_port.addr.eq(beat.value),
                write_port.addr.eq(beat.value),
                write_port.data.eq(Cat(lanes)),
                write_port.en.eq(pipeline.enable & pipeline.valid),
            ]
        return pipeline.register(keep=step.last, total=lanes)[0]

    def _append_class(self, m: Module, source: stream.Interface) -> None:
        plan, shape = self._plan, self._score_shape
        depth = count_reduction_beats(plan.score_beats, plan.score_lanes)
        direct, scores = fork_with_fifo(m, "score", source, depth)
        classes = add_fifo(m, "class_fifo", self._find_class(m, direct), 2)
        beat = Counter(m, "out_beat", plan.score_beats + 1, is_transfer(self.o))
        slots = [cast(score, signed(plan.slot_bits)) for score in get_lanes(scores, shape)]
        m.d.comb += [
            self.o.payload.eq(Mux(beat.last, classes.payload, Cat(slots))),
            self.o.valid.eq(Mux(beat.last, classes.valid, scores.valid)),
            scores.ready.eq(self.o.ready & ~beat.last),
            classes.ready.eq(self.o.ready & beat.last),
        ]

    def _find_class(self, m: Module, source: stream.Interface) -> stream.Interface:
        plan, shape = self._plan, self._score_shape
        pipeline = StallingPipeline(m, "argmax", source)
        scores = replace_padding(
            pipeline, "padding", get_lanes(source, shape), plan.class_count, -(1 << shape.width - 1)
        )
        lane_bits = (plan.score_lanes - 1).bit_length()
        index_bits = max(1, (plan.score_beats * plan.score_lanes - 1).bit_length())
        beat = pipeline.count_beats("beat", plan.score_beats)
        # With the complemented index below the score, the lowest index wins a tie.
        keys = [
            Cat(
                ~cast(Cat(Const(lane, lane_bits), beat.value), unsigned(index_bits)), score
            ).as_signed()
            for lane, score in enumerate(scores)
        ]
        (keys,) = pipeline.register(key=keys)
        best = pipeline.reduce_record(
            "best", select_maximum, keys, plan.score_beats, keys[0].shape()
        )
        return pipeline.finish([~best[:index_bits]])

"""The channels of one stream, followed by those of another."""

from amaranth import Const, Mux, Signal, Value

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.pipeline import Values, cast, get_value_shape
from hwgen.hardware.planner.engines.concat import ConcatEngine


class ConcatComponent(EngineComponent[ConcatEngine]):
    """For each pixel, outputs the channels of `i0` and then those of `i1`, one beat per cycle."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, engine, (first, second) = context.m, self.engine, self.inputs
        width, first_channels = engine.folding.out_width, engine.inputs[0].shape[0]
        shape = get_value_shape(context.design.types[engine.name])

        def fit_beat(values: Values) -> Values:
            return [cast(value, shape) for value in (values + [Const(0)] * width)[:width]]

        if engine.groups == 1:
            left, right = self.consume_inputs(context, issue_enable)
            return context.delay_for_tables(fit_beat(left[:first_channels] + right))

        is_second = Signal()
        is_issued = context.pipeline.valid
        m.d.comb += [
            is_issued.eq(issue_enable & Mux(is_second, second.valid, first.valid)),
            first.ready.eq(issue_enable & ~is_second),
            second.ready.eq(issue_enable & is_second),
        ]
        group = Counter(m, "group", engine.groups, is_issued)
        with m.If(is_issued):
            ends_first = group.value == first_channels // width - 1
            m.d.sync += is_second.eq(~group.last & (is_second | ends_first))
        lanes = zip(fit_beat(list(second.payload)), fit_beat(list(first.payload)), strict=True)
        return context.delay_for_tables([Mux(is_second, *options) for options in lanes])

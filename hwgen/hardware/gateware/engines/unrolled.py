"""A layer whose weights are constants in its logic."""

import numpy as np
from amaranth import Cat, Const, Instance, Signal, Value, unsigned
from amaranth.lib import wiring

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.engine import EngineComponent
from hwgen.hardware.gateware.engine_context import EngineContext
from hwgen.hardware.gateware.parts.adder_tree import Term, build_adder_tree
from hwgen.hardware.gateware.parts.line_buffer import (
    add_line_buffer,
    get_read_values,
    issue_from_line_buffer,
)
from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    get_value_shape,
    name_signal,
    register_signal,
    split_word,
)
from hwgen.hardware.planner.engines.unrolled import TABLE_INPUTS, UnrolledEngine


class UnrolledComponent(EngineComponent[UnrolledEngine]):
    """Computes one beat of whole sums per cycle, from lookup tables of sums of weights."""

    def build_head(self, context: EngineContext, issue_enable: Value) -> Values:
        m, pipeline, engine = context.m, context.pipeline, self.engine
        input_bits, pixels = engine.inputs[0].bits, engine.folding.pixels
        if engine.window:
            buffer = add_line_buffer(context, engine.window, wiring.flipped(self.i0))
            issue_from_line_buffer(context, buffer, issue_enable)
            word = get_read_values(buffer, engine)
            inputs = split_word(word, unsigned(input_bits))
        else:
            inputs = self.consume_inputs(context, issue_enable)[0][: engine.terms]
        fold = Counter(m, "fold", engine.folds, pipeline.valid).value
        inputs, (fold,) = pipeline.step(input=inputs, table_fold=[fold])
        sums = []
        for pixel in range(pixels):
            window = inputs[pixel * engine.terms : (pixel + 1) * engine.terms]
            prefix = f"pixel{pixel}_" * (pixels > 1)
            pixel_sums, latency = self._sum_window(context, prefix, window, fold)
            sums += pixel_sums
        pipeline.wait(latency)
        (sums,) = pipeline.step(weighted_sum=sums)
        return (
            sums
            if pipeline.latency >= context.design.read_latency
            else context.delay_for_tables(sums)
        )

    def _sum_window(
        self, context: EngineContext, prefix: str, inputs: Values, fold: Value
    ) -> tuple[Values, int]:
        """One pixel's part of an output beat, and its latency."""
        m, engine, size = context.m, self.engine, self.engine.table_inputs
        indices = [
            name_signal(
                m,
                cast(
                    Cat(cast(Cat(x[plane] for x in inputs[n : n + size]), unsigned(size)), fold),
                    unsigned(TABLE_INPUTS),
                ),
                f"{prefix}plane{plane}_index{n // size}",
            )
            for plane in range(engine.inputs[0].bits)
            for n in range(0, len(inputs), size)
        ]

        output_shape, sums = get_value_shape(context.design.types[engine.name]), []
        for lane in range(engine.folding.lanes):
            name, (tables, constant) = f"{prefix}lane{lane}", engine.compute_tables(lane)
            terms = [
                Term(self._add_table(context, f"{name}_table{n}", entries, index), term_range)
                for n, ((entries, term_range), index) in enumerate(
                    zip(tables, indices, strict=True)
                )
            ]
            (total,), latency = build_adder_tree(
                m,
                context.library,
                terms,
                output_shape.width,
                name=name,
                radix=engine.lane_shape.radix,
            )
            sums.append(cast(total.value + constant, output_shape))
        padding_count = engine.folding.out_width // engine.out_pixels - len(sums)
        return sums + [Const(0, output_shape)] * padding_count, 1 + latency

    def _add_table(
        self, context: EngineContext, name: str, entries: np.ndarray, index: Value
    ) -> Value:
        """`entries[index]`, one cycle later."""
        bits = max(1, int(entries.max()).bit_length())
        padded = np.pad(entries, (0, 2**TABLE_INPUTS - len(entries)))
        columns = np.packbits(padded >> np.arange(bits)[:, None] & 1, bitorder="little")
        entry = Signal(bits, name=f"{name}_entry")
        context.m.submodules[name] = Instance(
            context.library.template("lookup_table", "lookup_table"),
            p_WIDTH=bits,
            p_PRIMITIVES=int(self.engine.folding.adders == "ternary"),
            p_CONTENTS=Const(int.from_bytes(columns.tobytes(), "little"), bits << TABLE_INPUTS),
            i_index=index,
            o_entry=entry,
        )
        return register_signal(context.m, entry, f"{name}_sum")

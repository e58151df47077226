"""The accumulators of one output channel, or of the few that share DSP slices."""

from amaranth import Cat, ClockSignal, Const, Instance, Module, Mux, Signal, Value, unsigned
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.parts.adder_tree import (
    Term,
    add_accumulator,
    build_adder_tree,
    get_term_shape,
)
from hwgen.hardware.gateware.pipeline import (
    Values,
    cast,
    delay_data,
    get_value_shape,
    name_signal,
    register_signal,
    split_word,
)
from hwgen.hardware.planner.arithmetic import SIMD_LANE_BITS, SIMD_LANES, LaneShape
from hwgen.hardware.planner.masks import MaskEncoding


class AccumulatorLane(wiring.Component):
    """Adds the products of `inputs` and `weights` on every cycle, modulo the width of `totals`.

    There is one accumulator per channel and replica, which is a step or a pixel. The replicas share
    the mask logic. Weights are read through their masks and raised by half their range, so they
    need no sign extension, and the zero point correction subtracts that. Where input bits gate the
    weights, `inputs` is inverted, so that each bit drives a synchronous reset directly. A lane
    with no `inputs` gets weights that are already 0 wherever the input is.
    `capture` and `clear` come `latency` cycles after the last weights of a sum. On the next cycle
    `totals` holds that sum, and the next sum has started.
    """

    def __init__(
        self,
        library: Library,
        shape: LaneShape,
        channels: int,
        replicas: int,
        mask: MaskEncoding | None,
        is_biased: bool,
    ) -> None:
        self._library, self._shape, self._mask, self._is_biased = library, shape, mask, is_biased
        self.latency = shape.latency

        def create_layout(bits: int, outer: int, inner: int) -> data.ArrayLayout:
            return data.ArrayLayout(data.ArrayLayout(bits, inner), outer)

        ports = {
            "inputs": In(create_layout(shape.source.bits, replicas, shape.terms)),
            "weights": In(create_layout(shape.weight_bits, channels, shape.terms)),
            "capture": In(1),
            "clear": In(1),
            "totals": Out(create_layout(shape.total_bits, channels, replicas)),
        }
        if shape.is_pregated:
            del ports["inputs"]
        if mask:
            ports["masks"] = In(create_layout(mask.bits, channels, shape.terms))
        super().__init__(ports)

    def elaborate(self, platform: object) -> Module:
        m, shape = Module(), self._shape
        weights = [
            [self._read_weight(m, channel, term) for term in range(shape.terms)]
            for channel in range(len(self.weights))
        ]
        build_products = self._gate_weights if shape.is_gated else self._multiply_weights
        if shape.adders == "simd":
            build_products = self._add_in_dsp_slices
        by_replica = [weights]
        if not shape.is_pregated:
            replicas = enumerate(self.inputs)
            by_replica = [
                build_products(m, f"replica{n}", list(inputs), weights) for n, inputs in replicas
            ]
        for replica, products in enumerate(by_replica):
            for channel, values in enumerate(products):
                name = f"replica{replica}_channel{channel}"
                terms = [Term(*pair) for pair in zip(values, shape.list_products(), strict=True)]
                addends, _ = build_adder_tree(
                    m,
                    self._library,
                    terms,
                    shape.total_bits,
                    name=name,
                    radix=shape.radix,
                    output_count=shape.radix - 1,
                )
                total = add_accumulator(
                    m,
                    self._library,
                    addends,
                    shape.total_bits,
                    name=name,
                    capture=self.capture,
                    clear=self.clear,
                )
                m.d.comb += self.totals[channel][replica].eq(total)
        return m

    def _read_weight(self, m: Module, channel: int, term: int) -> Value:
        weight = self.weights[channel][term]
        if self._is_biased:
            return weight
        if self._mask:
            name = f"channel{channel}_fault{term}"
            weight = _apply_mask(m, name, weight, self.masks[channel][term], self._mask)
        biased = weight ^ (1 << self._shape.weight_bits - 1)
        return name_signal(m, biased, f"channel{channel}_weight{term}")

    def _gate_weights(
        self, m: Module, name: str, inputs: Values, weights: list[Values]
    ) -> list[Values]:
        return [
            [
                register_signal(
                    m, Mux(x[bit], 0, weight), f"{name}_channel{channel}_bit{bit}_term{n}"
                )
                for bit in range(self._shape.source.bits)
                for n, (x, weight) in enumerate(zip(inputs, row, strict=True))
            ]
            for channel, row in enumerate(weights)
        ]

    def _multiply_weights(
        self, m: Module, name: str, inputs: Values, weights: list[Values]
    ) -> list[Values]:
        """One multiplier per input. Packed weights lie a product's width apart in one operand."""
        shape, by_term = self._shape, []
        product_shape = get_term_shape(shape.list_products()[0], shape.total_bits)
        for term, x in enumerate(inputs):
            guard_bits = Const(0, shape.source.bits)
            packed = Cat(Cat(row[term], guard_bits) for row in weights)[: -len(guard_bits)]
            factor = register_signal(
                m, cast(x, get_value_shape(shape.source)), f"{name}_input{term}"
            )
            product = factor * register_signal(m, packed, f"{name}_weights{term}")
            product = register_signal(m, product, f"{name}_product{term}")
            fields = split_word(product, unsigned(shape.product_bits)) if weights[1:] else [product]
            by_term.append([cast(field, product_shape) for field in fields])
        return [list(products) for products in zip(*by_term, strict=True)]

    def _add_in_dsp_slices(
        self, m: Module, name: str, inputs: Values, weights: list[Values]
    ) -> list[Values]:
        """Cascades of DSP slices. A slice adds two gated weights for each of four channels."""
        shape, sums = self._shape, []
        length = 2 * shape.cascade_slices
        for bit in range(shape.source.bits):
            for start in range(0, shape.terms, length):
                terms = range(start, min(start + length, shape.terms))
                label = f"{name}_bit{bit}_cascade{start // length}"
                operands = [(inputs[n][bit], Cat(row[n] for row in weights)) for n in terms]
                sums.append(self._add_cascade(m, label, operands))
        shapes = [get_term_shape(product, shape.total_bits) for product in shape.list_products()]
        return [
            [
                cast(word.word_select(channel, SIMD_LANE_BITS), s)
                for word, s in zip(sums, shapes, strict=True)
            ]
            for channel in range(len(weights))
        ]

    def _add_cascade(self, m: Module, name: str, operands: list[tuple[Value, Value]]) -> Value:
        """`operands` has, for each term, its flag for a zero input and each channel's weight."""
        shape, word_bits = self._shape, SIMD_LANES * SIMD_LANE_BITS
        pairs = [operands[start : start + 2] for start in range(0, len(operands), 2)]
        cascade: Value = Const(0, word_bits)
        # A short cascade starts late, so that all of them end on the same cycle.
        for index, pair in enumerate(pairs):
            delay, ports = shape.cascade_slices - len(pairs) + index, {}
            for port, (is_zero, word) in zip("ab", [*pair, (Const(1), Const(0, 1))], strict=False):
                label = f"{name}_{port}{index}"
                fields = split_word(delay_data(m, word, delay, label), unsigned(shape.weight_bits))
                spread = Cat(cast(field, unsigned(SIMD_LANE_BITS)) for field in fields)
                ports[f"i_{port}"] = cast(spread, unsigned(word_bits))
                ports[f"i_{port}_zero"] = delay_data(m, is_zero, delay, f"{label}_zero")
            total = Signal(word_bits, name=f"{name}_sum{index}")
            cascade_out = Signal(word_bits, name=f"{name}_link{index}")
            m.submodules[f"{name}_slice{index}"] = Instance(
                self._library.template("simd_adder", "simd_adder"),
                p_CASCADED=int(index > 0),
                i_clk=ClockSignal(),
                i_cascade_in=cascade,
                o_cascade_out=cascade_out,
                o_sum=total,
                **ports,
            )
            cascade = cascade_out
        return total


def _apply_mask(m: Module, name: str, weight: Value, code: Value, encoding: MaskEncoding) -> Value:
    bits = encoding.weight_bits
    if encoding.kind == "value":
        return Mux(code[bits], code[:bits], weight)
    if encoding.kind == "bits":
        return weight & ~code[bits:] | code[:bits] & code[bits:]
    mask, value = (
        name_signal(m, _look_up_entry(column, code, bits), f"{name}_{label}")[:bits]
        for label, column in zip(
            ("mask", "value"), zip(*encoding.palette, strict=True), strict=True
        )
    )
    return weight & ~mask | value


def _look_up_entry(entries: tuple[int, ...], code: Value, bits: int) -> Value:
    pitch_bits = (bits - 1).bit_length()
    packed = sum(entry << (index << pitch_bits) for index, entry in enumerate(entries))
    return Const(packed, 1 << len(code) + pitch_bits) >> code.shift_left(pitch_bits)

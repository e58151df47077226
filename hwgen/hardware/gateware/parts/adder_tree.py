"""Pipelined trees of two-input or three-input adders, as `planner.arithmetic` plans them."""

from collections.abc import Sequence
from typing import NamedTuple

from amaranth import Cat, Const, Instance, Module, Shape, Signal, Value, unsigned

from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.pipeline import cast, name_signal, register_signal
from hwgen.hardware.planner.arithmetic import (
    TermRange,
    add_ranges,
    group_terms,
    is_level_registered,
)


class Term(NamedTuple):
    value: Value
    range: TermRange


def get_term_shape(term_range: TermRange, bits: int) -> Shape:
    """The shape of a term of a sum that is computed modulo 2^`bits`."""
    if term_range.bits < bits:
        return Shape(term_range.bits, term_range.low < 0)
    return unsigned(bits)


def build_adder_tree(
    m: Module,
    library: Library,
    terms: list[Term],
    bits: int,
    *,
    name: str,
    radix: int = 2,
    output_count: int = 1,
) -> tuple[list[Term], int]:
    """Reduce `terms` to at most `output_count`, modulo 2^`bits`. Returns those and the latency."""
    level = latency = 0
    while len(terms) > output_count:
        level += 1
        is_registered = is_level_registered(level, radix)
        latency += is_registered
        groups = [terms[g.start : g.stop] for g in group_terms(len(terms), min(radix, len(terms)))]
        terms = []
        for index, group in enumerate(groups):
            label = f"{name}_level{level}_sum{index}"
            total = add_terms(m, library, group, bits, label)
            value = register_signal(m, total.value, label) if is_registered else total.value
            terms.append(Term(value, total.range))
    return terms, latency


def add_terms(m: Module, library: Library, terms: Sequence[Term], bits: int, name: str) -> Term:
    """The combinational sum of up to three terms. Three terms must be unsigned and positive."""
    result = add_ranges([term.range for term in terms])
    shape = get_term_shape(result, bits)
    aligned = [term.value.shift_left(term.range.shift - result.shift) for term in terms]
    if len(terms) == 1:
        return terms[0]
    if len(terms) == 2:
        signs = [term.range.negative != result.negative for term in terms]
        first, second = aligned[::-1] if signs[0] else aligned
        total = first - second if any(signs) else first + second
        return Term(cast(name_signal(m, total, f"{name}_next"), shape), result)

    # Below the second term's lowest bit there is nothing to add.
    by_shift = sorted(range(3), key=lambda index: terms[index].range.shift)
    start = min(terms[by_shift[1]].range.shift - result.shift, shape.width - 1)
    low_bits = Cat(aligned[by_shift[0]], Const(0, start))[:start]
    if start < terms[by_shift[1]].range.shift - result.shift:
        return Term(cast(aligned[by_shift[0]], shape), result)
    wide, *narrow = sorted((value[start:] for value in aligned), key=len, reverse=True)
    total = Signal(shape.width - start, name=f"{name}_next")
    narrow_bits = max(1, min(len(narrow[0]), len(total)))
    m.submodules[f"{name}_adder"] = Instance(
        library.template("ternary_adder", "ternary_adder"),
        p_WIDTH=len(total),
        p_NARROW=narrow_bits,
        i_a=Cat(wide, Const(0, len(total)))[: len(total)],
        i_b=Cat(narrow[0], Const(0, narrow_bits))[:narrow_bits],
        i_c=Cat(narrow[1], Const(0, narrow_bits))[:narrow_bits],
        o_sum=total,
    )
    return Term(Cat(low_bits, total), result)


def add_accumulator(
    m: Module,
    library: Library,
    addends: Sequence[Term],
    bits: int,
    *,
    name: str,
    capture: Value,
    clear: Value,
) -> Signal:
    """A register that takes the running sum of `addends` on `capture`. `clear` restarts the sum."""
    running = Signal(bits, name=f"{name}_running", reset_less=True)
    total = Signal(bits, name=f"{name}_total", reset_less=True)
    terms = [Term(running, TermRange(0, 2**bits - 1)), *addends]
    updated = add_terms(m, library, terms, bits, f"{name}_running").value
    m.d.sync += running.eq(updated)
    with m.If(clear):
        m.d.sync += running.eq(0)
    with m.If(capture):
        m.d.sync += total.eq(updated)
    return total

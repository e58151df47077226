"""Detecting errors in a dense layer's weights from its weighted sums.

A checksum is the sum of one row's weights, less their zero points. The inputs times the checksums
must add up to the same value as all the outputs, modulo 2^bits. That takes a few adders, whereas a
parity tree takes a LUT for every five weight bits.
"""

from collections.abc import Sequence

from amaranth import Module, Mux, Signal, Value, unsigned
from amaranth.lib import fifo

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.pipeline import cast, delay_signal, register_signal
from hwgen.hardware.planner.engine import Engine

# More steps than this cannot be between an engine's weight memories and its output.
_MAX_STEPS_IN_FLIGHT = 64


def compare_sums(
    m: Module,
    engine: Engine,
    checksums: Sequence[Value],
    inputs: Sequence[Value],
    inputs_last: Value,
    sums: Sequence[Value],
    sums_valid: Value,
) -> Value:
    """A pulse after each step whose sums are wrong. `checksums` arrive as rows are read."""
    bits, latency = len(checksums[0]), engine.design.read_latency
    for stage in range(latency):
        inputs = [_register_with_reset(m, x, f"input{n}_{stage}") for n, x in enumerate(inputs)]
    folds = engine.bursts
    step_last = delay_signal(m, Counter(m, "fold", folds, inputs_last).wraps, latency, "step_last")
    products = [
        Mux(x, checksum, 0) if x.shape() == unsigned(1) else x * checksum
        for x, checksum in zip(inputs, checksums, strict=True)
    ]
    expected, expected_valid = _add_up_step(m, "expected", products, step_last, bits)

    group = Counter(m, "group", engine.groups, sums_valid)
    used_lanes = engine.output.shape[0] % len(sums) or len(sums)
    outputs = [
        Mux(sums_valid & ~group.last if lane >= used_lanes else sums_valid, value, 0)
        for lane, value in enumerate(sums)
    ]
    actual, actual_valid = _add_up_step(m, "actual", outputs, group.wraps, bits)

    m.submodules.expected_sums = queue = fifo.SyncFIFO(width=bits, depth=_MAX_STEPS_IN_FLIGHT)
    m.d.comb += [
        queue.w_en.eq(expected_valid),
        queue.w_data.eq(expected),
        queue.r_en.eq(actual_valid),
    ]
    return delay_signal(m, actual_valid & (queue.r_data != actual), 1, "sum_error")


def _add_up_step(
    m: Module, name: str, terms: Sequence[Value], last: Value, bits: int
) -> tuple[Value, Value]:
    """The sum of all `terms` up to a cycle with `last`, and the cycle on which it is valid."""
    terms = [
        _register_with_reset(m, cast(term, unsigned(bits)), f"{name}_term{n}")
        for n, term in enumerate(terms)
    ]
    latency = 1
    while len(terms) > 1:
        pairs = [terms[start : start + 2] for start in range(0, len(terms), 2)]
        terms = [
            _register_with_reset(m, sum(pair[1:], pair[0])[:bits], f"{name}_sum{latency}_{n}")
            for n, pair in enumerate(pairs)
        ]
        latency += 1
    last = delay_signal(m, last, latency, f"{name}_last")
    accumulator = Signal(bits, name=f"{name}_accumulator")
    total = (accumulator + terms[0])[:bits]
    m.d.sync += accumulator.eq(Mux(last, 0, total))
    return register_signal(m, total, name), delay_signal(m, last, 1, f"{name}_valid")


def _register_with_reset(m: Module, value: Value, name: str) -> Signal:
    """A reset must empty these stages. An upset in one only raises a false alarm."""
    register = Signal(value.shape(), name=name, attrs={"triplicate": 0})
    m.d.sync += register.eq(value)
    return register
